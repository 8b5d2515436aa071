"""The reader of CatBoost's JSON model."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.models.estimators.tree_formats.base import (
    ParsedTrees,
    UnsupportedFormatError,
    check_known_values,
    to_numeric,
)
from xaudit.models.trees.ensemble import Tree

MODEL_FIELDS = ("model_info", "features_info", "oblivious_trees", "trees", "scale_and_bias")
NAN_TREATMENTS = ("AsIs", "AsFalse", "AsTrue")


def read_catboost_trees(estimator: Any) -> ParsedTrees:
    """Read the trees of a fitted estimator, or raise `UnsupportedFormatError`."""
    if (
        estimator.get_cat_feature_indices()
        or estimator.get_text_feature_indices()
        or estimator.get_embedding_feature_indices()
    ):
        raise UnsupportedFormatError("The trees split on statistics of column combinations.")
    with TemporaryDirectory() as directory:
        path = Path(directory, "model.json")
        estimator.save_model(str(path), format="json")
        dump = json.loads(path.read_text(encoding="utf-8"))
    check_known_values("model fields", dump, MODEL_FIELDS)
    check_known_values("feature types", dump["features_info"], ["float_features"])
    treatments = [
        column["nan_value_treatment"] for column in dump["features_info"]["float_features"]
    ]
    check_known_values("nan_value_treatment", treatments, NAN_TREATMENTS)
    missing_left = np.array(treatments) != "AsTrue"
    scale = dump["scale_and_bias"][0]
    trees = [
        *(
            _parse_symmetric_tree(tree, missing_left, scale)
            for tree in dump.get("oblivious_trees", [])
        ),
        *(_parse_nested_tree(tree, missing_left, scale) for tree in dump.get("trees", [])),
    ]
    return trees, lambda X: to_numeric(X, np.float32)


def _parse_splits(splits: list[dict[str, Any]]) -> tuple[IntArray, FloatArray]:
    """Return the columns and thresholds of `splits`, each followed by a zero for the leaves."""
    check_known_values("split_type", (split["split_type"] for split in splits), ["FloatFeature"])
    columns = np.array([*(split["float_feature_index"] for split in splits), 0])
    return columns, np.array([*(split["border"] for split in splits), 0], np.float32)


def _parse_symmetric_tree(tree: dict[str, Any], missing_left: BoolArray, scale: float) -> Tree:
    """Expand a tree that has one split per depth."""
    splits = (tree["splits"] or [])[::-1]  # the last split sets a leaf index's highest bit
    columns, thresholds = _parse_splits(splits)
    leaf_count = 2 ** len(splits)
    node_indices = np.arange(2 * leaf_count - 1)
    depths = np.log2(node_indices + 1).astype(int)
    values = np.reshape(tree["leaf_values"], (leaf_count, -1)) * scale
    values = np.pad(values, ((leaf_count - 1, 0), (0, 0)))
    left = np.where(node_indices < leaf_count - 1, 2 * node_indices + 1, -1)
    column = columns[depths]
    return Tree(left, left + 1, column, thresholds[depths], missing_left[column], values)


def _parse_nested_tree(root: dict[str, Any], missing_left: BoolArray, scale: float) -> Tree:
    """Flatten a Depthwise or Lossguide tree in breadth-first order."""
    nodes = [root]
    for node in nodes:  # the list grows while it is traversed
        check_known_values("node fields", node, ("split", "left", "right", "value", "weight"))
        if "split" in node:
            nodes += [node["left"], node["right"]]
    is_split = np.array(["split" in node for node in nodes])
    columns, thresholds = _parse_splits([node["split"] for node in nodes if "split" in node])
    split_indices = np.where(is_split, np.cumsum(is_split) - 1, -1)
    leaf_values = np.array([np.ravel(node["value"]) for node in nodes if "split" not in node])
    values = np.zeros((len(nodes), leaf_values.shape[1]))
    values[~is_split] = leaf_values * scale
    left = 2 * split_indices + 1
    column = columns[split_indices]
    return Tree(left, left + 1, column, thresholds[split_indices], missing_left[column], values)
