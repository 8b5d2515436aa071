"""Counterfactual explanations: changes to a row that produce the desired outcome."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray
from xaudit.formatting import format_count
from xaudit.results.explanation import PER_ROW, Explanation


@dataclass(frozen=True, eq=False, repr=False)
class Counterfactuals(Explanation):
    """Counterfactuals for each row.

    `target` is the desired class, and `values` is each feature's mean share of the distance.

    Attributes:
        counterfactuals: For each row, its counterfactuals in the container type of X; empty if
            the search returned none, and None if they were saved without training rows.
        valid: For each row, whether each counterfactual satisfies the goal and the constraints.
        problems: For each row, each counterfactual's violations as text; empty if it is valid.
        changes: For each row, each counterfactual's changes as text.
        distances: For each row, each counterfactual's distance in median absolute deviations.
        probability: Minimum probability of the desired class, if the goal sets one.
        between: Desired output range, for a regression.
        constraints: The options that constrained the changes.
        copies_background: Whether a row has a counterfactual that equals a background row, or takes
            a value that few background rows have, of shape (row_count,); None if unknown.
    """

    kind: ClassVar[str] = "counterfactual"

    counterfactuals: tuple[Any, ...] = field(default=(), metadata=PER_ROW)
    valid: tuple[BoolArray, ...] = field(default=(), metadata=PER_ROW)
    problems: tuple[tuple[str, ...], ...] = field(default=(), metadata=PER_ROW)
    changes: tuple[tuple[str, ...], ...] = field(default=(), metadata=PER_ROW)
    distances: tuple[FloatArray, ...] = field(default=(), metadata=PER_ROW)
    probability: float | None = None
    between: tuple[float, float] | None = None
    constraints: Mapping[str, Any] = field(default_factory=dict)
    copies_background: BoolArray | None = field(default=None, metadata=PER_ROW, kw_only=True)

    @property
    def found(self) -> BoolArray:
        """Whether each row has a valid counterfactual, of shape (row_count,)."""
        return np.array([valid.any() for valid in self.valid], dtype=bool)

    @property
    def summary(self) -> pd.DataFrame:
        """One record per counterfactual."""
        fields_by_row = zip(self.changes, self.distances, self.valid, self.problems, strict=True)
        records = [
            (row_index, *record)
            for row_index, row_fields in enumerate(fields_by_row)
            for record in zip(*row_fields, strict=True)
        ]
        return pd.DataFrame(records, columns=["row", "changes", "distance", "valid", "problem"])

    def format_goal(self, row_index: int) -> str:
        """Format the desired class or output range of one row."""
        if self.target is None or self.between is not None:
            low, high = self.between or (-np.inf, np.inf)
            return f"{self.format_target(row_index, 'an output')} from {low:g} to {high:g}"
        threshold = "" if self.probability is None else f" with probability {self.probability:g}"
        return self.format_target(row_index, "") + threshold

    @property
    def heading(self) -> str:
        row_count_text = format_count(len(self), "row")
        return f"{self.method}: valid counterfactuals for {self.found.sum()} of {row_count_text}"

    def format_row(self, row_index: int) -> str:
        lines = [
            f"\n    {change}" + (f" [invalid: {problem}]" if problem else "")
            for change, problem in zip(
                self.changes[row_index], self.problems[row_index], strict=True
            )
        ]
        return f"to get {self.format_goal(row_index)}:{''.join(lines) or ' none found'}"
