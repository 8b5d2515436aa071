"""Fidelity of attributions: their order, features, rows and magnitudes. See `docs/verdicts.md`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.auditing.checks.base import CALIBRATED_LOOK_ROWS
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity import magnitudes
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.checks.fidelity.deletion_order import (
    DeletionEvidence,
    add_partners,
    collect_input_deletion_evidence,
    decide_order,
)
from xaudit.auditing.checks.fidelity.features import (
    FeatureEvidence,
    FeatureScore,
    collect_feature_evidence,
    decide_features,
    decide_features_by_stratum,
    decide_words_by_rank,
    score_features,
)
from xaudit.auditing.checks.fidelity.rows import RowEvidence, decide_rows
from xaudit.auditing.checks.fidelity.tolerances import Tolerances, get_tolerances
from xaudit.auditing.checks.fidelity.undersampling import (
    are_effects_undersampled,
    defer_undersampled_failure,
)
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict, select_worst
from xaudit.data.background import CONDITIONAL_SCHEME
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.effect_comparison import (
    compute_row_errors,
    get_effect_comparison,
    get_method_reference,
    scale_to_effect_units,
)
from xaudit.evaluation.effects import find_column_groups
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.regions import Regions, find_map_resolution, get_region_context
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.metrics.deletion import deletion_gap, get_best_gap
from xaudit.results.explanation import INDEX_SETTING

_MAX_FINDINGS = 2  # in one reason


@dataclass(frozen=True, eq=False)
class EffectEvidence(Evidence):
    """The values against the measured effects.

    Attributes:
        rows: For the share of badly explained rows, and for the mean error.
        features: For each feature's slope.
        real_rows: For the model's behavior on real against mixed rows.
        sums: None without base values.
        tolerances: The limits for the meaning and the data kind.
        reference: Completes "the effects measured ...".
        has_unmeasured_groups: Whether the values are sensitivities to groups of columns.
        base_offsets: The result of `compute_base_offsets`.
        squared_errors: Relative to the squared effects; only under conditional removal.
    """

    rows: RowEvidence
    features: FeatureEvidence
    real_rows: magnitudes.RealRowEvidence
    sums: magnitudes.SumEvidence | None
    tolerances: Tolerances
    reference: str
    has_unmeasured_groups: bool = False
    base_offsets: FloatArray | None = None
    squared_errors: ScoreSample | None = None


@dataclass(frozen=True, eq=False)
class AttributionEvidence(Evidence):
    """The evidence on the order of the values, and on the values themselves.

    Attributes:
        order: Deletion gaps, under the method's reference.
        effects: The comparison with the measured effects.
        region_count: If `order` is at the resolution of a coarse map, its number of regions.
        has_indices: Whether the method treated numeric columns as indices, which have no slope.
        is_undersampled: Whether the worst rows' errors are due to too few background draws.
    """

    order: DeletionEvidence
    effects: EffectEvidence
    region_count: int | None = None
    has_indices: bool = False
    is_undersampled: bool = False


class AttributionFidelity(Fidelity[AttributionEvidence]):
    """An attribution must pass every rule. The reason gives the worst findings."""

    ranking_metric = deletion_gap
    refines_failures = True
    first_row_count = CALIBRATED_LOOK_ROWS

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: AttributionEvidence,
        alpha: float,
    ) -> AttributionEvidence:
        """Refine an order that doesn't pass, and measure badly explained rows again."""
        block_cases = [case.select_rows(block) for block in row_blocks]
        if decide_order(evidence.order, alpha).outcome != "pass":
            evidence = self._refine_order(block_cases, evidence, alpha)
        tolerances = evidence.effects.tolerances
        scores = score_features(evidence.effects.features, tolerances, alpha)
        failed_features = {score.feature for score in scores if score.outcome == "fail"}
        max_error = tolerances.max_row_error
        if all(
            are_effects_undersampled(block, max_error, failed_features) for block in block_cases
        ):
            return replace(evidence, is_undersampled=True)
        return evidence

    def _refine_order(
        self, block_cases: Sequence[EvaluationCase], evidence: AttributionEvidence, alpha: float
    ) -> AttributionEvidence:
        """Test a coarse map's order at its resolution, and an undecided order on more partners."""
        resolutions = [find_map_resolution(block.context, block.values) for block in block_cases]
        cases = list(map(_get_order_case, block_cases, resolutions, strict=True))
        if all(resolutions):
            order = DeletionEvidence.concatenate([*map(collect_input_deletion_evidence, cases)])
            evidence = replace(evidence, order=order, region_count=cases[0].values.shape[1])
        else:
            cases = [_get_order_case(block, None) for block in block_cases]
        if decide_order(evidence.order, alpha).outcome != "inconclusive":
            return evidence
        return replace(evidence, order=add_partners(evidence.order, cases, alpha))

    def collect_ranking_scores(self, case: EvaluationCase, scheme: str | None) -> ScoreSample:
        """Score the share of the best order, less the errors of the values and of their sum."""
        gaps = super().collect_ranking_scores(case, scheme)
        block_cases = [case.select_rows(block) for block in self.get_row_blocks(case)]
        best_gap = np.concatenate([get_best_gap(block) for block in block_cases]).mean()
        effects = EffectEvidence.concatenate([*map(get_effect_evidence, block_cases)])
        scores = (gaps.scores / best_gap if best_gap > 0 else 0) - effects.rows.errors
        if effects.sums is not None and effects.sums.changes.any():
            scores -= effects.sums.errors / effects.sums.changes.mean()
        return replace(gaps, scores=scores)

    def _collect_block(self, case: EvaluationCase) -> AttributionEvidence:
        order = collect_input_deletion_evidence(_get_order_case(case, None))
        has_indices = case.explanation.settings.get(INDEX_SETTING, False)
        return AttributionEvidence(order, get_effect_evidence(case), has_indices=has_indices)

    def _apply_rule(self, evidence: AttributionEvidence, alpha: float) -> Verdict:
        if evidence.has_indices:
            reason = (
                "The model reads some numeric columns as indices, which have no slope to measure. "
                "Give those columns a categorical dtype."
            )
            return Verdict("inconclusive", reason)
        order = decide_order(evidence.order, alpha)
        if evidence.region_count is not None:
            order = replace(order, reason=f"On its {evidence.region_count} regions: {order.reason}")
        effects = evidence.effects
        errors = ScoreSample(effects.rows.errors, effects.features.pool_ids)
        tolerances = effects.tolerances
        verdicts = [decide_features(score_features(effects.features, tolerances, alpha))]
        verdicts += [
            magnitudes.defer_to_own_reference(verdict, effects.base_offsets)
            for verdict in (
                decide_rows(effects.rows, tolerances.max_row_error, alpha),
                magnitudes.decide_mean_error(
                    errors, tolerances.max_mean_error, effects.reference, alpha
                ),
            )
        ]
        if effects.squared_errors is not None:
            verdicts.append(magnitudes.decide_squared_error(effects.squared_errors, alpha))
        if select_worst([order, *verdicts]).outcome != "fail":
            verdicts += [
                decide_features_by_stratum(effects.features, effects.rows, tolerances, alpha),
                decide_words_by_rank(effects.features, tolerances, alpha),
            ]
        if evidence.is_undersampled:
            verdicts = list(map(defer_undersampled_failure, verdicts))
        verdicts = [magnitudes.decide_real_rows(effects.real_rows, alpha), order, *verdicts]
        if effects.sums is not None:
            verdicts.append(magnitudes.decide_sums(effects.sums, alpha))
        if effects.has_unmeasured_groups:
            reason = "A group of columns has no one slope to measure. Audit it without features=."
            verdicts.append(Verdict("inconclusive", reason))
        return _merge_verdicts(verdicts)


