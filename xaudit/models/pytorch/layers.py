"""Reading and editing the outputs of a torch module's named layers.

A layer's output is viewed as (row_count, position_count, unit_count). A unit is a neuron, or a
channel at all of its positions.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from xaudit.arrays import FloatArray, IntArray, iter_slices, to_numpy
from xaudit.errors import InputError
from xaudit.execution.shared import SharedResource
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.hooks import get_main_output, replace_main_output, trace_layers
from xaudit.models.target import Target
from xaudit.validation import build_unknown_error

type Edit = Callable[[Tensor], Tensor]  # of (row_count, position_count, unit_count) activations

# A layer's output elements per edited batch.
MAX_CPU_BATCH_ELEMENTS = 2**20
MAX_GPU_BATCH_ELEMENTS = 2**24
MAX_FLAT_ELEMENTS = 2**16
CHANNELS_FIRST_1D_TYPES = (torch.nn.Conv1d, torch.nn.ConvTranspose1d, torch.nn.BatchNorm1d)


class _StopForward(Exception):
    """Ends a forward pass once all requested layers have run."""


class LayerAccessor(SharedResource):
    """Reads, differentiates and edits layer outputs, on a copy that shares the module's weights.

    Args:
        model: The module's adapter.
        layer_names: The user's `layer`: a name from `named_modules`, or a list or tuple of them.
        flatten: Whether each element of a layer's output is a separate unit. None flattens if no
            layer exceeds `MAX_FLAT_ELEMENTS`.

    Attributes:
        model: The adapter of the copy.
        names: The distinct layer names.
        is_flat: The resolved value of `flatten`.
    """

    def __init__(self, model: TorchAdapter, layer_names: Any, flatten: bool | None = False) -> None:
        self._source_model = model
        self.model = model.copy_for_hooks()
        self._layers = dict(self.model.module.named_modules())
        self.names = _validate_layer_names(layer_names, [name for name in self._layers if name])
        self._thread_state = threading.local()
        self._unit_axes: dict[str, int] = {}
        self._unit_counts: dict[str, int] = {}
        self._element_counts: dict[str, int] = {}
        self._probe_layers()
        is_text = model.codec.kind == "text"  # its position count differs between batches
        if flatten and is_text:
            raise InputError(
                f"flatten={flatten!r} requires a fixed input shape, but texts differ in length. "
                "Omit flatten=."
            )
        can_flatten = not is_text and max(self._element_counts.values()) <= MAX_FLAT_ELEMENTS
        self.is_flat = can_flatten if flatten is None else bool(flatten)
        for name in self.names:
            self._layers[name].register_forward_hook(self._build_edit_hook(name))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the constructor's arguments, since hooks hold thread-local state."""
        return type(self), self.get_hashed_state()

    def get_hashed_state(self) -> tuple[Any, ...]:
        return self._source_model, self.names, self.is_flat

    def get_unit_count(self, layer_name: str) -> int:
        """Return the number of units in a layer."""
        return self._element_counts[layer_name] if self.is_flat else self._unit_counts[layer_name]

    @contextmanager
    def apply_edits(self, edits: dict[str, Edit]) -> Iterator[None]:
        """Enable gradients, and pass layer outputs through `edits` in this thread's calls.

        Args:
            edits: A function of (row_count, position_count, unit_count) activations, by layer name.
        """
        self._thread_state.edits = edits
        with self.model.enable_gradients():
            yield

    def compute_activations(self, inputs: FloatArray) -> dict[str, FloatArray]:
        """Compute each layer's activations, averaged over positions.

        Args:
            inputs: Encoded rows, of shape (row_count, *input_shape).

        Returns:
            An array of shape (row_count, unit_count) by layer name.
        """

        def read_batch(batch: slice) -> dict[str, FloatArray]:
            means: dict[str, FloatArray] = {}
            batch_inputs = self.model.to_tensor(inputs[batch])

            def record_mean(name: str, activations: Tensor) -> Tensor:
                means[name] = to_numpy(_average_positions(activations, batch_inputs))
                if len(means) == len(self.names):
                    raise _StopForward
                return activations

            self._thread_state.edits = {name: partial(record_mean, name) for name in self.names}
            with suppress(_StopForward), torch.no_grad():
                self.model.call_module(self.model.module, batch_inputs)
            return means

        return self._collect_batches(read_batch, inputs)

    def compute_gradients(
        self, inputs: FloatArray, target: Target, shifts: dict[str, FloatArray] | None = None
    ) -> dict[str, FloatArray]:
        """Differentiate the target with respect to an offset added to a unit at all positions.

        Args:
            inputs: Encoded rows, of shape (row_count, *input_shape).
            target: One target per row.
            shifts: The offsets at which to differentiate, of shape (row_count, unit_count), by
                layer name; zero by default.

        Returns:
            An array of shape (row_count, unit_count) by layer name.
        """

        def differentiate_batch(batch: slice) -> dict[str, FloatArray]:
            offsets: dict[str, Tensor] = {}

            def add_offset(name: str, activations: Tensor) -> Tensor:
                if shifts and name in shifts:
                    offset = _to_tensor_like(shifts[name][batch], activations)
                else:
                    offset = torch.zeros_like(activations[:, 0])
                offsets[name] = offset.requires_grad_()
                return activations + offset[:, None]

            with self.apply_edits({name: partial(add_offset, name) for name in self.names}):
                outputs = self.model.forward(self.model.to_tensor(inputs[batch]))
                if not outputs.requires_grad:
                    raise InputError(
                        f"The output of model has no gradient with respect to layer={self.names}. "
                        "Pass a layer that doesn't run under no_grad."
                    )
                score_sum = target.select_rows(batch).compute_scores(outputs).sum()
                gradients = torch.autograd.grad(
                    score_sum, list(offsets.values()), materialize_grads=True
                )
            return dict(zip(offsets, map(to_numpy, gradients), strict=True))

        return self._collect_batches(differentiate_batch, inputs)

    def predict_edited(
        self,
        layer_name: str,
        inputs: FloatArray,
        row_indices: IntArray,
        scales: np.ndarray,
        shifts: FloatArray,
    ) -> FloatArray:
        """Predict with a layer's activations replaced by `activations * scales + shifts`.

        Args:
            layer_name: The layer to edit.
            inputs: Encoded rows, of shape (row_count, *input_shape).
            row_indices: The row of each edit, of shape (edit_count,). Indices may repeat.
            scales: Factors of shape (edit_count, unit_count) or (edit_count, 1).
            shifts: Offsets of shape (edit_count, unit_count).

        Returns:
            Outputs of shape (edit_count, output_count).
        """
        outputs = np.empty((len(row_indices), self.model.output_spec.output_count))
        unique_indices = np.unique(row_indices)
        row_batch_size = self.model.get_batch_size(inputs[0].nbytes)
        edit_batch_size = row_batch_size
        is_bottleneck = self._is_bottleneck[layer_name]
        if is_bottleneck:
            is_cpu = self.model.device.type == "cpu"
            max_elements = MAX_CPU_BATCH_ELEMENTS if is_cpu else MAX_GPU_BATCH_ELEMENTS
            edit_batch_size = max_elements // self._element_counts[layer_name]
        for row_batch in iter_slices(len(unique_indices), row_batch_size):
            batch_edits = np.flatnonzero(np.isin(row_indices, unique_indices[row_batch]))
            for edit_batch in iter_slices(len(batch_edits), edit_batch_size):
                edit_indices = batch_edits[edit_batch]
                input_indices = row_indices[edit_indices]
                source_indices = np.arange(len(edit_indices))
                if is_bottleneck:
                    input_indices, source_indices = np.unique(input_indices, return_inverse=True)
                edit = _build_affine_edit(
                    source_indices, scales[edit_indices], shifts[edit_indices]
                )
                outputs[edit_indices] = self._call_edited(layer_name, inputs[input_indices], edit)
        return outputs

    def _call_edited(self, layer_name: str, inputs: FloatArray, edit: Edit) -> FloatArray:
        self._thread_state.edits = {layer_name: edit}
        outputs = to_numpy(self.model.call_model(inputs))
        return outputs.reshape(len(outputs), -1)

    @cached_property
    def _is_bottleneck(self) -> dict[str, bool]:
        """Whether no connection skips each layer, so that edits of a row share the layers below."""
        return {name: self._can_repeat_rows(name) for name in self.names}

    def _can_repeat_rows(self, layer_name: str) -> bool:
        """Return whether repeating rows at a layer equals repeating them at the output."""
        probe_inputs = self.model.config.probe_inputs[[0, -1]]
        row_indices = [1, 0, 1]
        expected = self._call_edited(layer_name, probe_inputs, lambda values: values)[row_indices]
        try:
            actual = self._call_edited(layer_name, probe_inputs, lambda values: values[row_indices])
        except Exception:  # a skip connection still has the original row count
            return False
        if actual.shape != expected.shape:
            return False
        tolerances = self.model.estimate_rounding_error(*expected.T)[:, None]
        return bool((np.abs(actual - expected) <= tolerances).all())

    def _collect_batches(
        self, function: Callable[[slice], dict[str, FloatArray]], inputs: FloatArray
    ) -> dict[str, FloatArray]:
        """Concatenate `function`'s per-layer results over batches, and check they are finite."""
        results = self.model.map_batches(function, self.model.get_batches(inputs))
        by_layer = {
            name: np.concatenate([result[name] for result in results]) for name in self.names
        }
        for name, values in by_layer.items():
            if not np.isfinite(values).all():
                raise InputError(
                    f"layer={name!r} gives NaN or infinity, but finite values were expected. "
                    "Impute missing values in the inputs."
                )
        return by_layer

    def _build_edit_hook(self, layer_name: str) -> Callable[..., Any]:
        """Build the forward hook that applies the calling thread's edit of a layer, if any."""

        def edit_output(_layer: Module, _args: Any, output: Any) -> Any:
            edit = getattr(self._thread_state, "edits", {}).get(layer_name)
            if edit is None:
                return None
            activations = get_main_output(output)
            unit_axis = -1 if self.is_flat else self._unit_axes[layer_name]
            units_last = activations.movedim(unit_axis, -1)
            edited = edit(units_last.reshape(len(activations), -1, self.get_unit_count(layer_name)))
            edited = edited.reshape(-1, *units_last.shape[1:]).movedim(-1, unit_axis)
            # The next layer may call `view`, which requires the original memory layout.
            edited = edited.contiguous() if activations.is_contiguous() else edited
            return replace_main_output(output, edited)

        return edit_output

    def _probe_layers(self) -> None:
        """Find each layer's unit axis and element count in one pass, or raise an `InputError`."""
        probe_inputs = self.model.config.probe_inputs[[0, -1, 0]]
        calls = trace_layers(self.model.module, lambda: self.model.call_native(probe_inputs))
        called_layers = [self._layers[name] for name, _ in calls]
        for name in self.names:
            call_indices = [
                index for index, layer in enumerate(called_layers) if layer is self._layers[name]
            ]
            if len(call_indices) != 1:
                raise InputError(
                    f"layer={name!r} runs {len(call_indices)} times in one forward pass, but it "
                    "must run once. Pass another layer, such as the enclosing block."
                )
            shape = _get_output_shape(calls[call_indices[0]][1])
            if shape[:1] != (len(probe_inputs),):
                raise InputError(
                    f"layer={name!r} doesn't output a floating-point tensor with rows on the first "
                    "axis. Pass another layer."
                )
            parameterized = [
                layer
                for layer in called_layers[: call_indices[0] + 1]
                if list(layer.parameters(recurse=False))
            ]
            follows_1d_layer = parameterized and isinstance(
                parameterized[-1], CHANNELS_FIRST_1D_TYPES
            )
            unit_axis = 1 if len(shape) > 3 or follows_1d_layer else -1
            self._unit_axes[name] = unit_axis
            self._unit_counts[name] = shape[unit_axis] if len(shape) > 1 else 1
            self._element_counts[name] = math.prod(shape[1:])


