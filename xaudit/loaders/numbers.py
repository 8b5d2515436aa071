"""Parsing of locale-formatted numbers. A table has one decimal mark, inferred from its cells."""

import re
from collections.abc import Callable, Iterable
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from xaudit.errors import InputError
from xaudit.loaders.raw_table import RawTable

type Candidates = dict[str, float]  # the value of a cell under each decimal mark that parses it
type Predicate = Callable[[Candidates], bool]

_MISSING_MARKERS = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "?"}
_BOOLEANS = {"true": True, "false": False}

# {0} is the thousands separator and {1} is the decimal mark.
_NUMBER = r"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{0} '’]\d{{3}})+|\d+)(?:[{1}]\d*)?|[{1}]\d+)(?:e[-+]?\d+)?"
_PATTERN_BY_MARK = {
    ".": re.compile(_NUMBER.format(",", ".")),
    ",": re.compile(_NUMBER.format(".", ",")),
}


def parse_number(cell: Any) -> Candidates:
    """Parse a cell with each decimal mark. The result is empty if the cell is not a number."""
    if not isinstance(cell, str):
        is_number = isinstance(cell, Number | np.bool_)
        return dict.fromkeys(".,", float(cell)) if is_number else {}
    text = " ".join(cell.split()).lower().replace("−", "-")
    if text in _BOOLEANS:
        return dict.fromkeys(".,", float(_BOOLEANS[text]))
    return {
        mark: float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", "."))
        for mark, pattern in _PATTERN_BY_MARK.items()
        if pattern.fullmatch(text)
    }


def is_missing(cell: Any) -> bool:
    """Return whether a cell is null, blank or a missing-value marker such as "N/A"."""
    if isinstance(cell, str):
        return cell.strip().lower() in _MISSING_MARKERS
    return pd.isna(cell) is True


def parse_numeric_columns(
    table: RawTable, headers: Iterable[str], decimal: str | None
) -> dict[str, np.ndarray]:
    """Parse columns into arrays of shape (row_count,). Infer the mark if `decimal` is None."""
    columns = {header: table.frame[header] for header in headers}
    factorized = {
        header: pd.factorize(column)
        for header, column in columns.items()
        if column.dtype.kind == "O"
    }
    parsed = {
        header: [None if is_missing(cell) else parse_number(cell) for cell in unique_cells]
        for header, (_, unique_cells) in factorized.items()
    }

    def find_cell(predicate: Predicate) -> str | None:
        """Describe the location and content of the first cell that satisfies `predicate`."""
        for header, candidates_by_code in parsed.items():
            for code, candidates in enumerate(candidates_by_code):
                if candidates is not None and predicate(candidates):
                    codes, unique_cells = factorized[header]
                    location = table.format_location(np.argmax(codes == code), header)
                    return f"{location} contains {unique_cells[code]!r}"
        return None

    if invalid_cell := find_cell(lambda candidates: not candidates):
        raise InputError(
            f"{invalid_cell}, but a number is expected. Correct or clear the cell, or pass the "
            "column to --category if it contains text."
        )
    mark = decimal or _infer_decimal_mark(find_cell, table.delimiter)
    if invalid_cell := find_cell(lambda candidates: mark not in candidates):
        raise InputError(
            f"{invalid_cell}, but the decimal mark is {mark!r}. Use one decimal mark throughout."
        )
    arrays = {header: column.to_numpy() for header, column in columns.items()}
    for header, (codes, unique_cells) in factorized.items():
        unique_values = [
            np.nan if candidates is None else candidates[mark] for candidates in parsed[header]
        ]
        values = np.array([*unique_values, np.nan])[codes]  # null cells have code -1
        if np.all(np.abs(values) < 2**53) and np.all(values % 1 == 0):
            is_boolean = all(str(cell).strip().lower() in _BOOLEANS for cell in unique_cells)
            values = values.astype(bool if is_boolean else np.int64)
        arrays[header] = values
    return arrays


def _infer_decimal_mark(find_cell: Callable[[Predicate], str | None], delimiter: str | None) -> str:
    """Infer the decimal mark from the cells that parse with only one mark."""
    point_cell = find_cell(lambda candidates: set(candidates) == {"."})
    comma_cell = find_cell(lambda candidates: set(candidates) == {","})
    if point_cell and comma_cell:
        raise InputError(f"{point_cell}, but {comma_cell}. Use one decimal mark throughout.")
    if point_cell or comma_cell:
        return "." if point_cell else ","

    def is_ambiguous(candidates: Candidates) -> bool:
        """Flag 1,234 in every table, and 1.234 only in a table delimited by semicolons."""
        if delimiter == ";":
            return candidates["."] != candidates[","]
        return abs(candidates["."]) > abs(candidates[","])

    if ambiguous_cell := find_cell(is_ambiguous):
        raise InputError(
            f"{ambiguous_cell}, where the separator could be a decimal mark or a thousands "
            "separator. Specify the decimal mark: --decimal , or --decimal ."
        )
    return "."
