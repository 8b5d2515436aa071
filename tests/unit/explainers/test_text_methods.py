"""Attribution methods on texts, with words as features."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from text_fixtures import TEXTS, assert_word_values_close, get_word_weights, predict_sentiment

import xaudit
from xaudit.data.text.codec import split_words


@pytest.mark.parametrize("method", ["shap", "kernel_shap", "occlusion"])
@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_each_word_occurrence_is_separate_feature(method, container):
    explanation = xaudit.explain(predict_sentiment, container(TEXTS), method)
    assert explanation.words[0] == ("good", ",", "very", "good")
    assert_word_values_close(explanation, get_word_weights(TEXTS))
    assert explanation[2].to_frame().word.tolist() == split_words(TEXTS[2])


def test_text_probabilities_are_explained_as_log_odds_by_default():
    def predict_probabilities(texts):
        return expit(np.outer(3 * predict_sentiment(texts), [-1, 1]))

    explanation = xaudit.explain(predict_probabilities, TEXTS, "shap", target=1)
    assert explanation.output == "raw"
    expected = [3 * np.array(weights) for weights in get_word_weights(TEXTS)]
    assert_word_values_close(explanation, expected, atol=1e-4)
