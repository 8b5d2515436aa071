"""Formatting of lists and counts for messages."""

from collections.abc import Iterable
from typing import Any


def format_list(items: Iterable[Any], max_items: int = 8) -> str:
    """Format values as a comma-separated list.

    Args:
        items: Values to format with `repr`. NumPy scalars are shown as Python scalars.
        max_items: Number of values after which the list is truncated.

    Returns:
        Text such as "'a', 'b' and 3 more".
    """
    texts = [repr(item.item() if hasattr(item, "item") else item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun.

    Args:
        count: Number of items.
        noun: Singular form of a noun whose plural adds an "s".

    Returns:
        Text such as "1 row" or "3 rows".
    """
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
