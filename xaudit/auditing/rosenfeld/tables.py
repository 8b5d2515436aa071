"""The tables of D, R, F, S and the composite score for each method."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from math import nan

import numpy as np
import pandas as pd

from xaudit.auditing.config import AuditConfig
from xaudit.auditing.looks import Look, get_look_case
from xaudit.auditing.rosenfeld.challengers import ChallengerComparison
from xaudit.auditing.rosenfeld.logic import build_logic_tables, compare_implied_predictions
from xaudit.auditing.rosenfeld_options import RosenfeldOptions
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.verdicts import BUDGET_REASON
from xaudit.errors import NotApplicableError, format_error
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.metrics.bootstraps import (
    bootstrap_similarity,
    get_bootstrap_tasks,
    has_retrained_models,
)
from xaudit.metrics.counterfactuals import features_changed
from xaudit.metrics.sparsity import features_needed
from xaudit.results.global_explanations import Proxy
from xaudit.results.rules import Rules

DISABLED_REASON = "It was turned off. Pass rosenfeld=True to compute it."
METRIC_TERMS = {
    "D": "performance gap",
    "R": "rule count",
    "F": "feature count",
    "S": "instability",
}

_METRIC_NAMES = list(METRIC_TERMS)
_DETAIL_COLUMNS = ["method", "metric", "value", "low", "high", "penalty", "note"]


@dataclass(frozen=True)
class _MetricValue:
    """One metric of one method. `note` says what was measured, or why the value is NaN."""

    note: str
    value: float = nan
    low: float = nan
    high: float = nan
    penalty: float = nan


def build_rosenfeld_tables(
    results: Mapping[str, MethodResult],
    context: EvaluationContext,
    row_table: pd.DataFrame,
    comparison: ChallengerComparison,
    config: AuditConfig,
    start_step: Callable[[str], None],
) -> dict[str, pd.DataFrame]:
    """Compute Rosenfeld's metrics for each method, and tabulate them.

    Args:
        results: Each method's result, by label.
        context: The audited task and its labels.
        row_table: Each audited row's index in X under "row", and optionally its "group".
        comparison: The comparison of the model with its challengers.
        config: The audit's configuration. If its `rosenfeld` is None, all metrics are NaN.
        start_step: Reports the start of a progress step.

    Returns:
        Tables keyed by their field names in `AuditResult`.
    """
    options = config.rosenfeld
    metrics_by_method = {label: _build_missing_metrics(DISABLED_REASON) for label in results}
    logic_tables = build_logic_tables()
    if options is not None:
        explanations = {
            label: result.explanation
            for label, result in results.items()
            if result.explanation is not None
        }
        logic_tables = compare_implied_predictions(explanations, context, row_table, options.scorer)
        for label, result in results.items():
            start_step(f"{label}: Rosenfeld's metrics")
            if result.case is None or result.error is not None:
                metrics_by_method[label] = _build_missing_metrics("The method didn't finish.")
                continue
            gaps = logic_tables["logic"][logic_tables["logic"].method == label]
            metrics_by_method[label] = _compute_metrics(result, gaps, comparison, options, config)
    detail_records = [
        {"method": label, "metric": name, **asdict(metric)}
        for label, metrics in metrics_by_method.items()
        for name, metric in metrics.items()
    ]
    summary = pd.DataFrame(
        [[metrics[name].value for name in _METRIC_NAMES] for metrics in metrics_by_method.values()],
        index=pd.Index(list(metrics_by_method), name="method"),
        columns=_METRIC_NAMES,
        dtype=float,
    )
    return {
        "rosenfeld": summary,
        "rosenfeld_details": pd.DataFrame(detail_records, columns=_DETAIL_COLUMNS),
        **comparison.build_tables(),
        **logic_tables,
    }


def _build_missing_metrics(reason: str) -> dict[str, _MetricValue]:
    """Return NaN for D, R, F and S, each with `reason` as its note."""
    return dict.fromkeys(_METRIC_NAMES, _MetricValue(reason))


def _compute_metrics(
    result: MethodResult,
    gaps: pd.DataFrame,
    comparison: ChallengerComparison,
    options: RosenfeldOptions,
    config: AuditConfig,
) -> dict[str, _MetricValue]:
    """Compute one method's metrics. `gaps` holds its records of the `logic` table."""
    case = result.case
    assert case is not None
    is_proxy = isinstance(case.explanation, Proxy)
    metric_functions: dict[str, Callable[[], _MetricValue]] = {
        "D": lambda: _get_proxy_gap(gaps) if is_proxy else _get_challenger_gap(comparison),
        "R": lambda: _count_rules(case, options),
        "F": lambda: _count_features(case, options),
        "S": lambda: _compute_instability(
            case, result.looks.get("stability", Look()), options, config
        ),
    }
    metrics = {}
    for name, compute_metric in metric_functions.items():
        try:
            metrics[name] = compute_metric()
        except Exception as error:  # one metric's failure doesn't stop the others
            metrics[name] = _MetricValue(format_error(error))
    return metrics | {"composite": _compute_composite(metrics, comparison)}


