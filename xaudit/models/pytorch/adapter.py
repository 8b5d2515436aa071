"""The adapter of torch modules, which adds layer access, retraining and randomization."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, to_numpy
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError, NotApplicableError
from xaudit.models.base import InferenceConfig, ModelAdapter
from xaudit.models.outputs import call_user_function
from xaudit.models.pytorch import formats, hooks, lookups, parameters, training
from xaudit.models.pytorch.inference import TorchInferenceAdapter
from xaudit.models.pytorch.losses import select_loss
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.results.explanation import OutputScale


class TorchAdapter(TorchInferenceAdapter):
    """Adapts a `torch.nn.Module`."""

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        super().__init__(user_model, config, scale, template)
        is_table = config.codec.kind == "table"
        self._training_batch_size = (
            training.TABLE_BATCH_SIZE if is_table else training.DEFAULT_BATCH_SIZE
        )
        self.training_description = training.describe_training(self._training_batch_size)
        self._head_input_cache: tuple[FloatArray, Tensor] | None = None
        if template is None and self._candidate_embedding is not None:
            codec: Any = self.codec
            codec.mark_indices(self._candidate_embedding.is_index)

    @property
    def embeds_indices(self) -> bool:
        return self.index_embedding is not None

    @cached_property
    def index_embedding(self) -> lookups.IndexEmbedding | None:
        """The embedding of all indices; None if there are none, or the module also uses them."""
        embedding = self._candidate_embedding
        codec: Any = self.codec
        if embedding is None:
            return None
        is_index = codec.is_index | (self.format_input is formats.to_indices)
        if (is_index & ~embedding.is_index).any():
            return None
        embed_batch = partial(embedding.embed_batch, partial(self.call_module, self.module))
        with suppress(InputError):
            call_user_function(embed_batch, self.to_tensor(self.config.probe_inputs))
            return embedding
        return None

    @cached_property
    def _candidate_embedding(self) -> lookups.IndexEmbedding | None:
        """The embedding of the table columns that the module looks up, if there are any."""
        codec = self.codec
        layer_types = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        if not isinstance(codec, TableCodec | CompositeCodec) or not any(
            isinstance(layer, layer_types) for layer in self.module.modules()
        ):
            return None
        inputs = self.config.probe_inputs
        is_candidate = (inputs % 1 == 0).all(axis=0)
        if isinstance(codec, CompositeCodec):
            is_candidate &= codec.is_column
        if not is_candidate.any():
            return None
        with suppress(InputError):  # the module rejects a probe
            found = call_user_function(
                lambda row: lookups.find_lookups(self.call_native, row, is_candidate), inputs[0]
            )
            return lookups.IndexEmbedding(found, inputs[0]) if found else None
        return None

    def get_activations(self, inputs: FloatArray, layer_name: str | None = None) -> FloatArray:
        clone = self.copy_for_hooks().module
        if layer_name is None:
            last_layer = dict(clone.named_modules()).get(self.get_layer_names()[0], clone)
            recorded = hooks.record_inputs(last_layer)
        else:
            recorded = hooks.record_outputs(hooks.get_layer(clone, layer_name))

        def read_batch(batch: slice) -> FloatArray:
            with torch.no_grad():
                self.call_module(clone, self.to_tensor(inputs[batch]))
            return to_numpy(recorded.pop()).reshape(batch.stop - batch.start, -1)

        return np.concatenate([read_batch(batch) for batch in self.get_batches(inputs)])

    def fit_clone(
        self,
        inputs: FloatArray,
        labels: np.ndarray,
        seed: int,
        sample_weight: FloatArray | None = None,
    ) -> Any:
        self.get_layer_names()  # raises if there is nothing to train
        return training.train_clone(
            self.module,
            lambda clone, row_indices: self.call_module(clone, self.to_tensor(inputs[row_indices])),
            self._encode_labels(labels, self.dtype),
            seed,
            sample_weight,
            select_loss(self.output_spec, self.returns_probabilities),
            batch_size=self._training_batch_size,
        )

    def fit_head(
        self,
        inputs: FloatArray,
        labels: np.ndarray,
        seed: int,
        sample_weight: FloatArray | None = None,
    ) -> Any:
        head_name = self.get_layer_names()[0]
        training.check_linear_head(self.module, head_name)
        return training.train_head(
            self.module,
            head_name,
            self._parameter_groups[head_name],
            self._compute_head_inputs(inputs),
            self._encode_labels(labels, torch.float32),
            seed,
            sample_weight,
            select_loss(self.output_spec, returns_probabilities=False),
        )

    def _compute_head_inputs(self, inputs: FloatArray) -> Tensor:
        """Run the frozen layers, once for all the heads that are trained on `inputs`."""
        if self._head_input_cache is None or self._head_input_cache[0] is not inputs:
            with torch.inference_mode(False):
                activations = torch.tensor(self.get_activations(inputs), device=self.device).float()
            self._head_input_cache = inputs, activations
        return self._head_input_cache[1]

    def _encode_labels(self, labels: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Convert labels to class indices; values and 0/1 label columns to `dtype`."""
        if self.output_spec.is_regression or self.output_spec.is_multi_target:
            return torch.tensor(labels.astype(float), dtype=dtype, device=self.device)
        return torch.tensor(self.output_spec.get_output_indices(labels), device=self.device)

    @cached_property
    def _parameter_groups(self) -> dict[str, list[str]]:
        return parameters.group_parameters(self.module, self._bind_probe_inputs())

    def get_layer_names(self) -> list[str]:
        if not self._parameter_groups:
            raise NotApplicableError(
                f"model ({type(self.module).__name__}) has no parameters to randomize or train."
            )
        return list(self._parameter_groups)

    def randomize_layers(self, layer_names: Sequence[str], seed: int, antithetic: bool) -> Any:
        groups = [self._parameter_groups[name] for name in layer_names]
        return parameters.randomize_parameters(self.module, groups, seed, antithetic)

    def with_input_shift(self, offset: FloatArray) -> ModelAdapter:
        if isinstance(self.codec, CompositeCodec):
            return super().with_input_shift(offset)
        shift = _InputShift(self.format_input(self.to_tensor(offset)[None]))
        return self.adapt_clone(torch.nn.Sequential(shift, self.module).eval())

    def copy_for_hooks(self) -> Self:
        """Adapt a copy of the module, so that hooks are never registered on the user's."""
        return self.adapt_clone(copy_sharing_parameters(self.module))


class _InputShift(torch.nn.Module):
    """Subtracts a constant offset from its input."""

    def __init__(self, offset: Tensor) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs - self.offset
