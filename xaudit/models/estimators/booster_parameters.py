"""The parameters with which a fitted booster was in effect trained, which `get_params` may omit."""

import json
from typing import Any

import numpy as np

from xaudit.models.estimators.learning_rates import LIGHTGBM_RATE_NAMES, read_rate_schedule
from xaudit.models.estimators.libraries import get_library_name

_LIGHTGBM_EARLY_STOPPING_NAMES = {"early_stopping", "early_stopping_round", "n_iter_no_change"}
_LIGHTGBM_ITERATION_NAMES = {
    *("n_estimators", "num_iterations", "num_iteration", "n_iter", "num_tree", "num_trees"),
    *("num_round", "num_rounds", "nrounds", "num_boost_round", "max_iter"),
}
_CATBOOST_ITERATION_ALIASES = {"n_estimators", "num_boost_round", "num_trees"}
# CatBoost derives the defaults of these from the iteration count.
_CATBOOST_DERIVED_NAMES = (
    "learning_rate",
    "leaf_estimation_iterations",
    "max_ctr_complexity",
    "boosting_type",
)
_XGBOOST_OBJECTIVE_NAMES = {
    *("scale_pos_weight", "quantile_alpha", "expectile_alpha", "tweedie_variance_power"),
    *("huber_slope", "max_delta_step"),
}
LIGHTGBM_CATEGORY_PARAMETER = "categorical_column"


def get_quiet_parameters(clone: Any, seed: int) -> dict[str, Any]:
    """Return the parameters that make a booster train silently, without a validation set."""
    parameter_names = clone.get_params().keys()
    library_name = get_library_name(clone)
    if library_name == "lightgbm":
        return {"verbose": -1, **dict.fromkeys(parameter_names & _LIGHTGBM_EARLY_STOPPING_NAMES, 0)}
    if library_name != "catboost":
        return {}
    parameters: dict[str, Any] = {"allow_writing_files": False, "use_best_model": False}
    if "random_state" not in parameter_names:
        parameters["random_seed"] = seed
    if not parameter_names & {"verbose", "silent", "logging_level"}:
        parameters["verbose"] = False
    return parameters


def read_fitted_parameters(fitted: Any) -> dict[str, Any]:
    """Return a fitted booster's size, learning rate and categorical features as its parameters."""
    library_name = get_library_name(fitted)
    if library_name == "xgboost":
        return _read_xgboost_parameters(fitted)
    if library_name == "lightgbm":
        return _read_lightgbm_parameters(fitted)
    if library_name == "catboost":
        return _read_catboost_parameters(fitted)
    if not getattr(fitted, "n_iter_no_change", None):
        return {}
    if getattr(fitted, "do_early_stopping_", False):  # histogram gradient boosting
        return {"early_stopping": False, "max_iter": fitted.n_iter_}
    if hasattr(fitted, "n_estimators_"):  # gradient boosting
        return {"n_iter_no_change": None, "n_estimators": fitted.n_estimators_}
    return {}


def read_feature_parameters(fitted: Any) -> dict[str, Any]:
    """Return the categorical and text features of a fitted LightGBM or CatBoost model."""
    if get_library_name(fitted) == "lightgbm":
        column_indices = fitted.booster_.params.get(LIGHTGBM_CATEGORY_PARAMETER)
        return {LIGHTGBM_CATEGORY_PARAMETER: list(column_indices)} if column_indices else {}
    feature_indices = {
        "cat_features": fitted.get_cat_feature_indices(),
        "text_features": fitted.get_text_feature_indices(),
    }
    # The constructor copies a list, which scikit-learn's `clone` rejects.
    return {name: tuple(value) for name, value in feature_indices.items() if value}


def _read_lightgbm_parameters(fitted: Any) -> dict[str, Any]:
    booster = fitted.booster_
    round_count = fitted.best_iteration_ or booster.current_iteration()
    parameter_names = fitted.get_params().keys()
    parameters = dict.fromkeys(parameter_names & _LIGHTGBM_ITERATION_NAMES, round_count)
    if rates := read_rate_schedule(fitted):  # for a meta-estimator, which passes on no callbacks
        parameters |= dict.fromkeys(parameter_names & LIGHTGBM_RATE_NAMES, float(np.mean(rates)))
    return parameters | read_feature_parameters(fitted)


def _read_catboost_parameters(fitted: Any) -> dict[str, Any]:
    parameter_names = fitted.get_params().keys()
    iteration_names = parameter_names & _CATBOOST_ITERATION_ALIASES or {"iterations"}
    parameters = dict.fromkeys(iteration_names, fitted.tree_count_)
    effective = fitted.get_all_params()
    parameters |= {name: effective[name] for name in _CATBOOST_DERIVED_NAMES if name in effective}
    if "eta" in parameter_names:
        parameters.pop("learning_rate", None)
    return parameters | read_feature_parameters(fitted)


def _read_xgboost_parameters(fitted: Any) -> dict[str, Any]:
    if type(fitted).__name__.startswith("XGBRF"):  # its n_estimators counts trees, not rounds
        return {}
    booster = fitted.get_booster()
    best_iteration = getattr(fitted, "best_iteration", booster.num_boosted_rounds() - 1)
    parameters = {"n_estimators": best_iteration + 1}
    if not isinstance(fitted.base_score, list):  # `load_model` sets it to a list
        return parameters
    learner = json.loads(booster.save_raw("json"))["learner"]
    recovered = {
        name: json.loads(value)
        for section in learner["objective"].values()
        if isinstance(section, dict)
        for name, value in section.items()
        if name in _XGBOOST_OBJECTIVE_NAMES
    }
    trees = learner["gradient_booster"].get("model", {}).get("trees")
    if trees and int(trees[0]["tree_param"]["size_leaf_vector"]) <= 1:
        # A model file stores only the objective's parameters, but its trees reveal these.
        recovered["max_depth"] = max(map(_compute_depth, trees))
        recovered["learning_rate"] = _estimate_learning_rate(trees, fitted.reg_lambda)
    specified = {name for name, value in fitted.get_params().items() if value is not None}
    if "eta" in specified:
        specified.add("learning_rate")
    return parameters | {
        name: value for name, value in recovered.items() if value and name not in specified
    }


def _compute_depth(tree: dict[str, Any]) -> int:
    left_children = np.array(tree["left_children"])
    right_children = np.array(tree["right_children"])
    nodes = np.zeros(1, dtype=int)
    depth = 0
    while len(nodes := nodes[left_children[nodes] >= 0]):
        nodes = np.concatenate([left_children[nodes], right_children[nodes]])
        depth += 1
    return depth


def _estimate_learning_rate(trees: list[dict[str, Any]], l2_penalty: float | None) -> float | None:
    """Solve the gain of each last split for the rate, which scales leaves but not inner nodes.

    A node of unscaled weight w and Hessian sum h scores w² (h + l2_penalty), and a split's gain is
    its children's scores minus its own.
    """
    rates = []
    for tree in trees:
        left, right = np.array(tree["left_children"]), np.array(tree["right_children"])
        is_leaf = left < 0
        weights = np.where(is_leaf, tree["split_conditions"], tree["base_weights"])
        hessians = np.array(tree["sum_hessian"]) + (1 if l2_penalty is None else l2_penalty)
        scores = weights**2 * hessians
        nodes = np.flatnonzero(~is_leaf & is_leaf[left] & is_leaf[right])
        unscaled_scores = np.array(tree["loss_changes"])[nodes] + scores[nodes]
        rates.extend(np.sqrt((scores[left[nodes]] + scores[right[nodes]]) / unscaled_scores))
    return float(np.median(rates)) if rates else None
