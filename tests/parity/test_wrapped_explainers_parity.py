"""Wrapped shap, lime and captum explainers and their precomputed results."""

import numpy as np
import pandas as pd
import pytest
import shap
from helpers import compute_relative_error, train_mlp
from lime.lime_tabular import LimeTabularExplainer
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from xgboost import XGBClassifier

import xaudit

X, Y = load_iris(return_X_y=True, as_frame=True)
X += np.random.default_rng(0).normal(0, 0.01, X.shape)  # shap's trees misread ties with a split
INPUTS = X[3::15]
BACKGROUND = X[::5]
MULTICLASS_MODEL = LogisticRegression(max_iter=500).fit(X, np.array(["c", "a", "b"])[Y])
BINARY_MODEL = XGBClassifier(n_estimators=10).fit(X, Y == 1)
FOREST = RandomForestClassifier(10, random_state=0).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "factory", "output"),
    [
        (
            MULTICLASS_MODEL,
            lambda model: shap.KernelExplainer(
                lambda batch: model.predict_proba(pd.DataFrame(batch, columns=X.columns)),
                BACKGROUND,
            ),
            "probability",
        ),
        (MULTICLASS_MODEL, lambda model: shap.LinearExplainer(model, BACKGROUND), "raw"),
        (
            MULTICLASS_MODEL,
            lambda model: shap.Explainer(model.decision_function, BACKGROUND),
            "raw",
        ),
        (
            BINARY_MODEL,
            lambda model: shap.Explainer(
                lambda batch: model.predict(batch, output_margin=True), BACKGROUND
            ),
            "raw",
        ),
        (
            BINARY_MODEL,
            lambda model: shap.Explainer(
                lambda batch: model.predict_proba(batch)[:, 0], BACKGROUND
            ),
            "probability",
        ),
        (FOREST, lambda model: shap.TreeExplainer(model, BACKGROUND), "probability"),
    ],
)
def test_wrapped_shap_matches_builtin_class_sign_and_scale(model, factory, output):
    explanation = xaudit.explain(model, INPUTS, xaudit.wrap(factory))
    expected = xaudit.explain(model, INPUTS, "shap", background=BACKGROUND, output=output)
    assert explanation.output == output
    assert len(set(explanation.target)) > 1
    for attribute in ("values", "base_values", "prediction"):
        np.testing.assert_allclose(
            getattr(explanation, attribute), getattr(expected, attribute), atol=1e-5
        )


def test_wrap_passes_options_to_library_call():
    weights = np.arange(1.0, 13)
    zeros = np.zeros((1, 12))
    method = xaudit.wrap(lambda model: shap.KernelExplainer(model, zeros), l1_reg="num_features(3)")
    explanation = xaudit.explain(lambda batch: batch @ weights, zeros + 1, method)
    assert np.count_nonzero(explanation.values) == 3


def test_precomputed_shap_result_is_matched_by_column_name():
    result = shap.Explainer(MULTICLASS_MODEL.predict_proba, BACKGROUND)(INPUTS)
    explanation = xaudit.explain(MULTICLASS_MODEL, INPUTS.iloc[:, ::-1], result)
    expected = xaudit.explain(MULTICLASS_MODEL, INPUTS, background=BACKGROUND, output="probability")
    np.testing.assert_allclose(explanation.values[:, ::-1], expected.values, atol=1e-9)
    with pytest.raises(xaudit.InputError, match="add up to none"):
        xaudit.explain(
            FOREST,
            X[4::15].iloc[::-1],
            shap.Explainer(MULTICLASS_MODEL.decision_function, BACKGROUND)(INPUTS),
        )


@pytest.mark.parametrize(("discretize", "expected"), [(True, 1.5), (False, 3)])
def test_wrapped_lime_preserves_sign_for_regression(discretize, expected):
    data = np.random.default_rng(0).random((1000, 2))
    row = np.array([0.9, 0.5])

    def predict(batch):
        return 3 * batch[:, 0]

    def build_explainer(_):
        return LimeTabularExplainer(data, mode="regression", discretize_continuous=discretize)

    for method in (
        xaudit.wrap(build_explainer),
        build_explainer(predict).explain_instance(row, predict),
    ):
        explanation = xaudit.explain(predict, row, method, background=data)
        np.testing.assert_allclose(explanation.values, [[expected, 0]], atol=0.08)


def test_precomputed_lime_result_needs_target_class_unless_binary():
    explainer = LimeTabularExplainer(X.to_numpy(), random_state=0)
    row = X.to_numpy()[0]
    with pytest.raises(xaudit.InputError, match="top_labels"):
        xaudit.explain(
            FOREST,
            X[:1],
            explainer.explain_instance(
                row, lambda batch: FOREST.predict_proba(pd.DataFrame(batch, columns=X.columns))
            ),
        )
    explanation = xaudit.explain(
        BINARY_MODEL, X[:1], explainer.explain_instance(row, BINARY_MODEL.predict_proba)
    )
    expected = xaudit.explain(BINARY_MODEL, X[:1], "lime", background=X, output="probability")
    assert explanation.output == "probability"
    assert compute_relative_error(explanation.values, expected.values) < 0.25


@pytest.mark.filterwarnings("ignore:Setting forward")
def test_wrapped_captum_matches_builtin_values_meaning_and_scale():
    torch = pytest.importorskip("torch")
    attr = pytest.importorskip("captum.attr")
    network = train_mlp(X, Y, 3)
    for factory, options, name, output in [
        (attr.DeepLift, {}, "deeplift", "raw"),
        (attr.Saliency, {"abs": False}, "gradient", "raw"),
        (
            lambda model: attr.Saliency(torch.nn.Sequential(model, torch.nn.Softmax(1))),
            {"abs": False},
            "gradient",
            "probability",
        ),
    ]:
        explanation = xaudit.explain(network, INPUTS, xaudit.wrap(factory, **options))
        expected = xaudit.explain(network, INPUTS, name, output=output)
        assert explanation.meaning == expected.meaning
        assert explanation.output == output
        np.testing.assert_allclose(explanation.values, expected.values, atol=1e-4)
    assert xaudit.explain(network, INPUTS, xaudit.wrap(attr.Saliency)).meaning == "importance"


def test_audit_adopts_output_scale_of_wrapped_explainer():
    methods = {
        "builtin": "shap",
        "wrapped": xaudit.wrap(lambda model: shap.ExactExplainer(model.predict_proba, BACKGROUND)),
        "margins": xaudit.wrap(lambda model: shap.LinearExplainer(model, BACKGROUND)),
    }
    result = xaudit.audit(
        MULTICLASS_MODEL, INPUTS, background=BACKGROUND, methods=methods, checks="fidelity"
    )
    np.testing.assert_allclose(
        *(explanation.values for explanation in result.explanations.values()), atol=1e-9
    )
    assert "can't be compared" in result.verdicts.set_index("method").reason["margins"]


def test_wrapped_shap_gradient_explainer_matches_linear_closed_form():
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(4, 3)
    inputs = INPUTS.to_numpy(np.float32)
    method = xaudit.wrap(lambda model: shap.GradientExplainer(model, torch.zeros(1, 4)), nsamples=4)
    explanation = xaudit.explain(module, inputs, method, target=1)
    expected = inputs * module.weight[1].detach().numpy()
    np.testing.assert_allclose(explanation.values, expected, rtol=1e-4)
