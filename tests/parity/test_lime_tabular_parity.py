"""Tabular LIME against the lime package."""

import pytest
from helpers import compute_relative_error
from lime.lime_tabular import LimeTabularExplainer
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xaudit


@pytest.mark.parametrize("binned", [True, False])
@pytest.mark.parametrize(
    ("load_dataset", "model"),
    [
        (load_wine, RandomForestClassifier(20, random_state=0)),
        (load_breast_cancer, make_pipeline(StandardScaler(), LogisticRegression())),
        (load_diabetes, GradientBoostingRegressor(n_estimators=30, random_state=0)),
    ],
)
def test_lime_matches_lime_package_within_its_sampling_noise(load_dataset, model, binned):
    X, y = load_dataset(return_X_y=True)
    model.fit(X, y)
    inputs = X[:: len(X) // 12]

    def explain_with_lime_package(seed):
        options = {"discretize_continuous": binned, "sample_around_instance": True}
        mode = "classification" if hasattr(model, "classes_") else "regression"
        method = xaudit.wrap(
            lambda _: LimeTabularExplainer(X, mode=mode, random_state=seed, **options),
            num_features=X.shape[1],
        )
        return xaudit.explain(model, inputs, method)

    expected = explain_with_lime_package(1)
    reseeded = explain_with_lime_package(2)
    actual = xaudit.explain(
        model, inputs, "lime", background=X, binned=binned, output=expected.output
    )
    scale = 1 if binned else X.std(axis=0)
    assert actual.meaning == expected.meaning
    sampling_noise = compute_relative_error(reseeded.values * scale, expected.values * scale)
    assert compute_relative_error(actual.values * scale, expected.values * scale) <= sampling_noise
