"""Removal of training and background rows from a result, before it is written to a directory."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.formatting import format_list
from xaudit.models.output_spec import CLASS_LABELS_SETTING
from xaudit.report.privacy import redact_exception_messages
from xaudit.results.audit import AuditResult
from xaudit.results.concepts import ConceptExplanation
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.results.explanation import OMITTED, Explanation, FrozenMapping
from xaudit.tasks.finalize import has_own_background

# Settings that hold names and limits. Any other collection, such as a baseline, may hold rows.
_ROW_FREE_SETTINGS = {
    *(CLASS_LABELS_SETTING, "layer", "graph", "equations", "actionable", "between", "bounds"),
    *("immutable", "ranges", "only_rise", "only_fall", "categories", "whole"),
}


def omit_from_audit(result: AuditResult) -> AuditResult:
    """Remove training rows from an audit's explanations and errors, and add a note that says so."""
    explanations = {
        label: omit_from_explanation(explanation)
        for label, explanation in result.explanations.items()
    }
    notes = result.notes
    if labels := [
        key for key, item in explanations.items() if item is not result.explanations[key]
    ]:
        notes += (
            f"Training rows were left out of the saved results of {format_list(labels)}. "
            "Pass rows=True to the audit to keep them.",
        )
    result = replace(result, explanations=FrozenMapping(explanations), notes=notes)
    return redact_exception_messages(result)


def omit_from_explanation(explanation: Explanation) -> Explanation:
    """Remove the options, examples and counterfactuals that may hold training rows.

    Returns:
        A copy without them, or `explanation` itself if it has none.
    """
    updates: dict[str, Any] = {}
    if names := [name for name, value in explanation.settings.items() if _may_be_rows(name, value)]:
        updates["settings"] = {**explanation.settings, **dict.fromkeys(names, OMITTED)}
    if isinstance(explanation, ConceptExplanation) and explanation.examples:
        updates["examples"] = ()
    # Where the background is the explained rows, the result holds them in any case.
    if isinstance(explanation, Counterfactuals) and not has_own_background(explanation):
        updates |= _omit_copied_counterfactuals(explanation)
    return replace(explanation, **updates) if updates else explanation


def _may_be_rows(name: str, value: Any) -> bool:
    is_collection = isinstance(value, Mapping | list | tuple | set | frozenset) and len(value) > 0
    is_array = bool(getattr(value, "shape", ())) or hasattr(value, "getdata")  # the latter is PIL's
    return name not in _ROW_FREE_SETTINGS and (is_collection or is_array)


def _omit_copied_counterfactuals(explanation: Counterfactuals) -> dict[str, Any]:
    """Return the fields that differ without the counterfactuals that copy from the background."""
    is_omitted = explanation.copies_background
    if is_omitted is None:
        is_omitted = np.ones(len(explanation), dtype=bool)
    if not is_omitted.any():
        return {}
    counterfactuals = list(explanation.counterfactuals)
    changes = list(explanation.changes)
    for row_index in np.flatnonzero(is_omitted):
        counterfactuals[row_index] = None
        changes[row_index] = (OMITTED,) * len(changes[row_index])
    return {"counterfactuals": tuple(counterfactuals), "changes": tuple(changes)}
