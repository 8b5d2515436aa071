"""A Gaussian process on the odd part of a game, whose Shapley values have a closed form.

With coalitions as sign vectors z, Shapley values depend only on y(z) = (v(z) - v(-z)) / 2. The
prior on y is a sum of:

- a linear function;
- interactions of all odd orders, with the kernel sinh(g) - g for g = sum_j a_j z_j z'_j, where the
  relevance a_j of each player is learned;
- sines of the additive score and the coalition size, which fit a link function or a normalization;
- a few products of three players, which fit shallow trees.

Relevances and prior variances follow MacKay's fixed-point updates of the marginal likelihood.
"""

from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.special import roots_legendre

from xaudit.arrays import FloatArray, IntArray
from xaudit.explainers.shapley.coalition_design import compute_unsampled_fractions

_TOTAL_RELEVANCE = 3.0  # a larger sum favors interactions of higher order
_RELEVANCE_PRIOR_WEIGHT = 1.0  # in degrees of freedom, for each player
_RELEVANCE_STEP = 0.5
_JITTER = 1e-10
_MAX_JITTER_STEPS = 6
_MIN_VARIANCE = 1e-14
_MAX_QUADRATURE_NODES = 12
_MAX_TRIPLE_PLAYERS = 24
_TRIPLE_CANDIDATE_COUNT = 48
_MIN_TRIPLE_CHI_SQUARE = 9.0
_MAX_ROUNDING_ERROR = 1e-12
_MIN_RELATIVE_ERROR = 1e-4  # of the largest score; a nearly exact fit can miss small, rare effects

_SCORE_FREQUENCIES, _SIZE_FREQUENCIES = np.array(
    [(0.6 * i, 1.5 * j) for i in range(7) for j in range(-3, 4) if (i, j) > (0, 0)]
).T
_SINE_SHARES = np.exp(-_SCORE_FREQUENCIES / 1.5 - np.abs(_SIZE_FREQUENCIES) / 2)
_SINE_SHARES /= _SINE_SHARES.sum()


class _Posterior(NamedTuple):
    precision: FloatArray  # the inverse kernel matrix
    dual: FloatArray  # precision @ scores
    kernel_values: FloatArray  # Shapley values of each coalition's kernel function
    interactions: FloatArray  # sinh(g) - g
    derivatives: FloatArray  # cosh(g) - 1
    sines: FloatArray  # shape (pair_count, sine_count), scaled by their prior shares


