"""Models that aren't functions of one row are refused, and rounding is tolerated."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.stats import rankdata
from scipy.stats.mstats import winsorize
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.models.probing import check_row_function
from xaudit.tasks.builder import build_task

X = np.random.default_rng(0).normal(size=(200, 4))
WEIGHTS = np.array([3.0, -2.0, 1.0, 0.5])
ROW_COUNTS = [1, 2, 5, 200]


def explain_rows(model, row_count, data=X):
    return xaudit.explain(model, data[:row_count], background=data[-8:], progress=False)


def standardize_batch(inputs):
    return (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-9)


def make_noisy_function(kind):
    rng = np.random.default_rng(0)
    return {
        "per_row": lambda x: x @ WEIGHTS + rng.normal(size=len(x)),
        "small": lambda x: x @ WEIGHTS + 0.02 * rng.normal(size=len(x)),
        "per_call": lambda x: x @ WEIGHTS + rng.normal(),
        "float32": lambda x: (x @ WEIGHTS + 0.1 * rng.normal(size=len(x))).astype(np.float32),
        "sampled_class": lambda x: np.eye(2)[(rng.logistic(size=len(x)) < x[:, 0]).astype(int)],
        "estimator": DummyClassifier(strategy="stratified").fit(X, X[:, 0] > 0),
    }[kind]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize(
    "kind", ["per_row", "small", "per_call", "float32", "sampled_class", "estimator"]
)
def test_random_model_is_refused(kind, row_count):
    with pytest.raises(xaudit.InputError, match="random outputs"):
        explain_rows(make_noisy_function(kind), row_count)


INTERACTING_MODELS = {
    "standardized": lambda x: standardize_batch(x) @ WEIGHTS,
    "float32": lambda x: (standardize_batch(x) @ WEIGHTS).astype(np.float32),
    "minor_column_centered": lambda x: x @ WEIGHTS - 0.1 * x[:, 3].mean(),
    "min_max": lambda x: (x - x.min(axis=0)) / (np.ptp(x, axis=0) + 1) @ WEIGHTS,
    "ranked": lambda x: rankdata(x @ WEIGHTS) / len(x),
    "previous_row": lambda x: (x - 0.5 * np.roll(x, 1, axis=0)) @ WEIGHTS,
    "batch_size": lambda x: x @ WEIGHTS / len(x),
    "reseeded_noise": lambda x: x @ WEIGHTS + np.random.default_rng(0).normal(size=len(x)),
    "large_offset": lambda x: 1e4 + standardize_batch(x) @ WEIGHTS,
    "pipeline": make_pipeline(FunctionTransformer(standardize_batch), LinearRegression()).fit(
        X, X @ WEIGHTS
    ),
}


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize("name", INTERACTING_MODELS)
def test_model_whose_rows_interact_is_refused(name, row_count):
    with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
        explain_rows(INTERACTING_MODELS[name], row_count)


def clip_first_column(inputs, quantiles, method="linear"):
    clipped = inputs[:, 0].clip(*np.quantile(inputs[:, 0], quantiles, method=method))
    return np.column_stack([clipped, inputs[:, 1:]])


BATCH_TRANSFORMS = {
    "clipped": lambda x: x.clip(*np.quantile(x, [0.05, 0.95], axis=0)),
    "clipped_above": lambda x: clip_first_column(x, [0, 0.99]),
    "clipped_below": lambda x: clip_first_column(x, [0.01, 1]),
    "clipped_to_nearest": lambda x: clip_first_column(x, [0.01, 0.99], "nearest"),
    "clipped_by_deviation": lambda x: np.minimum(x, x.mean(axis=0) + 3 * x.std(axis=0)),
    "winsorized": lambda x: np.asarray(winsorize(x, (0.01, 0.01), axis=0)),
    "ranked": lambda x: rankdata(x, axis=0) / len(x),
    "min_max": lambda x: (x - x.min(axis=0)) / (np.ptp(x, axis=0) + 1e-9),
    "median_centered": lambda x: x - np.median(x, axis=0),
    "top_three": lambda x: x * (rankdata(-x[:, :1], "min", axis=0) <= 3),
}


@pytest.mark.parametrize("model_type", ["function", "float32", "classifier"])
@pytest.mark.parametrize("name", BATCH_TRANSFORMS)
def test_transform_by_batch_statistics_is_refused_for_any_row_count(name, model_type):
    transform = BATCH_TRANSFORMS[name]
    model = {
        "function": lambda x: transform(x) @ WEIGHTS,
        "float32": lambda x: (transform(x) @ WEIGHTS).astype(np.float32),
        "classifier": make_pipeline(
            FunctionTransformer(transform), LogisticRegression().fit(X, X @ WEIGHTS > 0)
        ),
    }[model_type]
    for row_count in (1, 2, 3, 4, 9, 33, 100):
        for background in (X[-8:], X[100:]):
            with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
                build_task(model, X[:row_count], background=background)


def select_top_rows(scores, count):
    return rankdata(-scores, "ordinal") <= count


BATCH_TERMS = {
    "top_three_mask": lambda x: -(x[:, :4] @ WEIGHTS) * (rankdata(-x[:, 0], "min") > 3),
    "top_one": lambda x: select_top_rows(x[:, 1], 1),
    "top_five": lambda x: select_top_rows(x[:, 1], 5),
    "top_hidden_score": lambda x: select_top_rows(x.sum(axis=1), 1),
    "is_maximum": lambda x: x[:, 1] == x[:, 1].max(),
    "minimum": lambda x: x[:, 1].min(),
    "small_top_three": lambda x: 0.2 * select_top_rows(x[:, 1], 3),
    "small_mean": lambda x: 0.2 * x[:, 1].mean(),
}


@pytest.mark.parametrize("column_count", [4, 30])
@pytest.mark.parametrize("name", BATCH_TERMS)
def test_float32_model_with_one_batch_dependent_term_is_refused(name, column_count):
    def predict(inputs):
        return (inputs[:, :4] @ WEIGHTS + BATCH_TERMS[name](inputs)).astype(np.float32)

    for seed in range(4):
        table = np.random.default_rng(seed).normal(size=(200, column_count))
        for row_count, background_count in [(1, 8), (2, 8), (100, 8), (1, 100), (9, 100)]:
            with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
                build_task(predict, table[:row_count], background=table[-background_count:])


@pytest.mark.parametrize(
    "compute_term",
    [lambda c: c > c.mean(), lambda c: c < c.mean(), np.maximum.accumulate],
    ids=["above_mean", "below_mean", "cumulative_maximum"],
)
def test_comparison_with_batch_mean_or_cumulative_term_is_refused(compute_term):
    def predict(inputs):
        return (inputs @ WEIGHTS + compute_term(inputs[:, 1])).astype(np.float32)

    for seed in range(8):
        table = np.random.default_rng(seed).normal(size=(200, 4))
        for row_count, background_count in [(2, 8), (100, 8), (2, 100), (9, 100)]:
            with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
                build_task(predict, table[:row_count], background=table[-background_count:])


@pytest.mark.parametrize("level_count", [127, 255])
def test_quantization_is_refused_only_if_its_scale_depends_on_the_batch(level_count):
    def predict(inputs, axis=None, fixed_range=None):
        for weights in layer_weights:
            step = (fixed_range or np.ptp(inputs, axis=axis, keepdims=True)) / level_count
            inputs = np.tanh(np.round(inputs / step) * step) @ weights
        return inputs.astype(np.float32)

    for seed in range(5):
        rng = np.random.default_rng(seed)
        layer_weights = [rng.normal(size=(4, 64)), rng.normal(size=64)]
        for inputs in (X[:1], X[:3], X[:100]):
            with pytest.raises(xaudit.InputError, match="Dynamic quantization"):
                build_task(predict, inputs, background=X[100:])
            build_task(partial(predict, axis=1), inputs, background=X[100:])
            build_task(partial(predict, fixed_range=8), inputs, background=X[100:])


@pytest.mark.parametrize("row_count", [1, 3, 200])
@pytest.mark.parametrize("frequent_value", [0, 1])
def test_median_imputation_of_binary_column_is_refused(frequent_value, row_count):
    table = X.copy()
    table[:, 0] = np.where(np.arange(200) % 5, frequent_value, 1 - frequent_value)
    table[150, 0] = np.nan

    def predict(inputs):
        return np.where(np.isnan(inputs), np.nanmedian(inputs, axis=0), inputs) @ WEIGHTS

    with pytest.raises(xaudit.InputError, match="other rows of its batch"):
        build_task(predict, table[:row_count], background=table)


def test_pipeline_with_library_function_that_winsorizes_is_refused():
    transformer = FunctionTransformer(winsorize, kw_args={"limits": 0.01, "axis": 0})
    model = make_pipeline(transformer, LinearRegression()).fit(X, X @ WEIGHTS)
    with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
        explain_rows(model, 1)


def test_batch_imputation_is_refused_if_one_row_has_a_missing_value():
    table = pd.DataFrame(X.copy(), columns=list("abcd"))
    table.loc[101, "a"] = np.nan
    with pytest.raises(xaudit.InputError, match="other rows of its batch"):
        explain_rows(lambda x: x.fillna(x.mean()).fillna(0).to_numpy() @ WEIGHTS, 200, table)


def test_categories_that_are_numbered_per_batch_are_refused():
    table = pd.DataFrame({"a": X[:, 0], "kind": np.array(list("xyz"))[np.arange(200) % 3]})
    with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
        explain_rows(lambda x: x.a.to_numpy() + pd.factorize(x.kind)[0], 50, table)


def predict_from_dummies(table, drop_first):
    dummies = pd.get_dummies(table, drop_first=drop_first)
    return dummies.reindex(columns=["a", "kind_y", "kind_z"], fill_value=0).to_numpy(float) @ [
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
def test_encoding_is_refused_only_if_it_depends_on_the_batchs_categories(row_count):
    kinds = np.random.default_rng(0).choice(list("xyz"), size=200)
    table = pd.DataFrame({"a": X[:, 0], "kind": kinds})
    explain_rows(lambda x: predict_from_dummies(x, drop_first=False), row_count, table)
    for model in (
        lambda x: predict_from_dummies(x, drop_first=True),
        lambda x: x.a.to_numpy() + x.kind.astype("category").cat.codes.to_numpy(),
    ):
        with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
            explain_rows(model, row_count, table)


def test_batch_imputation_is_refused_if_only_the_background_has_a_missing_value():
    table = pd.DataFrame(X.copy(), columns=list("abcd"))
    table.loc[197, "a"] = np.nan
    explain_rows(lambda x: x.fillna(0).to_numpy() @ WEIGHTS, 1, table)
    with pytest.raises(xaudit.InputError, match="other rows of its batch"):
        explain_rows(lambda x: x.fillna(x.mean()).to_numpy() @ WEIGHTS, 1, table)


@pytest.mark.parametrize("method_name", ["ffill", "bfill", "interpolate"])
def test_imputation_from_adjacent_rows_is_refused(method_name):
    table = pd.DataFrame(X.copy(), columns=list("abcd"))
    table.loc[197, "a"] = np.nan
    with pytest.raises(xaudit.InputError, match="other rows of its batch"):
        explain_rows(lambda x: getattr(x, method_name)().fillna(0).to_numpy() @ WEIGHTS, 1, table)


def test_random_text_and_image_functions_are_refused():
    rng = np.random.default_rng(0)
    for data in (["a good day", "a bad night"], rng.random((2, 3, 8, 8))):
        with pytest.raises(xaudit.InputError, match="random outputs"):
            xaudit.explain(lambda x: rng.normal(size=len(x)), data, "lime")


@pytest.mark.parametrize("row_count", [1, 4])
def test_module_that_centers_its_batch_is_refused_without_background(row_count):
    from torch_fixtures import NamedLambdaModule, nn

    module = NamedLambdaModule(lambda self, x: self.head(x - x.mean(0)), head=nn.Identity())
    with pytest.raises(xaudit.InputError, match="must depend on that row alone"):
        xaudit.explain(module, X[:row_count], "gradient")


def make_rounding_model(kind):
    """Build a model whose rounding differs between calls or batch sizes, as threaded sums do."""
    rng = np.random.default_rng(0)
    grid = X.round(1)
    tree = DecisionTreeRegressor(max_depth=5, random_state=0).fit(X, X @ WEIGHTS)

    def predict_shuffled_sum(inputs):
        order = rng.permutation(4)
        return (inputs * WEIGHTS).astype(np.float32)[:, order].sum(axis=1)

    def predict_half_precision(inputs):
        order = np.roll(np.arange(4), len(inputs))
        return (inputs * WEIGHTS).astype(np.float16)[:, order].cumsum(axis=1)[:, -1]

    def predict_steps(inputs):  # every value of `grid` is on a threshold
        return np.floor(10 * inputs + 1e-7 * rng.normal(size=inputs.shape)) % 2 @ WEIGHTS

    def predict_tree(inputs):
        return tree.predict(inputs * (1 + 1e-3 * (len(inputs) % 3 - 1)))

    return {
        "float32": (predict_shuffled_sum, X),
        "float16": (predict_half_precision, X),
        "float16_inside": (lambda x: np.tanh(predict_half_precision(x).astype(float) / 4), X),
        "thresholds": (predict_steps, grid),
        "tree_after_float16": (predict_tree, X),
    }[kind]


@pytest.mark.parametrize("row_count", ROW_COUNTS)
@pytest.mark.parametrize(
    "kind", ["float32", "float16", "float16_inside", "thresholds", "tree_after_float16"]
)
def test_rounding_is_neither_refused_nor_reported_as_a_change(kind, row_count):
    model, data = make_rounding_model(kind)
    explanation = xaudit.explain(model, data[:row_count], lambda m, x, t: x, background=data[-20:])
    assert len(explanation) == row_count


@pytest.mark.parametrize("dtype_name", ["float32", "float16", "bfloat16"])
def test_low_precision_module_is_accepted(dtype_name):
    from torch_fixtures import build_seeded_module, nn, torch

    module = build_seeded_module(
        lambda: nn.Sequential(nn.Linear(4, 512), nn.GELU(), nn.Linear(512, 3))
    ).to(getattr(torch, dtype_name))
    for row_count in (1, 7, 200):
        for output in ("raw", "probability"):
            xaudit.explain(module, X[:row_count], "gradient", output=output)


def test_probing_a_deterministic_model_takes_one_call():
    batch_sizes = []

    class CountingRegressor(LinearRegression):
        def predict(self, inputs):
            batch_sizes.append(len(inputs))
            return super().predict(inputs)

    task = build_task(CountingRegressor().fit(X, X @ WEIGHTS), X[:1], background=X)
    batch_sizes.clear()
    check_row_function(task.model, task.inputs, task.outputs)
    assert len(batch_sizes) == 1
    assert batch_sizes[0] <= 200  # winsorizing at 1% does nothing to fewer than 100 rows
