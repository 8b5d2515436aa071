"""Every architecture's scores equal its own forward pass on each prompt alone."""

import numpy as np
import pytest
from language_model_fixtures import (
    PROMPTS,
    SENTENCES,
    build_language_model,
    build_tokenizer,
    score_alone,
    torch,
)

import xaudit
from xaudit.models.pytorch import prefix_tree

EXPERT_OPTIONS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "factor": 8.0,
    "original_max_position_embeddings": 20,
}
TREE_CASES = [
    *(
        (name, EXPERT_OPTIONS if name == "qwen3_moe" else {})
        for name in prefix_tree.TREE_MODEL_TYPES
    ),
    ("llama", {"_attn_implementation": "eager"}),
]
PLAIN_CASES = [
    ("bloom", {}),
    ("gpt_neo", {"attention_types": [[["global", "local"], 1]], "window_size": 4}),
    ("mamba", {}),
    ("mistral", {"sliding_window": 4}),
    ("opt", {"ffn_dim": 16, "word_embed_proj_dim": 16}),
    ("llama", {"rope_parameters": LONG_ROPE}),
    ("t5", {}),
]


@pytest.mark.parametrize(("model_type", "options"), TREE_CASES + PLAIN_CASES)
def test_occlusion_equals_forward_passes_on_each_prompt(model_type, options, monkeypatch):
    monkeypatch.setattr(prefix_tree, "CPU_CHUNK_TOKENS", 19)
    model = build_language_model(model_type, **options)
    tokenizer = build_tokenizer()
    explanation = xaudit.explain(
        (model, tokenizer), PROMPTS[:1], "occlusion", target=" in Rome", features="sentences"
    )
    token_ids = tokenizer(" in Rome").input_ids
    score = score_alone(model, tokenizer, PROMPTS[0], token_ids)
    prompts = [" ".join(SENTENCES[:index] + SENTENCES[index + 1 : 4]) for index in range(4)]
    expected = [score - score_alone(model, tokenizer, prompt, token_ids) for prompt in prompts]
    np.testing.assert_allclose(explanation.prediction, [score], atol=1e-4)
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-4)
    assert np.abs(expected).max() > 1e-3
    shares_prefixes = prefix_tree.get_max_tree_length(model) >= 100
    assert shares_prefixes == ((model_type, options) in TREE_CASES)


@pytest.mark.parametrize(
    ("model_type", "method"),
    [*((name, "integrated_gradients") for name in ("gpt2", "gemma", "t5")), ("llama", "deeplift")],
)
def test_complete_method_adds_up_from_replaced_feature_tokens(model_type, method):
    model = build_language_model(model_type)
    tokenizer = build_tokenizer()
    explanation = xaudit.explain(
        (model, tokenizer),
        ["Carl sells tea. It rains"],
        method,
        target=" in Rome",
        features=xaudit.Prompts(fixed=" It rains"),
    )
    baseline = "<|end|>" * len(tokenizer("Carl sells tea.").input_ids) + " It rains"
    expected = score_alone(model, tokenizer, baseline, explanation.target_token_ids[0])
    np.testing.assert_allclose(explanation.base_values, [expected], atol=1e-4)
    assert explanation.words == (("Carl", "sells", "tea", "."),)
    total = explanation.prediction[0] - expected
    assert abs(explanation.values.sum() - total) < 0.02 * np.abs(explanation.values).sum()


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_default_target_is_greedy_despite_generation_settings(model_type):
    model = build_language_model(model_type)
    tokenizer = build_tokenizer()
    input_ids = torch.tensor([tokenizer(PROMPTS[0]).input_ids])
    expected = model.generate(input_ids, max_new_tokens=5, do_sample=False)[0, -5:].tolist()
    model.generation_config.update(do_sample=True, repetition_penalty=50.0)
    explanation = xaudit.explain(
        (model, tokenizer),
        PROMPTS[:1],
        "occlusion",
        features=xaudit.Prompts("sentences", max_new_tokens=5),
    )
    assert explanation.target_token_ids == (tuple(expected),)
    assert explanation.target.tolist() == [tokenizer.decode(expected)]
    score = score_alone(model, tokenizer, PROMPTS[0], expected)
    np.testing.assert_allclose(explanation.prediction, [score], atol=1e-4)
    assert model.generation_config.do_sample
