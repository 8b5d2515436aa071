"""The model and the baseline that gradient and removal methods start from."""

from typing import TYPE_CHECKING, Any, TypeGuard, TypeIs

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.data.grid.background import blur_inputs
from xaudit.data.grid.codec import GridCodec
from xaudit.data.reference import Reference, list_schemes
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.models.pretrained import is_torch_module
from xaudit.tasks.task import ExplanationTask

if TYPE_CHECKING:
    from xaudit.models.pytorch.adapter import TorchAdapter


def get_differentiable_model(task: ExplanationTask) -> Differentiable:
    """Return the task's model, or raise an `InputError` unless it has gradients at the inputs."""
    if (is_missing := np.isnan(task.inputs)).any():
        raise InputError(
            f"X has {is_missing.sum()} missing values, where gradients aren't defined. Impute "
            "them, or use 'shap' or 'lime'."
        )
    if task.codec.is_fixed is not None and np.isinf(task.inputs[:, task.codec.is_fixed]).any():
        raise InputError(
            "An input in fixed_inputs has infinite values, but gradient methods need finite ones. "
            "Write a mask as booleans or with a value such as -1e4, or use 'shap' or 'lime'."
        )
    return task.model.require(Differentiable)


def is_torch_adapter(model: ModelAdapter) -> TypeIs[TorchAdapter]:
    """Return whether `model` is a `TorchAdapter`, without importing torch for other models."""
    if not is_torch_module(model.user_model):
        return False
    from xaudit.models.pytorch.adapter import TorchAdapter

    return isinstance(model, TorchAdapter)


def is_cuda_adapter(model: ModelAdapter) -> TypeGuard[TorchAdapter]:
    """Return whether `model` adapts a torch module on a CUDA device."""
    return is_torch_adapter(model) and model.device.type == "cuda"


def get_torch_adapter(task: ExplanationTask) -> TorchAdapter:
    """Return the task's model for a gradient method that also reads or hooks torch layers."""
    model = task.model
    if not is_torch_adapter(model):
        raise InputError(
            f"This method needs the layers of a torch module, but model is a "
            f"{type(model.user_model).__name__} read by {type(model).__name__}. Pass a torch "
            "module, or use 'integrated_gradients' or 'shap'."
        )
    get_differentiable_model(task)
    return model


def resolve_baseline(
    task: ExplanationTask, baseline: Any, option_name: str = "baseline"
) -> tuple[FloatArray, str]:
    """Encode the user's baseline.

    Args:
        task: The task to explain.
        baseline: A number, one row, one row per row of X, or "blur" for images and series. None
            selects the background's mean, or zeros if there is no background.
        option_name: The name of the option, for error messages.

    Returns:
        Baselines of shape (1, *input_shape) or (row_count, *input_shape), and their description.
        They hold each row's own fixed inputs.
    """
    baselines, description = _encode_baseline(task, baseline, option_name)
    return task.codec.restore_fixed(baselines, task.inputs), description


def _encode_baseline(
    task: ExplanationTask, baseline: Any, option_name: str
) -> tuple[FloatArray, str]:
    if baseline is None and task.optional_background is not None:
        return task.background.mean[None], f"the mean of {task.background}"
    if baseline is None or isinstance(baseline, int | float | np.number):
        return np.full_like(task.inputs[:1], baseline or 0), f"a baseline of {baseline or 0}"
    if isinstance(baseline, str) and isinstance(task.codec, GridCodec):
        if baseline != "blur":
            raise InputError(f"{option_name} must be a number, rows or 'blur', not {baseline!r}.")
        return blur_inputs(task.inputs), "each row blurred"
    baselines = encode_reference(task, baseline, option_name)
    row_indices, row_count = task.origin or (slice(None), len(task.inputs))
    if len(baselines) not in (1, row_count):
        raise InputError(
            f"{option_name} has {len(baselines)} rows, but X has {row_count}. Pass one row, or one "
            "per row of X; to average over many baselines, use 'expected_gradients'."
        )
    return baselines if len(baselines) == 1 else baselines[row_indices], "the specified baseline"


def resolve_baseline_reference(task: ExplanationTask, baseline: Any) -> Reference:
    """Return the `Reference` of a baseline in any form that `resolve_baseline` takes."""
    if baseline is None and "mean" in list_schemes(task.background):
        return Reference.from_scheme(task.background, "mean")
    return Reference.from_values(*_encode_baseline(task, baseline, "baseline"))


def encode_reference(task: ExplanationTask, reference: Any, option_name: str) -> FloatArray:
    """Encode finite rows, or a 0-d array as one constant row, to (row_count, *input_shape)."""
    if hasattr(reference, "shape") and not reference.shape:
        return np.full_like(task.inputs[:1], to_numpy(reference))
    encoded = task.codec.encode(reference, option_name)
    if invalid_count := np.count_nonzero(~np.isfinite(encoded)):
        raise InputError(
            f"{option_name} has {invalid_count} missing or infinite values. Pass finite values."
        )
    return encoded
