"""Batches of token sequences in which every row has the output that it has alone."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray
from xaudit.data.text.tokens import TokenSequence
from xaudit.errors import InputError
from xaudit.models.base import InferenceConfig, ModelAdapter
from xaudit.models.capabilities import AcceptsTensors
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.cuda import use_exact_arithmetic
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.results.explanation import OutputScale

type TokenBatch = dict[str, Tensor]  # keyword arguments, each of shape (row_count, token_count)

NO_PAD_TOKEN = -1  # equals no token, so a decoder pools the last one, as it does for a single row
MAX_UNPADDED_GROUPS = 2  # a padded call and its verification also take two forward passes
PADDING_PROBE_TOKENS = 9
MIN_RELATIVE_TOLERANCE = 1e-5


def extract_logits(outputs: Any) -> Tensor:
    """Return the (row_count, output_count) logits within a Hugging Face model's output."""
    logits = outputs if isinstance(outputs, Tensor) else getattr(outputs, "logits", None)
    if logits is None or logits.ndim != 2:
        actual = "no logits" if logits is None else f"logits of shape {tuple(logits.shape)}"
        raise InputError(
            f"model returns {actual}, but shape (texts, classes) was expected. Load it with "
            "AutoModelForSequenceClassification, or pass target= as a function of its outputs."
        )
    return logits


