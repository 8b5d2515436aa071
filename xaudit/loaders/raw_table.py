"""A table of unparsed cells, with column lookup and notes for the user."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.validation import build_unknown_error


@dataclass
class RawTable:
    """The cells of a file, before type conversion.

    Attributes:
        name: The name of the file in messages.
        frame: The cells, indexed by line number. An empty cell is "" or null.
        delimiter: The delimiter of a text file.
        is_typed: Whether the file format stores column types, so that strings aren't numbers.
        has_header: False if the file has none, so that its columns are numbered.
        notes: Messages about the file as a whole.
        cell_warnings: The count of each affected cell value, by (header, reason).
    """

    name: str
    frame: pd.DataFrame
    delimiter: str | None = None
    is_typed: bool = False
    has_header: bool = True
    notes: list[str] = field(default_factory=list)
    cell_warnings: dict[tuple[str, str], dict[str, int]] = field(default_factory=dict)

    def add_cell_warning(self, header: str, reason: str, cell: str, count: int) -> None:
        """Record that `reason` applies to the `count` occurrences of `cell` in a column."""
        self.cell_warnings.setdefault((header, reason), {})[cell] = count

    def format_notes(self, *, include_values: bool) -> list[str]:
        """Format the notes and the cell warnings.

        Args:
            include_values: Whether to quote cell values. Notes that are saved with an audit must
                not, because audits are shared.

        Returns:
            One message per note and per warning.
        """
        messages = list(self.notes)
        for (header, reason), counts in self.cell_warnings.items():
            examples = f": {format_list(counts, 5)}" if include_values else ""
            messages.append(
                f"In {self.name}, column {header!r} has {sum(counts.values())} of "
                f"{len(self.frame)} cells {reason}{examples}."
            )
        return messages

    def find_header(self, name: Any) -> str | None:
        """Return the header that matches `name`, ignoring case and spacing, or None."""
        r_name = re.sub(r"\W", ".", str(name))  # R replaces special characters with dots
        lookup = self._headers_by_normalized_name
        matches = lookup.get(normalize_name(name)) or lookup.get(normalize_name(r_name), [])
        matches = [header for header in matches if header == str(name)] or matches
        if len(matches) > 1:
            raise InputError(
                f"{self.name} has several columns for {name!r}: {format_list(matches)}. "
                "Remove all but one."
            )
        return matches[0] if matches else None

    def require_header(self, name: str, option: str) -> str:
        """Return the header that matches `name`, or raise an error that names `option`."""
        header = self.find_header(name)
        if header is None:
            subject = f"column in {self.name}, for {option}:"
            raise build_unknown_error(subject, name, self.frame.columns)
        return header

    def require_headers(self, names: list[str]) -> list[str]:
        """Return a distinct header for each of `names`, or raise InputError."""
        matches = {name: self.find_header(name) for name in names}
        if missing_names := [name for name in names if matches[name] is None]:
            raise InputError(
                f"{self.name} lacks the columns {format_list(missing_names)}. "
                f"It has {format_list(self.frame.columns, 30)}."
            )
        headers = [header for header in matches.values() if header is not None]
        if len(set(headers)) < len(names):
            colliding = [name for name, header in matches.items() if headers.count(str(header)) > 1]
            raise InputError(
                f"{self.name} has one column that matches {format_list(colliding)}. "
                "Add a separate column for each name."
            )
        return headers

    def format_location(self, row_index: int | np.integer[Any], header: str) -> str:
        """Format the file name, line number and column of the cell at a 0-based row index."""
        unit = "line" if self.delimiter else "row"
        return f"{self.name}, {unit} {self.frame.index[row_index]}, column {header!r}"

    @cached_property
    def _headers_by_normalized_name(self) -> dict[str, list[str]]:
        headers: dict[str, list[str]] = {}
        for header in self.frame.columns:
            headers.setdefault(normalize_name(header), []).append(header)
        return headers


def normalize_name(name: Any) -> str:
    """Normalize case, spacing and Unicode, and strip a spreadsheet's leading text quote."""
    folded = unicodedata.normalize("NFKC", str(name)).casefold()
    visible = "".join(char for char in folded if unicodedata.category(char) != "Cf")
    return re.sub(r"[\s_]+", "_", visible.strip().removeprefix("'"))