class OddSurrogate:
    """The surrogate of one game. Its hyperparameters carry over from one `fit` to the next.

    Attributes:
        values: The estimated Shapley values, of shape (player_count,).
        variances: Their jackknife variances, of the same shape.
    """

    values: FloatArray
    variances: FloatArray

    def __init__(self) -> None:
        self._scale = 0.0
        self._triples: IntArray = np.empty((0, 3), int)
        self._triple_variances: FloatArray = np.empty(0)

    def fit(self, signs: FloatArray, odd_scores: FloatArray, update_count: int) -> None:
        """Update the hyperparameters `update_count` times, then set `values` and `variances`.

        Args:
            signs: Distinct coalitions from `build_design`, of shape (pair_count, player_count).
            odd_scores: Half of each coalition's score minus its complement's, shape (pair_count,).
            update_count: The number of fixed-point updates.
        """
        self._signs = signs
        if not self._scale:
            scale = np.abs(odd_scores).max()
            slopes = np.linalg.lstsq(signs, odd_scores)[0]
            residuals = odd_scores - signs @ slopes
            if np.abs(residuals).max() <= _MAX_ROUNDING_ERROR * scale:  # no odd interactions
                self.values = np.where(np.abs(slopes) > _MAX_ROUNDING_ERROR * scale, 2 * slopes, 0)
                self.variances = np.zeros(len(slopes))
                return
            self._scale = scale
            self._initialize(slopes / scale, residuals / scale)
        scores = odd_scores / self._scale
        for _ in range(update_count):
            self._update_hyperparameters(self._compute_posterior(scores), scores)
        precision, dual, kernel_values, *_ = self._compute_posterior(scores)
        influences = precision @ kernel_values
        # Leaving out a pair changes the values by its influence times its held-out residual.
        changes = influences * (dual / precision.diagonal())[:, None]
        variances = compute_unsampled_fractions(signs) @ changes**2
        self.values = self._scale * (dual @ kernel_values)
        self.variances = self._scale**2 * (variances + _MIN_RELATIVE_ERROR**2)

    def _initialize(self, slopes: FloatArray, residuals: FloatArray) -> None:
        """Set the hyperparameters from a linear regression."""
        residual_variance = residuals @ residuals / (len(residuals) - len(slopes))
        self._interaction_variance = self._sine_variance = residual_variance / 2 + _MIN_VARIANCE
        self._slopes = slopes
        relevances = np.abs(slopes) + 0.1 * np.abs(slopes).mean() + _MIN_VARIANCE
        self._relevances = relevances * (_TOTAL_RELEVANCE / relevances.sum())

    def _compute_posterior(self, scores: FloatArray) -> _Posterior:
        signs = self._signs
        player_count = signs.shape[1]
        exponents = signs * self._relevances
        inner_products = exponents @ signs.T
        derivatives = np.exp(inner_products)
        interactions = 0.5 / derivatives
        derivatives *= 0.5
        derivatives += interactions  # cosh
        interactions *= -2
        interactions += derivatives  # sinh
        interactions -= inner_products
        derivatives -= 1
        weight = self._interaction_variance / (np.sinh(_TOTAL_RELEVANCE) - _TOTAL_RELEVANCE)

        slopes = self._slopes
        direction = slopes / np.sqrt(np.mean((signs @ slopes) ** 2) + _MIN_VARIANCE)
        frequencies = np.outer(_SCORE_FREQUENCIES, direction)
        frequencies += _SIZE_FREQUENCIES[:, None] / player_count
        sines = np.sin(signs @ frequencies.T) * np.sqrt(_SINE_SHARES)
        sine_values = compute_product_values(np.cos(frequencies), 1j * np.sin(frequencies)).imag
        triple_values = np.zeros((len(self._triples), player_count))
        np.put_along_axis(triple_values, self._triples, 2 / 3, axis=1)
        features = np.hstack([signs, sines, signs[:, self._triples].prod(axis=2)])
        feature_values = np.vstack(
            [2 * np.eye(player_count), sine_values * np.sqrt(_SINE_SHARES)[:, None], triple_values]
        )
        weighted_features = features * np.concatenate(
            [
                2 * slopes**2 + 0.2 * np.mean(slopes**2),
                np.full(len(_SINE_SHARES), self._sine_variance),
                self._triple_variances,
            ]
        )
        sinh_values = compute_product_values(
            np.cosh(self._relevances), signs * np.sinh(self._relevances)
        )
        kernel_values = weighted_features @ feature_values + weight * (sinh_values - 2 * exponents)

        kernel = np.matmul(weighted_features, features.T, out=inner_products)
        kernel += weight * interactions
        precision = _invert_kernel(kernel)
        return _Posterior(
            precision, precision @ scores, kernel_values, interactions, derivatives, sines
        )

    def _update_hyperparameters(self, posterior: _Posterior, scores: FloatArray) -> None:
        """Scale each hyperparameter by its share of the fit over its degrees of freedom."""
        precision, dual, kernel_values, interactions, derivatives, sines = posterior
        signs = self._signs
        weight = self._interaction_variance / (np.sinh(_TOTAL_RELEVANCE) - _TOTAL_RELEVANCE)
        weighted_signs = signs * dual[:, None]
        fits = ((derivatives @ weighted_signs) * weighted_signs).sum(axis=0).clip(min=0)
        derivatives *= precision
        traces = ((derivatives @ signs) * signs).sum(axis=0).clip(min=_MIN_VARIANCE)
        fits *= weight * self._relevances
        degrees = traces * weight * self._relevances
        prior_fit = _RELEVANCE_PRIOR_WEIGHT * fits.sum() / degrees.sum()
        ratios = (fits + prior_fit) / (degrees + _RELEVANCE_PRIOR_WEIGHT) + _MIN_VARIANCE
        relevances = self._relevances * ratios**_RELEVANCE_STEP
        self._relevances = relevances * (_TOTAL_RELEVANCE / relevances.sum())

        self._interaction_variance = _scale_variance(
            self._interaction_variance,
            float(dual @ interactions @ dual),
            float(np.vdot(precision, interactions)),
        )
        self._sine_variance = _scale_variance(
            self._sine_variance, ((dual @ sines) ** 2).sum(), ((precision @ sines) * sines).sum()
        )
        self._slopes = dual @ kernel_values / 2
        if signs.shape[1] >= 3:
            self._select_triples(precision, dual, max(scores @ dual / len(scores), _JITTER))

    def _select_triples(self, precision: FloatArray, dual: FloatArray, misfit: float) -> None:
        """Keep the significant products of three players, and set their prior variances.

        Args:
            precision: The inverse kernel matrix.
            dual: `precision @ scores`.
            misfit: The mean chi-square per score, which is 1 if the prior's scale is right.
        """
        players = np.sort(np.argsort(-self._relevances, kind="stable")[:_MAX_TRIPLE_PLAYERS])
        signs = self._signs[:, players]
        moments = np.array([(signs.T * (dual * column)) @ signs for column in signs.T])
        local_triples = _enumerate_triples(len(players))
        triples = players[local_triples]
        priorities = moments[*local_triples.T] ** 2 * np.sqrt(self._relevances[triples].prod(1))
        candidates = triples[np.argsort(-priorities, kind="stable")[:_TRIPLE_CANDIDATE_COUNT]]
        is_new = (candidates[:, None] != self._triples).any(axis=2).all(axis=1)
        triples = np.concatenate([self._triples, candidates[is_new]])
        variances = np.pad(self._triple_variances, (0, is_new.sum()))
        products = self._signs[:, triples].prod(axis=2)
        information = ((precision @ products) * products).sum(axis=0).clip(min=_MIN_VARIANCE)
        coefficients = dual @ products / information
        # Tipping and Faul (2003): the variance of each coefficient without its own prior.
        noise_variances = (1 / information - variances).clip(min=_MIN_VARIANCE)
        is_selected = coefficients**2 > _MIN_TRIPLE_CHI_SQUARE * misfit * noise_variances
        self._triples = triples[is_selected]
        self._triple_variances = coefficients[is_selected] ** 2


