"""The default scorer of the black-box verdict, and the interval of a difference in AUC."""

import numpy as np
import pytest
from scipy.special import ndtr, softmax
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

import xaudit
from xaudit.auditing.rosenfeld_scoring import AucScorer, select_default_scorer
from xaudit.surrogates.performance import Predictions
from xaudit.tasks.builder import build_task


def make_data(shares, row_count, separation, feature_count=2):
    rng = np.random.default_rng(0)
    y = rng.choice(len(shares), row_count, p=shares)
    return rng.normal(size=(row_count, feature_count)) + separation * y[:, None], y


def build_auc_scorer(class_count):
    return AucScorer(build_task(lambda x: x, np.eye(class_count)).model)


@pytest.mark.parametrize(
    ("scorer", "expected"),
    [(None, ("roc_auc", "justified")), ("accuracy", ("accuracy", "not_justified"))],
)
def test_constant_cannot_win_on_rare_positives_unless_accuracy_is_requested(scorer, expected):
    X, y = make_data([0.97, 0.03], 12_000, 0.15, feature_count=20)
    train = X[:4000], y[:4000]
    model = LogisticRegression(class_weight="balanced").fit(*train)
    rosenfeld = {"scorer": scorer, "challengers": "tree", "bootstraps": 2, "retrain": False}
    options = {"methods": "shap", "checks": [], "sample": 200, "rosenfeld": rosenfeld}
    result = xaudit.audit(model, X[4000:], y[4000:], train=train, **options)
    black_box = result.black_box.iloc[0]
    assert (black_box.scorer, black_box.verdict) == expected
    assert result.settings["rosenfeld"]["scorer"] == black_box.scorer
    assert result.logic.gap[0] == 0
    if scorer is None:
        expected_score = roc_auc_score(y[4000:], model.decision_function(X[4000:]))
        assert black_box.score == pytest.approx(expected_score)


@pytest.mark.parametrize(
    ("shares", "separation", "expected"),
    [
        ([0.5, 0.5], 2, "accuracy"),
        ([0.62, 0.38], 2, "accuracy"),
        ([0.62, 0.38], 0.3, "roc_auc"),
        ([0.1, 0.9], 5, "roc_auc"),
        ([0.3, 0.3, 0.4], 2, "accuracy"),
        ([0.48, 0.48, 0.04], 2, "roc_auc_ovr"),
    ],
)
def test_default_scorer_depends_on_class_balance_and_accuracy(shares, separation, expected):
    X, y = make_data(shares, 1000, separation)
    model = LogisticRegression(class_weight="balanced").fit(X, y)
    assert select_default_scorer(build_task(model, X), y).name == expected


@pytest.mark.parametrize("are_probabilities", [True, False])
def test_multiclass_auc_matches_scikit_learn_with_ties(are_probabilities):
    X, y = make_data([0.7, 0.2, 0.1], 200, 0, feature_count=3)
    logits = (X + np.eye(3)[y]).round()
    probabilities = softmax(logits, axis=1)
    outputs = probabilities if are_probabilities else logits
    predictions = Predictions(outputs, outputs.argmax(axis=1), np.arange(3), are_probabilities)
    expected = roc_auc_score(y, probabilities.round(12), multi_class="ovr")
    assert build_auc_scorer(3)(predictions, X, y) == pytest.approx(expected)


@pytest.mark.parametrize("positive_count", [6, 30, 150])
def test_auc_interval_covers_true_difference(positive_count):
    rng = np.random.default_rng(0)
    y = (np.arange(300) < positive_count).astype(int)
    scorer = build_auc_scorer(2)
    true_gap = ndtr(1.2 / np.sqrt(2)) - ndtr(0.5 / np.sqrt(2))
    is_covered = []
    for _ in range(300):
        scores = (rng.normal(size=(2, 300)) + rng.normal(size=300)) / np.sqrt(2)
        first, second = (
            Predictions(np.column_stack([0 * y, noise + shift * y]), y, np.arange(2), False)
            for noise, shift in zip(scores, (1.2, 0.5), strict=True)
        )
        gap = scorer(first, y, y) - scorer(second, y, y)
        is_covered.append(abs(gap - true_gap) <= scorer.compute_gap_margin(first, second, y))
    assert np.mean(is_covered) >= 0.92
    assert np.mean(is_covered) < 0.99 or positive_count < 30


def test_black_box_is_not_called_justified_when_unselected_challenger_matches_it():
    # x0 predicts the training labels best, but only x1 predicts the held-out labels.
    X, y = make_data([0.5, 0.5], 400, 3)
    X_train = X[:200] + [5, 0] * y[:200, None]
    X_test = X[200:] * [0, 1]
    challengers = {
        f"x{index}": make_pipeline(
            make_column_transformer(("passthrough", [index])), LogisticRegression()
        )
        for index in range(2)
    }
    rosenfeld = {"challengers": challengers, "bootstraps": 2, "retrain": False}
    options = {"methods": "shap", "checks": [], "sample": 5, "rosenfeld": rosenfeld}
    model = clone(challengers["x1"]).fit(X_train, y[:200])
    result = xaudit.audit(model, X_test, y[200:], train=(X_train, y[:200]), **options)
    black_box = result.black_box.iloc[0]
    assert black_box.low > 0.2
    assert black_box.verdict == "inconclusive"
    assert "Another challenger, x1" in black_box.reason
