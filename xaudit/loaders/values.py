"""Conversion of raw cells to the values and dtypes that a model was trained on."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray
from xaudit.data.table.column_type import NUMERIC, TEXT, ColumnType
from xaudit.data.table.known_categories import check_known_categories
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.numbers import is_missing, parse_number, parse_numeric_columns
from xaudit.loaders.raw_table import RawTable, normalize_name


def infer_column_type(columns: Sequence[pd.Series], is_typed: bool = False) -> ColumnType:
    """Infer the type of a column that the model doesn't declare, from its cells in all files."""
    if any(isinstance(column.dtype, pd.CategoricalDtype) for column in columns):
        return TEXT
    counts = pd.concat([column.astype(object) for column in columns]).value_counts()
    is_present = np.array([not is_missing(cell) for cell in counts.index], dtype=bool)
    if not is_present.any():  # there is no evidence that "None" is a missing number
        return TEXT
    counts = counts[is_present]
    strings = [cell.strip() for cell in counts.index if isinstance(cell, str)]
    if any(is_typed or re.fullmatch(r"0\d+", text) for text in strings):  # 007 is an identifier
        return TEXT
    # A mostly numeric column is numeric, so that a typo is reported instead of making it text.
    numeric_count = sum(count for cell, count in counts.items() if parse_number(cell))
    return NUMERIC if numeric_count >= counts.sum() / 2 else TEXT


def convert_columns(
    table: RawTable, column_types: Mapping[str, ColumnType], decimal: str | None
) -> pd.DataFrame:
    """Convert the columns in `column_types`, and add warnings for changed or unknown cells."""
    numeric_headers = [header for header in column_types if column_types[header].is_numeric]
    numeric_columns = parse_numeric_columns(table, numeric_headers, decimal)
    columns = {}
    for header, column_type in column_types.items():
        if column_type.is_numeric:
            column = pd.Series(numeric_columns[header])
        else:
            column = pd.Series(_convert_categories(table, header, column_type))
        if str(column_type.missing_value) != "nan" and column.isna().any():
            column = column.astype(object).where(column.notna(), column_type.missing_value)
            if column_type.is_numeric:
                column = column.infer_objects()
        columns[header] = column
    return pd.DataFrame(columns)


def encode_labels(table: RawTable, header: str, classes: Sequence[Any]) -> IntArray:
    """Convert a label column to indices into `classes`, of shape (row_count,)."""
    codes, unique_cells = pd.factorize(table.frame[header], use_na_sentinel=False)
    matcher = CategoryMatcher(classes)
    index_by_label = {label: index for index, label in enumerate(classes)}
    class_indices = []
    for code, cell in enumerate(unique_cells):
        label = matcher.find_category(cell)
        if label is None:
            raise InputError(
                f"{table.format_location(np.argmax(codes == code), header)} contains "
                f"{format_cell(cell)!r}, but the model's classes are "
                f"{format_list(classes) or 'only numbered'}. Correct the label, or list the "
                "classes in the model's order with --classes."
            )
        class_indices.append(index_by_label[label])
    return np.array(class_indices)[codes]


def format_cell(cell: Any) -> str:
    """Convert a cell to text. Spreadsheets store 7 as 7.0 and an empty cell as null."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if pd.isna(cell) is True else str(cell)


class CategoryMatcher:
    """Matches cells to known categories: exactly, or else by normalized text or numeric value.

    Args:
        categories: The known categories or class labels.
    """

    def __init__(self, categories: Sequence[Any]) -> None:
        self._by_text = {format_cell(category): category for category in categories}
        self._by_number = {
            category: category for category in categories if not isinstance(category, str)
        }
        self._by_normalized_text: dict[str, list[Any]] = {}
        for text, category in self._by_text.items():
            self._by_normalized_text.setdefault(normalize_name(text), []).append(category)

    def find_category(self, cell: Any) -> Any:
        """Return the category that matches `cell`, or None if there is no unique match."""
        text = format_cell(cell)
        if text in self._by_text:
            return self._by_text[text]
        # "none" may be the category "None", but "NA" is more likely missing than the category "Na".
        if text.strip() == "NA":
            return None
        matches = self._by_normalized_text.get(normalize_name(text))
        if not matches:
            numbers = set(parse_number(cell).values())
            matches = [self._by_number[number] for number in numbers if number in self._by_number]
        return matches[0] if len(matches) == 1 else None


def _convert_categories(
    table: RawTable, header: str, column_type: ColumnType
) -> pd.Series | pd.Categorical:
    """Convert a non-numeric column."""
    column = table.frame[header].reset_index(drop=True)
    codes, unique_cells = pd.factorize(column)
    counts = np.bincount(codes + 1)[1:]  # null cells have code -1
    if column_type.categories is None:
        if not any(isinstance(cell, str) for cell in unique_cells) or column.dtype == "category":
            return column.infer_objects()  # preserve the types that Parquet and xlsx store
        values = [text if text.strip() else np.nan for text in map(format_cell, unique_cells)]
        # It is unknown whether the model was trained with or without the spaces.
        reason = "with leading or trailing spaces, which are passed to the model"
        for value, count in zip(values, counts, strict=True):
            if isinstance(value, str) and value != value.strip():
                table.add_cell_warning(header, reason, value, count)
    else:
        categories = list(column_type.categories)
        if isinstance(column_type.missing_value, str):
            categories.append(column_type.missing_value)
        values = _match_categories(table, header, list(unique_cells), counts, categories)
    converted = pd.Series(np.array([*values, np.nan], dtype=object)[codes]).infer_objects()
    if column_type.categories is not None:
        present = converted[converted != column_type.missing_value]
        subject = f"column {header!r} in {table.name}"
        check_known_categories(present, column_type.categories, subject)
    if not column_type.is_categorical:
        return converted
    # Boosters treat an unknown category as missing.
    is_known = converted.isin(column_type.categories)
    return pd.Categorical(converted.where(is_known), column_type.categories)


def _match_categories(
    table: RawTable, header: str, unique_cells: list[Any], counts: IntArray, categories: list[Any]
) -> list[Any]:
    """Return the value for each unique cell, and add a warning for each inexact match."""
    matcher = CategoryMatcher(categories)
    is_numeric = not any(isinstance(category, str) for category in categories)
    values = []
    for cell, count in zip(unique_cells, counts, strict=True):
        text = format_cell(cell)
        value = matcher.find_category(cell)
        reason = None
        if value is not None:
            if isinstance(value, str) and value != text:
                reason = "matched to a category with different case or spacing"
        elif not text.strip():
            value = np.nan
        elif is_missing(cell) and cell != "?":
            value = np.nan
            reason = "read as missing"
        else:
            candidates = set(parse_number(cell).values()) if is_numeric else {text}
            if len(candidates) != 1:
                location = table.format_location(np.argmax(table.frame[header] == cell), header)
                raise InputError(
                    f"{location} contains {cell!r}, but the model's categories for that column "
                    f"are {format_list(categories)}. Correct the cell."
                )
            value = candidates.pop()
            reason = "unknown to the model"
        if reason:
            table.add_cell_warning(header, reason, text, count)
        values.append(value)
    return values
