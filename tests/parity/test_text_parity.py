"""Text attributions against the captum, lime and shap packages."""

import numpy as np
import pytest
import shap
from lime.lime_text import LimeTextExplainer
from scipy.special import expit
from text_fixtures import (
    TEXTS,
    assert_word_values_close,
    build_tiny_bert,
    get_word_weights,
    predict_sentiment,
    tokenize_with_baseline,
)

import xaudit

TEXTS_WITH_REPEATS = ["good very good", "a fine day but a very bad night"]


def test_text_lime_matches_lime_package():
    def predict_probabilities(texts):
        return expit(np.outer(predict_sentiment(texts), [-1, 1]))

    text = "very good day but bad night"
    explanation = xaudit.explain(
        predict_probabilities, [text], "lime", target=1, output="probability", samples=20_000
    )
    explainer = LimeTextExplainer(bow=False, feature_selection="none", random_state=0)
    reference = explainer.explain_instance(text, predict_probabilities, num_samples=10_000)
    expected = [weight for _, weight in sorted(reference.local_exp[1])]
    assert_word_values_close(explanation, [expected], atol=0.01)


def test_word_integrated_gradients_match_summed_captum_token_attributions():
    attr = pytest.importorskip("captum.attr")
    model, tokenizer = build_tiny_bert()
    token_ids, baseline_ids = tokenize_with_baseline(tokenizer, TEXTS[0])
    explainer = attr.LayerIntegratedGradients(
        lambda x: model(x).logits, model.get_input_embeddings()
    )
    embedding_values = explainer.attribute(token_ids, baseline_ids, target=1, n_steps=200)
    token_values = embedding_values.sum(-1)[0].numpy()
    expected = np.add.reduceat(token_values[1:-1], [0, 2, 3, 4])
    explanation = xaudit.explain(
        (model, tokenizer), TEXTS[:1], "integrated_gradients", target=1, steps=200
    )
    assert_word_values_close(explanation, [expected], atol=1e-4)


def test_wrapped_shap_text_explainer_recovers_word_weights():
    masker = shap.maskers.Text(r"\W+")
    method = xaudit.wrap(lambda model: shap.Explainer(model, masker))
    explanation = xaudit.explain(predict_sentiment, TEXTS_WITH_REPEATS, method)
    assert_word_values_close(explanation, get_word_weights(TEXTS_WITH_REPEATS))


def test_lime_bag_of_words_weights_are_divided_among_occurrences():
    def predict_probabilities(texts):
        return 0.5 + np.outer(predict_sentiment(texts), [-1, 1]) / 20

    texts = TEXTS_WITH_REPEATS
    explainer = LimeTextExplainer(random_state=0)
    precomputed = [explainer.explain_instance(text, predict_probabilities) for text in texts]
    weights_by_text = [dict(reference.as_list()) for reference in precomputed]
    expected = [
        [weights[word] / text.split().count(word) for word in text.split()]
        for weights, text in zip(weights_by_text, texts, strict=True)
    ]
    for method in (xaudit.wrap(lambda model: LimeTextExplainer(random_state=0)), precomputed):
        explanation = xaudit.explain(predict_probabilities, texts, method, target=1)
        assert explanation.output == "probability"
        assert_word_values_close(explanation, expected)
