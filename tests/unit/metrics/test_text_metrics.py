"""Metrics on texts of different lengths."""

import numpy as np
import pytest
from text_fixtures import TEXTS, WORD_WEIGHTS, get_word_weights, predict_sentiment

import xaudit
from xaudit import metrics


def test_values_and_scores_are_independent_of_padding():
    def predict_scores(texts):
        return np.tanh(predict_sentiment(texts) / 4)

    unpadded = xaudit.explain(predict_scores, TEXTS[:1], "lime")
    padded = xaudit.explain(predict_scores, TEXTS, "lime")
    np.testing.assert_allclose(unpadded.values[0], padded.values[0, :4])
    assert metrics.gini(unpadded)[0] == pytest.approx(metrics.gini(padded)[0])
    for name in ["comprehensiveness", "sufficiency", "faithfulness_estimate", "monotonicity"]:
        padded_score = xaudit.measure(name, padded, predict_scores)[0]
        assert xaudit.measure(name, unpadded, predict_scores)[0] == pytest.approx(padded_score)


def test_fidelity_metrics_match_closed_forms_for_additive_text_model():
    explanation = xaudit.explain(predict_sentiment, TEXTS, "shap")
    max_weights = np.array([max(weights) for weights in get_word_weights(TEXTS)])
    comprehensiveness = metrics.comprehensiveness(explanation, predict_sentiment, k=1)
    np.testing.assert_allclose(comprehensiveness, max_weights)
    sufficiency = metrics.sufficiency(explanation, predict_sentiment, k=1)
    np.testing.assert_allclose(sufficiency, predict_sentiment(TEXTS) - max_weights)
    np.testing.assert_allclose(metrics.deletion_share(explanation, predict_sentiment).mean(), 1)


def test_relevance_mass_requires_one_rationale_flag_per_word():
    explanation = xaudit.explain(predict_sentiment, TEXTS, "shap")
    rationales = [[word in WORD_WEIGHTS for word in words] for words in explanation.words]
    np.testing.assert_allclose(metrics.relevance_mass(explanation, rationales), 1)
    with pytest.raises(xaudit.InputError, match="Row 0 has 4 features"):
        metrics.relevance_mass(explanation, [rationale[1:] for rationale in rationales])
