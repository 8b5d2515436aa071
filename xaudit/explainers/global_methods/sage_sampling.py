"""Shapley values of a model's mean loss, by multilevel Monte Carlo.

The loss is that of the mean output over the removed features, so a mean of few draws biases it.
Most permutations therefore use few draws, with a second-order correction that is exact for the
squared error. For the log loss, some use more draws and measure the bias that remains.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.explainers.sampling import finalize_estimates
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights, enumerate_coalitions
from xaudit.games.input import MAX_HELD_SCORES
from xaudit.models.base import MIN_PROBABILITY
from xaudit.random_state import create_rng, sample_permutations
from xaudit.tasks.labels import read_labeled_rows
from xaudit.tasks.task import ExplanationTask

_DRAW_COUNTS = (8, 64, 512)  # background rows for each coalition, by level
_FIRST_SAMPLE_COUNTS = (256, 32, 8)
_GROWTH_FRACTION = 0.5
_MAX_EXACT_FEATURES = 10


class LossEstimate(NamedTuple):
    """Each feature's share of the loss reduction. Arrays have shape (feature_count,).

    Attributes:
        values: They sum to the base loss minus the model's loss.
        sampling_errors: The standard errors for these labeled rows.
        errors: Standard errors that also treat the labeled rows as a sample.
    """

    values: FloatArray
    sampling_errors: FloatArray
    errors: FloatArray


@dataclass(frozen=True, eq=False)
class LossProblem:
    """Labeled rows, and the squared error of a regression or the log loss of a classifier.

    Attributes:
        task: The rows. Its scores are the predictions, or the probabilities of the true classes.
        labels: A regression's labels, of shape (row_count,); None for a classifier.
    """

    task: ExplanationTask
    labels: FloatArray | None

    @classmethod
    def from_labeled_rows(cls, task: ExplanationTask, labeled_rows: Any) -> LossProblem:
        """Combine the model, features and background of `task` with the user's pair `(X, y)`."""
        task.output_spec.check_predicts_labels("sage")
        task.output_spec.check_single_target("sage")
        model, inputs, labels = read_labeled_rows(task.model, labeled_rows)
        if model.output_spec.is_regression:
            task = replace(task, model=model.with_label_scale())
            return cls(task.with_new_inputs(inputs, 0), labels.astype(float))
        class_indices = model.output_spec.get_output_indices(labels)
        if not model.output_spec.is_probability:
            model = model.with_scale("probability")
        return cls(replace(task, model=model).with_new_inputs(inputs, class_indices), None)

    def compute_mean_loss(self, scores: FloatArray) -> float:
        """Return the mean loss of one score per row."""
        if self.labels is not None:
            return float(((scores - self.labels) ** 2).mean())
        return float(-np.log(scores.clip(min=MIN_PROBABILITY)).mean())

    def compute_losses(self, scores: FloatArray, row_indices: IntArray) -> FloatArray:
        """Estimate the loss of the mean score over the whole background.

        Args:
            scores: For distinct background rows, of shape (row_count, draw_count, coalition_count).
            row_indices: Shape (row_count,).

        Returns:
            Losses of shape (row_count, coalition_count).
        """
        draw_count = scores.shape[1]
        means = scores.mean(axis=1)
        unsampled_fraction = 1 - draw_count / len(self.task.background)
        mean_variances = scores.var(axis=1) * unsampled_fraction / max(draw_count - 1, 1)
        if self.labels is not None:
            return (means - self.labels[row_indices, None]) ** 2 - mean_variances
        # Few draws can miss all rows of a class. Counting half a draw keeps the variance low.
        floors = self.task.prediction[row_indices, None].clip(
            max=unsampled_fraction / 2 / draw_count
        )
        means = np.maximum(means, floors).clip(min=MIN_PROBABILITY)
        return -np.log(means) - mean_variances / (2 * means**2)


@dataclass(eq=False)
class _Level:
    """Samples of the contributions with `draw_count` draws, less those with `coarse_count`.

    A sample is one labeled row with a permutation and its reverse. It cycles through `row_order`.
    """

    draw_count: int
    coarse_count: int
    row_order: IntArray
    batches: list[FloatArray] = field(default_factory=list)

    @property
    def samples(self) -> FloatArray:
        return np.concatenate(self.batches)

    @property
    def sample_count(self) -> int:
        return sum(map(len, self.batches))

    @property
    def cost(self) -> int:
        return self.sample_count * self.draw_count

    def average_by_row(self) -> FloatArray:
        """Return each sampled row's mean, of shape (distinct_row_count, feature_count)."""
        positions = np.arange(self.sample_count) % len(self.row_order)
        counts = np.bincount(positions)
        sums = np.zeros((len(counts), self.batches[0].shape[1]))
        np.add.at(sums, positions, self.samples)
        return sums / counts[:, None]

    def estimate_variance(self) -> FloatArray:
        """Return the sampling variance of the mean over all rows, of shape (feature_count,)."""
        row_count = len(self.row_order)
        if self.sample_count < 2 * row_count:
            return _compute_mean_variance(self.samples)
        positions = np.arange(self.sample_count) % row_count
        residuals = self.samples - self.average_by_row()[positions]
        variances = (residuals**2).sum(axis=0) / (self.sample_count - row_count)
        return variances * (1 / np.bincount(positions)).sum() / row_count**2


