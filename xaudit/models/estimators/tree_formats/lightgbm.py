"""The reader of LightGBM's text model."""

from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray
from xaudit.models.estimators.libraries import get_booster
from xaudit.models.estimators.tree_formats.base import (
    ParsedTrees,
    check_known_values,
    decode_bitset,
    get_dtype_categories,
    to_numeric,
)
from xaudit.models.trees.ensemble import Tree

# The fields of a tree with constant leaves. One with linear leaves has more.
TREE_FIELDS = (
    *("num_leaves", "num_cat", "split_feature", "threshold", "decision_type", "is_linear"),
    *("left_child", "right_child", "leaf_value", "cat_boundaries", "cat_threshold"),
    *("split_gain", "leaf_weight", "leaf_count", "shrinkage"),
    *("internal_value", "internal_weight", "internal_count"),
)
NO_MISSING, ZERO_IS_MISSING, NAN_IS_MISSING = range(3)


def read_lightgbm_trees(estimator: Any) -> ParsedTrees:
    """Read the trees of a fitted estimator or booster, or raise `UnsupportedFormatError`."""
    booster = get_booster(estimator)
    dump = booster.model_to_string().partition("end of trees")[0]
    trees = _parse_trees(dump.split("\nTree=")[1:], booster.num_model_per_iteration())

    def to_matrix(X: Any) -> FloatArray:
        categories = get_dtype_categories(X)
        if booster.pandas_categorical is not None:  # LightGBM recodes a frame's categories by name
            categories = dict(zip(categories, booster.pandas_categorical, strict=False))
        is_integer_array = isinstance(X, np.ndarray) and X.dtype.kind in "iu"
        return to_numeric(X, np.float32 if is_integer_array else float, categories)

    return trees, to_matrix


def _parse_trees(tree_texts: list[str], output_count: int) -> list[Tree]:
    """Parse each field of all trees at once. A tree's nodes are its splits, then its leaves."""
    trees = [
        dict(line.split("=") for line in text.splitlines() if "=" in line) for text in tree_texts
    ]
    check_known_values("tree fields", set().union(*trees), TREE_FIELDS)

    def parse_field(name: str, dtype: type = int) -> np.ndarray:
        return np.fromstring(" ".join(tree[name] for tree in trees).strip(), dtype, sep=" ")

    split_counts = parse_field("num_leaves") - 1
    node_counts = 2 * split_counts + 1
    roots = np.cumsum(node_counts) - node_counts
    node_indices = np.arange(node_counts.sum()) - roots.repeat(node_counts)
    is_split = node_indices < split_counts.repeat(node_counts)

    def expand_splits(split_values: np.ndarray, leaf_value: int = 0) -> np.ndarray:
        node_values = np.full(len(is_split), leaf_value, split_values.dtype)
        node_values[is_split] = split_values
        return node_values

    def parse_children(name: str) -> np.ndarray:
        children = parse_field(name)
        leaf_indices = split_counts.repeat(split_counts) - children - 1
        return expand_splits(np.where(children < 0, leaf_indices, children), -1)

    threshold = expand_splits(parse_field("threshold", float))
    # Bit 0 marks a categorical split, bit 1 sends missing values left, and the remaining bits
    # give the missing type.
    flags = expand_splits(parse_field("decision_type"))
    is_categorical = (flags & 1) == 1
    missing_type = flags >> 2
    check_known_values(
        "missing type", missing_type[~is_categorical].tolist(), (NO_MISSING, NAN_IS_MISSING)
    )
    check_known_values("missing type", missing_type.tolist(), range(NAN_IS_MISSING + 1))
    default_left = np.where(missing_type == NAN_IS_MISSING, flags & 2, threshold >= 0).astype(bool)
    values = np.zeros(len(is_split))
    values[~is_split] = parse_field("leaf_value", float)
    fields = (
        parse_children("left_child"),
        parse_children("right_child"),
        expand_splits(parse_field("split_feature")),
        threshold,
        ~is_categorical & default_left,
        values,
    )
    parsed = []
    for index, (tree, root, node_count) in enumerate(zip(trees, roots, node_counts, strict=True)):
        nodes = slice(root, root + node_count)
        categories = _parse_categories(tree, is_categorical[nodes], threshold[nodes])
        arrays: Any = [field[nodes] for field in fields]
        parsed.append(Tree(*arrays, output_index=index % output_count, categories=categories))  # type: ignore[misc]
    return parsed


def _parse_categories(
    tree: dict[str, str], is_categorical: BoolArray, threshold: FloatArray
) -> dict[int, Any]:
    """Return the codes that go left at each categorical node, whose threshold indexes a bitset."""
    if not is_categorical.any():
        return {}
    boundaries = np.array(tree["cat_boundaries"].split(), np.int64)
    bitsets = np.split(np.array(tree["cat_threshold"].split(), np.int64), boundaries[1:-1])
    nodes = np.flatnonzero(is_categorical).tolist()
    return {node: decode_bitset(bitsets[int(threshold[node])]) for node in nodes}
