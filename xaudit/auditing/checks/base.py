"""The interface of a check."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MIN_ROWS, Verdict
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.row_blocks import RowBlock

MIN_LOOK_ROWS = 16  # enough for a rule on a mean that is far from its threshold
CALIBRATED_LOOK_ROWS = 200  # enough to see faults in single features and in a few rows


class Check[E: Evidence](ABC):
    """Collects evidence one row block at a time, and decides from the evidence alone.

    A subclass implements `_collect_block` and `_apply_rule`. Instances hold no mutable state.

    Attributes:
        name: The name in `checks=` and in the verdicts table.
        has_pass_threshold: False if only a user's limit can make it pass or fail.
        min_row_count: With fewer rows, the verdict is inconclusive.
        is_row_separable: Whether a row's evidence can be collected from its block alone.
        first_row_count: The rows of the first look with early stopping; None to use all at once.
        uses_repeats: Whether all rows share perturbations or permutations, of which the first look
            takes fewer. Otherwise the rule is on single rows, which a sample can miss.
        refines_failures: Whether `refine_evidence` may also overturn a failure.
        ranks_methods: Whether `collect_ranking_scores` is implemented.
        uses_removal_scheme: Whether the ranking scores depend on the removal scheme.
    """

    name: str
    has_pass_threshold: ClassVar[bool] = True
    min_row_count: ClassVar[int] = MIN_ROWS
    is_row_separable: ClassVar[bool] = True
    first_row_count: ClassVar[int | None] = None
    uses_repeats: ClassVar[bool] = False
    refines_failures: ClassVar[bool] = False
    ranks_methods: ClassVar[bool] = False
    uses_removal_scheme: ClassVar[bool] = False

    def estimate_explanation_count(self, context: EvaluationContext) -> int:
        """Return approximately how many times the check re-explains every row."""
        return 0

    def check_requirements(self, case: EvaluationCase) -> None:
        """Raise if the check can't run on any rows of `case`, so that no look is tried."""
        if self.estimate_explanation_count(case.context):
            case.require_explainer()

    def get_row_blocks(self, case: EvaluationCase) -> list[RowBlock]:
        """Return the row blocks in which to collect evidence on `case`."""
        reexplains = self.estimate_explanation_count(case.context) > 0
        return case.get_row_blocks(is_row_separable=self.is_row_separable, reexplains=reexplains)

    def collect_evidence(self, case: EvaluationCase, row_block: RowBlock) -> E:
        """Collect the evidence of one block, with model work for its rows only.

        Args:
            case: The explanation of all rows.
            row_block: One of `get_row_blocks(case)`.

        Raises:
            NotApplicableError: If the check can't run on this case.
        """
        return self._collect_block(case.select_rows(row_block))

    def refine_evidence(
        self, case: EvaluationCase, row_blocks: Sequence[RowBlock], evidence: E, alpha: float
    ) -> E:
        """Add the measurements that justify their cost only after a verdict other than a pass.

        Args:
            case: The explanation of all rows.
            row_blocks: The blocks that `evidence` covers.
            evidence: The concatenated evidence, which `decide` didn't pass at `alpha`.
            alpha: The error rate passed to `decide`.

        Returns:
            Evidence on the same rows; `evidence` itself if there is nothing to add.
        """
        return evidence

    def decide(self, evidence: E, alpha: float) -> Verdict:
        """Return the verdict. This is a pure function of its arguments.

        Args:
            evidence: The evidence of one row block, or of several concatenated.
            alpha: The error rate that the verdict's intervals may use.
        """
        if evidence.row_count < self.min_row_count:
            reason = f"Too few rows to tell: audit at least {self.min_row_count}."
            return Verdict("inconclusive", reason)
        return self._apply_rule(evidence, alpha)

    def collect_ranking_scores(self, case: EvaluationCase, scheme: str | None) -> ScoreSample:
        """Return per-row scores that order the methods of one meaning; higher is better.

        Args:
            case: The explanation of all rows.
            scheme: A removal scheme; None for the default.
        """
        raise NotImplementedError

    @abstractmethod
    def _collect_block(self, case: EvaluationCase) -> E:
        """Collect evidence on the case of one row block."""

    @abstractmethod
    def _apply_rule(self, evidence: E, alpha: float) -> Verdict:
        """Decide from evidence on at least `min_row_count` rows."""
