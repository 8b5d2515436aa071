"""The adapter of Hugging Face models whose rows are padded token ids."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, to_numpy
from xaudit.data.text.tokens import TokenSequence
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.models.pytorch.token_batches import (
    NO_PAD_TOKEN,
    TokenAdapter,
    are_outputs_close,
)


class TokenIdAdapter(TokenAdapter):
    """Reads each row as token ids. Pad tokens before and after its other tokens are padding."""

    _candidate_embedding = None  # gradients are taken on texts

    def supports(self, capability: type) -> bool:
        return capability is not Differentiable and super().supports(capability)

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.long, device=self.device)

    def call_module(self, module: torch.nn.Module, inputs: Any) -> Tensor:
        batch = self.build_batch(self.read_sequences(to_numpy(inputs)), inputs.shape[1])
        return super().call_module(module, batch)

    def read_sequences(self, inputs: FloatArray) -> list[TokenSequence]:
        token_ids = inputs.astype(int)
        has_pad_token = self.pad_id != NO_PAD_TOKEN
        pad_ids = {self.pad_id} if has_pad_token else self.get_special_ids("eos")
        is_token = ~np.isin(token_ids, list(pad_ids))
        if not is_token[:, 0].all() and pad_ids & self.get_special_ids("bos"):
            raise _build_ambiguity_error("starts", pad_ids, "bos")
        may_end_in_eos = not is_token[:, -1].all() and pad_ids & self.get_special_ids("eos")
        if may_end_in_eos and self._reads_final_eos:
            raise _build_ambiguity_error("ends", pad_ids, "eos")
        starts = is_token.argmax(axis=1)
        stops = is_token.any(axis=1) * (inputs.shape[1] - is_token[:, ::-1].argmax(axis=1))
        return [
            TokenSequence(row[start:stop])
            for row, start, stop in zip(token_ids.tolist(), starts, stops, strict=True)
        ]

    def with_input_shift(self, offset: FloatArray) -> ModelAdapter:
        return ModelAdapter.with_input_shift(self, offset)

    @cached_property
    def _reads_final_eos(self) -> bool:
        """Whether an EOS token that is also the pad token changes the output of a sequence."""
        if self.pad_id == NO_PAD_TOKEN:
            return True
        token_ids = [id_ for id_ in self.config.probe_inputs[0].astype(int) if id_ != self.pad_id]
        token_ids = token_ids[:4]
        sequences = [TokenSequence(token_ids), TokenSequence([*token_ids, self.pad_id])]
        without_eos, with_eos = self.predict_sequences(sequences)
        return not are_outputs_close(with_eos, without_eos, self.dtype)


def _build_ambiguity_error(verb: str, pad_ids: set[int], role: str) -> InputError:
    return InputError(
        f"A row of token ids {verb} with {min(pad_ids)}, which is either padding or the model's "
        f"{role}_token_id, and the output depends on which. Pass the texts as X, with the model as "
        "(model, tokenizer)."
    )
