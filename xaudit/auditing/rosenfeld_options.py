"""Parsing of `audit(rosenfeld=...)`, which is validated before any expensive work starts."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from numbers import Real
from typing import Any

import numpy as np

from xaudit.auditing.rosenfeld_scoring import select_default_scorer
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.metrics.bootstraps import SIMILARITIES
from xaudit.surrogates.families import FAMILIES, Family, resolve_family
from xaudit.surrogates.performance import Scorer
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, check_integer

_DEFAULT_WEIGHTS = {"R": 0.005, "F": 0.005, "S": 1.0}
_DEFAULT_PENALTY_THRESHOLDS = {"R": 1.0, "F": 1.0}
_DEFAULT_OPTIONS: dict[str, Any] = {
    "scorer": None,
    "tolerance": 0.01,
    "challengers": tuple(name for name, family in FAMILIES.items() if family.is_default),
    "weights": {},
    "free": {},
    "similarity": "tanimoto",
    "bootstraps": 5,
    "retrain": None,
}


@dataclass(frozen=True)
class RosenfeldOptions:
    """The validated options of D, R, F and S.

    Attributes:
        scorer: The score that D compares.
        tolerance: The largest D at which the black box is not justified.
        challengers: The families to fit, by label.
        weights: λ of "R", "F" and "S".
        penalty_thresholds: c of "R" and "F": the largest count without a penalty.
        bootstrap_options: The keyword arguments of `bootstrap_similarity`.
        is_explicit: Whether the user passed `rosenfeld=`, so that S always runs.
    """

    scorer: Scorer
    tolerance: float
    challengers: dict[str, Family]
    weights: dict[str, float]
    penalty_thresholds: dict[str, float]
    bootstrap_options: dict[str, Any]
    is_explicit: bool

    def compute_penalty(self, metric_name: str, count: float) -> float:
        """Return λ·max(0, count − c) for the metric "R" or "F"."""
        return self.weights[metric_name] * max(0, count - self.penalty_thresholds[metric_name])

    def to_settings(self) -> dict[str, Any]:
        """Return the options as plain values, under the names that the user passes."""
        return {
            "scorer": self.scorer.name,
            "tolerance": self.tolerance,
            "challengers": list(self.challengers),
            "weights": self.weights,
            "free": self.penalty_thresholds,
            **self.bootstrap_options,
        }


def parse_rosenfeld_options(
    rosenfeld: Any, task: ExplanationTask, labels: np.ndarray | None
) -> RosenfeldOptions | None:
    """Validate the `rosenfeld` argument of `audit`, and apply the defaults.

    Args:
        rosenfeld: None, True, False or a mapping of options.
        task: The model and all rows of X.
        labels: The labels of X, if any. With the task, they determine the default scorer.

    Returns:
        The options, or None if `rosenfeld` is False.
    """
    if rosenfeld is False:
        return None
    if rosenfeld is not None and rosenfeld is not True and not isinstance(rosenfeld, Mapping):
        raise InputError(f"rosenfeld must be True, False or a dict of options, not {rosenfeld!r}.")
    overrides = rosenfeld if isinstance(rosenfeld, Mapping) else {}
    options = _merge_defaults(_DEFAULT_OPTIONS, overrides, "option for rosenfeld:")
    check_integer("bootstraps", options["bootstraps"], minimum=2)
    if options["similarity"] not in SIMILARITIES:
        raise build_unknown_error("similarity", options["similarity"], SIMILARITIES)
    if options["retrain"] not in (None, True, False):
        raise InputError(f"retrain must be True or False, not {options['retrain']!r}.")
    scoring = options["scorer"]
    scorer = select_default_scorer(task, labels) if scoring is None else Scorer(scoring, task.model)
    return RosenfeldOptions(
        scorer=scorer,
        tolerance=_parse_nonnegative("tolerance", options["tolerance"]),
        challengers=_resolve_challengers(options["challengers"]),
        weights=_parse_per_metric("weights", options["weights"], _DEFAULT_WEIGHTS),
        penalty_thresholds=_parse_per_metric("free", options["free"], _DEFAULT_PENALTY_THRESHOLDS),
        bootstrap_options={name: options[name] for name in ("similarity", "bootstraps", "retrain")},
        is_explicit=rosenfeld is not None,
    )


def _merge_defaults(
    defaults: Mapping[str, Any], overrides: Mapping[str, Any], key_description: str
) -> dict[str, Any]:
    """Merge `overrides` into `defaults`, and reject keys that have no default."""
    for key in overrides:
        if key not in defaults:
            raise build_unknown_error(key_description, key, defaults)
    return {**defaults, **overrides}


def _parse_nonnegative(name: str, value: Any) -> float:
    """Return the option `name` as a float, if it is a finite number of at least 0."""
    if not isinstance(value, Real) or not 0 <= float(value) < inf:
        raise InputError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def _parse_per_metric(name: str, value: Any, defaults: dict[str, float]) -> dict[str, float]:
    """Parse an option that is one number for all metrics, or a mapping by metric name."""
    overrides = value if isinstance(value, Mapping) else dict.fromkeys(defaults, value)
    merged = _merge_defaults(defaults, overrides, f"metric in {name}:")
    return {metric: _parse_nonnegative(name, number) for metric, number in merged.items()}


def _resolve_challengers(challengers: Any) -> dict[str, Family]:
    """Resolve a name, an estimator, or a list or mapping of them, to families by label."""
    if not isinstance(challengers, Mapping):
        sources = challengers if isinstance(challengers, list | tuple) else [challengers]
        labels = [item if isinstance(item, str) else type(item).__name__ for item in sources]
        if duplicates := sorted({label for label in labels if labels.count(label) > 1}):
            raise InputError(
                f"challengers has {format_list(duplicates)} more than once, but names must be "
                "unique. Pass them as {label: challenger}."
            )
        challengers = dict(zip(labels, sources, strict=True))
    return {str(label): resolve_family(source) for label, source in challengers.items()}
