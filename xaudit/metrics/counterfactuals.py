"""Validity, cost and robustness of counterfactuals.

A row that already meets the goal and the constraints scores NaN. Costs are averaged over valid
counterfactuals only, so that a method gains nothing from near but invalid ones.
"""

from dataclasses import dataclass
from functools import partial
from math import inf
from typing import cast

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different, safe_divide
from xaudit.counterfactuals.constraints import Constraints
from xaudit.counterfactuals.distance import Distance
from xaudit.counterfactuals.goal import Goal
from xaudit.data.codec import InputCodec
from xaudit.errors import InputError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.registry import metric
from xaudit.models.base import ModelAdapter
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.validation import check_integer, check_positive

_MAX_REFERENCE_ROWS = 5000
_NOISE_DRAW_COUNT = 20

counterfactual_metric = partial(metric, explains=("counterfactual",), is_default=True)


@dataclass(frozen=True, eq=False)
class EvaluatedCounterfactuals:
    """The counterfactuals of all rows, concatenated and re-evaluated on the audited model.

    Attributes:
        goal: The prediction that a counterfactual must achieve.
        constraints: The permitted changes.
        distance: The cost of a change.
        needs_counterfactual: Whether a row misses the goal or violates a constraint; shape
            (row_count,). The other arrays have one entry per counterfactual.
        row_indices: The index of its original row.
        inputs: Its original row, flattened; shape (counterfactual_count, element_count).
        candidates: The counterfactuals, of the same shape.
        desired_indices: The output index of its desired class.
        is_met: Whether it meets the goal.
        is_allowed: Whether it satisfies the constraints.
    """

    goal: Goal
    constraints: Constraints
    distance: Distance
    needs_counterfactual: BoolArray
    row_indices: IntArray
    inputs: FloatArray
    candidates: FloatArray
    desired_indices: IntArray
    is_met: BoolArray
    is_allowed: BoolArray

    @property
    def is_valid(self) -> BoolArray:
        """Whether each counterfactual meets the goal and satisfies the constraints."""
        return self.is_met & self.is_allowed

    def average_per_row(self, scores: np.ndarray, mask: BoolArray | bool = True) -> FloatArray:
        """Average the scores of each row's counterfactuals.

        Args:
            scores: Shape (counterfactual_count,). NaN is ignored.
            mask: Selects the counterfactuals to include.

        Returns:
            Means of shape (row_count,); NaN for a row that needs no counterfactual or has none.
        """
        is_included = mask & self.needs_counterfactual[self.row_indices] & ~np.isnan(scores)
        row_indices = self.row_indices[is_included]
        totals = np.bincount(row_indices, scores[is_included], len(self.needs_counterfactual))
        return safe_divide(totals, np.bincount(row_indices, minlength=len(totals)))

    def average_valid(self, scores: np.ndarray) -> FloatArray:
        """Average the scores of each row's valid counterfactuals; see `average_per_row`."""
        return self.average_per_row(scores, self.is_valid)

    def select_valid(self, row_index: int) -> FloatArray:
        """Return one row's valid counterfactuals, of shape (valid_count, element_count)."""
        return self.candidates[self.is_valid & (self.row_indices == row_index)]


@memoize
def evaluate_counterfactuals(case: EvaluationCase) -> EvaluatedCounterfactuals:
    """Evaluate a case's counterfactuals against their goal and constraints.

    Args:
        case: A case whose explanation is a `Counterfactuals`. Its validity flags aren't trusted.

    Returns:
        The encoded counterfactuals and their validity.
    """
    task = case.context.task
    explanation = cast(Counterfactuals, case.explanation)
    goal = Goal.from_options(task.model, explanation.probability, explanation.between)
    constraints = Constraints(task.background, **explanation.constraints)
    inputs = task.inputs.reshape(len(task.inputs), -1)
    desired_indices = task.output_indices
    if task.target_labels is not None and explanation.target is not None:
        desired_indices = task.output_spec.get_output_indices(explanation.target)
    # The empty slice provides the shape if there are no counterfactuals.
    candidates = np.concatenate([inputs[:0], *_encode_counterfactuals(explanation, task.codec)])
    row_indices = np.repeat(np.arange(len(inputs)), [len(flags) for flags in explanation.valid])
    misses_goal = ~goal.evaluate(inputs, desired_indices).is_met
    return EvaluatedCounterfactuals(
        goal=goal,
        constraints=constraints,
        distance=Distance(task.background),
        needs_counterfactual=misses_goal | constraints.find_violations(inputs, inputs).any(axis=1),
        row_indices=row_indices,
        inputs=inputs[row_indices],
        candidates=candidates,
        desired_indices=desired_indices[row_indices],
        is_met=goal.evaluate(candidates, desired_indices[row_indices]).is_met,
        is_allowed=~np.any(constraints.find_violations(inputs[row_indices], candidates), axis=1),
    )


