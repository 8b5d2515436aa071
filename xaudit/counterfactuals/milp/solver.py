"""The nearest row that meets a goal, with a lower bound on the distance of every such row.

The program relaxes the goal slightly, so that its bound holds despite rounding errors. Each of its
solutions is then verified with the model.
"""

from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import numpy as np
from scipy.special import logit, softmax

from xaudit.arrays import FloatArray
from xaudit.counterfactuals.constraints import Constraints
from xaudit.counterfactuals.distance import Distance
from xaudit.counterfactuals.goal import Goal
from xaudit.counterfactuals.milp.domain import ValueDomain
from xaudit.counterfactuals.milp.layers import extract_layers
from xaudit.counterfactuals.milp.network import NetworkEncoder
from xaudit.counterfactuals.milp.program import (
    MixedIntegerProgram,
    ModelEncoding,
    Solution,
    SolverTimeout,
)
from xaudit.counterfactuals.milp.trees import TreeEncoder
from xaudit.errors import NotApplicableError
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import find_tree_ensemble
from xaudit.models.decision_threshold import find_logistic_gain
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_positive

DEFAULT_TIMEOUT_SECONDS = 10.0  # per row
MAX_RELATIVE_GAP = 1e-3  # a decision boundary can be approached but not attained
MAX_VERIFICATION_ROWS = 500
GOAL_MARGINS = 4.0 ** np.arange(1, 7)  # in score tolerances
# The unit of goal constraints, in score tolerances; it makes the solver's tolerance negligible.
GOAL_CONSTRAINT_UNIT = 1e3

type ScoreConstraint = tuple[FloatArray, float]  # (weights, minimum of scores @ weights)


