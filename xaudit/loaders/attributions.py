"""Loading of precomputed attributions."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from xaudit.data.table.column_type import NUMERIC
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.arrays import ARRAY_SUFFIXES, read_array
from xaudit.loaders.datasets import Dataset, resolve_path
from xaudit.loaders.raw_table import RawTable
from xaudit.loaders.table_files import Dialect, read_raw_table
from xaudit.loaders.values import convert_columns, format_cell


def read_attributions(
    name: str, dataset: Dataset, dialect: Dialect
) -> tuple[np.ndarray | pd.DataFrame, list[str]]:
    """Read attributions that another tool computed.

    Args:
        name: The path of a table or an array file, optionally followed by `#member`.
        dataset: The dataset that the attributions explain.
        dialect: The format of a delimited text file.

    Returns:
        Attributions of shape (row_count, ...), and notes for the user.
    """
    path, member_name = resolve_path(name)
    notes: list[str] = []
    if path.suffix.lower() in ARRAY_SUFFIXES:
        values = read_array(path, member_name)
    elif isinstance(dataset.X, pd.DataFrame):
        values, notes = _read_attribution_table(path, member_name, dataset, dialect)
    else:
        raise InputError(
            f"{path} is a table, but {dataset.source.name} has no named columns to match it to. "
            "Pass an npy file."
        )
    if len(values) != len(dataset.X):
        raise InputError(
            f"{path} has {len(values)} rows, but {dataset.source.name} has {len(dataset.X)}. "
            "Pass one row of attributions per row of the data, in the same order."
        )
    return values, notes


def _read_attribution_table(
    path: Path, sheet_name: str | None, dataset: Dataset, dialect: Dialect
) -> tuple[pd.DataFrame, list[str]]:
    feature_names = list(dataset.X.columns)
    dialect = replace(dialect, has_header=True)  # attributions are matched by name
    table = read_raw_table(path, sheet_name, feature_names, dialect)
    headers = table.require_headers(feature_names)
    values = convert_columns(table, dict.fromkeys(headers, NUMERIC), dialect.decimal)
    missing_indices = np.argwhere(values.isna().to_numpy())
    if len(missing_indices):
        row_index, column_index = missing_indices[0]
        location = table.format_location(row_index, headers[column_index])
        raise InputError(f"{location} has no value. Enter 0 for a feature with no attribution.")
    values.columns = dataset.X.columns
    if extra_headers := [header for header in table.frame.columns if header not in headers]:
        table.notes.append(f"Ignored {format_list(extra_headers)} of {path}: no such feature.")
        _check_row_order(table, extra_headers, dataset.table)
    return values, table.notes


def _check_row_order(table: RawTable, id_headers: list[str], data_table: RawTable) -> None:
    """Reject a table with a column that is a permutation of the same column of `data_table`."""
    for header in id_headers:
        data_header = data_table.find_header(header)
        if data_header is None:
            continue
        ids = list(map(format_cell, table.frame[header]))
        data_ids = list(map(format_cell, data_table.frame[data_header]))
        if ids != data_ids and sorted(ids) == sorted(data_ids):
            raise InputError(
                f"By {header!r}, the rows of {table.name} are in a different order than those of "
                f"{data_table.name}. Sort both files in the same order."
            )
