"""Training an estimator again at its fitted size, silently and without a validation set."""

from copy import copy, deepcopy
from typing import Any

import numpy as np
import sklearn
from sklearn.calibration import CalibratedClassifierCV
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.multioutput import MultiOutputClassifier, MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object
from sklearn.utils.validation import check_is_fitted

from xaudit.arrays import FloatArray
from xaudit.errors import NotApplicableError
from xaudit.models.estimators import booster_parameters
from xaudit.models.estimators.learning_rates import read_rate_schedule
from xaudit.models.estimators.libraries import get_library_name, get_steps, is_ebm, unwrap_estimator
from xaudit.validation import accepts_keyword

_VALIDATION_PARAMETER_NAMES = ("early_stopping_rounds", "callbacks")


def fit_clone(
    estimator: Any, X: Any, y: np.ndarray, seed: int, sample_weight: FloatArray | None = None
) -> Any:
    """Train a clone of an estimator.

    Args:
        estimator: A fitted estimator, pipeline or parameter search, frozen or not.
        X: The training rows, in the form that the estimator takes.
        y: Their labels.
        seed: The value of every `random_state` in the clone.
        sample_weight: Their weights, of shape (row_count,). They go to the final estimator, or
            under metadata routing to the steps that request them.

    Returns:
        A fitted model of the estimator's type.
    """
    clone = clone_unfitted(estimator, seed)
    prefix, last_step = _find_last_step(clone)
    fit_parameters: dict[str, Any] = {}
    if get_library_name(last_step) == "lightgbm":  # otherwise a frame's dtypes take precedence
        parameter_name = booster_parameters.LIGHTGBM_CATEGORY_PARAMETER
        fit_parameters["categorical_feature"] = last_step.get_params().get(parameter_name, "auto")
        if rates := read_rate_schedule(get_steps(estimator)[-1]):
            from lightgbm import reset_parameter

            fit_parameters["callbacks"] = [reset_parameter(learning_rate=rates)]
    is_routed = sample_weight is not None and sklearn.get_config()["enable_metadata_routing"]
    if is_routed:
        prefix = ""
        if fit_parameters:
            last_step.set_fit_request(**dict.fromkeys(fit_parameters, True))
    if sample_weight is not None:
        if not is_routed and not accepts_keyword(last_step.fit, "sample_weight"):
            raise NotApplicableError(
                f"sample_weight is given, but {type(last_step).__name__}.fit takes none. Omit it, "
                "or pass fit=lambda X, y, seed, sample_weight: model."
            )
        fit_parameters["sample_weight"] = sample_weight
    try:
        with sklearn.config_context(enable_metadata_routing=is_routed):
            if is_routed:
                _request_sample_weight(clone, last_step)
            clone.fit(X, y, **{prefix + name: value for name, value in fit_parameters.items()})
    except ValueError as error:
        # Meta-estimators such as OneVsRestClassifier take weights only through metadata routing.
        if is_routed or sample_weight is None or "enable_metadata_routing" not in str(error):
            raise
        with sklearn.config_context(enable_metadata_routing=True):
            return fit_clone(estimator, X, y, seed, sample_weight)
    return _restore_wrappers(clone, estimator)


def _request_sample_weight(clone: Any, last_step: Any) -> None:
    """Route weights to the predictors in `last_step`, unless a step has a request of its own."""
    final_ids = set(map(id, (last_step, *last_step.get_params().values())))
    for step in (clone, *clone.get_params().values()):
        if not hasattr(step, "set_fit_request") or isinstance(step, type):
            continue
        if step._get_metadata_request().fit.requests.get("sample_weight", False) is None:
            step.set_fit_request(sample_weight=id(step) in final_ids and hasattr(step, "predict"))
    routing = get_routing_for_object(clone)
    if isinstance(routing, MetadataRouter) and not routing.consumes("fit", ["sample_weight"]):
        raise NotApplicableError(
            f"sample_weight is given, but no estimator in the {type(clone).__name__} takes it. "
            "Omit it, or pass fit=lambda X, y, seed, sample_weight: model."
        )


def clone_unfitted(estimator: Any, seed: int) -> Any:
    """Clone an estimator for retraining.

    Args:
        estimator: A fitted estimator, pipeline or parameter search, frozen or not.
        seed: The value of every `random_state` in the clone.

    Returns:
        An unfitted estimator with no logging or early stopping, and no callback but a learning-rate
        schedule. At every depth, a search is replaced by its best estimator, and a frozen predictor
        by what it wraps. An EBM keeps early stopping, since it splits off its own validation rows.
    """
    clone = _clone_nested(estimator, seed)
    parameters = clone.get_params()
    overrides: dict[str, Any] = {}
    for name, value in parameters.items():
        prefix, separator, base_name = name.rpartition("__")
        if base_name == "random_state":
            overrides[name] = seed
        elif base_name == "callbacks" and isinstance(value, list | tuple):
            overrides[name] = list(filter(_is_rate_scheduler, value)) or None
        elif base_name in _VALIDATION_PARAMETER_NAMES and not is_ebm(parameters.get(prefix, clone)):
            overrides[name] = None
        elif base_name == "verbose":
            is_lightgbm = get_library_name(parameters.get(prefix, clone)) == "lightgbm"
            overrides[name] = -1 if is_lightgbm else False
        elif base_name == "prefit":
            overrides[name] = False
        elif base_name == "cv" and str(value) == "prefit":
            overrides[name] = 5
            refit_name = f"{prefix}{separator}refit"
            if refit_name in parameters:
                overrides[refit_name] = True
    clone.set_params(**overrides)
    return clone


