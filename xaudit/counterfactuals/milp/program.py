"""A mixed-integer linear program that is built incrementally and solved by HiGHS."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from xaudit.arrays import FloatArray, IntArray


class Solution(NamedTuple):
    """The result of solving a program.

    Attributes:
        values: The best feasible point found, of shape (variable_count,), if any.
        lower_bound: A bound on the cost of every feasible point; infinite if there is none.
    """

    values: FloatArray | None
    lower_bound: float


class ModelEncoding(NamedTuple):
    """A model within a program. Its scores are `constant + values[variables] @ weights`.

    Attributes:
        variables: Variable indices, of shape (term_count,).
        weights: Shape (term_count, output_count).
        constant: Shape (output_count,).
        decode_row: Maps a solution's values to an encoded row.
        binary_variables: Binary variables that determine the scores, if there are such, so that a
            rejected solution can be excluded by a cut.
    """

    variables: IntArray
    weights: FloatArray
    constant: FloatArray
    decode_row: Callable[[FloatArray], FloatArray]
    binary_variables: IntArray | None


class SolverTimeout(Exception):
    """The deadline passed while a program was being built, or before it was solved."""


class MixedIntegerProgram:
    """Minimizes a linear cost under linear constraints.

    Args:
        deadline: The `time.monotonic()` value at which to stop.

    Attributes:
        constraint_bounds: Each constraint's `(low, high)`, which may be changed between solves.
    """

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._variables: list[tuple[float, float, float, bool]] = []
        self._constraint_variables: list[ArrayLike] = []
        self._constraint_weights: list[ArrayLike] = []
        self._constraint_offsets = [0]
        self.constraint_bounds: list[tuple[float, float]] = []

    def add_variable(
        self, low: float = 0, high: float = 1, cost: float = 0, is_integer: bool = False
    ) -> int:
        """Add a variable in [low, high] with `cost` per unit, and return its index."""
        self._variables.append((low, high, cost, is_integer))
        return len(self._variables) - 1

    def add_constraint(
        self, variables: Sequence[int] | IntArray, weights: ArrayLike, low: float, high: float
    ) -> int:
        """Require `low <= values[variables] @ weights <= high`. Return the constraint's index."""
        self._constraint_variables.append(variables)
        self._constraint_weights.append(weights)
        self._constraint_offsets.append(self._constraint_offsets[-1] + len(variables))
        self.constraint_bounds.append((low, high))
        return len(self.constraint_bounds) - 1

    def limit_cost(self, max_cost: float) -> None:
        """Require the total cost of the variables added so far to be at most `max_cost`."""
        costs = np.array([cost for _, _, cost, _ in self._variables])
        self.add_constraint(np.flatnonzero(costs), costs[costs != 0], -np.inf, max_cost)

    def check_deadline(self) -> float:
        """Return the remaining seconds, or raise `SolverTimeout` if there are none."""
        remaining_seconds = self._deadline - monotonic()
        if remaining_seconds <= 0:
            raise SolverTimeout
        return remaining_seconds

    def solve(self) -> Solution:
        """Solve the program, stopping at the deadline."""
        from scipy import optimize, sparse

        lows, highs, costs, is_integer = np.array(self._variables).T
        weights = np.concatenate(self._constraint_weights)
        variables = np.concatenate(self._constraint_variables).astype(np.int32)
        shape = (len(self.constraint_bounds), len(costs))
        matrix = sparse.csr_matrix((weights, variables, self._constraint_offsets), shape, float)
        matrix.sum_duplicates()
        constraint_lows, constraint_highs = np.array(self.constraint_bounds, float).T
        result = optimize.milp(
            costs,
            integrality=is_integer,
            bounds=optimize.Bounds(lows, highs),
            constraints=optimize.LinearConstraint(matrix, constraint_lows, constraint_highs),
            # With presolve, HiGHS reports some points as optimal that exhaustive search improves.
            options={"time_limit": self.check_deadline(), "mip_rel_gap": 1e-6, "presolve": False},
        )
        if result.status == 2 and "infeasible" in result.message:  # a model error is also status 2
            return Solution(None, np.inf)
        lower_bound = result.get("mip_dual_bound") if is_integer.any() else None
        if result.status == 0 and lower_bound is None:
            lower_bound = result.fun
        return Solution(result.x, max(lower_bound or 0, 0) if result.status < 2 else 0)
