"""The reader of scikit-learn's trees, forests and gradient boosting."""

from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.tree import BaseDecisionTree

from xaudit.arrays import IntArray
from xaudit.models.estimators.libraries import get_sklearn_trees
from xaudit.models.estimators.tree_formats.base import (
    ParsedTrees,
    UnsupportedFormatError,
    check_known_values,
    decode_bitset,
    to_numeric,
)
from xaudit.models.trees.ensemble import Tree

AVERAGED_TYPES = (
    BaseDecisionTree,
    ensemble.RandomForestClassifier,
    ensemble.RandomForestRegressor,
    ensemble.ExtraTreesClassifier,
    ensemble.ExtraTreesRegressor,
)
BOOSTED_TYPES = (ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
HISTOGRAM_TYPES = (ensemble.HistGradientBoostingClassifier, ensemble.HistGradientBoostingRegressor)
LEAF, NUMERIC_SPLIT, BITSET_SPLIT, HASH_SPLIT = range(-1, 3)  # the values of `split_kind`
MAX_CATEGORY_ENTRIES = 2**26  # categorical splits times categories
NODE_FIELDS = (
    *("left_child", "right_child", "feature", "threshold", "left_cat_bitset", "split_kind"),
    *("missing_go_to_left", "impurity", "n_node_samples", "weighted_n_node_samples"),
)
HISTOGRAM_NODE_FIELDS = (
    *("left", "right", "feature_idx", "num_threshold", "bin_threshold", "missing_go_to_left"),
    *("is_categorical", "bitset_idx", "is_leaf", "value", "count", "gain", "depth"),
)


def read_sklearn_trees(estimator: Any) -> ParsedTrees:
    """Read a fitted estimator's trees, or raise `UnsupportedFormatError`."""
    if isinstance(estimator, HISTOGRAM_TYPES):
        return _read_histogram_boosting(estimator)
    native_trees = get_sklearn_trees(estimator)
    if isinstance(estimator, BOOSTED_TYPES) and estimator.init in (None, "zero"):
        weight = estimator.learning_rate
        trees_per_iteration = estimator.estimators_.shape[1]
    elif isinstance(estimator, AVERAGED_TYPES):
        weight = 1 / len(native_trees)
        trees_per_iteration = 1
    else:
        raise UnsupportedFormatError(f"A {type(estimator).__name__} is not a sum of trees.")
    has_categories = getattr(estimator, "is_categorical_", None) is not None
    if has_categories:
        split_count = sum(np.sum(tree.split_kind > NUMERIC_SPLIT) for tree in native_trees)
        if split_count * native_trees[0]._n_categories.max() > MAX_CATEGORY_ENTRIES:
            raise UnsupportedFormatError("The category sets exceed MAX_CATEGORY_ENTRIES.")
    states = [tree.__getstate__() for tree in native_trees]
    check_known_values("node fields", states[0]["nodes"].dtype.names, NODE_FIELDS)
    split_kinds = np.concatenate([state["nodes"]["split_kind"] for state in states])
    extreme_kinds = (split_kinds.min(), split_kinds.max())
    check_known_values("split_kind", extreme_kinds, range(LEAF, HASH_SPLIT + 1))
    trees = [
        _parse_tree(state, weight, tree_index % trees_per_iteration)
        for tree_index, state in enumerate(states)
    ]
    if extreme_kinds[1] > NUMERIC_SPLIT:
        for tree, state, native_tree in zip(trees, states, native_trees, strict=True):
            nodes = state["nodes"]
            tree.categories = {
                int(node): _get_left_categories(nodes[node], native_tree._n_categories)
                for node in np.flatnonzero(nodes["split_kind"] > NUMERIC_SPLIT)
            }
    # A member of a forest has no encoder, and takes category codes.
    if has_categories and estimator._preprocessor is not None:
        return trees, lambda X: estimator._preprocess_X(X, reset=False)
    return trees, lambda X: to_numeric(X, np.float32)


def _parse_tree(state: dict[str, Any], weight: float, output_index: int) -> Tree:
    """Convert a tree's pickled state, without its categories."""
    nodes = state["nodes"]
    values = state["values"]  # (node_count, target_count, class_count)
    # With several targets, each has one output: its value, or its second class's probability.
    values = values[:, 0] if values.shape[1] == 1 else values[:, :, -1]
    return Tree(
        nodes["left_child"],
        nodes["right_child"],
        nodes["feature"],
        nodes["threshold"],
        nodes["missing_go_to_left"],
        weight * values,
        output_index,
    )


def _get_left_categories(node: np.void, category_counts: IntArray) -> IntArray:
    """Return the codes that a categorical split sends left, given each column's category count."""
    words = node["left_cat_bitset"]
    if node["split_kind"] == BITSET_SPLIT:
        return decode_bitset(words)
    # A random split hashes each code with a seed, by the "lowbias32" integer mixer.
    hashes = np.arange(category_counts[node["feature"]], dtype=np.uint32) ^ words[0]
    hashes = (hashes ^ hashes >> 16) * np.uint32(0x7FEB352D)
    hashes = (hashes ^ hashes >> 15) * np.uint32(0x846CA68B)
    return np.flatnonzero((hashes ^ hashes >> 16) & 1)


def _read_histogram_boosting(estimator: Any) -> ParsedTrees:
    column_order = np.arange(estimator.n_features_in_)
    if estimator.is_categorical_ is not None:  # the estimator moves categorical columns first
        column_order = np.argsort(~estimator.is_categorical_, kind="stable")
    trees = []
    for iteration_trees in estimator._predictors:
        for output_index, tree in enumerate(iteration_trees):
            nodes = tree.nodes
            check_known_values("node fields", nodes.dtype.names, HISTOGRAM_NODE_FIELDS)
            is_leaf = nodes["is_leaf"] == 1
            categories: dict[int, Any] = {
                int(node): decode_bitset(tree.raw_left_cat_bitsets[nodes["bitset_idx"][node]])
                for node in np.flatnonzero((nodes["is_categorical"] == 1) & ~is_leaf)
            }
            trees.append(
                Tree(
                    np.where(is_leaf, -1, nodes["left"].astype(int)),
                    nodes["right"],
                    column_order[nodes["feature_idx"]],
                    nodes["num_threshold"],
                    nodes["missing_go_to_left"],
                    nodes["value"],
                    output_index,
                    categories,
                )
            )
    return trees, lambda X: estimator._preprocess_X(X, reset=False)[:, np.argsort(column_order)]
