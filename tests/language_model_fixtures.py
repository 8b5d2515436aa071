"""Tiny random-weight language models, their tokenizer, and reference scores."""

from functools import cache

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content | trim }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SENTENCES = [
    "Anna lives in Paris.",
    "Ben has a red car.",
    "The sky is blue!",
    "Is the door open?",
    "Carl sells tea.",
    "It rains in Rome.",
]
PROMPTS = [" ".join(SENTENCES[:4]), " ".join(SENTENCES[3:])]
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
}


@cache
def build_tokenizer(has_chat_template=False):
    """Return a byte-level BPE tokenizer that adds no start token, as GPT-2's."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([" ".join(SENTENCES)], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|end|>",
        chat_template=CHAT_TEMPLATE if has_chat_template else None,
    )


def build_language_model(model_type="llama", **options):
    """Return a decoder-only model for `build_tokenizer`, or for "t5" an encoder-decoder model."""
    sizes = _SIZES
    auto_class = transformers.AutoModelForCausalLM
    if model_type == "t5":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
        sizes["decoder_start_token_id"] = 0
        auto_class = transformers.AutoModelForSeq2SeqLM
    token_ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(build_tokenizer()), **sizes | token_ids | options
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return auto_class.from_config(config).eval()


def score_alone(model, tokenizer, prompt, continuation_ids):
    """Return a continuation's log-probability, from one plain forward pass per token."""
    prompt_ids = tokenizer(prompt).input_ids or [tokenizer.eos_token_id]
    score = 0.0
    for index, token_id in enumerate(continuation_ids):
        previous_ids = list(continuation_ids[:index])
        inputs = {"input_ids": prompt_ids + previous_ids}
        if model.config.is_encoder_decoder:
            inputs = {"input_ids": prompt_ids, "decoder_input_ids": [0, *previous_ids]}
        with torch.no_grad():
            logits = model(**{name: torch.tensor([ids]) for name, ids in inputs.items()}).logits
        score += float(logits[0, -1].log_softmax(0)[token_id])
    return score
