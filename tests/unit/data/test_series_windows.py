"""Multichannel time series, with windows of time steps as features."""

import numpy as np
import pytest

import xaudit
from xaudit.data.layouts import Series

RNG = np.random.default_rng(0)
X = RNG.normal(size=(24, 2, 40)) * [[1], [100]]
WEIGHTS = RNG.normal(size=(2, 40)) / [[1], [100]]


def predict_linear(series):
    return (series * WEIGHTS).sum(axis=(1, 2))


@pytest.mark.parametrize("method", ["shap", "occlusion"])
def test_window_attribution_sums_over_time_steps(method):
    explanation = xaudit.explain(predict_linear, X, method, features=Series(window=15))
    expected = np.add.reduceat((X - X.mean(axis=0)) * WEIGHTS, [0, 15, 30], axis=2)
    np.testing.assert_allclose(explanation.values, expected, atol=1e-9)
    assert explanation.feature_names[-1] == "channel 1 steps 30-39"
    assert explanation.heat.shape == X.shape


def test_channels_last_series_matches_channels_first():
    actual = xaudit.explain(
        lambda x: predict_linear(x.swapaxes(1, 2)),
        X.swapaxes(1, 2),
        "lime",
        features=Series(window=8, channels="last"),
    )
    expected = xaudit.explain(predict_linear, X, "lime", features=Series(8))
    np.testing.assert_allclose(actual.values, expected.values)
    np.testing.assert_allclose(actual.signal, X)


def test_series_of_different_lengths_are_rejected():
    with pytest.raises(xaudit.InputError, match="differ in shape"):
        xaudit.explain(predict_linear, [X[0], X[1, :, :30]], "lime")
