"""Explanations and audits of generative language models, from Python and the command line."""

import json
import runpy
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from language_model_fixtures import (
    PROMPTS,
    SENTENCES,
    build_language_model,
    build_tokenizer,
    score_alone,
    torch,
    transformers,
)
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app
from xaudit.models.pytorch.continuations import ScoredSequence
from xaudit.models.pytorch.prefix_tree import build_prefix_tree, score_prefix_tree


@pytest.fixture(scope="module")
def model():
    return build_language_model(), build_tokenizer()


def sample_prompts(count):
    rng = np.random.default_rng(0)
    return [" ".join(rng.permutation(SENTENCES)[:4]) for _ in range(count)]


def favor_last(model, X, target):
    assert all(isinstance(continuation, str) for continuation in target)
    return np.tile([0.0, 0, 0, 1], (len(X), 1))


def test_shap_equals_permutation_average_with_template_and_fixed_spans():
    module = build_language_model()
    tokenizer = build_tokenizer(has_chat_template=True)
    prompt = f"Text: {' '.join(SENTENCES[:3])}\nQ: Who?"
    continuations = ["Anna", "Ben has"]
    features = xaudit.Prompts("sentences", fixed="Text:|Q:.*", system="Be brief.")
    explanation = xaudit.explain(
        (module, tokenizer), [prompt] * 2, "shap", target=continuations, features=features
    )

    def score_coalition(indices, continuation):
        context = "".join(f" {SENTENCES[index]}" for index in sorted(indices))
        text = (
            f"<|start|>system\nBe brief.<|end|><|start|>user\nText:{context}\nQ: Who?<|end|>"
            "<|start|>assistant\n"
        )
        return score_alone(module, tokenizer, text, tokenizer(continuation).input_ids)

    for values, continuation in zip(explanation.values, continuations, strict=True):
        expected = np.zeros(3)
        for order in permutations(range(3)):
            scores = [score_coalition(order[:count], continuation) for count in range(4)]
            expected[list(order)] += np.diff(scores) / 6
        np.testing.assert_allclose(values, expected, atol=1e-4)
    assert explanation.target.tolist() == continuations
    assert "continuation 'Anna'" in repr(explanation)


@pytest.mark.parametrize("method", ["shap", "lime", "occlusion", "gradient"])
def test_row_values_do_not_depend_on_other_rows(model, method):
    options = {"target": " in Rome", "features": "sentences"}
    together = xaudit.explain(model, PROMPTS, method, **options)
    alone = xaudit.explain(model, PROMPTS[1:], method, **options)
    assert together.lengths.tolist() == [4, 3]
    np.testing.assert_allclose(together.values[1], [*alone.values[0], 0], atol=1e-4)


def test_gradients_reach_features_inside_a_chat_template():
    module = build_language_model()
    tokenizer = build_tokenizer(has_chat_template=True)
    explanation = xaudit.explain((module, tokenizer), [" user tea "], "gradient", target="Anna")
    prefix_length = len(tokenizer("<|start|>user\n").input_ids)
    text = "<|start|>user\nuser tea<|end|><|start|>assistant\nAnna"
    input_ids = torch.tensor([tokenizer(text).input_ids])
    embeddings = module.get_input_embeddings()(input_ids).detach().requires_grad_()
    count = len(explanation.target_token_ids[0])
    logits = module(inputs_embeds=embeddings).logits[0, -count - 1 : -1]
    score = logits.log_softmax(1)[range(count), input_ids[0, -count:]].sum()
    norms = torch.autograd.grad(score, embeddings)[0][0].norm(dim=1)[prefix_length:]
    lengths = [len(tokenizer(word).input_ids) for word in ("user", " tea")]
    expected = [part.sum() for part in norms[: sum(lengths)].split(lengths)]
    np.testing.assert_allclose(explanation.values[0], expected, rtol=1e-3)


def test_shared_prefixes_pass_once_and_prompts_get_no_logits():
    module = build_language_model()
    sequences = [ScoredSequence((5, 6, 7, last), (8, 9)) for last in (10, 11, 12)]
    assert len(build_prefix_tree(sequences).token_ids) == 3 + 3 * 2
    shapes = []
    module.lm_head.register_forward_hook(lambda _, inputs, logits: shapes.append(logits.shape[:2]))
    score_prefix_tree(module, sequences, torch.device("cpu"))
    assert shapes == [(1, 3 * 2)]
    shapes.clear()  # the hook selects the plain forward pass
    xaudit.explain((module, build_tokenizer()), PROMPTS, "occlusion", target=".")
    assert max(length for _, length in shapes) <= 2


