"""Changes to dummy columns, which move from one level of their variable to another."""

from collections.abc import Sequence

import numpy as np

from xaudit.arrays import FloatArray, IntArray, is_different
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.table.dummies import DummyBlock


def merge_dummy_features(feature_mask: FeatureMask, blocks: Sequence[DummyBlock]) -> FeatureMask:
    """Return the mask in which each block lies in one feature, named after its first member."""
    if not blocks:
        return feature_mask
    feature_ids: IntArray = feature_mask.feature_ids
    for block in blocks:
        member_ids = feature_ids[block.column_indices]
        feature_ids = np.where(np.isin(feature_ids, member_ids), member_ids.min(), feature_ids)
    retained_ids, feature_ids = np.unique(feature_ids, return_inverse=True)
    return FeatureMask.from_ids(feature_ids, [feature_mask.names[index] for index in retained_ids])


def project_block(
    block: DummyBlock,
    inputs: FloatArray,
    candidates: FloatArray,
    bounds: tuple[FloatArray, FloatArray],
) -> FloatArray:
    """Select the allowed level that is nearest to each candidate.

    Args:
        block: The dummy columns.
        inputs: The rows, of shape (row_count, column_count).
        candidates: One candidate per row, of the same shape. Its dummies may be fractions.
        bounds: The lower and upper bounds, of the same shape.

    Returns:
        Values of shape (row_count, dummy_count); the row's own if no level is allowed.
    """
    originals, values, low, high = (
        array[:, block.column_indices] for array in (inputs, candidates, *bounds)
    )
    is_unchanged = ~is_different(originals, values).any(axis=1)
    is_unchanged &= ~((originals < low) | (originals > high)).any(axis=1)
    values = np.nan_to_num(values).clip(0, 1)
    # A dummy that is switched on takes precedence over one that was merely left on.
    scores = values + ((values > 0.5) & (originals != 1))
    must_be_one = low > 0
    forced_counts = must_be_one.sum(axis=1, keepdims=True)
    is_allowed = (high >= 1) & (forced_counts == must_be_one)
    is_current = originals == 1
    if not block.is_complete:
        is_current = np.column_stack([is_current, ~is_current.any(axis=1)])
        scores = np.column_stack([scores, 1 - values.sum(axis=1)])
        is_allowed = np.column_stack([is_allowed, forced_counts == 0])
    # The row's own level wins a tie, as when the candidate's level isn't allowed.
    scores += 1e-9 * is_current
    levels = np.where(is_allowed, scores, -np.inf).argmax(axis=1)
    is_retained = is_unchanged | ~is_allowed.any(axis=1) | np.isnan(originals).any(axis=1)
    return np.where(is_retained[:, None], originals, block.patterns[levels])


def compute_switch_gradients(
    block: DummyBlock, inputs: FloatArray, gradients: FloatArray, high: FloatArray
) -> FloatArray:
    """Convert gradients to the gain of the best change of level, per unit of distance.

    Args:
        block: The dummy columns.
        inputs: The rows, of shape (row_count, column_count).
        gradients: Gradients of the score to increase, of the same shape.
        high: The upper bounds, of the same shape.

    Returns:
        Shape (row_count, dummy_count); zero except at the one dummy that should change.
    """
    originals, slopes, high = (
        array[:, block.column_indices] for array in (inputs, gradients, high)
    )
    is_on = originals == 1
    current_slopes = (slopes * is_on).sum(axis=1, keepdims=True)
    gains = (slopes - current_slopes) / (1 + is_on.any(axis=1, keepdims=True))
    gains = np.where(is_on, 0 if block.is_complete else -slopes, gains * (high >= 1))
    is_best = np.arange(gains.shape[1]) == gains.argmax(axis=1)[:, None]
    return np.where(is_on, -1, 1) * is_best * gains.clip(min=0)
