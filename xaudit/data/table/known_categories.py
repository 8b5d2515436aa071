"""Refusing a column none of whose values the model was trained on."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from xaudit.errors import InputError
from xaudit.formatting import format_list

_MIN_VALUE_COUNT = 2  # a single row may well have a new category


def check_known_categories(values: pd.Series, categories: Sequence[Any], subject: str) -> None:
    """Raise `InputError` if every non-missing value is unknown, as when the spelling differs.

    Args:
        values: The column, of shape (row_count,).
        categories: The categories that the model was trained on.
        subject: The column's description in the message.
    """
    present = values.dropna()
    if len(present) >= _MIN_VALUE_COUNT and len(categories) and not present.isin(categories).any():
        raise InputError(
            f"Every value of {subject} is unknown to the model: it has "
            f"{format_list(present.unique(), 5)}, but the model's categories are "
            f"{format_list(categories, 5)}. Use the categories of the training data. If these "
            "are new ones, wrap the model in a function."
        )
