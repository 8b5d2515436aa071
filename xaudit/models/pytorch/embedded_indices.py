"""A module with index inputs, as a differentiable model of the embeddings that they look up."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, IntArray, safe_divide, subsample_rows, sum_by_id, to_numpy
from xaudit.data.background import Background
from xaudit.data.codec import InputCodec
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.capabilities import Differentiable
from xaudit.models.outputs import call_user_function
from xaudit.models.pytorch.adapter import TorchAdapter


class EmbeddedCodec(InputCodec):
    """Encodes user data as the rows of an `IndexEmbedding`, with the features of the model's codec.

    Args:
        model: An adapter with an `index_embedding`.
        inputs: The encoded rows whose gradients `aggregate_gradients` receives.
        background: The rows whose indices theirs are compared with there.
    """

    def __init__(
        self, model: TorchAdapter, inputs: FloatArray, background: Background | None
    ) -> None:
        assert model.index_embedding is not None
        self.embedding = model.index_embedding
        self._model = model
        self._inputs = inputs
        self._background = background
        self._sources = self.embedding.element_indices
        codec = model.codec
        self.kind = codec.kind  # type: ignore[misc]
        self.layout = codec.layout
        feature_ids = codec.feature_mask.feature_ids[self._sources]
        self.feature_mask = replace(codec.feature_mask, feature_ids=feature_ids)
        self.is_fixed = None if codec.is_fixed is None else codec.is_fixed[self._sources]
        self.is_category = np.zeros(len(self._sources), dtype=bool)

    @property
    def element_names(self) -> tuple[Any, ...]:
        names = self._model.codec.element_names
        return names and tuple(names[index] for index in self._sources)

    @property
    def channel_ids(self) -> IntArray:
        return self._model.codec.channel_ids[self._sources]

    def embed(self, inputs: FloatArray) -> FloatArray:
        """Convert rows of the model's codec to shape (row_count, embedded_element_count)."""
        indices = inputs[:, self.embedding.is_index]
        if (is_invalid := indices % 1 != 0).any():
            raise InputError(
                f"An input that indexes an Embedding holds {format_list(indices[is_invalid][:3])}, "
                "but must hold integers. Pass valid indices, also in baseline= and path=."
            )
        model = self._model
        embed_batch = partial(self.embedding.embed_batch, partial(model.call_module, model.module))
        batches = (model.to_tensor(inputs[batch]) for batch in model.get_batches(inputs))
        return np.concatenate([to_numpy(call_user_function(embed_batch, item)) for item in batches])

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        return self.embed(self._model.codec.encode(data, name))

    def decode(self, inputs: FloatArray) -> Any:
        return inputs

    def call_model(self, function: Callable[..., Any], data: Any) -> Any:
        return self._model.codec.call_model(function, data)

    def aggregate_gradients(self, gradients: FloatArray) -> FloatArray:
        """Give an index the first-order effect of having its value, and not another one."""
        element_count = len(self.embedding.is_index)
        sensitivities = sum_by_id(gradients * self._directions, self._sources, element_count)
        return self._model.codec.aggregate_gradients(sensitivities)

    @cached_property
    def _directions(self) -> FloatArray:
        """Each embedding minus the mean of those of the background's other indices; else 1."""
        if self._background is None:
            raise InputError(
                "The sensitivity to an index is relative to its other values, but background is "
                "None. Pass background=, or use 'integrated_gradients'."
            )
        others = subsample_rows(self._background.inputs)
        other_shares = np.array([(others != row).mean(axis=0) for row in self._inputs])
        offsets = self.embed(self._inputs) - self.embed(others).mean(axis=0)
        directions = safe_divide(offsets, other_shares[:, self._sources], 0)
        return np.where(self.embedding.is_index[self._sources], directions, 1)


class EmbeddedAdapter(TorchAdapter):
    """Adapts a module to the rows of an `EmbeddedCodec`."""

    @classmethod
    def from_adapter(cls, model: TorchAdapter, codec: EmbeddedCodec) -> EmbeddedAdapter:
        """Adapt the module of `model`, with the same outputs."""
        probe_inputs = codec.embed(model.config.probe_inputs[:2])
        config = replace(model.config, codec=codec, probe_inputs=probe_inputs)
        return cls(model.module, config, model.output_spec.scale, model)

    def supports(self, capability: type) -> bool:
        return capability is Differentiable or super().supports(capability)

    def call_module(self, module: torch.nn.Module, inputs: Any) -> Tensor:
        embedding = cast(EmbeddedCodec, self.codec).embedding
        return embedding.call_embedded(partial(super().call_module, module), inputs)
