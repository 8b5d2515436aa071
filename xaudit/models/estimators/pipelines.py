"""Tracing features through a pipeline's column-wise steps, and applying those."""

import re
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from sklearn import impute, preprocessing
from sklearn.compose import ColumnTransformer
from sklearn.feature_selection import SelectorMixin
from sklearn.pipeline import Pipeline

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.codec import InputCodec
from xaudit.models.estimators import libraries

MAX_DENSE_COLUMNS = 4096  # above this, a pipeline's sparse output is faster to leave sparse

# Identified by type: a step that combines columns only in rare rows would pass an empirical test.
COLUMNWISE_TYPES = (
    impute.MissingIndicator,
    impute.SimpleImputer,
    preprocessing.Binarizer,
    preprocessing.KBinsDiscretizer,
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.OneHotEncoder,
    preprocessing.OrdinalEncoder,
    preprocessing.PowerTransformer,
    preprocessing.QuantileTransformer,
    preprocessing.RobustScaler,
    preprocessing.SplineTransformer,
    preprocessing.StandardScaler,
    preprocessing.TargetEncoder,
)


def trace_columnwise_steps(steps: list[Any], feature_ids: IntArray) -> tuple[int, IntArray]:
    """Trace features through the leading steps that transform each feature separately.

    Args:
        steps: Fitted transformers, in order.
        feature_ids: The feature of each input column, of shape (column_count,).

    Returns:
        The number of such steps, and the feature of each column that they output.
    """
    for step_index, step in enumerate(steps):
        output_ids = _trace_step(step, feature_ids)
        if output_ids is None:
            return step_index, feature_ids
        feature_ids = output_ids
    return len(steps), feature_ids


def build_transform(
    codec: InputCodec, steps: list[Any], step_count: int
) -> tuple[Callable[..., FloatArray], Callable[[FloatArray], Any]]:
    """Build the function of a pipeline's leading steps.

    Args:
        codec: Decodes the pipeline's inputs.
        steps: The transformers in order, followed by the final estimator.
        step_count: Number of leading steps.

    Returns:
        The function from encoded inputs to a (row_count, column_count) array, which takes an
        optional `dtype`, and the conversion of that array for the next step.
    """
    next_step = steps[step_count]
    column_names = libraries.get_expected_columns(
        libraries.build_pipeline(steps[step_count:])
    ).names
    step_dtype = np.float32 if libraries.uses_float32(next_step) else float

    def transform_inputs(inputs: FloatArray, dtype: type = step_dtype) -> FloatArray:
        transformed = codec.decode_for_model(inputs)
        for step in steps[:step_count]:
            transformed = step.transform(transformed)
        if _has_categorical_dtype(transformed):
            raise TypeError("The steps output a categorical dtype, which an array can't hold.")
        return to_dense_array(transformed, next_step, dtype)

    def to_step_input(transformed: FloatArray) -> Any:
        if column_names is None:
            return transformed
        return pd.DataFrame(transformed, columns=column_names, copy=False)

    return transform_inputs, to_step_input


def to_dense_array(transformed: Any, next_step: Any, dtype: type = float) -> FloatArray:
    """Copy a step's output to an array that `next_step` reads as it reads the original."""
    dense: FloatArray = np.array(to_numpy(transformed), dtype, order="C")
    if hasattr(transformed, "toarray") and libraries.get_library_name(next_step) == "xgboost":
        entries = transformed.tocoo()  # XGBoost treats implicit zeros as missing values
        dense[:] = np.nan
        dense[entries.row, entries.col] = entries.data
    return dense


def _has_categorical_dtype(data: Any) -> bool:
    return isinstance(data, pd.DataFrame) and any(
        isinstance(dtype, pd.CategoricalDtype) for dtype in data.dtypes
    )


def _trace_step(step: Any, feature_ids: IntArray) -> IntArray | None:
    """Return the feature of each output column, or None if `step` may combine features."""
    if step is None or step == "passthrough":
        return feature_ids
    if type(step) is preprocessing.FunctionTransformer:
        return feature_ids if step.func is None or isinstance(step.func, np.ufunc) else None
    if type(step) is Pipeline:
        inner_steps = [inner_step for _, inner_step in step.steps]
        step_count, output_ids = trace_columnwise_steps(inner_steps, feature_ids)
        return output_ids if step_count == len(inner_steps) else None
    if type(step) is ColumnTransformer:
        return _trace_column_transformer(step, feature_ids)
    is_selector = isinstance(step, SelectorMixin) and step.transform.__module__.startswith(
        "sklearn."
    )
    if type(step) in COLUMNWISE_TYPES or is_selector:
        return _trace_by_names(step, feature_ids)
    return None


def _trace_column_transformer(step: ColumnTransformer, feature_ids: IntArray) -> IntArray | None:
    input_indices = getattr(step, "_transformer_to_input_indices", None)
    if input_indices is None:
        return None
    output_ids = np.zeros(max(columns.stop for columns in step.output_indices_.values()), dtype=int)
    for name, transformer, _ in step.transformers_:
        columns = step.output_indices_[name]
        if columns.stop > columns.start:
            input_ids = feature_ids[input_indices[name]]
            # Every output of a transformer that reads one feature belongs to that feature.
            is_single = len(set(input_ids)) == 1
            traced_ids = input_ids[0] if is_single else _trace_step(transformer, input_ids)
            if traced_ids is None:
                return None
            output_ids[columns] = traced_ids
    return output_ids


def _trace_by_names(step: Any, feature_ids: IntArray) -> IntArray | None:
    """Trace by tagging the input names, since each output name contains its input's name."""
    clone = copy(step)
    if "feature_names_in_" in vars(clone):
        del clone.feature_names_in_
    output_names = clone.get_feature_names_out([f"<{index}>" for index in range(len(feature_ids))])
    matches = [re.search(r"<(\d+)>", name) for name in output_names]
    return feature_ids[[int(match[1]) for match in matches if match]] if all(matches) else None
