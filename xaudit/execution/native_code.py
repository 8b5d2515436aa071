"""Finding native code that may read state which neither a hash nor an audit hook can see."""

import sys
from collections.abc import Set
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path

_CLOCK_READERS = ("now", "utcnow", "today")
_METADATA_READERS = (
    *("listdir", "scandir", "walk", "iterdir", "glob", "iglob", "rglob"),
    *("exists", "isfile", "isdir", "is_file", "is_dir", "stat", "getmtime", "getsize"),
)
# Their native code computes on its arguments, apart from the names that each is listed with.
_READERS_BY_PACKAGE: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("numpy", "scipy", "sklearn", "statsmodels", "skimage", "PIL", "numba"), ()),
    **dict.fromkeys(("shap", "shapiq", "interpret", "matplotlib", "regex", "yaml", "xaudit"), ()),
    **dict.fromkeys(("os", "posix", "nt", "genericpath", "pathlib", "glob"), _METADATA_READERS),
    "datetime": _CLOCK_READERS,
    "time": ("time", "time_ns", "localtime", "gmtime", "strftime"),
    "catboost": ("load_model",),
    "cv2": ("imread", "imreadmulti", "dnn", "VideoCapture"),
    "lightgbm": ("model_file",),
    "onnx": (),
    "onnxruntime": ("InferenceSession",),
    "pandas": ("read_hdf", "HDFStore", "read_parquet", *_CLOCK_READERS),
    "polars": tuple(
        f"{verb}_{file_format}"
        for verb in ("read", "scan")
        for file_format in ("avro", "csv", "excel", "ipc", "json", "ndjson", "parquet")
    ),
    "pyarrow": (
        *("read_csv", "read_feather", "read_json", "read_table", "open_file", "memory_map"),
        *("dataset", "ParquetDataset", "ParquetFile", "OSFile"),
    ),
    "tokenizers": ("from_file",),
    "torch": ("jit.load", "from_file", "load_library"),
    "torchvision": ("read_file", "read_image", "decode_image"),
    "xgboost": ("load_model", "model_file"),
}
_OPAQUE_STANDARD_MODULES = {"ctypes", "_ctypes", "dbm", "mmap", "multiprocessing", "shelve"}
_LIBRARY_SUFFIXES = (*EXTENSION_SUFFIXES, ".dll", ".dylib")


class NativeCodeError(Exception):
    """Raised instead of a hash that wouldn't cover what native code reads. Its text names that."""


def check_native_code(package_names: Set[str], used_names: Set[str]) -> None:
    """Raise a `NativeCodeError` if an object may read files, services or the clock in native code.

    Args:
        package_names: The top-level packages of everything that the object refers to.
        used_names: The attributes and keywords in the user's code that it refers to.
    """
    for package_name in sorted(package_names):
        if package_name in _READERS_BY_PACKAGE:
            for reader_name in _READERS_BY_PACKAGE[package_name]:
                if used_names >= set(reader_name.split(".")):
                    raise NativeCodeError(f"{package_name}'s {reader_name}")
        elif _has_native_code(package_name):
            raise NativeCodeError(f"the package {package_name}")


@cache
def _has_native_code(package_name: str) -> bool:
    if package_name in sys.stdlib_module_names:
        return package_name in _OPAQUE_STANDARD_MODULES
    try:
        spec = find_spec(package_name)
    except ImportError, ValueError:  # the module wasn't imported from a file
        return False
    if spec is None:
        return False
    directories = spec.submodule_search_locations or ()
    return (spec.origin or "").endswith(_LIBRARY_SUFFIXES) or any(
        file_name.endswith(_LIBRARY_SUFFIXES)
        for directory in directories
        for _, _, file_names in Path(directory).walk()
        for file_name in file_names
    )
