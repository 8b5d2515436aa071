"""Selection of the game implementation for a model."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background import Baselines
from xaudit.games.conditional import ConditionalGame
from xaudit.games.input import InputGame
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import AcceptsTensors, find_linked_trees

MAX_DEVICE_BATCHES = 16  # the limit on resident inputs and baselines, in units of `memory_mb`


def can_stay_resident(model: ModelAdapter, byte_count: int) -> bool:
    """Return whether this many bytes of inputs may stay on the device of an `AcceptsTensors`."""
    max_bytes = MAX_DEVICE_BATCHES * model.config.memory_mb * 2**20
    device = model.require(AcceptsTensors).device
    if device.type == "cuda":
        from xaudit.models.pytorch import cuda

        max_bytes = min(max_bytes, cuda.RESIDENT_MEMORY_SHARE * cuda.get_free_bytes(device))
    return byte_count <= max_bytes


def select_game_class(
    model: ModelAdapter, inputs: FloatArray, baselines: Baselines, is_black_box: bool = False
) -> type[InputGame]:
    """Return `TorchGame` for a model on an accelerator, and otherwise `InputGame`.

    Conditional baselines get `ConditionalGame`.
    Trees behind a link function get `LinkedTreeGame`, unless `is_black_box`.
    Baselines with NaN are imputed on the host, and values too large to stay resident remain there.
    """
    if baselines.sampler is not None:
        return ConditionalGame
    if not is_black_box and find_linked_trees(model) is not None:
        from xaudit.games.trees import LinkedTreeGame

        return LinkedTreeGame
    if not model.supports(AcceptsTensors) or model.require(AcceptsTensors).device.type == "cpu":
        return InputGame
    byte_count = inputs.nbytes + baselines.values.nbytes
    if not can_stay_resident(model, byte_count) or np.isnan(baselines.values).any():
        return InputGame
    from xaudit.games.pytorch import TorchGame

    return TorchGame
