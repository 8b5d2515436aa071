"""Detection of the integer columns that a model reads as indices, whose order means nothing."""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray
from xaudit.data.table.background import TableBackground
from xaudit.errors import InputError
from xaudit.explainers.baselines import is_torch_adapter
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.random_state import create_rng

_MAX_SWEEP_VALUES = 32
_BASE_ROW_COUNT = 2
_REFERENCE_ROW_COUNT = 32
_ROUGHNESS_MARGIN = 1.05
_MIN_VARIANCE_SHARE = 0.05  # of the output's variance per feature


def find_index_columns(model: ModelAdapter, background: TableBackground) -> BoolArray:
    """Find the columns that hold indices or category codes.

    A module that takes only integers reads every column as an index. Any other model is called
    with increasing values of each integer column. The column holds indices if the output changes
    more from one value to the next than it does for any monotonic function.

    Args:
        model: The model's adapter.
        background: The rows that supply the values. The result doesn't depend on a seed.

    Returns:
        A mask of shape (column_count,).
    """
    columns = background.codec.columns
    if is_torch_adapter(model) and not model.supports(Differentiable):
        return np.ones(len(columns), dtype=bool)
    is_index = np.zeros(len(columns), dtype=bool)
    feature_mask = background.codec.feature_mask
    is_ungrouped = feature_mask.element_counts[feature_mask.feature_ids] == 1
    grids = {
        index: grid
        for index, grid in background.get_value_grids("integer").items()
        if len(grid) > 2 and columns[index].kind == "number" and is_ungrouped[index]
    }
    if not grids:
        return is_index
    rng = create_rng(0, "index columns")
    reference_inputs = background.inputs[rng.integers(len(background), size=_REFERENCE_ROW_COUNT)]
    batches = [reference_inputs]
    for index, grid in grids.items():
        values = np.sort(rng.choice(grid, min(len(grid), _MAX_SWEEP_VALUES), replace=False))
        batches.append(np.tile(reference_inputs[:_BASE_ROW_COUNT], (len(values), 1)))
        batches[-1][:, index] = values.repeat(_BASE_ROW_COUNT)
    try:
        outputs = model.predict(np.concatenate(batches))
    except InputError:  # the model rejects some combinations of values
        return is_index
    reference_outputs, *sweeps = np.split(outputs, np.cumsum([*map(len, batches)])[:-1])
    output_variance = reference_outputs.var(axis=0).sum()
    min_variance = _MIN_VARIANCE_SHARE * output_variance / feature_mask.feature_count
    for index, sweep in zip(grids, sweeps, strict=True):
        curves = sweep.reshape(-1, _BASE_ROW_COUNT, sweep.shape[1])
        is_index[index] = _is_unordered(curves, min_variance)
    return is_index


def _is_unordered(curves: FloatArray, min_variance: float) -> bool:
    """Test von Neumann's ratio of (value_count, base_row_count, output_count) outputs.

    The ratio is about 2 for values in random order, and at most n / (n - 1) for n sorted values.
    """
    value_count, base_row_count, _ = curves.shape
    squared_deviations = ((curves - curves.mean(axis=0)) ** 2).sum()
    if squared_deviations <= min_variance * value_count * base_row_count:
        return False
    ratio = (np.diff(curves, axis=0) ** 2).sum() / squared_deviations
    return bool(ratio > _ROUGHNESS_MARGIN * value_count / (value_count - 1))
