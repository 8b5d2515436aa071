"""Hashing an object's content and code, with the same result in every process.

A pickle is unsuitable: it names a function without its code, and depends on padding bytes and on
the iteration order of sets.
"""

import copyreg
import dis
import gc
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, TypeAliasType
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from xaudit.arrays import is_tensor, to_numpy
from xaudit.execution.native_code import check_native_code
from xaudit.execution.shared import SharedResource, get_instance_state

INSTALL_DIRECTORIES = [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")]
_CACHE_WRAPPER_TYPE = type(cache(len))


class ContentHasher:
    """Hashes objects by content. Each `SharedResource` is hashed once, in its state at the time.

    Args:
        rejects_native_code: Whether to raise a `NativeCodeError` for an object that may read state
            outside its content in native code.
    """

    def __init__(self, *, rejects_native_code: bool = False) -> None:
        self._rejects_native_code = rejects_native_code
        self._resource_hashes: WeakKeyDictionary[SharedResource, str] = WeakKeyDictionary()

    def compute_hash(self, value: object) -> str:
        """Hash an object's content. Raise as pickling would if the state is unreadable.

        Args:
            value: Any object, including a function, class or module.

        Returns:
            32 hexadecimal digits.
        """
        traversal = _Traversal(self)
        traversal.add_value(value)
        if self._rejects_native_code:
            check_native_code(traversal.package_names, traversal.used_names)
        return traversal.digest.hexdigest()[:32]

    def get_resource_hash(self, resource: SharedResource) -> str:
        """Return a resource's hash, computing it on first use.

        Args:
            resource: An object that is hashed by its type and `get_hashed_state()`.

        Returns:
            32 hexadecimal digits.
        """
        if resource not in self._resource_hashes:
            state = (type(resource), resource.get_hashed_state())
            self._resource_hashes[resource] = self.compute_hash(state)
        return self._resource_hashes[resource]


class _Traversal:
    """A depth-first traversal of an object graph that updates one digest.

    Attributes:
        package_names: The top-level packages that define the visited objects, or that they import.
        used_names: The attributes and keywords in the visited code, which is the user's.
    """

    def __init__(self, hasher: ContentHasher) -> None:
        self.digest = hashlib.sha256()
        self.package_names: set[str] = set()
        self.used_names: set[str] = set()
        self._hasher = hasher
        self._ancestor_depths: dict[int, int] = {}  # by object id, to detect cycles

    def add_value(self, value: Any) -> None:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str):
            self._add_bytes("value", repr(value).encode(errors="backslashreplace"))
        elif isinstance(value, bytes | bytearray):
            self._add_bytes("bytes", value)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufcmMSU":
            self._add_bytes(f"{value.dtype.str}{value.shape}", value.tobytes())
        elif id(value) in self._ancestor_depths:
            self._add_bytes("cycle", str(self._ancestor_depths[id(value)]).encode())
        else:
            self._ancestor_depths[id(value)] = len(self._ancestor_depths)
            self._record_dependencies(value)
            children = self._list_children(value)
            self._add_bytes(type(value).__name__, str(len(children)).encode())
            for child in children:
                self.add_value(child)
            del self._ancestor_depths[id(value)]

    def _record_dependencies(self, value: Any) -> None:
        if type(value) in (list, tuple, dict):
            return
        module_names = [getattr(value, "__module__", None)]
        if isinstance(value, ModuleType):
            module_names = [value.__name__]
        elif isinstance(value, CodeType):
            for instruction in dis.get_instructions(value):
                if instruction.opname == "IMPORT_NAME":
                    module_names.append(instruction.argval)
                elif instruction.opname in ("LOAD_ATTR", "IMPORT_FROM"):
                    self.used_names.add(instruction.argval)
                elif instruction.opname == "LOAD_CONST" and type(instruction.argval) is tuple:
                    self.used_names.update(name for name in instruction.argval if type(name) is str)
        elif callable(value) and _get_package_version(module_names[0]):  # imported by its name
            self.used_names.add(getattr(value, "__name__", ""))
        self.package_names.update(
            name.partition(".")[0] for name in module_names if isinstance(name, str) and name
        )

    def _add_bytes(self, tag: str, content: bytes | bytearray) -> None:
        self.digest.update(f"{tag}:{len(content)}:".encode())
        self.digest.update(content)

    def _list_children(self, value: Any) -> Sequence[object]:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(map(self._hasher.compute_hash, value))
        if isinstance(value, SharedResource):
            return [self._hasher.get_resource_hash(value)]
        if isinstance(value, np.ndarray):
            names = value.dtype.names
            return [value[name] for name in names] if names else [value.shape, value.tolist()]
        if is_tensor(value):
            return [str(value.dtype), to_numpy(value)]
        if isinstance(value, pd.DataFrame):
            return [value.columns, *(column for _, column in value.items())]
        if isinstance(value, pd.Series | pd.Index):
            categories = getattr(value.dtype, "categories", None)
            return [str(value.dtype), categories, value.to_numpy(), getattr(value, "index", None)]
        if (children := _list_code_children(value)) is not None:
            return children
        if type(value).__module__.startswith("xaudit.") and hasattr(value, "__dict__"):
            return [type(value), get_instance_state(value)]
        return _list_pickled_children(value)


