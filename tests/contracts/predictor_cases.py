"""Every scikit-learn predictor and booster objective, fitted, with its own output methods."""

import re
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
import xgboost
from scipy.special import expit, softmax
from sklearn.base import is_classifier, is_outlier_detector, is_regressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from sklearn.utils import all_estimators, get_tags

X = pd.DataFrame(np.random.default_rng(0).uniform(0, 3, (60, 3)), columns=["a", "b", "c"])
SCORE = (1 + X.a * X.b + X.c).to_numpy()
CLASS_INDICES = np.digitize(SCORE, np.quantile(SCORE, [1 / 3, 2 / 3]))
LABELS = {
    "unsupervised": None,
    "regression": SCORE,
    "fraction": SCORE / (SCORE.max() + 1),
    "two targets": np.c_[SCORE, 10 * X.c + 1],
    "interval": np.c_[SCORE, SCORE + 1],
    "binary": (np.median(SCORE) < SCORE).astype(int),
    "multiclass": CLASS_INDICES,
    "binary text": np.where(np.median(SCORE) < SCORE, "high", "low").astype(object),
    "multiclass from 1": CLASS_INDICES + 1,
    "multilabel": np.c_[X.a > 1.5, X.b + X.c > 3].astype(int),
    "multiclass-multioutput": np.c_[CLASS_INDICES, X.a > 1.5],
}
GROUP_IDS = np.arange(len(X)) // 10
SKLEARN_OPTIONS = {
    "n_estimators": 4,
    "max_iter": 20,
    "random_state": 0,
    "cv": 2,
    "n_clusters": 3,
    "n_components": 2,
    "hidden_layer_sizes": (4,),
    "radius": 2.0,
    "max_subpopulation": 20,
    "bandwidth": 1.2,
}
LIGHTGBM_OBJECTIVES = {
    "regression": (
        *("regression", "regression_l1", "huber", "fair", "poisson", "quantile", "mape"),
        *("gamma", "tweedie"),
    ),
    "fraction": ("cross_entropy", "cross_entropy_lambda"),
    "binary": ("binary", "cross_entropy", "cross_entropy_lambda", "multiclass", "multiclassova"),
    "multiclass": ("multiclass", "multiclassova"),
    "ranking": ("lambdarank", "rank_xendcg"),
}
CATBOOST_OBJECTIVES = {
    "regression": (
        *(
            "RMSE",
            "MAE",
            "MAPE",
            "Poisson",
            "Quantile",
            "MultiQuantile:alpha=0.2,0.8",
            "Expectile:alpha=0.3",
        ),
        *("RMSEWithUncertainty", "LogLinQuantile", "Lq:q=2", "Huber:delta=1", "LogCosh", "Cox"),
        *("Tweedie:variance_power=1.5", "RMSPE"),
    ),
    "two targets": ("MultiRMSE", "MultiRMSEWithMissingValues"),
    "interval": ("SurvivalAft",),
    "binary": (
        *("Logloss", "CrossEntropy", "Focal:focal_alpha=0.5;focal_gamma=2"),
        *("MultiClass", "MultiClassOneVsAll"),
    ),
    "multiclass": ("MultiClass", "MultiClassOneVsAll"),
    "multilabel": ("MultiLogloss", "MultiCrossEntropy"),
    "ranking": (
        *("PairLogit", "PairLogitPairwise", "YetiRank", "YetiRankPairwise", "LambdaMart"),
        *("StochasticFilter", "StochasticRank:metric=NDCG", "QueryRMSE", "QuerySoftMax"),
        "GroupQuantile",
    ),
}
CLASSIFICATIONS = ("binary", "multiclass", "multilabel")


