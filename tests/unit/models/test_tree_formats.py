"""Each library's split types and category encodings: read exactly, or refused."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from helpers import compute_brute_force_shapley
from lightgbm import LGBMRegressor
from sklearn import ensemble, tree
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier, XGBRegressor

import xaudit
from xaudit.models.estimators.tree_formats import catboost, lightgbm, xgboost
from xaudit.models.estimators.tree_formats.base import UnsupportedFormatError
from xaudit.models.estimators.tree_readers import read_tree_ensemble

# scikit-learn's forests warn so about their own encoded categories.
pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

CATBOOST_OPTIONS = {"iterations": 6, "depth": 3, "verbose": False, "allow_writing_files": False}
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(300, 3)), columns=["a", "b", "c"])
Y = X.a * X.b + X.c


def assert_matches_brute_force(model, score, inputs, background, row_index=0, **options):
    explanation = xaudit.explain(model, inputs, "shap", background=background, **options)
    expected = compute_brute_force_shapley(score, inputs.iloc[[row_index]], background)
    np.testing.assert_allclose(explanation.values[row_index], expected, atol=1e-5)
    return explanation


def make_category_table(categories, row_count=600):
    rng = np.random.default_rng(1)
    codes = rng.integers(len(categories), size=row_count)
    values = pd.Categorical.from_codes(codes, categories)
    table = pd.DataFrame({"x": rng.normal(size=row_count), "c": values})
    return table, table.x + np.array([0, 3, -6, 9])[codes]


@pytest.mark.parametrize("levels", [[0, 1, 2, 3], [0.1, 0.7, 5, 2**24 + 1], list("pqrs")])
@pytest.mark.parametrize(
    "estimator",
    [
        tree.DecisionTreeRegressor(),
        tree.ExtraTreeRegressor(),
        ensemble.RandomForestRegressor(4),
        ensemble.ExtraTreesRegressor(4),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_shap_reads_sklearn_categorical_split_on_rare_branch(estimator, levels):
    rng = np.random.default_rng(0)
    codes = rng.integers(4, size=3000)
    table = pd.DataFrame({"x": rng.normal(size=3000), "c": np.array(levels)[codes]})
    y = 5 * (table.x > 2.2) * (1 + np.isin(codes, [0, 2]))
    estimator.set_params(categorical_features=[1], random_state=0).fit(table, y)
    inputs = table[table.x < 2][:200].copy()
    inputs.iloc[[1, 2], 0] = 3
    inputs.iloc[[1, 2], 1] = levels[:2]
    for row_index in (1, 2):
        explanation = assert_matches_brute_force(
            estimator, estimator.predict, inputs, inputs[:50], row_index
        )
        assert explanation.settings["route"] == "trees"
        assert abs(explanation.values[row_index, 1]) > 0.3


@pytest.mark.parametrize("categories", [["a", "b", "y", "z"], ["é", "b", "ü", "ñ"], [7, 2, 90, 4]])
def test_shap_recodes_xgboost_categories_by_name(categories):
    table, y = make_category_table(categories)
    model = XGBRegressor(n_estimators=8, enable_categorical=True).fit(table, y)
    kept = [categories[index] for index in (0, 1, 3)]
    inputs = pd.concat([table[table.c.isin(kept[:2])][:199], table[table.c == kept[2]][:1]])
    inputs["c"] = inputs.c.cat.set_categories(kept)
    explanation = assert_matches_brute_force(model, model.predict, inputs, inputs[:50], 199)
    assert explanation.settings["route"] == "trees"
    assert explanation.values[199, 1] > 5


@pytest.mark.parametrize("test_order", [list("abyz"), list("zyba")])
def test_shap_reads_xgboost_on_polars_enum(test_order):
    table, y = make_category_table(list("abyz"))

    def to_polars(frame, order=test_order):
        return pl.DataFrame(
            {"x": frame.x.to_numpy(), "c": pl.Series(list(frame.c), dtype=pl.Enum(order))}
        )

    model = XGBRegressor(n_estimators=8, enable_categorical=True)
    model.fit(to_polars(table, list("abyz")), y)
    explanation = xaudit.explain(model, to_polars(table[:5]), background=to_polars(table[:40]))
    expected = compute_brute_force_shapley(
        lambda frame: model.predict(to_polars(frame)), table[:1], table[:40]
    )
    assert explanation.settings["route"] == "trees"
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=4, enable_categorical=True),
        LGBMRegressor(n_estimators=4, verbose=-1, n_jobs=1),
    ],
    ids=["xgboost", "lightgbm"],
)
def test_shap_matches_brute_force_when_pipeline_passes_integer_categories(model):
    table, y = make_category_table([0, 1, 3, 2])
    encoder = make_column_transformer((StandardScaler(), ["x"]), remainder="passthrough")
    pipeline = make_pipeline(encoder.set_output(transform="pandas"), model).fit(table, y)
    inputs = table[table.c.isin([0, 1])][:100].copy()
    inputs.iloc[1, 1] = 3
    assert_matches_brute_force(pipeline, pipeline.predict, inputs, inputs[10:40], 1)


@pytest.mark.parametrize(
    "model",
    [
        XGBRegressor(n_estimators=8, rate_drop=0.5, random_state=0),
        XGBRegressor(n_estimators=4, tree_method="exact", gamma=5),
        CatBoostRegressor(**CATBOOST_OPTIONS, grow_policy="Depthwise"),
        CatBoostRegressor(**CATBOOST_OPTIONS, grow_policy="Lossguide", nan_mode="Max"),
    ],
    ids=["dropout", "pruned", "depthwise", "lossguide"],
)
def test_shap_reads_booster_layout(model):
    table = X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    explanation = assert_matches_brute_force(model.fit(table, Y), model.predict, table, table[:30])
    assert explanation.settings["route"] == "trees"


@pytest.mark.parametrize(
    ("model", "class_count", "options"),
    [
        (
            XGBClassifier(n_estimators=4, multi_strategy="multi_output_tree"),
            3,
            {"output_margin": True},
        ),
        (
            CatBoostClassifier(**CATBOOST_OPTIONS, grow_policy="Depthwise"),
            3,
            {"prediction_type": "RawFormulaVal"},
        ),
        (
            CatBoostClassifier(**CATBOOST_OPTIONS, loss_function="MultiClassOneVsAll"),
            2,
            {"prediction_type": "RawFormulaVal"},
        ),
    ],
)
def test_shap_reads_vector_leaves(model, class_count, options):
    model.fit(X, np.digitize(Y, [0, 1][: class_count - 1]))
    explanation = assert_matches_brute_force(
        model, lambda frame: model.predict(frame, **options)[:, 0], X, X[:30], target=0
    )
    assert explanation.settings["route"] == "trees"


def test_ensemble_groups_two_independent_outputs_separately():
    model = ensemble.RandomForestRegressor(2, random_state=0).fit(X, X[["a", "b"]])
    trees = read_tree_ensemble(model, np.asarray, 2)
    np.testing.assert_allclose(trees.predict(X), model.predict(X))
    assert [group[0] for group in trees.group_by_output(np.array([0, 1]))] == [0, 1]


def test_sklearn_reader_refuses_unknown_split_kind():
    model = tree.DecisionTreeRegressor(max_depth=3).fit(X, Y)
    assert read_tree_ensemble(model, np.asarray, 1) is not None
    model.tree_.split_kind[0] = 3
    assert read_tree_ensemble(model, np.asarray, 1) is None


@pytest.mark.parametrize("changes", [{"split_type": [2, 0, 0]}, {"leaf_slopes": [1.0, 2.0]}])
def test_xgboost_reader_refuses_unknown_split_type_or_field(changes):
    booster = XGBRegressor(n_estimators=1, max_depth=1).fit(X, Y).get_booster()
    dump = json.loads(booster.save_raw("json"))
    fields = dump["learner"]["gradient_booster"]["model"]["trees"][0]
    xgboost._parse_tree(fields, 1, 0)
    with pytest.raises(UnsupportedFormatError, match=r"split_type|leaf_slopes"):
        xgboost._parse_tree(fields | changes, 1, 0)


def test_xgboost_reader_refuses_unknown_category_encoding():
    with pytest.raises(UnsupportedFormatError, match="hashes"):
        xgboost._parse_categories({"hashes": [1, 2], "values": []})


def test_catboost_reader_refuses_unknown_split_type():
    with pytest.raises(UnsupportedFormatError, match="OnlineCtr"):
        catboost._parse_splits([{"split_type": "OnlineCtr", "border": 0.5}])


@pytest.mark.parametrize("options", [{"linear_tree": True}, {"zero_as_missing": True}])
def test_shap_takes_general_route_when_lightgbm_reader_refuses(options):
    table = X.round()
    model = LGBMRegressor(n_estimators=4, verbose=-1, n_jobs=1, **options).fit(table, Y)
    with pytest.raises(UnsupportedFormatError):
        lightgbm.read_lightgbm_trees(model)
    explanation = assert_matches_brute_force(model, model.predict, table[:3], table[:30])
    assert explanation.settings["route"] == "all coalitions"
