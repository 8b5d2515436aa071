"""Recognition of scikit-learn models that run no code other than known scikit-learn classes."""

from typing import Any

import numpy as np
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer

from xaudit.models.estimators.pipelines import COLUMNWISE_TYPES

FOREST_NAMES = frozenset(
    {"RandomForestClassifier", "RandomForestRegressor"}
    | {"ExtraTreesClassifier", "ExtraTreesRegressor"}
)
_ROW_FUNCTION_NAMES = frozenset(
    {"DecisionTreeClassifier", "DecisionTreeRegressor", "ExtraTreeClassifier", "ExtraTreeRegressor"}
    | {"LogisticRegression", "LinearRegression", "Ridge", "Lasso", "ElasticNet"}
    | {"MLPClassifier", "MLPRegressor"}
    | {transformer_type.__name__ for transformer_type in COLUMNWISE_TYPES}
)
_METHOD_NAMES = frozenset({"predict", "predict_proba", "decision_function", "transform"})


def is_row_function(estimator: Any) -> bool:
    """Return whether a fitted estimator's types imply that each output depends on its row alone."""
    if estimator is None or isinstance(estimator, str):  # "passthrough" or "drop"
        return True
    estimator_type = type(estimator)
    if not _is_unmodified(estimator_type, [estimator]):
        return False
    if estimator_type is Pipeline:
        return all(is_row_function(step) for _, step in estimator.steps)
    if estimator_type is ColumnTransformer and hasattr(estimator, "transformers_"):
        return all(is_row_function(step) for _, step, _ in estimator.transformers_)
    if estimator_type is FunctionTransformer:
        return estimator.func is None
    if estimator_type.__name__ in FOREST_NAMES and getattr(estimator, "estimators_", None):
        members = estimator.estimators_
        return is_row_function(members[0]) and _is_unmodified(type(members[0]), members)
    return estimator_type.__name__ in _ROW_FUNCTION_NAMES


def has_single_target(estimator: Any) -> bool:
    """Return whether a final estimator for which `is_row_function` holds declares one target."""
    if hasattr(estimator, "n_outputs_"):
        return bool(estimator.n_outputs_ == 1)
    return hasattr(estimator, "coef_") and len(np.atleast_2d(estimator.coef_)) == 1


def _is_unmodified(estimator_type: type, instances: list[Any]) -> bool:
    """Return whether `instances` have exactly this scikit-learn type, with no method replaced."""
    methods = (getattr(estimator_type, name, estimator_type) for name in _METHOD_NAMES)
    return all(
        getattr(definition, "__module__", "").startswith("sklearn.")
        for definition in (estimator_type, *methods)
    ) and all(
        type(instance) is estimator_type and vars(instance).keys().isdisjoint(_METHOD_NAMES)
        for instance in instances
    )
