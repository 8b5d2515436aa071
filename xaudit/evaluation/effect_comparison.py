"""An explanation's values beside the measured effects, under the method's own reference."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.data.reference import Reference, list_schemes
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import SLOPE_REFERENCE, EvaluationContext
from xaudit.evaluation.effects import (
    MeasuredEffects,
    find_column_groups,
    get_effects,
    remeasure_effects,
)
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.regions import Regions, find_effect_regions, get_region_context
from xaudit.evaluation.similarity import compute_cosine, compute_norm, compute_relative_change
from xaudit.results.explanation import INTERCEPT_SETTING, Meaning

RELATIVE_ROUNDING = 1e-5  # of the score, in single precision

_FALLBACK_SCHEMES = ("zeros", "mean", "typical", "deletion")
_NEGLIGIBLE_DISTANCE = 0.02  # squared and relative; a reference that near is not searched past
_MIN_DISTANCE_RATIO = 2  # of the default reference to another, for the other to be chosen
_MIN_RELATIVE_NORM = 0.2  # of the standard deviation of the background's scores
_SIMILARITY_TIE = 0.01


@dataclass(frozen=True, eq=False)
class EffectComparison:
    """Values and effects of the same features and in the same units.

    Attributes:
        context: The context under the method's reference, whose features are those compared.
        regions: The grouping of the explanation's features into those; None if there is none.
        values: Shape (row_count, feature_count); zero where an effect can't be measured.
        measured: The measured effects.
        has_units: Whether the values claim the output's units, as those with base values do.
        min_norms: Errors are relative to at least these; shape (row_count,).
    """

    context: EvaluationContext
    regions: Regions | None
    values: FloatArray
    measured: MeasuredEffects
    has_units: bool
    min_norms: FloatArray

    @cached_property
    def estimate_index(self) -> int:
        """The estimate that the values are most similar to, over all rows."""
        return int(self._similarities.mean(axis=0).argmax())

    @cached_property
    def effects(self) -> MeasuredEffects:
        """The effects, centered on that estimate."""
        return self.measured.center_on(self.estimate_index)

    @cached_property
    def scale(self) -> float:
        """The factor from the values to the effects: the rows' median, weighted by their norm."""
        scales = self._compute_row_scales(self.effects)
        weights = np.where(scales > 0, compute_norm(self.effects.estimates[:, 0]), 0)
        if not weights.any():
            return 1.0
        return float(np.quantile(scales, 0.5, weights=weights, method="inverted_cdf"))

    def compute_errors(self) -> FloatArray:
        """Return each row's distance outside the band, relative to its norm; shape (row_count,)."""
        return self._compute_errors(self.scale * self.values, self.effects)

    def compute_residuals(self) -> FloatArray:
        """Return the (row_count, feature_count) distances whose norms `compute_errors` returns."""
        return self._compute_residuals(self.scale * self.values, self.effects)

    def remeasure_residuals(self, row_indices: IntArray, meaning: Meaning) -> FloatArray:
        """Return `compute_residuals` of these rows, against effects measured with more draws."""
        measured = remeasure_effects(self.context.select_subset(row_indices), meaning)
        subset = replace(self, min_norms=self.min_norms[row_indices])
        values = self.scale * self.values[row_indices]
        return subset._compute_residuals(values, measured.center_on(self.estimate_index))

    def score_rows_separately(self) -> tuple[FloatArray, FloatArray]:
        """Return the rows' errors and distances, each with the row's own estimate and scale."""
        effects = self.measured.center_on(self._similarities.argmax(axis=1))
        values = self._compute_row_scales(effects)[:, None] * self.values
        return self._compute_errors(values, effects), _compute_distances(values, effects)

    def compute_distance(self) -> float:
        """Return the mean of `_compute_distances`, at the scale that is common to all rows."""
        return float(_compute_distances(self.scale * self.values, self.effects).mean())

    def compute_squares(self) -> tuple[FloatArray, FloatArray]:
        """Return each row's squared distance and the effects' squared norm, both without noise."""
        distances = _compute_squared_distances(self.scale * self.values, self.effects)
        return distances, _compute_squared_norms(self.effects)

    @cached_property
    def _similarities(self) -> FloatArray:
        """Shape (row_count, estimate_count). The first estimate wins a near tie."""
        values = self.values[:, None]
        estimates = self.measured.estimates
        if self.has_units:  # unlike the cosine, this also compares the norms
            similarities = 1 - compute_relative_change(values, estimates) ** 2
        else:
            similarities = compute_cosine(values, estimates)
        similarities[:, 0] += _SIMILARITY_TIE
        return similarities

    def _compute_row_scales(self, effects: MeasuredEffects) -> FloatArray:
        if self.has_units:
            return np.ones(len(self.values))
        squared_norms = _compute_squared_norms(effects).clip(min=0)
        return safe_divide(np.sqrt(squared_norms), compute_norm(self.values), 0)

    def _compute_errors(self, values: FloatArray, effects: MeasuredEffects) -> FloatArray:
        return compute_norm(self._compute_residuals(values, effects))

    def _compute_residuals(self, values: FloatArray, effects: MeasuredEffects) -> FloatArray:
        norms = np.maximum(compute_norm(values), compute_norm(effects.estimates[:, 0]))
        norms = np.hypot(norms, self.min_norms)
        return safe_divide(np.abs(values - effects.clip_to_band(values)), norms[:, None], 0)


