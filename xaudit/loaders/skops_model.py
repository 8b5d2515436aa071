"""Loading of skops files. Only the types of standard pipelines are trusted by default."""

import gc
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from xaudit.errors import InputError
from xaudit.optional import import_optional

# skops distrusts these types because prediction doesn't bounds-check their node and feature
# indices. `_has_valid_trees` validates the indices after loading.
_TREE_TYPES = {
    "sklearn.tree._tree.Tree",
    "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor",
}
_DEFAULT_TRUSTED_TYPES = {
    "collections.OrderedDict",
    "numpy.dtype",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.metrics._scorer._PassthroughScorer",
    "sklearn.model_selection._split.KFold",
    "sklearn.model_selection._split.StratifiedKFold",
    "sklearn.neural_network._stochastic_optimizers.AdamOptimizer",
    "sklearn.neural_network._stochastic_optimizers.SGDOptimizer",
    "lightgbm.basic.Booster",
    "lightgbm.sklearn.LGBMClassifier",
    "lightgbm.sklearn.LGBMRegressor",
    "xgboost.core.Booster",
    "xgboost.sklearn.XGBClassifier",
    "xgboost.sklearn.XGBRegressor",
}
_TREE_ESTIMATOR_MODULES = (
    "sklearn.tree",
    "sklearn.ensemble._forest",
    "sklearn.ensemble._gb",
    "sklearn.ensemble._hist",
)


def load_skops(path: Path, trusted_types: Sequence[str]) -> Any:
    """Load a skops file that contains only default types and `trusted_types`."""
    skops = import_optional("skops.io", "files")
    types = skops.get_untrusted_types(file=path)
    untrusted_types = sorted(set(types) - _DEFAULT_TRUSTED_TYPES - _TREE_TYPES - set(trusted_types))
    if untrusted_types:
        raise InputError(
            f"{path} references code that would run when the model is loaded or called. If you "
            f"trust that code, add: {' '.join(f'--trust {name}' for name in untrusted_types)}"
        )
    model = skops.load(path, trusted=types)
    if not _has_valid_trees(model):
        raise InputError(
            f"{path} is corrupt: a tree has a node or feature index that is out of bounds. "
            "Save the model again."
        )
    return model


def _has_valid_trees(model: Any) -> bool:
    """Validate every tree in the object graph against the feature count of its estimators."""
    stack = [(model, np.inf)]
    visited = set()
    while stack:
        obj, feature_count = stack.pop()
        key = (id(obj), feature_count)
        if key in visited or isinstance(obj, type | ModuleType | FunctionType):
            continue
        visited.add(key)
        module_name = type(obj).__module__
        if module_name.startswith(_TREE_ESTIMATOR_MODULES):
            feature_count = min(feature_count, getattr(obj, "n_features_in_", feature_count))
        if f"{module_name}.{type(obj).__name__}" not in _TREE_TYPES:
            is_object_array = isinstance(obj, np.ndarray) and obj.dtype == object
            referents = obj.flat if is_object_array else gc.get_referents(obj)
            stack += [(referent, feature_count) for referent in referents]
        elif not _is_valid_tree(obj, feature_count):
            return False
    return True


def _is_valid_tree(tree: Any, feature_count: float) -> bool:
    """Return whether all indices are in bounds and every child node follows its parent."""
    if hasattr(tree, "children_left"):
        if not 0 < tree.node_count <= tree.capacity:
            return False
        children = np.array([tree.children_left, tree.children_right])
        feature_indices = tree.feature
        is_split = tree.children_left != -1
    else:
        nodes = tree.nodes
        children = np.array([nodes["left"], nodes["right"]])
        feature_indices = nodes["feature_idx"]
        is_split = nodes["is_leaf"] == 0
        bitset_indices = nodes["bitset_idx"][is_split & (nodes["is_categorical"] != 0)]
        if not len(nodes) or (bitset_indices >= len(tree.raw_left_cat_bitsets)).any():
            return False
    children = children[:, is_split]
    is_valid_child = (children > np.flatnonzero(is_split)) & (children < len(is_split))
    is_valid_feature = (feature_indices >= 0) & (feature_indices < feature_count)
    return bool(is_valid_child.all() and is_valid_feature[is_split].all())
