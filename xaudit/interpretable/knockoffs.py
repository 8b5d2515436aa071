"""Gaussian model-X knockoffs, the test of their assumption, and the knockoff+ threshold."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy import stats

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.formatting import format_list

_MIN_EIGENVALUE = 1e-8
_SWEEP_COUNT = 20
# A violation is refused if it is both statistically significant and of this magnitude.
_MAX_KS_DISTANCE = 0.05
_MAX_RANK_CORRELATION = 0.1
_KS_CRITICAL_VALUE = 1.6  # of Lilliefors' statistic times sqrt(row_count)
_DEPENDENCE_ALPHA = 1e-4  # for all pairs of columns together


def sample_knockoffs(inputs: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample knockoffs conditional on the sample mean and covariance (Huang and Janson, 2020).

    They are exact for Gaussian rows, although the true mean and covariance are unknown.

    Args:
        inputs: Standardized rows, of shape (row_count, column_count), with row_count greater than
            2 * column_count.
        rng: Source of randomness.

    Returns:
        Knockoffs of the same shape. Swapping any columns with their knockoffs leaves the joint
        sample covariance unchanged.
    """
    row_count, column_count = inputs.shape
    correlation = _compute_correlation(inputs)
    gaps = _maximize_entropy(correlation)
    projection = np.linalg.solve(correlation, np.diag(gaps))
    noise_factor = np.linalg.cholesky(2 * np.diag(gaps) - gaps[:, None] * projection).T
    # A uniformly random orthonormal frame that is orthogonal to the constant and to the inputs.
    stacked = np.column_stack([np.ones(row_count), inputs, rng.standard_normal(inputs.shape)])
    basis, triangle = np.linalg.qr(stacked)
    frame = (basis * np.sign(np.diag(triangle)))[:, -column_count:]
    return inputs - inputs @ projection + np.sqrt(row_count) * frame @ noise_factor


def compute_threshold(statistics: FloatArray, false_discovery_rate: float) -> float:
    """Return the knockoff+ threshold of (column_count,) statistics; infinite if there is none."""
    candidates = np.unique(np.abs(statistics[statistics != 0]))
    negative_counts = (statistics <= -candidates[:, None]).sum(axis=1)
    selected_counts = (statistics >= candidates[:, None]).sum(axis=1)
    is_valid = (1 + negative_counts) / selected_counts.clip(min=1) <= false_discovery_rate
    return float(candidates[is_valid].min(initial=np.inf))


def check_gaussian(inputs: FloatArray, names: Sequence[str]) -> None:
    """Raise `InputError` if standardized rows clearly aren't multivariate Gaussian.

    Args:
        inputs: Shape (row_count, column_count).
        names: The column names for the error message.
    """
    precision = np.linalg.inv(_compute_correlation(inputs))
    row_count, column_count = inputs.shape
    distances = stats.ks_1samp(inputs, stats.norm.cdf, method="asymp").statistic
    max_distance = max(_MAX_KS_DISTANCE, _KS_CRITICAL_VALUE / np.sqrt(row_count))
    if invalid_names := list(compress(names, distances > max_distance)):
        raise InputError(
            f"Knockoffs need Gaussian columns, but the Kolmogorov-Smirnov distance of "
            f"{format_list(invalid_names)} from a Gaussian is up to {distances.max():.2f}, above "
            f"{max_distance:.2f}. Apply QuantileTransformer(output_distribution='normal') to "
            "continuous columns, and drop discrete ones."
        )
    # In a Gaussian, a column's residual on the others is independent of each of them.
    residuals = inputs @ precision
    correlations = np.abs(
        [
            _compute_rank_correlations(residuals, np.abs(inputs)),
            _compute_rank_correlations(np.abs(residuals), inputs),
            _compute_rank_correlations(np.abs(residuals), np.abs(inputs)),
        ]
    ).max(axis=0)
    np.fill_diagonal(correlations, 0)
    critical_value = stats.norm.isf(_DEPENDENCE_ALPHA / (6 * column_count**2)) / np.sqrt(row_count)
    max_correlation = max(_MAX_RANK_CORRELATION, critical_value)
    if correlations.max() > max_correlation:
        first, second = divmod(int(correlations.argmax()), column_count)
        raise InputError(
            f"Knockoffs need jointly Gaussian columns, but {names[first]!r} depends nonlinearly on "
            f"{names[second]!r}: its residual's rank correlation is {correlations.max():.2f}, "
            f"above {max_correlation:.2f}. Drop the columns that are derived from others."
        )


def _compute_correlation(inputs: FloatArray) -> FloatArray:
    """Return the correlation matrix of standardized rows, or refuse a singular one."""
    correlation = inputs.T @ inputs / len(inputs)
    if (eigenvalue := np.linalg.eigvalsh(correlation)[0]) < _MIN_EIGENVALUE:
        raise InputError(
            f"Knockoffs need linearly independent columns, but the correlation matrix of X has the "
            f"eigenvalue {eigenvalue:.1g}, below {_MIN_EIGENVALUE:g}. Drop constant, duplicate and "
            "collinear columns."
        )
    return correlation


def _maximize_entropy(correlation: FloatArray) -> FloatArray:
    """Choose 1 minus each column's correlation with its knockoff, of shape (column_count,).

    Coordinate ascent maximizes sum(log(gaps)) + logdet(2 * correlation - diag(gaps)). Unlike
    equal gaps, this doesn't let one collinear pair remove the power for all columns.
    """
    gaps = np.full(len(correlation), np.linalg.eigvalsh(correlation)[0])
    for _ in range(_SWEEP_COUNT):
        inverse = np.linalg.inv(2 * correlation - np.diag(gaps))
        for index in range(len(gaps)):
            column = inverse[index].copy()
            step = (1 / column[index] - gaps[index]) / 2
            gaps[index] += step
            inverse += np.outer(column, column * step / (1 - step * column[index]))
    return gaps


def _compute_rank_correlations(first: FloatArray, second: FloatArray) -> FloatArray:
    """Return Spearman's correlation of each column of `first` with each column of `second`."""
    first, second = stats.zscore(stats.rankdata([first, second], axis=1), axis=1)
    return first.T @ second / len(first)
