"""Header detection and validation for the records of a delimited file or a worksheet."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.headers import find_data_cell
from xaudit.loaders.numbers import parse_number
from xaudit.loaders.raw_table import RawTable, normalize_name

type Record = tuple[int, Sequence[Any]]  # the number of its first line, and its cells

MAX_PREVIEW_RECORDS = 50  # searched for the header and the delimiter
_MAX_COMPARED_RECORDS = 200  # with the header, to tell it from data
_TOTAL_LABELS = {"total", "totals", "grand_total", "sum"}


def drop_blank_records(records: Iterable[Record]) -> list[Record]:
    """Return the records that have at least one non-blank cell."""
    return [(line, record) for line, record in records if not all(map(_is_blank, record))]


def count_name_matches(records: Sequence[Record], expected_names: set[str]) -> int:
    """Return the largest number of normalized `expected_names` that one record contains."""
    counts = (len(expected_names & set(map(normalize_name, record))) for _, record in records)
    return max(counts, default=0)


def build_raw_table(
    name: str,
    records: list[Record],
    expected_names: set[str],
    has_header: bool | None,
    delimiter: str | None = None,
) -> RawTable:
    """Find the header among non-blank `records`, and build a table of the records below it.

    If `has_header` is False, the columns are named "0", "1" and so on. If it is None, a header
    that looks like a row of data is refused.
    """
    if not records:
        raise InputError(f"{name} is empty. Pass a file with a header and at least one row.")
    notes = []
    if has_header is False:
        headers = list(map(str, range(max(_count_cells(record) for _, record in records))))
        body = records
    else:
        header_index = _find_header_index(records[:MAX_PREVIEW_RECORDS], expected_names)
        header_line, header_record = records[header_index]
        body = records[header_index + 1 :]
        if has_header is None:
            _check_header(name, records[header_index], body, expected_names)
        header_record = header_record[: _count_cells(header_record)]
        headers = ["" if cell is None else str(cell).strip() for cell in header_record]
        if header_index:
            notes.append(f"Skipped the lines above the header of {name}, line {header_line}.")
    column_count = len(headers)
    for line, record in body:
        if len(record) < column_count or not all(map(_is_blank, record[column_count:])):
            raise InputError(
                f"{name}, line {line} has {len(record)} cells, but the table has {column_count}: "
                f"{format_list(record, 3)}. Correct or delete the line."
            )
    values = np.array([record[:column_count] for _, record in body], dtype=object)
    values = values.reshape(len(body), column_count)
    frame = pd.DataFrame(values, [line for line, _ in body], headers, dtype=object)
    # A declared header of numbers may equal a row of data.
    if has_header is None or (has_header and not all(map(parse_number, headers))):
        _check_repeated_header(name, frame)
    _check_totals(name, frame)
    frame = frame.loc[:, [bool(header) for header in headers]]
    table = RawTable(name, frame, delimiter, notes=notes, has_header=has_header is not False)
    if not all(headers):
        table.notes.append(f"Ignored the columns of {name} that have no name.")
    return table


def _is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None


def _find_header_index(records: list[Record], expected_names: set[str]) -> int:
    """Find the record with the most expected names, else the first with a typical cell count."""
    cell_counts = [sum(not _is_blank(cell) for cell in record) for _, record in records]
    typical_count = Counter(reversed(cell_counts)).most_common(1)[0][0]
    min_count = max(typical_count - 1, min(typical_count, 2))
    scores = [
        (count_name_matches([record], expected_names), cell_count >= min_count)
        for record, cell_count in zip(records, cell_counts, strict=True)
    ]
    return scores.index(max(scores))


def _count_cells(record: Sequence[Any]) -> int:
    """Count the cells up to the last non-blank one."""
    return max(index for index, cell in enumerate(record) if not _is_blank(cell)) + 1


def _check_header(name: str, header: Record, body: list[Record], expected_names: set[str]) -> None:
    line, record = header
    preview = [cells for _, cells in body[:_MAX_COMPARED_RECORDS]]
    if (cell := find_data_cell(record, preview, expected_names)) is not None:
        raise InputError(
            f"{name} seems to have no header: line {line} contains {cell!r}, which looks like "
            "data. Add a line of column names, or pass --no-header. If that line is the header, "
            "pass --header."
        )


def _check_repeated_header(name: str, frame: pd.DataFrame) -> None:
    is_header = (frame.iloc[:, -1] == frame.columns[-1]) & (frame.iloc[:, 0] == frame.columns[0])
    if is_header.any():
        raise InputError(f"{name}, line {is_header.idxmax()} repeats the header. Delete the line.")


def _check_totals(name: str, frame: pd.DataFrame) -> None:
    """Reject a final line of totals, which has the shape of a data row."""
    if not len(frame):
        return
    label_index = next(index for index, cell in enumerate(frame.iloc[-1]) if not _is_blank(cell))
    column = frame.iloc[:, label_index]
    label = column.iloc[-1]
    if normalize_name(label).rstrip(":") in _TOTAL_LABELS and (column == label).sum() == 1:
        raise InputError(f"{name}, line {frame.index[-1]} is a line of totals. Delete the line.")
