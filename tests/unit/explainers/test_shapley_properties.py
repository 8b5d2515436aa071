"""Seeded random pipelines and tree models against brute-force Shapley values."""

import numpy as np
import pandas as pd
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor
from helpers import compute_brute_force_shapley
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble, linear_model, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_selection import VarianceThreshold
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from xgboost import XGBClassifier, XGBRegressor

import xaudit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NUMERIC_COLUMNS = ["amount", "count"]
LEVEL_SETS = [list("pqrst"), [4, 0, 9, 2, 1], [0, 1, 2, 3, 4]]
RARE_ROW_INDICES = (1, 5, 7)  # not among the probe rows
MARGIN_OPTIONS = {
    XGBClassifier: {"output_margin": True},
    LGBMClassifier: {"raw_score": True},
    CatBoostClassifier: {"prediction_type": "RawFormulaVal"},
}


def sample_item(rng, *items):
    return items[rng.integers(len(items))]


def sample_table(rng, levels, row_count):
    """Sample two numeric columns and a categorical one with a rare level, with missing values."""
    codes = rng.choice(5, row_count, p=[0.4, 0.3, 0.15, 0.12, 0.03])
    table = pd.DataFrame(
        {
            "amount": rng.normal(size=row_count).round(2),
            "kind": pd.Categorical.from_codes(codes, levels),
            "count": rng.poisson(1, row_count).astype(float),
        }
    )
    return table.mask(rng.random(table.shape) < 0.06)


def sample_problem(rng, class_count):
    """Return training rows, their labels, rows to explain and a background."""
    levels = sample_item(rng, *LEVEL_SETS)
    train = sample_table(rng, levels, 500)
    effects = rng.normal(size=(2, 6))[:, train.kind.cat.codes]
    y = effects[0] + 4 * effects[1] * (train.amount > 1.5) + train.amount.isna()
    y += train["count"].fillna(-1) * train.amount.fillna(0)
    if class_count:
        y = pd.qcut(y.rank(method="first"), class_count, labels=False)
    inputs = sample_table(rng, levels, 70)
    inputs.loc[1, ["amount", "kind"]] = 3, levels[4]
    inputs.loc[5, ["amount", "kind"]] = np.nan
    inputs.loc[7, ["amount", "count"]] = 1.8, 0
    background = sample_table(rng, levels, 12)
    dtype = pd.CategoricalDtype([levels[index] for index in rng.permutation(5)])
    for table in (inputs, background):
        table["kind"] = table.kind.cat.reorder_categories(dtype.categories)
    return train, y, inputs, background


def sample_tree_model(rng, library, class_count, has_categories):
    """Sample an unfitted model of `library`, with random layout and missing-value options."""
    index = int(class_count > 0)
    depth = int(rng.integers(2, 7))
    options = {"max_depth": depth, "random_state": 0}
    if library == "sklearn":
        single_types = [tree.DecisionTreeRegressor, tree.DecisionTreeClassifier]
        forest_types = [ensemble.RandomForestRegressor, ensemble.RandomForestClassifier]
        if class_count > 2 or rng.random() < 0.5:  # best splits of categories need two classes
            single_types = [tree.ExtraTreeRegressor, tree.ExtraTreeClassifier]
            forest_types = [ensemble.ExtraTreesRegressor, ensemble.ExtraTreesClassifier]
        options["categorical_features"] = "from_dtype" if has_categories else None
        return sample_item(rng, single_types[index](**options), forest_types[index](3, **options))
    if library == "histogram":
        types = [ensemble.HistGradientBoostingRegressor, ensemble.HistGradientBoostingClassifier]
        return types[index](max_iter=4, min_samples_leaf=3, **options)
    options["n_estimators"] = 4
    if library == "xgboost":
        return [XGBRegressor, XGBClassifier][index](
            enable_categorical=True,
            max_cat_to_onehot=sample_item(rng, 1, 8),
            **sample_item(rng, {}, {"rate_drop": 0.5}, {"num_parallel_tree": 2}, {"missing": 0}),
            **options,
        )
    if library == "lightgbm":
        return [LGBMRegressor, LGBMClassifier][index](
            verbose=-1,
            n_jobs=1,
            min_child_samples=3,
            min_data_per_group=3,
            cat_smooth=1,
            max_cat_to_onehot=sample_item(rng, 1, 8),
            **sample_item(rng, {}, {"use_missing": False}, {"boosting_type": "dart"}),
            **options,
        )
    return [CatBoostRegressor, CatBoostClassifier][index](
        verbose=False,
        allow_writing_files=False,
        thread_count=1,
        grow_policy=sample_item(rng, "SymmetricTree", "Depthwise", "Lossguide"),
        nan_mode=sample_item(rng, "Min", "Max"),
        **options,
    )


