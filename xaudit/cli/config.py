"""Default values of options from a TOML file. The command line takes precedence."""

import tomllib
from pathlib import Path
from typing import Any

import typer

from xaudit.cli.terminal import exit_on_error
from xaudit.errors import InputError
from xaudit.validation import build_unknown_error

_TABLE_NAMES = ("limits", "options", "features", "rosenfeld")  # no option can express these
_PATH_OPTIONS = ("out", "to", "plot", "train", "background", "attributions")


def load_config(context: typer.Context, path: Path | None) -> Path | None:
    """Store the file's options in `context.default_map` and its tables in `context.meta`."""
    if path is not None:
        with exit_on_error():
            context.default_map = _read_defaults(context, path)
    return path


def _read_defaults(context: Any, path: Path) -> dict[str, str | list[str]]:
    try:
        config = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"Can't read {path} as TOML: {error}.") from error
    # All commands share one file, and each ignores the options of the others.
    options_by_name = {
        option.opts[0].removeprefix("--"): option
        for command in context.parent.command.commands.values()
        for option in command.params
        if option.opts[0].startswith("--") and option.name != "config"
    }
    defaults: dict[str, str | list[str]] = {}
    for name, value in config.items():
        if name in _TABLE_NAMES and isinstance(value, dict):
            context.meta[name] = value
            continue
        option = options_by_name.get(name.replace("_", "-"))
        if option is None:
            raise build_unknown_error(f"option in {path}:", name, [*options_by_name, *_TABLE_NAMES])
        if isinstance(value, dict) or (isinstance(value, list) and not option.multiple):
            expected = "a list" if option.multiple else "one value"
            raise InputError(f"In {path}, {name} must be {expected}, not {value!r}.")
        # Strings get the same validation as command-line arguments.
        items = list(map(str, value if isinstance(value, list) else [value]))
        if name in _PATH_OPTIONS:
            items = [str(path.parent / item) for item in items]
        defaults[option.name] = items if option.multiple else items[0]
    return defaults
