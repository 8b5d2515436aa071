"""The calls that probes make to a model, and the rounding error of their outputs."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.models.outputs import call_checked, is_representable


def call_unconverted(model: ModelAdapter, batch: FloatArray) -> FloatArray:
    """Return one call's outputs without deriving log-odds, which would amplify their rounding."""
    return call_checked(model.call_uncached, model.codec.impute_removed(batch))


def try_call(model: ModelAdapter, batch: FloatArray) -> FloatArray | None:
    """Do as `call_unconverted` does, but return None if the model rejects `batch`."""
    try:
        return call_unconverted(model, batch)
    except InputError:
        return None


def estimate_rounding(model: ModelAdapter, outputs: FloatArray) -> float:
    """Bound the rounding error of outputs, from the lowest precision that represents them."""
    magnitude = np.abs(outputs).max(keepdims=True).ravel()
    relative_error = 16 * float(np.finfo(np.float32).eps)
    if is_representable(outputs, np.float32) and (outputs % 1).any():
        mantissas = np.frexp(outputs)[0]
        for bit_count in (11, 8):  # float16, then bfloat16
            if not (mantissas * 2**bit_count % 1).any():
                relative_error = 4 / 2**bit_count
    error = relative_error * magnitude
    if isinstance(model, Differentiable):
        error = np.maximum(error, model.estimate_rounding_error(magnitude / 4))
    return float(error[0])
