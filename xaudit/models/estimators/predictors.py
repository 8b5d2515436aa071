"""The prediction function of each output scale of an estimator."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn import config_context
from sklearn.pipeline import Pipeline

from xaudit.arrays import FloatArray, to_numpy
from xaudit.errors import InputError
from xaudit.execution.threads import is_worker_thread
from xaudit.models.estimators import forests, libraries
from xaudit.models.outputs import add_negative_class, are_probabilities
from xaudit.results.explanation import OutputScale

type Predictor = Callable[[Any], Any]

MARGIN_OPTIONS: dict[str, dict[str, Any]] = {
    "xgboost": {"output_margin": True},
    "lightgbm": {"raw_score": True},
    "catboost": {"prediction_type": "RawFormulaVal"},
}
# These libraries ignore OpenMP's thread limit.
SINGLE_THREAD_OPTIONS: dict[str, dict[str, Any]] = {
    "lightgbm": {"num_threads": 1},
    "catboost": {"thread_count": 1},
}
# With these XGBoost objectives, the library returns margins or labels in place of probabilities.
INVERSE_LINKS: dict[str, Callable[[FloatArray], FloatArray]] = {
    "binary:logitraw": expit,
    "multi:softmax": lambda margins: softmax(margins, axis=1),
}


def get_predictors(estimator: Any) -> dict[OutputScale, Predictor]:
    """Return a prediction function for each output scale of the estimator, the default first."""
    last_step = libraries.get_steps(estimator)[-1]
    library_name = libraries.get_library_name(last_step) or ""
    if libraries.get_estimator_type(last_step) == "outlier_detector":
        return {"raw": bind_method(estimator, "decision_function")}
    classes = libraries.get_classes(last_step)
    predict_margin = None
    is_catboost_ranker = library_name == "catboost" and "Ranker" in type(last_step).__name__
    if library_name in MARGIN_OPTIONS and not is_catboost_ranker:  # it predicts only margins
        predict_margin = bind_method(estimator, "predict", **MARGIN_OPTIONS[library_name])
    if classes is None:
        predict = bind_method(estimator, "predict")
        if _has_log_link(last_step):
            return {"raw": predict, "margin": lambda X: np.log(predict(X))}
        return {"raw": predict, "margin": predict_margin} if predict_margin else {"raw": predict}

    if predict_margin is None and _has_class_scores(last_step, classes):
        predict_margin = bind_method(estimator, "decision_function")
    predictors: dict[OutputScale, Predictor] = {}
    if predict_margin is not None:
        predictors["raw"] = _predict_all_classes(predict_margin, last_step, row_sum=0)
    predict_probability = _bind_probability(estimator, last_step, predict_margin)
    if predict_probability is not None:
        predictors["probability"] = _predict_all_classes(predict_probability, last_step, row_sum=1)
    return predictors or {"probability": _bind_membership(estimator, classes)}


def bind_method(estimator: Any, method_name: str, **options: Any) -> Predictor:
    """Return a function of X that calls a prediction method of the estimator with `options`."""
    steps = libraries.get_steps(estimator)
    last_step = steps[-1]
    library_name = libraries.get_library_name(last_step) or ""
    model = libraries.unwrap_estimator(estimator)
    if isinstance(model, Pipeline) and last_step is not model and last_step is not model[-1]:
        model = libraries.build_pipeline(steps)  # a nested search rejects a booster's options

    def call_method(X: Any) -> Any:
        if library_name == "sklearn" and forests.can_average_trees(estimator):
            return forests.predict_by_trees(estimator, method_name, X)
        if libraries.is_booster(estimator) and library_name == "xgboost":
            X = sys.modules["xgboost"].DMatrix(X, enable_categorical=True)
        limits = SINGLE_THREAD_OPTIONS.get(library_name, {}) if is_worker_thread() else {}
        if not isinstance(model, Pipeline) or not (options or limits):
            return getattr(model, method_name)(X, **options, **limits)
        with config_context(enable_metadata_routing=False):  # no step requests these options
            return getattr(model, method_name)(X, **options, **limits)

    return call_method


def bind_label_prediction(estimator: Any) -> Predictor | None:
    """Return the estimator's own prediction of labels or values; None for a native `Booster`."""
    last_step = libraries.get_steps(estimator)[-1]
    if libraries.is_booster(last_step):
        return None
    if libraries.get_objective(last_step) == "multi:softprob" and hasattr(last_step, "classes_"):
        predict_proba = bind_method(estimator, "predict_proba")
        return lambda X: predict_proba(X).argmax(axis=1)  # `predict` is one-hot for two classes
    is_plain_classifier = _is_plain_catboost(last_step) and len(last_step.classes_)
    options = {"prediction_type": "Class"} if is_plain_classifier else {}
    return bind_method(estimator, "predict", **options)


