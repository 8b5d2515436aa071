"""Data and model randomization of pairs, by the rules for other values."""

from collections.abc import Sequence

from xaudit.auditing.checks.data_randomization import DataRandomization, DataRandomizationEvidence
from xaudit.auditing.checks.model_randomization import (
    ModelRandomization,
    ModelRandomizationEvidence,
)
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.pair_case import get_pair_case
from xaudit.evaluation.row_blocks import RowBlock


class PairDataRandomization(DataRandomization):
    """The pairs must change when the model learns permuted labels."""

    def _collect_block(self, case: EvaluationCase) -> DataRandomizationEvidence:
        return super()._collect_block(get_pair_case(case))


class PairModelRandomization(ModelRandomization):
    """The pairs must change at each stage of randomizing the model."""

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: ModelRandomizationEvidence,
        alpha: float,
    ) -> ModelRandomizationEvidence:
        return super().refine_evidence(get_pair_case(case), row_blocks, evidence, alpha)

    def _collect_block(self, case: EvaluationCase) -> ModelRandomizationEvidence:
        return super()._collect_block(get_pair_case(case))
