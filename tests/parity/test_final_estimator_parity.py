"""`tree_shap` and `wrap(final_estimator=True)` against shap, lime and the boosters themselves."""

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import shap
import xgboost
from lime.lime_tabular import LimeTabularExplainer
from sklearn import ensemble
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import xaudit
from xaudit.errors import InputError
from xaudit.tasks.builder import build_task

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "age": RNG.normal(40, 9, 200),
        "unused": RNG.normal(size=200),
        "job": RNG.choice(list("abc"), 200),
        "debt": RNG.normal(size=200),
    }
)
SCORES = ((X.age - 40) / 9 - X.debt + 2 * (X.job == "b")).to_numpy()
LABELS = {
    "binary": (SCORES > 0.5).astype(int),
    "multiclass": np.digitize(SCORES, [0, 1.5]),
    "regression": np.exp(SCORES / 2),
}
ROWS = X[:12]
# The feature of each transformed column: three jobs, then debt and age.
COLUMN_TO_FEATURE = np.eye(4)[[2, 2, 2, 3, 0]]
SMALL = {"n_estimators": 5, "max_depth": 3, "random_state": 0}
CATBOOST = {**SMALL, "verbose": 0, "allow_writing_files": False, "thread_count": 1}
ESTIMATORS = {
    "xgboost": lambda: xgboost.XGBClassifier(**SMALL, n_jobs=1),
    "lightgbm": lambda: lightgbm.LGBMClassifier(**SMALL, verbose=-1, n_jobs=1),
    "catboost": lambda: catboost.CatBoostClassifier(**CATBOOST),
    "forest": lambda: ensemble.RandomForestClassifier(**SMALL),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=5),
}
DEPLOYED = xaudit.wrap(shap.TreeExplainer, final_estimator=True)


def fit_pipeline(estimator, task="binary", sparse_threshold=0):
    encoder = make_column_transformer(
        (OneHotEncoder(), ["job"]),
        (StandardScaler(), ["debt", "age"]),
        sparse_threshold=sparse_threshold,
    )
    return make_pipeline(encoder, estimator).fit(X, LABELS[task])


def assert_matches_columns(explanation, values, base_values):
    """Compare with (row_count, column_count[, class_count]) values of the transformed columns."""
    targets = explanation.target
    if values.ndim == 3:
        selection = np.arange(len(targets)), ..., targets
        values, base_values = values[selection], base_values[selection]
    elif targets is not None:
        signs = 2 * targets - 1
        values, base_values = values * signs[:, None], base_values * signs
    np.testing.assert_allclose(explanation.values, values @ COLUMN_TO_FEATURE, atol=1e-6)
    np.testing.assert_allclose(explanation.base_values, base_values, atol=1e-6)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, explanation.prediction, atol=1e-5)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize("name", ESTIMATORS)
def test_values_equal_shap_on_transformed_columns(name, task):
    pipeline = fit_pipeline(ESTIMATORS[name](), task)
    expected = shap.TreeExplainer(pipeline[-1])(pipeline[0].transform(ROWS))
    for method in ("tree_shap", DEPLOYED):
        explanation = xaudit.explain(pipeline, ROWS, method)
        assert len(set(explanation.target)) > 1
        assert_matches_columns(explanation, expected.values, expected.base_values)


@pytest.mark.parametrize("method", ["tree_shap", DEPLOYED])
def test_sparse_columns_give_xgboost_contributions_with_zeros_missing(method):
    pipeline = fit_pipeline(ESTIMATORS["xgboost"](), sparse_threshold=1)
    matrix = xgboost.DMatrix(pipeline[0].transform(ROWS))
    expected = pipeline[-1].get_booster().predict(matrix, pred_contribs=True)
    explanation = xaudit.explain(pipeline, ROWS, method)
    assert_matches_columns(explanation, expected[:, :-1], expected[:, -1])