@dataclass
class Proof:
    """The best counterfactual of one row, with a lower bound.

    Attributes:
        nearest: The nearest valid counterfactual found, of shape (column_count,), if any.
        distance: Its distance from the row; infinite if there is none.
        lower_bound: A bound on the distance of every valid counterfactual.
        timed_out: Whether the timeout ended the solver before the proof was complete.
    """

    nearest: FloatArray | None
    distance: float
    lower_bound: float = 0.0
    timed_out: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether `nearest` is proven optimal, or it is proven that none exists."""
        return self.lower_bound >= self.distance * (1 - MAX_RELATIVE_GAP) - 1e-4


class MilpSolver:
    """Finds provably nearest counterfactuals of a linear model, trees or a ReLU network.

    Args:
        task: The model, the background and the rows that will be solved.
        goal: The condition to meet.
        constraints: The allowed changes.
        distance: The cost to minimize.
        timeout_seconds: The time limit per row.

    Raises:
        NotApplicableError: If the model or the goal can't be encoded.
    """

    def __init__(
        self,
        task: ExplanationTask,
        goal: Goal,
        constraints: Constraints,
        distance: Distance,
        timeout_seconds: float,
    ) -> None:
        check_positive("seconds", timeout_seconds)
        self._goal = goal
        self._timeout_seconds = timeout_seconds
        model = task.model.with_scale(task.output_spec.available_scales[0])
        output_spec = model.output_spec
        output_spec.check_single_target("A proof")
        min_probability = goal.get_min_probability(1)
        if min_probability is None and not output_spec.is_regression and not model.predicts_argmax:
            raise NotApplicableError(
                "A proof needs the predicted class to have the highest output, but the model has "
                "a custom decision rule. Pass its threshold as probability=, or use "
                "'counterfactual'."
            )
        self._encoder = _build_encoder(model)
        inputs = np.concatenate([task.inputs, task.background.inputs[:MAX_VERIFICATION_ROWS]])
        scores = self._encoder.predict_scores(inputs)
        outputs = model.predict(inputs)
        if self._encoder.has_softmax:
            self._intercepts = np.zeros(scores.shape[1])
            errors = softmax(scores, axis=1) - outputs
        else:
            self._intercepts = np.median(outputs - scores, axis=0)
            errors = scores + self._intercepts - outputs
        max_error = np.abs(errors).max()
        if max_error > 1e-4 * np.abs(outputs).max():
            raise _build_unsupported_error(model)
        scores = scores + self._intercepts
        self._score_tolerance = 4 * max_error + 1e-6 * np.abs(scores).max() + 1e-9
        self._scores_are_probabilities = (
            output_spec.scale == "probability" and not self._encoder.has_softmax
        )
        if min_probability is not None and not self._scores_are_probabilities:
            self._gain = _require_logistic_gain(min_probability, scores, goal.predict(inputs))
        self._domain = ValueDomain(
            task.background, task.inputs, constraints, distance, self._encoder.transform_inputs
        )
        self._encoder.prepare_domain(self._domain)

    def find_nearest(self, row: FloatArray, desired_index: int, incumbents: FloatArray) -> Proof:
        """Solve for one row.

        Args:
            row: One of the task's inputs, of shape (column_count,).
            desired_index: The desired output index.
            incumbents: Zero or more valid counterfactuals, of shape (count, column_count). Only
                nearer ones are searched for.

        Returns:
            The nearest counterfactual found, with a lower bound.
        """
        proof = Proof(None, np.inf)
        distances = self._domain.distance(row, incumbents)
        for incumbent, distance in zip(incumbents, distances, strict=True):
            if distance < proof.distance:
                proof = Proof(incumbent, distance)
        deadline = monotonic() + self._timeout_seconds
        if proof.distance > 0:
            with suppress(SolverTimeout):
                self._improve_proof(proof, MixedIntegerProgram(deadline), row, desired_index)
        proof.lower_bound = min(proof.lower_bound, proof.distance)
        proof.timed_out = not proof.is_complete and monotonic() >= deadline
        return proof

    def _improve_proof(
        self, proof: Proof, program: MixedIntegerProgram, row: FloatArray, desired_index: int
    ) -> None:
        """Lower the distance and raise the bound of `proof`, in place."""
        max_cost = proof.distance * (1 - 1e-5)
        feature_options = list(self._domain.iter_options(row, max_cost))
        if not all(len(options.costs) for options in feature_options):
            proof.lower_bound = np.inf
            return
        encoding = self._encoder.encode_model(program, row, feature_options, max_cost)
        program.limit_cost(max_cost)
        tolerance = self._score_tolerance
        thresholds = {}
        for weights, minimum in self._build_score_constraints(desired_index):
            coefficients = encoding.weights @ weights / tolerance / GOAL_CONSTRAINT_UNIT
            index = program.add_constraint(encoding.variables, coefficients, 0, np.inf)
            constant = (encoding.constant + self._intercepts) @ weights
            thresholds[index] = (minimum - constant) / tolerance

        def solve_with_margin(margin: float) -> Solution:
            for index, threshold in thresholds.items():
                low = (threshold + margin) / GOAL_CONSTRAINT_UNIT
                program.constraint_bounds[index] = (low, np.inf)
            return program.solve()

        def accept_solution(values: FloatArray) -> bool:
            return self._accept_solution(proof, encoding, values, row, desired_index)

        margins = GOAL_MARGINS
        while True:
            relaxed_values, lower_bound = solve_with_margin(-1)
            proof.lower_bound = max(proof.lower_bound, min(lower_bound, max_cost))
            if relaxed_values is None or accept_solution(relaxed_values):
                return
            for margin in margins:
                values = solve_with_margin(margin).values
                if values is None or accept_solution(values):
                    break
            if proof.is_complete or encoding.binary_variables is None:
                return
            # Exclude the rejected solution with a no-good cut, and solve only the relaxation again.
            margins = margins[:0]
            active = encoding.binary_variables[relaxed_values[encoding.binary_variables] > 0.5]
            program.add_constraint(active, np.ones(len(active)), -np.inf, len(active) - 1)

    def _accept_solution(
        self,
        proof: Proof,
        encoding: ModelEncoding,
        values: FloatArray,
        row: FloatArray,
        desired_index: int,
    ) -> bool:
        """Return whether a solution is valid for the model, and store it in `proof` if nearer."""
        domain = self._domain
        candidate = domain.round_to_dtypes(encoding.decode_row(values)[None])
        evaluation = self._goal.evaluate(candidate, desired_index)
        has_fractional_change = (candidate % 1)[candidate != row].any()
        is_discrete = encoding.binary_variables is not None or not has_fractional_change
        is_met = evaluation.is_met if is_discrete else evaluation.is_strictly_met
        if not is_met[0] or domain.constraints.find_violations(row, candidate).any():
            return False
        distance = float(domain.distance(row, candidate[0]))
        if distance < proof.distance:
            proof.nearest = candidate[0]
            proof.distance = distance
        return True

    def _build_score_constraints(self, desired_index: int) -> list[ScoreConstraint]:
        """Express the goal as linear constraints on the scores."""
        goal = self._goal
        basis = np.eye(len(self._intercepts))
        if goal.between is not None:
            low, high = goal.between
            sides = [(basis[0], low), (-basis[0], -high)]
            return [(weights, minimum) for weights, minimum in sides if np.isfinite(minimum)]
        probability = goal.get_min_probability(desired_index)
        if probability is None:
            resolution = self._encoder.score_resolution  # a tie goes to the lower output index
            return [
                (basis[desired_index] - basis[index], resolution if index < desired_index else 0.0)
                for index in range(len(basis))
                if index != desired_index
            ]
        if self._scores_are_probabilities:
            return [(basis[desired_index], probability)]
        # A float32 probability may round up to `probability`.
        min_difference = logit(probability * (1 - 2e-7)) / self._gain
        return [(basis[desired_index] - basis[1 - desired_index], min_difference)]


def _build_encoder(model: ModelAdapter) -> TreeEncoder | NetworkEncoder:
    """Return the encoder for the model's structure, or raise `NotApplicableError`."""
    if (ensemble := find_tree_ensemble(model)) is not None:
        return TreeEncoder(model, ensemble)
    if (network := extract_layers(model)) is None:
        raise _build_unsupported_error(model)
    return NetworkEncoder(model, *network)


def _build_unsupported_error(model: ModelAdapter) -> NotApplicableError:
    """Build the error for a model that can't be encoded."""
    name = type(getattr(model, "steps", [model.user_model])[-1]).__name__
    return NotApplicableError(
        f"No proof is possible for this {name}. A proof needs a linear model, trees, or a ReLU "
        "network (scikit-learn's, or an nn.Sequential of Linear, ReLU, BatchNorm1d and Dropout), "
        "after steps that transform each column separately. Use 'counterfactual', which supports "
        "any model."
    )


def _require_logistic_gain(
    probability: float, scores: FloatArray, probabilities: FloatArray
) -> float:
    """Return the log-odds per unit of difference between two scores, for a probability goal."""
    if scores.shape[1] == 2 and probability < 1:
        gain = find_logistic_gain(np.diff(scores)[:, 0], probabilities[:, 1])
        if gain is not None:
            return gain
    raise NotApplicableError(
        f"A proof for probability={probability} needs a tree ensemble that averages probabilities, "
        "or a logistic model of two classes and a probability below 1. Omit probability= and "
        "decision_threshold=, or use 'counterfactual'."
    )