def sample_pipeline(rng, class_count):
    """Sample column-wise encoders, at most one further step, and a final estimator."""
    scaler = sample_item(
        rng,
        preprocessing.StandardScaler(),
        preprocessing.RobustScaler(),
        preprocessing.QuantileTransformer(n_quantiles=20),
        preprocessing.SplineTransformer(n_knots=3),
        preprocessing.FunctionTransformer(np.tanh),
        preprocessing.PolynomialFeatures(),
    )
    encoder = sample_item(
        rng,
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OneHotEncoder(drop="first", min_frequency=25),
        preprocessing.OrdinalEncoder(encoded_missing_value=-1),
    )
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=rng.random() < 0.5), scaler), NUMERIC_COLUMNS),
        (encoder, ["kind"]),
        sparse_threshold=sample_item(rng, 0, 1),
    )
    middle_step = sample_item(
        rng,
        "passthrough",
        VarianceThreshold(0.05),
        preprocessing.MaxAbsScaler(),
        preprocessing.Normalizer(),
        TruncatedSVD(2, random_state=0),
    )
    library = sample_item(rng, "linear", "svm", "sklearn", "xgboost", "lightgbm", "catboost")
    if library == "linear":
        estimator = linear_model.RidgeClassifier() if class_count else linear_model.Ridge()
    elif library == "svm":
        kernel = sample_item(rng, "rbf", "poly")
        estimator = (svm.SVC if class_count else svm.SVR)(kernel=kernel, max_iter=2000)
    else:
        estimator = sample_tree_model(rng, library, class_count, has_categories=False)
        if library == "sklearn":  # its random splits don't support sparse input everywhere
            columns.set_params(sparse_threshold=0)
    return make_pipeline(columns, middle_step, estimator)


def assert_matches_brute_force(model, class_count, inputs, background, row_indices):
    explanation = xaudit.explain(model, inputs, "shap", background=background)
    options = MARGIN_OPTIONS.get(type(model[-1] if hasattr(model, "steps") else model))

    def predict_outputs(table):
        if not class_count:
            return model.predict(table)[:, None]
        if explanation.output == "probability":
            return model.predict_proba(table)
        margins = model.predict(table, **options) if options else model.decision_function(table)
        return np.c_[-margins, margins] if margins.ndim == 1 else margins

    for row_index in row_indices:
        output_index = explanation.target[row_index] if class_count else 0
        expected = compute_brute_force_shapley(
            lambda table, index=output_index: predict_outputs(table)[:, index],
            inputs.iloc[[row_index]],
            background,
        )
        np.testing.assert_allclose(explanation.values[row_index], expected, atol=1e-5)
    return explanation


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("library", ["sklearn", "histogram", "xgboost", "lightgbm", "catboost"])
def test_tree_route_matches_brute_force_on_random_model(library, seed):
    rng = np.random.default_rng([seed, *library.encode()])
    class_count = (0, 2, 3)[seed % 3]
    train, y, inputs, background = sample_problem(rng, class_count)
    if library == "catboost":  # its categorical columns take a general route
        for table in (train, inputs, background):
            table["kind"] = table.kind.map(
                dict(zip(sorted(table.kind.cat.categories), range(5), strict=True))
            ).astype(float)
    model = sample_tree_model(rng, library, class_count, has_categories=True).fit(train, y)
    explanation = assert_matches_brute_force(
        model, class_count, inputs, background, RARE_ROW_INDICES
    )
    assert explanation.settings["route"] == "trees"


@pytest.mark.parametrize("seed", range(30))
def test_shap_matches_brute_force_on_random_pipeline(seed):
    rng = np.random.default_rng(seed)
    class_count = (0, 2, 3)[seed % 3]
    train, y, inputs, background = sample_problem(rng, class_count)
    model = sample_pipeline(rng, class_count).fit(train, y)
    assert_matches_brute_force(model, class_count, inputs, background, RARE_ROW_INDICES[:2])
