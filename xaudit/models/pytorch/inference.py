"""The outputs and gradients of a torch module, on its device and in its precision."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, iter_slices, to_numpy
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.grid.codec import GridCodec
from xaudit.errors import InputError
from xaudit.models.base import InferenceConfig, ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import Differentiable
from xaudit.models.function import ProbedAdapter
from xaudit.models.output_spec import OutputSpec
from xaudit.models.outputs import call_checked, call_user_function
from xaudit.models.pretrained import get_configured_task, is_hugging_face
from xaudit.models.pytorch import cuda, formats, side_effects
from xaudit.models.pytorch.dense import get_dense_layers
from xaudit.models.target import Target
from xaudit.models.task_inference import FinalOperation
from xaudit.results.explanation import OutputScale, PredictionTask
from xaudit.spooling import release_pages

MAX_SMALL_MODEL_PARAMETERS = 5_000_000
# Input elements per CPU batch, so that a small network's activations fit in the cache. Grids get
# fewer, since a convolution produces many activations per element.
MAX_CPU_BATCH_ELEMENTS = 2**17
MAX_CPU_GRID_BATCH_ELEMENTS = 2**15
# A large network's weights exceed the cache anyway, and are read again for each batch.
MAX_CPU_LARGE_MODEL_GRID_BATCH_ELEMENTS = 5 * 2**17
MAX_CPU_BATCH_SIZE = 4096
MEMORY_PROBE_ROW_COUNT = 8
# Charged against `memory_mb`. On CUDA, the free memory limits a batch too.
CUDA_BYTES_PER_ELEMENT = 0.5
OTHER_DEVICE_BYTES_PER_ELEMENT = 16


class TorchInferenceAdapter(ProbedAdapter):
    """Predicts with and differentiates a `torch.nn.Module`.

    Attributes:
        module: The module that is called, in eval mode; a copy wherever the user's would change.
        device: The device of the module's parameters.
        dtype: The precision of the module's parameters.
        dense_layers: The result of `get_dense_layers`, for a table.
        input_dtype: The precision of a batch of encoded rows, which holds several inputs exactly.
        format_input: Converts a batch of encoded rows to the layout that the module takes.
    """

    format_input: formats.InputFormatter
    _max_device_batch_size = ModelAdapter.max_batch_size

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        config.codec.check_numeric("A torch module")
        tensors = list(chain(user_model.parameters(), user_model.buffers()))
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            raise InputError(
                f"model ({type(user_model).__name__}) is not fitted: it has uninitialized lazy "
                "parameters. Train it or load its weights first."
            )
        float_tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        self.dtype = float_tensors[0].dtype if float_tensors else torch.get_default_dtype()
        self.device = tensors[0].device if tensors else torch.device("cpu")
        parameter_count = sum(tensor.numel() for tensor in float_tensors)
        is_table = config.codec.kind == "table"
        self.is_large = not is_table and parameter_count > MAX_SMALL_MODEL_PARAMETERS
        self.input_dtype = self.dtype
        if isinstance(template, TorchInferenceAdapter) and template.input_dtype != template.dtype:
            self.input_dtype = template.input_dtype
        elif isinstance(config.codec, CompositeCodec) and (
            config.codec.has_integers or formats.has_other_precision(config.codec, self.dtype)
        ):
            self.input_dtype = torch.float32 if self.device.type == "mps" else torch.float64
        self.module = formats.prepare_for_inference(user_model, tensors)
        self.dense_layers = get_dense_layers(self.module) if is_table else None
        if self.dense_layers is not None:
            self.format_input = formats.keep_layout
            self.is_row_function = True
            self.is_thread_safe = True
            super().__init__(self.module, config, scale, template)
            if self.device.type != "cpu":
                self.disable_threads()
        elif isinstance(template, TorchInferenceAdapter) and not side_effects.has_new_layer_types(
            user_model, template.module
        ):
            self.format_input = template.format_input
            self.is_thread_safe = template.is_thread_safe
            super().__init__(self.module, config, scale, template)
        else:
            self._probe_module(config, scale, template)
        if self.device.type == "cuda":
            self._max_device_batch_size = self._find_max_device_batch_size(template)

    def _find_max_device_batch_size(self, template: ModelAdapter | None) -> int:
        if isinstance(template, TorchInferenceAdapter) and template.codec is self.codec:
            return template._max_device_batch_size
        inputs = self.config.probe_inputs
        inputs = np.resize(inputs, (MEMORY_PROBE_ROW_COUNT, *inputs.shape[1:]))
        inputs = inputs[: self.get_batch_size(inputs[0].nbytes)]
        batch_size = cuda.measure_max_batch_size(
            self.device, lambda: call_user_function(self.call_uncached, inputs), len(inputs)
        )
        return min(batch_size, self.max_batch_size)

    def _probe_module(
        self, config: InferenceConfig, scale: OutputScale | None, template: ModelAdapter | None
    ) -> None:
        """Initialize for an unseen module, detecting its input format and its side effects."""
        probe_inputs = config.probe_inputs
        rng_states = side_effects.get_rng_states(self.device)
        with side_effects.MutationDetector(self.module) as detector:
            if isinstance(template, TorchInferenceAdapter):
                self.format_input = template.format_input
            else:
                self.format_input = formats.detect_input_format(
                    self.module, config, self.to_tensor, self.dtype
                )
            super().__init__(self.module, config, scale, template)
            if template is not None:
                self.predict_batch(self.call_model, probe_inputs[:2])
            side_effects.check_deterministic(lambda: self.call_native(probe_inputs), rng_states)
        if detector.has_mutated:
            self.user_model = self.module = side_effects.copy_stateful_module(
                self.module,
                lambda module: self.call_module(module, self.to_tensor(probe_inputs[:2])),
            )
        self.is_thread_safe = True
        # One call could read another's state, and one batch may take most of a device's memory.
        if detector.has_mutated or detector.has_hooks or self.device.type != "cpu":
            self.disable_threads()

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        output_spec = super().infer_output_spec(template)
        if template is not None or output_spec.is_regression:
            return output_spec
        model_config: Any = getattr(self.module, "config", None)  # a Hugging Face configuration
        if is_hugging_face(self.module) and model_config.num_labels == output_spec.output_count:
            class_names = tuple(name for _, name in sorted(model_config.id2label.items()))
            output_spec = replace(output_spec, class_names=class_names)
        return output_spec

    def get_declared_task(self, column_count: int) -> PredictionTask | None:
        return get_configured_task(self.module)

    def find_final_operation(self) -> FinalOperation:
        return formats.find_final_operation(self._bind_probe_inputs())

    def supports(self, capability: type) -> bool:
        if capability is Differentiable:
            codec = self.codec
            has_integers = isinstance(codec, CompositeCodec) and codec.varies_integers
            takes_integers = has_integers or self.format_input is formats.to_indices
            return not takes_integers or self.embeds_indices
        return super().supports(capability)

    def disable_threads(self) -> None:
        """Call the module from one thread only, regardless of the user's `workers`."""
        self.is_thread_safe = False
        self.config = replace(self.config, thread_count=None)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        """Copy an array to the module's device and precision; a module may modify its input."""
        release_pages()
        return torch.tensor(array, dtype=self.input_dtype, device=self.device)

    def call_module(self, module: torch.nn.Module, inputs: Any) -> Tensor:
        """Call a module without converting its scale.

        Args:
            module: This adapter's module, or a copy of it.
            inputs: One batch, from `to_tensor`.

        Returns:
            Outputs with rows on the first axis.
        """
        with cuda.use_exact_arithmetic(self.device):
            outputs = self.codec.call_model(module, self.format_input(inputs))
        scores = formats.extract_scores(outputs, module.training)
        return scores.reshape(1, -1) if len(inputs) == 1 and scores.ndim < 2 else scores

    def forward(self, inputs: Any) -> Tensor:
        """Compute differentiable outputs on the selected scale.

        Args:
            inputs: One batch, from `to_tensor`.

        Returns:
            Outputs of shape (row_count, output_count).
        """
        outputs = self.call_module(self.module, inputs)
        outputs = outputs.reshape(len(outputs), -1)
        output_spec = self.output_spec
        if output_spec.has_single_column:
            outputs = torch.cat([int(self.returns_probabilities) - outputs, outputs], dim=1)
        if not self.applies_activation:
            return outputs
        return outputs.sigmoid() if output_spec.uses_sigmoid else outputs.softmax(dim=1)

    def _bind_probe_inputs(self) -> Callable[[], Tensor]:
        """Return a function that calls the module on two probe inputs."""
        inputs = self.to_tensor(self.config.probe_inputs[:2])
        return lambda: self.call_module(self.module, inputs)

    def call_native(self, inputs: FloatArray) -> Any:
        with torch.no_grad():
            return self.call_module(self.module, self.to_tensor(inputs))

    def predict_tensor(self, inputs: Tensor) -> Any:
        with torch.no_grad():
            outputs = call_user_function(partial(self.call_module, self.module), inputs)
        output_spec = self.output_spec
        is_converted = (
            output_spec.uses_sigmoid or output_spec.derives_log_odds or self.applies_activation
        )
        has_final_shape = outputs.shape == (len(inputs), output_spec.output_count)
        if has_final_shape and not is_converted and outputs.isfinite().all():
            return outputs
        return self.finalize_outputs(call_checked(lambda _: self.convert_outputs(outputs), inputs))

    @property
    def preprocessing_split(self) -> PreprocessingSplit:
        dtype = np.float64 if self.input_dtype == torch.float64 else np.float32
        return PreprocessingSplit(lambda inputs: inputs.astype(dtype), self.call_model)

    def count_multiplications(self) -> int | None:
        if self.dense_layers is None:
            return None
        return sum(tensor.numel() for layer in self.dense_layers for tensor in layer.parameters())

    def get_batch_size(self, row_bytes: int) -> int:
        element_count = self.codec.feature_mask.feature_ids.size
        if self.device.type != "cpu":
            is_cuda = self.device.type == "cuda"
            element_bytes = CUDA_BYTES_PER_ELEMENT if is_cuda else OTHER_DEVICE_BYTES_PER_ELEMENT
            memory_limit = self.config.memory_mb * 2**20 // (element_count * element_bytes)
            return int(np.clip(memory_limit, 1, self._max_device_batch_size))
        max_elements = MAX_CPU_BATCH_ELEMENTS
        if isinstance(self.codec, GridCodec):
            max_elements = MAX_CPU_GRID_BATCH_ELEMENTS
            if self.is_large:
                max_elements = MAX_CPU_LARGE_MODEL_GRID_BATCH_ELEMENTS
        cache_limit = min(max(max_elements // element_count, 1), MAX_CPU_BATCH_SIZE)
        return min(super().get_batch_size(row_bytes), cache_limit)

    def get_batches(self, inputs: FloatArray) -> list[slice]:
        """Split the rows of (row_count, *input_shape) `inputs` into one slice per module call."""
        return iter_slices(len(inputs), self.get_batch_size(inputs[0].nbytes))

    @contextmanager
    def enable_gradients(self) -> Iterator[None]:
        """Record gradients, even under the caller's `no_grad` or `inference_mode`."""
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
            stack.enter_context(cuda.use_exact_arithmetic(self.device))
            layers = self.module.modules() if self.device.type == "cuda" else ()
            if any(isinstance(layer, torch.nn.RNNBase) for layer in layers):
                # cuDNN differentiates a recurrent layer only in training mode.
                cudnn: Any = torch.backends.cudnn
                stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield

    def backpropagate(
        self, inputs: Tensor, target: Target, forward: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Differentiate each row's target score, leaving the parameters' `grad` unchanged.

        Args:
            inputs: One batch, of shape (row_count, *input_shape).
            target: One target per row.
            forward: Replaces `self.forward`, for a modified backward pass.

        Returns:
            Gradients in the shape of `inputs`.
        """
        with self.enable_gradients():
            inputs = inputs.detach().clone() if inputs.is_inference() else inputs.detach()
            inputs.requires_grad_()
            outputs = (forward or self.forward)(inputs.clone())
            score_sum = target.compute_scores(outputs).sum()
            gradients = None
            if outputs.requires_grad:
                gradients = torch.autograd.grad(score_sum, inputs, allow_unused=True)[0]
        if gradients is None:
            raise InputError(
                "The output of model has no gradient with respect to its input, as when a layer "
                "runs under no_grad or is quantized, or a target function detaches it. Use method "
                "'shap' or 'lime', which need none."
            )
        return gradients

    def integrate_gradients(
        self,
        starts: FloatArray,
        ends: FloatArray,
        target: Target,
        positions: FloatArray,
        weights: FloatArray,
    ) -> FloatArray:
        positions = np.broadcast_to(positions, (len(starts), len(weights)))

        def integrate_batch(batch: slice) -> FloatArray:
            integrals = np.zeros(starts[batch].shape)
            for partial_sums in self.iter_gradient_sums(
                self.to_tensor(starts[batch]),
                self.to_tensor(ends[batch] - starts[batch]),
                target.select_rows(batch),
                positions[batch],
                weights,
            ):
                integrals += to_numpy(partial_sums)
            return integrals

        batches = iter_slices(len(starts), self.get_batch_size(starts[0].nbytes) // len(weights))
        return np.concatenate(self.map_batches(integrate_batch, batches))

    def iter_gradient_sums(
        self,
        starts: Tensor,
        displacements: Tensor,
        target: Target,
        positions: FloatArray,
        weights: FloatArray,
    ) -> Iterator[Tensor]:
        """Sum weighted gradients along line segments, for one batch of nodes at a time.

        Args:
            starts: Start points, of shape (segment_count, *input_shape).
            displacements: End points minus `starts`.
            target: One target per segment.
            positions: Quadrature nodes in [0, 1], of shape (segment_count, node_count).
            weights: Quadrature weights, of shape (node_count,).

        Yields:
            Partial sums on the device, in the shape of `starts`.
        """
        node_weights = self.to_tensor(weights)
        node_positions = self.to_tensor(positions).reshape(
            *positions.shape, *[1] * (starts.ndim - 1)
        )
        for nodes in iter_slices(len(weights), self.get_batch_size(starts[0].nbytes)):
            points = torch.addcmul(
                starts[:, None], displacements[:, None], node_positions[:, nodes]
            )
            point_target = target.select_rows(np.arange(len(starts)).repeat(points.shape[1]))
            gradients = self.backpropagate(points.flatten(0, 1), point_target)
            with cuda.use_exact_arithmetic(self.device):
                sums = node_weights[nodes] @ gradients.reshape(*points.shape[:2], -1)
            yield sums.reshape(starts.shape)

    def compute_gradients(self, inputs: FloatArray, target: Target) -> FloatArray:
        return self.integrate_gradients(inputs, inputs, target, np.zeros(1), np.ones(1))

    def estimate_rounding_error(self, *scores: FloatArray) -> FloatArray:
        return 16 * torch.finfo(self.dtype).eps * np.abs(scores).sum(axis=0) + 1e-7
