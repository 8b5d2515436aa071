"""Path-dependent TreeSHAP values, as each tree library computes them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.models.estimators import libraries

# Maps the estimator's input to shape (row_count, native_output_count, column_count + 1), or to
# that with the last two axes flattened. The last entry of each output is its base value.
type ContributionFunction = Callable[[Any], FloatArray]


def bind_contributions(estimator: Any) -> ContributionFunction:
    """Return a booster's own function of contributions, or shap's for scikit-learn's trees.

    Args:
        estimator: A fitted final estimator.

    Raises:
        InputError: If it isn't a tree model that the libraries support.
    """
    library_name = libraries.get_library_name(estimator)
    if library_name == "xgboost" and not libraries.is_linear_booster(estimator):
        return lambda X: _predict_xgboost_contributions(estimator, X)
    if library_name == "lightgbm":
        return lambda X: estimator.predict(X, pred_contrib=True)
    if library_name == "catboost":
        return lambda X: _predict_catboost_contributions(estimator, X)
    name = type(estimator).__name__
    has_trees = hasattr(estimator, "_predictors") or libraries.get_sklearn_trees(estimator)
    if library_name != "sklearn" or not has_trees:
        raise InputError(
            f"'tree_shap' needs a tree, a forest or a tree booster, but the final estimator is a "
            f"{name}. Use 'shap'."
        )
    members = [estimator, *np.ravel(np.array(getattr(estimator, "estimators_", []), dtype=object))]
    if any(np.any(getattr(member, "is_categorical_", None)) for member in members):
        raise InputError(
            f"'tree_shap' calls shap, which doesn't read the categorical splits of a {name}. Use "
            "'shap', which does."
        )
    return _bind_shap_contributions(estimator)


def _predict_xgboost_contributions(estimator: Any, X: Any) -> FloatArray:
    from xgboost import DMatrix

    if libraries.is_booster(estimator):
        return estimator.predict(DMatrix(X, enable_categorical=True), pred_contribs=True)
    matrix = DMatrix(
        X, missing=estimator.missing, feature_types=estimator.feature_types, enable_categorical=True
    )
    # The estimator predicts with the trees up to its best iteration; 0 selects all of them.
    iteration_count = getattr(estimator, "best_iteration", -1) + 1
    return estimator.get_booster().predict(
        matrix, pred_contribs=True, iteration_range=(0, iteration_count), validate_features=False
    )


def _predict_catboost_contributions(estimator: Any, X: Any) -> FloatArray:
    from catboost import Pool

    pool = Pool(
        X,
        cat_features=estimator.get_cat_feature_indices(),
        text_features=estimator.get_text_feature_indices(),
    )
    return estimator.get_feature_importance(pool, type="ShapValues")


def _bind_shap_contributions(estimator: Any) -> ContributionFunction:
    from shap import TreeExplainer

    explainer = TreeExplainer(estimator, feature_perturbation="tree_path_dependent")

    def predict_contributions(X: Any) -> FloatArray:
        values = np.atleast_3d(explainer.shap_values(X, check_additivity=False)).swapaxes(1, 2)
        base_values = np.reshape(explainer.expected_value, (-1, 1))
        return np.dstack([values, np.broadcast_to(base_values, (*values.shape[:2], 1))])

    return predict_contributions
