"""The stability check. See `docs/verdicts.md`, `docs/concepts.md` and `docs/global.md`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import FloatArray, safe_divide
from xaudit.auditing.checks.base import MIN_LOOK_ROWS, Check
from xaudit.auditing.checks.best_order import BestOrderEvidence, get_best_order_evidence
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.scoring import Measurement, get_sample, get_scores
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MIN_ROWS, MORE_ROWS_HINT, Outcome, Verdict, select_worst
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import SLOPE_REFERENCE, EvaluationContext
from xaudit.evaluation.effect_comparison import (
    get_effect_comparison,
    get_method_reference,
    scale_to_effect_units,
)
from xaudit.evaluation.effects import get_neighbor_effects
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.evaluation.similarity import compute_masked_mean, compute_norm, compute_relative_change
from xaudit.metrics.concepts import compute_example_change
from xaudit.metrics.resampling import resample_change
from xaudit.metrics.stability import nearby_change, seed_change

_MAX_CHANGE = 0.5  # unrelated values have a relative change of 1
_LIMIT = f"the limit is {_MAX_CHANGE}, and unrelated values give 1"
_MEASURED_NEIGHBOR_COUNT = 2
_MIN_PARTNER_CHANGE = 0.02  # below this, the values count as the same for all rows


@dataclass(frozen=True, eq=False)
class StabilityEvidence(Evidence):
    """Relative changes of each row's values.

    Attributes:
        seed_changes: Under another seed.
        neighbor_changes: For neighbors with the same predicted class; NaN if there is none.
        partner_changes: From the row's values to those of its partner, shape (row_count,).
        background_changes: Against a resampled background; None if the method takes none.
        has_input_features: False for concepts and neurons, which may be the same for all rows.
        best_order: Whether the true sensitivities differ between rows. Only `refine_evidence`
            collects it, for constant sensitivities.
        excludes_effects: Whether `neighbor_changes` are only the part that the change of the
            measured effects doesn't account for. Only `refine_evidence` measures that.
    """

    seed_changes: ScoreSample
    neighbor_changes: ScoreSample
    partner_changes: FloatArray
    background_changes: ScoreSample | None = None
    has_input_features: bool = True
    best_order: BestOrderEvidence | None = None
    excludes_effects: bool = False

    @property
    def is_trivially_stable(self) -> bool:
        """Whether all rows get the same values, and the model isn't known to justify that."""
        is_constant = bool(self.partner_changes.mean() < _MIN_PARTNER_CHANGE)
        is_truth_constant = self.best_order is not None and not self.best_order.is_row_dependent
        return is_constant and self.has_input_features and not is_truth_constant


class _StabilityCheck[E: Evidence](Check[E]):
    """The traits that the stability checks of all explanation kinds share."""

    name = "stability"
    ranks_methods = True

    def estimate_explanation_count(self, context: EvaluationContext) -> int:
        return context.perturbation_count + 2

    def collect_ranking_scores(self, case: EvaluationCase, scheme: str | None) -> ScoreSample:
        changes = Measurement(nearby_change).collect_sample(case)
        return replace(changes, scores=1 - changes.scores)


