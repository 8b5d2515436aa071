"""In-place randomization of a fitted estimator's weights or leaf values."""

import json
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.sparse import issparse

from xaudit.arrays import FloatArray, to_numpy
from xaudit.models.estimators.libraries import (
    get_booster,
    get_library_name,
    get_sklearn_trees,
    get_steps,
    is_ebm,
)
from xaudit.models.estimators.support_vectors import has_support_vectors
from xaudit.random_state import create_rng, derive_seed


def get_layer_names(estimator: Any) -> list[str]:
    """Return the names of a final estimator's parameter groups, from the output down.

    Args:
        estimator: A fitted final estimator.

    Returns:
        The names that `randomize_in_place` accepts; empty if the estimator can't be randomized.
    """
    if hasattr(estimator, "_randomize_network"):  # from `xaudit.interpretable`
        return list(estimator._group_network_parameters())
    if is_ebm(estimator):
        return ["term scores"]
    if hasattr(estimator, "coefs_"):
        return [f"layer {number}" for number in range(len(estimator.coefs_), 0, -1)]
    coefficients = vars(estimator).get("coef_")
    if isinstance(coefficients, np.ndarray) or issparse(coefficients):
        return ["coefficients"]
    if has_support_vectors(estimator):
        return ["support vectors"]
    is_boosted = get_library_name(estimator) in LEAF_SHUFFLERS or hasattr(estimator, "_predictors")
    if is_boosted or get_sklearn_trees(estimator):
        return ["leaves"]
    return [
        name
        for name, members in _get_nested_estimators(estimator).items()
        if members and all(map(get_layer_names, members))
    ]


def randomize_in_place(
    estimator: Any, layer_names: Sequence[str], seed: int, antithetic: bool
) -> None:
    """Redraw an estimator's weights, or permute the leaf values within each of its trees.

    Args:
        estimator: A fitted final estimator, which is modified.
        layer_names: The groups to randomize, from `get_layer_names`.
        seed: Seed of the draws.
        antithetic: Whether to negate the draw of the first group.
    """
    if hasattr(estimator, "_randomize_network"):
        estimator._randomize_network(layer_names, seed, antithetic)
        return
    for group_index, name in enumerate(layer_names):
        rng = create_rng(seed, name)
        sign = -1 if antithetic and group_index == 0 else 1
        if name == "leaves":
            shuffle_leaves = LEAF_SHUFFLERS.get(get_library_name(estimator) or "", _shuffle_sklearn)
            shuffle_leaves(estimator, rng, sign)
        elif name == "coefficients":
            estimator.coef_ = sign * _sample_like(to_numpy(estimator.coef_), rng)
            if hasattr(estimator, "intercept_"):
                estimator.intercept_ = sign * _sample_like(np.asarray(estimator.intercept_), rng)
        elif name == "term scores":
            estimator.term_scores_ = [
                sign * _sample_like(scores, rng) for scores in estimator.term_scores_
            ]
        elif name == "support vectors":
            _redraw_dual_coefficients(estimator, rng, sign)
        elif name.startswith("layer"):
            layer_index = int(name.split()[1]) - 1
            for parameters in (estimator.coefs_, estimator.intercepts_):
                parameters[layer_index] = sign * _sample_like(parameters[layer_index], rng)
        else:
            for member_index, member in enumerate(_get_nested_estimators(estimator)[name]):
                member_seed = derive_seed(seed, name, member_index)
                randomize_in_place(member, get_layer_names(member), member_seed, sign < 0)


def _get_nested_estimators(estimator: Any) -> dict[str, list[Any]]:
    """Return the fitted estimators inside a meta-estimator by group name, from the output down."""
    attributes = vars(estimator)
    members = [
        *(calibrated.estimator for calibrated in attributes.get("calibrated_classifiers_", [])),
        *attributes.get("estimators_", []),
        *(step for _, step in attributes.get("steps", [])[-1:]),
    ]
    if not members:
        members = [attributes[name] for name in ("regressor_", "estimator_") if name in attributes]
    combiners = [attributes["final_estimator_"]] if "final_estimator_" in attributes else []
    return {
        "final estimator": [get_steps(combiner)[-1] for combiner in combiners],
        "inner models": [get_steps(member)[-1] for member in members],
    }


