"""Explaining spooled rows one block at a time, into spooled values."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any

from xaudit.results.explanation import PER_ROW, Explanation
from xaudit.spooling import RowSpool, iter_block_slices
from xaudit.tasks.task import ExplanationTask

# The other per-row fields are taken from the task, here or by `finalize_explanation`.
_TASK_FIELD_NAMES = ("target", "prediction", "data")
_SPOOLED_FIELD_NAMES = [
    item.name
    for item in fields(Explanation)
    if item.metadata == PER_ROW and item.name not in _TASK_FIELD_NAMES
]


def explain_in_blocks(
    explain: Callable[[ExplanationTask], Explanation], task: ExplanationTask
) -> Explanation:
    """Explain each row block of `task.inputs`, and concatenate the attributions.

    Any other kind of explanation may be fitted to all rows, so it is computed in one call.
    """
    spools: dict[str, RowSpool] = defaultdict(RowSpool)
    for row_slice in iter_block_slices(task.inputs):
        block = explain(task.select_rows(row_slice))
        if type(block) is not Explanation:
            return explain(task)
        for name in _SPOOLED_FIELD_NAMES:
            if (array := getattr(block, name)) is not None:
                spools[name].append(array)
    arrays: dict[str, Any] = {name: spool.to_array() for name, spool in spools.items()}
    return replace(block, target=task.target_labels, prediction=None, data=None, **arrays)
