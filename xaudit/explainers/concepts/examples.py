"""Conversion of the user's `concepts` to encoded examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, subsample_rows, to_numpy
from xaudit.errors import InputError
from xaudit.tasks.task import ExplanationTask

MIN_EXAMPLES = 10


@dataclass(frozen=True)
class Concept:
    """The training rows of one concept's probe.

    Attributes:
        examples: Encoded rows that have the concept.
        counterexamples: Encoded rows that don't; None for the rows that all concepts share.
    """

    examples: FloatArray
    counterexamples: FloatArray | None = None


def resolve_concepts(task: ExplanationTask, concepts: Any) -> dict[Any, Concept]:
    """Validate and encode a mapping from names to examples or to conditions on the background."""
    if not isinstance(concepts, Mapping) or not concepts:
        actual = "empty" if isinstance(concepts, Mapping) else f"a {type(concepts).__name__}"
        raise InputError(
            f"concepts is {'None' if concepts is None else actual}. Pass concepts= as "
            "{name: examples}, with at least one concept."
        )
    _check_row_count("The background", len(task.background), "rows")
    return {
        name: _resolve_concept(task, f"Concept {name!r}", definition)
        for name, definition in concepts.items()
    }


def _check_row_count(subject: str, row_count: int, description: str) -> None:
    if row_count < MIN_EXAMPLES:
        raise InputError(
            f"{subject} has too few {description}: {row_count}. A probe needs at least "
            f"{MIN_EXAMPLES}, and 30 or more is better."
        )


def _resolve_concept(task: ExplanationTask, subject: str, definition: Any) -> Concept:
    if callable(definition) or (isinstance(definition, str) and task.codec.kind == "table"):
        is_match = _evaluate_condition(task, subject, definition)
        examples = task.background.inputs[is_match]
        counterexamples = task.background.inputs[~is_match]
        _check_row_count(subject, len(examples), "background rows that meet its condition")
        _check_row_count(
            subject, len(counterexamples), "background rows that don't meet its condition"
        )
        return Concept(subsample_rows(examples), subsample_rows(counterexamples))
    if len(getattr(definition, "shape", ())) == 1 and to_numpy(definition).dtype == bool:
        raise InputError(
            f"{subject} is a mask, but examples or a condition were expected. Pass the rows "
            "themselves, or a function from rows to a mask."
        )
    examples = task.codec.encode(definition, subject)
    _check_row_count(subject, len(examples), "examples")
    return Concept(subsample_rows(examples))


def _evaluate_condition(task: ExplanationTask, subject: str, condition: Any) -> BoolArray:
    """Apply a function or a pandas expression to the background; shape (background_count,)."""
    inputs = task.background.inputs
    try:
        if callable(condition):
            is_match = to_numpy(condition(task.codec.decode(inputs)))
        else:
            frame = pd.DataFrame(inputs, columns=task.codec.element_names)
            is_match = to_numpy(frame.eval(condition))
    except Exception as error:
        raise InputError(
            f"{subject} has a condition that fails on the background: "
            f"{type(error).__name__}: {error}"
        ) from error
    if is_match.dtype != bool or is_match.shape != (len(inputs),):
        raise InputError(
            f"{subject} has a condition that gives {is_match.dtype} of shape {is_match.shape}. "
            f"It must give True or False for each of the {len(inputs)} background rows."
        )
    return is_match
