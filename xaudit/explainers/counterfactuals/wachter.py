"""The gradient method of Wachter et al. (2017), batched over rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.counterfactuals.dummies import compute_switch_gradients
from xaudit.explainers.baselines import get_differentiable_model
from xaudit.explainers.counterfactuals.candidates import Candidates, flatten_rows
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
)
from xaudit.explainers.gradient_check import check_gradients
from xaudit.models.capabilities import Differentiable
from xaudit.models.target import OutputIndexTarget
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

INITIAL_STEP_SIZE = 0.25  # in median absolute deviations
FINAL_STEP_SIZE = 0.002
WEIGHT_GROWTH_FACTOR = 1.1
MAX_WEIGHT = 20


@register_counterfactual_method(
    "wachter", kinds=("table", "image", "series"), needs_gradients=True, on_embeddings=False
)
def explain_wachter(
    task: ExplanationTask, steps: int = 300, **problem_options: Any
) -> Counterfactuals:
    """Minimize weight × hinge loss + distance by proximal gradient descent.

    Each row has a separate weight, which increases while the goal isn't met.

    Args:
        task: The rows to explain, with a differentiable model.
        steps: The number of gradient steps.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        Each row's nearest valid iterate, if any.
    """
    check_integer("steps", steps)
    problem = CounterfactualProblem.from_task(task, **problem_options)
    model = get_differentiable_model(replace(task, model=problem.goal.model))
    inputs = problem.inputs
    scales = problem.distance.scales
    bounds = problem.constraints.compute_bounds(inputs)
    low, high = ((bound - inputs) / scales for bound in bounds)
    check_gradients(
        task, is_varied=~problem.constraints.is_immutable.reshape(task.inputs.shape[1:])
    )
    changes = np.zeros(inputs.shape).clip(low, high)
    best = inputs.copy()
    min_distances = np.full(len(inputs), np.inf)
    # A weight is relative to the largest gradient: just above 1, only that feature changes.
    weights = np.ones(len(inputs))
    directions = np.zeros(inputs.shape)
    for step_size in np.geomspace(INITIAL_STEP_SIZE, FINAL_STEP_SIZE, steps):
        points = inputs + changes * scales
        candidates = problem.constraints.project(inputs, points)
        outputs = problem.goal.predict(candidates)
        is_met = problem.goal.evaluate(candidates, problem.desired_indices, outputs).is_strictly_met
        distances = problem.distance(inputs, candidates)
        is_better = is_met & (distances < min_distances)
        best[is_better] = candidates[is_better]
        min_distances[is_better] = distances[is_better]

        gradients = _compute_margin_gradients(model, problem, points, outputs)
        for block in problem.constraints.dummy_blocks:
            switch_gradients = compute_switch_gradients(block, inputs, gradients, bounds[1])
            gradients[:, block.column_indices] = switch_gradients
        gradients *= scales
        is_free = np.where(gradients > 0, changes < high, changes > low)
        max_magnitudes = np.abs(gradients * is_free).max(axis=1, keepdims=True).clip(min=1e-100)
        has_overshot = (gradients * directions).sum(axis=1) < 0
        directions = (gradients / max_magnitudes).clip(-1e6, 1e6)
        increased_weights = np.minimum(weights * WEIGHT_GROWTH_FACTOR, MAX_WEIGHT)
        weights = np.where(is_met | has_overshot, 1, increased_weights)
        step_sizes = step_size * np.minimum(min_distances, 4)
        changes = changes + np.where(is_met, 0, step_sizes * weights)[:, None] * directions
        magnitudes = (np.abs(changes) - step_sizes[:, None]).clip(min=0)  # soft thresholding
        changes = (np.sign(changes) * magnitudes).clip(low, high)
    row_indices = np.flatnonzero(min_distances < np.inf)
    return problem.build_explanation(Candidates(row_indices, best[row_indices]))


def _compute_margin_gradients(
    model: Differentiable, problem: CounterfactualProblem, points: FloatArray, outputs: FloatArray
) -> FloatArray:
    """Return the (row_count, element_count) gradients of the margins, up to positive factors."""
    points = points.reshape(problem.task.inputs.shape)
    desired_indices = problem.desired_indices
    gradients = flatten_rows(model.compute_gradients(points, OutputIndexTarget(desired_indices)))
    if problem.goal.between is not None:
        low, high = problem.goal.between
        scores = OutputIndexTarget(desired_indices).compute_scores(outputs)[:, None]
        return np.where(high - scores < scores - low, -gradients, gradients)
    if problem.goal.probability is not None or problem.task.output_spec.is_multi_target:
        return gradients
    is_desired = np.arange(outputs.shape[1]) == desired_indices[:, None]
    competitor = OutputIndexTarget(np.where(is_desired, -np.inf, outputs).argmax(axis=1))
    return gradients - flatten_rows(model.compute_gradients(points, competitor))
