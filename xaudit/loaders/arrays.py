"""Reading of npy and npz files."""

from pathlib import Path

import numpy as np

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.files import guard_read
from xaudit.validation import build_unknown_error

ARRAY_SUFFIXES = (".npy", ".npz")


def read_array(path: Path, array_name: str | None = None, exclude: str | None = None) -> np.ndarray:
    """Read an npy file, or from an npz file `array_name` or the only array other than `exclude`."""
    with guard_read(path, "a NumPy array of numbers or text"), path.open("rb") as stream:
        content = np.load(stream, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return content
        names = [name for name in content.files if name != exclude]
        if array_name is None and len(names) != 1:
            raise InputError(
                f"{path} contains {len(names)} arrays ({format_list(names)}), but one is expected. "
                f"Select an array, as in {path}#NAME."
            )
        if array_name is not None and array_name not in content.files:
            raise build_unknown_error(f"array of {path}:", array_name, content.files)
        return content[array_name or names[0]]
