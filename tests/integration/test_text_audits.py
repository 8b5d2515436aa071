"""Audits of text classifiers."""

import pytest
from helpers import load_real_data
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from text_fixtures import TEXTS, build_tiny_bert

import xaudit
from xaudit import metrics
from xaudit.data.text.codec import split_words


def test_audit_passes_occlusion_and_fails_word_lengths_on_real_sentences():
    table = load_real_data("sentiment_sentences.csv")
    texts = table.iloc[:, 0].tolist()
    train = texts[30:], table.label[30:]
    model = make_pipeline(CountVectorizer(), LogisticRegression()).fit(*train)

    def count_letters(model, texts, target):
        return [[len(word) for word in split_words(text)] for text in texts]

    result = xaudit.audit(
        model,
        texts[:30],
        train=train,
        methods=["occlusion", count_letters],
        metrics=[name for name, metric in metrics.METRICS.items() if metric.family == "fidelity"],
        perturbations=3,
        permutations=4,
        progress=False,
    )
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    assert set(verdicts["occlusion"].drop("sparsity")) == {"pass"}
    assert verdicts["count_letters", "fidelity"] == "fail"
    assert verdicts["count_letters", "data_randomization"] == "fail"
    assert not result.not_scored.reason.str.contains("Error").any(), result.not_scored.values


def test_audit_runs_every_check_on_transformers_pipeline():
    transformers = pytest.importorskip("transformers")
    model, tokenizer = build_tiny_bert()
    pipeline = transformers.pipeline(
        "text-classification", model, tokenizer=tokenizer, device="cpu"
    )
    received_types = set()

    def record_model_type(model, texts, target):
        received_types.add(type(model))
        return xaudit.explain(model, texts, "gradient", target=target)

    result = xaudit.audit(
        pipeline,
        TEXTS,
        train=(TEXTS, ["LABEL_0", "LABEL_1"] * 2 + ["LABEL_0"]),
        fit="head",
        methods=["deeplift", "lime", record_model_type],
        perturbations=2,
        permutations=2,
        progress=False,
    )
    assert "not_run" not in set(result.verdicts.verdict), result
    assert received_types == {type(pipeline)}


def test_stability_check_runs_on_text_of_max_sequence_length():
    texts = ["bad " * 22, "good good good", *TEXTS]
    options = {"methods": "gradient", "checks": "stability", "progress": False}
    result = xaudit.audit(build_tiny_bert(), texts, **options)
    assert result.verdicts.verdict[0] != "not_run"
