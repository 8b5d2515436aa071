"""The `Metric` type, its registry, and the decorator that registers a metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from math import inf
from typing import Any, Literal, get_args

import numpy as np

from xaudit.arrays import FloatArray, safe_divide
from xaudit.errors import InputError, NotApplicableError
from xaudit.evaluation.case import EvaluationCase, RepeatableExplainer
from xaudit.evaluation.standalone import build_case
from xaudit.registry import Registry
from xaudit.results.explanation import MEANINGS, Meaning
from xaudit.validation import build_unknown_error, get_signature

Cost = Literal["values only", "calls the model", "explains again", "retrains"]
Direction = Literal["higher", "lower"]
type MetricFunction = Callable[..., np.ndarray]

FAMILIES = (
    "fidelity",
    "stability",
    "sparsity",
    "data_randomization",
    "model_randomization",
    "axioms",
    "agreement",
    "localisation",
)


@dataclass(frozen=True)
class Metric:
    """A function that scores an evaluation case, with the traits that say where it applies.

    Attributes:
        name: The registry key, which is also the name in an audit's tables.
        function: `(case, **options) -> scores` of shape (row_count,), or (row_count, repeat_count)
            if all rows share each repeat. NaN marks an undefined score.
        family: One of `FAMILIES`. A limit on the metric belongs to the check of this name.
        better: Whether "higher" or "lower" scores are better.
        bounds: The minimum and maximum score.
        cost: The most expensive operation that the function needs.
        meanings: The meanings of values that it supports.
        kinds: The data kinds that it supports; None for all.
        explains: The explanation kinds that it supports; None for all, through their values.
        is_default: Whether an audit scores it without being asked.
        is_curve: Whether scores have shape (row_count, step_count), to plot and not to average.
        pooled: Whether each pool of rows shares one random draw, for any method.
        is_row_separable: Whether a row's score is independent of the other rows. If so, an audit
            of many rows computes it one row block at a time.
        score_repeats: Replaces `function` in an audit. It may add an axis of independent repeats
            of a draw that all rows share, which the interval then includes.
        relative_to: A function like `function` that gives each row's reference score. An audit's
            mean is the ratio of their means, and a row's score is from `compute_row_shares`.
        standalone_function: Replaces `function` and `relative_to` outside an audit.
        scales_with_output: Whether a row's score grows with its output's distance from the mean.
            If so, the interval allows for background rows more extreme than any audited row.
    """

    name: str
    function: MetricFunction
    family: str
    better: Direction
    bounds: tuple[float, float] = (-inf, inf)
    cost: Cost = "calls the model"
    meanings: tuple[Meaning, ...] = MEANINGS
    kinds: tuple[str, ...] | None = None
    explains: tuple[str, ...] | None = None
    is_default: bool = False
    is_curve: bool = False
    pooled: bool = False
    is_row_separable: bool = True
    relative_to: MetricFunction | None = None
    standalone_function: MetricFunction | None = None
    scales_with_output: bool = False
    score_repeats: MetricFunction | None = None

    def __post_init__(self) -> None:
        choices = {"family": FAMILIES, "better": get_args(Direction), "cost": get_args(Cost)}
        for trait, allowed_values in choices.items():
            if getattr(self, trait) not in allowed_values:
                raise build_unknown_error(
                    f"{trait}= for {self.name}:", getattr(self, trait), allowed_values
                )

    @property
    def option_names(self) -> list[str]:
        return list(get_signature(self.function).parameters)[1:]

    @property
    def is_comparison(self) -> bool:
        """Whether it compares with a second explanation or the truth, given as `other`."""
        return "other" in self.option_names

    def __call__(self, explanation: Any = None, model: Any = None, /, **options: Any) -> FloatArray:
        """Score an explanation outside an audit.

        Args:
            explanation: An `Explanation`, or values of shape (row_count, feature_count).
            model: The explained model; for a comparison, the other explanation.
            options: The metric's options, and the arguments of `build_case`. A name that both
                have is the metric's option.

        Returns:
            Scores of the shape that `function` returns.
        """
        return self.evaluate_standalone(explanation, model, options)

    def evaluate_standalone(
        self,
        explanation: Any,
        model: Any,
        options: Mapping[str, Any],
        default_explainer: RepeatableExplainer | None = None,
    ) -> FloatArray:
        """Do the work of `__call__`, with `default_explainer` as the default of `explain=`."""
        case_names = get_signature(build_case).parameters.keys() - set(self.option_names)
        metric_options = {name: options[name] for name in options if name not in case_names}
        arguments = {"explanation": explanation, "model": model, "explain": default_explainer}
        arguments |= {name: options[name] for name in options if name in case_names}
        if self.is_comparison and "other" not in metric_options:
            metric_options["other"] = arguments.pop("model")
        case = _build_standalone_case(arguments, metric_options)
        if self.standalone_function is not None:
            metric = replace(self, function=self.standalone_function)
            return metric.evaluate(case, **metric_options)
        scores = self.evaluate(case, **metric_options)
        if self.relative_to is None:
            return scores
        return compute_row_shares(scores, self.relative_to(case, **metric_options))

    def evaluate(self, case: EvaluationCase, /, **options: Any) -> FloatArray:
        """Return the scores of `case`, not divided by `relative_to`.

        Raises:
            NotApplicableError: If the traits exclude the case.
        """
        self.check_options(options)
        if case.meaning not in self.meanings:
            raise NotApplicableError(
                f"{self.name} doesn't apply to values that mean {case.meaning}; it needs "
                f"{' or '.join(self.meanings)}."
            )
        if self.kinds and not self._supports_data_kind(case):
            raise NotApplicableError(
                f"{self.name} applies only to {' or '.join(self.kinds)} data, not {case.data_kind}."
            )
        if not self.supports(case):
            raise NotApplicableError(
                f"{self.name} doesn't apply to {case.explanation.kind} results; it needs "
                f"{' or '.join(self.explains or ())} results."
            )
        return np.asarray(self.function(case, **options), dtype=float)

    def supports(self, case: EvaluationCase) -> bool:
        """Return whether the metric applies to the case's data kind and explanation kind."""
        supports_explanation = self.explains is None or case.explanation.kind in self.explains
        return supports_explanation and self._supports_data_kind(case)

    def check_options(self, options: Mapping[str, Any]) -> None:
        """Raise an `InputError` if `options` has a name that the function doesn't take."""
        if unknown_names := options.keys() - set(self.option_names):
            raise build_unknown_error(
                f"option for {self.name}:", min(unknown_names), self.option_names
            )

    def _supports_data_kind(self, case: EvaluationCase) -> bool:
        return self.kinds is None or case.data_kind in self.kinds


