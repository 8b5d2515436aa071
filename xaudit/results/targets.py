"""Conversion of explanations whose rows have different targets to one target."""

from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.results.explanation import SUMMARY_KINDS, Explanation
from xaudit.results.interactions import negate_rows

# The sum of a binary model's two outputs, by scale name. Two logits have no constant sum.
_OUTPUT_SUMS = {"probability": 1, "log-odds": 0, "decision score": 0}


def list_targets(*explanations: Explanation) -> list[Any]:
    """List the distinct targets in increasing order, so that a positive class is the last."""
    # Continuations differ between rows, but their log-probabilities are one quantity.
    classified = [item for item in explanations if item.target_token_ids is None]
    targets = [item.target.tolist() for item in classified if item.target is not None]
    return sorted(set().union(*targets), key=lambda label: (isinstance(label, str), label))


def is_antisymmetric(explanation: Explanation) -> bool:
    """Return whether there are two classes, and the values of one are the other's negated."""
    return (
        explanation.task == "binary"
        and explanation.scale_name in _OUTPUT_SUMS
        and explanation.meaning != "importance"
        and explanation.kind in ("attribution", "proxy")
    )


def orient_to_target[E: Explanation](explanation: E, target: Any) -> E:
    """Express all rows of an antisymmetric explanation toward the class `target`."""
    assert explanation.target is not None
    is_other = np.array([label != target for label in explanation.target.tolist()], dtype=bool)
    output_sum = _OUTPUT_SUMS[explanation.scale_name or ""]
    outputs: dict[str, Any] = {
        name: np.where(is_other, output_sum - value, value)
        for name in ("prediction", "base_values")
        if (value := getattr(explanation, name)) is not None
    }
    values = explanation.values.copy()
    values[is_other] *= -1
    outputs["interaction_values"] = negate_rows(explanation.interaction_values, is_other)
    return replace(explanation, values=values, target=np.full(len(values), target), **outputs)


def select_target[E: Explanation](explanation: E, target: Any = None) -> E:
    """Convert an explanation to one whose rows all explain the same target.

    Args:
        explanation: Any explanation.
        target: One of its rows' targets. By default the only one, or the greater of two classes.

    Returns:
        All rows of an antisymmetric explanation; otherwise the rows that explain `target`.

    Raises:
        InputError: If no row explains `target`, or if rows must be dropped and it is None.
    """
    targets = list_targets(explanation)
    if target is not None and target not in targets:
        raise InputError(
            f"target is {target!r}, but the rows explain {format_list(targets) or 'no class'}. "
            "Pass that target to xaudit.explain instead."
        )
    if len(targets) < 2 or explanation.kind in SUMMARY_KINDS:
        return explanation
    if is_antisymmetric(explanation):
        return orient_to_target(explanation, targets[-1] if target is None else target)
    if target is None:
        raise InputError(
            f"The rows explain different targets ({format_list(targets)}), whose values can't be "
            f"combined. Pass target={targets[-1]!r} to select that target's rows, or pass it to "
            "xaudit.explain to explain it in all rows."
        )
    return explanation[explanation.target == target]
