"""Conversion of a data file's label columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xaudit.data.table.column_type import NUMERIC
from xaudit.errors import InputError
from xaudit.loaders.numbers import is_missing, parse_numeric_columns
from xaudit.loaders.raw_table import RawTable
from xaudit.loaders.schema import ModelSchema
from xaudit.loaders.values import encode_labels, format_cell, infer_column_type


def read_label_columns(
    table: RawTable,
    headers: list[str],
    schema: ModelSchema,
    class_names: Sequence[str],
    decimal: str | None,
) -> np.ndarray | pd.DataFrame:
    """Read one target's labels, or a frame of several targets' numbers or 0/1 labels."""
    if len(headers) == 1:
        return _convert_labels(table, headers[0], schema, class_names, decimal)
    return pd.DataFrame(parse_numeric_columns(table, headers, decimal))[headers]


def _convert_labels(
    table: RawTable,
    header: str,
    schema: ModelSchema,
    class_names: Sequence[str],
    decimal: str | None,
) -> np.ndarray:
    """Convert a column to class labels, class indices, numbers or texts, of shape (row_count,)."""
    if schema.is_generative:
        return np.array(list(map(format_cell, table.frame[header])), dtype=object)
    if schema.classes is not None:
        class_indices = encode_labels(table, header, class_names or schema.classes)
        return np.array(schema.classes)[class_indices]
    if class_names:
        return encode_labels(table, header, class_names)
    column = table.frame[header]
    if not schema.is_regression and infer_column_type([column]) != NUMERIC:
        return encode_labels(table, header, schema.class_names or ())
    for row_index, cell in enumerate(column):
        if is_missing(cell):
            location = table.format_location(row_index, header)
            raise InputError(f"{location} has no label. Enter a label, or delete the row.")
    return parse_numeric_columns(table, [header], decimal)[header]
