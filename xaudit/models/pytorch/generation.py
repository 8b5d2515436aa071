"""The tokens of prompts and of their continuations, which are given or generated greedily."""

from collections.abc import Sequence
from textwrap import shorten
from typing import Any

import numpy as np
import torch

from xaudit.data.text.prompt_codec import Continuation, PromptCodec, TokenIds
from xaudit.errors import InputError
from xaudit.models.outputs import call_user_function
from xaudit.models.pytorch.cuda import use_exact_arithmetic
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.optional import import_optional

_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")


def get_context_length(module: Any, tokenizer: Any) -> int:
    """Return the maximum number of tokens that the model reads."""
    config = module.config.get_text_config()
    return (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "max_seq_len", None)
        or tokenizer.model_max_length
    )


def tokenize_prompts(codec: PromptCodec, prompts: Sequence[str]) -> list[TokenIds]:
    """Return each prompt's tokens. One without any gets the start token, to predict from."""
    tokenizer = codec.tokenizer
    start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    rows = [tuple(encoding["input_ids"]) for encoding in codec.tokenize_prompts(prompts)]
    if start_id is None and not all(rows):
        raise InputError(
            "A prompt is empty when all its features are removed, but the tokenizer has no "
            "bos_token or eos_token to start from. Keep some text with Prompts(fixed=...)."
        )
    return [token_ids or (start_id,) for token_ids in rows]


def check_context_length(
    module: Any, context_length: int, prompt: str, prompt_length: int, continuation_length: int
) -> None:
    """Raise an `InputError` unless the tokens of a prompt and its continuation fit the model."""
    lengths = (prompt_length, continuation_length)
    if (max(lengths) if module.config.is_encoder_decoder else sum(lengths)) > context_length:
        raise InputError(
            f"The prompt {shorten(prompt, 40)!r} has {prompt_length} tokens with any chat template "
            f"and its continuation needs {continuation_length}, but the model's context length is "
            f"{context_length}. Shorten it; xaudit never truncates."
        )


def tokenize_continuation(module: Any, codec: PromptCodec, prompt: str, text: str) -> Continuation:
    """Tokenize a continuation as it is after its prompt, or alone if the two share a token."""
    context = "" if module.config.is_encoder_decoder else codec.render_prompt(prompt)
    context_ids, joint_ids, own_ids = codec.tokenizer(
        [context, context + text, text], add_special_tokens=False, truncation=False, verbose=False
    )["input_ids"]
    is_prefix = joint_ids[: len(context_ids)] == context_ids
    token_ids = (joint_ids[len(context_ids) :] if is_prefix else None) or own_ids
    if not token_ids:
        raise InputError(
            f"target has the continuation {text!r}, which has no tokens, but at least one is "
            "required. Pass the text to score, or omit target= for the greedy continuation."
        )
    return Continuation(text, tuple(token_ids))


def generate_continuations(
    module: Any, codec: PromptCodec, prompts: Sequence[str]
) -> list[Continuation]:
    """Decode each prompt greedily, without the model's sampling settings or penalties.

    A continuation excludes its end-of-sequence token, unless it has no other.
    """
    tokenizer = codec.tokenizer
    settings: dict[str, Any] = {
        name: getattr(module.generation_config, name, None) for name in _TOKEN_SETTINGS
    }
    if settings["eos_token_id"] is None:
        settings["eos_token_id"] = tokenizer.eos_token_id
    end_ids = np.ravel(settings["eos_token_id"]).tolist()
    clone: Any = copy_sharing_parameters(module).eval()
    generator = clone.get_base_model() if hasattr(clone, "peft_config") else clone
    is_encoder_decoder = module.config.is_encoder_decoder
    context_length = get_context_length(module, tokenizer)

    def generate_tokens(prompt_ids: TokenIds) -> list[int]:
        used_length = 1 if is_encoder_decoder else len(prompt_ids)
        generator.generation_config = import_optional("transformers", "text").GenerationConfig(
            max_new_tokens=min(codec.options.max_new_tokens, context_length - used_length),
            pad_token_id=end_ids[0],
            do_sample=False,
            **settings,
        )
        input_ids = torch.tensor([prompt_ids], device=module.device)
        with use_exact_arithmetic(module.device):
            output = clone.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids))
        return output[0, used_length:].tolist()

    rows = dict(zip(prompts, tokenize_prompts(codec, prompts), strict=True))
    for prompt, prompt_ids in rows.items():
        check_context_length(module, context_length, prompt, len(prompt_ids), 1)
    continuations = {}
    for prompt, prompt_ids in rows.items():
        token_ids = call_user_function(generate_tokens, prompt_ids)
        if len(token_ids) > 1 and token_ids[-1] in end_ids:
            token_ids.pop()
        # Some tokenizers write a token's leading space only after another token.
        context_ids = [] if is_encoder_decoder else list(prompt_ids)
        context, joint, own = (
            tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (context_ids, context_ids + token_ids, token_ids)
        )
        text = joint.removeprefix(context) if joint.startswith(context) else own
        continuations[prompt] = Continuation(text, tuple(token_ids))
    return [continuations[prompt] for prompt in prompts]
