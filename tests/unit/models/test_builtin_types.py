"""Models that are recognized by type skip probes and joblib, with unchanged results."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import zscore
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch import nn

import xaudit
from xaudit.data.table.columns import Column
from xaudit.models.estimators import forests
from xaudit.models.estimators.builtin_types import FOREST_NAMES, is_row_function
from xaudit.models.estimators.predictors import bind_method
from xaudit.models.pytorch.dense import get_dense_layers

X = np.random.default_rng(0).normal(size=(60, 3))
Y = np.digitize(X[:, 0] + X[:, 1] * X[:, 2], [-0.5, 0.5])


@pytest.mark.parametrize("name", sorted(FOREST_NAMES))
def test_forest_without_joblib_equals_own_methods_exactly(name):
    inputs = np.where(X > 1.5, np.nan, X)
    forest = getattr(ensemble, name)(5, random_state=0)
    model = make_pipeline(StandardScaler(), forest).fit(inputs[:40], Y[:40] + 3)
    for method_name in filter(lambda name: hasattr(model, name), ["predict", "predict_proba"]):
        predict = bind_method(model, method_name)
        for _ in range(2):  # the first call of a type is the forest's own
            np.testing.assert_array_equal(predict(inputs), getattr(model, method_name)(inputs))
        assert forests._IS_VERIFIED[type(forest), method_name]


def test_row_function_is_not_assumed_with_user_code_at_any_depth():
    class CustomRegression(LogisticRegression):
        pass

    batch_scaler = make_column_transformer(
        (FunctionTransformer(zscore), [0]), remainder="passthrough"
    )
    pipeline = make_pipeline(batch_scaler, LogisticRegression()).fit(X, Y)
    forest = ensemble.RandomForestClassifier(3).fit(X, Y)
    assert is_row_function(forest)
    forest.estimators_[-1].predict_proba = lambda X, check_input: np.zeros((len(X), 3))
    assert not any(map(is_row_function, [pipeline, forest, CustomRegression().fit(X, Y)]))
    with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
        xaudit.explain(pipeline, X)


@pytest.mark.parametrize("baseline", [0, X[1:2], X[5:10]])
@pytest.mark.parametrize(
    "activation", [nn.ReLU(inplace=True), nn.LeakyReLU(), nn.GELU(), nn.SiLU(), nn.ELU(), nn.Tanh()]
)
def test_deeplift_on_dense_chain_equals_intercepted_rules(activation, baseline):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(6, 6), nn.Dropout(), activation)
        network = nn.Sequential(activation, nn.Linear(3, 6), block, block, nn.Linear(6, 3)).eval()
    options = {"baseline": baseline, "target": [0, 1, 2, 0, 1], "task": "multiclass"}
    assert get_dense_layers(network) is not None
    with torch.inference_mode():
        actual = xaudit.explain(network, X[:5], "deeplift", **options)
    block.register_forward_hook(lambda *_: None)
    assert get_dense_layers(network) is None
    expected = xaudit.explain(network, X[:5], "deeplift", **options)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)
    np.testing.assert_array_equal(actual.prediction, expected.prediction)


@pytest.mark.parametrize("dtype", ["str", "string"])
def test_string_column_codes_equal_those_of_object_column(dtype):
    tables = [pd.Series(["b", None, "a", "b"], dtype=dtype), pd.Series(["c", "a"], dtype=dtype)]
    column = Column.from_series("x", tables)
    expected = Column.from_series("x", [values.astype(object) for values in tables])
    for values in tables:
        codes = column.encode(values)
        np.testing.assert_array_equal(codes, expected.encode(values.astype(object)))
        pd.testing.assert_series_equal(pd.Series(column.decode(codes)), values)
