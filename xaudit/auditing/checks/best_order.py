"""Evidence on whether the best feature order differs between rows."""

from dataclasses import dataclass

from xaudit.arrays import FloatArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.evaluation import deletion_curves, order_search
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.removal import RemovalContext
from xaudit.results.explanation import Meaning

_MAX_PARTNER_FRACTION = 0.9  # of the best gap, for the order to count as row-dependent


@dataclass(frozen=True, eq=False)
class BestOrderEvidence(Evidence):
    """Deletion gaps of shape (row_count,), for the orders that a search finds.

    Attributes:
        gaps: For each row's best order.
        partner_gaps: For the best order of the row's partner.
    """

    gaps: FloatArray
    partner_gaps: FloatArray

    @property
    def is_row_dependent(self) -> bool:
        return bool(self.partner_gaps.mean() < _MAX_PARTNER_FRACTION * self.gaps.mean())


@memoize
def get_best_order_evidence(context: RemovalContext, meaning: Meaning) -> BestOrderEvidence:
    """Return the evidence of one row block. All methods of one meaning share it."""
    scheme = context.resolve_scheme(meaning)
    best_values = order_search.search_best_values(context, meaning, scheme)
    return BestOrderEvidence(
        order_search.compute_best_gap(context, meaning, scheme),
        deletion_curves.compute_gap(context, best_values[context.get_partner_indices()], meaning),
    )
