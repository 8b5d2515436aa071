"""The reference that a contribution is relative to, and that replaces removed features."""

import zlib
from dataclasses import dataclass, field

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.background import CONDITIONAL_SCHEME, Background, Baselines
from xaudit.data.table.codec import TableCodec
from xaudit.validation import build_unknown_error

FIXED_SCHEME = "fixed baseline"

_CONSTANT_SCHEMES = ("mean", "zeros")
_DESCRIPTIONS = {
    "background": "the background",
    CONDITIONAL_SCHEME: "the background given the kept features",
    "typical": "the typical row",
    "mean": "the background's mean",
    "blur": "each row blurred",
    "neighbours": "neighboring values",
    "mask": "masked words",
    "deletion": "deleted words",
    "zeros": "zeros",
}


@dataclass(frozen=True)
class Reference:
    """One of a background's removal schemes, or fixed baselines. It is hashable.

    Attributes:
        description: Completes "against ..." in a reason.
        scheme: One of `Background.schemes`, `CONDITIONAL_SCHEME` or `FIXED_SCHEME`.
        values: For `FIXED_SCHEME`, baselines of shape (1 or row_count, *input_shape).
        checksum: Identifies `values`.
    """

    description: str
    scheme: str
    values: FloatArray | None = field(default=None, compare=False)
    checksum: int = 0

    @classmethod
    def from_values(cls, values: FloatArray, description: str) -> Reference:
        """Build the reference of baselines of shape (1 or row_count, *input_shape)."""
        return cls(description, FIXED_SCHEME, values, zlib.crc32(values.tobytes()))

    @classmethod
    def from_scheme(cls, background: Background, scheme: str) -> Reference:
        """Build the reference of one of `list_schemes(background)`."""
        if scheme not in list_schemes(background):
            raise build_unknown_error("removal scheme", scheme, list_schemes(background))
        if scheme in (*background.schemes, CONDITIONAL_SCHEME):
            return cls(_DESCRIPTIONS[scheme], scheme)
        values = background.mean if scheme == "mean" else np.zeros_like(background.mean)
        return cls.from_values(values[None], _DESCRIPTIONS[scheme])

    def get_baselines(self, row_count: int) -> Baselines:
        """Return each row's only draw from the fixed `values`."""
        assert self.values is not None
        if len(self.values) == 1:
            return Baselines.from_constant(self.values[0], row_count)
        return Baselines.from_rows(self.values)

    def select_rows(self, row_indices: IntArray | slice) -> Reference:
        """Return the reference of these rows."""
        if self.values is None or len(self.values) == 1:
            return self
        return self.from_values(self.values[row_indices], self.description)


def list_schemes(background: Background) -> tuple[str, ...]:
    """Return the background's removal schemes, and the constant ones if all inputs are numbers."""
    codec = background.codec
    is_numeric = codec.kind != "text"
    schemes = background.schemes
    if isinstance(codec, TableCodec):
        schemes += (CONDITIONAL_SCHEME,)
        is_numeric = all(column.kind == "number" for column in codec.columns)
    return tuple(dict.fromkeys(schemes + (_CONSTANT_SCHEMES if is_numeric else ())))
