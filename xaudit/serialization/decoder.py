"""Decoding of JSON nodes to values. The meaning of a node type never changes."""

import datetime
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy
from PIL import Image

from xaudit.arrays import BoolArray
from xaudit.results.explanation import FrozenMapping
from xaudit.serialization.integrity import check_integrity
from xaudit.serialization.migrations import migrate_fields
from xaudit.serialization.schema import SCHEMAS_BY_STORED_NAME

type Column = np.ndarray | pd.api.extensions.ExtensionArray


class NewerFormatError(Exception):
    """The file uses a version, node type, class or field that this release does not support."""


class Decoder:
    """Decodes the nodes of one archive.

    Args:
        read_array: Returns the array in the archive member of a given name.
    """

    def __init__(self, read_array: Callable[[str], np.ndarray]) -> None:
        self._builders = {**_BUILDERS, "array": lambda file: read_array(file).copy()}

    def decode_node(self, node: Any) -> Any:
        """Decode a node recursively.

        Args:
            node: Parsed JSON, as specified in docs/saved-format.md.

        Returns:
            The value that it represents.
        """
        if isinstance(node, list):
            return [self.decode_node(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node["type"] == "record":
            return self._decode_record(node["class"], node["fields"])
        if node["type"] not in self._builders:
            raise NewerFormatError(f"values of type {node['type']!r}")
        arguments = {key: self.decode_node(child) for key, child in node.items() if key != "type"}
        return self._builders[node["type"]](**arguments)

    def _decode_record(self, stored_name: str, field_nodes: dict[str, Any]) -> object:
        schema = SCHEMAS_BY_STORED_NAME.get(stored_name)
        if schema is None:
            raise NewerFormatError(f"the class {stored_name!r}")
        if unknown_fields := field_nodes.keys() - schema.attributes.keys():
            raise NewerFormatError(f"the field {min(unknown_fields)!r} of {stored_name}")
        # A field that was added after the file was saved takes its default.
        arguments = {
            schema.attributes[name]: self.decode_node(node) for name, node in field_nodes.items()
        }
        record = schema.result_class(**migrate_fields(arguments))
        check_integrity(record)
        return record


def _build_object_array(shape: list[int], items: list[object]) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items)).reshape(shape)


def _build_series(index: pd.Index, name: Any, values: Column) -> pd.Series:
    return pd.Series(values, index, name=name, dtype=values.dtype)


def _build_frame(index: pd.Index, column_names: pd.Index, columns: list[Column]) -> pd.DataFrame:
    # Labels are assigned last, because duplicates would break alignment in the constructor.
    positions = pd.RangeIndex(len(index))
    series = (_build_series(positions, None, column) for column in columns)
    frame = pd.DataFrame(dict(enumerate(series)), positions)
    frame.index = index
    frame.columns = column_names
    return frame


def _build_index(names: list[Any], levels: list[Column]) -> pd.Index:
    indexes = [pd.Index(level, dtype=level.dtype, tupleize_cols=False) for level in levels]
    index = indexes[0] if len(indexes) == 1 else pd.MultiIndex.from_arrays(indexes)
    return index.set_names(names)


def _build_zoned_times(utc: np.ndarray, zone: str | float) -> Column:
    tz = zone if isinstance(zone, str) else datetime.timezone(datetime.timedelta(seconds=zone))
    return pd.DatetimeIndex(utc).tz_localize("UTC").tz_convert(tz).array


def _build_masked_array(values: np.ndarray, missing: BoolArray) -> Column:
    array = pd.array(values)
    array[missing] = pd.NA
    return array


# A node's keys are passed as keyword arguments, so these parameter names are stored names.
_BUILDERS: dict[str, Callable[..., object]] = {
    "float": lambda text: float(text),
    "tuple": lambda items: tuple(items),
    "set": lambda items: frozenset(items),
    "mapping": lambda keys, values: dict(zip(keys, values, strict=True)),
    "settings": lambda keys, values: FrozenMapping(dict(zip(keys, values, strict=True))),
    "array of text": lambda shape, items: np.array(items, dtype=str).reshape(shape),
    "array of objects": lambda shape, items: _build_object_array(shape, items),
    "sparse": lambda shape, data, indices, indptr: scipy.sparse.csr_matrix(
        (data, indices, indptr), shape
    ),
    "image": lambda pixels: Image.fromarray(pixels),
    "table": lambda index, columns, cells: _build_frame(index, columns, cells),
    "series": lambda index, name, cells: _build_series(index, name, cells),
    "index": lambda names, levels: _build_index(names, levels),
    "range": lambda names, span: pd.RangeIndex(*span, name=names[0]),
    "categories": lambda codes, categories, ordered: pd.Categorical.from_codes(
        codes, categories, ordered
    ),
    "zoned times": lambda utc, zone: _build_zoned_times(utc, zone),
    "nullable": lambda values, missing: _build_masked_array(values, missing),
    "strings": lambda items, nullable: pd.array(items, dtype="string" if nullable else "str"),
    "periods": lambda items, frequency: pd.array(items, pd.PeriodDtype(frequency)),
    "column": lambda items: pd.array(items),
    "missing": lambda: pd.NA,
    "missing time": lambda: pd.NaT,
    "interval": lambda ends, closed: pd.Interval(*ends, closed=closed),
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "timestamp": lambda text: pd.Timestamp(text),
    "duration": lambda nanoseconds: pd.Timedelta(nanoseconds),
    "date": lambda text: datetime.date.fromisoformat(text),
    "time": lambda text: datetime.time.fromisoformat(text),
    "bytes": lambda text: bytes.fromhex(text),
    "decimal": lambda text: Decimal(text),
    "path": lambda text: Path(text),
}
