"""Checking a table's categories against those that the model was trained on."""

from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.data.codec import InputCodec
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.column_type import ColumnType
from xaudit.data.table.columns import Column
from xaudit.data.table.known_categories import check_known_categories
from xaudit.errors import InputError


def check_table_categories(model: Any, codec: InputCodec, inputs: FloatArray, name: str) -> None:
    """Raise `InputError` if an estimator knows none of the values of a categorical column.

    Args:
        model: The user's model. Only an estimator or a booster declares categories.
        codec: The codec of `inputs`.
        inputs: Encoded rows, of shape (row_count, column_count).
        name: The parameter that they came from.
    """
    if not isinstance(codec, TableCodec) or not hasattr(model, "predict"):
        return
    if len(inputs) == 1 or not codec.is_category.any():
        return
    from xaudit.models.column_types import infer_column_types  # imports scikit-learn

    try:
        column_types = infer_column_types(model)
    except InputError:  # the model doesn't store its categories
        return
    for index, column_type in column_types.items():
        column = codec.columns[index]
        if column_type.categories and column.kind == "category":
            if _is_known_text(column, inputs[0, index], column_type):  # saves decoding the rest
                continue
            values = pd.Series(column.decode(inputs[:, index]))
            values = values[values != column_type.missing_value]
            subject = f"column {column.name!r} in {name}"
            check_known_categories(values, column_type.categories, subject)


def _is_known_text(column: Column, code: float, column_type: ColumnType) -> bool:
    """Return whether a code stands for a string that is one of the model's categories."""
    if column.levels is None or np.isnan(code) or isinstance(column_type.missing_value, str):
        return False
    level = column.levels.array[int(code)]
    return isinstance(level, str) and level in (column_type.categories or ())