def _list_pickled_children(value: Any) -> list[object]:
    """List the values that pickle would rebuild `value` from."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduction: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduction, str):  # pickled by name
        return [reduction, getattr(value, "__wrapped__", None)]
    return [*reduction[:3], *(list(iterator or ()) for iterator in reduction[3:5])]


def _list_code_children(value: Any) -> list[object] | None:
    """List the values that identify a module, class or function; return None for other objects.

    Installed code is identified by name and version, and user code by its bytecode and the values
    that it reads.
    """
    match value:
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case _ if isinstance(value, _CACHE_WRAPPER_TYPE):
            return [value.__wrapped__, _list_cached_results(value)]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case CellType():
            try:
                return [value.cell_contents]
            except ValueError:  # the variable is unbound
                return []
        case ModuleType():
            return [value.__name__, _get_package_version(value.__name__)]
        case TypeAliasType():
            # A `type` statement is evaluated lazily, and may name something undefined.
            is_lazy = isinstance(value.evaluate_value, FunctionType)
            return [value.__name__, value.evaluate_value if is_lazy else value.__value__]
        case type():
            return _list_class_children(value)
        case FunctionType():
            return _list_function_children(value)
    return None


def _list_cached_results(wrapper: Any) -> list[object]:
    """List what `functools.cache` holds of a user's function, which may predate the audit."""
    if _get_package_version(getattr(wrapper, "__module__", None)):
        return []
    # The cache has no public accessor. A bounded one refers to its keys and results directly, and
    # to a dict of list nodes.
    return [
        value
        for value in gc.get_referents(wrapper)
        if not isinstance(value, type) and value is not vars(wrapper) and not _has_list_nodes(value)
    ]


def _has_list_nodes(value: object) -> bool:
    return type(value) is dict and any(
        type(node).__name__ == "_lru_list_elem" for node in value.values()
    )


def _list_class_children(cls: type) -> list[object]:
    if version := _get_package_version(cls.__module__):
        return [cls.__qualname__, cls.__module__, version]
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if callable(value) or not name.startswith(("__", "_abc"))
    }
    return [cls.__qualname__, attributes, cls.__bases__]


def _list_function_children(function: FunctionType) -> list[object]:
    code = function.__code__
    if code.co_name == "__annotate__":  # the objects that annotations name need not be hashable
        return [code]
    # __classdict__ is the raw namespace of the enclosing class, which holds unpicklable
    # descriptors and caches that depend on what the process has done so far.
    closure = [
        cell
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        if name != "__classdict__"
    ]
    # functools.wraps overwrites __module__, so the globals identify the defining module.
    if version := _get_package_version(function.__globals__.get("__name__", function.__module__)):
        return [function.__qualname__, function.__module__, version, closure]
    referenced_values = _collect_referenced_values(function, closure)
    return [
        function.__qualname__,
        closure,
        code,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        referenced_values,
        _read_environment([code, *closure, function.__defaults__, *referenced_values.values()]),
    ]


def _read_environment(values: Iterable[Any]) -> dict[str, str]:
    """Return the environment variables whose names are among these values and their constants."""
    variables = {}
    for value in values:
        if isinstance(value, str) and value.isidentifier() and value in os.environ:
            variables[value] = os.environ[value]
        elif isinstance(value, CodeType):
            variables |= _read_environment(value.co_consts)
        elif isinstance(value, CellType):
            variables |= _read_environment(_list_code_children(value) or ())
        elif type(value) is tuple:
            variables |= _read_environment(value)
    return variables


def _collect_referenced_values(function: FunctionType, closure: list[CellType]) -> dict[str, Any]:
    """Collect the globals, and the attributes of user modules at any depth, that it names."""
    names = _list_referenced_names(function.__code__)
    values = {name: function.__globals__[name] for name in names if name in function.__globals__}
    closure_values = [value for cell in closure for value in _list_code_children(cell) or ()]
    candidates = [*values.values(), *closure_values, *map(sys.modules.get, names)]
    visited_modules = set()
    while candidates:
        module = candidates.pop()
        if not isinstance(module, ModuleType) or module in visited_modules:
            continue
        visited_modules.add(module)
        if not _get_package_version(module.__name__):
            namespace = vars(module)
            attributes = {
                f"{module.__name__}.{name}": namespace[name] for name in names if name in namespace
            }
            values |= attributes
            candidates += attributes.values()
    return values


def _list_referenced_names(code: CodeType) -> list[str]:
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.update(_list_referenced_names(constant))
    return sorted(names)


@cache
def _get_package_version(module_name: str | None) -> str | None:
    """Return the version of the installed package that has this module, or None for user code."""
    package_name = (module_name or "__main__").partition(".")[0]
    if package_name in sys.stdlib_module_names:
        return sys.version
    package = sys.modules.get(package_name)
    path = Path(getattr(package, "__file__", None) or ".")
    if package_name == "xaudit" or any(map(path.is_relative_to, INSTALL_DIRECTORIES)):
        return str(getattr(package, "__version__", None) or path.stat().st_mtime)
    return None
