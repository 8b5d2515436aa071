"""Telling a header from a first row of data, and naming the columns of a file without a header."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.numbers import is_missing, parse_number
from xaudit.loaders.raw_table import RawTable, normalize_name
from xaudit.loaders.values import format_cell

_MIN_SENTENCE_WORDS = 3


def find_data_cell(
    record: Sequence[Any], body: Sequence[Sequence[Any]], expected_names: set[str]
) -> str | None:
    """Return a cell that suggests that `record` is a row of data, or None if it is a header.

    Args:
        record: The presumed header.
        body: The first records below it.
        expected_names: Normalized names of columns that the model or the options mention.
    """
    cells = {index: format_cell(cell).strip() for index, cell in enumerate(record)}
    cells = {index: cell for index, cell in cells.items() if cell}
    matches = [cell for cell in cells.values() if normalize_name(cell) in expected_names]
    if not all(map(parse_number, matches)) or len(matches) > max(1, len(cells) / 2):
        return None
    columns = {
        index: [format_cell(row[index]).strip() for row in body if index < len(row)]
        for index in cells
    }
    numbers = {index: cell for index, cell in cells.items() if cell.isdecimal()}
    is_numbered = list(numbers.values()) == list(map(str, range(len(numbers))))
    is_repeated = all(cell in columns[index] for index, cell in numbers.items())
    if is_numbered and len(numbers) >= min(2, len(cells)) and not is_repeated:  # pandas' default
        cells = {index: cell for index, cell in cells.items() if index not in numbers}
    name_count = sum(_is_name_of_numbers(cell, columns[index]) for index, cell in cells.items())
    if name_count > len(cells) / 2 and not any(map(parse_number, cells.values())):
        return None  # another name may then look like a value, as "Na" does
    for index, cell in cells.items():
        if _resembles_values(cell, columns[index]):
            return cell
    # Free text has no pattern to match, but a column's name is rarely a sentence.
    if len(record) == 1 and len(cells.get(0, "").split()) >= _MIN_SENTENCE_WORDS:
        return cells[0]
    return None


def name_input_columns(
    table: RawTable, input_names: Sequence[str], other_names: Collection[str]
) -> RawTable:
    """Give the numbered columns of a table without a header the model's names, in order.

    Args:
        table: A table whose columns are named "0", "1" and so on.
        input_names: The model's column names.
        other_names: The columns that aren't inputs.
    """
    headers = [header for header in table.frame.columns if header not in other_names]
    if len(headers) != len(input_names):
        raise InputError(
            f"{table.name} has no header and {len(headers)} input columns, but the model takes "
            f"{len(input_names)}. Pass the index of the label column to --label, and that of any "
            "other column to --drop."
        )
    if conflicts := [name for name in input_names if name in other_names]:
        raise InputError(
            f"{table.name} has no header, so {format_list(conflicts)} could be a column index or "
            "one of the model's column names. Add a line of column names."
        )
    frame = table.frame.rename(columns=dict(zip(headers, input_names, strict=True)))
    note = f"{table.name} has no header, so it was read as {format_list(input_names)}, in order."
    return replace(table, frame=frame, notes=[*table.notes, note])


def _is_name_of_numbers(cell: str, column: list[str]) -> bool:
    """Return whether `cell` is a word, no missing value, above a column of only numbers."""
    is_word = any(map(str.isalpha, cell)) and not is_missing(cell)
    return is_word and bool(column) and all(map(parse_number, column))


def _resembles_values(cell: str, column: list[str]) -> bool:
    """Return whether `cell` is a number, a missing value, or like another value of its column."""
    if parse_number(cell) or is_missing(cell):
        return True
    return _mask_digits(cell) in map(_mask_digits, column)  # a category, a date or an identifier


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text)
