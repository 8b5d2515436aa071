"""Measure the error rates of the verdicts on pairs: `python -m benchmarks.pair_calibration`.

Every fault keeps the Shapley values right, by making up the difference on the diagonal.
"""

import argparse
import zlib
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import shap
from joblib import Parallel, delayed

import xaudit
from benchmarks import scenarios, tables
from benchmarks.calibration import (
    ALL_CHECKS,
    COLUMN_NAMES,
    RANDOMIZATION_CHECKS,
    audit_alone,
    print_summary,
)
from benchmarks.subtle_faults import build_row_faults
from xaudit.explainers.registry import Explainer
from xaudit.results.interactions import build_interaction_values, get_pair_values, list_pairs

_MIN_PAIR_SHARE = 0.01  # of the values' squared norm; below it, the model has no pairs to get wrong
_MIN_STRONGEST_SHARE = 0.1  # of the pairs' squared norm, for a fault in that pair alone


def build_faulty_explainer(compute_correct, distort):
    """Return a method with the right values, whose pairs are `distort(task, pair_values)`."""

    def explain(task):
        correct = compute_correct(task)
        pair_values = get_pair_values(correct.interaction_values, list_pairs(task.feature_count))
        matrices = build_interaction_values(correct.values, distort(task, pair_values))
        return replace(correct, interaction_values=matrices, interaction_error=None)

    return Explainer("faulty pairs", explain, is_external=True)


def build_pair_faults(correct):
    """Return `{(family, name): distort}` for the faults that change a correct explanation."""
    pairs = list_pairs(len(correct.feature_names))
    squares = (get_pair_values(correct.interaction_values, pairs) ** 2).mean(axis=0)
    if squares.sum() < _MIN_PAIR_SHARE * (correct.values**2).sum(axis=1).mean():
        return {}
    strongest = squares.argmax()
    partners = np.flatnonzero((pairs == pairs[strongest, 0]).any(axis=1))
    weakest = partners[squares[partners].argmin()]

    def sample_noise(task, values):
        rng = np.random.default_rng([task.seed, zlib.crc32(task.inputs.tobytes())])
        return np.sqrt((values**2).mean(axis=1, keepdims=True)) * rng.standard_normal(values.shape)

    def shift_partners(task, values):
        matrices = build_interaction_values(np.zeros((len(values), task.feature_count)), values)
        return get_pair_values(matrices, np.sort((pairs + 1) % task.feature_count))

    def swap_partner(task, values):
        order = np.arange(len(pairs))
        order[[strongest, weakest]] = weakest, strongest
        return values[:, order]

    faults = {
        ("noise", "in place of the pairs"): sample_noise,
        ("noise", "added to the pairs"): lambda task, values: values + sample_noise(task, values),
        ("all zero", "all zero"): lambda task, values: 0 * values,
    }
    if len(pairs) > 1:
        faults["the wrong partner", "columns off by one"] = shift_partners
        if squares[strongest] - squares[weakest] > _MIN_STRONGEST_SHARE * squares.sum():
            faults["the wrong partner", "of the strongest pair"] = swap_partner
    return faults


def iter_audits(name, model_family, seed, row_count, check_names, has_faults=True):
    """Yield (role, family, method, verdict, check, reason) for each explainer of a scenario."""
    context = scenarios.build_scenario(name, model_family, seed, row_count).context
    explainer = xaudit.method("shap_interactions")
    sound_methods = {"shap_interactions": explainer}
    if model_family in ("forest", "lightgbm"):
        sound_methods["path-dependent"] = xaudit.wrap(shap.TreeExplainer, interactions=True)
    for label, method in sound_methods.items():
        yield "sound", label, label, *audit_alone(method, context, check_names)
    if not has_faults:
        return
    correct = explainer(context.task)

    def compute_correct(task):
        return correct if task is context.task else explainer(task)

    faults = build_pair_faults(correct)
    if faults:
        faults |= build_row_faults(context)
    for (family, label), distort in faults.items():
        faulty = build_faulty_explainer(compute_correct, distort)
        yield "fault", family, label, *audit_alone(faulty, context, check_names)
    randomization_checks = [name for name in check_names if name in RANDOMIZATION_CHECKS]
    if faults and randomization_checks and context.shape[1] > 2:

        def explain_original_model(task, values):
            matrices = explainer(replace(task, model=context.task.model)).interaction_values
            return get_pair_values(matrices, list_pairs(task.feature_count))

        faulty = build_faulty_explainer(compute_correct, explain_original_model)
        label = "blind to the model"
        yield "fault", label, label, *audit_alone(faulty, context, randomization_checks)


def collect_verdicts(name, model_family, seed, row_count, check_names, has_faults=True):
    """Audit a scenario's sound methods, and the faults injected into `shap_interactions`."""
    audits = iter_audits(name, model_family, seed, row_count, check_names, has_faults)
    return pd.DataFrame(
        [(name, model_family, seed, *audit) for audit in audits], columns=COLUMN_NAMES
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="+", default=[*tables.DATASETS, *scenarios.SPECIAL_TABLES])
    parser.add_argument("--models", nargs="+", default=scenarios.FAMILIES)
    parser.add_argument("--checks", nargs="+", default=ALL_CHECKS, choices=ALL_CHECKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--csv", help="write every verdict to this file")
    parser.add_argument("--sound-only", action="store_true", help="inject no faults")
    arguments = parser.parse_args()
    options = arguments.rows, arguments.checks, not arguments.sound_only
    jobs = (
        delayed(collect_verdicts)(name, model_family, seed, *options)
        for seed, name, model_family in product(arguments.seeds, arguments.data, arguments.models)
    )
    verdicts = pd.concat(Parallel(arguments.jobs)(jobs), ignore_index=True)
    if arguments.csv:
        verdicts.to_csv(arguments.csv, index=False)
    print_summary(verdicts)


if __name__ == "__main__":
    main()
