"""An audit's arguments, validated before any expensive work starts."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray, to_numpy
from xaudit.auditing.checks import CHECKS
from xaudit.auditing.rosenfeld_options import RosenfeldOptions, parse_rosenfeld_options
from xaudit.auditing.scoring import Measurement
from xaudit.data.containers import ContainerSpec, read_table
from xaudit.errors import InputError
from xaudit.explainers.api import method
from xaudit.explainers.registry import Explainer, get_default_explainers
from xaudit.formatting import format_list
from xaudit.metrics import METRICS
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error

_MAX_GROUPS = 30


@dataclass(frozen=True)
class AuditConfig:
    """What an audit runs.

    Attributes:
        methods: The explainers, by label.
        checks: The names of the checks.
        measurements: The metrics to score, by name.
        limits: The user's limits, by metric name.
        rosenfeld: The options of Rosenfeld's metrics; None to skip them.
        requested_metrics: The metrics that the user named, which are scored on every row.
        early_stopping: Whether a check stops at the first look that decides it.
        time_limit: Seconds that each method may take; None for no limit.
        budget_end_time: The `time.monotonic()` after which no look starts.
    """

    methods: dict[str, Explainer]
    checks: list[str]
    measurements: dict[str, Measurement]
    limits: dict[str, float]
    rosenfeld: RosenfeldOptions | None
    requested_metrics: frozenset[str] = frozenset()
    early_stopping: bool = True
    time_limit: float | None = None
    budget_end_time: float = math.inf

    def has_time(self, seconds: float = 0) -> bool:
        """Return whether work of this duration would end within the time budget."""
        return time.monotonic() + seconds < self.budget_end_time


def build_config(
    task: ExplanationTask,
    methods: dict[str, Explainer],
    checks: Any,
    metrics: Any,
    limits: Any,
    truth: Explanation | None,
    rosenfeld: Any,
    y: np.ndarray | None,
) -> AuditConfig:
    """Validate the arguments of `audit` that have these names, and apply their defaults."""
    check_names = _resolve_checks(checks)
    limits = _validate_limits(limits or {}, check_names)
    measurements = _resolve_measurements(metrics, check_names, limits, truth)
    rosenfeld_options = parse_rosenfeld_options(rosenfeld, task, y)
    requested = frozenset([*limits, *_list_unique_names(() if metrics is None else metrics)])
    return AuditConfig(methods, check_names, measurements, limits, rosenfeld_options, requested)


def read_groups(groups: Any, X: Any, row_count: int) -> np.ndarray | None:
    """Return each row's group as a string, from a column name or from one label per row."""
    if groups is None:
        return None
    if isinstance(X, Mapping) and isinstance(groups, str) and np.ndim(X.get(groups, 0)) == 1:
        groups = X[groups]
    elif isinstance(groups, str | Integral) or (type(groups) is tuple and len(groups) != row_count):
        has_column_names = ContainerSpec.from_data(X).is_frame or not isinstance(groups, str)
        table = pd.DataFrame(read_table(X, "X")) if has_column_names else {}
        if groups not in table:
            raise build_unknown_error("column for groups", groups, table)
        groups = table[groups]
    labels = to_numpy(groups)
    if labels.shape != (row_count,):
        raise InputError(
            f"groups has shape {labels.shape}, but X has {row_count} rows. Pass a column name or "
            f"{row_count} labels."
        )
    labels = np.where(pd.isna(labels), "missing", labels.astype(str))
    group_count = len(set(labels))
    if not 1 < group_count <= _MAX_GROUPS:
        raise InputError(
            f"groups has {group_count} distinct values, but needs 2 to {_MAX_GROUPS}. Pass another "
            "column, or bin this one."
        )
    return labels


