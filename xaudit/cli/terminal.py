"""Terminal output and exit codes."""

import json
import math
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import typer

from xaudit.errors import InputError


class ExitCode(IntEnum):
    """The nonzero exit codes."""

    UNMET_REQUIREMENT = 1
    INVALID_INPUT = 2
    UNEXPECTED_ERROR = 3
    INTERRUPTED = 130


# Matches a keyword argument in a library message, with a placeholder value or without a value.
_KEYWORD_ARGUMENT = re.compile(
    r"\b(limit|background|permutations|perturbations|radius|scheme|target|output|features|train|fit"
    r"|rosenfeld|processes|time_limit|time_budget|decision_threshold)s?="
    r"(True|\(X_train, y_train\)|lambda X, y, seed: model|(?=[ .,]|$))"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_text(text: object, *, stderr: bool = False) -> None:
    """Print text with control characters escaped, so that a terminal doesn't interpret them."""
    escaped = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], str(text))
    print(escaped, file=sys.stderr if stderr else sys.stdout)


def replace_keywords_with_options(text: object) -> str:
    """Replace keyword arguments in a library message, such as `time_limit=`, with options."""
    message = str(text).replace("early_stopping=False", "--no-early-stopping")
    message = message.replace("rows=True", "--rows")
    return _KEYWORD_ARGUMENT.sub(lambda match: f"--{match[1]}".replace("_", "-"), message)


def print_json(content: object) -> None:
    """Print strict JSON, in which NaN and infinity are null."""
    print(json.dumps(_to_json_value(content), indent=2, allow_nan=False))


def _to_json_value(value: Any) -> object:
    """Convert recursively. Duck typing avoids importing pandas and NumPy here."""
    if hasattr(value, "columns"):
        return _to_json_value(value.to_dict("records"))
    if hasattr(value, "tolist"):
        return _to_json_value(value.tolist())
    if hasattr(value, "items"):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_to_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Print an exception and exit with its exit code. Also usable as a decorator."""
    try:
        yield
    except InputError as error:
        print_text(f"xaudit: {replace_keywords_with_options(error)}", stderr=True)
        raise typer.Exit(ExitCode.INVALID_INPUT) from None
    except typer.Exit, BrokenPipeError:
        raise
    except Exception:
        # Python would exit with 1, which a build would interpret as a failed check.
        traceback.print_exc()
        raise typer.Exit(ExitCode.UNEXPECTED_ERROR) from None
