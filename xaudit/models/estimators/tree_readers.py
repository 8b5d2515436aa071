"""Conversion of an estimator's trees to a `TreeEnsemble`, by the reader of its library."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xaudit.arrays import FloatArray
from xaudit.models.estimators.libraries import get_library_name
from xaudit.models.estimators.tree_formats.base import ParsedTrees, UnsupportedFormatError
from xaudit.models.estimators.tree_formats.catboost import read_catboost_trees
from xaudit.models.estimators.tree_formats.lightgbm import read_lightgbm_trees
from xaudit.models.estimators.tree_formats.sklearn import read_sklearn_trees
from xaudit.models.estimators.tree_formats.xgboost import read_xgboost_trees
from xaudit.models.trees.ensemble import TreeEnsemble

READERS: dict[str, Callable[[Any], ParsedTrees]] = {
    "sklearn": read_sklearn_trees,
    "xgboost": read_xgboost_trees,
    "lightgbm": read_lightgbm_trees,
    "catboost": read_catboost_trees,
}


def read_tree_ensemble(
    estimator: Any,
    to_estimator_input: Callable[[FloatArray], Any],
    output_count: int,
    scale: float = 1,
) -> TreeEnsemble | None:
    """Convert an estimator's trees to flat arrays.

    Args:
        estimator: A fitted final estimator.
        to_estimator_input: Converts a split's transformed inputs to the estimator's input.
        output_count: Number of output columns of the estimator's adapter.
        scale: A factor of all leaf values.

    Returns:
        The trees without their intercept. None if the estimator is not a sum of trees, or has a
        field, split type or category encoding that its reader doesn't know.
    """
    read_trees = READERS.get(get_library_name(estimator) or "")
    if read_trees is None:
        return None
    try:
        trees, to_matrix = read_trees(estimator)
    except UnsupportedFormatError:
        return None
    if not trees:
        return None
    if scale != 1:
        trees = [replace(tree, value=scale * tree.value) for tree in trees]
    has_single_output = all(
        tree.value.size == len(tree.left) and not tree.output_index for tree in trees
    )
    is_margin = has_single_output and output_count == 2
    return TreeEnsemble(trees, lambda inputs: to_matrix(to_estimator_input(inputs)), is_margin)