METRICS_AND_CURVES: Registry[Metric] = Registry("metric")
METRICS = METRICS_AND_CURVES.create_view(lambda entry: not entry.is_curve)
CURVES = METRICS_AND_CURVES.create_view(lambda entry: entry.is_curve)
_TRAIT_NAMES = [field.name for field in fields(Metric) if field.name != "function"]


def metric(
    family: str, better: Direction, *, name: str | None = None, **traits: Any
) -> Callable[[MetricFunction], Metric]:
    """Return a decorator that registers `function(case, **options) -> scores` as a metric.

    Args:
        family: One of `FAMILIES`.
        better: Whether "higher" or "lower" scores are better.
        name: The registry key; by default the function's name.
        traits: Other attributes of `Metric`.

    Returns:
        A decorator that returns the `Metric`.

    Raises:
        InputError: If a trait or its value is unknown, or the name is already registered.
    """
    if unknown_names := traits.keys() - set(_TRAIT_NAMES):
        raise build_unknown_error("metric trait", min(unknown_names), _TRAIT_NAMES)
    if family in ("fidelity", "axioms"):
        traits.setdefault("explains", ("attribution",))

    def register_function(function: MetricFunction) -> Metric:
        key = getattr(function, "__name__", "") if name is None else name
        entry = Metric(key, function, family, better, **traits)
        return METRICS_AND_CURVES.register(key, entry, function)

    return register_function


def compute_row_shares(scores: FloatArray, reference_scores: FloatArray) -> FloatArray:
    """Divide each row's score by its own reference score, or by its magnitude if that is larger.

    The reference comes from a search, which the scored order or its reverse may beat.

    Args:
        scores: Shape (row_count,).
        reference_scores: Shape (row_count,).

    Returns:
        Shares from -1 to 1, of shape (row_count,); 1 where both are zero, as all orders tie.
    """
    return safe_divide(scores, np.maximum(reference_scores, np.abs(scores)), 1)


def _build_standalone_case(
    arguments: dict[str, Any], metric_options: Mapping[str, Any]
) -> EvaluationCase:
    """Build the case. It shares the metric's `X` or `background` option only if it needs them."""
    shared_options = {
        name: metric_options[name] for name in ("X", "background") if name in metric_options
    }
    try:
        return build_case(**arguments)
    except InputError:
        if not shared_options:
            raise
    return build_case(**arguments, **shared_options)
