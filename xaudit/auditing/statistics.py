"""Confidence intervals of means that account for skewness, shared samples and shared repeats."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, stdtrit

from xaudit.arrays import BoolArray, FloatArray, IntArray

ALPHA = 0.05


@dataclass(frozen=True)
class Interval:
    """A mean over `n` rows, with its confidence interval."""

    mean: float
    low: float
    high: float
    n: int

    def clip(self, minimum: float, maximum: float) -> Interval:
        """Clip the mean and its bounds to the range of the estimated quantity."""
        mean, low, high = np.clip([self.mean, self.low, self.high], minimum, maximum).tolist()
        return Interval(mean, low, high, self.n)

    def format(self, spec: str) -> str:
        """Format the mean and its interval, such as "12% (8% to 17%)".

        Args:
            spec: Precision and type of a format specification, such as ".0%" or ".2f".

        Returns:
            Text without negative zeros. It says so if the mean or the interval is undefined.
        """
        if np.isnan(self.mean):
            return "undefined"
        if not np.isfinite([self.low, self.high]).all():
            return f"{self.mean:z{spec}} (no interval)"
        return f"{self.mean:z{spec}} ({self.low:z{spec}} to {self.high:z{spec}})"


class _MeanEstimate(NamedTuple):
    """A sample mean, and the moments of its sampling distribution."""

    mean: float
    variance: float
    degrees_of_freedom: float
    skewness: float
    row_count: int


@dataclass(frozen=True, eq=False)
class ScoreSample:
    """Per-row scores. Subtracting two samples pairs their rows.

    Attributes:
        scores: Shape (row_count,), or (row_count, repeat_count) if all rows share each repeat.
            NaN marks an undefined score.
        pool_ids: Shape (row_count,). Rows with the same id share random draws.
        denominator: Shape (row_count,). The mean score is divided by its mean.
        unsampled_tail: The estimated shift of the mean by extreme rows that the sample lacks. It
            extends one side of the interval, and doesn't carry over to subsets or differences.
    """

    scores: FloatArray
    pool_ids: IntArray | None = None
    denominator: FloatArray | None = None
    unsampled_tail: float = 0

    def __len__(self) -> int:
        return len(self.scores)

    def __sub__(self, other: ScoreSample) -> ScoreSample:
        pool_ids = other.pool_ids if self.pool_ids is None else self.pool_ids
        return ScoreSample(self.row_scores - other.row_scores, pool_ids)

    @property
    def row_scores(self) -> FloatArray:
        """One score per row. For a ratio of means, it is the row's first-order effect on it."""
        scores = self.scores.reshape(len(self.scores), -1).mean(axis=1)
        if self.denominator is None:
            return scores
        mean_denominator = self.denominator.mean()
        if mean_denominator <= 0:
            return np.full(len(scores), np.nan)
        ratio = scores.mean() / mean_denominator
        return ratio + (scores - ratio * self.denominator) / mean_denominator

    @classmethod
    def concatenate(cls, samples: Sequence[ScoreSample]) -> ScoreSample:
        """Join the samples of consecutive row blocks."""
        if len(samples) == 1:
            return samples[0]
        pool_ids = [sample.pool_ids for sample in samples if sample.pool_ids is not None]
        denominators = [sample.denominator for sample in samples if sample.denominator is not None]
        return cls(
            np.concatenate([sample.scores for sample in samples]),
            np.concatenate(pool_ids) if pool_ids else None,
            np.concatenate(denominators) if denominators else None,
        )

    def select_rows(self, row_mask: BoolArray) -> ScoreSample:
        """Return the rows where `row_mask`, of shape (row_count,), is true."""
        return ScoreSample(
            self.scores[row_mask],
            None if self.pool_ids is None else self.pool_ids[row_mask],
            None if self.denominator is None else self.denominator[row_mask],
        )

    def compute_interval(self, alpha: float = ALPHA) -> Interval:
        """Return the mean with its two-sided interval at confidence level `1 - alpha`."""
        interval = _compute_interval(self._estimate_mean(), alpha)
        low = interval.low + min(self.unsampled_tail, 0)
        return replace(interval, low=low, high=interval.high + max(self.unsampled_tail, 0))

    def compute_difference(self, other: ScoreSample, alpha: float = ALPHA) -> Interval:
        """Return the interval of this mean minus that of `other`, an independent set of rows."""
        estimates = np.array([self._estimate_mean(), other._estimate_mean()])
        means, variances, degrees_of_freedom, _, row_counts = estimates.T
        difference = _MeanEstimate(
            mean=means[0] - means[1],
            variance=variances.sum(),
            degrees_of_freedom=_combine_degrees_of_freedom(variances, degrees_of_freedom),
            skewness=0,
            row_count=int(row_counts.sum()),
        )
        return _compute_interval(difference, alpha)

    def _estimate_mean(self) -> _MeanEstimate:
        row_scores = self.row_scores
        is_defined = ~np.isnan(row_scores)
        scores = row_scores[is_defined]
        row_count = len(scores)
        if row_count < 2:
            return _MeanEstimate(scores[0] if row_count else np.nan, np.inf, 1, 0, row_count)
        deviations = scores - scores.mean()
        row_variance = scores.var(ddof=1) / row_count
        shared_variance, draw_deviations = self._estimate_shared_variance(
            is_defined, deviations, row_variance
        )
        variances = np.array([row_variance, shared_variance])
        shapes = np.array([_estimate_shape(deviations), _estimate_shape(draw_deviations)])
        skewnesses, degrees_of_freedom = shapes.T
        fractions = variances / variances.sum() if 0 < variances.sum() < np.inf else np.zeros(2)
        total_degrees = _combine_degrees_of_freedom(variances, degrees_of_freedom)
        if shared_variance > 0 and self.scores.ndim == 1:
            # The total is then the variance between pools, and rests on those alone.
            total_degrees = min(total_degrees, len(draw_deviations) - 1)
        return _MeanEstimate(
            mean=scores.mean(),
            variance=variances.sum(),
            degrees_of_freedom=total_degrees,
            skewness=skewnesses @ fractions**1.5,
            row_count=row_count,
        )

    def _estimate_shared_variance(
        self, is_defined: BoolArray, deviations: FloatArray, row_variance: float
    ) -> tuple[float, FloatArray]:
        """Return the mean's variance due to shared draws, and those draws' centered scores."""
        if self.scores.ndim == 2:
            table = self.scores[is_defined]
            if table.shape[1] < 2:
                return (np.inf if np.ptp(table) > 0 else 0), np.zeros(2)
            repeat_means = table.mean(axis=0)
            residual_variance = ((table - deviations[:, None] - repeat_means) ** 2).sum()
            residual_variance /= (table.shape[0] - 1) * (table.shape[1] - 1) * table.size
            variance = repeat_means.var(ddof=1) / len(repeat_means) - residual_variance
            return max(variance, 0), repeat_means - repeat_means.mean()
        if self.pool_ids is None:
            return 0, np.zeros(2)
        pool_indices = np.unique(self.pool_ids[is_defined], return_inverse=True)[1]
        pool_sums = np.bincount(pool_indices, deviations)
        if len(pool_sums) < 2:
            return 0, np.zeros(2)
        variance = pool_sums.var(ddof=1) * len(pool_sums) / len(deviations) ** 2 - row_variance
        return max(variance, 0), pool_sums


