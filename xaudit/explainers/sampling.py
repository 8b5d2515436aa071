"""Monte Carlo averages of attributions over baselines, with a stopping rule for each row.

The draws depend only on the seed and the target class, and each row stops independently, so a row
gets the same values alone and in a batch.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from xaudit.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    convert_like,
    get_array_module,
    iter_slices,
    to_numpy,
)
from xaudit.random_state import create_rng, derive_seed
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

# Maps row indices, baseline indices and a generator to one attribution for each pair of a row and
# a baseline, of shape (row_count, draw_count, feature_count). They may be a tensor on a device.
type Sampler = Callable[[IntArray, IntArray, np.random.Generator], FloatArray]

DEFAULT_TOLERANCE = 0.05
DEFAULT_SAMPLE_COUNT = 1024
MAX_STRATIFIED_BACKGROUND_ROWS = 128

_SIGNAL_SAMPLE_COUNT = 32  # for images, series and text
_REPEAT_COUNT = 16  # baselines drawn twice in the first round, to estimate the variance
_FIRST_ROUND_DRAW_COUNT = 64
_ROW_BATCH_SIZE = 16
_MAX_RUNS = 100


class SamplingPlan(Protocol):
    """The baselines to draw, and the estimator that matches their distribution.

    Attributes:
        baseline_indices: The distinct baselines that are drawn.
        rounds: The draws of each round, as indices into `baseline_indices`.
    """

    baseline_indices: IntArray
    rounds: list[IntArray]

    def estimate_mean(self, draws: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Estimate the mean over all baselines.

        Args:
            draws: Attributions of the first rounds, shape (row_count, draw_count, feature_count).

        Returns:
            The mean and its variance, both of shape (row_count, feature_count).
        """


