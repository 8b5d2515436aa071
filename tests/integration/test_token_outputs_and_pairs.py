"""Token classification, question answering, text pairs and tokenizer output."""

import numpy as np
import pytest
from text_fixtures import TEXTS, assert_word_values_close, build_tiny_bert

import xaudit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PAIRS = [("good day", "very bad"), ("bad", "a good night, but fine"), ("it isn't", "good")]


def build_bert(head):
    classifier, tokenizer = build_tiny_bert()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(transformers, f"BertFor{head}")(classifier.config).eval(), tokenizer


def score_with_masks(model, encoding, score, masked_positions):
    """Return the score of one row for each list of token positions to mask."""
    scores = []
    for positions in masked_positions:
        token_ids = encoding["input_ids"].clone()
        token_ids[0, positions] = build_tiny_bert()[1].mask_token_id
        scores.append(score(model(**{**encoding, "input_ids": token_ids})).item())
    return np.array(scores)


def score_answer(outputs):
    return outputs.start_logits[:, 5] + outputs.end_logits[:, 6]


# "good" has two tokens, so that replacing it by one would move the others.
CASES = [
    ("TokenClassification", ("good bad day",), lambda y: y.logits[:, 3, 1], [[1, 2], [3], [4]]),
    ("QuestionAnswering", PAIRS[0], score_answer, [[1, 2], [3], [5], [6]]),
    ("SequenceClassification", PAIRS[0], None, [[1, 2], [3], [5], [6]]),
]


@pytest.mark.parametrize(("head", "texts", "function", "word_positions"), CASES)
def test_words_are_removed_without_moving_tokens(head, texts, function, word_positions):
    model, tokenizer = build_bert(head)
    score, *masked_scores, base_score = score_with_masks(
        model,
        tokenizer(*texts, return_tensors="pt"),
        function or (lambda outputs: outputs.logits[:, 1]),
        [[], *word_positions, np.concatenate(word_positions)],
    )
    arguments = ((model, tokenizer), [texts if len(texts) == 2 else texts[0]])
    occlusion = xaudit.explain(*arguments, "occlusion", target=function or 1)
    assert_word_values_close(occlusion, [score - np.array(masked_scores)], atol=1e-5)
    for method in ("shap", "integrated_gradients", "deeplift"):
        explanation = xaudit.explain(*arguments, method, target=function or 1)
        tolerance = 0.01 * np.abs(explanation.values).sum()
        assert explanation.base_values[0] == pytest.approx(base_score, abs=1e-5)
        assert explanation.values.sum() == pytest.approx(score - base_score, abs=tolerance)


@pytest.mark.parametrize("method", ["shap", "deeplift"])
def test_values_of_a_pair_do_not_depend_on_the_other_rows(method):
    pairs = [*PAIRS, ("very", "bad good day")]  # as many words as the first
    together = xaudit.explain(build_tiny_bert(), pairs, method, target=1)
    alone = [
        xaudit.explain(build_tiny_bert(), [pair], method, target=1).values[0] for pair in pairs
    ]
    assert_word_values_close(together, alone, atol=1e-4)
    assert together.data == pairs


def test_function_never_receives_padding():
    model, tokenizer = build_bert("TokenClassification")

    def score_last_token(outputs):
        return outputs.logits[:, -1, 0]

    explanation = xaudit.explain((model, tokenizer), TEXTS, "occlusion", target=score_last_token)
    expected = [score_last_token(model(**tokenizer(text, return_tensors="pt"))) for text in TEXTS]
    np.testing.assert_allclose(explanation.prediction, torch.cat(expected).detach(), atol=1e-5)


def test_substitutes_keep_each_token_in_its_position_and_segment():
    from xaudit.tasks.builder import build_task

    task = build_task(build_tiny_bert(), PAIRS)
    rng = np.random.default_rng(0)
    neighbors = task.background.sample_neighbors(task.inputs, 1, 0.5, rng)[:, 0]
    masked = task.background.sample_baselines("mask", neighbors, 1, rng).values
    for inputs in (neighbors, masked):
        for actual, original in zip(*map(task.codec.tokenize, (inputs, task.inputs)), strict=True):
            assert actual.type_ids == original.type_ids
            assert actual.token_ids != original.token_ids


def test_audit_of_question_answering_is_saved_and_reported(tmp_path):
    words = ["good", "bad", "fine", "very", "day", "night"]
    pairs = [(f"{first} day", f"a {second} but") for first in words for second in words]
    result = xaudit.audit(
        build_bert("QuestionAnswering"),
        pairs,
        methods=["occlusion"],
        target=lambda outputs: outputs.start_logits.logsumexp(1),
        out=tmp_path,
    )
    verdicts = result.verdicts.set_index("check").verdict
    assert (verdicts["fidelity"], verdicts["model_randomization"]) == ("pass", "pass")
    loaded = xaudit.load(tmp_path)
    assert loaded.explanations["occlusion"].data == pairs
    loaded.to_html(tmp_path / "page.html", rows=True)
    assert "night" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("rows", [TEXTS[:3], PAIRS[:2]])
def test_tokenizer_output_has_the_outputs_of_its_unpadded_rows(rows, side):
    model, tokenizer = build_tiny_bert()
    encoding = tokenizer(rows, padding=True, padding_side=side, return_tensors="pt")
    actual, expected = (
        xaudit.explain((model, tokenizer), data, "occlusion", target=1) for data in (encoding, rows)
    )
    np.testing.assert_allclose(actual.prediction, expected.prediction, atol=1e-5)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mask": [[1] * 7] * 2}, "Row 1 of X decodes to"),
        ({"attention_mask": [[1] * 7]}, r"X\['attention_mask'\] must have one sequence per row"),
        ({"position_ids": [[0] * 7] * 2}, "has the keys"),
    ],
)
def test_tokenizer_output_that_no_text_reproduces_is_refused(changes, message):
    model, tokenizer = build_tiny_bert()
    encoding = {**tokenizer(["good, very bad", "bad"], padding=True), **changes}
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain((model, tokenizer), encoding, "occlusion")


def test_pairs_and_single_texts_cannot_be_mixed():
    with pytest.raises(xaudit.InputError, match="background holds texts, but X holds pairs"):
        xaudit.explain(build_tiny_bert(), PAIRS, "occlusion", background=TEXTS)
    with pytest.raises(xaudit.InputError, match="Row 1 of X is 'bad'"):
        xaudit.explain(build_tiny_bert(), [PAIRS[0], "bad"], "occlusion")