@pytest.mark.parametrize("method", ["tree_shap", DEPLOYED])
def test_poisson_booster_is_explained_on_margin(method):
    regressor = lightgbm.LGBMRegressor(**SMALL, objective="poisson", verbose=-1, n_jobs=1)
    pipeline = fit_pipeline(regressor, "regression")
    expected = regressor.predict(pipeline[0].transform(ROWS), pred_contrib=True)
    explanation = xaudit.explain(pipeline, ROWS, method)
    assert explanation.output == "margin"
    assert_matches_columns(explanation, expected[:, :-1], expected[:, -1])


def test_tree_shap_equals_boosters_contributions_with_native_categories():
    frame = X.astype({"job": "category"})
    y = LABELS["binary"]
    xgb = ESTIMATORS["xgboost"]().set_params(enable_categorical=True).fit(frame, y)
    lgb = ESTIMATORS["lightgbm"]().fit(frame, y)
    cat = ESTIMATORS["catboost"]().fit(frame, y, cat_features=["job"])
    matrix = xgboost.DMatrix(frame, enable_categorical=True)
    xgb_values = xgb.get_booster().predict(matrix, pred_contribs=True)
    lgb_values = lgb.predict(frame, pred_contrib=True)
    pool = catboost.Pool(frame, cat_features=["job"])
    for model, expected in [
        (xgb, xgb_values),
        (xgb.get_booster(), xgb_values),
        (lgb, lgb_values),
        (lgb.booster_, lgb_values),
        (cat, cat.get_feature_importance(pool, type="ShapValues")),
    ]:
        explanation = xaudit.explain(model, frame, "tree_shap", target=1)
        np.testing.assert_allclose(explanation.values, expected[:, :-1], atol=1e-6)


def test_tree_shap_stops_at_best_iteration():
    inputs = X[["age", "debt"]]
    y = LABELS["binary"]
    model = xgboost.XGBClassifier(n_estimators=9, early_stopping_rounds=3, n_jobs=1)
    model.fit(inputs, y, eval_set=[(inputs, 1 - y)], verbose=False)
    explanation = xaudit.explain(model, inputs, "tree_shap", target=1)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, model.predict(inputs, output_margin=True), atol=1e-5)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_randomized_pipeline_is_explained_by_its_own_last_step(name):
    task = build_task(fit_pipeline(ESTIMATORS[name]()), ROWS)
    randomized = task.model.randomize_layers(["leaves"], 0, False)
    native, wrapped = (xaudit.explain(randomized, ROWS, item) for item in ("tree_shap", DEPLOYED))
    np.testing.assert_allclose(native.values, wrapped.values, atol=1e-6)
    totals = native.base_values + native.values.sum(axis=1)
    np.testing.assert_allclose(totals, native.prediction, atol=1e-5)


def test_audit_runs_every_check_on_last_step():
    pipeline = fit_pipeline(ESTIMATORS["lightgbm"]())
    result = xaudit.audit(
        pipeline,
        X[:30],
        train=(X, LABELS["binary"]),
        methods=[DEPLOYED, "tree_shap"],
        decision_threshold=0.4,
        perturbations=2,
        permutations=2,
        rosenfeld=False,
        progress=False,
    )
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    assert not (verdicts == "not_run").any(), result.verdicts.reason.tolist()
    assert verdicts["TreeExplainer"].tolist() == verdicts["tree_shap"].tolist()


def test_factory_receives_transformed_background():
    pipeline = fit_pipeline(LogisticRegression())
    method = xaudit.wrap(
        lambda model, background: shap.LinearExplainer(model, background), final_estimator=True
    )
    actual = xaudit.explain(pipeline, ROWS, method, background=X[:50])
    expected = xaudit.explain(pipeline, ROWS, "shap", background=X[:50])
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
    np.testing.assert_allclose(actual.base_values, expected.base_values, atol=1e-9)


def test_background_parameter_with_default_keeps_its_value():
    inputs = X[["age", "debt"]].to_numpy()
    model = LogisticRegression().fit(inputs, LABELS["binary"])
    method = xaudit.wrap(
        lambda model, background=inputs[:1]: shap.LinearExplainer(model, background)
    )
    assert not xaudit.explain(model, inputs[:1], method, background=inputs).values.any()


