"""The adapter of Hugging Face generative language models."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, safe_divide, to_numpy
from xaudit.data.text.prompt_codec import PromptCodec, TokenIds
from xaudit.errors import InputError
from xaudit.models import capabilities
from xaudit.models.base import InferenceConfig, ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import EmbeddingGroup
from xaudit.models.output_spec import CONTINUATION_SCALE_NAME, OutputSpec
from xaudit.models.outputs import call_user_function
from xaudit.models.pretrained import repack_model, unpack_model
from xaudit.models.pytorch import continuations, generation, prefix_tree
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.continuations import EmbeddingScorer, ScoredSequence
from xaudit.models.pytorch.cuda import use_exact_arithmetic
from xaudit.models.pytorch.embeddings import EmbeddingAdapter, EmbeddingCodec
from xaudit.results.explanation import OutputScale

MAX_CACHED_CHARACTERS = 2**25
MAX_CALL_TOKENS = (
    2**17
)  # prefixes are shared within a call, and a deadline is checked between calls
_UNSUPPORTED_CAPABILITIES = (
    capabilities.AcceptsTensors,
    capabilities.HasActivations,
    capabilities.HeadTrainable,
    capabilities.Trainable,
)


class LanguageModelAdapter(TorchAdapter):
    """Adapts a generative model as a regression: the log-probability of each row's continuation."""

    codec: PromptCodec

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        module = unpack_model(user_model)[0]
        assert isinstance(config.codec, PromptCodec)
        self._scores: dict[tuple[str, TokenIds], float] = {}
        self._cached_character_count = 0
        self._context_length = generation.get_context_length(module, config.codec.tokenizer)
        self._max_tree_length = prefix_tree.get_max_tree_length(module)
        prompts = config.codec.decode(config.probe_inputs)
        probe_ids = max(generation.tokenize_prompts(config.codec, prompts), key=len)
        self._probe_length = len(probe_ids)
        super().__init__(module, config, scale, template)
        if template is None and not self._max_tree_length:
            call_user_function(
                lambda token_id: continuations.check_causal(self.module, token_id, self.device),
                probe_ids[-1],
            )
        original = user_model if template is None else template.user_model
        self.user_model = repack_model(original, self.module)
        self.disable_threads()  # a fast tokenizer is not thread-safe

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        if template is None:  # the side effects of this call are detected
            self.call_uncached(self.config.probe_inputs[:1])
        return replace(OutputSpec.for_regression(), raw_name=CONTINUATION_SCALE_NAME)

    def supports(self, capability: type) -> bool:
        return capability not in _UNSUPPORTED_CAPABILITIES and super().supports(capability)

    def copy_for_hooks(self) -> Self:
        raise InputError(
            "model is a generative language model, whose layers xaudit doesn't explain. Use method "
            "'shap', 'lime', 'occlusion', 'integrated_gradients' or 'lrp'."
        )

    @property
    def preprocessing_split(self) -> PreprocessingSplit:
        return PreprocessingSplit(np.asarray, self.call_model)

    def get_batch_size(self, row_bytes: int) -> int:
        return max(1, MAX_CALL_TOKENS // self._probe_length)

    def _find_max_device_batch_size(self, template: ModelAdapter | None) -> int:
        return self.max_batch_size  # forward passes are limited by their token count

    def to_tensor(self, array: np.ndarray) -> Any:
        """Tokenize encoded prompts into a list of `ScoredSequence`."""
        return self._tokenize_rows(self._decode_rows(array))

    def call_module(self, module: torch.nn.Module, inputs: Any) -> Tensor:
        with use_exact_arithmetic(self.device):
            return continuations.score_sequences(module, inputs, self.device)

    def call_uncached(self, inputs: FloatArray) -> Any:
        """Score each row alone, so that the result is free of a batch's rounding."""
        sequences = self.to_tensor(inputs)
        with torch.no_grad():
            scores = {item: self.call_module(self.module, [item]) for item in set(sequences)}
        return torch.cat([scores[sequence] for sequence in sequences])

    def call_native(self, inputs: FloatArray) -> Any:
        """Return scores, cached by text because methods and checks share many coalitions."""
        rows = self._decode_rows(inputs)
        if self._cached_character_count > MAX_CACHED_CHARACTERS:
            self._scores.clear()
            self._cached_character_count = 0
        if new_rows := list(dict.fromkeys(row for row in rows if row not in self._scores)):
            sequences = self._tokenize_rows(new_rows)
            with torch.no_grad(), use_exact_arithmetic(self.device):
                if max(len(item.input_ids) for item in sequences) <= self._max_tree_length:
                    scores = prefix_tree.score_prefix_tree(self.module, sequences, self.device)
                else:
                    scores = to_numpy(self.call_module(self.module, sequences))
            self._scores.update(zip(new_rows, scores.tolist(), strict=True))
            self._cached_character_count += sum(len(prompt) for prompt, _ in new_rows)
        return np.array([self._scores[row] for row in rows])

    def iter_embedding_groups(self, inputs: FloatArray) -> Iterator[EmbeddingGroup]:
        module: Any = self.module
        baseline_id = self.codec.tokenizer.convert_tokens_to_ids(self.get_baseline_token())
        for row_index, sequence in enumerate(self.to_tensor(inputs)):
            shares = self._compute_feature_shares(inputs[row_index])
            baseline_ids = np.where(shares.any(axis=1), baseline_id, sequence.prompt_ids)
            token_ids = np.array([sequence.prompt_ids, baseline_ids])
            with torch.no_grad():
                embed_tokens = module.get_input_embeddings()
                embeddings, baseline = embed_tokens(torch.tensor(token_ids, device=self.device))
            offsets = to_numpy(embeddings - baseline)[None]
            codec = EmbeddingCodec(*baseline.shape)
            config = InferenceConfig(codec, offsets, self.config.memory_mb, thread_count=1)
            scorer = EmbeddingScorer(module, baseline, sequence.continuation_ids)
            model = EmbeddingAdapter(scorer, config, self.output_spec.scale, self)
            outputs = model.predict(offsets)
            self._check_embedding_score(outputs[0], self.predict(inputs[[row_index]])[0])
            yield EmbeddingGroup(np.array([row_index]), model, offsets, shares[None], outputs)

    def get_baseline_token(self) -> str:
        tokenizer = self.codec.tokenizer
        token = tokenizer.unk_token or tokenizer.pad_token or tokenizer.eos_token
        if token is None:
            raise InputError(
                "The tokenizer has no unk_token, pad_token or eos_token, but gradient methods "
                "need one as their baseline. Use method 'shap', 'lime' or 'occlusion'."
            )
        return token

    def _check_embedding_score(self, actual: FloatArray, expected: FloatArray) -> None:
        tolerance = 1e-3 + 8 * self.estimate_rounding_error(expected)
        if abs(actual - expected) > tolerance:
            raise InputError(
                f"model scores {actual[0]:.4g} from inputs_embeds but {expected[0]:.4g} from "
                "input_ids, so its gradients are of another function. Use method 'shap', 'lime' "
                "or 'occlusion'."
            )

    def _compute_feature_shares(self, row: FloatArray) -> FloatArray:
        """Return each token's share in each feature, as (token_count, len(row)); 0 if fixed."""
        codec = self.codec
        prompt, spans = codec.decode_with_spans(row)
        rendered = codec.render_prompt(prompt)
        # A template may strip the message. The prefix is found with a character that no text has.
        prefix = codec.render_prompt("\U0010ffff").partition("\U0010ffff")[0]
        is_located = rendered.removeprefix(prefix).lstrip().startswith(prompt.strip())
        if not (codec.tokenizer.is_fast and rendered.startswith(prefix) and is_located):
            raise InputError(
                "Gradient methods align tokens with features, which needs a fast tokenizer and a "
                "chat template that leaves the message unchanged. Use method 'shap' or 'lime'."
            )
        shift = rendered.index(prompt.strip(), len(prefix)) - prompt.index(prompt.strip())
        starts, stops = np.transpose(spans) + shift
        [encoding] = codec.tokenize_prompts([prompt], return_offsets_mapping=True)
        offsets = np.array(encoding["offset_mapping"])
        overlaps = np.minimum(offsets[:, 1:], stops) - np.maximum(offsets[:, :1], starts)
        overlaps = np.pad(overlaps.clip(min=0), [(0, 0), (0, len(row) - len(spans))]).astype(float)
        return safe_divide(overlaps, overlaps.sum(axis=1, keepdims=True), 0)

    def _decode_rows(self, inputs: FloatArray) -> list[tuple[str, TokenIds]]:
        token_ids = [item.token_ids for item in self.codec.get_continuations(inputs)]
        return list(zip(self.codec.decode(inputs), token_ids, strict=True))

    def _tokenize_rows(self, rows: list[tuple[str, TokenIds]]) -> list[ScoredSequence]:
        prompts, continuation_ids = zip(*rows, strict=True)
        prompt_ids = generation.tokenize_prompts(self.codec, prompts)
        sequences = list(map(ScoredSequence, prompt_ids, continuation_ids, strict=True))
        for prompt, sequence in zip(prompts, sequences, strict=True):
            generation.check_context_length(
                self.module, self._context_length, prompt, *map(len, sequence)
            )
        return sequences
