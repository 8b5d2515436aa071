"""The adapter of Hugging Face text classifiers."""

from collections.abc import Iterator
from functools import cached_property
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.text.codec import TextCodec
from xaudit.data.text.tokens import TokenSequence, get_baseline_token
from xaudit.errors import InputError
from xaudit.models.base import InferenceConfig, ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import EmbeddingGroup
from xaudit.models.pretrained import repack_model, unpack_model
from xaudit.models.pytorch.embeddings import (
    EmbeddingAdapter,
    EmbeddingClassifier,
    EmbeddingCodec,
    get_max_batch_tokens,
)
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.models.pytorch.token_batches import TokenAdapter
from xaudit.results.explanation import OutputScale

MAX_CACHED_TEXTS = 2**16
BYTES_PER_WORD = 8  # an encoded text has one 64-bit id per word
FORWARD_PASSES_PER_CALL = 4  # `call_native` deduplicates its texts and batches them by length
EMBEDDING_TOLERANCE = 1e-3  # of the largest output


class TextAdapter(TokenAdapter):
    """Adapts a sequence classifier: it is called on strings, and differentiated at embeddings."""

    codec: TextCodec

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        self._logits_by_text: dict[Any, FloatArray] = {}
        super().__init__(unpack_model(user_model)[0], config, scale, template)
        original = user_model if template is None else template.user_model
        self.user_model = repack_model(original, self.module)
        self.disable_threads()  # a fast tokenizer is not thread-safe

    def read_sequences(self, inputs: FloatArray) -> list[TokenSequence]:
        """Tokenize without padding, and raise an `InputError` if a text is too long."""
        sequences = self.codec.tokenize(inputs)
        max_tokens = self._get_max_token_count()
        for row, (token_ids, _) in zip(inputs, sequences, strict=True):
            if len(token_ids) > max_tokens:
                text = "".join(self.codec.decode_pieces(row[None])[0])
                raise InputError(
                    f"The text {shorten(text, 40)!r} has {len(token_ids)} tokens, but the model "
                    f"reads {max_tokens} at most. Shorten or split it; xaudit never truncates."
                )
        return sequences

    def to_tensor(self, array: np.ndarray) -> Any:
        """Tokenize encoded texts into the module's padded keyword arguments."""
        return self.build_batch(self.read_sequences(array))

    def call_native(self, inputs: FloatArray) -> Any:
        """Return logits, cached by text because masked versions of short texts often repeat."""
        if self.has_layer_hooks:
            return super().call_native(inputs)
        texts = self.codec.get_row_keys(inputs)
        if len(self._logits_by_text) > MAX_CACHED_TEXTS:
            self._logits_by_text.clear()
        new_indices = {
            text: index for index, text in enumerate(texts) if text not in self._logits_by_text
        }
        if new_indices:
            sequences = self.read_sequences(inputs[list(new_indices.values())])
            self._cache_logits(dict(zip(new_indices, sequences, strict=True)))
        return np.array([self._logits_by_text[text] for text in texts])

    def call_uncached(self, inputs: FloatArray) -> Any:
        return self.convert_outputs(super().call_native(inputs))

    def _cache_logits(self, sequences: dict[Any, TokenSequence]) -> None:
        """Predict distinct texts in batches of similar token count, the longest first."""
        pending = sorted(sequences, key=lambda text: -len(sequences[text].token_ids))
        while pending:
            token_count = max(1, len(sequences[pending[0]].token_ids))
            batch_size = max(1, get_max_batch_tokens(self.device) // token_count)
            batch = pending[:batch_size]
            pending = pending[batch_size:]
            logits = self.predict_sequences([sequences[text] for text in batch])
            self._logits_by_text.update(zip(batch, to_numpy(logits), strict=True))

    @property
    def preprocessing_split(self) -> PreprocessingSplit:
        return PreprocessingSplit(np.asarray, self.call_model)

    def _get_max_batch_size(self, row_bytes: int) -> int:
        word_count = row_bytes // BYTES_PER_WORD
        return max(1, FORWARD_PASSES_PER_CALL * get_max_batch_tokens(self.device) // word_count)

    def iter_embedding_groups(self, inputs: FloatArray) -> Iterator[EmbeddingGroup]:
        alignments = self.codec.align_tokens(inputs)
        sequences = self.read_sequences(inputs)
        baseline_id = self.codec.tokenizer.convert_tokens_to_ids(self.get_baseline_token())
        expected_outputs = self.predict(inputs)
        special_ids = self.get_special_ids("pad", "bos", "eos", "sep")
        for row_indices in _group_rows(sequences, special_ids):
            token_ids = np.array([sequences[index].token_ids for index in row_indices])
            is_special = np.array([alignments[index].is_special for index in row_indices])
            baseline = self._embed_tokens(np.where(is_special[0], token_ids[0], baseline_id))
            offsets = to_numpy(self._embed_tokens(token_ids) - baseline)
            codec = EmbeddingCodec(*baseline.shape)
            config = InferenceConfig(codec, offsets, self.config.memory_mb, thread_count=1)
            # With the baseline's ids, the check below detects a model that reads them elsewhere.
            is_fixed = is_special[0] | np.isin(token_ids[0], list(special_ids))
            passed_ids = np.where(
                is_fixed | (baseline_id in special_ids), token_ids[0], baseline_id
            )
            batch = self.build_batch(
                [sequences[row_indices[0]]._replace(token_ids=passed_ids.tolist())]
            )
            module = EmbeddingClassifier(self._hookable_module, baseline, batch)
            model = EmbeddingAdapter(module, config, self.output_spec.scale, self)
            outputs = model.predict(offsets)
            self._check_embedded_outputs(outputs, expected_outputs[row_indices])
            word_shares = np.array([alignments[index].word_shares for index in row_indices])
            word_shares = word_shares * (1 - is_special[..., None])
            yield EmbeddingGroup(row_indices, model, offsets, word_shares, outputs)

    def _check_embedded_outputs(self, actual: FloatArray, expected: FloatArray) -> None:
        """Refuse a model whose outputs at a text's embeddings aren't its outputs for the text."""
        magnitude = np.abs(expected).max(keepdims=True).ravel()
        tolerance = EMBEDDING_TOLERANCE * magnitude + self.estimate_rounding_error(magnitude)
        if (difference := np.abs(actual - expected).max()) > tolerance[0]:
            raise InputError(
                f"The output of model at the embeddings of a text differs by {difference:.3g} from "
                "its output for that text, so it also reads the token ids elsewhere, and its "
                "gradients miss that. Use method 'occlusion', 'shap' or 'lime'."
            )

    def get_baseline_token(self) -> str:
        return get_baseline_token(self.codec.tokenizer)

    @cached_property
    def _hookable_module(self) -> torch.nn.Module:
        return copy_sharing_parameters(self.module)

    def _embed_tokens(self, token_ids: IntArray) -> Tensor:
        """Look up (..., token_count) ids, giving shape (..., token_count, embedding_dim)."""
        module: Any = self.module
        with torch.no_grad():
            return module.get_input_embeddings()(torch.tensor(token_ids, device=self.device))

    def _get_max_token_count(self) -> float:
        position_count = getattr(self.module.config, "max_position_embeddings", None) or np.inf
        if position_count < 0:  # XLNet's value for no limit
            position_count = np.inf
        # RoBERTa's position ids start after its padding index.
        embedding_layer = getattr(self.module.base_model, "embeddings", None)
        first_position = getattr(embedding_layer, "padding_idx", -1) + 1
        return min(self.codec.tokenizer.model_max_length, position_count - first_position)


def _group_rows(sequences: list[TokenSequence], special_ids: set[int]) -> list[IntArray]:
    """Group the indices of rows with the same segments and positions of `special_ids`."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for row_index, (token_ids, type_ids) in enumerate(sequences):
        structure = tuple(id_ if id_ in special_ids else None for id_ in token_ids)
        groups.setdefault((structure, tuple(type_ids)), []).append(row_index)
    return list(map(np.array, groups.values()))
