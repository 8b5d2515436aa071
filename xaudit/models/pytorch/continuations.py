"""Log-probabilities of continuations, from a generative model's ordinary forward pass."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xaudit.arrays import iter_slices
from xaudit.data.text.prompt_codec import TokenIds
from xaudit.errors import InputError
from xaudit.models.pytorch.embeddings import get_max_batch_tokens

_SHIFT_METHOD = "prepare_decoder_input_ids_from_labels"


class ScoredSequence(NamedTuple):
    """The tokens of a prompt, and those of the continuation to score."""

    prompt_ids: TokenIds
    continuation_ids: TokenIds

    @property
    def input_ids(self) -> TokenIds:
        """The tokens that a decoder-only model reads; the last one is only predicted."""
        return self.prompt_ids + self.continuation_ids[:-1]


def compute_log_probabilities(logits: Tensor) -> Tensor:
    """Normalize logits over their last axis, in at least single precision."""
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def score_batch(module: Any, continuation_ids: Tensor, **prompt: Tensor) -> Tensor:
    """Sum the continuations' log-probabilities, for a batch without padding.

    Args:
        module: A decoder-only or encoder-decoder language model.
        continuation_ids: Shape (row_count, continuation_length).
        prompt: The prompts as `input_ids` or as `inputs_embeds`.

    Returns:
        Differentiable scores of shape (row_count,).
    """
    continuation_length = continuation_ids.shape[1]
    [(name, values)] = prompt.items()
    arguments: dict[str, Any] = {"use_cache": False}
    if module.config.is_encoder_decoder and hasattr(module, _SHIFT_METHOD):
        arguments["decoder_input_ids"] = getattr(module, _SHIFT_METHOD)(continuation_ids)
    elif module.config.is_encoder_decoder:
        arguments["labels"] = continuation_ids  # the model shifts them into its decoder's input
    else:
        suffix = continuation_ids[:, :-1]
        suffix = suffix if name == "input_ids" else module.get_input_embeddings()(suffix)
        values = torch.cat([values, suffix], dim=1)
        if _accepts_logits_to_keep(module):
            arguments["logits_to_keep"] = continuation_length
    # Without a mask, some models would skip tokens that have the id of the pad token.
    attention_mask = torch.ones(values.shape[:2], dtype=torch.long, device=values.device)
    logits = module(**{name: values}, attention_mask=attention_mask, **arguments).logits
    log_probabilities = compute_log_probabilities(logits[:, -continuation_length:])
    row_indices = torch.arange(len(logits), device=logits.device)[:, None]
    positions = torch.arange(continuation_length, device=logits.device)
    return log_probabilities[row_indices, positions, continuation_ids].sum(dim=1)


class EmbeddingScorer(torch.nn.Module):
    """Scores a continuation, given offsets of shape (row_count, *baseline.shape) for its prompt.

    Args:
        language_model: A Hugging Face generative model.
        baseline: Embeddings of shape (token_count, embedding_dim).
        continuation_ids: The tokens to score.
    """

    def __init__(self, language_model: Any, baseline: Tensor, continuation_ids: TokenIds) -> None:
        super().__init__()
        self.language_model = language_model
        self.baseline = baseline
        self.continuation_ids = continuation_ids
        self.training = False

    def forward(self, offsets: Tensor) -> Tensor:
        token_ids = torch.tensor([self.continuation_ids] * len(offsets), device=offsets.device)
        embeddings = self.baseline + offsets
        return score_batch(self.language_model, token_ids, inputs_embeds=embeddings)


def score_sequences(
    module: Any, sequences: Sequence[ScoredSequence], device: torch.device
) -> Tensor:
    """Score sequences in batches of equal lengths, giving shape (sequence_count,)."""
    groups: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, sequence in enumerate(sequences):
        groups[tuple(map(len, sequence))].append(index)
    scores: dict[int, Tensor] = {}
    for lengths, indices in groups.items():
        for batch in iter_slices(len(indices), get_max_batch_tokens(device) // sum(lengths)):
            prompt_ids, continuation_ids = (
                torch.tensor(token_ids, device=device)
                for token_ids in zip(*(sequences[index] for index in indices[batch]), strict=True)
            )
            batch_scores = score_batch(module, continuation_ids, input_ids=prompt_ids)
            scores.update(zip(indices[batch], batch_scores, strict=True))
    return torch.stack([scores[index] for index in range(len(sequences))])


def check_causal(module: Any, token_id: int, device: torch.device) -> None:
    """Raise an `InputError` if a later token changes an earlier prediction, which would leak."""
    if module.config.is_encoder_decoder:
        return
    with torch.no_grad():
        expected, actual = (
            module(input_ids=token_ids, attention_mask=torch.ones_like(token_ids)).logits[0, 0]
            for token_ids in torch.tensor([[[token_id, 0]], [[token_id, 1]]], device=device)
        )
    tolerance = max(1e-5, 8 * torch.finfo(expected.dtype).eps) * expected.abs().max()
    if (actual - expected).abs().max() > tolerance:
        raise InputError(
            f"model ({type(module).__name__}) attends to later tokens, but the log-probability of "
            "a continuation needs a causal model. Load it with is_decoder=True, if it has that."
        )


def _accepts_logits_to_keep(module: Any) -> bool:
    wrapped = module.get_base_model() if hasattr(module, "peft_config") else module
    return "logits_to_keep" in inspect.signature(wrapped.forward).parameters
