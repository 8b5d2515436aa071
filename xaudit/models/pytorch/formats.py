"""The formats in which torch modules take their input and return their output."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from xaudit.arrays import FloatArray
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.composite.part import InputPart
from xaudit.data.grid.codec import GridCodec
from xaudit.errors import InputError
from xaudit.models.base import InferenceConfig
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.models.target_function import TargetFunctionError
from xaudit.models.task_inference import FinalOperation

type InputFormatter = Callable[[Tensor], Any]

OPERATION_PREFIXES: dict[FinalOperation, tuple[str, ...]] = {
    "sigmoid": ("sigmoid", "special_expit"),
    "linear": ("linear", "addmm", "matmul", "conv"),
    # Later arithmetic may leave a probe's value unchanged, as in x * sigmoid(x) at x = 1.
    "unknown": ("add", "sub", "mul", "div", "truediv", "pow", "radd", "rsub", "rmul"),
}


def keep_layout(inputs: Tensor) -> Tensor:
    """Return `inputs` unchanged."""
    return inputs


def to_channels_last(inputs: Tensor) -> Tensor:
    """Store each pixel's channels contiguously, which convolves faster. The shape is unchanged."""
    return inputs.to(memory_format=torch.channels_last)


def to_indices(inputs: Tensor) -> Tensor:
    """Cast `inputs` to integers, as an embedding layer requires."""
    return inputs.long()


def to_input_tensor(
    float_dtype: torch.dtype, part: InputPart, elements: Tensor, keeps_precision: bool = False
) -> Tensor:
    """Convert one of several inputs to its own shape, and to its integer dtype or `float_dtype`.

    With `keeps_precision`, a tensor of floats keeps its own dtype too.
    """
    values = part.to_user_layout(elements.detach() if part.is_fixed else elements)
    dtype = float_dtype if part.integer_dtype is None else getattr(torch, part.integer_dtype.name)
    return values.to((keeps_precision and part.tensor_dtype) or dtype).contiguous()


def has_other_precision(codec: CompositeCodec, float_dtype: torch.dtype) -> bool:
    """Return whether an input is a tensor of floats whose dtype isn't `float_dtype`."""
    return any(part.tensor_dtype not in (None, float_dtype) for part in codec.parts.values())


def detect_input_format(
    module: Module,
    config: InferenceConfig,
    to_tensor: Callable[[FloatArray], Tensor],
    float_dtype: torch.dtype,
) -> InputFormatter:
    """Find the first format that a module accepts: the user's layout, channels first, or indices.

    Several inputs keep their own precisions if the module accepts those.

    Args:
        module: The module, which is called on the probe inputs.
        config: The codec and the probe inputs.
        to_tensor: Copies an array to the module's device and precision.
        float_dtype: That precision.

    Returns:
        The conversion of a (row_count, *input_shape) batch to that format.
    """
    codec = config.codec
    fallback: InputFormatter = keep_layout
    candidates = [fallback]
    row_counts = [2]
    if isinstance(codec, CompositeCodec):
        convert = partial(to_input_tensor, float_dtype)
        fallback = partial(codec.map_inputs, convert)
        if not has_other_precision(codec, float_dtype):
            return fallback
        candidates = [partial(codec.map_inputs, partial(convert, keeps_precision=True))]
    elif isinstance(codec, GridCodec):
        if codec.spatial_ndim == 2:
            candidates.insert(0, to_channels_last)
        if codec.channels != "first":
            candidates.insert(0, lambda inputs: codec.to_user_layout(inputs).contiguous())
        if codec.channels == "none":
            # Without a channel axis, a module may read rows as channels if their count matches.
            row_counts.append(5)
    elif codec.kind == "table" and not (config.probe_inputs % 1).any():
        candidates.append(to_indices)
    else:
        return keep_layout
    input_shape = codec.feature_mask.feature_ids.shape
    batches = [
        to_tensor(np.resize(config.probe_inputs, (row_count, *input_shape)))
        for row_count in row_counts
    ]
    for format_input in candidates:
        try:
            with torch.no_grad():
                outputs = [
                    extract_scores(codec.call_model(module, format_input(batch)))
                    for batch in batches
                ]
            if list(map(len, outputs)) == row_counts:
                return format_input
        except TargetFunctionError:  # the module itself accepts this format
            fallback = format_input
        except RuntimeError, ValueError, AssertionError, TypeError, IndexError:
            continue
    return fallback  # the first checked call reports the module's error


def extract_scores(outputs: Any, is_training: bool = False) -> Tensor:
    """Return the score tensor within a module's return value."""
    scores = (
        outputs.get("logits") if isinstance(outputs, dict) else getattr(outputs, "logits", outputs)
    )
    # In training mode, auxiliary heads may follow the main one.
    if isinstance(scores, tuple | list) and (is_training or len(scores) == 1):
        scores = scores[0]
    if isinstance(scores, np.ndarray):
        return torch.tensor(scores)
    if not isinstance(scores, Tensor):
        raise InputError(
            f"model returns a {type(outputs).__name__}, but a tensor was expected. Pass target= "
            "as a function that maps it to one score per row."
        )
    return scores


def prepare_for_inference(module: Module, tensors: list[Tensor]) -> Module:
    """Return `module`, or a copy if it is in training mode or `tensors` are inference tensors."""
    layers = list(module.modules())
    for layer in layers:
        if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm) and layer.running_mean is None:
            raise InputError(
                f"model has a {type(layer).__name__} that normalizes by each batch's own "
                "statistics, so a row's output depends on the other rows. Train it with "
                "track_running_stats=True."
            )
    is_training = any(layer.training for layer in layers)
    needs_copy = is_training or any(tensor.is_inference() for tensor in tensors)
    return copy_sharing_parameters(module).eval() if needs_copy else module


def find_final_operation(run_forward: Callable[[], Tensor]) -> FinalOperation:
    """Return whether `run_forward` returns the result of a sigmoid, a linear map, or neither."""
    with torch.no_grad(), _OperationRecorder() as recorder:
        outputs = run_forward().flatten()
    for operation, result in reversed(recorder.results):
        if torch.equal(result.flatten().to(outputs), outputs):
            return operation
    return "unknown"


class _OperationRecorder(TorchFunctionMode):
    """Records the result of every operation in `OPERATION_PREFIXES`."""

    def __init__(self) -> None:
        super().__init__()
        self.results: list[tuple[FinalOperation, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "").strip("_")
        for operation, prefixes in OPERATION_PREFIXES.items():
            if name.startswith(prefixes) and isinstance(result, Tensor):
                self.results.append((operation, result))
                break
        return result
