"""The input schema of a fitted model, used to convert cells to the types it was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xaudit.data.table.column_type import ColumnType


@dataclass(frozen=True)
class ModelSchema:
    """The inputs and outputs that a model declares. None means unknown.

    Attributes:
        column_names: The names of the input columns, in order.
        column_count: The number of input columns.
        column_types: The known column types, by column index.
        default_type: The type of the columns that are not in `column_types`.
        classes: The class labels.
        class_names: Display names, for a model whose classes are output indices.
        is_regression: Whether the model is known to be a regressor.
        is_text_model: Whether each input is one string.
        is_generative: Whether it is a language model, so that labels are continuations.
    """

    column_names: Sequence[str] | None = None
    column_count: int | None = None
    column_types: dict[int, ColumnType] = field(default_factory=dict)
    default_type: ColumnType | None = None
    classes: Sequence[Any] | None = None
    class_names: Sequence[str] | None = None
    is_regression: bool = False
    is_text_model: bool = False
    is_generative: bool = False