def _validate_layer_names(layer: Any, valid_names: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(layer)) if isinstance(layer, list | tuple) else [layer]
    for name in names or [None]:
        if name is None:
            raise InputError(
                f"layer is {layer!r}. Pass layer=, the name of one of: {', '.join(valid_names)}."
            )
        if name not in valid_names:
            raise build_unknown_error("layer", name, valid_names)
    return names


def _get_output_shape(output: Any) -> tuple[int, ...]:
    """Return the shape of a layer's main output, or () unless it is a floating-point tensor."""
    activations = get_main_output(output)
    is_float = isinstance(activations, Tensor) and activations.is_floating_point()
    return tuple(activations.shape) if is_float else ()


def _average_positions(activations: Tensor, inputs: Any) -> Tensor:
    """Average over axis 1, excluding a text's padding, which depends on the rest of the batch."""
    activations = activations.to(torch.promote_types(activations.dtype, torch.float32))
    if not isinstance(inputs, dict) or inputs["attention_mask"].shape != activations.shape[:2]:
        return activations.mean(dim=1)
    is_token = inputs["attention_mask"][..., None]
    return (activations * is_token).sum(dim=1) / is_token.sum(dim=1)


def _to_tensor_like(array: np.ndarray, reference: Tensor) -> Tensor:
    return torch.tensor(array, dtype=reference.dtype, device=reference.device)


def _build_affine_edit(source_indices: IntArray, scales: np.ndarray, shifts: FloatArray) -> Edit:
    """Build the edit `activations[source_indices] * scales + shifts`, equal at all positions."""
    return lambda activations: torch.addcmul(
        _to_tensor_like(shifts, activations)[:, None],
        activations[torch.tensor(source_indices, device=activations.device)],
        _to_tensor_like(scales, activations)[:, None],
    )
