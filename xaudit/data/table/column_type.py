"""The representation of a table column that a fitted model expects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class ColumnType:
    """The representation of one column that a model expects.

    Attributes:
        is_numeric: Whether cells are parsed as numbers.
        categories: The categories that the model was trained on, if known.
        is_categorical: Whether the model requires the pandas `category` dtype.
        missing_value: The value that replaces an empty cell.
    """

    is_numeric: bool = False
    categories: Sequence[Any] | None = None
    is_categorical: bool = False
    missing_value: Any = np.nan


NUMERIC = ColumnType(is_numeric=True)
TEXT = ColumnType()
