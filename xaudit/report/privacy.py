"""Removal of what could identify a row or a machine from the text of a report without rows."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Number
from typing import Any

import numpy as np

from xaudit.auditing.verdicts import MIN_ROWS
from xaudit.report.wording import list_user_names, map_prose
from xaudit.results.audit import AuditResult

_PATH_OPTIONS = ("model", "data", "train", "background", "attributions", "fit", "methods")
_HUB_NAME = re.compile(r"\w[\w-]*/[\w.-]+")
_ABSOLUTE_DIRECTORY = re.compile(
    r"""(?:(?<![^\s'"(\[=,])(?:~?/|\\\\)|\b[A-Za-z]:[\\/])(?:[^\s/\\'"]+[/\\]+)+"""
)
# `format_error` prefixes a third-party exception's message, which may quote a row, with its type.
_EXCEPTION_MESSAGE = re.compile(
    r"(\b\w*(?:Error|Exception|Warning)|(?:^|(?<=explanation\. )|(?<=: )|(?<=\())\w+): .*",
    re.DOTALL,
)
_QUOTED_TEXT = re.compile(r"""(?<!\w)(['"])(.*?)\1(?!\w)""")
_GROUP_COLUMNS = {"subgroups": ["group"], "logic": ["group"], "gaps": ["highest", "lowest"]}


def redact_result(result: AuditResult) -> AuditResult:
    """Remove directories, exception messages and the labels of small groups from an audit.

    The explanations keep their rows, so the report must show only aggregates of them.
    """
    result = redact_exception_messages(_redact_small_groups(result))
    return _redact_paths(_redact_quoted_values(result))


def _redact_paths(result: AuditResult) -> AuditResult:
    """Reduce the command's paths, and any absolute path, to file names."""
    command = result.settings.get("command", {})
    directories = set()
    for name in _PATH_OPTIONS:
        value = command.get(name, [])
        for path in map(str, value if isinstance(value, list | tuple) else [value]):
            is_hub_name = name == "model" and "model" not in result.settings.get("files", {})
            if not (is_hub_name and _HUB_NAME.fullmatch(path)):
                directories.update(re.findall(r"^.*[/\\]", path.rstrip("/\\")))
    # Loaders normalize the paths that they name in notes.
    directories |= {os.path.join(os.path.normpath(directory), "") for directory in directories}
    # The command's directories may contain spaces, which end a match of `_ABSOLUTE_DIRECTORY`.
    patterns = [rf"(?<![^\s'\"(]){re.escape(path)}(?=\S)" for path in directories]
    pattern = "|".join([*sorted(patterns, key=len, reverse=True), _ABSOLUTE_DIRECTORY.pattern])

    def redact_text(text: str) -> str:
        return re.sub(pattern, "", text)

    def redact_setting(value: Any) -> Any:
        if isinstance(value, str | os.PathLike):
            return redact_text(str(value))
        if isinstance(value, Mapping):
            return {name: redact_setting(item) for name, item in value.items()}
        if isinstance(value, list | tuple | set | frozenset):
            return list(map(redact_setting, value))
        if value is None or isinstance(value, Number | np.generic) or callable(value):
            return value
        return value if getattr(value, "shape", ()) else f"<{type(value).__name__}>"

    explanations = {
        label: replace(explanation, settings=redact_setting(explanation.settings))
        for label, explanation in result.explanations.items()
    }
    result = replace(result, settings=redact_setting(result.settings), explanations=explanations)
    return map_prose(result, redact_text)


def redact_exception_messages(result: AuditResult) -> AuditResult:
    """Remove the messages of third-party exceptions from the reasons for errors."""
    replacement = r"\1. Its message is omitted, as it may quote a row."
    return _map_error_texts(result, lambda text: _EXCEPTION_MESSAGE.sub(replacement, text))


def _redact_quoted_values(result: AuditResult) -> AuditResult:
    """Remove quoted values other than names from the reasons for errors."""
    names = list_user_names(result) | {
        *result.randomization_curves.layer,
        result.settings.get("task"),
    }
    names |= {*result.challengers.challenger, *result.black_box.scorer}

    def redact_text(text: str) -> str:
        return _QUOTED_TEXT.sub(lambda match: match[0] if match[2] in names else "…", text)

    return _map_error_texts(result, redact_text)


def _map_error_texts(result: AuditResult, transform: Callable[[str], str]) -> AuditResult:
    details = result.rosenfeld_details
    error_texts = {
        *result.verdicts.reason[result.verdicts.verdict == "not_run"],
        *result.black_box.reason[result.black_box.verdict == "not_run"],
        *result.not_scored.reason,
        *details.note[details.value.isna()],
    }
    return map_prose(result, lambda text: transform(text) if text in error_texts else text)


def _redact_small_groups(result: AuditResult) -> AuditResult:
    """Replace the label of each group with fewer than `MIN_ROWS` audited rows by a number."""
    if "group" not in result.rows:
        return result
    counts = result.rows.group.astype(str).value_counts(sort=False)
    aliases = {
        label: f"small group {index + 1}"
        for index, label in enumerate(counts.index[counts < MIN_ROWS])
    }
    if not aliases:
        return result
    tables: dict[str, Any] = {
        name: getattr(result, name).replace(dict.fromkeys(columns, aliases))
        for name, columns in _GROUP_COLUMNS.items()
    }
    # All labels are alternatives, so that a small group's label isn't matched in a longer one.
    labels = "|".join(map(re.escape, sorted(counts.index, key=len, reverse=True)))

    def redact_match(match: re.Match[str]) -> str:
        return f"rows in {aliases[match[1]]}" if match[1] in aliases else match[0]

    return map_prose(
        replace(result, **tables),
        lambda text: re.sub(rf"rows in group ({labels})(?=[ ,])", redact_match, text),
    )
