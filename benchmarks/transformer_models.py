"""Calibration scenarios for a small ViT and a tiny language model, each trained in seconds."""

import numpy as np
import torch

import xaudit
from benchmarks import signals
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

TRAIN_ROW_COUNT = 800
PATCH_SIZE = 7
WORDS = [f"w{index}" for index in range(30)]
VOCABULARY = ["[UNK]", "[PAD]", "[BOS]", "?", "no", "yes", *WORDS]
MAX_PROMPT_WORDS = 6


def build_vit_scenario(name, family, seed, row_count):
    """Train a ViT on MNIST; return the context, the sound methods and the other methods."""
    from timm.models import VisionTransformer

    def build_layers():
        return [VisionTransformer(28, PATCH_SIZE, 1, 10, embed_dim=16, depth=2, num_heads=2)]

    X_train, y_train, X, _ = signals.load_mnist().split_rows(row_count, TRAIN_ROW_COUNT, seed)
    [model] = signals.train_network(build_layers, X_train, y_train, seed)
    features = xaudit.Images("patches", size=PATCH_SIZE)
    task = build_task(model, X, background=X_train, features=features, seed=seed, workers=1)
    retrainer = build_retrainer(task.model, (X_train, y_train), None)
    sound_names = ["integrated_gradients", "gradient"]
    other_names = ["lrp", "attention_rollout", "gradcam"]
    return (
        EvaluationContext(task, 2, 5, retrainer=retrainer),
        {label: label for label in sound_names},
        {label: label for label in other_names},
    )


def build_language_scenario(name, family, seed, row_count):
    """Train a GPT-2 to answer whether its prompt's hidden word weights have a positive sum."""
    rng = np.random.default_rng(seed)
    word_weights = rng.standard_normal(len(WORDS))
    model = train_language_model(word_weights, rng, seed)
    lengths = rng.integers(MAX_PROMPT_WORDS - 2, MAX_PROMPT_WORDS + 1, row_count)
    prompts = [" ".join([*rng.choice(WORDS, length), "?"]) for length in lengths]
    features = xaudit.Prompts("words", fixed=r"\?", max_new_tokens=1)
    task = build_task((model, build_tokenizer()), prompts, features=features, seed=seed)
    sound_methods = {"shap": "shap", "occlusion": "occlusion"}
    other_methods = {label: label for label in ("lime", "integrated_gradients", "lrp")}
    return EvaluationContext(task, 2), sound_methods, other_methods


def build_tokenizer():
    """Build a tokenizer with one token for each item of `VOCABULARY`."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    backend = Tokenizer(models.WordLevel(token_ids, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", pad_token="[PAD]", bos_token="[BOS]"
    )


def train_language_model(word_weights, rng, seed):
    """Train on prompts of every length, with answers that are drawn from the sum's sigmoid."""
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    config = GPT2Config(vocab_size=len(VOCABULARY), bos_token_id=2, eos_token_id=2, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = GPT2LMHeadModel(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)
    for length in rng.integers(MAX_PROMPT_WORDS + 1, size=300):
        word_indices = rng.integers(len(WORDS), size=(64, length))
        is_positive = word_weights[word_indices].sum(axis=1) > rng.logistic(size=64)
        question_ids = np.full(len(word_indices), VOCABULARY.index("?"))
        token_ids = np.column_stack([word_indices + VOCABULARY.index(WORDS[0]), question_ids])
        answer_ids = torch.tensor(is_positive + VOCABULARY.index("no"))
        logits = model(torch.tensor(token_ids)).logits[:, -1]
        torch.nn.functional.cross_entropy(logits, answer_ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


SCENARIO_BUILDERS = {"vit": build_vit_scenario, "gpt2": build_language_scenario}