class FittedCase(NamedTuple):
    """A fitted model, and what its library computes for it.

    Attributes:
        model: The model.
        table: Its training rows.
        methods: The model's function of a table for each output scale, the default first.
        predict_classes: The model's own predicted classes, if it has one class per row.
        classes: The class of each output column, if it has one class per row.
    """

    model: Any
    table: pd.DataFrame
    methods: dict[str, Callable]
    predict_classes: Callable | None = None
    classes: Any = None


def build_sklearn_estimator(estimator_class):
    """Construct an estimator with small settings, and with any members that it requires."""
    name = estimator_class.__name__
    parameters = signature(estimator_class).parameters
    options = {key: value for key, value in SKLEARN_OPTIONS.items() if key in parameters}
    if name in ("LinearDiscriminantAnalysis", "CCA", "PLSCanonical"):
        options["n_components"] = 1
    if name.startswith("HistGradientBoosting"):
        options["min_samples_leaf"] = 3
    if name.startswith(("OrthogonalMatching", "Lars", "LassoLars", "SV", "NuSV", "OneClass")):
        options.pop("max_iter", None)
    members = [LogisticRegression(), DecisionTreeClassifier(max_depth=2, random_state=0)]
    if "Regressor" in name:
        members = [Ridge(), DecisionTreeRegressor(max_depth=2, random_state=0)]
    required = {
        "estimator": members[0],
        "estimators": list(zip("pq", members, strict=True)),
        "steps": [("scale", StandardScaler()), ("model", members[0])],
        "param_grid": {"tol": [1e-3, 1e-4]},
        "param_distributions": {"tol": [1e-3, 1e-4]},
    }
    needs_member = name.endswith("Chain") or name == "SelfTrainingClassifier"
    for key, value in required.items():
        if key in parameters and (needs_member or parameters[key].default is parameters[key].empty):
            options[key] = value
    return estimator_class(**options)


def list_label_kinds(estimator):
    """Return the keys of `LABELS` that an estimator can be fitted on."""
    tags = get_tags(estimator)
    has_single, has_several = tags.target_tags.single_output, tags.target_tags.multi_output
    if is_classifier(estimator):
        is_included = {
            "binary text": has_single,
            "multiclass from 1": has_single and tags.classifier_tags.multi_class,
            "multilabel": tags.classifier_tags.multi_label or not has_single,
            "multiclass-multioutput": has_several
            and type(estimator).__name__ not in ("ClassifierChain", "OneVsRestClassifier"),
        }
    elif is_regressor(estimator):
        is_included = {"regression": has_single, "two targets": has_several}
    else:
        is_included = {"unsupervised": True}
    return [kind for kind, included in is_included.items() if included]


def fit_sklearn_case(estimator, label_kind):
    table = X[["a"]] if type(estimator).__name__ == "IsotonicRegression" else X
    if type(estimator).__name__ == "FrozenEstimator":
        estimator.estimator.fit(table, LABELS[label_kind])
    model = estimator.fit(table, LABELS[label_kind])
    if not hasattr(model, "predict") or label_kind == "multiclass-multioutput":
        return FittedCase(model, table, {})
    if is_outlier_detector(model):
        return FittedCase(model, table, {"raw": model.decision_function})
    if type(model).__name__ == "TransformedTargetRegressor":  # its margin isn't offered
        return FittedCase(model, table, {"raw": model.predict})
    if is_regressor(model):
        has_log_link = type(model).__name__ in ("PoissonRegressor", "GammaRegressor")
        margin = (lambda rows: np.log(model.predict(rows))) if has_log_link else model.predict
        return FittedCase(model, table, {"raw": model.predict, "margin": margin})
    methods = {}
    if hasattr(model, "decision_function"):
        methods["raw"] = methods["margin"] = model.decision_function
    if hasattr(model, "predict_proba"):
        methods["probability"] = model.predict_proba
    if label_kind == "multilabel":
        return FittedCase(model, table, methods or {"probability": model.predict})
    classes = model.classes_ if is_classifier(model) else np.arange(model.predict(X).max() + 1)
    methods = methods or {"probability": lambda rows: model.predict(rows)[:, None] == classes}
    return FittedCase(model, table, methods, model.predict, classes)


