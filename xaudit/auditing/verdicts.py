"""The outcome of a check."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from xaudit.auditing.statistics import Interval

type Outcome = Literal["pass", "fail", "inconclusive", "not_run"]

MIN_ROWS = 5  # with fewer, the variance between rows is too uncertain for any verdict
MORE_ROWS_HINT = "More rows would decide it."
BUDGET_REASON = "The time budget ended first."
OUTCOMES_WORST_FIRST: tuple[Outcome, ...] = ("fail", "not_run", "inconclusive", "pass")


@dataclass(frozen=True)
class Verdict:
    """The decision of one check on one method.

    Attributes:
        outcome: Stored as the `verdict` column.
        reason: The figures behind the outcome and, if it is inconclusive, the remedy.
        interval: The confidence interval that decided the outcome or left it undecided. It is None
            if no interval did, as when a precondition doesn't hold.
        threshold: The value that `interval` has to exclude.
    """

    outcome: Outcome
    reason: str
    interval: Interval | None = None
    threshold: float | None = None


def select_worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the first verdict with the worst outcome."""
    return min(verdicts, key=lambda verdict: OUTCOMES_WORST_FIRST.index(verdict.outcome))
