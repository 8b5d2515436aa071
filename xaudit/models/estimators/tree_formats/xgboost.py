"""The reader of XGBoost's binary JSON model."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.models.estimators.libraries import get_booster
from xaudit.models.estimators.tree_formats.base import (
    ParsedTrees,
    check_known_values,
    get_dtype_categories,
    to_numeric,
)
from xaudit.models.estimators.tree_formats.ubjson import decode_ubjson
from xaudit.models.trees.ensemble import Tree

MODEL_FIELDS = (
    "cats",
    "gbtree_model_param",
    "iteration_indptr",
    "tree_info",
    "trees",
    "weight_drop",
)
TREE_FIELDS = (
    *("id", "tree_param", "parents", "left_children", "right_children", "default_left"),
    *("split_type", "split_indices", "split_conditions", "leaf_weights"),
    *("categories", "categories_nodes", "categories_segments", "categories_sizes"),
    *("base_weights", "loss_changes", "sum_hessian"),
)
SPLIT_TYPES = (0, 1)  # numeric and categorical


def read_xgboost_trees(estimator: Any) -> ParsedTrees:
    """Read the trees of a fitted estimator or booster, or raise `UnsupportedFormatError`."""
    booster = get_booster(estimator)
    dump = decode_ubjson(bytes(booster.save_raw("ubj")))[0]["learner"]["gradient_booster"]
    check_known_values("booster", [dump["name"]], ["gbtree"])
    model = dump["model"]
    check_known_values("model fields", model, MODEL_FIELDS)
    best_iteration = booster.attr("best_iteration")
    tree_count = len(model["trees"])
    if best_iteration is not None and estimator is not booster:
        tree_count = model["iteration_indptr"][int(best_iteration) + 1]
    weights = model.get("weight_drop", ())
    weights = weights if len(weights) else np.ones(tree_count)  # only dropout weights the trees
    trees = [
        _parse_tree(model["trees"][index], weights[index], model["tree_info"][index])
        for index in range(tree_count)
    ]
    training_categories = list(map(_parse_categories, model.get("cats", {}).get("enc", [])))

    def to_matrix(X: Any) -> FloatArray:
        categories = get_dtype_categories(X)
        matrix = to_numeric(X, np.float32, categories)
        missing_value = 0 if hasattr(X, "toarray") else getattr(estimator, "missing", np.nan)
        is_missing = matrix == missing_value
        is_missing[:, list(categories)] = False  # it doesn't apply to a frame's category codes
        if categories and any(training_categories):  # XGBoost then recodes them by name
            categories = {index: training_categories[index] for index in categories}
            matrix = to_numeric(X, np.float32, categories)
        return np.where(is_missing, np.nan, matrix)

    return trees, to_matrix


def _parse_categories(encoding: dict[str, Any]) -> Sequence[Any]:
    """Return one column's training categories in the order of their codes; none if numeric."""
    check_known_values("category encoding", encoding, ("offsets", "type", "values", "utf8_bytes"))
    values = np.asarray(encoding.get("utf8_bytes", encoding.get("values"))).tolist()
    if "offsets" not in encoding:
        return values
    text = bytes(byte & 0xFF for byte in values)
    return [
        text[start:stop].decode(errors="replace") for start, stop in pairwise(encoding["offsets"])
    ]


def _parse_tree(fields: dict[str, Any], weight: float, output_index: int) -> Tree:
    check_known_values("tree fields", fields, TREE_FIELDS)
    check_known_values("split_type", np.asarray(fields["split_type"]).tolist(), SPLIT_TYPES)
    left = np.array(fields["left_children"], dtype=np.int32)
    right = np.array(fields["right_children"], dtype=np.int32)
    conditions = np.array(fields["split_conditions"], dtype=np.float32)
    values = conditions  # a scalar leaf stores its value in place of a condition
    if (leaf_size := int(fields["tree_param"]["size_leaf_vector"])) > 1:
        leaf_values = np.array(fields["leaf_weights"], dtype=np.float32).reshape(-1, leaf_size)
        values = leaf_values[np.where(left < 0, right, 0)]  # a leaf's right child is its index
    missing_left = np.array(fields["default_left"], dtype=bool)
    # XGBoost sends a node's categories right, and goes left only strictly below the threshold.
    if category_nodes := np.asarray(fields["categories_nodes"]).tolist():
        left[category_nodes], right[category_nodes] = right[category_nodes], left[category_nodes]
        missing_left[category_nodes] = ~missing_left[category_nodes]
    threshold = np.nextafter(conditions, np.float32(-np.inf))
    categories = {
        node: fields["categories"][start : start + length]
        for node, start, length in zip(
            category_nodes, fields["categories_segments"], fields["categories_sizes"], strict=True
        )
    }
    column = np.array(fields["split_indices"], dtype=np.int32)
    values = weight * values.astype(float)
    return Tree(left, right, column, threshold, missing_left, values, output_index, categories)
