"""Uniform access to scikit-learn, XGBoost, LightGBM and CatBoost: columns, scales and threads."""

import json
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from xaudit.arrays import find_base_package
from xaudit.data.table.codec import ExpectedColumns
from xaudit.errors import InputError
from xaudit.results.explanation import OutputScale

LIBRARY_NAMES = ("xgboost", "lightgbm", "catboost", "sklearn")
CLUSTERING_TYPES = ("clusterer", "density_estimator")


def get_library_name(estimator: Any) -> str | None:
    """Return the one of `LIBRARY_NAMES` that the estimator's class derives from, or None."""
    return find_base_package(estimator, LIBRARY_NAMES)


def is_booster(estimator: Any) -> bool:
    """Return whether `estimator` is a native XGBoost or LightGBM `Booster`."""
    return type(estimator).__name__ == "Booster"


def is_ebm(estimator: Any) -> bool:
    """Return whether `estimator` is an Explainable Boosting Machine from interpret."""
    return hasattr(estimator, "eval_terms") and bool(find_base_package(estimator, ("interpret",)))


def is_linear_booster(estimator: Any) -> bool:
    """Return whether an XGBoost model has coefficients instead of trees."""
    return _get_xgboost_learner(get_booster(estimator))["gradient_booster"]["name"] == "gblinear"


def get_booster(estimator: Any) -> Any:
    """Return the native `Booster` of an XGBoost or LightGBM model."""
    if hasattr(estimator, "get_booster"):
        return estimator.get_booster()
    return getattr(estimator, "booster_", estimator)


def get_sklearn_trees(estimator: Any) -> list[Any]:
    """Return the `tree_` of a decision tree or of each ensemble member; empty for other models."""
    members = getattr(estimator, "estimators_", [estimator])
    members = members.ravel() if isinstance(members, np.ndarray) else members
    if not all(hasattr(member, "tree_") for member in members):
        return []
    return [member.tree_ for member in members]


def uses_float32(estimator: Any) -> bool:
    """Return whether the estimator casts its input to float32."""
    if getattr(estimator, "is_categorical_", None) is not None:  # categories are looked up first
        return False
    is_float32_library = get_library_name(estimator) in ("xgboost", "catboost")
    return is_float32_library or bool(get_sklearn_trees(estimator))


def unwrap_estimator(estimator: Any) -> Any:
    """Return the model inside a parameter search or a `FrozenEstimator`, or else `estimator`."""
    if isinstance(estimator, FrozenEstimator):
        return unwrap_estimator(estimator.estimator)
    if hasattr(estimator, "best_estimator_"):
        return unwrap_estimator(estimator.best_estimator_)
    return estimator


def get_steps(estimator: Any) -> list[Any]:
    """List the steps that run at prediction time.

    Args:
        estimator: An estimator, pipeline or parameter search.

    Returns:
        The transformers in order, followed by the final estimator.
    """
    estimator = unwrap_estimator(estimator)
    if not isinstance(estimator, Pipeline) or not has_standard_predict(estimator):
        return [estimator]
    *leading_steps, last_step = (step for _, step in estimator.steps)
    return [step for step in leading_steps if hasattr(step, "transform")] + get_steps(last_step)


def build_pipeline(steps: list[Any]) -> Any:
    """Combine fitted steps into one estimator."""
    if len(steps) == 1:
        return steps[0]
    return Pipeline([(f"s{index}", step) for index, step in enumerate(steps)])


def get_expected_columns(estimator: Any) -> ExpectedColumns:
    """Read the input columns that an estimator was fitted on.

    Args:
        estimator: An estimator, pipeline or booster. It is an `InputError` if it is not fitted.

    Returns:
        The column names and count, where the estimator declares them.
    """
    steps = get_steps(estimator)
    _check_fitted(steps[-1])
    first_step = steps[0]
    if is_booster(first_step):
        is_xgboost = get_library_name(first_step) == "xgboost"
        names = first_step.feature_names if is_xgboost else first_step.feature_name()
        column_count = first_step.num_features() if is_xgboost else first_step.num_feature()
    elif get_library_name(first_step) == "catboost":
        names = first_step.feature_names_
        column_count = len(names)
    else:
        names = getattr(first_step, "feature_names_in_", None)
        column_count = getattr(first_step, "n_features_in_", None)
    # Boosters generate default names for an array's columns.
    default_names = [
        [f"{prefix}{index}" for index in range(column_count or 0)] for prefix in ("", "Column_")
    ]
    if names is None or list(names) in default_names:
        return ExpectedColumns(None, column_count, accepts_arrays=column_count is not None)
    return ExpectedColumns([str(name) for name in names], column_count)


def get_estimator_type(estimator: Any) -> str | None:
    """Return scikit-learn's tag, such as "classifier" or "outlier_detector", if there is one."""
    try:
        return estimator.__sklearn_tags__().estimator_type
    except AttributeError:
        return getattr(estimator, "_estimator_type", None)


def get_objective(estimator: Any) -> str:
    """Return the name of the loss that a final estimator was trained on; empty if unknown."""
    match get_library_name(estimator):
        case "xgboost" if is_booster(estimator):
            objective = _get_xgboost_learner(estimator)["objective"]["name"]
        case "xgboost":
            objective = estimator.objective
        case "lightgbm" if is_booster(estimator):
            objective = estimator.dump_model(num_iteration=1).get("objective", "").partition(" ")[0]
        case "lightgbm":
            objective = estimator.objective_
        case "catboost":
            objective = estimator.get_all_params().get("loss_function")
        case _:
            objective = getattr(estimator, "loss", None)
    return objective if isinstance(objective, str) else ""


