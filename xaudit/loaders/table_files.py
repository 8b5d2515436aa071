"""Reading of delimited text, Excel and Parquet files into raw tables."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from xaudit.data.limits import check_shape_limits
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.files import check_decompressed_size, guard_read, read_decompressed
from xaudit.loaders.raw_table import RawTable, normalize_name
from xaudit.loaders.records import (
    MAX_PREVIEW_RECORDS,
    Record,
    build_raw_table,
    count_name_matches,
    drop_blank_records,
)
from xaudit.optional import import_optional
from xaudit.validation import build_unknown_error

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_DELIMITERS = ",;\t|"
_MAX_PREVIEW_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Dialect:
    """The format options of a delimited text file.

    Attributes:
        encoding: The text encoding.
        delimiter: The field delimiter, or None to infer it.
        decimal: The decimal mark, or None to infer it.
        has_header: Whether a text file or a sheet has a header. None expects one, and refuses
            a header that looks like data.
    """

    encoding: str = "utf-8-sig"
    delimiter: str | None = None
    decimal: str | None = None
    has_header: bool | None = None


def read_raw_table(
    path: Path, sheet_name: str | None, column_names: Collection[str], dialect: Dialect
) -> RawTable:
    """Read a table. The likely `column_names` guide the choice of sheet, delimiter and header."""
    expected_names = (
        set() if dialect.has_header is False else set(map(normalize_name, column_names))
    )
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".json", ".jsonl", ".pkl", ".pickle", ".feather"):
        raise InputError(
            f"xaudit doesn't read {suffix} tables. Save {path} as CSV, xlsx or Parquet."
        )
    if suffix in (".parquet", ".pq"):
        table = _read_parquet(path)
    elif suffix in WORKBOOK_SUFFIXES:
        table = _read_workbook(path, sheet_name, expected_names, dialect.has_header)
    else:
        table = _read_delimited(path, expected_names, dialect)
    if not len(table.frame):
        raise InputError(f"{table.name} has a header but no rows. Add at least one row.")
    return table


def _read_parquet(path: Path) -> RawTable:
    parquet = import_optional("pyarrow.parquet", "files")
    with guard_read(path, "Parquet"):
        metadata = parquet.read_metadata(path)
        check_shape_limits((metadata.num_rows, metadata.num_columns), str(path))
        row_groups = map(metadata.row_group, range(metadata.num_row_groups))
        encoded_bytes = sum(row_group.total_byte_size for row_group in row_groups)
        # Repeated values are encoded compactly, but each needs 8 bytes in memory.
        decoded_bytes = 8 * metadata.num_rows * metadata.num_columns
        check_decompressed_size(path, max(encoded_bytes, decoded_bytes))
        frame = pd.read_parquet(path)
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    frame.index = pd.RangeIndex(1, len(frame) + 1)
    frame.columns = list(map(str, frame.columns))
    return RawTable(str(path), frame, is_typed=True)


def _read_workbook(
    path: Path, sheet_name: str | None, expected_names: set[str], has_header: bool | None
) -> RawTable:
    """Read the sheet `sheet_name`, or the visible sheet with the most expected names."""
    openpyxl = import_optional("openpyxl", "files")
    with guard_read(path, "an Excel workbook"):
        workbook = openpyxl.load_workbook(path, data_only=True)
        formula_workbook = openpyxl.load_workbook(path, data_only=False)
    if sheet_name is not None and sheet_name not in workbook.sheetnames:
        raise build_unknown_error(f"sheet of {path}:", sheet_name, workbook.sheetnames)
    if sheet_name:
        sheets = [workbook[sheet_name]]
    else:
        sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
    records_by_title = {
        sheet.title: drop_blank_records(enumerate(sheet.values, start=1)) for sheet in sheets
    }
    scores = {
        title: (count_name_matches(records[:MAX_PREVIEW_RECORDS], expected_names), bool(records))
        for title, records in records_by_title.items()
    }
    titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(titles) != 1:
        raise InputError(
            f"{path} has the sheets {format_list(titles)}. Choose one, as in {path}#SHEET."
        )
    sheet = workbook[titles[0]]
    _check_cached_results(path, sheet, formula_workbook[sheet.title])
    table = build_raw_table(str(path), records_by_title[sheet.title], expected_names, has_header)
    # Only the first cell of a merged range has a value. The others would be read as missing.
    for cell_range in sheet.merged_cells.ranges:
        if cell_range.max_row in table.frame.index:
            raise InputError(f"{path} has merged cells at {cell_range}. Unmerge and fill them.")
    return table


def _check_cached_results(path: Path, value_sheet: Any, formula_sheet: Any) -> None:
    """Reject formulas without a cached result, which only a program that evaluates them stores."""
    for row in formula_sheet.iter_rows():
        for cell in row:
            cached = value_sheet.cell(cell.row, cell.column)
            if cell.data_type == "f" and cached.value is None and cached.data_type == "n":
                raise InputError(
                    f"{path} has a formula in {cell.coordinate} with no stored result. "
                    "Open the file in a spreadsheet application and save it again."
                )


def _read_delimited(path: Path, expected_names: set[str], dialect: Dialect) -> RawTable:
    with guard_read(path, "a table"):
        content = read_decompressed(path)
    try:
        is_utf8 = codecs.lookup(dialect.encoding).name == "utf-8"
        text = content.decode("utf-8-sig" if is_utf8 else dialect.encoding)  # skips a BOM
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} isn't {dialect.encoding.removesuffix('-sig')} text ({error}). Save it as "
            "UTF-8, or specify its encoding, as in --encoding cp1252 or --encoding utf-16."
        ) from error
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    delimiter = dialect.delimiter or _infer_delimiter(path, text, expected_names)
    preview = _parse_preview(path, text, delimiter)
    column_count = max((len(record) for _, record in preview), default=0)
    check_shape_limits((text.count("\n") - 1, column_count), str(path))  # before the slow parse
    records = drop_blank_records(_iter_records(path, text, delimiter))
    return build_raw_table(str(path), records, expected_names, dialect.has_header, delimiter)


def _iter_records(path: Path, text: str, delimiter: str, strict: bool = True) -> Iterator[Record]:
    """Parse records. Without `strict`, a stray quote merges the following lines into one cell."""
    # Leading spaces may belong to a category, unless they precede an opening quote.
    is_padded = re.search(rf'{re.escape(delimiter)} +"(?!")', text[:10_000]) is not None
    stream = StringIO(text, newline="")
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=is_padded, strict=strict)
    line = 1
    try:
        for record in reader:
            yield line, record
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line} has a stray quote ({error}). Enclose the whole cell in quotes, "
            "and double the quotes inside it."
        ) from error


def _parse_preview(path: Path, text: str, delimiter: str) -> list[Record]:
    """Parse the first records, tolerating stray quotes."""
    records = _iter_records(path, text[:_MAX_PREVIEW_CHARACTERS], delimiter, strict=False)
    return drop_blank_records(islice(records, MAX_PREVIEW_RECORDS))


def _infer_delimiter(path: Path, text: str, expected_names: set[str]) -> str:
    """Choose the delimiter with the most expected names, then the most uniform record length."""
    scores = {}
    for delimiter in _DELIMITERS:
        records = _parse_preview(path, text, delimiter)
        length_counts = Counter(len(record) for _, record in records if len(record) > 1)
        uniformity = max(length_counts.values(), default=0) / (len(records) or 1)
        scores[delimiter] = (count_name_matches(records, expected_names), uniformity)
    best_score = max(scores.values())
    delimiters = [delimiter for delimiter, score in scores.items() if score == best_score]
    if len(delimiters) > 1 and best_score[1] > 0:
        raise InputError(
            f"The delimiter of {path} could be any of {format_list(delimiters)}. "
            "Specify it with --delimiter."
        )
    return delimiters[0]
