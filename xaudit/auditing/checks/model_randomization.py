"""The model randomization check: values must change at each stage of randomizing the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xaudit.auditing.checks.base import MIN_LOOK_ROWS, Check
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.randomization import (
    OUTCOME_PHRASES,
    SimilarityRange,
    VariantEvidence,
    collect_variant_evidence,
    decide_dependence,
    describe_missing_range,
    find_unmet_precondition,
    get_similarity_range,
)
from xaudit.auditing.checks.summary_randomization import (
    SummaryRandomization,
    SummaryRandomizationEvidence,
    collect_summary_evidence,
)
from xaudit.auditing.controls import get_model_similarity
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict, select_worst
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.metrics.randomization import (
    VariantSimilarities,
    compare_with_variants,
    explain_after_randomizing,
    get_variant_similarities,
)
from xaudit.models.base import ModelAdapter

_TYPICAL_MODEL_COUNT = 4
_REDRAW_COUNT = 6


@dataclass(frozen=True, eq=False)
class ModelRandomizationEvidence(Evidence):
    """Similarities to the values of randomized models.

    Attributes:
        stages: Each stage's means over its pair of models, keyed by its lowest randomized layer.
        reference: The range in which the similarities are placed.
    """

    stages: Mapping[str, VariantEvidence]
    reference: SimilarityRange


class _ModelRandomizationCheck[E: Evidence](Check[E]):
    """The traits that the model randomization checks of all explanation kinds share."""

    name = "model_randomization"

    def estimate_explanation_count(self, context: EvaluationContext) -> int:
        return _TYPICAL_MODEL_COUNT

    def check_requirements(self, case: EvaluationCase) -> None:
        case.require_explainer()
        case.context.model_variants.get_randomized_models(True)


class ModelRandomization(_ModelRandomizationCheck[ModelRandomizationEvidence]):
    """Apply the rule of data randomization at each stage. The worst stage decides."""

    first_row_count = MIN_LOOK_ROWS
    uses_repeats = True

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: ModelRandomizationEvidence,
        alpha: float,
    ) -> ModelRandomizationEvidence:
        """Redraw the last stage if no stage has a range; with few features, that can be chance."""
        if find_unmet_precondition(evidence.reference, alpha) or _decide_stages(evidence, alpha):
            return evidence
        models = _redraw_last_stage(case.context)
        blocks = []
        for block_case in map(case.select_rows, row_blocks):
            values = block_case.explain_with_models(models, "redrawn")
            similarities = compare_with_variants(block_case, values)
            blocks.append(collect_variant_evidence(block_case, similarities, models))
        stage = VariantEvidence.concatenate(blocks).average_models()
        return replace(evidence, stages={**evidence.stages, list(evidence.stages)[-1]: stage})

    def _collect_block(self, case: EvaluationCase) -> ModelRandomizationEvidence:
        similarities = get_variant_similarities(case, explain_after_randomizing, True)
        pairs = case.context.model_variants.get_randomized_models(True)
        stages = {}
        for index, (layer, models) in enumerate(pairs.items()):
            stage = VariantSimilarities(*(array[index] for array in similarities))
            stages[layer] = collect_variant_evidence(case, stage, models).average_models()
        return ModelRandomizationEvidence(stages, get_similarity_range(case))

    def _apply_rule(self, evidence: ModelRandomizationEvidence, alpha: float) -> Verdict:
        if verdict := find_unmet_precondition(evidence.reference, alpha):
            return verdict
        if verdicts := _decide_stages(evidence, alpha):
            return select_worst(verdicts)
        last_stage = list(evidence.stages.values())[-1]
        figures = describe_missing_range(last_stage, evidence.reference, alpha)
        reason = f"The randomized model behaves too much like the real one: {figures}."
        return Verdict("inconclusive", reason)


class SummaryModelRandomization(
    _ModelRandomizationCheck[SummaryRandomizationEvidence], SummaryRandomization
):
    """Model randomization for a summary."""

    intervention = "is randomized"

    def _collect_block(self, case: EvaluationCase) -> SummaryRandomizationEvidence:
        variant_values = np.concatenate(explain_after_randomizing(case, True))
        stages = case.context.model_variants.get_randomized_models(True)
        models = [model for pair in stages.values() for model in pair]
        return collect_summary_evidence(case, variant_values, models)


def _decide_stages(evidence: ModelRandomizationEvidence, alpha: float) -> list[Verdict]:
    """Return the verdicts of the stages that have a range, the most similar stage first."""
    stages = evidence.stages
    verdicts = []
    for layer in sorted(stages, key=lambda name: -stages[name].absolute.mean()):
        verdict = decide_dependence(stages[layer], evidence.reference, alpha, alpha / len(stages))
        if verdict is None:
            continue
        condition = f"when the model is randomized down to {layer!r}"
        if verdict.outcome == "pass":
            condition = f"at each decidable stage of randomizing. Most similar at {layer!r}"
        hint = f" {MORE_ROWS_HINT}" if verdict.outcome == "inconclusive" else ""
        reason = f"{OUTCOME_PHRASES[verdict.outcome]} {condition}: {verdict.reason}.{hint}"
        verdicts.append(replace(verdict, reason=reason))
    return verdicts


@memoize
def _redraw_last_stage(context: EvaluationContext) -> list[ModelAdapter]:
    """Draw more pairs for the last stage, and return the one least similar to the audited model."""

    def draw_pair(index: int) -> list[ModelAdapter]:
        variants = context.model_variants.redraw(index)
        return list(variants.get_randomized_models(True).values())[-1]

    return min(
        map(draw_pair, range(_REDRAW_COUNT)),
        key=lambda pair: sum(get_model_similarity(context, model).absolute for model in pair),
    )
