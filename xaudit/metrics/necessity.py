"""Necessity and sufficiency of the top features for the predicted class.

This follows Kommiya Mothilal et al. (2021), with counterfactuals sampled from the background.
"""

import numpy as np

from xaudit.arrays import BoolArray
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.similarity import find_top_features
from xaudit.metrics.classification import predict_row_classes
from xaudit.metrics.registry import metric
from xaudit.validation import check_integer


@metric("fidelity", "higher", name="top_necessity", bounds=(0, 1))
def top_necessity(case: EvaluationCase, k: float = 0.25, draws: int = 200) -> BoolArray:
    """The indicator that resampling only the top k features can change the predicted class.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        draws: The number of baselines to sample for each row.
    """
    is_top = find_top_features(case.normalize_units(case.values), k, case.lengths)
    return _can_change_class(case, is_top, draws)


@metric("fidelity", "higher", name="top_sufficiency", bounds=(0, 1))
def top_sufficiency(case: EvaluationCase, k: float = 0.25, draws: int = 200) -> BoolArray:
    """The indicator that resampling all but the top k features never changes the predicted class.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        draws: The number of baselines to sample for each row.
    """
    is_top = find_top_features(case.normalize_units(case.values), k, case.lengths)
    return ~_can_change_class(case, ~is_top, draws)


def _can_change_class(case: EvaluationCase, is_resampled: BoolArray, draw_count: int) -> BoolArray:
    """Return whether any baseline for the `is_resampled` features changes each row's class."""
    check_integer("draws", draw_count)
    context = case.context
    task = context.task
    row_classes = predict_row_classes(task)
    baselines = context.get_game(context.resolve_scheme("contribution"), draw_count).baselines
    is_resampled = task.feature_mask.expand_to_base(is_resampled)
    can_change = []
    for row_index, row_class in enumerate(row_classes):
        indices = baselines.indices[row_index]
        rows = np.broadcast_to(task.inputs[row_index], (len(indices), *task.inputs.shape[1:]))
        is_replaced = task.feature_mask.base.expand(is_resampled[row_index], False)
        is_kept = np.broadcast_to(~is_replaced, rows.shape)
        inputs = baselines.fill_removed(rows, indices, is_kept[:, None])[:, 0]
        classes = task.model.predict_class_indices(inputs, task.model.predict(inputs))
        can_change.append((classes != row_class).any())
    return np.array(can_change)