@counterfactual_metric("fidelity", "higher", name="validity", bounds=(0, 1))
def validity(case: EvaluationCase) -> FloatArray:
    """The fraction of counterfactuals that achieve the desired prediction."""
    evaluated = evaluate_counterfactuals(case)
    return evaluated.average_per_row(evaluated.is_met)


@counterfactual_metric("fidelity", "lower", name="constraint_violations", bounds=(0, 1))
def constraint_violations(case: EvaluationCase) -> FloatArray:
    """The fraction of counterfactuals that violate a constraint."""
    evaluated = evaluate_counterfactuals(case)
    return evaluated.average_per_row(~evaluated.is_allowed)


@counterfactual_metric("fidelity", "higher", name="coverage", bounds=(0, 1))
def coverage(case: EvaluationCase) -> FloatArray:
    """The indicator that a row has at least one valid counterfactual."""
    needs_counterfactual = evaluate_counterfactuals(case).needs_counterfactual
    return np.where(needs_counterfactual, closeness.evaluate(case) > 0, np.nan)


@counterfactual_metric("fidelity", "lower", name="proximity", bounds=(0, inf))
def proximity(case: EvaluationCase) -> FloatArray:
    """The mean distance from a row to its valid counterfactuals, in median absolute deviations."""
    evaluated = evaluate_counterfactuals(case)
    return evaluated.average_valid(evaluated.distance(evaluated.inputs, evaluated.candidates))


@counterfactual_metric("fidelity", "higher", name="closeness", bounds=(0, 1))
def closeness(case: EvaluationCase) -> FloatArray:
    """The reciprocal of 1 + the distance to the nearest valid counterfactual; 0 without one."""
    evaluated = evaluate_counterfactuals(case)
    distances = evaluated.distance(evaluated.inputs, evaluated.candidates)
    scores = np.zeros(len(evaluated.needs_counterfactual))
    np.maximum.at(scores, evaluated.row_indices, evaluated.is_valid / (1 + distances))
    return np.where(evaluated.needs_counterfactual, scores, np.nan)


@counterfactual_metric("fidelity", "higher", name="diversity", bounds=(0, inf))
def diversity(case: EvaluationCase) -> FloatArray:
    """The mean pairwise distance between a row's valid counterfactuals; 0 if it has only one."""
    evaluated = evaluate_counterfactuals(case)
    mean_distances = np.zeros(len(evaluated.candidates))
    for index in np.flatnonzero(evaluated.is_valid):
        row_candidates = evaluated.select_valid(evaluated.row_indices[index])
        distances = evaluated.distance(evaluated.candidates[index], row_candidates)
        mean_distances[index] = distances.sum() / max(len(row_candidates) - 1, 1)
    return evaluated.average_valid(mean_distances)


@counterfactual_metric("fidelity", "lower", name="implausibility", bounds=(0, inf))
def implausibility(case: EvaluationCase) -> FloatArray:
    """The mean distance to the nearest background row that has the desired prediction."""
    evaluated = evaluate_counterfactuals(case)
    background = case.context.task.background
    rng = case.context.create_rng("plausibility")
    sample = background.inputs[rng.permutation(len(background))[:_MAX_REFERENCE_ROWS]]
    references_by_output = evaluated.goal.select_satisfying(
        sample.reshape(len(sample), -1), evaluated.desired_indices
    )
    distances = np.zeros(len(evaluated.candidates))
    for output_index, references in references_by_output.items():
        mask = evaluated.desired_indices == output_index
        distances[mask] = evaluated.distance.compute_nearest(evaluated.candidates[mask], references)
    return evaluated.average_valid(distances)


