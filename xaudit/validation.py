"""Validation of scalar arguments, names and function signatures."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from xaudit.errors import InputError
from xaudit.formatting import format_list

MAX_LISTED_CHOICES = 60


def build_unknown_error(description: str, value: Any, choices: Iterable[Any]) -> InputError:
    """Build the error for a value that is not among the valid choices.

    Args:
        description: What the value identifies, such as "method" or "column".
        value: The value that the user passed.
        choices: The valid values.

    Returns:
        An error that suggests the closest match and lists the choices.
    """
    choices = list(choices)
    choices_by_text = {str(choice): choice for choice in choices}
    matches = get_close_matches(str(value), choices_by_text, n=1)
    hint = f" Did you mean {format_list([choices_by_text[matches[0]]])}?" if matches else ""
    remedy = (
        f"Choose from {format_list(choices, MAX_LISTED_CHOICES)}."
        if choices
        else "There are none to choose from."
    )
    return InputError(f"Unknown {description} {format_list([value])}.{hint} {remedy}")


def check_integer(name: str, value: Any, minimum: int = 1) -> None:
    """Raise `InputError` unless `value` is an integer of at least `minimum`.

    Args:
        name: Parameter name for the error message.
        value: The value to validate. Booleans are rejected.
        minimum: Smallest valid value.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Raise `InputError` unless `value` is a finite positive number.

    Args:
        name: Parameter name for the error message.
        value: The value to validate.
    """
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")


def check_non_negative(name: str, value: Any, upper_bound: float = math.inf) -> None:
    """Raise `InputError` unless `value` is a number in the interval [0, `upper_bound`).

    Args:
        name: Parameter name for the error message.
        value: The value to validate.
        upper_bound: The smallest value that is too large.
    """
    if not isinstance(value, Real) or not 0 <= float(value) < upper_bound:
        raise InputError(f"{name} must be a number in [0, {upper_bound}), not {value!r}.")


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Get a signature, even if an annotation names a type that is undefined at run time.

    Args:
        function: Any callable.

    Returns:
        The signature, with unresolved annotations as forward references.
    """
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def accepts_keyword(function: Callable[..., Any], name: str) -> bool:
    """Return whether `function` has a parameter of this name, or takes arbitrary keywords."""
    parameters = get_signature(function).parameters
    return name in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())
