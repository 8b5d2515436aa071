"""SAGE values against the closed form of a linear model, and against brute force."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import softmax

import xaudit
from xaudit.explainers.shapley.game_solvers import compute_shapley_weights, enumerate_coalitions

WEIGHTS = np.array([2, -1, 0.5, 0])
COVARIANCE = np.array([[1, 0.5, 0, 0.7], [0.5, 1, 0, 0.2], [0, 0, 1, 0], [0.7, 0.2, 0, 1]])
COALITIONS = enumerate_coalitions(4)


def predict_linear(X):
    return X[:, :4] @ WEIGHTS


def predict_classes(X):
    return softmax(np.column_stack([2 * predict_linear(X), 3 * X[:, 0] * X[:, 2], 0 * X[:, 0]]), 1)


def sample_labeled_rows(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.multivariate_normal(np.zeros(4), COVARIANCE, row_count)
    return X, predict_linear(X) + rng.normal(size=row_count)


def explain(model, X, y, background, **options):
    return xaudit.explain(model, X[:2], "sage", background=background, labelled=(X, y), **options)


def test_values_match_closed_form_for_linear_model():
    X, y = sample_labeled_rows(300, 0)
    background = X[:100]
    terms = (X - background.mean(axis=0)) * WEIGHTS
    residuals = 2 * y - predict_linear(background).mean() - predict_linear(X)
    explanation = explain(predict_linear, X, y, background, tolerance=0.01)
    assert explanation.values[0] == approx(residuals @ terms / len(X), abs=0.03)
    assert explanation.values[0, 3] == approx(0)
    assert explanation.model_loss == approx(((y - predict_linear(X)) ** 2).mean())
    assert explanation.importance.sum() == approx(explanation.base_loss - explanation.model_loss)


def test_conditional_values_are_shapley_values_of_explained_variance():
    X, y = sample_labeled_rows(20_000, 0)
    covariances = COVARIANCE @ WEIGHTS
    variances = [
        covariances[kept] @ np.linalg.solve(COVARIANCE[np.ix_(kept, kept)], covariances[kept])
        for kept in COALITIONS
    ]
    explanation = explain(predict_linear, X, y, X[:3000], scheme="conditional")
    assert explanation.values[0] == approx(
        variances @ compute_shapley_weights(COALITIONS), abs=0.12
    )


def test_intervals_cover_population_values():
    expected = pd.Series(WEIGHTS * (COVARIANCE @ WEIGHTS), ["x0", "x1", "x2", "x3"])[:3]
    is_covered = []
    for seed in range(60):
        X, y = sample_labeled_rows(600, seed)
        table = explain(predict_linear, X[:300], y[:300], X[300:], seed=seed, samples=900).summary
        is_covered.append(expected.between(*table.loc[expected.index, ["low", "high"]].T.values))
    assert 0.91 <= np.mean(is_covered) <= 0.99


def test_log_loss_values_match_brute_force_for_confident_classifier():
    X, _ = sample_labeled_rows(100, 0)
    y = np.random.default_rng(0).multinomial(1, predict_classes(X)).argmax(axis=1)
    losses = []
    for kept in COALITIONS:
        mixed = np.where(kept, X[:, None], X).reshape(-1, 4)
        probabilities = predict_classes(mixed).reshape(len(X), len(X), 3).mean(axis=1)
        losses.append(-np.log(probabilities[np.arange(len(X)), y]).mean())
    expected = -np.array(losses) @ compute_shapley_weights(COALITIONS)
    exact = explain(predict_classes, X, y, X, tolerance=0.001)
    assert exact.values[0] == approx(expected)
    assert (exact.base_loss, exact.model_loss) == approx((losses[0], losses[-1]))
    # Unused columns make enumeration too costly, and leave the other values unchanged.
    wide = np.pad(X, [(0, 0), (0, 7)])
    sampled = explain(predict_classes, wide, y, wide, tolerance=0.02).values[0, :4]
    assert np.linalg.norm(sampled - expected) < 0.04 * np.linalg.norm(expected)


def test_harmful_feature_is_negative_in_table_plots_and_saved_file(tmp_path):
    X, y = sample_labeled_rows(100, 0)
    explanation = explain(lambda X: predict_linear(X) - 2 * X[:, 2], X, y.tolist(), X)
    explanation.save(tmp_path)
    loaded = xaudit.load(tmp_path)
    pd.testing.assert_frame_equal(loaded.summary, explanation.summary)
    assert loaded.importance["x2"] < -1
    for kind in (None, "importance"):
        widths = [bar.get_width() for bar in xaudit.plot(loaded, kind=kind).axes[0].patches]
        assert sorted(widths) == approx(sorted(loaded.importance))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "labelled is None"),
        ({"labelled": sample_labeled_rows(5, 0)}, "labelled has 5 rows"),
        ({"labelled": sample_labeled_rows(30, 0), "scheme": "typical"}, "scheme for sage"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(predict_linear, sample_labeled_rows(30, 0)[0], "sage", **options)
