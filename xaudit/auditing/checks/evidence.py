"""The plain arrays from which a check decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from xaudit.auditing.statistics import ScoreSample


@dataclass(frozen=True, eq=False)
class Evidence:
    """The measurements of one check on a range of rows. It refers to no model or explainer.

    A field's type determines how row blocks are joined:

    - An array, `ScoreSample` or nested `Evidence` has rows on its first axis, and is concatenated.
    - A mapping is joined key by key.
    - A field that is None in any block is None in the result.
    - Any other value, such as a number, string or tuple, is independent of the rows.

    The first field has one entry per row, or is a mapping of such values.
    """

    @property
    def row_count(self) -> int:
        value = getattr(self, fields(self)[0].name)
        if isinstance(value, Mapping):
            value = next(iter(value.values()))
        return value.row_count if isinstance(value, Evidence) else len(value)

    @classmethod
    def concatenate(cls, blocks: Sequence[Self]) -> Self:
        """Join the evidence of consecutive row blocks."""
        if len(blocks) == 1:
            return blocks[0]
        joined_fields = {
            field.name: _join_values([getattr(block, field.name) for block in blocks])
            for field in fields(blocks[0])
        }
        return replace(blocks[0], **joined_fields)


def _join_values(values: list[Any]) -> Any:
    if any(value is None for value in values):
        return None
    match values[0]:
        case np.ndarray():
            return np.concatenate(values)
        case ScoreSample() | Evidence():
            return type(values[0]).concatenate(values)
        case Mapping():
            return {key: _join_values([value[key] for value in values]) for key in values[0]}
    return values[0]