def test_lime_weights_are_summed_by_feature():
    pipeline = fit_pipeline(LogisticRegression())

    def build_lime(model, background):
        return LimeTabularExplainer(background, categorical_features=[0, 1, 2], random_state=0)

    method = xaudit.wrap(build_lime, final_estimator=True, num_samples=200)
    actual = xaudit.explain(pipeline, ROWS[:1], method, background=X, target=1)
    transformed = pipeline[0].transform(X)
    expected = build_lime(None, transformed).explain_instance(
        transformed[0], pipeline[-1].predict_proba, num_samples=200
    )
    weights = [weight for _, weight in sorted(expected.local_exp[1])]
    np.testing.assert_allclose(actual.values[0], weights @ COLUMN_TO_FEATURE)


def test_threshold_wrapper_is_explained_by_its_pipeline():
    pipeline = fit_pipeline(ESTIMATORS["forest"]())
    model = FixedThresholdClassifier(pipeline, threshold=0.3).fit(X, LABELS["binary"])
    expected = xaudit.explain(pipeline, ROWS, "tree_shap", decision_threshold=0.3)
    np.testing.assert_allclose(xaudit.explain(model, ROWS, DEPLOYED).values, expected.values)


@pytest.mark.parametrize("method", ["tree_shap", DEPLOYED])
def test_threshold_wrapper_that_hides_margin_is_refused_with_remedy(method):
    pipeline = fit_pipeline(ESTIMATORS["xgboost"]())
    model = FixedThresholdClassifier(pipeline, threshold=0.3).fit(X, LABELS["binary"])
    with pytest.raises(InputError, match="the model that it wraps, with decision_threshold="):
        xaudit.explain(model, ROWS, method)


@pytest.mark.parametrize("method", ["tree_shap", DEPLOYED])
def test_step_that_mixes_columns_is_refused_unless_they_are_one_feature(method):
    encoder = make_column_transformer((PCA(2), ["debt", "age"]), ("passthrough", ["unused"]))
    pipeline = make_pipeline(encoder, ESTIMATORS["forest"]()).fit(X, LABELS["binary"])
    with pytest.raises(InputError, match="ColumnTransformer may mix several columns"):
        xaudit.explain(pipeline, ROWS, method)
    grouped = xaudit.explain(pipeline, ROWS, method, features={"pair": ["debt", "age"]}, target=1)
    expected = shap.TreeExplainer(pipeline[-1]).shap_values(pipeline[0].transform(ROWS))
    np.testing.assert_allclose(grouped.to_frame()["pair"], expected[:, :2, 1].sum(axis=1))


@pytest.mark.parametrize(
    "factory", [shap.TreeExplainer, shap.Explainer, lambda model: shap.TreeExplainer(model[-1])]
)
def test_error_on_whole_pipeline_names_option(factory):
    with pytest.raises(InputError, match="pass final_estimator=True"):
        xaudit.explain(fit_pipeline(ESTIMATORS["forest"]()), ROWS, xaudit.wrap(factory))


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LogisticRegression(), "needs a tree"),
        pytest.param(
            xgboost.XGBClassifier(booster="gblinear", n_estimators=2, n_jobs=1),
            "needs a tree",
            marks=pytest.mark.filterwarnings("ignore:.*gblinear"),
        ),
        (ensemble.AdaBoostClassifier(n_estimators=3), "Use 'shap'"),
        (ensemble.IsolationForest(n_estimators=3), "add up to none"),
        (ensemble.HistGradientBoostingClassifier(categorical_features=[0], max_iter=2), "categor"),
    ],
)
def test_tree_shap_refuses_unsupported_estimator(estimator, message):
    with pytest.raises(InputError, match=message):
        xaudit.explain(fit_pipeline(estimator), ROWS, "tree_shap")
