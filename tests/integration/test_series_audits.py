"""Audits of time series models."""

import numpy as np
import pytest
from helpers import load_real_data
from sklearn.linear_model import LinearRegression

import xaudit
from xaudit.data.layouts import Series


def test_audit_of_univariate_estimator_identifies_relevant_windows():
    X = np.random.default_rng(0).normal(size=(200, 40))
    y = X[:, 10:20].sum(axis=1)
    result = xaudit.audit(
        LinearRegression().fit(X, y),
        X[:20],
        train=(X, y),
        features=Series(5),
        methods="occlusion",
        progress=False,
    )
    assert "not_run" not in set(result.verdicts.verdict)
    magnitudes = np.abs(result.explanations["occlusion"].values).mean(axis=(0, 1))
    assert np.flatnonzero(magnitudes > 1e-6).tolist() == [2, 3]


def test_deeplift_passes_fidelity_for_cnn_on_gunpoint():
    pytest.importorskip("torch")
    from benchmarks.signals import train_series_cnn

    dataset = load_real_data("gunpoint.npz")
    X_train = dataset["X_train"][:, None]
    y_train = dataset["y_train"]  # The labels are 1 and 2.
    result = xaudit.audit(
        train_series_cnn(X_train, y_train - 1),
        dataset["X_test"][:30, None],
        dataset["y_test"][:30],
        train=(X_train, y_train),
        methods=["deeplift", "gradcam"],
        perturbations=2,
        permutations=3,
        progress=False,
    )
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    assert "not_run" not in set(verdicts), result
    assert verdicts["deeplift", "fidelity"] == "pass", result
