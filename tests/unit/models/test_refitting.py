"""Refitting an estimator on its own training set gives the same model."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import (
    GradientBoostingRegressor,
    HistGradientBoostingRegressor,
    VotingRegressor,
)
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

from xaudit.errors import NotApplicableError
from xaudit.models.estimators.refitting import fit_clone

catboost = pytest.importorskip("catboost")
lightgbm = pytest.importorskip("lightgbm")
xgboost = pytest.importorskip("xgboost")

_rng = np.random.default_rng(0)
CODES = _rng.integers(40, size=800)
X = np.column_stack([_rng.normal(size=800), CODES, _rng.normal(size=800)])
Y = X[:, 0] + 2 * _rng.normal(size=40)[CODES] + _rng.normal(size=800)
LABELS = (Y > 0).astype(int)
WEIGHTS = _rng.exponential(size=800)
# Validation targets that are smaller than the training targets stop training early.
VALIDATION_SET = (X[:200], 0.4 * Y[:200])
CATBOOST_OPTIONS = {"verbose": False, "allow_writing_files": False, "thread_count": 1, "depth": 3}


def make_lightgbm(**options):
    return lightgbm.LGBMRegressor(n_estimators=20, num_leaves=4, verbose=-1, n_jobs=1, **options)


def assert_refit_equal(model, inputs=X, sample_weight=None, tolerance=1e-6):
    clone = fit_clone(model, inputs, Y, 0, sample_weight)
    assert type(clone) is type(model)
    np.testing.assert_allclose(clone.predict(inputs), model.predict(inputs), atol=tolerance)
    return clone


def test_lightgbm_keeps_categorical_features_given_to_fit():
    table = pd.DataFrame(X, columns=list("abc")).assign(d=pd.Categorical(CODES % 3))
    assert_refit_equal(make_lightgbm().fit(X, Y, categorical_feature=[1]))
    assert_refit_equal(make_lightgbm().fit(table, Y, categorical_feature=["b", "d"]), table)
    assert_refit_equal(make_lightgbm().fit(table, Y), table)
    pipeline = make_pipeline(FunctionTransformer(), make_lightgbm())
    assert_refit_equal(pipeline.fit(X, Y, lgbmregressor__categorical_feature=[1]))
    wrapper = TransformedTargetRegressor(make_lightgbm())
    assert_refit_equal(wrapper.fit(X, Y, categorical_feature=[1]))


@pytest.mark.parametrize("alias", ["num_iterations", "num_boost_round", "max_iter"])
def test_lightgbm_keeps_early_stopped_size_under_iteration_alias(alias):
    model = make_lightgbm(early_stopping_round=3, **{alias: 500})
    model.fit(X, Y, eval_X=VALIDATION_SET[0], eval_y=VALIDATION_SET[1])
    assert assert_refit_equal(model).booster_.num_trees() == model.best_iteration_ < 50


def test_catboost_keeps_automatic_rate_of_early_stopped_model():
    model = catboost.CatBoostRegressor(early_stopping_rounds=3, **CATBOOST_OPTIONS)
    model.fit(X, Y, eval_set=VALIDATION_SET)
    clone = assert_refit_equal(model)
    assert clone.learning_rate_ == pytest.approx(model.learning_rate_)
    assert clone.tree_count_ == model.tree_count_ < 200


@pytest.mark.parametrize("suffix", ["json", "ubj"])
def test_loaded_xgboost_keeps_round_count_depth_and_rate(tmp_path, suffix):
    original = xgboost.XGBClassifier(n_estimators=9, max_depth=3, learning_rate=0.07)
    original.fit(X, LABELS).save_model(tmp_path / f"model.{suffix}")
    model = xgboost.XGBClassifier()
    model.load_model(tmp_path / f"model.{suffix}")
    clone = fit_clone(model, X, LABELS, 0)
    assert clone.get_booster().num_boosted_rounds() == 9
    np.testing.assert_allclose(clone.predict_proba(X), original.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("library_name", ["xgboost", "lightgbm", "catboost"])
def test_calibrated_frozen_booster_is_one_booster_of_early_stopped_size(library_name):
    inputs = pd.DataFrame(X, columns=list("abc")).astype({"b": int})
    validation_set = (inputs[:200], np.where(np.arange(200) % 4, LABELS[:200], 1 - LABELS[:200]))
    options = {"n_estimators": 300, "early_stopping_rounds": 3, "learning_rate": 0.3}
    if library_name == "xgboost":
        booster = xgboost.XGBClassifier(**options)
        booster.fit(inputs, LABELS, eval_set=[validation_set], verbose=False)
    elif library_name == "lightgbm":
        booster = lightgbm.LGBMClassifier(verbose=-1, n_jobs=1, **options)
        booster.fit(inputs, LABELS, eval_X=validation_set[0], eval_y=validation_set[1])
    else:
        booster = catboost.CatBoostClassifier(cat_features=["b"], **options, **CATBOOST_OPTIONS)
        booster.fit(inputs, LABELS, eval_set=validation_set)
    model = CalibratedClassifierCV(FrozenEstimator(booster), cv=2).fit(inputs, LABELS)
    [calibrated] = fit_clone(model, inputs, LABELS, 0).calibrated_classifiers_
    clone = calibrated.estimator
    assert clone is not booster
    if library_name == "catboost":
        assert clone.tree_count_ == booster.tree_count_
        assert clone.get_cat_feature_indices() == [1]
    else:
        np.testing.assert_allclose(clone.predict_proba(inputs), booster.predict_proba(inputs))


def test_sklearn_boosting_keeps_early_stopped_size_on_permuted_labels():
    permuted = _rng.permutation(Y)
    model = HistGradientBoostingRegressor(early_stopping=True, n_iter_no_change=2, max_depth=2)
    assert fit_clone(model.fit(X, Y), X, permuted, 0).n_iter_ == model.n_iter_
    model = GradientBoostingRegressor(n_iter_no_change=2, max_depth=1)
    assert fit_clone(model.fit(X, Y), X, permuted, 0).n_estimators_ == model.n_estimators_


@pytest.mark.parametrize(
    "wrap",
    [
        FrozenEstimator,
        lambda search: make_pipeline(FunctionTransformer(), FrozenEstimator(search)).fit(X, Y),
        lambda search: make_pipeline(FunctionTransformer(), search).fit(X, Y),
        lambda search: VotingRegressor([("search", FrozenEstimator(search))]).fit(X, Y),
    ],
)
def test_wrapped_search_is_retrained_with_its_best_parameters(wrap):
    model = wrap(GridSearchCV(Ridge(), {"alpha": [1e-3, 1e9]}, cv=2).fit(X, Y))
    expected = model.predict(X)
    assert_refit_equal(model)
    permuted = np.random.default_rng(1).permutation(Y)
    np.testing.assert_allclose(
        fit_clone(model, X, permuted, 0).predict(X), Ridge(1e-3).fit(X, permuted).predict(X)
    )
    np.testing.assert_array_equal(model.predict(X), expected)


def test_sample_weight_reaches_final_estimator():
    assert_refit_equal(Ridge().fit(X, Y, WEIGHTS), sample_weight=WEIGHTS)
    pipeline = make_pipeline(StandardScaler(), make_pipeline(make_lightgbm()))
    pipeline.fit(X, Y, pipeline__lgbmregressor__sample_weight=WEIGHTS)
    assert_refit_equal(pipeline, sample_weight=WEIGHTS)


def test_sample_weight_reaches_steps_that_request_it_under_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True)
        for estimator in (Ridge(1e3), make_lightgbm()):
            pipeline = make_pipeline(scaler, estimator.set_fit_request(sample_weight=True))
            assert_refit_equal(pipeline.fit(X, Y, sample_weight=WEIGHTS), sample_weight=WEIGHTS)


def test_sample_weight_is_refused_if_estimator_takes_none():
    with pytest.raises(NotApplicableError, match=r"KNeighborsRegressor\.fit takes none"):
        fit_clone(KNeighborsRegressor().fit(X, Y), X, Y, 0, WEIGHTS)


@pytest.mark.parametrize(
    ("objective", "parameters", "y"),
    [
        ("binary:logistic", {"scale_pos_weight": 9}, LABELS),
        ("reg:quantileerror", {"quantile_alpha": 0.9}, Y),
        ("reg:tweedie", {"tweedie_variance_power": 1.1}, np.abs(Y)),
        ("reg:pseudohubererror", {"huber_slope": 3}, Y),
    ],
)
def test_loaded_xgboost_keeps_parameters_of_its_objective(objective, parameters, y, tmp_path):
    original = xgboost.XGBRegressor(n_estimators=4, n_jobs=1, objective=objective, **parameters)
    original.fit(X, y).save_model(tmp_path / "model.json")
    model = xgboost.XGBRegressor(n_jobs=1)
    model.load_model(tmp_path / "model.json")
    np.testing.assert_allclose(fit_clone(model, X, y, 0).predict(X), model.predict(X), atol=1e-4)


def test_multi_output_wrapper_keeps_categorical_features_given_to_fit():
    targets = np.column_stack([Y, X[:, 0] - Y])
    model = MultiOutputRegressor(make_lightgbm()).fit(X, targets, categorical_feature=[1])
    np.testing.assert_allclose(fit_clone(model, X, targets, 0).predict(X), model.predict(X))
    member = catboost.CatBoostRegressor(iterations=2, **CATBOOST_OPTIONS)
    table = pd.DataFrame({"number": X[:, 0], "code": CODES})
    model = MultiOutputRegressor(member).fit(table, targets, cat_features=[1])
    assert fit_clone(model, table, targets, 0).estimators_[1].get_cat_feature_indices() == [1]


def fit_with_schedule(model, schedule, labels=Y, prefix="", **options):
    callbacks = [lightgbm.reset_parameter(learning_rate=schedule), *options.pop("callbacks", ())]
    return model.fit(X, labels, **{f"{prefix}callbacks": callbacks}, **options)


def decay_rate(round_index):
    return 0.8 * 0.8**round_index


@pytest.mark.parametrize(
    "options",
    [{}, {"reg_lambda": 30}, {"boost_from_average": False}, {"eta": 0.3}, {"objective": "huber"}],
    ids=str,
)
@pytest.mark.parametrize("schedule", [decay_rate, [0.5] * 20, [0.02] + [0.6] * 19])
def test_lightgbm_keeps_learning_rate_schedule(schedule, options):
    assert_refit_equal(fit_with_schedule(make_lightgbm(**options), schedule), tolerance=1e-3)


def test_lightgbm_keeps_schedule_in_pipeline_and_after_early_stopping():
    pipeline = make_pipeline(StandardScaler(), make_lightgbm())
    fit_with_schedule(pipeline, decay_rate, prefix="lgbmregressor__")
    assert_refit_equal(FrozenEstimator(pipeline), tolerance=1e-3)
    callbacks = [lightgbm.early_stopping(2, verbose=False)]
    model = fit_with_schedule(
        make_lightgbm(), decay_rate, eval_X=X[:200], eval_y=0.4 * Y[:200], callbacks=callbacks
    )
    assert model.best_iteration_ < 20
    assert_refit_equal(model, tolerance=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_lightgbm_classifier_keeps_learning_rate_schedule(class_count):
    labels = np.digitize(Y, [-1, 2][: class_count - 1])
    model = lightgbm.LGBMClassifier(n_estimators=20, num_leaves=4, verbose=-1, n_jobs=1)
    fit_with_schedule(model, decay_rate, labels)
    actual = fit_clone(model, X, labels, 0).predict_proba(X)
    np.testing.assert_allclose(actual, model.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize("options", [{"boosting_type": "dart"}, {"objective": "l1"}], ids=str)
def test_lightgbm_without_schedule_keeps_its_rate(options):
    assert_refit_equal(make_lightgbm(random_state=0, **options).fit(X, Y))


@pytest.mark.parametrize(
    "options",
    [{}, {"uniform_drop": True}, {"xgboost_dart_mode": True}, {"drop_rate": 1 / 3}, {"eta": 0.3}],
    ids=str,
)
def test_lightgbm_dart_is_retrained_only_without_schedule(options):
    model = make_lightgbm(boosting_type="dart", random_state=0, **options)
    assert_refit_equal(model.fit(X, Y))
    # The last two end at the estimator's own rate.
    for schedule in (decay_rate, [0.5] * 20, [0.5] * 2 + [0.1] * 18, [0.02] * 10 + [0.1] * 10):
        with pytest.raises(NotApplicableError, match="its DART trees don't match"):
            fit_clone(fit_with_schedule(model, schedule), X, Y, 0)


def test_xgboost_dart_keeps_learning_rate_scheduler():
    callbacks = [xgboost.callback.LearningRateScheduler(decay_rate)]
    model = xgboost.XGBRegressor(
        booster="dart", rate_drop=0.3, n_estimators=8, n_jobs=1, random_state=0, callbacks=callbacks
    )
    assert_refit_equal(model.fit(X, Y))


def test_xgboost_keeps_learning_rate_scheduler_but_not_early_stopping():
    callbacks = [
        xgboost.callback.LearningRateScheduler(decay_rate),
        xgboost.callback.EarlyStopping(rounds=3),
    ]
    model = xgboost.XGBRegressor(n_estimators=20, max_depth=2, n_jobs=1, callbacks=callbacks)
    assert_refit_equal(model.fit(X, Y, eval_set=[VALIDATION_SET], verbose=False))
