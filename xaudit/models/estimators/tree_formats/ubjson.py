"""A decoder of XGBoost's Universal Binary JSON, which is several times faster than its JSON."""

from struct import Struct
from typing import Any

import numpy as np

from xaudit.models.estimators.tree_formats.base import UnsupportedFormatError

_NUMBER_FORMATS = dict(zip(b"iUIlLdD", (">b", ">B", ">h", ">i", ">q", ">f", ">d"), strict=True))
_NUMBER_STRUCTS = {marker: Struct(code) for marker, code in _NUMBER_FORMATS.items()}
_NUMBER_DTYPES = {marker: np.dtype(code) for marker, code in _NUMBER_FORMATS.items()}
_CONSTANTS = dict(zip(b"ZTF", (None, True, False), strict=True))
_OBJECT_START, _OBJECT_END, _ARRAY_START, _STRING, _ITEM_TYPE, _ITEM_COUNT = b"{}[S$#"


def decode_ubjson(data: bytes, offset: int = 0) -> tuple[Any, int]:
    """Return the value at `offset` and its end offset. A typed array is a NumPy view of `data`."""
    marker = data[offset]
    offset += 1
    if (number_struct := _NUMBER_STRUCTS.get(marker)) is not None:
        return number_struct.unpack_from(data, offset)[0], offset + number_struct.size
    if marker == _ARRAY_START:
        return _decode_array(data, offset)
    if marker == _STRING:
        return _decode_string(data, offset)
    if marker == _OBJECT_START:
        fields = {}
        while data[offset] != _OBJECT_END:
            name, offset = _decode_string(data, offset)
            fields[name], offset = decode_ubjson(data, offset)
        return fields, offset + 1
    if marker not in _CONSTANTS:
        raise UnsupportedFormatError(f"Unknown UBJSON marker {chr(marker)!r} at {offset - 1}.")
    return _CONSTANTS[marker], offset


def _decode_string(data: bytes, offset: int) -> tuple[str, int]:
    length, offset = decode_ubjson(data, offset)
    return data[offset : offset + length].decode(errors="replace"), offset + length


def _decode_array(data: bytes, offset: int) -> tuple[Any, int]:
    dtype = None
    if data[offset] == _ITEM_TYPE and data[offset + 1] in _NUMBER_DTYPES:
        dtype = _NUMBER_DTYPES[data[offset + 1]]
        offset += 2
    if data[offset] != _ITEM_COUNT:
        raise UnsupportedFormatError(f"The UBJSON array at {offset} has no item count.")
    count, offset = decode_ubjson(data, offset + 1)
    if dtype is not None:
        return np.frombuffer(data, dtype, count, offset), offset + count * dtype.itemsize
    items = []
    for _ in range(count):
        item, offset = decode_ubjson(data, offset)
        items.append(item)
    return items, offset
