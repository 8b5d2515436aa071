"""Measure the drift gate's false alarms and detections: `python -m benchmarks.drift`."""

import argparse
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import xaudit
from benchmarks.markdown import print_header, print_row
from benchmarks.refits import METHOD_LABEL, audit_refit, load_population
from xaudit.results.comparison import CHANGES, INCONCLUSIVE, UNCHANGED

# (dataset, model family, training rows, method)
CASES = {
    "report": [
        ("german", "linear", 1000, "shap"),
        ("german", "xgboost", 1000, "shap"),
        ("synthetic", "linear", 500, "shap"),
        ("adult", "linear", 3000, "lime, 30 background rows"),
        ("diabetes", "linear", 1000, "shap"),
        ("breast cancer", "lightgbm", 1000, "shap"),
    ],
    # The gate's constants were chosen on these.
    "calibration": [
        *product(("synthetic", "adult"), ("linear", "lightgbm"), [500], ["shap"]),
        *product(("california", "wine"), ("linear", "lightgbm"), [3000], ["shap"]),
        *product(("adult", "german", "taiwan"), ["linear"], [10_000], ["shap"]),
        *product(("german", "ames"), ["linear"], [1000], ["shap"]),
        *product(("synthetic", "taiwan"), ["xgboost"], [3000], ["shap"]),
        ("adult", "forest", 1000, "shap"),
        ("adult", "lightgbm", 3000, "shap"),
        ("california", "lightgbm", 500, "shap"),
        ("german", "xgboost", 1000, "shap"),
        ("taiwan", "linear", 3000, "shap"),
        ("taiwan", "lightgbm", 1000, "shap"),
        ("wine", "linear", 500, "shap"),
        ("california", "lightgbm", 3000, "sampled shap"),
        ("synthetic", "xgboost", 3000, "sampled shap"),
        ("german", "xgboost", 3000, "lime"),
        ("adult", "linear", 3000, "lime, 30 background rows"),
    ],
}
FACTORS = {"Reversed": -1, "Vanished": 0, "Doubled": 2}
PLANTED_RANKS = range(5)
SHARE_EDGES = {"Under 5%": 0, "5% to 10%": 0.05, "10% to 20%": 0.1, "Over 20%": 0.2}
ORACLE_ALARM_RATE = 0.05


def audit_refits(case, refit_count):
    """Return the plain refits, and the refits with planted factors by (feature index, factor)."""
    population = load_population(case[0])
    feature_indices = np.arange(population.terms.shape[1])
    planted = {}
    for rank, factor in product(PLANTED_RANKS, [1, *FACTORS.values()]):
        index = population.get_feature_index(rank)
        factors = np.where(feature_indices == index, factor, 1)
        planted[index, factor], _ = audit_refit(*case, (factor + 3, rank), factors)
    return [audit_refit(*case, seed) for seed in range(refit_count + 1)], planted


def compare_without_noise(*audits):
    """Compare two audits as if neither had been given the training data."""
    return xaudit.compare_audits(
        *(replace(audit, refit_noise=audit.refit_noise[:0]) for audit in audits)
    )


def get_effects(comparison):
    return comparison.effects.set_index("feature")


def build_oracle(comparisons):
    """Return a test that knows each feature's true noise, from comparisons of plain refits.

    It applies the gate's conditions, with the lowest threshold that has `ORACLE_ALARM_RATE`.
    """
    tables = list(map(get_effects, comparisons))
    deviations = (sum(table.net_magnitude**2 for table in tables) / len(tables)) ** 0.5

    def compute_statistics(effects):
        return (effects.net_magnitude / deviations).fillna(0) * (effects.pattern != UNCHANGED)

    maxima = [compute_statistics(table).max() for table in tables]
    threshold = np.quantile(maxima, 1 - ORACLE_ALARM_RATE)
    return lambda effects: compute_statistics(effects) > threshold


def count_verdicts(comparisons):
    """Format the numbers of failed and of inconclusive gates."""
    verdicts = [comparison.decide_gate() for comparison in comparisons]
    return f"{verdicts.count('fail')} + {verdicts.count(INCONCLUSIVE)}"


def measure_refits(refits, planted):
    """Return the verdict counts of consecutive plain refits, and one record per planted change."""
    pairs = list(pairwise(audit for audit, _ in refits))
    comparisons = [xaudit.compare_audits(*pair) for pair in pairs]
    fresh_audits = (replace(audit, explanations={METHOD_LABEL: fresh}) for audit, fresh in refits)
    counts = [
        count_verdicts(comparisons),
        count_verdicts(compare_without_noise(*pair) for pair in pairs),
        count_verdicts(xaudit.compare_audits(*pair) for pair in pairwise(fresh_audits)),
    ]
    apply_oracle = build_oracle(comparisons)
    originals = [audit for (_, factor), audit in planted.items() if factor == 1]
    records = []
    for old, ((index, factor), new) in product(originals, planted.items()):
        if factor == 1:
            continue
        feature = f"x{index}"
        comparison = xaudit.compare_audits(old, new)
        effects = get_effects(comparison)
        inferred_effects = get_effects(compare_without_noise(old, new))
        records.append(
            {
                "share": effects.old[feature],
                "Oracle": apply_oracle(effects)[feature],
                "Established": effects.change[feature] in CHANGES,
                "Established without `train=`": inferred_effects.change[feature] in CHANGES,
                "Gate doesn't pass": comparison.decide_gate() != "pass",
                "Reported as unchanged": effects.change[feature] == UNCHANGED,
            }
        )
    return counts, records


def measure_case(case, refit_count):
    return measure_refits(*audit_refits(case, refit_count))


def print_detections(records):
    """Print the rate of each outcome of a planted change, by the feature's share."""
    table = pd.DataFrame(records)
    edges = [*SHARE_EDGES.values(), np.inf]
    bins = pd.cut(table.pop("share"), edges, right=False, labels=[*SHARE_EDGES])
    print_header(["Share in the old audit", "Comparisons", *table.columns])
    for label, group in table.groupby(bins):
        print_row([label, str(len(group)), *map("{:.0%}".format, group.mean())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", choices=CASES, default="report")
    parser.add_argument("--data", help="run only the cases on this dataset")
    parser.add_argument("--refits", type=int, default=100)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    cases = [case for case in CASES[arguments.cases] if arguments.data in (None, case[0])]
    count_columns = ["Failed + inconclusive", "Without `train=`", "On other rows"]
    print_header(["Data", "Model", "Training rows", "Method", *count_columns])
    results = Parallel(arguments.jobs, return_as="generator")(
        delayed(measure_case)(case, arguments.refits) for case in cases
    )
    records = []
    for case, (counts, case_records) in zip(cases, results, strict=True):
        print_row([*map(str, case), *counts])
        records += case_records
    print_detections(records)


if __name__ == "__main__":
    main()