def estimate_loss_values(
    problem: LossProblem, scheme: str, tolerance: float, max_samples: int, purpose: str
) -> LossEstimate:
    """Sample the level that lowers the variance most for its cost, until the error is small.

    If evaluating all coalitions is projected to cost less, that gives the values instead.

    Args:
        problem: At least two labeled rows.
        scheme: As for `Background.select_baselines`.
        tolerance: The norm of the sampling errors at which to stop, relative to that of the values.
        max_samples: The limit on the cost, in samples of the first level.
        purpose: Keys the random stream.
    """
    task = problem.task
    rng = create_rng(task.seed, purpose)
    draw_counts = sorted({min(count, len(task.background)) for count in _DRAW_COUNTS})
    if problem.labels is not None:
        draw_counts = draw_counts[:1]
    levels = [
        _Level(count, coarse_count, rng.permutation(len(task.inputs)))
        for count, coarse_count in zip(draw_counts, [0, *draw_counts], strict=False)
    ]
    for level, sample_count in zip(levels, _FIRST_SAMPLE_COUNTS, strict=False):
        _add_samples(problem, scheme, level, min(sample_count, max_samples), rng)
    exact_cost = math.inf  # in the unit of `_Level.cost`, which is 2 * feature_count model calls
    if task.feature_count <= _MAX_EXACT_FEATURES:
        exact_cost = 2 ** (task.feature_count - 1) / task.feature_count
        exact_cost *= len(task.inputs) * len(task.background)
    while True:
        values = np.sum([level.average_by_row().mean(axis=0) for level in levels], axis=0)
        variances = np.array([level.estimate_variance() for level in levels])
        costs = np.array([level.cost for level in levels])
        remaining_cost = max_samples * draw_counts[0] - costs.sum()
        level = levels[(variances.sum(axis=1) / costs).argmax()]
        count = min(int(_GROWTH_FRACTION * level.sample_count), remaining_cost // level.draw_count)
        max_variance = tolerance**2 * (values @ values)
        if variances.sum() <= max_variance or count < 1:
            break
        is_exact_cheaper = exact_cost * max_variance < costs.sum() * variances.sum()
        if is_exact_cheaper and exact_cost <= remaining_cost:
            return _solve_exactly(problem, scheme)
        _add_samples(problem, scheme, level, count, rng)
    total = problem.compute_mean_loss(task.mean_background_score)
    total -= problem.compute_mean_loss(task.prediction)
    values, _ = finalize_estimates(values, variances.sum(axis=0), total)
    row_variances = _compute_mean_variance(levels[0].average_by_row()) + variances[1:].sum(axis=0)
    return LossEstimate(values, np.sqrt(variances.sum(axis=0)), np.sqrt(row_variances))


def _solve_exactly(problem: LossProblem, scheme: str) -> LossEstimate:
    task = problem.task
    coalitions = enumerate_coalitions(task.feature_count)
    game = task.build_background_game(np.arange(len(task.background)), scheme)
    row_indices = np.arange(len(task.inputs))
    batch_size = MAX_HELD_SCORES // (len(coalitions) * len(task.background))
    losses = [
        problem.compute_losses(
            game.select_rows(batch).evaluate_coalitions(coalitions), row_indices[batch]
        )
        for batch in iter_slices(len(row_indices), batch_size)
    ]
    row_values = -np.concatenate(losses) @ compute_shapley_weights(coalitions)
    errors = np.sqrt(_compute_mean_variance(row_values))
    return LossEstimate(row_values.mean(axis=0), np.zeros(task.feature_count), errors)


def _compute_mean_variance(samples: FloatArray) -> FloatArray:
    return samples.var(axis=0, ddof=1) / len(samples)


def _add_samples(
    problem: LossProblem, scheme: str, level: _Level, count: int, rng: np.random.Generator
) -> None:
    task = problem.task
    feature_count = task.feature_count
    background_outputs = task.model.predict_background(task.background)
    positions = np.arange(level.sample_count, level.sample_count + count) % len(level.row_order)
    batch_size = MAX_HELD_SCORES // (2 * level.draw_count * (feature_count + 1))
    for batch in iter_slices(count, batch_size):
        row_indices = np.tile(level.row_order[positions[batch]], 2)
        ranks = sample_permutations(rng, len(row_indices) // 2, feature_count)
        ranks = np.concatenate([ranks, feature_count - 1 - ranks])
        draws = _sample_draws(rng, len(ranks), level.draw_count, len(task.background))
        batch_task = task.select_rows(row_indices)
        game = batch_task.build_game(task.background.select_baselines(draws, scheme))
        scores = np.empty((*draws.shape, feature_count + 1))
        scores[..., 0] = batch_task.prediction[:, None]
        scores[..., 1:-1] = game.evaluate_removal_order(ranks[:, None], np.arange(1, feature_count))
        scores[..., -1] = background_outputs[draws, batch_task.output_indices[:, None]]
        losses = problem.compute_losses(scores, row_indices)
        if level.coarse_count:
            starts = range(0, level.draw_count - level.coarse_count + 1, level.coarse_count)
            subsets = (scores[:, start : start + level.coarse_count] for start in starts)
            losses -= np.mean([problem.compute_losses(x, row_indices) for x in subsets], axis=0)
        contributions = np.take_along_axis(np.diff(losses), ranks, axis=1)
        level.batches.append(contributions.reshape(2, -1, feature_count).mean(axis=0))


def _sample_draws(
    rng: np.random.Generator, row_count: int, draw_count: int, background_count: int
) -> IntArray:
    """Sample (row_count, draw_count) background indices, without replacement in each row."""
    rows_per_cycle = background_count // draw_count
    cycles = sample_permutations(rng, math.ceil(row_count / rows_per_cycle), background_count)
    return cycles[:, : rows_per_cycle * draw_count].reshape(-1, draw_count)[:row_count]
