"""Class labels, scales and training arguments are resolved before any method runs."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import InputError

X = np.random.default_rng(0).normal(size=(180, 4))
ROW_COUNT = 40  # audited rows; a fidelity pass needs at least 29
WEIGHTS = np.array([2.0, -1.0, 0.5, 0.0])
CLASS_INDICES = (X @ WEIGHTS > 0).astype(int)
OPTIONS = {"checks": ["fidelity"], "rosenfeld": False, "progress": False}
LABEL_PAIRS = [(1, 2), (-1, 1), ("no", "yes"), (0.5, 1.5)]
AGREEMENT_METRICS = {
    *("feature_agreement", "rank_agreement", "sign_agreement", "signed_rank_agreement"),
    *("rank_correlation", "pairwise_rank_agreement"),
}


def predict_logits(inputs):
    return np.column_stack([-inputs @ WEIGHTS, inputs @ WEIGHTS])


def audit_with_labels(label_pair, methods="shap", **options):
    labels = np.array(label_pair)[CLASS_INDICES]
    train = X[ROW_COUNT:], labels[ROW_COUNT:]
    return xaudit.audit(
        predict_logits, X[:ROW_COUNT], train=train, methods=methods, **OPTIONS | options
    )


@pytest.mark.parametrize("label_pair", LABEL_PAIRS)
def test_counterfactual_audit_is_independent_of_label_values(label_pair):
    expected = audit_with_labels((0, 1), "counterfactual")
    actual = audit_with_labels(label_pair, "counterfactual")
    pd.testing.assert_frame_equal(actual.verdicts, expected.verdicts)
    pd.testing.assert_frame_equal(actual.scores, expected.scores)
    explanation = actual.explanations["counterfactual"]
    np.testing.assert_array_equal(explanation.prediction, -np.abs(X[:ROW_COUNT] @ WEIGHTS))
    assert explanation.target.tolist() == [
        label_pair[1 - index] for index in CLASS_INDICES[:ROW_COUNT]
    ]


@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("label_pair", LABEL_PAIRS)
def test_target_selects_that_label_when_y_names_the_outputs(label_pair, index):
    labels = np.array(label_pair)[CLASS_INDICES[:ROW_COUNT]]
    result = xaudit.audit(
        predict_logits, X[:ROW_COUNT], labels, methods="shap", target=label_pair[index], **OPTIONS
    )
    explanation = result.explanations["shap"]
    np.testing.assert_allclose(explanation.prediction, predict_logits(X[:ROW_COUNT])[:, index])
    assert set(explanation.target.tolist()) == {label_pair[index]}


def test_target_outside_numeric_labels_is_refused():
    with pytest.raises(InputError, match=r"Unknown class 0.*1, 2"):
        audit_with_labels((1, 2), target=0)


@pytest.mark.parametrize("label_pair", LABEL_PAIRS)
def test_saved_explanation_keeps_its_classes_without_the_labels(label_pair, tmp_path):
    audit_with_labels(label_pair).explanations["shap"].save(tmp_path)
    labeled = xaudit.load(tmp_path)
    unlabeled = xaudit.explain(predict_logits, X[:ROW_COUNT], background=X[ROW_COUNT:])
    labels = np.array(label_pair)[CLASS_INDICES[:ROW_COUNT]]
    expected = xaudit.measure("deletion_gap", unlabeled, predict_logits, background=X[ROW_COUNT:])
    for explanation, y in [(labeled, None), (labeled, labels), (unlabeled, labels)]:
        actual = xaudit.measure(
            "deletion_gap", explanation, predict_logits, background=X[ROW_COUNT:], y=y
        )
        np.testing.assert_allclose(actual, expected)
    assert (xaudit.metrics.sign_agreement(labeled, unlabeled) == 1).all()
    for explanation, pair in [(labeled, (0, 1)), (unlabeled, label_pair)]:
        assert audit_with_labels(pair, {"given": explanation}).verdicts.verdict.tolist() == ["pass"]


def test_user_method_receives_the_models_own_class_indices():
    def explain_linear(model, inputs, target):
        return (2 * target[:, None] - 1) * inputs * WEIGHTS

    assert audit_with_labels((1, 2), explain_linear).verdicts.verdict.tolist() == ["pass"]


def test_truth_is_scored_beside_method_on_probability_scale():
    model = LogisticRegression().fit(X, CLASS_INDICES)
    explanation = xaudit.explain(model, X[:ROW_COUNT], output="probability")
    result = xaudit.audit(
        model, X[:ROW_COUNT], methods={"given": explanation}, truth=WEIGHTS, **OPTIONS
    )
    assert result.settings["output"] == "probability"
    assert set(result.scores.metric) >= AGREEMENT_METRICS


@pytest.mark.parametrize("metric", ["remove_and_retrain", "bootstrap_similarity"])
def test_retraining_metric_refuses_list_of_trained_models(metric):
    model = LogisticRegression().fit(X, CLASS_INDICES)
    others = [LogisticRegression().fit(X, np.roll(CLASS_INDICES, 1))]
    options = {"retrain": True} if metric == "bootstrap_similarity" else {}
    explanation = xaudit.explain(model, X)
    with pytest.raises(InputError, match="got a list of 1"):
        xaudit.measure(metric, explanation, model, y=CLASS_INDICES, fit=others, **options)


def test_dict_of_multidimensional_arrays_is_refused():
    with pytest.raises(InputError, match="'image'"):
        xaudit.explain(predict_logits, {"image": np.ones((5, 3, 4, 4)), "metadata": X[:5]})


def test_sliced_explanation_needs_its_original_background():
    explanation = xaudit.explain(predict_logits, X[:40])
    assert (explanation.settings["background"], explanation.settings["background_rows"]) == (
        "X",
        40,
    )
    assert len(xaudit.measure("deletion_gap", explanation, predict_logits)) == 40
    with pytest.raises(InputError, match="background="):
        xaudit.measure("deletion_gap", explanation[:30], predict_logits)