def get_classes(estimator: Any) -> np.ndarray | None:
    """Read the class labels of a final estimator.

    Args:
        estimator: A fitted estimator or booster.

    Returns:
        Labels of shape (class_count,), cluster indices, or None for a regressor or an anomaly
        detector. Where the estimator lists classes for each of several targets, their indices.
    """
    if is_booster(estimator):
        class_count = _count_booster_classes(estimator)
        return np.arange(class_count) if class_count else None
    classes = getattr(estimator, "classes_", None)
    if classes is None and get_estimator_type(estimator) in CLUSTERING_TYPES:
        return _get_cluster_labels(estimator)
    if isinstance(classes, list) and classes and np.ndim(classes[0]):
        return np.arange(len(classes))
    return np.asarray(classes) if classes is not None and len(classes) else None


def count_booster_targets(booster: Any) -> int:
    """Return the number of labels or values that a native booster predicts for one row."""
    if get_library_name(booster) != "xgboost":
        return 1
    return int(_get_xgboost_learner(booster)["learner_model_param"]["num_target"])


def has_standard_predict(estimator: Any) -> bool:
    """Return False if a user's subclass overrides prediction, which a test on rows may miss."""
    method_names = {"predict", "predict_proba", "decision_function"}
    return all(
        base.__module__.partition(".")[0] in (*LIBRARY_NAMES, "imblearn")
        for base in type(estimator).__mro__
        if vars(base).keys() & method_names
    )


def predicts_argmax(estimator: Any, scale: OutputScale) -> bool:
    """Return whether the predicted class is known to have the highest output on `scale`."""
    return not any(
        _has_custom_decision_rule(component, scale)
        for component in (estimator, *_get_parameter_values(estimator))
        if hasattr(component, "predict")
    )


def is_thread_safe(estimator: Any) -> bool:
    """Return whether several threads may call the estimator, with each call single-threaded."""
    last_step = get_steps(estimator)[-1]
    library_name = get_library_name(last_step)
    if library_name == "xgboost" and getattr(last_step, "n_jobs", None) not in (None, 1):
        return False
    components = [last_step, *_get_parameter_values(estimator)]
    return library_name is not None and not any(map(_is_user_code, components))


def applies_function(estimator: Any) -> bool:
    """Return whether any nested step is a `FunctionTransformer` with a `func`."""
    if get_library_name(estimator) != "sklearn":
        return False
    return any(getattr(value, "func", None) for value in _get_parameter_values(estimator))


def _get_parameter_values(estimator: Any) -> list[Any]:
    """Return the constructor parameters, which include nested estimators."""
    return list(estimator.get_params().values()) if hasattr(estimator, "get_params") else []


def _has_custom_decision_rule(estimator: Any, scale: OutputScale) -> bool:
    if get_library_name(estimator) == "catboost" and np.shape(estimator.classes_) == (2,):
        return estimator.get_probability_threshold() != 0.5 or not has_standard_predict(estimator)
    if hasattr(estimator, "decision_function_shape"):  # an SVM predicts by one-vs-one voting
        return scale != "raw" or np.shape(getattr(estimator, "classes_", ())) != (2,)
    if type(estimator).__name__ == "BaggingClassifier" and scale == "raw":
        return True  # it predicts by the members' mean probability or votes, not their mean score
    if get_library_name(estimator) == "xgboost" and get_objective(estimator) == "binary:logitraw":
        return not is_booster(estimator)  # it compares the margin with 0.5
    return "Threshold" in type(estimator).__name__ or not has_standard_predict(estimator)


def _is_user_code(component: Any) -> bool:
    if isinstance(component, type) or not (hasattr(component, "fit") or callable(component)):
        return False
    module_name = getattr(component, "__module__", None) or "numpy"
    return module_name.partition(".")[0] not in (*LIBRARY_NAMES, "numpy", "scipy")


def _get_cluster_labels(estimator: Any) -> np.ndarray:
    if hasattr(estimator, "cluster_centers_"):
        return np.arange(len(estimator.cluster_centers_))
    if hasattr(estimator, "weights_"):  # a mixture
        return np.arange(len(estimator.weights_))
    for name in ("subcluster_labels_", "labels_"):
        if hasattr(estimator, name):
            return np.unique(getattr(estimator, name))
    raise InputError(
        f"model is a {type(estimator).__name__}, which has no cluster_centers_ or labels_, so its "
        "clusters are unknown. Pass a function that returns one membership column per cluster."
    )


def _get_xgboost_learner(booster: Any) -> dict[str, Any]:
    return json.loads(booster.save_config())["learner"]


def _count_booster_classes(booster: Any) -> int:
    """Return a native booster's class count, which is 0 for a regression."""
    if get_library_name(booster) == "xgboost":
        output_count = int(_get_xgboost_learner(booster)["learner_model_param"]["num_class"])
    else:
        output_count = booster.num_model_per_iteration()
    if output_count > 1:
        return output_count
    return 2 if get_objective(booster).startswith("binary") else 0


def _check_fitted(estimator: Any) -> None:
    try:
        if get_library_name(estimator) == "catboost":
            if not estimator.is_fitted():
                raise NotFittedError
        elif type(estimator).__name__ == "FixedThresholdClassifier":  # it may wrap a fitted model
            _check_fitted(get_steps(getattr(estimator, "estimator_", estimator.estimator))[-1])
        elif isinstance(estimator, BaseEstimator):
            check_is_fitted(estimator)
    except NotFittedError:
        raise InputError(
            f"model ({type(estimator).__name__}) is not fitted. Call its fit method first."
        ) from None