def _sample_like(values: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Sample Gaussian values with the shape, dtype and root mean square of `values`."""
    scale = np.sqrt(np.mean(values**2)) or 0.1
    return np.asarray(rng.normal(0, scale, values.shape), dtype=values.dtype)


def _redraw_dual_coefficients(svm: Any, rng: np.random.Generator, sign: int) -> None:
    """Redraw the private weights that libsvm reads. A binary SVM's public ones are negated."""
    public_sign = -1 if len(getattr(svm, "classes_", ())) == 2 else 1
    weights = svm._dual_coef_
    values = weights.data if issparse(weights) else weights
    values[:] = sign * _sample_like(values, rng)
    svm._intercept_ = sign * _sample_like(svm._intercept_, rng)
    svm.dual_coef_ = public_sign * weights
    svm.intercept_ = public_sign * svm._intercept_


def _permute_leaves(leaf_values: FloatArray, rng: np.random.Generator, sign: int) -> FloatArray:
    """Permute (leaf_count, ...) values; a negative `sign` also reflects them about their mean."""
    mean = leaf_values.mean(axis=0)
    return mean + sign * (rng.permutation(leaf_values) - mean)


def _shuffle_isolation_forest(forest: Any, rng: np.random.Generator, sign: int) -> None:
    """Permute the leaves' path lengths, from which the forest scores instead of leaf values."""
    for tree, depths, remaining_depths in zip(
        get_sklearn_trees(forest),
        forest._decision_path_lengths,
        forest._average_path_length_per_tree,
        strict=True,
    ):
        is_leaf = tree.children_left < 0
        path_lengths = _permute_leaves((depths + remaining_depths)[is_leaf], rng, sign)
        remaining_depths[is_leaf] = path_lengths - depths[is_leaf]


def _shuffle_sklearn(estimator: Any, rng: np.random.Generator, sign: int) -> None:
    if hasattr(estimator, "_decision_path_lengths"):
        _shuffle_isolation_forest(estimator, rng, sign)
        return
    for tree in get_sklearn_trees(estimator):
        is_leaf = tree.children_left < 0
        class_count = tree.value.shape[2]
        if class_count > 1 and sign < 0:  # a reflection whose result is still a distribution
            tree.value[is_leaf] = (1 - rng.permutation(tree.value[is_leaf])) / (class_count - 1)
        else:
            tree.value[is_leaf] = _permute_leaves(tree.value[is_leaf], rng, sign)
    for iteration_trees in getattr(estimator, "_predictors", []):
        for tree in iteration_trees:
            is_leaf = tree.nodes["is_leaf"] == 1
            tree.nodes["value"][is_leaf] = _permute_leaves(tree.nodes["value"][is_leaf], rng, sign)


def _shuffle_xgboost(estimator: Any, rng: np.random.Generator, sign: int) -> None:
    booster = get_booster(estimator)
    dump = json.loads(booster.save_raw("json"))
    ensemble = dump["learner"]["gradient_booster"]
    model = ensemble.get("gbtree", ensemble)["model"]
    if "weights" in model:
        model["weights"] = (sign * _sample_like(np.array(model["weights"]), rng)).tolist()
    for tree in model.get("trees", []):
        if (leaf_size := int(tree["tree_param"]["size_leaf_vector"])) > 1:
            values = np.reshape(tree["leaf_weights"], (-1, leaf_size))
            tree["leaf_weights"] = _permute_leaves(values, rng, sign).ravel().tolist()
            continue
        values = np.array(tree["split_conditions"])
        is_leaf = np.array(tree["left_children"]) < 0
        values[is_leaf] = _permute_leaves(values[is_leaf], rng, sign)
        tree["split_conditions"] = values.tolist()
    booster.load_model(bytearray(json.dumps(dump), "utf-8"))


def _shuffle_lightgbm(estimator: Any, rng: np.random.Generator, sign: int) -> None:
    booster = get_booster(estimator)
    lines = []
    for line in booster.model_to_string().splitlines():
        name, _, text = line.partition("=")
        if name in ("leaf_value", "leaf_const", "leaf_coeff") and text.strip():
            values = np.array(text.split(), dtype=float)
            if name == "leaf_coeff":  # the slopes of linear leaves
                values = sign * _sample_like(values, rng)
            else:
                values = _permute_leaves(values, rng, sign)
            line = f"{name}={' '.join(map(repr, values.tolist()))}"
        if name != "tree_sizes":  # optional byte counts, which no longer apply
            lines.append(line)
    booster.model_from_string("\n".join(lines) + "\n")


def _shuffle_catboost(estimator: Any, rng: np.random.Generator, sign: int) -> None:
    with TemporaryDirectory() as directory:  # a copy is read-only until it is loaded from a file
        path = Path(directory, "model.cbm")
        estimator.save_model(str(path))
        estimator.load_model(str(path))
    leaf_counts = estimator.get_tree_leaf_counts()
    leaf_values = estimator.get_leaf_values().reshape(leaf_counts.sum(), -1)
    values_by_tree = np.split(leaf_values, np.cumsum(leaf_counts)[:-1])
    permuted = [_permute_leaves(values, rng, sign) for values in values_by_tree]
    estimator.set_leaf_values(np.concatenate(permuted).ravel())


LEAF_SHUFFLERS = {
    "xgboost": _shuffle_xgboost,
    "lightgbm": _shuffle_lightgbm,
    "catboost": _shuffle_catboost,
}
