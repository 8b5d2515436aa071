"""A gradient-free search in a generative model's latent space, for any predictive model."""

from collections.abc import Callable

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.explainers.counterfactuals.candidates import Candidates
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem
from xaudit.random_state import create_rng

# (count, latent_dim) codes -> (count, element_count) rows
type Decoder = Callable[[FloatArray], FloatArray]
# Inputs and candidates, each (count, element_count) -> (count,) additional distances
type Penalty = Callable[[FloatArray, FloatArray], FloatArray]

INITIAL_CODE_COUNT = 32
PROPOSALS_PER_STEP = 16
INFEASIBLE_COST = 1e9  # the minimum cost of a candidate that doesn't meet the goal
ELEMENT_BATCH_SIZE = 2**21


class LatentSearch:
    """Minimizes the distance of decoded rows by random local search.

    Args:
        problem: The problem to solve.
        decoder: Maps codes to flattened encoded rows.
        reference_codes: Typical codes, of shape (code_count, latent_dim). Perturbations are their
            differences, and the search stays in their bounding box.
        penalty: An additional cost of candidates.
    """

    def __init__(
        self,
        problem: CounterfactualProblem,
        decoder: Decoder,
        reference_codes: FloatArray,
        penalty: Penalty | None = None,
    ) -> None:
        self._problem = problem
        self._decoder = decoder
        self._reference_codes = reference_codes
        self._penalty = penalty
        self._samples = decoder(reference_codes)
        self._sample_outputs = problem.goal.predict(self._samples)

    def find_nearest(self, step_count: int, input_codes: FloatArray | None = None) -> Candidates:
        """Search for each row's nearest counterfactual.

        Args:
            step_count: The number of search steps.
            input_codes: The rows' codes, of shape (row_count, latent_dim). If None, they are first
                found by inverting the decoder with the same search.

        Returns:
            At most one candidate per row.
        """
        problem = self._problem
        results = problem.inputs.copy()
        is_found = problem.is_satisfied.copy()
        pending = np.flatnonzero(~problem.is_satisfied)
        batch_size = ELEMENT_BATCH_SIZE // (INITIAL_CODE_COUNT * results.shape[1])
        for batch in iter_slices(len(pending), batch_size):
            row_indices = pending[batch]
            distances = problem.distance.compute_pairwise(
                problem.inputs[row_indices], self._samples
            )
            if input_codes is None:
                codes = self._select_initial_codes(distances)
                batch_codes, _, _ = self._minimize_cost(
                    row_indices, codes, codes[:, 0], step_count, requires_goal=False
                )
            else:
                batch_codes = input_codes[row_indices]
            for position, desired_index in enumerate(problem.desired_indices[row_indices]):
                evaluation = problem.goal.evaluate(
                    self._samples, desired_index, self._sample_outputs
                )
                distances[position, ~evaluation.is_strictly_met] += INFEASIBLE_COST
            codes = self._select_initial_codes(distances)
            _, results[row_indices], costs = self._minimize_cost(
                row_indices, codes, batch_codes, step_count, requires_goal=True
            )
            is_found[row_indices] = costs < INFEASIBLE_COST
        return Candidates(np.flatnonzero(is_found), results[is_found])

    def _select_initial_codes(self, costs: FloatArray) -> FloatArray:
        """Return each row's reference codes with the lowest (row_count, code_count) costs."""
        return self._reference_codes[np.argsort(costs, axis=1)[:, :INITIAL_CODE_COUNT]]

    def _minimize_cost(
        self,
        row_indices: IntArray,
        codes: FloatArray,
        input_codes: FloatArray,
        step_count: int,
        requires_goal: bool,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Improve the best of `codes` by noisy steps toward `input_codes`.

        Returns:
            Each row's best code, its decoded row, and its cost.
        """
        rng = create_rng(self._problem.task.seed, "latent")
        reference_codes = self._reference_codes
        low = reference_codes.min(axis=0)
        high = reference_codes.max(axis=0)
        best_codes = codes[:, 0].copy()
        best_values = self._problem.inputs[row_indices]
        min_costs = np.full(len(row_indices), np.inf)
        for step_size in np.geomspace(0.3, 0.03, step_count + 1):
            values, costs = self._evaluate_codes(row_indices, codes, requires_goal)
            improved = np.flatnonzero(costs.min(axis=1) < min_costs)
            best = (improved, costs.argmin(axis=1)[improved])
            best_codes[improved] = codes[best]
            best_values[improved] = values[best]
            min_costs[improved] = costs[best]
            pair_indices = rng.integers(len(reference_codes), size=(2, PROPOSALS_PER_STEP))
            first, second = reference_codes[pair_indices]
            drift_weights, noise_weights = step_size * rng.random((2, PROPOSALS_PER_STEP, 1))
            drifts = 2 * drift_weights * (input_codes - best_codes)[:, None]
            codes = best_codes[:, None] + drifts + noise_weights * (first - second)
            codes = codes.clip(low, high)
        return best_codes, best_values, min_costs

    def _evaluate_codes(
        self, row_indices: IntArray, codes: FloatArray, requires_goal: bool
    ) -> tuple[FloatArray, FloatArray]:
        """Return the decoded rows and the costs of (row_count, code_count, latent_dim) codes."""
        problem = self._problem
        row_indices = np.repeat(row_indices, codes.shape[1])
        inputs = problem.inputs[row_indices]
        values = self._decoder(codes.reshape(len(row_indices), -1))
        if requires_goal:
            values = problem.constraints.project(inputs, values)
        costs = problem.distance(inputs, values)
        if requires_goal:
            if self._penalty is not None:
                costs += self._penalty(inputs, values)
            evaluation = problem.goal.evaluate(values, problem.desired_indices[row_indices])
            infeasible_costs = INFEASIBLE_COST * (1 + np.abs(evaluation.margin))
            costs = np.where(evaluation.is_strictly_met, costs, infeasible_costs)
        return values.reshape(*codes.shape[:2], -1), costs.reshape(codes.shape[:2])