def compute_product_values(offsets: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Compute the Shapley values of the games prod_j (offsets_j + slopes_j z_j).

    The integral over the diagonal of the multilinear extension uses Gauss-Legendre quadrature.

    Args:
        offsets: Real; broadcasts to `slopes`. No factor may be zero for z_j in (-1, 1).
        slopes: Real or complex, of shape (game_count, player_count).

    Returns:
        Values of shape (game_count, player_count).
    """
    nodes, weights = _get_quadrature(min((slopes.shape[1] + 1) // 2, _MAX_QUADRATURE_NODES))
    factors = offsets + slopes * nodes[:, None, None]
    products = factors.prod(axis=2, keepdims=True) * weights[:, None, None]
    return slopes * np.divide(products, factors, out=factors).sum(axis=0)


_get_quadrature = cache(roots_legendre)


@cache
def _enumerate_triples(player_count: int) -> IntArray:
    return np.array(list(combinations(range(player_count), 3)))


def _scale_variance(variance: float, fit: float, trace: float) -> float:
    return max(variance * fit / trace, _MIN_VARIANCE) if trace > 0 else variance


def _invert_kernel(kernel: FloatArray) -> FloatArray:
    """Invert a kernel matrix, after adding enough jitter to make it positive definite."""
    jitter = _JITTER * (1 + kernel.diagonal().max())
    for _ in range(_MAX_JITTER_STEPS):
        kernel.flat[:: len(kernel) + 1] += jitter
        factor, status = lapack.dpotrf(kernel.T, lower=True)
        if status == 0:
            triangle, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
            precision = np.add(triangle, triangle.T, out=kernel)
            precision.flat[:: len(kernel) + 1] /= 2
            return precision
        jitter *= 100
    raise np.linalg.LinAlgError(f"The kernel matrix isn't positive definite at jitter={jitter:g}.")