def iter_sklearn_cases():
    for name, estimator_class in all_estimators():
        is_predictor = hasattr(estimator_class, "predict") or name == "FrozenEstimator"
        if name == "FeatureAgglomeration" or not (
            is_predictor or hasattr(estimator_class, "fit_predict")
        ):
            continue
        builders = {name: partial(build_sklearn_estimator, estimator_class)}
        if name == "LocalOutlierFactor":
            builders[f"{name}(novelty=True)"] = partial(estimator_class, novelty=True)
        for subject, build in builders.items():
            for label_kind in list_label_kinds(build()):
                yield subject, label_kind, partial(fit_sklearn_case, build(), label_kind)


def list_xgboost_objectives():
    """Read the registered objectives from the error for an unknown one."""
    try:
        xgboost.train({"objective": "unknown"}, xgboost.DMatrix(X, SCORE), 1)
    except xgboost.core.XGBoostError as error:
        return sorted(re.findall(r"Objective candidate: (\S+)", str(error)))
    raise AssertionError("expected XGBoost to reject the objective")


def build_booster_case(model, label_kind, predict, predict_margin, predict_proba, predict_classes):
    if label_kind not in CLASSIFICATIONS:
        return FittedCase(model, X, {"raw": predict, "margin": predict_margin})
    methods = {"raw": predict_margin, "margin": predict_margin, "probability": predict_proba}
    if label_kind == "multilabel":
        return FittedCase(model, X, methods)
    return FittedCase(model, X, methods, predict_classes, np.unique(LABELS[label_kind]))


def fit_xgboost_case(objective, label_kind, is_native):
    options = {"objective": objective, "max_depth": 3, "nthread": 1}
    if objective == "reg:squaredlogerror":  # its small Hessians would allow no split
        options["min_child_weight"] = 0
    if objective.startswith("multi:"):
        options["num_class"] = len(np.unique(LABELS[label_kind]))
    if objective in ("reg:quantileerror", "reg:expectileerror"):
        options[f"{objective[4:-5]}_alpha"] = [0.2, 0.8] if label_kind == "two targets" else 0.3
    y = LABELS["binary" if label_kind == "ranking" else label_kind]
    y = SCORE if "quantile_alpha" in options or "expectile_alpha" in options else y
    query_options = {"qid": GROUP_IDS} if label_kind == "ranking" else {}
    if is_native:
        bounds = {"label_lower_bound": SCORE, "label_upper_bound": SCORE + 1}
        model = xgboost.train(options, xgboost.DMatrix(X, y, **bounds, **query_options), 4)

        def predict(rows, **predict_options):
            return model.predict(xgboost.DMatrix(rows), **predict_options)
    else:
        estimator_class = xgboost.XGBRanker if query_options else xgboost.XGBRegressor
        if label_kind in CLASSIFICATIONS:
            estimator_class = xgboost.XGBClassifier
        model = estimator_class(n_estimators=4, **options).fit(X, y, **query_options)
        predict = model.predict
    predict_margin = partial(predict, output_margin=True)
    predict_proba = {
        "binary:logitraw": lambda rows: expit(predict_margin(rows)),
        "multi:softmax": lambda rows: softmax(predict_margin(rows), axis=1),
    }.get(objective, getattr(model, "predict_proba", predict))
    has_labels = not is_native or objective in ("binary:hinge", "multi:softmax")
    if (objective, label_kind) == ("multi:softprob", "binary"):
        has_labels = False  # `predict` returns one-hot rows
    return build_booster_case(
        model, label_kind, predict, predict_margin, predict_proba, predict if has_labels else None
    )