def average_over_background(
    task: ExplanationTask,
    build_sampler: Callable[[ExplanationTask, IntArray], Sampler],
    tolerance: float,
    samples: int,
    draws_per_sample: int = 1,
) -> Explanation:
    """Estimate the mean of an attribution over the background rows.

    Args:
        task: The rows to explain.
        build_sampler: Takes the task of one target class and the indices of the background rows
            that are drawn. Its sampler's baseline indices refer to those.
        tolerance: The relative standard error at which a row stops.
        samples: The maximum number of samples for each row.
        draws_per_sample: The number of draws that count as one sample.

    Returns:
        Contributions that sum to the prediction minus the base value, with standard errors.
    """
    check_sampling_options(tolerance, samples)
    tolerance = max(tolerance, task.relative_tolerance)
    max_draws = samples * draws_per_sample
    values, errors = np.empty((2, len(task.inputs), task.feature_count))
    base_values = task.mean_background_score
    totals = task.prediction - base_values
    max_rows = int(task.model.config.memory_mb * 2**20 // (max_draws * task.inputs[0].nbytes))
    for output_index in np.unique(task.output_indices):
        row_indices = np.flatnonzero(task.output_indices == output_index)
        plan: SamplingPlan
        if 0 < _count_stratified_draws(len(task.background)) <= max_draws:
            plan = StratifiedPlan(len(task.background), max_draws, task.seed)
        else:
            plan = _ImportancePlan(task, output_index, max_draws)
        sampler = build_sampler(task.select_rows(row_indices), plan.baseline_indices)
        sample_batch = partial(
            sample_until_converged, plan, sampler, totals[row_indices], tolerance, task.seed
        )
        batches = iter_slices(len(row_indices), min(max_rows, _ROW_BATCH_SIZE))
        estimates = task.model.map_batches(sample_batch, batches)
        values[row_indices], errors[row_indices] = np.concatenate(estimates, axis=1)
    return task.build_explanation(
        values, base_values=base_values, error=errors, reference=task.background
    )


def average_repeated_runs(
    task: ExplanationTask,
    explain: Callable[[ExplanationTask], Explanation],
    tolerance: float,
    feature_scales: FloatArray,
) -> Explanation:
    """Average independent runs of a method, until each row's error is within `tolerance`.

    Args:
        task: The rows to explain.
        explain: One run. It must report standard errors.
        tolerance: The relative standard error at which a row stops.
        feature_scales: Factors that make the features' values comparable, shape (feature_count,).

    Returns:
        The first run's explanation, with the mean values and their standard errors.
    """
    check_positive("tolerance", tolerance)
    first_run = explain(task)
    assert first_run.error is not None
    run_counts = np.ones((len(task.inputs), 1))
    value_sums = first_run.flat.copy()
    variance_sums = first_run.error.reshape(value_sums.shape) ** 2
    base_sums = None if first_run.base_values is None else first_run.base_values.copy()
    weights = feature_scales**2
    for run_index in range(1, _MAX_RUNS):
        active = np.flatnonzero(variance_sums @ weights > tolerance**2 * (value_sums**2 @ weights))
        if not len(active):
            break
        run = explain(task.select_rows(active, seed=derive_seed(task.seed, "round", run_index)))
        assert run.error is not None
        value_sums[active] += run.flat
        variance_sums[active] += run.error.reshape(run.flat.shape) ** 2
        run_counts[active] += 1
        if base_sums is not None:
            base_sums[active] += run.base_values
    return replace(
        first_run,
        values=(value_sums / run_counts).reshape(first_run.values.shape),
        error=(np.sqrt(variance_sums) / run_counts).reshape(first_run.values.shape),
        base_values=None if base_sums is None else base_sums / run_counts[:, 0],
    )


def get_default_sample_count(task: ExplanationTask) -> int:
    """Return the default of `samples`, which suffices to use a small background in full."""
    if task.codec.kind == "table":
        return DEFAULT_SAMPLE_COUNT
    return max(_SIGNAL_SAMPLE_COUNT, _count_stratified_draws(len(task.background)))


def check_sampling_options(tolerance: float, samples: int) -> None:
    """Raise an `InputError` unless the user's `tolerance` and `samples` are valid."""
    check_positive("tolerance", tolerance)
    check_integer("samples", samples, minimum=2)


def sample_until_converged(
    plan: SamplingPlan,
    sampler: Sampler,
    totals: FloatArray,
    tolerance: float,
    seed: int,
    batch: slice,
) -> FloatArray:
    """Run the plan's rounds, each on the rows whose relative error still exceeds `tolerance`.

    Args:
        plan: The draws and their estimator.
        sampler: Computes the attributions of a round.
        totals: The known sum of the values of each of the sampler's rows.
        tolerance: The limit on the norm of a row's errors, relative to the norm of its values.
        seed: Seed of the sampler's generators.
        batch: The sampler's rows to estimate.

    Returns:
        The values and their standard errors, stacked to shape (2, row_count, feature_count).
    """
    active = np.arange(batch.start, batch.stop)
    draws = estimates = None
    for round_index, baseline_indices in enumerate(plan.rounds):
        new_draws = sampler(active, baseline_indices, create_rng(seed, "round", round_index))
        concatenate = get_array_module(new_draws).concatenate
        draws = new_draws if draws is None else concatenate([draws, new_draws], axis=1)
        means, variances = map(to_numpy, plan.estimate_mean(draws), strict=True)
        means, errors = finalize_estimates(means, variances, totals[active])
        estimates = np.empty((2, *means.shape)) if estimates is None else estimates
        estimates[:, active - batch.start] = means, errors
        is_active = ~has_converged(means, errors, tolerance)
        active = active[is_active]
        draws = draws[is_active]
        if not len(active):
            break
    assert estimates is not None
    return estimates


def finalize_estimates(
    means: FloatArray, variances: FloatArray, totals: FloatArray | float
) -> tuple[FloatArray, FloatArray]:
    """Make estimates sum to their known totals, and derive their standard errors.

    Args:
        means: The estimates, of shape (..., feature_count).
        variances: Their estimated variances, of the same shape.
        totals: The true sums over the features, of shape (...).

    Returns:
        The corrected estimates and their standard errors.
    """
    feature_count = means.shape[-1]
    # The residual of the sum is distributed in proportion to the variances.
    total_variances = variances.sum(axis=-1, keepdims=True)
    shares = np.zeros_like(variances)
    np.divide(variances, total_variances, out=shares, where=total_variances > 0)
    means = means + shares * (totals - means.sum(axis=-1))[..., None]
    # A feature's rare effects may be unsampled so far, so part of the mean variance is added.
    return means, np.sqrt(variances + 0.25 * total_variances / feature_count)


def has_converged(values: FloatArray, errors: FloatArray, tolerance: float) -> BoolArray:
    """Return whether the norm of each row's errors is within `tolerance` of that of its values."""
    return ~((errors**2).sum(axis=1) > tolerance**2 * (values**2).sum(axis=1))


class StratifiedPlan:
    """Cycles through all baselines, so that only the variance within one baseline remains.

    Args:
        baseline_count: The number of baselines, which have equal weights.
        max_draws: The limit on the draws of all rounds; more than `baseline_count`.
        seed: Seed of the order of the baselines.
    """

    def __init__(self, baseline_count: int, max_draws: int, seed: int) -> None:
        self.baseline_indices: IntArray = np.arange(baseline_count)
        order = create_rng(seed, "background").permutation(baseline_count)
        first_count = min(max(baseline_count, _REPEAT_COUNT) + _REPEAT_COUNT, max_draws)
        draw_counts = _schedule_rounds(first_count, max_draws)
        self.rounds = _split_rounds(np.resize(order, sum(draw_counts)), draw_counts)

    def estimate_mean(self, draws: FloatArray) -> tuple[FloatArray, FloatArray]:
        draw_count = draws.shape[1]
        stratum_count = len(self.baseline_indices)
        strata = np.arange(draw_count) % stratum_count
        counts = convert_like(np.bincount(strata), draws)
        means = get_array_module(draws).zeros_like(draws[:, :stratum_count], dtype=float)
        for cycle in iter_slices(draw_count, stratum_count):
            means[:, : cycle.stop - cycle.start] += draws[:, cycle]
        means /= counts[:, None]
        variances = ((draws - means[:, strata]) ** 2).sum(axis=1) / (draw_count - stratum_count)
        return means.mean(axis=1), variances * (1 / counts).sum() / stratum_count**2


class _UniformPlan:
    """Draws baselines uniformly, and repeats none before all are drawn."""

    def __init__(self, baseline_count: int, max_draws: int, seed: int) -> None:
        order = create_rng(seed, "background").permutation(baseline_count)
        self.baseline_indices: IntArray = order[:max_draws]
        draw_counts = _schedule_rounds(min(_FIRST_ROUND_DRAW_COUNT, max_draws), max_draws)
        self.rounds = _split_rounds(np.arange(max_draws) % baseline_count, draw_counts)

    def estimate_mean(self, draws: FloatArray) -> tuple[FloatArray, FloatArray]:
        return draws.mean(axis=1), draws.var(axis=1, ddof=1) / draws.shape[1]


def select_uniform_plan(baseline_count: int, max_draws: int, seed: int) -> SamplingPlan:
    """Return a plan that needs no covariates: stratified if `max_draws` allows it."""
    is_stratified = 0 < _count_stratified_draws(baseline_count) <= max_draws
    return (StratifiedPlan if is_stratified else _UniformPlan)(baseline_count, max_draws, seed)


class _ImportancePlan:
    """Importance sampling of more baselines than can all be drawn. Outliers are oversampled."""

    def __init__(self, task: ExplanationTask, output_index: int, max_draws: int) -> None:
        background = task.background
        outputs = task.model.predict_background(background)[:, output_index]
        feature_means, squared_distances = background.standardized_summary
        outlier_scores = (np.abs(outputs - outputs.mean()), squared_distances)
        densities = 2 + np.sum([scores / (scores.mean() or 1) for scores in outlier_scores], axis=0)
        order = np.argsort(outputs, kind="stable")
        cumulative_probabilities = np.cumsum(densities[order]) / densities.sum()
        rng = create_rng(task.seed, "background")
        draw_counts = _schedule_rounds(min(_FIRST_ROUND_DRAW_COUNT, max_draws), max_draws)
        quantiles = [(np.arange(count) + rng.random(count)) / count for count in draw_counts]
        positions = np.searchsorted(cumulative_probabilities, np.concatenate(quantiles))
        drawn_indices = order[positions.clip(max=len(order) - 1)]
        self.baseline_indices, inverse_indices = np.unique(drawn_indices, return_inverse=True)
        self.rounds = _split_rounds(inverse_indices, draw_counts)
        self._weights = 1 / densities[drawn_indices]
        self._covariates = background.standardized_inputs[drawn_indices] - feature_means
        if task.feature_mask.has_regions:  # each row has other features than the background
            self._covariates = np.zeros((len(drawn_indices), 1))

    def estimate_mean(self, draws: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Use each feature's baseline value, whose true mean is known, as a control variate."""
        draw_count = draws.shape[1]
        weights = convert_like(self._weights[:draw_count] / self._weights[:draw_count].sum(), draws)
        covariates = convert_like(self._covariates[:draw_count], draws)
        covariate_means = weights @ covariates
        centered = covariates - covariate_means
        second_moments = weights @ centered**2 + covariate_means**2 + 1e-12
        means = weights @ draws
        coefficients = (weights[:, None] * centered / second_moments * draws).sum(axis=1)
        residuals = draws - means[:, None] - coefficients[:, None] * centered
        variances = weights**2 @ residuals**2 * draw_count / max(draw_count - 2, 1)
        return means - coefficients * covariate_means, variances


def _count_stratified_draws(baseline_count: int) -> int:
    """Return the fewest draws that use all baselines and estimate an error; 0 if too many."""
    if baseline_count > MAX_STRATIFIED_BACKGROUND_ROWS:
        return 0
    return baseline_count + min(baseline_count, _REPEAT_COUNT)


def _schedule_rounds(first_count: int, max_draws: int) -> list[int]:
    """Return each round's draw count. A round adds half of the draws so far."""
    draw_counts = [first_count]
    while sum(draw_counts) < max_draws:
        draw_counts.append(min(max(sum(draw_counts) // 2, 1), max_draws - sum(draw_counts)))
    return draw_counts


def _split_rounds(indices: IntArray, draw_counts: list[int]) -> list[IntArray]:
    return np.split(indices, np.cumsum(draw_counts)[:-1])
