"""Formatting of result values, input values and settings as short text."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from xaudit.results.explanation import Explanation

_MAX_LISTED_ITEMS = 30


def format_result_value(value: Any) -> str:
    """Format an entry of a result table.

    Args:
        value: A scalar of any type.

    Returns:
        "yes" or "no" for a boolean, "n/a" for a missing value, and for a float three significant
        digits, or all integer digits between 1,000 and 1e9.
    """
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if pd.isna(value) is True:
        return "n/a"
    if isinstance(value, Integral) or not isinstance(value, Real):
        return str(value)
    number = round(float(value), 12) + 0.0  # adding zero converts -0.0 to 0.0
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e9 else f"{number:.3g}"


def format_input_value(value: Any) -> str:
    """Format an entry of the user's table."""
    if isinstance(value, float):
        return "missing" if math.isnan(value) else f"{value:.7g}"
    return "missing" if value is None or value is pd.NA or value is pd.NaT else str(value)


def format_setting(value: Any, list_items: bool = True) -> str:
    """Format an option's value: arrays by shape, and collections by length unless `list_items`."""
    if getattr(value, "shape", ()):
        return f"<{' × '.join(map(str, value.shape))} values>"
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        if not value:
            return "none"
        if not list_items or len(value) > _MAX_LISTED_ITEMS:
            return f"<{len(value)} items>"
        if isinstance(value, Mapping):
            return ", ".join(f"{name}: {format_setting(item)}" for name, item in value.items())
        return ", ".join(map(format_setting, value))
    if isinstance(value, bool):
        return format_result_value(value)
    if callable(value):
        return f"<{getattr(value, '__name__', type(value).__name__)}>"
    return "none" if value is None else str(value)


def describe_output(explanation: Explanation) -> str:
    """Name the quantity that `explanation` explains."""
    if explanation.scale_name or explanation.output != "raw":
        return explanation.scale_name or explanation.output
    # A decision score is log-odds for some classifiers only; an SVM's is a margin.
    return "prediction" if explanation.target is None else "decision score"
