"""One row of DeepLIFT against captum, and one row's counterfactuals against DiCE."""

from functools import partial

import torch
from captum.attr import DeepLift

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison
from benchmarks.suites import counterfactuals


def iter_deeplift_comparisons():
    for name, hidden_size in [("taiwan", 64), ("adult", 256), ("german", 32)]:
        fitted = tables.fit_model(name, "mlp", 1, hidden_size=hidden_size)
        row = torch.tensor(fitted.X, dtype=torch.float32)
        yield Comparison(
            "DeepLIFT, 1 row",
            f"{name}, MLP 2 × {hidden_size}",
            partial(xaudit.explain, fitted.model, fitted.X, "deeplift", target=1),
            {"captum": (partial(DeepLift(fitted.model).attribute, row, target=1), 1)},
            row_counter=fitted.row_counter,
        )


def iter_counterfactual_comparisons():
    for setting, model, X_train, X in counterfactuals.iter_settings():
        explainer = counterfactuals.build_dice_explainer(X_train, model)
        run_peer = partial(explainer.generate_counterfactuals, X[:1], total_CFs=4, random_seed=0)
        yield Comparison(
            "Counterfactuals, 1 row",
            setting,
            partial(xaudit.explain, model, X[:1], "counterfactual", background=X_train),
            {"DiCE, random": (run_peer, 3)},
        )


def iter_comparisons():
    yield from iter_deeplift_comparisons()
    yield from iter_counterfactual_comparisons()
