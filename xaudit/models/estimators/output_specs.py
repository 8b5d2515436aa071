"""The output specification of an estimator, from its type and the shape of its predictions."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.estimators import libraries
from xaudit.models.estimators.predictors import get_predictors
from xaudit.models.output_spec import OutputSpec
from xaudit.results.explanation import OutputScale, PredictionTask

LOGISTIC_CLASS_NAMES = {
    "LinearDiscriminantAnalysis",
    "LogisticRegression",
    "LogisticRegressionCV",
    "QuadraticDiscriminantAnalysis",
}
LOGISTIC_OBJECTIVES = {
    *("log_loss", "binary", "multiclass", "Logloss", "CrossEntropy", "MultiClass", "MultiLogloss"),
    *("binary:logistic", "binary:logitraw", "multi:softmax", "multi:softprob"),
}


def describe_estimator(
    estimator: Any, scales: tuple[OutputScale, ...], target_count: int
) -> OutputSpec:
    """Describe the outputs of a final estimator.

    Args:
        estimator: A fitted estimator or booster.
        scales: The scales that it offers, the default first.
        target_count: The number of labels or values that it predicts for one row.

    Returns:
        The specification, on the default scale.
    """
    estimator_type = libraries.get_estimator_type(estimator)
    if estimator_type == "outlier_detector":
        return replace(OutputSpec.for_regression(), task="anomaly")
    classes = libraries.get_classes(estimator)
    if classes is None and (estimator_type == "classifier" or hasattr(estimator, "predict_proba")):
        raise InputError(
            f"model is a {type(estimator).__name__} that classifies, but it has no classes_ to "
            "name its outputs. Set classes_, or pass a function that returns one score per class."
        )
    if classes is None:
        has_link = "margin" in scales or _has_link(estimator)
        return replace(OutputSpec.for_regression(target_count, scales), is_raw_margin=not has_link)
    output_spec = OutputSpec.from_classes(classes, scales)
    if estimator_type in libraries.CLUSTERING_TYPES:
        output_spec = replace(output_spec, task="clustering")
    elif target_count > 1:
        _check_binary_labels(estimator)
        output_spec = replace(output_spec, task="multilabel", model_classes=np.arange(target_count))
    raw_name = "decision score"
    is_logistic = type(estimator).__name__ in LOGISTIC_CLASS_NAMES
    if is_logistic or libraries.get_objective(estimator) in LOGISTIC_OBJECTIVES:
        raw_name = "logit" if output_spec.task == "multiclass" else "log-odds"
    return replace(output_spec, raw_name=raw_name, is_raw_margin="raw" in scales)


def get_method_task(
    estimator: Any, method_name: str, column_count: int, count_targets: Callable[[], int]
) -> PredictionTask | None:
    """Return the task of an estimator's bound method, if it is known.

    Args:
        estimator: The fitted estimator or pipeline.
        method_name: The method that the user passed as the model.
        column_count: The number of columns that the method returns.
        count_targets: Returns the number of labels that the estimator predicts for one row.
    """
    last_step = libraries.get_steps(estimator)[-1]
    estimator_type = libraries.get_estimator_type(last_step)
    is_clusterer = estimator_type in libraries.CLUSTERING_TYPES
    if method_name == "transform":
        return "regression"
    if method_name != "predict":
        if estimator_type == "outlier_detector":
            return "anomaly"
        if is_clusterer and column_count > 1:
            return "clustering"
        if estimator_type != "classifier":
            return None
        if column_count == 1:
            return "binary"
        return "multilabel" if count_targets() == column_count else None
    if estimator_type == "regressor":
        return "regression"
    is_detector = estimator_type == "outlier_detector"
    classes = np.array([-1, 1]) if is_detector else libraries.get_classes(last_step)
    if classes is not None and column_count > 1:
        return "multilabel"
    if classes is not None and (len(classes) > 2 or is_clusterer or is_detector):
        raise InputError(
            f"model is the predict method of a {type(last_step).__name__}, which returns the "
            f"labels {format_list(classes)}, not scores. Pass the estimator itself."
        )
    return "regression" if classes is not None and set(classes.tolist()) != {0, 1} else None


def _has_link(estimator: Any) -> bool:
    """Return whether a regressor, or any that it wraps, has a link function or may have one."""
    if hasattr(estimator, "inverse_func") or "margin" in get_predictors(estimator):
        return True
    if libraries.get_sklearn_trees(estimator):
        return False
    members = [*getattr(estimator, "estimators_", ())]
    members += [getattr(estimator, name, None) for name in ("estimator_", "final_estimator_")]
    return any(
        _has_link(libraries.get_steps(member)[-1])
        for member in members
        if hasattr(member, "predict")
    )


def _check_binary_labels(estimator: Any) -> None:
    """Refuse a classifier of several targets unless each is a 0/1 label."""
    class_lists = getattr(estimator, "classes_", None)
    for index, classes in enumerate(class_lists if isinstance(class_lists, list) else ()):
        if np.ndim(classes) and not set(np.asarray(classes).tolist()) <= {0, 1}:
            raise InputError(
                f"The model has several targets, and target {index} has the classes "
                f"{format_list(classes)}, but 0/1 labels were expected. Pass a function that "
                "returns one target's class probabilities."
            )