def _is_rate_scheduler(callback: Any) -> bool:
    """Return whether a callback is XGBoost's scheduler, which needs no validation set."""
    return any(base.__name__ == "LearningRateScheduler" for base in type(callback).__mro__)


def _clone_nested(estimator: Any, seed: int) -> Any:
    """Clone an estimator and those inside it, each with the parameters that its fit settled."""
    estimator = unwrap_estimator(estimator)
    if not hasattr(estimator, "get_params") or isinstance(estimator, type):
        return deepcopy(estimator)
    if getattr(estimator, "concept_names_", None):  # from `xaudit.interpretable`
        raise NotApplicableError(
            f"The {type(estimator).__name__} was fitted with concepts, which train= doesn't hold, "
            "so its clone would be a plain network. Pass fit=lambda X, y, seed: model, and look up "
            "the concepts of X in that function."
        )
    if isinstance(estimator, Pipeline):
        *transformers, (last_name, last_step) = estimator.steps
        clone = copy(estimator)
        clone.steps = [
            (name, step if isinstance(step, FrozenEstimator) else _clone_nested(step, seed))
            for name, step in transformers
        ]
        clone.steps.append((last_name, _clone_nested(last_step, seed)))
        return clone
    if get_library_name(estimator) == "catboost":
        # Its constructor copies `cat_features`, which scikit-learn's `clone` rejects.
        parameters = deepcopy(estimator.get_params())
        for name in _VALIDATION_PARAMETER_NAMES:  # `clone` also rejects those that are set to None
            parameters.pop(name, None)
        clone = type(estimator)(**parameters)
    else:
        clone = sklearn.clone(estimator, safe=False)
        clone.set_params(**_clone_members(estimator, seed))
    clone.set_params(**booster_parameters.get_quiet_parameters(clone, seed))
    if _is_fitted(estimator):
        clone.set_params(**booster_parameters.read_fitted_parameters(estimator))
    is_multi_output = isinstance(estimator, MultiOutputClassifier | MultiOutputRegressor)
    if is_multi_output and _is_fitted(estimator):
        # Its members differ in size, but one call of `fit` gave them their categorical features.
        member = estimator.estimators_[0]
        if get_library_name(member) in ("lightgbm", "catboost"):
            clone.estimator.set_params(**booster_parameters.read_feature_parameters(member))
    is_calibrator = isinstance(estimator, CalibratedClassifierCV)
    if is_calibrator and isinstance(estimator.estimator, FrozenEstimator):
        # It holds one model, and any explicit folds index the calibration rows.
        clone.set_params(ensemble=False, cv=estimator.cv if isinstance(estimator.cv, int) else None)
    return clone


def _clone_members(estimator: Any, seed: int) -> dict[str, Any]:
    """Clone the predictors among a meta-estimator's parameters, from their fitted copies."""
    members: dict[str, Any] = {}
    for name, value in estimator.get_params(deep=False).items():
        if name == "estimators" and isinstance(value, list):
            fitted_members = getattr(estimator, "named_estimators_", {})
            members[name] = [
                (key, _clone_nested(fitted_members.get(key, member), seed)) for key, member in value
            ]
        elif hasattr(value, "fit") and (hasattr(value, "predict") or name == "estimator"):
            members[name] = _clone_nested(_find_fitted_member(estimator, name, value), seed)
    return members


def _find_fitted_member(estimator: Any, name: str, template: Any) -> Any:
    """Return the fitted copy of the parameter `name`, or `template` if there isn't one."""
    candidates = [getattr(estimator, f"{name}_", None)]
    if isinstance(estimator, CalibratedClassifierCV):
        calibrated = getattr(estimator, "calibrated_classifiers_", ())
        candidates = [member.estimator for member in calibrated]
    for candidate in candidates:
        if type(candidate) is type(template) and _is_fitted(candidate):
            return candidate
    return template


def _is_fitted(estimator: Any) -> bool:
    if get_library_name(estimator) == "catboost":
        return bool(estimator.is_fitted())
    try:
        check_is_fitted(estimator)
    except NotFittedError, TypeError, AttributeError:  # the last two: it has no scikit-learn tags
        return False
    return True


def _find_last_step(estimator: Any) -> tuple[str, Any]:
    """Return the prefix that addresses the final estimator's fit parameters, and that estimator."""
    if not isinstance(estimator, Pipeline):
        return "", estimator
    name, step = estimator.steps[-1]
    prefix, last_step = _find_last_step(step)
    return f"{name}__{prefix}", last_step


def _restore_wrappers(clone: Any, original: Any) -> Any:
    """Put a fitted clone back into the searches and frozen wrappers that `original` has."""
    if isinstance(original, FrozenEstimator):
        return FrozenEstimator(_restore_wrappers(clone, original.estimator))
    if hasattr(original, "best_estimator_"):
        search = copy(original)
        search.best_estimator_ = _restore_wrappers(clone, original.best_estimator_)
        return search
    if isinstance(original, Pipeline):
        name, last_step = clone.steps[-1]
        clone.steps[-1] = (name, _restore_wrappers(last_step, original.steps[-1][1]))
    return clone