def _bind_probability(
    estimator: Any, last_step: Any, predict_margin: Predictor | None
) -> Predictor | None:
    library_name = libraries.get_library_name(last_step)
    if library_name == "xgboost" and predict_margin is not None:
        inverse_link = INVERSE_LINKS.get(libraries.get_objective(last_step))
        if inverse_link is not None:
            return lambda X: inverse_link(predict_margin(X))
    if _is_plain_catboost(last_step):
        return bind_method(estimator, "predict", prediction_type="Probability")
    if not libraries.is_booster(last_step) and not hasattr(last_step, "predict_proba"):
        return None
    method_name = "predict" if libraries.is_booster(last_step) else "predict_proba"
    predict = bind_method(estimator, method_name)
    if library_name not in MARGIN_OPTIONS:
        return predict

    def predict_checked(X: Any) -> Any:
        if not are_probabilities(outputs := np.asarray(predict(X))):
            raise InputError(
                f"The model's {method_name} returned values from {outputs.min():.3g} to "
                f"{outputs.max():.3g}, but probabilities from 0 to 1 were expected: its objective "
                "has no link function. Use output='raw'."
            )
        return outputs

    return predict_checked


def _bind_membership(estimator: Any, classes: np.ndarray) -> Predictor:
    """Return a predictor of 0/1 columns, for an estimator that has only labels."""
    predict = bind_method(estimator, "predict")

    def predict_membership(X: Any) -> Any:
        labels = to_numpy(predict(X))
        labels = labels.reshape(len(labels), -1)
        return labels if labels.shape[1] > 1 else labels == classes

    return predict_membership


def _predict_all_classes(predictor: Predictor, last_step: Any, row_sum: float) -> Predictor:
    """Wrap `predictor` so that it returns one column per class, or per label if it has several."""

    def predict_all_classes(X: Any) -> FloatArray:
        scores = predictor(X)
        if isinstance(scores, list) and np.ndim(scores[0]) == 2:  # one array per label
            pairs = zip(scores, last_step.classes_, strict=True)
            return np.column_stack([array @ (np.asarray(classes) == 1) for array, classes in pairs])
        scores = np.asarray(scores)
        return add_negative_class(scores, row_sum) if scores.ndim == 1 else scores

    return predict_all_classes


def _has_class_scores(estimator: Any, classes: np.ndarray) -> bool:
    """Return whether `decision_function` exists and scores classes, not pairs of them."""
    is_pairwise = len(classes) > 2 and any(
        getattr(component, "decision_function_shape", None) == "ovo"
        for component in (estimator, getattr(estimator, "estimator", None))
    )
    is_one_vs_rest = type(estimator).__name__ in ("OneVsRestClassifier", "OneVsOneClassifier")
    return hasattr(estimator, "decision_function") and (is_one_vs_rest or not is_pairwise)


def _has_log_link(estimator: Any) -> bool:
    loss = getattr(estimator, "_base_loss", None) or getattr(estimator, "_loss", None)
    link_name = type(getattr(loss, "link", None)).__name__
    is_log_link_ebm = getattr(estimator, "link_", None) == "log"
    is_poisson_mlp = getattr(estimator, "out_activation_", None) == "exp"
    return link_name == "LogLink" or is_log_link_ebm or is_poisson_mlp


def _is_plain_catboost(estimator: Any) -> bool:
    """Return whether the estimator is a `catboost.CatBoost`, whose `predict` returns margins."""
    return libraries.get_library_name(estimator) == "catboost" and type(estimator).__name__ == (
        "CatBoost"
    )