def are_outputs_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Return whether two outputs differ by no more than the rounding of `dtype` explains."""
    relative_tolerance = max(MIN_RELATIVE_TOLERANCE, 4 * torch.finfo(dtype).eps)
    return bool((actual - expected).abs().max() <= relative_tolerance * expected.abs().max())


class TokenAdapter(TorchAdapter):
    """Adapts a Hugging Face model of token sequences. A subclass implements `read_sequences`.

    Rows are padded only while that leaves their outputs unchanged. Otherwise, each forward pass has
    rows of one token count.
    """

    _takes_one_row = False

    def __init__(
        self,
        module: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        if getattr(module.config, "pad_token_id", None) is None:
            module = copy_sharing_parameters(module)
            module.config.pad_token_id = NO_PAD_TOKEN  # a decoder refuses batches without one
        self.pad_id: int = module.config.pad_token_id
        self._model_config = module.config
        super().__init__(module, config, scale, template)

    @abstractmethod
    def read_sequences(self, inputs: FloatArray) -> list[TokenSequence]:
        """Return the tokens of each encoded row."""

    def supports(self, capability: type) -> bool:
        return capability is not AcceptsTensors and super().supports(capability)

    def get_special_ids(self, *roles: str) -> set[int]:
        """Return the ids that the model's configuration gives to roles such as "eos"."""
        values = [getattr(self._model_config, f"{role}_token_id", None) for role in roles]
        return {int(id_) for value in values if value is not None for id_ in np.ravel(value)}

    def build_batch(self, sequences: Sequence[TokenSequence], min_width: int = 1) -> TokenBatch:
        """Right-pad sequences to at least `min_width` tokens. An empty one gets one token."""
        lengths = np.array([max(1, len(sequence.token_ids)) for sequence in sequences])
        shape = (len(sequences), max(min_width, lengths.max()))
        fill_id = self.pad_id if self.pad_id >= 0 else min(self.get_special_ids("eos"), default=0)
        token_ids = np.full(shape, fill_id)
        type_ids = np.zeros(shape, dtype=int)
        for row_index, sequence in enumerate(sequences):
            token_ids[row_index, : len(sequence.token_ids)] = sequence.token_ids
            type_ids[row_index, : len(sequence.type_ids)] = sequence.type_ids
        batch = {"input_ids": token_ids, "attention_mask": np.arange(shape[1]) < lengths[:, None]}
        if type_ids.any():
            batch["token_type_ids"] = type_ids
        return {
            name: torch.tensor(values, dtype=torch.long, device=self.device)
            for name, values in batch.items()
        }

    def call_module(self, module: torch.nn.Module, inputs: Any) -> Tensor:
        if inputs["attention_mask"].all() or self._ignores_padding:
            return self._call_batch(module, inputs)
        return self._call_by_length(module, inputs)

    def predict_sequences(self, sequences: Sequence[TokenSequence]) -> Tensor:
        """Return (row_count, output_count) logits, comparing a padded call with a row alone."""
        batch = self.build_batch(sequences)
        lengths = [len(sequence.token_ids) for sequence in sequences]
        with torch.no_grad():
            if len(set(lengths)) > MAX_UNPADDED_GROUPS and self._ignores_padding:
                logits = self._call_batch(self.module, batch)
                # Some models change their attention or position scaling with the padded length.
                index = int(np.argmin(lengths))
                expected = self._call_batch(self.module, self.build_batch([sequences[index]]))
                unpadded = torch.cat([logits[:index], expected, logits[index + 1 :]])
                if are_outputs_close(logits, unpadded, self.dtype):
                    return logits
                self._ignores_padding = False
            return self._call_by_length(self.module, batch)

    def call_native(self, inputs: FloatArray) -> Any:
        if self.has_layer_hooks:  # a hook must receive every row, in order
            return super().call_native(inputs)
        return self.predict_sequences(self.read_sequences(inputs))

    @property
    def has_layer_hooks(self) -> bool:
        """Whether any layer has a forward hook."""
        return any(layer._forward_hooks or layer._forward_pre_hooks for layer in self._layers)

    def get_batch_size(self, row_bytes: int) -> int:
        return 1 if self._takes_one_row else self._get_max_batch_size(row_bytes)

    def _get_max_batch_size(self, row_bytes: int) -> int:
        return super().get_batch_size(row_bytes)

    def get_batches(self, inputs: FloatArray) -> list[slice]:
        batches = super().get_batches(inputs)
        if self._ignores_padding:
            return batches
        lengths = [len(sequence.token_ids) for sequence in self.read_sequences(inputs)]
        starts = {batch.start for batch in batches} | set(np.flatnonzero(np.diff(lengths)) + 1)
        return [slice(*bounds) for bounds in pairwise([*sorted(starts), len(inputs)])]

    def copy_for_hooks(self) -> Self:
        clone = super().copy_for_hooks()
        clone._ignores_padding = self._ignores_padding  # a later probe would run the hooks
        clone._takes_one_row = not self._ignores_padding
        return clone

    @cached_property
    def _layers(self) -> list[torch.nn.Module]:
        return list(self.module.modules())

    @cached_property
    def _ignores_padding(self) -> bool:
        """Whether padding leaves the outputs of an odd and of an even token count unchanged."""
        # A target function could read the padded positions.
        if self.pad_id == NO_PAD_TOKEN or self.config.target_function is not None:
            return False
        token_ids = list(self.read_sequences(self.config.probe_inputs[:1])[0].token_ids)
        sequences = [TokenSequence(token_ids[:1] * count + token_ids[-4:]) for count in (1, 2)]
        batch = self.build_batch(sequences, PADDING_PROBE_TOKENS)
        try:
            with torch.no_grad():
                actual = self._call_batch(self.module, batch)
                expected = self._call_by_length(self.module, batch)
        except RuntimeError, ValueError, IndexError:  # the model rejects these token counts
            return False
        return are_outputs_close(actual, expected, self.dtype)

    def _call_batch(self, module: torch.nn.Module, batch: TokenBatch) -> Tensor:
        with use_exact_arithmetic(self.device):
            return extract_logits(module(**batch))

    def _call_by_length(self, module: torch.nn.Module, batch: TokenBatch) -> Tensor:
        """Remove a batch's padding, and call `module` once per token count."""
        lengths, order = batch["attention_mask"].sum(dim=1).sort(stable=True)
        token_counts, row_counts = lengths.unique_consecutive(return_counts=True)
        groups = [
            {name: values[row_indices, :token_count] for name, values in batch.items()}
            for token_count, row_indices in zip(
                token_counts.tolist(), order.split(row_counts.tolist()), strict=True
            )
        ]
        return torch.cat(list(map(partial(self._call_batch, module), groups)))[order.argsort()]
