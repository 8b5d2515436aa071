"""Checking that a decoded result has the structure that its readers rely on.

The zip's checksums don't cover a file that was edited and packed again.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import pandas as pd

from xaudit.results.audit import AuditResult
from xaudit.results.explanation import PER_ROW, Explanation
from xaudit.serialization.schema import NEWER_COLUMNS, REQUIRED_COLUMNS, REQUIRED_SETTINGS

_VERDICTS = ("pass", "fail", "inconclusive", "not_run")


def check_integrity(record: object) -> None:
    """Raise `ValueError` if an audit or an explanation is structurally invalid."""
    if isinstance(record, AuditResult):
        _check_audit(record)
    elif isinstance(record, Explanation):
        _check_explanation(record)


def _check_audit(audit: AuditResult) -> None:
    for name, (other_columns, numeric_columns) in REQUIRED_COLUMNS.items():
        table = getattr(audit, name)
        _check_type(name, table, pd.DataFrame)
        if table.columns.isin(NEWER_COLUMNS.get(name, "").split()).any():
            numeric_columns += f" {NEWER_COLUMNS[name]}"
        for column in f"{other_columns} {numeric_columns}".split():
            if (count := list(table.columns).count(column)) != 1:
                raise ValueError(f"the table {name} has {count} columns named {column!r}")
        for column in numeric_columns.split():
            if table[column].dropna().map(lambda value: isinstance(value, str)).any():
                raise ValueError(f"the column {column!r} of the table {name} holds text")
    if unknown_verdicts := set(audit.verdicts.verdict).difference(_VERDICTS):
        raise ValueError(f"the table verdicts has the verdict {unknown_verdicts.pop()!r}")
    _check_type("explanations", audit.explanations, Mapping)
    for label, explanation in audit.explanations.items():
        _check_type(f"the explanation {label!r}", explanation, Explanation)
        if label not in set(audit.verdicts.method):
            raise ValueError(f"the table verdicts lacks the method {label!r}")
    _check_type("notes", audit.notes, tuple)
    for note in audit.notes:
        _check_type("a note", note, str)
    _check_type("metadata", audit.metadata, Mapping)
    _check_type("settings", audit.settings, Mapping)
    for name, expected_type in REQUIRED_SETTINGS.items():
        _check_type(f"the setting {name!r}", audit.settings.get(name), expected_type)


def _check_explanation(explanation: Explanation) -> None:
    for field in fields(explanation):
        value = getattr(explanation, field.name)
        if field.name == "data" and explanation.data_kind == "composite" and value is not None:
            value = value[next(iter(explanation.layout["inputs"]))]
        if field.metadata == PER_ROW and value is not None and not isinstance(value, Mapping):
            row_count = value.shape[0] if hasattr(value, "shape") else len(value)
            if row_count != len(explanation):
                raise ValueError(
                    f"{field.name} has {row_count} rows, but values has {len(explanation)}"
                )


def _check_type(name: str, value: Any, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise ValueError(f"{name} is a {type(value).__name__}, not a {expected_type.__name__}")
