"""Construction of the task of a generative language model."""

import re
from typing import Any

import numpy as np

from xaudit.data.background_factory import build_background
from xaudit.data.containers import check_row_order
from xaudit.data.text.codec import read_texts
from xaudit.data.text.prompt_codec import Continuation, PromptCodec
from xaudit.data.text.prompt_layout import read_prompt_layout
from xaudit.errors import InputError
from xaudit.models import pretrained
from xaudit.models.base import InferenceConfig
from xaudit.models.target import OutputIndexTarget
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

MAX_PROBE_ROWS = 2


def check_prompt_arguments(task: str | None, output: str | None, **arguments: Any) -> None:
    """Raise an `InputError` for an argument that is set, but doesn't apply to a language model."""
    arguments["task"] = None if task == "regression" else task
    arguments["output"] = None if output == "raw" else output
    for name, value in arguments.items():
        if value is not None:
            raise InputError(
                f"{name} is given, but model is a generative language model, whose score is the "
                f"log-probability of a continuation. Omit {name}=, and pass any expected "
                "continuations as target=."
            )


def check_no_chat_template(model: Any, tokenizer: Any) -> None:
    """Refuse a generative model with a chat template, which a target function would bypass."""
    if pretrained.is_language_model(model) and getattr(tokenizer, "chat_template", None):
        raise InputError(
            "target is a function, so the generative model would read X without the tokenizer's "
            "chat template. Pass continuations as target=, or set tokenizer.chat_template = None "
            "to have the texts read as they are."
        )


def build_prompt_task(
    model: Any,
    X: Any,
    *,
    background: Any,
    target: Any,
    features: Any,
    seed: int,
    memory_mb: float,
) -> ExplanationTask:
    """Encode the prompts with their continuations. The arguments are those of `build_task`."""
    from xaudit.models.pytorch.language_model import LanguageModelAdapter

    module, tokenizer = pretrained.unpack_model(model)
    if isinstance(X, list | tuple) and X and isinstance(X[0], list | dict):
        raise InputError(
            f"Row 0 of X is a {type(X[0]).__name__}, but a prompt must be a string. Pass the "
            "user's message, and any system message as features=xaudit.Prompts(system=...)."
        )
    prompts = read_texts(X, "X")
    check_row_order(target, X, "target")
    tokenizer = pretrained.resolve_tokenizer(module, tokenizer)
    codec = PromptCodec(prompts, tokenizer, read_prompt_layout(features))
    if not isinstance(target, Explanation):  # its rows may be a subset of the explained ones
        _check_fixed_pattern(codec.options.fixed, prompts)
    inputs = codec.encode(prompts, "X", _resolve_continuations(module, codec, prompts, target))
    background_inputs = inputs
    if background is not None and background is not X:
        texts = read_texts(background, "background")
        shared_target = target if isinstance(target, str) else None
        continuations = _resolve_continuations(module, codec, texts, shared_target)
        background_inputs = codec.encode(texts, "background", continuations)
    config = InferenceConfig(codec, inputs[:MAX_PROBE_ROWS], memory_mb)
    task = ExplanationTask(
        LanguageModelAdapter(model, config),
        inputs,
        OutputIndexTarget(np.zeros(len(inputs), dtype=int)),
        codec.build_feature_mask(inputs),
        build_background(codec, background_inputs),
        seed,
        origin=(np.arange(len(inputs)), len(inputs)),
    )
    return task.with_target(None)


def _check_fixed_pattern(pattern: str | None, prompts: list[str]) -> None:
    """Raise an `InputError` if `pattern` is given, but has no non-empty match in any prompt."""
    if pattern and not any(match[0] for text in prompts for match in re.finditer(pattern, text)):
        raise InputError(
            f"fixed={pattern!r} matches no text in any prompt of X, so nothing would be fixed. "
            "It is a regular expression: pass literal text through re.escape, or omit fixed=."
        )


def _resolve_continuations(
    module: Any, codec: PromptCodec, prompts: list[str], target: Any
) -> list[Continuation]:
    """Return each prompt's continuation: the greedy one, a given text, or an explanation's."""
    from xaudit.models.pytorch import generation

    if target is None:
        return generation.generate_continuations(module, codec, prompts)
    texts = target.target if isinstance(target, Explanation) else target
    texts = read_texts([texts] * len(prompts) if isinstance(texts, str) else texts, "target")
    if len(texts) != len(prompts):
        raise InputError(
            f"target has {len(texts)} continuations, but X has {len(prompts)} prompts. Pass one "
            "string, or one per prompt."
        )
    if isinstance(target, Explanation) and target.target_token_ids is not None:
        # A greedy continuation's tokens may differ from those that its text is split into.
        stored = list(map(Continuation, map(str, texts), target.target_token_ids, strict=True))
        if all(_is_spelled_by_tokens(item, codec.tokenizer) for item in stored):
            return stored
    return [
        generation.tokenize_continuation(module, codec, prompt, str(text))
        for prompt, text in zip(prompts, texts, strict=True)
    ]


def _is_spelled_by_tokens(continuation: Continuation, tokenizer: Any) -> bool:
    """Return whether stored token ids mean their text, as they don't under another tokenizer."""
    decoded = tokenizer.decode(list(continuation.token_ids), clean_up_tokenization_spaces=False)
    return bool(decoded.strip() == continuation.text.strip())
