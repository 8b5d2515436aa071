"""A fast route that differs from the model only outside the probe rows must not be used."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_brute_force_shapley
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, PoissonRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from xgboost import XGBRegressor

import xaudit
from xaudit.explainers.shapley import values
from xaudit.tasks.builder import build_task

X = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, size=(300, 3)), columns=["a", "b", "c"])
Y = X.a * X.b + X.c
FOREST = RandomForestRegressor(3, random_state=0)
MODELS = {
    "linear": LinearRegression(),
    "trees": FOREST,
    "support vectors": SVR(),
    "pipeline": make_pipeline(StandardScaler(), KNeighborsRegressor()),
    "pipeline of trees": make_pipeline(StandardScaler(), FOREST),
}


def fit_with_rule(estimator, applies_to):
    """Fit a clone whose `predict` adds 5 on the rows that `applies_to` selects."""
    model = clone(estimator).fit(X, Y)
    predict = model.predict
    model.predict = lambda inputs: predict(inputs) + 5 * np.asarray(applies_to(inputs))
    return model


@pytest.mark.parametrize("location", ["inputs", "background"])
@pytest.mark.parametrize("name", MODELS)
def test_shap_matches_brute_force_when_one_row_differs_from_fast_route(name, location):
    model = fit_with_rule(MODELS[name], lambda inputs: (inputs.a > 2) & (inputs.b > 2))
    tables = {"inputs": X[:40].copy(), "background": X[100:140].copy()}
    tables[location].iloc[1] = 3  # the probe rows have even indices
    explanation = xaudit.explain(model, tables["inputs"], background=tables["background"])
    expected = compute_brute_force_shapley(
        model.predict, tables["inputs"][1:2], tables["background"]
    )
    assert explanation.settings["route"] == "all coalitions"
    np.testing.assert_allclose(explanation.values[1], expected, atol=1e-9)


@pytest.mark.parametrize("name", ["trees", "support vectors", "pipeline", "pipeline of trees"])
def test_shap_matches_brute_force_when_only_mixtures_differ_from_fast_route(name):
    model = fit_with_rule(MODELS[name], lambda inputs: (inputs.a > 2) & (inputs.b > 2))
    inputs = X[:40].copy()
    background = X[100:140].copy()
    inputs.iloc[1::2, 0] = 3
    background.iloc[1::2, 1] = 3
    explanation = xaudit.explain(model, inputs, background=background)
    expected = compute_brute_force_shapley(model.predict, inputs[1:2], background)
    np.testing.assert_allclose(explanation.values[1], expected, atol=1e-9)


def test_sampled_trees_give_way_when_one_row_differs(monkeypatch):
    monkeypatch.setattr(values, "_MAX_TREE_WORK", 1)
    monkeypatch.setattr(values, "_MAX_ENSEMBLE_WORK", 1)
    model = fit_with_rule(FOREST, lambda inputs: inputs.a > 2)
    inputs = X[:40].copy()
    assert xaudit.explain(model, inputs, background=X).settings["route"] == "sampled trees"
    inputs.iloc[1] = 3
    assert xaudit.explain(model, inputs, background=X).settings["route"] == "all coalitions"


def test_shap_is_declared_sampled_when_exact_route_gives_way_to_sampling(monkeypatch):
    monkeypatch.setattr(values, "_MAX_ENUMERATED_INPUTS", 1)
    model = fit_with_rule(FOREST, lambda inputs: inputs.a > 2)
    inputs = X[:40].copy()
    assert not values._is_sampled(build_task(model, inputs, background=X))
    inputs.iloc[1] = 3
    assert values._is_sampled(build_task(model, inputs, background=X))


def test_tree_route_is_kept_despite_float32_rounding_of_many_trees():
    model = XGBRegressor(n_estimators=1500, max_depth=2, learning_rate=0.01).fit(X, Y + 1000)
    assert xaudit.explain(model, X, background=X[:20]).settings["route"] == "trees"


@pytest.mark.parametrize("offset", [1e6, 1e8])
def test_shap_does_not_take_log_link_weights_when_an_offset_dwarfs_the_effects(offset):
    rows = X.to_numpy()
    model = PoissonRegressor().fit(rows, np.ones(len(rows)))
    model.coef_ = np.array([0.3, -0.2, 0.1]) / offset
    model.intercept_ = np.log(offset)
    explanation = xaudit.explain(model, rows[:3], background=rows[:20])
    expected = (rows[:3] - rows[:20].mean(axis=0)) * [0.3, -0.2, 0.1]
    np.testing.assert_allclose(explanation.values, expected, atol=1e-5)
