"""Measure the error rates of the audit's verdicts: `python -m benchmarks.calibration`."""

import argparse
from itertools import product

import pandas as pd
from joblib import Parallel, delayed

import xaudit
from benchmarks import scenarios, tables
from benchmarks.additive_models import compute_true_error, print_verdicts_by_true_error
from benchmarks.faults import build_explainer, build_faulty_explainers, memoize_values
from benchmarks.randomization_faults import build_randomization_faults
from benchmarks.subtle_faults import build_subtle_faults
from xaudit.auditing.scheduler import run_check
from xaudit.auditing.statistics import ALPHA
from xaudit.auditing.verdicts import select_worst
from xaudit.evaluation.case import EvaluationCase

# The thresholds were set on these tables, and on seed 0 of the generated and other data.
TUNING_TABLES = ("california", "german", "wine")
RANDOMIZATION_CHECKS = ("model_randomization", "data_randomization")
ALL_CHECKS = ("fidelity", "stability", *RANDOMIZATION_CHECKS)
COLUMN_NAMES = ["data", "model", "seed", "role", "family", "method", "verdict", "check", "reason"]


def audit_alone(explainer, context, check_names=ALL_CHECKS):
    """Run the checks until one fails; return the worst outcome, with its check and reason."""
    case = EvaluationCase(explainer(context.task), context, explainer)
    verdicts = {}
    for check_name in check_names:
        if check_name == "data_randomization" and context.retrainer is None:  # a language model
            continue
        verdict = run_check(check_name, case, ALPHA)
        verdicts[verdict] = check_name
        if verdict.outcome == "fail":
            break
    worst = select_worst(verdicts)
    return worst.outcome, verdicts[worst], worst.reason


def iter_audits(name, model_family, seed, row_count):
    """Yield (role, family, method, verdict, check, reason, true error) for each explainer."""
    scenario = scenarios.build_scenario(name, model_family, seed, row_count)
    context = scenario.context

    def audit_explainer(explainer, check_names=ALL_CHECKS):
        true_error = None
        if scenario.true_values is not None:
            true_error = compute_true_error(explainer(context.task).flat, scenario.true_values)
        return *audit_alone(explainer, context, check_names), true_error

    for label, explainer in scenario.sound_methods.items():
        yield "sound", label, label, *audit_explainer(explainer)
    for label, explainer in scenario.other_methods.items():
        yield "other", label, label, *audit_explainer(explainer, ["fidelity"])
    if name in scenarios.SPECIAL_TABLES:
        return
    compute_values = memoize_values(next(iter(scenario.sound_methods.values())))
    faults, blends = build_faulty_explainers(compute_values, context.task.model)
    for label, explainer in faults.items():
        checks = RANDOMIZATION_CHECKS if label == "blind to the model" else ALL_CHECKS
        yield "gross", label, label, *audit_explainer(explainer, checks)
    for label, explainer in blends.items():
        yield "other", label, label, *audit_explainer(explainer, ["fidelity"])
    subtle_faults = build_subtle_faults(context, compute_values(context.task))
    for (family, label), distort in subtle_faults.items():
        explainer = build_explainer(
            label, lambda task, distort=distort: distort(task, compute_values(task))
        )
        yield "subtle", family, label, *audit_explainer(explainer)
    for label, explainer in build_randomization_faults(context.task).items():
        verdict = audit_explainer(explainer, RANDOMIZATION_CHECKS)
        yield "subtle", "randomization is fooled", label, *verdict
    if name in tables.DATASETS and model_family == "linear":
        explainer = xaudit.method("shap", exact=False, samples=32)
        for label, decoy in scenarios.build_decoy_contexts(name, seed, row_count).items():
            yield (
                "subtle",
                "the model is a decoy",
                label,
                *audit_alone(explainer, decoy, ["fidelity"]),
                None,
            )


def collect_verdicts(name, model_family, seed, row_count):
    """Audit a scenario's sound methods and the faults injected into the first of them."""
    audits = iter_audits(name, model_family, seed, row_count)
    records = [(name, model_family, seed, *audit) for audit in audits]
    return pd.DataFrame(records, columns=[*COLUMN_NAMES, "true_error"])


def print_summary(verdicts):
    """Print the share of each verdict by role and family, for the tuning and held-out data."""
    is_table = verdicts.data.isin(tables.DATASETS)
    is_tuning = verdicts.data.isin(TUNING_TABLES) | (~is_table & (verdicts.seed == 0))
    for title, subset in {"Tuning": verdicts[is_tuning], "Held out": verdicts[~is_tuning]}.items():
        if subset.empty:
            continue
        subset = pd.concat([subset, subset[subset.role != "other"].assign(family="(all)")])
        groups = subset.groupby(["role", "family"]).verdict
        rates = groups.value_counts(normalize=True).unstack(fill_value=0).map("{:.1%}".format)
        print(f"\n{title}\n{rates.assign(count=groups.size()).to_string()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", nargs="?", default="table", choices=scenarios.SCENARIOS)
    parser.add_argument("--data", nargs="+", help="only these data sets")
    parser.add_argument("--models", nargs="+", help="only these model families")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--csv", help="write every verdict to this file")
    arguments = parser.parse_args()
    names, model_families = scenarios.SCENARIOS[arguments.kind]
    jobs = (
        delayed(collect_verdicts)(name, model_family, seed, arguments.rows)
        for seed, name, model_family in product(
            arguments.seeds, arguments.data or names, arguments.models or model_families
        )
    )
    verdicts = pd.concat(Parallel(arguments.jobs)(jobs), ignore_index=True)
    if arguments.csv:
        verdicts.to_csv(arguments.csv, index=False)
    print_summary(verdicts)
    if verdicts.true_error.notna().any():
        print_verdicts_by_true_error(verdicts)


if __name__ == "__main__":
    main()
