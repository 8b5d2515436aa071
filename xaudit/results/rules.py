"""Rule explanations: conditions under which a row's prediction does not change."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.formatting import format_count
from xaudit.results.explanation import PER_ROW, Explanation

# (column, low, high) means low < value ≤ high. If both are None, the value must equal the row's.
type Condition = tuple[Any, float | None, float | None]


@dataclass(frozen=True, eq=False, repr=False)
class Rules(Explanation):
    """One rule per row. `values` is 1 for each feature that the rule uses, and otherwise 0.

    Attributes:
        conditions: For each row, the conjunction of conditions.
        rules: Each row's rule as text.
        claimed_precision: The method's estimate of the probability that an input that satisfies
            the rule gets the row's prediction, of shape (row_count,).
    """

    kind: ClassVar[str] = "rule"

    conditions: tuple[tuple[Condition, ...], ...] = field(default=(), metadata=PER_ROW)
    rules: tuple[str, ...] = field(default=(), metadata=PER_ROW)
    claimed_precision: FloatArray | None = field(default=None, metadata=PER_ROW)

    @property
    def rule_count(self) -> float:
        """The mean number of conditions per rule."""
        return float(np.mean([len(rule) for rule in self.conditions]))

    @property
    def heading(self) -> str:
        return f"{self.method}: rules for {format_count(len(self), 'row')}"

    def format_row(self, row_index: int) -> str:
        label = self.format_target(row_index, "rule")
        return f"{label}: {self.rules[row_index]}"
