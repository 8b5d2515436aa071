"""Encoding of values as JSON nodes, with numeric arrays stored separately."""

import datetime
import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
from narwhals.dependencies import is_polars_dataframe
from PIL.Image import Image

from xaudit.arrays import get_package_name, is_tensor, to_numpy, to_pandas
from xaudit.errors import InputError
from xaudit.results.explanation import FrozenMapping
from xaudit.serialization.schema import SCHEMAS_BY_CLASS
from xaudit.spooling import iter_blocks

type TypedNode = dict[str, Node]
type Node = str | int | float | list[Node] | TypedNode | None

_MASKED_ARRAY_TYPES = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
# PIL modes that `Image.fromarray` restores. Images in other modes are converted to RGB.
_ARRAY_IMAGE_MODES = ("1", "L", "LA", "RGB", "RGBA", "I", "I;16", "F")


class Encoder:
    """Encodes the values of one archive.

    Attributes:
        arrays: The numeric arrays that the nodes refer to, by archive member name.
    """

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._is_in_settings = False

    def encode_value(self, value: Any) -> Node:
        """Encode a value recursively, and add its numeric arrays to `arrays`.

        Args:
            value: A result, or any value that docs/saved-format.md lists.

        Returns:
            A JSON-serializable node.

        Raises:
            InputError: If a value outside a result's `settings` has an unsupported type.
        """
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            value = float(value) if value.dtype.kind == "f" else value.item()
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"type": "float", "text": repr(value)}
        if isinstance(value, list):
            return self._encode_items(value)
        return (
            self._encode_record(value)
            or self._encode_collection(value)
            or self._encode_labeled(value)
            or self._encode_scalar(value)
            or self._encode_placeholder(value)
        )

    def _encode_items(self, values: Iterable[Any]) -> list[Node]:
        return [self.encode_value(value) for value in values]

    def _encode_record(self, value: object) -> TypedNode | None:
        """Encode an instance of a class in the schema; return None for any other, or a subclass."""
        schema = SCHEMAS_BY_CLASS.get(type(value))
        if schema is None:
            return None
        was_in_settings = self._is_in_settings
        field_nodes = {}
        for stored_name, attribute in schema.attributes.items():
            self._is_in_settings = was_in_settings or stored_name == "settings"
            field_nodes[stored_name] = self.encode_value(getattr(value, attribute))
        self._is_in_settings = was_in_settings
        return {"type": "record", "class": schema.stored_name, "fields": field_nodes}

    def _encode_collection(self, value: Any) -> TypedNode | None:
        """Encode a mapping, tuple, set, array, sparse matrix or image; otherwise return None."""
        if isinstance(value, Mapping):
            return {
                "type": "settings" if isinstance(value, FrozenMapping) else "mapping",
                "keys": self._encode_items(value),
                "values": self._encode_items(value.values()),
            }
        if isinstance(value, tuple | set | frozenset):
            node_type = "tuple" if isinstance(value, tuple) else "set"
            return {"type": node_type, "items": self._encode_items(value)}
        if isinstance(value, np.ndarray) or is_tensor(value):
            return self._encode_array(to_numpy(value))
        if get_package_name(value) == "scipy" and hasattr(value, "tocsr"):
            matrix = value.tocsr()
            return {
                "type": "sparse",
                "shape": self._encode_items(matrix.shape),
                "data": self._encode_array(matrix.data),
                "indices": self._encode_array(matrix.indices),
                "indptr": self._encode_array(matrix.indptr),
            }
        if isinstance(value, Image):
            image = value if value.mode in _ARRAY_IMAGE_MODES else value.convert("RGB")
            return {"type": "image", "pixels": self._encode_array(np.asarray(image))}
        return None

    def _encode_array(self, array: np.ndarray) -> TypedNode:
        if array.dtype.kind not in "biufcmM":
            return {
                "type": "array of text" if array.dtype.kind == "U" else "array of objects",
                "shape": list(array.shape),
                "items": self._encode_items(array.ravel().tolist()),
            }
        # Members are content-addressed, so the inputs that all methods share are stored once.
        digest = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
        for block in iter_blocks(array):
            digest.update(block.tobytes())
        member_name = f"arrays/{digest.hexdigest()[:24]}.npy"
        self.arrays[member_name] = array
        return {"type": "array", "file": member_name}

    def _encode_labeled(self, value: Any) -> TypedNode | None:
        """Encode a data frame, series or index; otherwise return None."""
        if is_polars_dataframe(value):
            value = to_pandas(value)
        if isinstance(value, pd.DataFrame):
            return {
                "type": "table",
                "index": self._encode_index(value.index),
                "columns": self._encode_index(value.columns),
                "cells": [self._encode_column(column) for _, column in value.items()],
            }
        if isinstance(value, pd.Series):
            return {
                "type": "series",
                "index": self._encode_index(value.index),
                "name": self.encode_value(value.name),
                "cells": self._encode_column(value),
            }
        return self._encode_index(value) if isinstance(value, pd.Index) else None

    def _encode_index(self, index: pd.Index) -> TypedNode:
        names = self._encode_items(index.names)
        if isinstance(index, pd.RangeIndex):
            return {"type": "range", "names": names, "span": [index.start, index.stop, index.step]}
        levels = map(index.get_level_values, range(index.nlevels))
        return {"type": "index", "names": names, "levels": list(map(self._encode_column, levels))}

    def _encode_column(self, column: pd.Series | pd.Index) -> TypedNode:
        dtype = column.dtype
        array = column.array
        if isinstance(dtype, np.dtype):
            return self._encode_array(column.to_numpy())
        if isinstance(array, pd.Categorical):
            return {
                "type": "categories",
                "codes": self._encode_array(array.codes),
                "categories": self._encode_index(array.categories),
                "ordered": bool(array.ordered),
            }
        if isinstance(dtype, pd.DatetimeTZDtype):
            utc = self._encode_array(pd.DatetimeIndex(column).tz_convert(None).to_numpy())
            return {"type": "zoned times", "utc": utc, "zone": _encode_time_zone(dtype.tz)}
        if isinstance(array, _MASKED_ARRAY_TYPES):
            return {
                "type": "nullable",
                "values": self._encode_array(array.to_numpy(dtype.numpy_dtype, na_value=0)),
                "missing": self._encode_array(array.isna()),
            }
        if isinstance(dtype, pd.StringDtype):
            items = array.to_numpy(object, na_value=None).tolist()
            return {"type": "strings", "items": items, "nullable": dtype.na_value is pd.NA}
        if isinstance(dtype, pd.PeriodDtype):
            items = self._encode_items(array)
            return {"type": "periods", "items": items, "frequency": array.freqstr}
        if isinstance(dtype, pd.SparseDtype):
            return self._encode_array(np.asarray(array))
        return {"type": "column", "items": self._encode_items(array)}

    def _encode_scalar(self, value: Any) -> TypedNode | None:
        """Encode a supported scalar that JSON has no type for; otherwise return None."""
        if value is pd.NA or value is pd.NaT:
            return {"type": "missing" if value is pd.NA else "missing time"}
        if isinstance(value, pd.Interval):
            endpoints = self._encode_items([value.left, value.right])
            return {"type": "interval", "ends": endpoints, "closed": value.closed}
        if isinstance(value, pd.Period):
            return {"type": "period", "ordinal": value.ordinal, "frequency": value.freqstr}
        if isinstance(value, datetime.datetime | np.datetime64):
            return {"type": "timestamp", "text": pd.Timestamp(value).isoformat()}
        if isinstance(value, datetime.timedelta | np.timedelta64):
            return {"type": "duration", "nanoseconds": pd.Timedelta(value).value}
        if isinstance(value, datetime.date | datetime.time):
            node_type = "date" if isinstance(value, datetime.date) else "time"
            return {"type": node_type, "text": value.isoformat()}
        if isinstance(value, bytes):
            return {"type": "bytes", "text": value.hex()}
        if isinstance(value, Decimal | os.PathLike):
            return {"type": "decimal" if isinstance(value, Decimal) else "path", "text": str(value)}
        return None

    def _encode_placeholder(self, value: object) -> str:
        """Encode a function or model in `settings` by its name, and reject it anywhere else."""
        name = getattr(value, "__name__", type(value).__name__)
        if self._is_in_settings:
            return f"<{name}>"
        raise InputError(
            f"A {name} can't be saved without pickle. Convert it to text, numbers or an array."
        )


def _encode_time_zone(zone: datetime.tzinfo) -> str | float:
    """Return the zone's name in the tz database, or else its UTC offset in seconds."""
    name = getattr(zone, "key", None) or getattr(zone, "zone", None)
    return name or (zone.utcoffset(None) or datetime.timedelta()).total_seconds()
