"""Measure the smallest faults that fidelity catches: `python -m benchmarks.detection_limits`."""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

from benchmarks.scenarios import build_scenario
from benchmarks.subtle_faults import FeatureRoles, hide_features, negate_rows
from xaudit.auditing.scheduler import run_check
from xaudit.auditing.statistics import ALPHA
from xaudit.evaluation.case import EvaluationCase

TABLES = ("adult", "taiwan")
ROW_COUNTS = (100, 200, 1000)
BAD_ROW_SHARES = (0.02, 0.03, 0.05, 0.07, 0.1)
FEATURE_SHARE_BINS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1)


def collect_outcomes(name, row_count, seed):
    """Hide each small feature in turn, and negate each share of rows, in exact Shapley values."""
    scenario = build_scenario(name, "lightgbm", seed, row_count)
    context = scenario.context
    task = context.task
    values = scenario.sound_methods["shap"](task).flat
    roles = FeatureRoles.from_values(context, values)
    faults = [("negated rows", share, negate_rows(share)) for share in BAD_ROW_SHARES]
    for rank, share in enumerate(roles.shares):
        if FEATURE_SHARE_BINS[0] <= share < FEATURE_SHARE_BINS[-1]:
            lower_edge = FEATURE_SHARE_BINS[np.searchsorted(FEATURE_SHARE_BINS, share, "right") - 1]
            faults.append(("hidden feature", lower_edge, hide_features(roles.get_indices(rank))))
    records = []
    for fault, share, distort in faults:
        case = EvaluationCase(task.build_explanation(distort(task, values)), context)
        records.append(
            (
                fault,
                share,
                row_count,
                run_check("fidelity", case, ALPHA, early_stopping=False).outcome,
            )
        )
    return pd.DataFrame(records, columns=["fault", "share", "rows", "outcome"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    settings = product(TABLES, ROW_COUNTS, range(arguments.seeds))
    outcomes = pd.concat(
        Parallel(arguments.jobs)(delayed(collect_outcomes)(*item) for item in settings)
    )
    groups = outcomes.groupby(["fault", "share", "rows"]).outcome
    print(groups.value_counts().unstack(fill_value=0).to_string())


if __name__ == "__main__":
    main()