class EffectScores(NamedTuple):
    """The inputs of `result.feature_scores` and `result.row_scores`.

    Attributes:
        features: The score of each feature.
        row_errors: Each row's distance from its effects, whatever the other rows; (row_count,).
        max_error: The largest error of a trusted row.
    """

    features: list[FeatureScore]
    row_errors: FloatArray
    max_error: float


def collect_effect_scores(case: EvaluationCase, alpha: float) -> EffectScores:
    """Score each feature and row of an attribution, at the error rate of its verdict."""
    block_cases = [case.select_rows(block) for block in case.context.row_blocks]
    features = FeatureEvidence.concatenate(
        [get_effect_evidence(block).features for block in block_cases]
    )
    row_errors = [compute_row_errors(block) for block in block_cases]
    tolerances = get_tolerances(case.meaning, case.data_kind, case.context.task.codec.layout)
    return EffectScores(
        score_features(features, tolerances, alpha),
        np.concatenate(row_errors),
        tolerances.max_row_error,
    )


@memoize
def get_effect_evidence(case: EvaluationCase) -> EffectEvidence:
    """Return the evidence of one row block, which the check, ranking and tables share."""
    comparison = get_effect_comparison(case)
    context = case.context
    meaning = case.meaning
    errors = comparison.compute_errors()
    reference = f"against {comparison.context.get_reference().description}"
    squared_errors = None
    scheme = comparison.context.resolve_scheme(meaning)
    if meaning == "contribution" and scheme == CONDITIONAL_SCHEME:
        error_squares, effect_squares = comparison.compute_squares()
        squared_errors = ScoreSample(error_squares, case.pool_ids, effect_squares)
    return EffectEvidence(
        RowEvidence.from_errors(errors, context),
        collect_feature_evidence(comparison, case.pool_ids),
        magnitudes.RealRowEvidence(
            comparison.effects.real_changes, comparison.effects.mixed_changes
        ),
        magnitudes.collect_sum_evidence(case),
        get_tolerances(meaning, context.data_kind, context.task.codec.layout),
        "by finite differences" if comparison.context.measures_slopes(meaning) else reference,
        meaning == "sensitivity" and bool(find_column_groups(context.task).any()),
        magnitudes.compute_base_offsets(case),
        squared_errors,
    )


@memoize
def _get_order_case(case: EvaluationCase, regions: Regions | None) -> EvaluationCase:
    """Return the case under the method's reference, with its values summed into `regions`."""
    context = get_region_context(case.context.with_reference(get_method_reference(case)), regions)
    if context is case.context:
        return case
    values = case.values if regions is None else regions.aggregate(case.values)
    if case.meaning == "importance" and context.measures_slopes(case.meaning):
        values = scale_to_effect_units(case, case.values, context, regions)
    order_case = EvaluationCase(context.task.build_explanation(values, case.meaning), context)
    order_case.pool_ids = case.pool_ids
    return order_case


def _merge_verdicts(verdicts: list[Verdict]) -> Verdict:
    """Return the worst verdict, with the reasons of the first few that share its outcome."""
    worst = select_worst(verdicts)
    verdicts = [
        verdict for verdict in verdicts if verdict.outcome == worst.outcome and verdict.reason
    ]
    if worst.outcome != "pass":
        verdicts = verdicts[:_MAX_FINDINGS]
    reasons = [verdict.reason.removesuffix(f" {MORE_ROWS_HINT}") for verdict in verdicts[:-1]]
    return replace(verdicts[0], reason=" ".join([*reasons, verdicts[-1].reason]))
