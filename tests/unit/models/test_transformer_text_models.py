"""Hugging Face text classifiers: tokenization, masking, padding and outputs."""

from copy import deepcopy

import numpy as np
import pytest
from scipy.special import expit
from text_fixtures import TEXTS, assert_word_values_close, build_tiny_bert, tokenize_with_baseline

import xaudit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift"])
def test_word_attributions_satisfy_completeness_with_subword_tokens(method):
    model, tokenizer = build_tiny_bert()
    explanation = xaudit.explain((model, tokenizer), TEXTS, method, target=1)
    for text, values, prediction in zip(
        TEXTS, explanation.values, explanation.prediction, strict=True
    ):
        token_ids = torch.cat(tokenize_with_baseline(tokenizer, text))
        logit, baseline_logit = model(token_ids).logits[:, 1].tolist()
        assert prediction == pytest.approx(logit, abs=1e-5)
        tolerance = 0.006 * np.abs(values).sum() + 1e-5
        assert values.sum() == pytest.approx(logit - baseline_logit, abs=tolerance)


def test_removed_word_is_replaced_by_single_mask_token():
    model, tokenizer = build_tiny_bert()
    explanation = xaudit.explain((model, tokenizer), ["good,bad"], "occlusion", target=0)
    logit, *masked_logits = (
        model(**tokenizer(text, return_tensors="pt")).logits[0, 0].item()
        for text in ["good,bad", "[MASK],bad", "good [MASK] bad", "good, [MASK]"]
    )
    assert_word_values_close(explanation, [logit - np.array(masked_logits)], atol=1e-5)


def test_text_longer_than_max_sequence_length_is_rejected():
    with pytest.raises(xaudit.InputError, match="has 32 tokens, but the model reads 24"):
        xaudit.explain(build_tiny_bert(), ["bad " * 30], "occlusion")


def test_transformer_without_tokenizer_is_rejected():
    model, _ = build_tiny_bert()
    with pytest.raises(xaudit.InputError, match=r"as \(model, tokenizer\)"):
        xaudit.explain(model, TEXTS, "occlusion")


def test_decoder_without_padding_token_matches_unbatched_predictions():
    _, tokenizer = build_tiny_bert()
    config = transformers.GPT2Config(vocab_size=21, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2ForSequenceClassification(config).eval()
    explanation = xaudit.explain((model, tokenizer), TEXTS, "occlusion", target=1)
    with torch.no_grad():
        expected = [model(torch.tensor([tokenizer(text).input_ids])).logits[0, 1] for text in TEXTS]
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-5)
    assert model.config.pad_token_id is None


def test_multilabel_probability_is_sigmoid_of_logit():
    shared_model, tokenizer = build_tiny_bert()
    model = deepcopy(shared_model)
    model.config.problem_type = "multi_label_classification"
    logits, probabilities = (
        xaudit.explain((model, tokenizer), TEXTS, "deeplift", output=output).prediction
        for output in ("raw", "probability")
    )
    np.testing.assert_allclose(probabilities, expit(logits), atol=1e-6)


def test_regression_with_several_outputs_is_not_a_classifier():
    shared_model, tokenizer = build_tiny_bert()
    model = deepcopy(shared_model)
    model.config.problem_type = "regression"
    explanation = xaudit.explain((model, tokenizer), TEXTS[:1], "deeplift", target=1)
    expected = model(**tokenizer(TEXTS[0], return_tensors="pt")).logits[0, 1].item()
    assert explanation.prediction[0] == pytest.approx(expected, abs=1e-5)
    assert (explanation.task, explanation.scale_name) == ("regression", "prediction")
    with pytest.raises(xaudit.InputError, match="no 'probability' output"):
        xaudit.explain((model, tokenizer), TEXTS, "deeplift", output="probability")


@pytest.mark.parametrize("method", ["occlusion", "integrated_gradients"])
def test_one_logit_classes_have_opposite_values(method):
    shared_model, tokenizer = build_tiny_bert()
    model = deepcopy(shared_model)
    model.classifier = torch.nn.Linear(model.config.hidden_size, 1).eval()
    model.config.num_labels = 1
    regression = xaudit.explain((model, tokenizer), TEXTS, method)
    negative = xaudit.explain((model, tokenizer), TEXTS, method, task="binary", target=0)
    np.testing.assert_allclose(negative.values, -regression.values, atol=1e-6)


def test_pipeline_of_unsupported_task_is_refused():
    from transformers import pipeline

    model, tokenizer = build_tiny_bert()
    zero_shot = pipeline("zero-shot-classification", deepcopy(model), tokenizer=tokenizer)
    with pytest.raises(xaudit.InputError, match="for the task 'zero-shot-classification'"):
        xaudit.explain(zero_shot, TEXTS)
