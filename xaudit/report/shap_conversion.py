"""Conversion of an explanation to the input of shap's plots."""

from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import to_numpy
from xaudit.report.formatting import format_input_value
from xaudit.results.explanation import Explanation
from xaudit.results.input_columns import get_feature_columns
from xaudit.results.targets import select_target

_GROUP_PLACEHOLDER = "(group)"


def convert_to_shap(explanation: Explanation, target: Any = None) -> Any:
    """Implement `Explanation.to_shap`."""
    import shap

    explanation = select_target(explanation, target)
    base_values = explanation.base_values
    is_additive = explanation.meaning == "contribution" and explanation.prediction is not None
    if base_values is None and is_additive:
        base_values = explanation.prediction - explanation.flat.sum(axis=1)
    return shap.Explanation(
        values=explanation.values.copy(),
        base_values=None if base_values is None else base_values.copy(),
        data=_convert_inputs(explanation),
        feature_names=[str(name) for name in explanation.feature_names],
    )


def _convert_inputs(explanation: Explanation) -> np.ndarray | None:
    """Return the inputs in the shape of the values, or None if they have no such form."""
    if explanation.data_kind == "composite":
        return None
    if explanation.data_kind != "table":
        inputs = to_numpy(explanation.data)
        return inputs.copy() if inputs.shape == explanation.values.shape else None
    columns = get_feature_columns(explanation)
    if not columns:
        return None
    placeholders = np.full(len(explanation), _GROUP_PLACEHOLDER, dtype=object)
    return np.column_stack(
        [
            _convert_column(columns[index]) if index in columns else placeholders
            for index in range(len(explanation.feature_names))
        ]
    )


def _convert_column(column: pd.Series) -> np.ndarray:
    """Convert to floats or to strings only, since shap sorts each column."""
    column = column.infer_objects()
    if column.dtype.kind in "iufb":
        return column.to_numpy(float, na_value=np.nan)
    return np.array(list(map(format_input_value, column)), dtype=object)
