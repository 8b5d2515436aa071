"""Attribution of DistilGPT2's answer to ten sentences. The reference is all 1,024 coalitions."""

from functools import partial

import numpy as np
import torch
from captum import attr
from transformers import AutoModelForCausalLM, AutoTokenizer

import xaudit
from benchmarks.harness import Comparison, compute_relative_error
from examples.planted_answers import FEATURES, MODEL_NAME, build_questions

TARGET_SPEEDUP = 2
SETTING = "DistilGPT2, 10 sentences"


def run_captum(model, prompt, answer, method_class, **options):
    """Run captum's LLM attribution with one forward pass per coalition, its fastest setting."""
    module, tokenizer = model
    context, question = prompt.split("\n")
    sentences = [f"{sentence.strip()}." for sentence in context.split(".")[:-1]]

    def build_prompt(*kept_sentences):
        context = " ".join(filter(None, kept_sentences))
        return f"{context}\n{question}" if context else question

    with torch.no_grad(), torch.random.fork_rng():
        torch.manual_seed(0)
        result = attr.LLMAttribution(method_class(module), tokenizer).attribute(
            attr.TextTemplateInput(build_prompt, sentences),
            target=torch.tensor(tokenizer(answer).input_ids),
            forward_in_tokens=False,
            **options,
        )
    return np.asarray(result.seq_attr)[None]


def run_xaudit(model, prompt, answer, method, **options):
    return xaudit.explain(
        model, [prompt], method, target=answer, features=FEATURES, progress=False, **options
    ).values


def iter_comparisons():
    model = (
        AutoModelForCausalLM.from_pretrained(MODEL_NAME),
        AutoTokenizer.from_pretrained(MODEL_NAME),
    )
    prompts, answers, _ = build_questions(5)
    run_peer = partial(run_captum, model, prompts[-1], str(answers[-1]))
    run_own = partial(run_xaudit, model, prompts[-1], str(answers[-1]))
    yield Comparison(
        "Occlusion, 1 prompt",
        SETTING,
        partial(run_own, "occlusion"),
        {"captum FeatureAblation": (partial(run_peer, attr.FeatureAblation), TARGET_SPEEDUP)},
        partial(compute_relative_error, expected=run_peer(attr.FeatureAblation)),
    )
    peers = {
        "captum ShapleyValueSampling": partial(run_peer, attr.ShapleyValueSampling, n_samples=10),
        "captum KernelShap": partial(run_peer, attr.KernelShap, n_samples=100),
    }
    yield Comparison(
        "SHAP, 1 prompt",
        SETTING,
        partial(run_own, "shap", exact=False, samples=4),
        {name: (run, TARGET_SPEEDUP) for name, run in peers.items()},
        partial(compute_relative_error, expected=run_own("shap", exact=True)),
    )
