"""Short texts, an additive model of their words, and a small transformer."""

from functools import cache

import numpy as np
import pytest

from xaudit.data.text.codec import split_words

WORD_WEIGHTS = {"good": 2.0, "bad": -3.0, "fine": 0.5, "very": 0.25}
TEXTS = ["good, very good", "bad", "a fine day but a very bad night!", "It isn't bad.", "good,bad"]


def get_word_weights(texts):
    """Return the exact attributions of `predict_sentiment`: one list of weights per text."""
    return [[WORD_WEIGHTS.get(word, 0) for word in split_words(text)] for text in texts]


def predict_sentiment(texts):
    """Return the sum of each text's word weights, shape (row_count,)."""
    return np.array([sum(weights) for weights in get_word_weights(texts)])


def assert_word_values_close(explanation, expected, atol=1e-6):
    """Assert that each row's word values equal `expected` and that its padding is zero."""
    for values, word_count, expected_values in zip(
        explanation.values, explanation.lengths, expected, strict=True
    ):
        np.testing.assert_allclose(values[:word_count], expected_values, atol=atol)
        assert not values[word_count:].any()


@cache
def build_tiny_bert():
    """Return a shared (model, tokenizer) pair; the tokenizer splits "good" into two tokens."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] go ##od bad fine very a day but night it isn t ' , . !"
    vocabulary = {token: index for index, token in enumerate(tokens.split())}
    tokenizer = transformers.BertTokenizerFast(vocabulary)
    config = transformers.BertConfig(
        vocab_size=21,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=24,
        initializer_range=0.3,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.BertForSequenceClassification(config).eval(), tokenizer


def tokenize_with_baseline(tokenizer, text):
    """Return token ids of shape (1, token_count), and a copy with non-special tokens masked."""
    token_ids = tokenizer(text, return_tensors="pt").input_ids
    baseline_ids = token_ids.clone()
    baseline_ids[0, 1:-1] = tokenizer.mask_token_id
    return token_ids, baseline_ids
