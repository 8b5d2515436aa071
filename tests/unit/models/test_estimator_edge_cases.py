"""Estimators with nonstandard class labels, decision rules or prediction methods."""

import warnings

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import xaudit

X = np.random.default_rng(0).normal(size=(60, 3))
Y = (X[:, 0] > 0).astype(int)
STRING_LABELS = np.array(["bad", "good"])[Y]


class ThresholdedClassifier(LogisticRegression):
    def predict(self, inputs):
        return (self.predict_proba(inputs)[:, 1] > 0.9).astype(int)


class ClippedRegressor(LinearRegression):
    def predict(self, inputs):
        return super().predict(inputs).clip(max=20)


def fit_thresholded_catboost():
    catboost = pytest.importorskip("catboost")
    model = catboost.CatBoostClassifier(20, 0.3, verbose=False, allow_writing_files=False).fit(X, Y)
    model.set_probability_threshold(0.9)
    return model


def test_bound_predict_proba_uses_class_labels_of_its_estimator():
    model = LogisticRegression().fit(X, STRING_LABELS)
    assert xaudit.explain(model.predict_proba, X).target.tolist() == model.predict(X).tolist()


def test_probing_transformer_outside_its_domain_emits_no_warning():
    inputs = np.exp(X)
    model = make_pipeline(FunctionTransformer(np.log), LinearRegression()).fit(inputs, X[:, 0])
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        xaudit.explain(model, inputs[:2], "lime", background=inputs, binned=False)
    assert not [record for record in records if record.category is RuntimeWarning]


@pytest.mark.parametrize(
    "fit_model", [lambda: ThresholdedClassifier().fit(X, Y), fit_thresholded_catboost]
)
def test_predicted_class_follows_custom_decision_threshold(fit_model):
    model = fit_model()
    assert (model.predict(X) != model.predict_proba(X).argmax(axis=1)).any()
    assert xaudit.explain(model, X).target.tolist() == model.predict(X).tolist()
    explanation = xaudit.explain(model, X[Y == 0][:5], "counterfactual", background=X, target=1)
    assert explanation.found.all()
    assert model.predict(np.concatenate(explanation.counterfactuals)).all()
    with pytest.raises(xaudit.InputError, match="custom decision rule"):
        xaudit.explain(model, X[:1], "mace", background=X)


@pytest.mark.parametrize(
    "model", [ClippedRegressor(), make_pipeline(StandardScaler(), ClippedRegressor())]
)
def test_fast_path_does_not_bypass_overridden_predict(model):
    model.fit(X, X[:, 0])
    inputs = np.tile(X, (9, 1))
    inputs[1, 0] = 100  # The only clipped row; it is not among the probe rows.
    explanation = xaudit.explain(model, inputs, background=X)
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, model.predict(inputs), atol=1e-9)


def test_classifier_without_classes_attribute_is_explained_by_predict_proba():
    estimator = LogisticRegression().fit(X, STRING_LABELS)

    class Wrapper:
        predict = staticmethod(estimator.predict)
        predict_proba = staticmethod(estimator.predict_proba)

    explanation = xaudit.explain(Wrapper(), X)
    np.testing.assert_allclose(explanation.prediction, estimator.predict_proba(X).max(axis=1))