class Stability(_StabilityCheck[StabilityEvidence]):
    """The values must change little with the seed, the row's neighbors and the background."""

    refines_failures = True
    first_row_count = MIN_LOOK_ROWS
    uses_repeats = True

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: StabilityEvidence,
        alpha: float,
    ) -> StabilityEvidence:
        """Test whether the model justifies large changes, or constant sensitivities."""
        if not _has_enough_neighbors(evidence):
            return evidence
        change = evidence.neighbor_changes.compute_interval(alpha)
        if change.high >= _MAX_CHANGE and case.explanation.kind == "attribution":
            block_cases = map(case.select_rows, row_blocks)
            changes = np.concatenate([*map(_compute_unexplained_changes, block_cases)])
            sample = replace(evidence.neighbor_changes, scores=changes)
            return replace(evidence, neighbor_changes=sample, excludes_effects=True)
        if not (evidence.is_trivially_stable and _shows_slopes(case)):
            return evidence
        contexts = map(case.context.select_rows, row_blocks)
        blocks = [get_best_order_evidence(context, "sensitivity") for context in contexts]
        return replace(evidence, best_order=BestOrderEvidence.concatenate(blocks))

    def _collect_block(self, case: EvaluationCase) -> StabilityEvidence:
        return _collect_stability_evidence(case)

    def _apply_rule(self, evidence: StabilityEvidence, alpha: float) -> Verdict:
        nearby = (
            "nearby rows beyond the effects' own change"
            if evidence.excludes_effects
            else "nearby rows"
        )
        samples = {"another seed": evidence.seed_changes, nearby: evidence.neighbor_changes}
        if evidence.background_changes is not None:
            samples["a resampled background"] = evidence.background_changes
        for name, sample in samples.items():
            change = sample.compute_interval(alpha / len(samples))
            if change.n >= self.min_row_count and change.low > _MAX_CHANGE:
                reason = f"Its relative change is {change.format('.2f')} for {name}; {_LIMIT}."
                return Verdict("fail", reason, change, _MAX_CHANGE)
        if not _has_enough_neighbors(evidence):
            reason = "Too few nearby rows keep their prediction. Change radius=."
            return Verdict("inconclusive", reason)
        if evidence.is_trivially_stable:
            reason = "Gives every row the same values, so being stable is no test."
            return Verdict("inconclusive", reason)
        changes = {name: sample.compute_interval(alpha) for name, sample in samples.items()}
        summary = ", ".join(
            f"{change.format('.2f')} for {name}" for name, change in changes.items()
        )
        largest = max(changes.values(), key=lambda change: change.high)
        reason = f"Its relative change is {summary}; {_LIMIT}."
        if all(change.high < _MAX_CHANGE for change in changes.values()):
            return Verdict("pass", reason, largest, _MAX_CHANGE)
        return Verdict("inconclusive", f"{reason} {MORE_ROWS_HINT}", largest, _MAX_CHANGE)


@dataclass(frozen=True, eq=False)
class ConceptStabilityEvidence(Evidence):
    """Relative changes of each row's concept values.

    Attributes:
        general: The evidence that every explanation kind has.
        example_changes: Under resampled concept examples; None if they can't be resampled.
        example_error: The reason that `example_changes` is None.
    """

    general: StabilityEvidence
    example_changes: ScoreSample | None
    example_error: str = ""


class ConceptStability(_StabilityCheck[ConceptStabilityEvidence]):
    """Concept values must also change little when the concepts' examples are resampled."""

    def _collect_block(self, case: EvaluationCase) -> ConceptStabilityEvidence:
        general = _collect_stability_evidence(case)
        try:
            return ConceptStabilityEvidence(general, get_sample(case, compute_example_change))
        except NotApplicableError as error:
            return ConceptStabilityEvidence(general, None, str(error))

    def _apply_rule(self, evidence: ConceptStabilityEvidence, alpha: float) -> Verdict:
        general = Stability().decide(evidence.general, alpha / 2)
        if evidence.example_changes is None:
            reason = f"{general.reason} {evidence.example_error} Use 'tcav' to resample them."
            return select_worst([general, Verdict("inconclusive", reason)])
        change = evidence.example_changes.compute_interval(alpha / 2)
        outcome: Outcome = "inconclusive"
        if not change.low <= _MAX_CHANGE <= change.high:
            outcome = "pass" if change.high < _MAX_CHANGE else "fail"
        reason = f"{general.reason} Resampled concept examples change it by {change.format('.2f')}."
        if outcome != "pass":
            reason += " To lower that, give more examples."
        worst = select_worst([general, Verdict(outcome, reason, change, _MAX_CHANGE)])
        return replace(worst, reason=reason)


@dataclass(frozen=True, eq=False)
class SummaryStabilityEvidence(Evidence):
    """Relative changes of a summary, by row, under another seed and a resampled background."""

    seed_changes: FloatArray
    background_changes: ScoreSample