@memoize
def get_effect_comparison(case: EvaluationCase) -> EffectComparison:
    """Compare the values of one row block with the effects under the method's reference."""
    return _compare_under(case, get_method_reference(case))


@memoize
def get_method_reference(case: EvaluationCase) -> Reference:
    """Return the reference to judge a method against.

    That is the audit's `scheme` if it has one, else the one that the method declares, else the one
    whose effects are nearest to the values.
    """
    return _get_known_reference(case) or _search_reference(case.root)


def compute_row_errors(case: EvaluationCase) -> FloatArray:
    """Return each row's error, which no other row affects; shape (row_count,).

    Where the reference has to be searched for, each row has its own search.
    """
    known_reference = _get_known_reference(case)
    default = known_reference or case.context.get_reference()
    errors, distances = _compare_under(case, default).score_rows_separately()
    is_searched = distances >= _NEGLIGIBLE_DISTANCE
    if known_reference or not is_searched.any():
        return errors
    distances = np.where(is_searched, distances / _MIN_DISTANCE_RATIO, -np.inf)
    for comparison in _compare_under_alternatives(case).values():
        other_errors, other_distances = comparison.score_rows_separately()
        errors = np.where(other_distances < distances, other_errors, errors)
        distances = np.minimum(other_distances, distances)
    return errors


def scale_to_effect_units(
    case: EvaluationCase, values: FloatArray, context: EvaluationContext, regions: Regions | None
) -> FloatArray:
    """Convert (row_count, feature_count) values of `case` to the effects that `context` gives."""
    task = case.context.task
    if context.measures_slopes(case.meaning):
        base_shape = (len(values), task.feature_mask.base.feature_count)
        scales = np.broadcast_to(task.background.scale, base_shape)
        values = values * task.feature_mask.average_base(scales)
    if case.meaning == "importance":
        values = np.abs(values)
    return values if regions is None else regions.aggregate(values)


def _compute_distances(values: FloatArray, effects: MeasuredEffects) -> FloatArray:
    """Return each row's squared distance to the central estimate, relative and without noise."""
    squared_norms = (values**2 + effects.estimates[:, 0] ** 2).sum(axis=-1)
    return safe_divide(_compute_squared_distances(values, effects), squared_norms, 0)


def _compute_squared_distances(values: FloatArray, effects: MeasuredEffects) -> FloatArray:
    """Multiply the distances to the central estimate's independent halves, which cancels noise."""
    return (values[:, None] - effects.halves[:, :, 0]).prod(axis=1).sum(axis=-1)


def _compute_squared_norms(effects: MeasuredEffects) -> FloatArray:
    return _compute_squared_distances(np.zeros((1, 1)), effects)


def _get_known_reference(case: EvaluationCase) -> Reference | None:
    """Return the reference that the audit, the meaning or the method determines, if any."""
    context = case.context
    if context.reference is not None or case.meaning == "sensitivity":
        return context.get_reference()
    if case.resolve_reference and (declared := case.resolve_reference(context.task)):
        return declared
    if case.explanation.reference == str(context.task.background):
        return context.get_reference()
    return None


@memoize
def _search_reference(root: EvaluationCase) -> Reference:
    """Choose the reference with the lowest distance on the first row block."""
    case = root.select_rows(root.context.row_blocks[0])
    default = case.context.get_reference()
    default_distance = _compare_under(case, default).compute_distance()
    if default_distance < _NEGLIGIBLE_DISTANCE:
        return default
    distances = {default: default_distance / _MIN_DISTANCE_RATIO}
    for reference, comparison in _compare_under_alternatives(case).items():
        distances[reference] = comparison.compute_distance()
    return min(distances, key=distances.__getitem__)


def _compare_under_alternatives(case: EvaluationCase) -> dict[Reference, EffectComparison]:
    """Compare under each reference, other than the default, that a method may have used."""
    context = case.context
    background = context.task.background
    schemes = [scheme for scheme in _FALLBACK_SCHEMES if scheme in list_schemes(background)]
    references = [Reference.from_scheme(background, scheme) for scheme in schemes]
    has_columns = context.data_kind == "table" and not find_column_groups(context.task).any()
    if case.meaning == "importance" and has_columns:  # as absolute saliency is
        references.append(SLOPE_REFERENCE)
    comparisons = {}
    for reference in references:
        if reference != context.get_reference():
            with suppress(Exception):  # the model may reject this baseline, as a logarithm does 0
                comparisons[reference] = _compare_under(case, reference)
    return comparisons


@memoize
def _compare_under(case: EvaluationCase, reference: Reference) -> EffectComparison:
    regions = find_effect_regions(case.context, case.values)
    context = get_region_context(case.context.with_reference(reference), regions)
    effects = get_effects(context, case.meaning)
    values = scale_to_effect_units(case, case.values, context, regions)
    values = values * np.isfinite(effects.margins[:, 0])
    explanation = case.explanation
    has_units = (
        case.meaning == "contribution"
        and explanation.base_values is not None
        and not explanation.settings.get(INTERCEPT_SETTING)
    )
    min_norms = RELATIVE_ROUNDING * np.abs(context.predictions)
    if not context.measures_slopes(case.meaning):
        task = context.task
        deviations = task.model.predict_background(task.background).std(axis=0)
        min_norms += _MIN_RELATIVE_NORM * deviations[task.output_indices]
    return EffectComparison(context, regions, values, effects, has_units, min_norms)