def _compute_composite(
    metrics: Mapping[str, _MetricValue], comparison: ChallengerComparison
) -> _MetricValue:
    """Subtract the penalties of the applicable metrics from the model's score."""
    summary = comparison.summary
    if not summary:
        return _MetricValue(comparison.reason)
    names = [name for name, metric in metrics.items() if not np.isnan(metric.penalty)]
    total_penalty = sum(metrics[name].penalty for name in names)
    penalized = ", ".join(METRIC_TERMS[name] for name in names)
    note = f"The model's {summary['scorer']} minus the penalties for: {penalized}."
    return _MetricValue(note, summary["score"] - total_penalty, penalty=total_penalty)


def _get_challenger_gap(comparison: ChallengerComparison) -> _MetricValue:
    """Return D against the best challenger."""
    summary = comparison.summary
    if not summary:
        raise NotApplicableError(comparison.reason)
    note = (
        f"The model's {summary['scorer']} minus that of the best challenger, "
        f"{summary['challenger']}."
    )
    return _MetricValue(note, summary["D"], summary["low"], summary["high"], penalty=summary["D"])


def _get_proxy_gap(gaps: pd.DataFrame) -> _MetricValue:
    """Return D against a proxy, from the first record of `gaps`, which is over all rows."""
    gap, low, high = gaps[["gap", "low", "high"]].to_numpy(float)[0]
    if np.isnan(gap):
        raise NotApplicableError(
            "The proxy's score on the audited rows is undefined. Pass the labels y, and a "
            "scorer that applies to the proxy's outputs, which must not be a margin."
        )
    return _MetricValue("The model's score minus the proxy's.", gap, low, high, penalty=gap)


def _count_rules(case: EvaluationCase, options: RosenfeldOptions) -> _MetricValue:
    """Compute R."""
    explanation = case.explanation
    count = float(explanation.rule_count) if isinstance(explanation, Proxy | Rules) else nan
    if np.isnan(count):
        raise NotApplicableError(f"This {explanation.kind} explanation has no rules to count.")
    note = "The number of leaves, rules or terms."
    return _MetricValue(note, count, penalty=options.compute_penalty("R", count))


def _count_features(case: EvaluationCase, options: RosenfeldOptions) -> _MetricValue:
    """Compute F."""
    explanation = case.explanation
    if isinstance(explanation, Proxy):
        note = "The number of features in the proxy's rules."
        count = float(explanation.feature_count)
    elif explanation.kind == "counterfactual":
        counts = features_changed.evaluate(case)
        if np.isnan(counts).all():
            raise NotApplicableError(
                f"None of the {len(counts)} rows has a valid counterfactual to count features in."
            )
        note = "The mean number of features that a counterfactual changes."
        count = np.nanmean(counts)
    elif explanation.kind == "rule":
        note = "The mean number of features in a row's rule."
        count = np.count_nonzero(case.values, axis=1).mean()
    else:
        note = "The mean number of features that hold 90% of a row's total magnitude."
        count = np.concatenate([*map(features_needed.evaluate, case.iter_spooled_blocks())]).mean()
    return _MetricValue(note, count, penalty=options.compute_penalty("F", count))


def _compute_instability(
    case: EvaluationCase, look: Look, options: RosenfeldOptions, config: AuditConfig
) -> _MetricValue:
    """Compute S, on the rows of the stability check's last look."""
    check_names = config.checks
    context = case.context
    runs_by_default = "stability" in check_names and context.task.codec.kind == "table"
    if not options.is_explicit and not runs_by_default:
        raise NotApplicableError(
            "It recomputes the explanation, so by default it runs only for tables, with the "
            f"stability check, but this is {context.data_kind} data with the checks "
            f"{', '.join(check_names)}. Pass rosenfeld=True."
        )
    if not config.has_time():
        raise NotApplicableError(BUDGET_REASON)
    case = get_look_case(case, look)
    context = case.context
    bootstrap_options = options.bootstrap_options
    bootstrap_count = bootstrap_options["bootstraps"]
    similarity = float(np.nanmean(bootstrap_similarity.evaluate(case, **bootstrap_options)))
    tasks = get_bootstrap_tasks(context, bootstrap_count, bootstrap_options["retrain"])
    is_retrained = has_retrained_models(tasks, context)
    resampled_data = "training rows, retraining on each" if is_retrained else "background"
    note = (
        f"{bootstrap_options['similarity'].title()} similarity {similarity:.2f} over "
        f"{bootstrap_count} bootstraps of the {resampled_data}, on {len(case.values):,} rows."
    )
    penalty = options.weights["S"] * (1 - similarity)
    return _MetricValue(note, penalty, penalty=penalty)
