"""The data randomization check: values must change when the model learns permuted labels."""

from dataclasses import dataclass, replace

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
from xaudit.auditing.verdicts import Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.model_variants import FIRST_PERMUTATION_COUNT
from xaudit.metrics.randomization import explain_after_retraining, get_variant_similarities

_MORE_PERMUTATIONS_HINT = "More permutations would decide it. Raise permutations=."


@dataclass(frozen=True, eq=False)
class DataRandomizationEvidence(Evidence):
    """Similarities to the values of models trained on permuted labels.

    Attributes:
        permutations: Shape (row_count, permutation_count).
        reference: The range in which the similarities are placed.
        may_reflect_frozen_layers: Whether the values are unsigned and only a head was retrained.
    """

    permutations: VariantEvidence
    reference: SimilarityRange
    may_reflect_frozen_layers: bool = False


class _DataRandomizationCheck[E: Evidence](Check[E]):
    """The traits that the data randomization checks of all explanation kinds share."""

    name = "data_randomization"

    def estimate_explanation_count(self, context: EvaluationContext) -> int:
        return 0 if context.retrainer is None else context.permutation_count

    def check_requirements(self, case: EvaluationCase) -> None:
        case.require_explainer()
        count = min(case.context.permutation_count, FIRST_PERMUTATION_COUNT)
        case.context.model_variants.get_permuted_label_models(count)


class DataRandomization(_DataRandomizationCheck[DataRandomizationEvidence]):
    """The values may stay only about as similar as chance or the models themselves do."""

    first_row_count = MIN_LOOK_ROWS
    uses_repeats = True

    def _collect_block(self, case: EvaluationCase) -> DataRandomizationEvidence:
        similarities = get_variant_similarities(case, explain_after_retraining)
        variants = case.context.model_variants
        models = [model for model, _ in case.context.get_permuted_label_models()]
        is_head_only = variants.require_retrainer().is_head_only
        return DataRandomizationEvidence(
            collect_variant_evidence(case, similarities, models),
            get_similarity_range(case),
            may_reflect_frozen_layers=is_head_only and case.meaning == "importance",
        )

    def _apply_rule(self, evidence: DataRandomizationEvidence, alpha: float) -> Verdict:
        reference = evidence.reference
        if verdict := find_unmet_precondition(reference, alpha):
            return verdict
        verdict = decide_dependence(evidence.permutations, reference, alpha, alpha)
        if verdict is None:
            figures = describe_missing_range(evidence.permutations, reference, alpha)
            reason = f"Models of permuted labels behave too much like the real one: {figures}."
            return Verdict("inconclusive", reason)
        if verdict.outcome != "pass" and evidence.may_reflect_frozen_layers:
            return Verdict(
                "inconclusive",
                f"Stays similar under a retrained head: {verdict.reason}. But magnitudes come "
                "from the frozen layers. Pass fit='all'.",
            )
        phrase = OUTCOME_PHRASES[verdict.outcome]
        hint = f" {_MORE_PERMUTATIONS_HINT}" if verdict.outcome == "inconclusive" else ""
        reason = f"{phrase} when the model learns permuted labels: {verdict.reason}.{hint}"
        return replace(verdict, reason=reason)


class SummaryDataRandomization(
    _DataRandomizationCheck[SummaryRandomizationEvidence], SummaryRandomization
):
    """Data randomization for a summary."""

    intervention = "learns permuted labels"

    def _collect_block(self, case: EvaluationCase) -> SummaryRandomizationEvidence:
        variant_values = explain_after_retraining(case)
        models = [model for model, _ in case.context.get_permuted_label_models()]
        return collect_summary_evidence(case, variant_values, models)
