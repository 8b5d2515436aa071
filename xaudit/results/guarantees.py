"""Explanations with a guarantee: an optimality proof, causal actions or a least-core deficit."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.results.explanation import PER_ROW, Explanation


@dataclass(frozen=True, eq=False, repr=False)
class ProvenCounterfactuals(Counterfactuals):
    """Counterfactuals from an exact solver.

    Attributes:
        bounds: For each row, a lower bound on the distance of any counterfactual; infinite if
            none exists.
        proofs: For each row, the solver status: "optimal", "none exists", "out of time" or
            "bound only".
    """

    bounds: FloatArray = field(default_factory=lambda: np.empty(0), metadata=PER_ROW)
    proofs: tuple[str, ...] = field(default=(), metadata=PER_ROW)

    def format_row(self, row_index: int) -> str:
        bound = f"none is nearer than {self.bounds[row_index]:.4g}"
        descriptions = {
            "optimal": "proven to be the nearest",
            "none exists": "proven: none exists within the constraints and the background's values",
            "out of time": f"the solver timed out; {bound}. Increase seconds=",
            "bound only": f"{bound}; rounding errors prevented a proof of optimality",
        }
        return f"{super().format_row(row_index)}\n    ({descriptions[self.proofs[row_index]]})"


@dataclass(frozen=True, eq=False, repr=False)
class Recourse(Counterfactuals):
    """Interventions in a causal model. `counterfactuals` includes their downstream effects.

    Attributes:
        actions: For each row, the columns to intervene on. Other changes are downstream effects.
        costs: Each row's distance over those columns only; NaN if there is no recourse.
    """

    actions: tuple[tuple[Any, ...], ...] = field(default=(), metadata=PER_ROW)
    costs: FloatArray = field(default_factory=lambda: np.empty(0), metadata=PER_ROW)

    def format_row(self, row_index: int) -> str:
        names = ", ".join(map(str, self.actions[row_index]))
        suffix = (
            f"\n    (act on {names}, at a cost of {self.costs[row_index]:.3g})" if names else ""
        )
        return super().format_row(row_index) + suffix


@dataclass(frozen=True, eq=False, repr=False)
class LeastCore(Explanation):
    """An attribution in the least core of the coalitional game.

    Attributes:
        deficits: For each row, the maximum by which a coalition's value exceeds the sum of its
            members' attributions.
    """

    deficits: FloatArray = field(default_factory=lambda: np.empty(0), metadata=PER_ROW)