def test_saved_greedy_explanation_is_measured_on_its_own_tokens(model, tmp_path):
    features = xaudit.Prompts("sentences", fixed="Is the door", max_new_tokens=6)
    explanation = xaudit.explain(model, PROMPTS, "occlusion", features=features)
    explanation.save(tmp_path)
    loaded = xaudit.load(tmp_path)
    assert repr(loaded) == repr(explanation)
    assert loaded.data == PROMPTS
    expected = explanation.values.max(axis=1, where=explanation.values != 0, initial=-np.inf)
    actual = xaudit.metrics.comprehensiveness(loaded, model, k=1)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "log-probability" in loaded._repr_html_()


def test_audit_passes_shap_and_fails_a_method_that_favors_the_last_sentence(model, tmp_path):
    result = xaudit.audit(
        model,
        sample_prompts(32),
        features=xaudit.Prompts("sentences", max_new_tokens=1),
        methods=["shap", favor_last],
        background=PROMPTS,
        checks=["fidelity"],
        rosenfeld=False,
    )
    result.save(tmp_path / "audit")
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    assert verdicts["shap", "fidelity"] == "pass"
    assert verdicts["favor_last", "fidelity"] == "fail"
    xaudit.load(tmp_path / "audit").to_html(tmp_path / "report.html", rows=True)
    assert "log-probability" in (tmp_path / "report.html").read_text("utf-8")


def test_occlusion_is_stable_and_only_it_depends_on_the_model():
    result = xaudit.audit(
        (build_language_model(num_hidden_layers=1), build_tokenizer()),
        sample_prompts(16),
        target=" in",
        features="sentences",
        methods=["occlusion", favor_last],
        checks=["stability", "model_randomization"],
        perturbations=2,
        rosenfeld=False,
    )
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    assert verdicts["occlusion"].tolist() == ["pass", "pass"]
    assert verdicts["favor_last", "model_randomization"] == "fail"


def test_lrp_equals_attnlrp_written_as_gradient_hooks(model):
    module = build_language_model()
    tokenizer = model[1]
    explanation = xaudit.explain(model, ["Carl sells tea"], "lrp", target=" in")

    def scale_gradient(values, factor):
        return factor * values + ((1 - factor) * values).detach()

    def apply_identity_rule(layer, inputs, outputs):
        return inputs[0] * (outputs / inputs[0]).detach()

    factors = {"q_proj": 0.25, "k_proj": 0.25, "v_proj": 0.5, "gate_proj": 0.5, "up_proj": 0.5}
    for name, layer in module.named_modules():
        if name.endswith(("norm", "act_fn")):
            layer.register_forward_hook(apply_identity_rule)
        elif factor := factors.get(name.rpartition(".")[2]):
            layer.register_forward_hook(
                lambda *args, factor=factor: scale_gradient(args[2], factor)
            )
    input_ids = torch.tensor([tokenizer("Carl sells tea").input_ids])
    embeddings = module.get_input_embeddings()(input_ids).detach().requires_grad_()
    [token_id] = explanation.target_token_ids[0]
    score = module(inputs_embeds=embeddings).logits[0, -1].log_softmax(0)[token_id]
    relevance = (torch.autograd.grad(score, embeddings)[0] * embeddings.detach())[0].sum(dim=1)
    lengths = [len(tokenizer(word).input_ids) for word in ("Carl", " sells", " tea")]
    expected = [part.sum() for part in relevance.split(lengths)]
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-3)


