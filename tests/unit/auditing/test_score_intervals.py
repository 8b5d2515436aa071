"""The coverage of confidence intervals."""

import numpy as np
import pytest

from xaudit.auditing.statistics import Interval, ScoreSample


@pytest.mark.parametrize("design", ["skewed", "pooled", "crossed"])
def test_interval_covers_true_mean_at_nominal_rate(design):
    rng = np.random.default_rng(0)
    pool_ids = np.arange(100) % 10
    is_covered = []
    for _ in range(1500):
        sample = {
            "skewed": ScoreSample(rng.exponential(size=100) - 1),
            "pooled": ScoreSample(rng.normal(size=100) + rng.normal(size=10)[pool_ids], pool_ids),
            "crossed": ScoreSample(
                rng.normal(size=(100, 10)) + rng.normal(size=(100, 1)) + rng.normal(0, 0.5, 10)
            ),
        }[design]
        interval = sample.compute_interval()
        is_covered.append(interval.low <= 0 <= interval.high)
    assert 0.92 <= np.mean(is_covered) <= 0.98


@pytest.mark.parametrize(
    ("bounds", "spec", "expected"),
    [
        ((0.12, 0.08, 0.17), ".0%", "12% (8% to 17%)"),
        ((0.31, 0.28, 0.35), ".2f", "0.31 (0.28 to 0.35)"),
        ((-0.001, -0.004, 0.02), ".2f", "0.00 (0.00 to 0.02)"),
        ((0.5, -np.inf, np.inf), ".0%", "50% (no interval)"),
        ((np.nan, np.nan, np.nan), ".0%", "undefined"),
    ],
)
def test_interval_format_gives_mean_and_bounds_without_negative_zero(bounds, spec, expected):
    assert Interval(*bounds, n=100).format(spec) == expected
