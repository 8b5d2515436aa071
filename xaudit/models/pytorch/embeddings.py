"""A text classifier above its embedding layer, as a differentiable model of token embeddings."""

from contextlib import ExitStack
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray
from xaudit.data.codec import InputCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.errors import InputError
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.token_batches import TokenBatch, extract_logits

MAX_CPU_BATCH_TOKENS = 1024
MAX_GPU_BATCH_TOKENS = 16_384


def get_max_batch_tokens(device: torch.device) -> int:
    """Return the maximum number of tokens in one forward pass on `device`."""
    return MAX_CPU_BATCH_TOKENS if device.type == "cpu" else MAX_GPU_BATCH_TOKENS


class EmbeddingClassifier(torch.nn.Module):
    """Classifies offsets from baseline embeddings, of shape (row_count, *baseline.shape).

    The classifier still receives token ids, by which it finds the token to pool, the positions and
    a decoder's input. Only the result of looking them up is replaced.

    Args:
        classifier: A copy of a Hugging Face sequence classifier, which takes hooks.
        baseline: Embeddings of shape (token_count, embedding_dim).
        batch: The keyword arguments of one row, with special tokens where all rows have them.
    """

    def __init__(self, classifier: Any, baseline: Tensor, batch: TokenBatch) -> None:
        super().__init__()
        self.classifier = classifier
        self.baseline = baseline
        self.batch = batch
        self.training = False
        self.config = classifier.config
        weight = classifier.get_input_embeddings().weight
        # An encoder and a decoder may have separate layers with the same weight.
        self._lookup_layers = [
            layer
            for layer in classifier.modules()
            if isinstance(layer, torch.nn.Embedding) and layer.weight is weight
        ]

    def forward(self, offsets: Tensor) -> Tensor:
        batch = {name: values.repeat(len(offsets), 1) for name, values in self.batch.items()}
        replace_lookup = partial(self._replace_lookup, self.baseline + offsets)
        with ExitStack() as stack:
            for layer in self._lookup_layers:
                stack.enter_context(layer.register_forward_hook(replace_lookup, prepend=True))
            return extract_logits(self.classifier(**batch))

    def _replace_lookup(self, embeddings: Tensor, _layer: Any, args: Any, output: Tensor) -> Tensor:
        """Insert `embeddings` where a layer looks up the ids, padded, shifted or transposed."""
        if not args or args[0].ndim != 2:
            return output
        for row_axis, start in product((0, 1), (0, 1)):
            token_ids = args[0].movedim(row_axis, 0)
            stop = min(token_ids.shape[1], start + embeddings.shape[1])
            expected_ids = self.batch["input_ids"][:, : stop - start].expand(len(embeddings), -1)
            if torch.equal(token_ids[:, start:stop], expected_ids):
                values = output.movedim(row_axis, 0)
                parts = [values[:, :start], embeddings[:, : stop - start], values[:, stop:]]
                return torch.cat(parts, dim=1).movedim(0, row_axis).contiguous()
        return output


class EmbeddingAdapter(TorchAdapter):
    """Adapts an `EmbeddingClassifier`, limiting batches by their token count."""

    def get_batch_size(self, row_bytes: int) -> int:
        token_count = self.codec.feature_mask.feature_count
        batch_size = get_max_batch_tokens(self.device) // token_count
        return max(2, min(batch_size, self._max_device_batch_size))


class EmbeddingCodec(InputCodec):
    """Describes rows of shape (token_count, embedding_dim), in which each token is a feature."""

    kind = "text"

    def __init__(self, token_count: int, embedding_dim: int) -> None:
        self.feature_mask = FeatureMask.from_ids(np.indices((token_count, embedding_dim))[0])

    def encode(self, data: Any, role: str = "X") -> FloatArray:
        raise InputError(
            f"{role}= is not supported for text, where every path starts at the mask token. "
            f"Omit {role}=."
        )

    def decode(self, inputs: FloatArray) -> Any:
        return inputs

    def aggregate_gradients(self, gradients: FloatArray) -> FloatArray:
        return np.linalg.norm(gradients, axis=-1)