def resolve_methods(methods: Any, task: ExplanationTask) -> dict[str, Explainer]:
    """Return the explainers of the `methods` argument by label; None selects the defaults."""
    if isinstance(methods, Mapping):
        explainers = {str(label): method(source) for label, source in methods.items()}
    else:
        sources = get_default_explainers(task.model) if methods is None else methods
        sources = sources if isinstance(sources, list | tuple) else [sources]
        named_explainers = [method(source).with_inferred_name(task) for source in sources]
        name_counts = Counter(explainer.name for explainer in named_explainers)
        if duplicates := [name for name, count in name_counts.items() if count > 1]:
            raise InputError(
                f"Several methods are called {format_list(duplicates)}, but each needs a unique "
                "label. Pass methods as {label: method}."
            )
        explainers = {explainer.name: explainer for explainer in named_explainers}
    if not explainers:
        raise InputError("methods is empty. Name at least one, or omit it for the defaults.")
    for explainer in explainers.values():
        explainer.check_supported(task.model)
    return explainers


def restrict_precomputed(
    explainer: Explainer, full_task: ExplanationTask, row_indices: IntArray
) -> Explainer:
    """Make a precomputed result, which covers all rows of X, explain only `row_indices`."""
    if explainer.can_repeat:
        return explainer
    return replace(
        explainer, compute=partial(_select_precomputed_rows, explainer, full_task, row_indices)
    )


def _select_precomputed_rows(
    explainer: Explainer, full_task: ExplanationTask, row_indices: IntArray, task: ExplanationTask
) -> Explanation:
    return explainer(full_task)[row_indices]


def adopt_configured_scale(
    task: ExplanationTask, explainers: Iterable[Explainer]
) -> ExplanationTask:
    """Use the output scale of a configured explainer, since all methods must explain the same."""
    if len(task.output_spec.available_scales) == 1:
        return task
    for explainer in explainers:
        if explainer.determines_scale:
            with suppress(Exception):  # it fails again when audited, and is reported there
                probe_task = task.select_rows(slice(2)) if explainer.can_repeat else task
                scale = explainer(probe_task).output
                if scale != task.output_spec.scale:
                    return replace(task, model=task.model.with_scale(scale))
    return task


def _resolve_checks(checks: Any) -> list[str]:
    names = _list_unique_names(CHECKS if checks is None else checks)
    for name in names:
        if name not in CHECKS:
            raise build_unknown_error("check", name, CHECKS)
    return names


def _resolve_measurements(
    metrics: Any, check_names: list[str], limits: Mapping[str, float], truth: Explanation | None
) -> dict[str, Measurement]:
    """Combine the checks' default metrics with those for `truth`, `limits` and `metrics`."""
    names = [
        name for name, entry in METRICS.items() if entry.is_default and entry.family in check_names
    ]
    if truth is not None:
        names += [name for name, entry in METRICS.items() if entry.is_comparison]
    names += limits
    if metrics is not None:
        names += _list_unique_names(metrics)
    options_by_name = metrics if isinstance(metrics, Mapping) else {}
    measurements = {}
    for name in dict.fromkeys(names):
        metric = METRICS.resolve(name)
        options = dict(options_by_name.get(name) or {})
        metric.check_options(options)
        if metric.is_comparison:
            if truth is None:
                raise InputError(
                    f"{name} compares with a known truth, but truth is None. Pass truth=."
                )
            options["other"] = truth
        measurements[name] = Measurement(metric, options)
    return measurements


def _validate_limits(limits: Any, check_names: list[str]) -> dict[str, float]:
    if not isinstance(limits, Mapping):
        raise InputError(f"limits must map metrics to numbers, not {limits!r}.")
    for name, limit in limits.items():
        family = METRICS.resolve(name).family
        if family not in CHECKS:
            raise InputError(
                f"limits has {name!r}, which belongs to no check and so takes no limit. Pass it in "
                "metrics=."
            )
        if not isinstance(limit, Real) or np.isnan(float(limit)):
            raise InputError(f"The limit on {name} must be a number, not {limit!r}.")
        if family not in check_names:
            raise InputError(
                f"A limit on {name} would decide nothing: {family!r} isn't among the checks, "
                f"which are {format_list(check_names)}. Add it to checks=."
            )
    return dict(limits)


def _list_unique_names(names: Any) -> list[str]:
    return list(dict.fromkeys([names] if isinstance(names, str) else names))