@counterfactual_metric("sparsity", "lower", name="features_changed", bounds=(0, inf))
def features_changed(case: EvaluationCase) -> FloatArray:
    """The mean number of features that a valid counterfactual changes."""
    evaluated = evaluate_counterfactuals(case)
    is_changed = evaluated.distance.compute_per_feature(evaluated.inputs, evaluated.candidates) > 0
    return evaluated.average_valid(is_changed.sum(axis=1))


@counterfactual_metric("stability", "higher", name="validity_with_errors", bounds=(0, 1))
def validity_with_errors(case: EvaluationCase, error: float = 0.1) -> FloatArray:
    """The probability that a counterfactual stays valid under noise on its changed numeric values.

    Args:
        error: The standard deviation of the Gaussian noise, in median absolute deviations.
    """
    check_positive("error", error)
    evaluated = evaluate_counterfactuals(case)
    candidates = evaluated.candidates
    rng = case.context.create_rng("errors")
    is_perturbed = is_different(evaluated.inputs, candidates) & ~evaluated.distance.is_category
    success_counts = np.zeros(len(candidates))
    for _ in range(_NOISE_DRAW_COUNT):
        noise = error * evaluated.distance.scales * rng.standard_normal(candidates.shape)
        projected = evaluated.constraints.project(evaluated.inputs, candidates + noise)
        perturbed = np.where(is_perturbed, projected, candidates)
        success_counts += _meets_relaxed_goal(evaluated, evaluated.goal.model, perturbed)
    return evaluated.average_valid(success_counts / _NOISE_DRAW_COUNT)


@counterfactual_metric(
    "stability", "higher", name="validity_after_retraining", bounds=(0, 1), cost="retrains"
)
def validity_after_retraining(case: EvaluationCase, models: int = 5) -> FloatArray:
    """The fraction of counterfactuals that stay valid after retraining on a bootstrap sample.

    Args:
        models: The number of retrained models. The scores have one column for each.
    """
    check_integer("models", models)
    evaluated = evaluate_counterfactuals(case)
    scores = [
        evaluated.average_valid(_meets_relaxed_goal(evaluated, model, evaluated.candidates))
        for model in _fit_bootstrap_models(case.context.root, models)
    ]
    return np.column_stack(scores)


def _encode_counterfactuals(explanation: Counterfactuals, codec: InputCodec) -> list[FloatArray]:
    """Encode the counterfactuals in row order, as batches of shape (batch_size, element_count)."""
    if any(batch is None for batch in explanation.counterfactuals):
        raise InputError(
            f"The counterfactuals of {explanation.method} were saved without training rows, so "
            "some are missing. Explain again, or save the audit with rows=True."
        )
    pairs = zip(explanation.counterfactuals, explanation.valid, strict=True)
    batches = [batch for batch, flags in pairs if len(flags)]
    if batches and isinstance(batches[0], pd.DataFrame):
        batches = [pd.concat(batches)]
    encoded_batches = [codec.encode(batch, "A counterfactual") for batch in batches]
    return [batch.reshape(len(batch), -1) for batch in encoded_batches]


def _meets_relaxed_goal(
    evaluated: EvaluatedCounterfactuals, model: ModelAdapter, candidates: FloatArray
) -> BoolArray:
    """Test the goal on `model`. `probability=` is a safety margin, so the class alone suffices."""
    goals = [
        Goal.from_options(model, probability, evaluated.goal.between)
        for probability in {None, evaluated.goal.probability}
    ]
    return np.logical_or.reduce(
        [goal.evaluate(candidates, evaluated.desired_indices).is_met for goal in goals]
    )


@memoize
def _fit_bootstrap_models(context: EvaluationContext, model_count: int) -> list[ModelAdapter]:
    retrainer = context.model_variants.require_retrainer()
    training_sets = [
        retrainer.sample_bootstrap(context.create_rng("bootstrap", index))
        for index in range(model_count)
    ]
    return context.model_variants.fit_models(training_sets, context.derive_seed("bootstrap"))