def test_planted_answer_example_runs_on_a_tiny_model(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/planted_answers.py"))
    model = build_language_model(max_position_embeddings=512), build_tokenizer()
    prompts, answers, planted_indices = example["build_questions"](3)
    for prompt, answer, index in zip(prompts, answers, planted_indices, strict=True):
        assert prompt.split(".")[index].endswith(answer)
    example["rank_sentences"](model, 1)
    assert "ranks the planted sentence first" in capsys.readouterr().out


def test_commands_explain_and_audit_a_saved_model(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in model:
        part.save_pretrained("lm")
    pd.DataFrame({"prompt": PROMPTS, "answer": [" 007", " in Rome"]}).to_csv("x.csv", index=False)
    arguments = ["lm", "x.csv", "--text", "prompt", "--features", "sentences"]
    runner = CliRunner()
    output = runner.invoke(
        app, ["explain", *arguments, "--label", "answer", "--row", "0", "--json"]
    )
    assert output.exit_code == 0, output.output
    printed = json.loads(output.stdout)
    expected = xaudit.explain(model, PROMPTS[:1], target=" 007", features="sentences")
    assert printed["target"] == [" 007"]
    np.testing.assert_allclose(printed["values"], expected.values, atol=1e-4)
    options = ["--target", "12", "--methods", "occlusion", "--checks", "fidelity", "--out", "out"]
    output = runner.invoke(app, ["audit", *arguments, *options])
    assert (tmp_path / "out/report.html").exists(), output.output
    assert xaudit.load("out").explanations["occlusion"].target.tolist() == ["12", "12"]


def test_text_generation_pipeline_equals_its_model(model):
    pipeline = transformers.pipeline("text-generation", model=model[0], tokenizer=model[1])
    actual, expected = (
        xaudit.explain(source, PROMPTS, "occlusion", target=" in") for source in (pipeline, model)
    )
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


def test_unsupported_pipeline_is_refused_by_its_task(model):
    pipeline = transformers.pipeline("feature-extraction", model=model[0], tokenizer=model[1])
    with pytest.raises(xaudit.InputError, match=r"'feature-extraction'.*text-generation"):
        xaudit.explain(pipeline, PROMPTS)


def test_bidirectional_model_is_refused():
    with pytest.raises(xaudit.InputError, match="attends to later tokens"):
        xaudit.explain((build_language_model("bert"), build_tokenizer()), PROMPTS, target=" in")


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (["tea " * 200], {}, r"has \d+ tokens .* context length is 128"),
        (["tea " * 200], {"target": "a"}, "context length is 128"),
        (["tea"], {"target": " tea" * 200}, "context length is 128"),
        (PROMPTS, {"target": ["a"]}, "1 continuations, but X has 2"),
        (PROMPTS, {"target": ""}, "no tokens"),
        (PROMPTS, {"target": 1}, "target must be a list of texts"),
        (PROMPTS, {"output": "probability"}, "generative language model"),
        (PROMPTS, {"features": xaudit.Prompts(fixed=".*")}, "has no words outside"),
        (PROMPTS, {"features": xaudit.Prompts(fixed="Q:|x*")}, "matches no text"),
        (PROMPTS, {"features": xaudit.Prompts(chat=True)}, "no chat template"),
        (PROMPTS, {"method": "attention_rollout", "target": "a"}, "has no target"),
        (PROMPTS, {"method": "neuron_shapley", "layer": "model.norm"}, "whose layers"),
        ([[{"role": "user", "content": "tea"}]], {}, "must be a string"),
        ({"input_ids": [[3]], "attention_mask": [[1]]}, {}, "X is a dict with the keys"),
        (PROMPTS, {"target": dict.fromkeys(PROMPTS, " in")}, "target is a dict with the keys"),
        (PROMPTS, {"background": {"text": PROMPTS}}, "background is a dict with the keys"),
        (PROMPTS, {"target": len, "features": "sentences"}, "target is a function"),
    ],
)
def test_invalid_request_is_refused_with_its_cause(model, X, options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(model, X, **options)


def test_prompt_in_the_chat_template_needs_chat_false(model):
    chat_model = model[0], build_tokenizer(has_chat_template=True)
    X = ["<|start|>user\nCarl sells<|end|>"]
    with pytest.raises(xaudit.InputError, match="already be in the chat template"):
        xaudit.explain(chat_model, X)
    features = xaudit.Prompts(chat=False, fixed="user")
    explanation = xaudit.explain(chat_model, X, target="a", features=features)
    assert explanation.words == (("Carl", "sells"),)


def test_target_function_is_refused_with_a_chat_template(model):
    def score_next_token(outputs):
        return outputs.logits[:, -1, 5]

    X = ["Carl sells"]
    chat_model = model[0], build_tokenizer(has_chat_template=True)
    with pytest.raises(xaudit.InputError, match="without the tokenizer's chat template"):
        xaudit.explain(chat_model, X, "occlusion", target=score_next_token)


def test_sentences_are_refused_for_a_classifier():
    with pytest.raises(xaudit.InputError, match="generative language model"):
        xaudit.explain(lambda texts: np.ones(len(texts)), PROMPTS, features="sentences")
