"""Registries of named extensions, and loading of the plugins that add to them."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Self

from xaudit.errors import InputError, format_error
from xaudit.validation import build_unknown_error

PLUGIN_GROUP = "xaudit.plugins"


@dataclass(frozen=True)
class _Entry[T]:
    """A registered value, with the module and qualified name of the code that defines it."""

    value: T
    module: str
    qualified_name: str | None

    def is_defined_in(self, packages: Iterable[str]) -> bool:
        return any(f"{self.module}.".startswith(f"{package}.") for package in packages)


class Registry[T](Mapping[str, T]):
    """A read-only mapping from unique names to values, in order of registration.

    Plugins are loaded on the first iteration or the first lookup of an unregistered name.

    Attributes:
        kind: What the values are called in error messages, such as "method".
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, _Entry[T]] = {}
        self._predicate: Callable[[T], bool] | None = None
        _ENTRY_TABLES.append(self._entries)

    def register(self, name: str, value: T, definition: Any = None) -> T:
        """Add a value under a name.

        A definition with the same module and qualified name replaces the earlier one, so that a
        notebook cell can run again. A built-in is never replaced.

        Args:
            name: The registry key.
            value: The value to register.
            definition: The function or class that implements `value`; by default `value` itself.

        Returns:
            `value`.

        Raises:
            InputError: If another definition has this name.
        """
        if not isinstance(name, str) or not name:
            raise InputError(f"A {self.kind}'s name must be a non-empty string, not {name!r}.")
        entry = _build_entry(value, value if definition is None else definition)
        existing = self._entries.get(name)
        if existing is not None and not _is_redefinition(existing, entry):
            source = "xaudit" if existing.is_defined_in(["xaudit"]) else existing.module
            raise InputError(
                f"The {self.kind} name {name!r} is already registered by {source}, and names must "
                "be unique. Choose another name."
            )
        self._entries[name] = entry
        return value

    def resolve(self, name: str) -> T:
        """Return the value registered under `name`.

        Raises:
            InputError: If there is none. The message suggests the closest name and lists the
                plugins that failed to load.
        """
        if isinstance(name, str) and name in self:
            return self[name]
        error = build_unknown_error(self.kind, name, self)
        raise InputError(" ".join([str(error), *_PLUGINS.failures]))

    def create_view(self, predicate: Callable[[T], bool]) -> Self:
        """Return a live view of the values that satisfy `predicate`; it shares this namespace."""
        view = copy(self)
        view._predicate = predicate
        return view

    def __getitem__(self, name: str) -> T:
        if name not in self._entries:
            _PLUGINS.load()
        value = self._entries[name].value
        if not self._includes(value):
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        _PLUGINS.load()
        return iter([name for name, entry in self._entries.items() if self._includes(entry.value)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Registry({self.kind!r}, {list(self)})"

    def _includes(self, value: T) -> bool:
        return self._predicate is None or self._predicate(value)


class _PluginLoader:
    """Imports the modules that entry points name, once per process."""

    def __init__(self) -> None:
        self.failures: list[str] = []
        self._is_started = False
        # Other threads wait for loading to finish; a plugin itself may read a registry.
        self._lock = threading.RLock()

    def load(self) -> None:
        with self._lock:
            # A plugin imports xaudit, so it can't be loaded while xaudit is partly imported.
            if self._is_started or _is_importing_xaudit():
                return
            self._is_started = True
            self._import_plugins()
        self._warn_of_failures()

    def _import_plugins(self) -> None:
        from importlib.metadata import entry_points

        plugins = sorted(entry_points(group=PLUGIN_GROUP), key=lambda plugin: plugin.name)
        modules = [plugin.value.partition(":")[0].strip() for plugin in plugins]
        for plugin in plugins:
            snapshot = _take_snapshot()
            try:
                import_module(plugin.module)
            except (Exception, SystemExit) as error:
                # A working plugin that this one imported won't be executed a second time.
                _restore_snapshot(snapshot, [name for name in modules if name in sys.modules])
                reason = format_error(error) if isinstance(error, Exception) else repr(error)
                self.failures.append(
                    f"The plugin {plugin.name!r} ({plugin.value}) failed to load and is disabled: "
                    f"{reason.rstrip('.')}. Upgrade or uninstall it."
                )

    def _warn_of_failures(self) -> None:
        from multiprocessing import parent_process

        if parent_process() is None:  # worker processes would repeat their parent's warning
            for failure in self.failures:
                warnings.warn(failure, RuntimeWarning, stacklevel=2)


type _Snapshot = list[dict[str, _Entry[Any]]]

_ENTRY_TABLES: list[dict[str, _Entry[Any]]] = []
_PLUGINS = _PluginLoader()


@contextmanager
def isolate_registrations() -> Iterator[None]:
    """Undo the registrations made inside the `with` block, for use in tests."""
    _PLUGINS.load()
    snapshot = _take_snapshot()
    try:
        yield
    finally:
        _restore_snapshot(snapshot)


def _build_entry[T](value: T, definition: Any) -> _Entry[T]:
    while isinstance(definition, partial):
        definition = definition.func
    module = getattr(definition, "__module__", None) or "__main__"
    return _Entry(value, module, getattr(definition, "__qualname__", None))


def _is_redefinition(existing: _Entry[Any], entry: _Entry[Any]) -> bool:
    return (
        not existing.is_defined_in(["xaudit"])
        and existing.qualified_name is not None
        and (existing.module, existing.qualified_name) == (entry.module, entry.qualified_name)
    )


def _is_importing_xaudit() -> bool:
    return any(
        frame.f_code.co_name == "<module>"
        and frame.f_globals.get("__name__", "").startswith("xaudit.")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def _take_snapshot() -> _Snapshot:
    return [dict(entries) for entries in _ENTRY_TABLES]


def _restore_snapshot(snapshot: _Snapshot, retained_packages: Iterable[str] = ()) -> None:
    """Undo later registrations, except those of built-ins and of `retained_packages`."""
    packages = ["xaudit", *retained_packages]
    for index, entries in enumerate(_ENTRY_TABLES):
        previous = snapshot[index] if index < len(snapshot) else {}  # the registry is newer
        for name, entry in list(entries.items()):
            if name in previous:
                entries[name] = previous[name]
            elif not entry.is_defined_in(packages):
                del entries[name]
