"""Cases that other Shapley libraries compute incorrectly. Each has a closed-form solution."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBClassifier, XGBRegressor

import xaudit

SHAPLEY_METHODS = ["shap", "kernel_shap"]


def sum_first_two_columns(inputs):
    return inputs[:, 0] + inputs[:, 1]


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
@pytest.mark.parametrize("feature_count", [12, 40])
def test_shapley_values_recover_every_linear_weight(method, feature_count):
    weights = np.arange(1.0, feature_count + 1)
    row = np.ones((1, feature_count))
    explanation = xaudit.explain(lambda x: x @ weights, row, method, background=np.zeros_like(row))
    np.testing.assert_allclose(explanation.values[0], weights, atol=1e-8)


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
def test_shapley_values_use_every_background_row(method):
    background = np.zeros((1000, 2))
    background[::200, 0] = 1000
    explanation = xaudit.explain(sum_first_two_columns, [[2, 1]], method, background=background)
    np.testing.assert_allclose(explanation.values, [[-3, 1]])


@pytest.mark.parametrize("seed", range(5))
def test_sampled_shap_includes_rare_background_rows(seed):
    row = np.r_[2, 1, np.zeros(28)]
    background = np.zeros((1000, 30))
    background[::200, 0] = 1000
    explanation = xaudit.explain(sum_first_two_columns, row, background=background, seed=seed)
    assert explanation.settings["route"] == "sampled"
    np.testing.assert_allclose(explanation.values[0, :3], [-3, 1, 0], atol=1e-6)


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
def test_shapley_values_match_columns_by_name(method):
    grid = pd.DataFrame(product([0, 1], repeat=2), columns=["a", "b"])
    model = DecisionTreeRegressor().fit(grid, 10 * grid.a)
    explanation = xaudit.explain(model, pd.DataFrame([{"b": 0, "a": 1}]), method, background=grid)
    assert explanation.feature_names == ("b", "a")
    np.testing.assert_allclose(explanation.values, [[0, 5]], atol=1e-9)


def test_tree_route_attributes_zero_to_unused_categorical_column():
    grid = np.array(list(product([0, 1], [0, 1])) * 50, dtype=float)
    model = HistGradientBoostingRegressor(categorical_features=[1], learning_rate=1)
    explanation = xaudit.explain(model.fit(grid, 10 * grid[:, 0]), [[1, 0]], background=grid)
    assert explanation.settings["route"] == "trees"
    np.testing.assert_allclose(explanation.values, [[5, 0]], atol=1e-6)


@pytest.mark.parametrize(
    "model", [LGBMRegressor(learning_rate=1, verbose=-1), XGBRegressor(enable_categorical=True)]
)
def test_shap_supports_native_categorical_splits_with_background(model):
    grid = pd.DataFrame(list(product([0, 1], range(4))) * 100, columns=["x", "c"])
    y = grid.x + 10 * grid.c.isin([1, 3])
    grid = grid.astype({"c": "category"})
    explanation = xaudit.explain(model.fit(grid, y), grid[:1], background=grid)
    np.testing.assert_allclose(explanation.values, [[-0.5, -5]], atol=1e-3)


@pytest.mark.parametrize("method", [*SHAPLEY_METHODS, "lime"])
def test_output_parameter_sets_scale_of_values(method):
    inputs = np.repeat([[0.0], [1.0]], 500, axis=0)
    y = np.r_[np.arange(500) % 5 == 0, np.arange(500) % 5 > 0]
    forest = RandomForestClassifier(3, bootstrap=False).fit(inputs, y)
    booster = XGBClassifier().fit(inputs, y)
    for model, output, expected_scale, expected_total in [
        (forest, None, "probability", 0.8),
        (booster, "probability", "probability", 0.8),
        (booster, None, "raw", 1.386),
    ]:
        explanation = xaudit.explain(model, [[1.0]], method, background=inputs, output=output)
        assert explanation.output == expected_scale
        total = explanation.values.sum() + explanation.base_values[0]
        assert total == pytest.approx(expected_total, abs=5e-3)


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
def test_shapley_values_of_pipeline_refer_to_input_columns(method):
    grid = np.array(list(product([1000, 1100], [0, 1])))
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(grid, grid @ [1, 10])
    explanation = xaudit.explain(model, [[1100, 1]], method, background=grid)
    np.testing.assert_allclose(explanation.values, [[50, 5]])


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
@pytest.mark.parametrize("container", [np.array, pd.DataFrame])
def test_integer_background_does_not_truncate_float_inputs(method, container):
    explanation = xaudit.explain(
        lambda x: np.asarray(x) @ [1, 2, 3],
        container([[0.5] * 3]),
        method,
        background=container([[0] * 3]),
    )
    np.testing.assert_allclose(explanation.values, [[0.5, 1, 1.5]])


@pytest.mark.parametrize("method", SHAPLEY_METHODS)
def test_background_is_not_reduced_to_its_mean(method):
    explanation = xaudit.explain(
        lambda x: x[:, 0] ** 2 + x[:, 1], [[1, 1]], method, background=[[-1, 0], [1, 0]]
    )
    np.testing.assert_allclose(explanation.values, [[0, 1]], atol=1e-12)


@pytest.mark.parametrize("method", [*SHAPLEY_METHODS, "lime"])
@pytest.mark.parametrize(("options", "max_batch_size"), [({}, 32_768), ({"memory_mb": 0.1}, 436)])
def test_batch_size_respects_memory_budget(method, options, max_batch_size):
    inputs = np.random.default_rng(0).normal(size=(51, 30))
    batch_sizes = []

    def record_batch_size(batch):
        batch_sizes.append(len(batch))
        return batch.sum(axis=1)

    xaudit.explain(record_batch_size, inputs[:1], method, background=inputs[1:], **options)
    assert max(batch_sizes) <= max_batch_size