def compute_share_interval(flags: BoolArray, alpha: float) -> Interval:
    """Return the share of true flags with Clopper-Pearson bounds, each one-sided at `alpha`."""
    true_count = int(flags.sum())
    false_count = len(flags) - true_count
    low = betaincinv(true_count, false_count + 1, alpha) if true_count else 0
    high = betaincinv(true_count + 1, false_count, 1 - alpha) if false_count else 1
    return Interval(true_count / len(flags), float(low), float(high), len(flags))


def _estimate_shape(deviations: FloatArray) -> tuple[float, float]:
    """Return the mean's skewness, and the variance's degrees of freedom (few for heavy tails)."""
    count = len(deviations)
    standard_deviation = deviations.std()
    if standard_deviation < 1e-50:
        return 0, count - 1
    z_scores = deviations / standard_deviation
    kurtosis = max((z_scores**4).mean(), 3)
    return (z_scores**3).mean() / count**0.5, 2 * (count - 1) / (kurtosis - 1)


def _combine_degrees_of_freedom(variances: FloatArray, degrees_of_freedom: FloatArray) -> float:
    """Return Satterthwaite's degrees of freedom for a sum of variances."""
    if not 1e-100 < variances.sum() < np.inf:
        return 1
    return float(variances.sum() ** 2 / (variances**2 / degrees_of_freedom).sum())


def _compute_interval(estimate: _MeanEstimate, alpha: float) -> Interval:
    """Return Student's interval with the Cornish-Fisher term of a studentized bootstrap."""
    t = stdtrit(estimate.degrees_of_freedom, 1 - alpha / 2)
    correction = np.clip(estimate.skewness * (2 * t**2 + 1) / 6, -t / 3, t / 3)
    standard_error = np.sqrt(estimate.variance)
    # The short side gets only half the correction, because the sample skewness is itself noisy.
    low = estimate.mean - standard_error * (t - min(correction, correction / 2))
    high = estimate.mean + standard_error * (t + max(correction, correction / 2))
    return Interval(float(estimate.mean), float(low), float(high), estimate.row_count)
