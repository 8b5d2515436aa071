"""Imports of optional dependencies."""

from importlib import import_module
from typing import Any

from xaudit.errors import InputError


def import_optional(module_name: str, extra: str) -> Any:
    """Import an optional dependency, or raise `InputError` with its installation command.

    Args:
        module_name: Absolute name of the module.
        extra: The package extra that installs it.

    Returns:
        The module.
    """
    try:
        return import_module(module_name)
    except ModuleNotFoundError as error:
        command = "make alibi" if extra == "alibi" else f'pip install ".[{extra}]"'
        raise InputError(
            f"This needs {error.name}, which is not installed. In a clone of xaudit, run: {command}"
        ) from error