class SummaryStability(_StabilityCheck[SummaryStabilityEvidence]):
    """A summary is the same for neighbors by design, so only the seed and background are varied."""

    def _collect_block(self, case: EvaluationCase) -> SummaryStabilityEvidence:
        background_changes = get_sample(case, resample_change)
        return SummaryStabilityEvidence(get_scores(case, seed_change), background_changes)

    def _apply_rule(self, evidence: SummaryStabilityEvidence, alpha: float) -> Verdict:
        change = evidence.background_changes.compute_interval(alpha)
        mean_seed_change = evidence.seed_changes.mean()
        summary = (
            f"Its relative change is {mean_seed_change:.2f} for another seed, "
            f"{change.format('.2f')} for a resampled background"
        )
        if max(mean_seed_change, change.high) < _MAX_CHANGE:
            return Verdict("pass", f"{summary}; {_LIMIT}.", change, _MAX_CHANGE)
        if change.low > _MAX_CHANGE:
            return Verdict("fail", f"{summary}; {_LIMIT}.", change, _MAX_CHANGE)
        reason = f"{summary}; the limit is {_MAX_CHANGE}. Raise rows=."
        if change.high < _MAX_CHANGE:  # only the seed's change is too large, and it has no interval
            return Verdict("inconclusive", reason)
        return Verdict("inconclusive", reason, change, _MAX_CHANGE)


def _collect_stability_evidence(case: EvaluationCase) -> StabilityEvidence:
    values = case.normalize_units(case.values)
    uses_background = case.explainer.uses_background
    return StabilityEvidence(
        seed_changes=get_sample(case, seed_change),
        neighbor_changes=get_sample(case, nearby_change),
        partner_changes=compute_relative_change(values, values[case.context.get_partner_indices()]),
        background_changes=get_sample(case, resample_change) if uses_background else None,
        has_input_features=case.has_input_features,
    )


def _shows_slopes(case: EvaluationCase) -> bool:
    """Return whether the values are slopes or their magnitudes, which may rightly be constant."""
    if case.meaning == "importance" and case.explanation.kind == "attribution":
        return get_method_reference(case) == SLOPE_REFERENCE
    return case.meaning == "sensitivity"


def _compute_unexplained_changes(case: EvaluationCase) -> FloatArray:
    """Return each row's change for its first neighbors, less that of the measured effects."""
    context = case.context
    comparison = get_effect_comparison(case)
    values = case.normalize_units(case.values)
    effects = comparison.measured.estimates[:, comparison.estimate_index]
    neighbor_count = min(_MEASURED_NEIGHBOR_COUNT, context.perturbation_count)
    changes = []
    for index in range(neighbor_count):
        neighbor_values = case.explain_neighbors()[:, index]
        change = compute_relative_change(values, case.normalize_units(neighbor_values))
        measured = get_neighbor_effects(comparison.context, case.meaning, context, index)
        effect_change = _compute_change_vector(
            effects, measured.estimates[:, comparison.estimate_index]
        )
        value_change = _compute_change_vector(
            *(
                scale_to_effect_units(case, array, comparison.context, comparison.regions)
                for array in (case.values, neighbor_values)
            )
        )
        # A change within a region, or in another direction than the effects', stays unexplained.
        excess = np.sqrt((change**2 - compute_norm(effect_change) ** 2).clip(min=0))
        changes.append(
            np.maximum(excess, compute_norm(value_change - effect_change)).clip(max=change)
        )
    _, _, has_same_class = context.get_neighbors()
    return compute_masked_mean(np.transpose(changes), has_same_class[:, :neighbor_count])


def _compute_change_vector(before: FloatArray, after: FloatArray) -> FloatArray:
    """Return the difference whose norm is the relative change; (row_count, feature_count)."""
    norms = np.hypot(compute_norm(before), compute_norm(after))
    return safe_divide(after - before, norms[:, None], 0)


def _has_enough_neighbors(evidence: StabilityEvidence) -> bool:
    return evidence.neighbor_changes.compute_interval().n >= MIN_ROWS
