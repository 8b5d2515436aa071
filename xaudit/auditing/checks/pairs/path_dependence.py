"""Recognize path-dependent interaction values, which no removal scheme reproduces."""

import numpy as np

from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.explainers.adapters.wrapping import wrap
from xaudit.models.capabilities import find_linked_trees, find_tree_ensemble

_MAX_RELATIVE_ERROR = 1e-3  # boosters compute in single precision
_PROBE_ROW_COUNT = 2


@memoize
def has_path_dependent_pairs(case: EvaluationCase) -> bool:
    """Return whether every row's matrix is that of path-dependent TreeSHAP for the model."""
    model = case.context.task.model
    if find_tree_ensemble(model) is None and find_linked_trees(model) is None:
        return False
    # TreeSHAP's interactions are slow, and the first rows already exclude most other methods.
    return all(_match_rows(case, rows) for rows in (slice(_PROBE_ROW_COUNT), slice(None)))


def _match_rows(case: EvaluationCase, row_slice: slice) -> bool:
    from shap import TreeExplainer

    explainer = wrap(TreeExplainer, final_estimator=True, interactions=True)
    try:
        expected = explainer(case.context.task.select_rows(row_slice)).interaction_values
    except Exception:  # shap raises several types for a model that it can't read
        return False
    actual = case.explanation.interaction_values
    assert actual is not None
    assert expected is not None
    errors = np.linalg.norm(actual[row_slice] - expected, axis=(1, 2))
    return bool((errors <= _MAX_RELATIVE_ERROR * np.linalg.norm(expected, axis=(1, 2))).all())
