"""Formatting of table values, changes and conditions."""

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, is_different
from xaudit.data.codec import InputCodec
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.columns import Column

_REDUNDANT_SUFFIXES = {"number": ".0", "date": " 00:00:00", "category": ""}


def format_values(column: Column, codes: FloatArray) -> list[str]:
    """Format values at full precision, because rounding could cross a decision boundary.

    Args:
        column: The column's encoding.
        codes: Encoded values of shape (row_count,).

    Returns:
        One string per value.
    """
    values = np.asarray(column.decode(codes), dtype=None if column.kind == "number" else object)
    texts = ["missing" if pd.isna(value) else str(value) for value in values]
    return [text.removesuffix(_REDUNDANT_SUFFIXES[column.kind]) for text in texts]


def format_changes(codec: InputCodec, inputs: FloatArray, counterfactuals: FloatArray) -> list[str]:
    """Format the differences between paired rows.

    Args:
        codec: The codec that encoded the rows.
        inputs: Flattened encoded rows of shape (row_count, element_count).
        counterfactuals: The changed rows, of the same shape.

    Returns:
        One string per pair, such as "duration 36 → 24; savings none → some". For data other than
        tables, it gives the number of changed elements.
    """
    is_changed = is_different(inputs, counterfactuals)
    if not isinstance(codec, TableCodec):
        return [f"{count} of {inputs.shape[1]} values change" for count in is_changed.sum(axis=1)]
    changes_by_row: list[list[str]] = [[] for _ in inputs]
    for name in codec.user_element_names:
        column_index = codec.column_names.index(name)
        row_indices = np.flatnonzero(is_changed[:, column_index])
        if not len(row_indices):
            continue
        column = codec.columns[column_index]
        old_texts = format_values(column, inputs[row_indices, column_index])
        new_texts = format_values(column, counterfactuals[row_indices, column_index])
        for row_index, old_text, new_text in zip(row_indices, old_texts, new_texts, strict=True):
            changes_by_row[row_index].append(f"{name} {old_text} → {new_text}")
    return ["; ".join(changes) or "no change" for changes in changes_by_row]


def format_condition(column: Column, value: float, low: float | None, high: float | None) -> str:
    """Format a condition on one column.

    Args:
        column: The column's encoding.
        value: The encoded value that the column must equal if a bound is None.
        low: Exclusive lower bound; may be -inf.
        high: Inclusive upper bound; may be inf.

    Returns:
        Text such as "12 < duration ≤ 24" or "savings = none".
    """
    if low is None or high is None:
        return f"{column.name} = {format_values(column, np.array([value]))[0]}"
    if column.kind == "number":
        column = Column(column.name, "number", np.dtype(float))
    low_text, high_text = (format_values(column, np.array([bound]))[0] for bound in (low, high))
    if high == np.inf:
        return f"{column.name} > {low_text}"
    if low == -np.inf:
        return f"{column.name} ≤ {high_text}"
    return f"{low_text} < {column.name} ≤ {high_text}"
