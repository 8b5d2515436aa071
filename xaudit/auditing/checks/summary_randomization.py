"""The rule of data randomization and model randomization for summaries."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.randomization import (
    MIN_SIMILARITY_RANGE,
    OUTCOME_PHRASES,
    SimilarityTest,
)
from xaudit.auditing.controls import get_model_reliance
from xaudit.auditing.verdicts import Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import compute_similarity
from xaudit.metrics.randomization import compare_values
from xaudit.models.base import ModelAdapter

_THRESHOLD_POSITION = 0.5


@dataclass(frozen=True, eq=False)
class SummaryRandomizationEvidence(Evidence):
    """Similarities of a summary, which is the same for all rows.

    Attributes:
        self_similarities: To the summary under another seed, shape (row_count,).
        similarities: To the summary of each randomized model.
        model_similarities: Between the feature reliance of each such model and the audited one.
    """

    self_similarities: FloatArray
    similarities: tuple[float, ...]
    model_similarities: tuple[float, ...]


class SummaryRandomization(Check[SummaryRandomizationEvidence]):
    """A summary may stay as similar as the models' feature reliance does, which is often high.

    Attributes:
        intervention: Completes "when the model ..." in the reason.
    """

    is_row_separable = False  # the reliance is a mean over all rows
    intervention: ClassVar[str]

    def _apply_rule(self, evidence: SummaryRandomizationEvidence, alpha: float) -> Verdict:
        floors = np.array(evidence.model_similarities)
        self_similarities = np.full(len(floors), evidence.self_similarities[0])
        test = SimilarityTest(np.array(evidence.similarities), floors, self_similarities)
        verdict = test.decide(_THRESHOLD_POSITION, _THRESHOLD_POSITION, alpha, alpha)
        condition = f"when the model {self.intervention}: {verdict.reason}."
        if test.ranges.mean() < MIN_SIMILARITY_RANGE:
            return Verdict("inconclusive", f"The model relies on the same features {condition}")
        return replace(verdict, reason=f"{OUTCOME_PHRASES[verdict.outcome]} {condition}")


def collect_summary_evidence(
    case: EvaluationCase, variant_values: FloatArray, models: Sequence[ModelAdapter]
) -> SummaryRandomizationEvidence:
    """Compare a summary with the summaries of randomized models.

    Args:
        case: The summary under test.
        variant_values: Their values, of shape (len(models), row_count, feature_count).
        models: The randomized models.

    Returns:
        The similarities of the summaries, and those of the models' feature reliance.
    """
    context = case.context
    similarities = compare_values(case, variant_values)[:, 0]
    model_similarities = compute_similarity(
        get_model_reliance(context, context.task.model),
        np.array([get_model_reliance(context, model) for model in models]),
    )
    return SummaryRandomizationEvidence(
        compare_values(case, case.explain_with_new_seed()),
        tuple(similarities.tolist()),
        tuple(model_similarities.tolist()),
    )
