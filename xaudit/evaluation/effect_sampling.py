"""The random draws behind the measured effects, and their means and sampling errors."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background import Baselines
from xaudit.tasks.task import ExplanationTask

_MARGIN_STANDARD_ERRORS = 2


def sample_strata(rng: np.random.Generator, draw_count: int) -> FloatArray:
    """Sample [0, 1) once in each of `draw_count / 2` strata, twice over and in random order."""
    stratum_count = draw_count // 2
    samples = (np.arange(stratum_count) + rng.random((2, stratum_count))) / stratum_count
    return rng.permuted(samples, axis=1).ravel()


def sample_background(
    task: ExplanationTask, quantiles: FloatArray, scheme: str = "background"
) -> tuple[Baselines, FloatArray]:
    """Draw from strata of the background's outputs, which are narrower in the tails.

    A few extreme rows can hold much of a mean effect, and uniform draws would miss them.

    Args:
        task: Gives the model and the background.
        quantiles: The result of `sample_strata` for each row.
        scheme: As for `Background.select_baselines`.

    Returns:
        The baselines, and weights that make their mean unbiased.
    """
    outputs = task.model.predict_background(task.background)
    deviations = outputs - outputs.mean(axis=0)
    squares = (deviations**2).sum(axis=1)
    order = np.argsort(deviations[:, -1] if outputs.shape[1] <= 2 else squares, kind="stable")
    cumulative_masses = np.r_[0, np.cumsum(squares[order] + (squares.mean() or 1))]
    stratum_count = quantiles.shape[1] // 2
    levels = np.linspace(0, cumulative_masses[-1], stratum_count + 1)
    edges = np.interp(levels, cumulative_masses, np.arange(len(order) + 1))
    fractions, strata = np.modf(quantiles * stratum_count)
    widths = np.diff(edges)[strata.astype(int)]
    positions = (
        (edges[strata.astype(int)] + fractions * widths).astype(int).clip(max=len(order) - 1)
    )
    baselines = task.background.select_baselines(order[positions], scheme)
    return baselines, widths * stratum_count / len(order)


def apply_weights(sample: FloatArray, draw_weights: FloatArray) -> FloatArray:
    """Return a sample whose plain mean and standard error are those of the weighted `sample`."""
    weights = draw_weights[..., None]
    means = (weights * sample).mean(axis=1, keepdims=True)
    return means + weights * (sample - means)


def summarize_samples(samples: list[FloatArray]) -> tuple[FloatArray, FloatArray]:
    """Return the halves and margins of samples of shape (row_count, draw_count, feature_count)."""
    margins = []
    for sample in samples:
        draw_count = sample.shape[1]
        standard_errors = sample.std(axis=1) / max(draw_count - 1, 1) ** 0.5
        # The standard error misses a rare value that no draw hit. Allow for one more draw that is
        # as far from its mean as the row's most extreme.
        extremes = np.abs(sample - sample.mean(axis=1, keepdims=True)).max(axis=(1, 2))
        margins.append(_MARGIN_STANDARD_ERRORS * standard_errors + extremes[:, None] / draw_count)
    return np.stack([*map(average_halves, samples)], axis=2), np.stack(margins, axis=1)


def average_halves(sample: FloatArray) -> FloatArray:
    """Average (row_count, draw_count, ...) to (row_count, 2, ...). A single draw serves both."""
    if sample.shape[1] == 1:
        return np.repeat(sample, 2, axis=1)
    return np.stack([half.mean(axis=1) for half in np.array_split(sample, 2, axis=1)], axis=1)