def iter_xgboost_cases():
    for objective in list_xgboost_objectives():
        label_kinds = {
            "binary": ["binary", "multilabel"],
            "multi": ["binary", "multiclass"],
            "rank": ["ranking"],
            "reg": ["fraction"] if objective == "reg:logistic" else ["regression", "two targets"],
        }.get(objective.partition(":")[0], ["regression"])
        if objective == "reg:normal":  # XGBoost fits it to one target only
            label_kinds = ["regression"]
        for label_kind in label_kinds:
            yield (
                f"xgboost.Booster {objective}",
                label_kind,
                partial(fit_xgboost_case, objective, label_kind, True),
            )
            if objective != "survival:aft":  # the scikit-learn interface can't pass its bounds
                yield (
                    f"XGBModel {objective}",
                    label_kind,
                    partial(fit_xgboost_case, objective, label_kind, False),
                )
    yield (
        "XGBModel reg:logistic",
        "binary",
        partial(fit_xgboost_case, "reg:logistic", "binary", False),
    )


def fit_lightgbm_case(objective, label_kind, is_native):
    options = {"objective": objective, "min_child_samples": 4, "verbose": -1, "n_jobs": 1}
    y = LABELS["multiclass" if label_kind == "ranking" else label_kind]
    if objective.startswith("multiclass"):
        options["num_class"] = len(np.unique(y))
    query_options = {"group": np.bincount(GROUP_IDS)} if label_kind == "ranking" else {}
    estimator_class = lightgbm.LGBMRanker if query_options else lightgbm.LGBMRegressor
    if label_kind in CLASSIFICATIONS:
        estimator_class = lightgbm.LGBMClassifier
    model = estimator_class(n_estimators=4, **options).fit(X, y, **query_options)
    if is_native:
        model = model.booster_
    predict = partial(model.predict, num_threads=1)
    predict_proba = getattr(model, "predict_proba", predict)
    predict_margin = partial(predict, raw_score=True)
    return build_booster_case(
        model, label_kind, predict, predict_margin, predict_proba, None if is_native else predict
    )


def fit_catboost_case(objective, label_kind, is_native):
    options = {"loss_function": objective, "iterations": 4, "depth": 3, "learning_rate": 0.1}
    options |= {"thread_count": 1, "verbose": False, "allow_writing_files": False}
    query_options = {"group_id": GROUP_IDS} if label_kind == "ranking" else {}
    estimator_class = catboost.CatBoostRanker if query_options else catboost.CatBoostRegressor
    if label_kind in CLASSIFICATIONS:
        estimator_class = catboost.CatBoostClassifier
    model = catboost.CatBoost(options) if is_native else estimator_class(**options)
    model.fit(X, LABELS["fraction" if query_options else label_kind], **query_options)

    def bind_prediction_type(prediction_type):
        return partial(
            catboost.CatBoost.predict, model, prediction_type=prediction_type, thread_count=1
        )

    methods = map(bind_prediction_type, ("RawFormulaVal", "Probability", "Class"))
    return build_booster_case(model, label_kind, model.predict, *methods)


def iter_listed_cases(objectives, fit_case, wrapper_name, native_name):
    for label_kind, names in objectives.items():
        for objective in names:
            for interface, is_native in ((wrapper_name, False), (native_name, True)):
                if is_native and label_kind == "binary" and objective.startswith("cross_entropy"):
                    continue  # a native booster doesn't record that its labels were classes
                subject = f"{interface} {objective.partition(':')[0]}"
                yield subject, label_kind, partial(fit_case, objective, label_kind, is_native)


# The estimator or objective, its kind of labels, and the function that fits it.
CASES = [
    *iter_sklearn_cases(),
    *iter_xgboost_cases(),
    *iter_listed_cases(LIGHTGBM_OBJECTIVES, fit_lightgbm_case, "LGBMModel", "lightgbm.Booster"),
    *iter_listed_cases(CATBOOST_OBJECTIVES, fit_catboost_case, "CatBoostModel", "CatBoost"),
]
