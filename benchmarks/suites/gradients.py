"""IG, EG and DeepLIFT on MLPs. captum runs at its fastest batch size."""

from functools import partial

import numpy as np
import torch
from captum import attr

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, compute_relative_error, format_row_count, time_call

# method: (label, row count, candidate batch sizes for captum)
WORKLOADS = {
    "integrated_gradients": ("IG", 5000, (64, 256, 1024)),
    "expected_gradients": ("EG", 1000, (8, 32, 128)),
    "deeplift": ("DeepLIFT", 20_000, (1024, 4096, 10_000)),
}
REFERENCE_ROW_COUNT = 50


def attribute_in_batches(attribute, X, batch_size):
    return np.concatenate([attribute(batch).detach().numpy() for batch in X.split(batch_size)])


def tune_batch_size(attribute, X, batch_sizes):
    """Return a function that attributes `X` at the fastest of `batch_sizes`."""

    def measure_seconds(batch_size):
        run_trial = partial(attribute_in_batches, attribute, X[: 2 * max(batch_sizes)], batch_size)
        return min(time_call(run_trial)[1] for _ in range(2))

    return partial(attribute_in_batches, attribute, X, min(batch_sizes, key=measure_seconds))


def run_xaudit(network, X, method, **options):
    return xaudit.explain(network, X, method, target=1, **options).values


def iter_network_comparisons(name, hidden_size):
    fitted = tables.fit_model(name, "mlp", 20_000, hidden_size=hidden_size)
    network = fitted.model
    X = torch.tensor(fitted.X, dtype=torch.float32)
    background = torch.tensor(fitted.X_train[:100], dtype=torch.float32)
    integrate_gradients = partial(attr.IntegratedGradients(network).attribute, target=1)
    peers = {
        "integrated_gradients": integrate_gradients,
        "expected_gradients": partial(
            attr.GradientShap(network).attribute, baselines=background, n_samples=400, target=1
        ),
        "deeplift": partial(attr.DeepLift(network).attribute, target=1),
    }
    X_reference = X[:REFERENCE_ROW_COUNT]
    values_by_baseline = [
        integrate_gradients(X_reference, baseline[None], n_steps=100).numpy()
        for baseline in background
    ]
    expected_values = {
        "integrated_gradients": integrate_gradients(X_reference, n_steps=4000).numpy(),
        "expected_gradients": np.mean(values_by_baseline, axis=0),
        "deeplift": peers["deeplift"](X_reference).detach().numpy(),
    }
    options = {"expected_gradients": {"background": background, "samples": 50}}
    for method, (label, max_row_count, batch_sizes) in WORKLOADS.items():
        one_row = [] if method == "deeplift" else [(1, 1)]  # DeepLIFT's is in `one_row`
        for row_count, target_speedup in [(max_row_count, 2), *one_row]:
            run_peer = tune_batch_size(peers[method], X[:row_count], batch_sizes)
            yield Comparison(
                f"{label}, {format_row_count(row_count)}",
                f"{name}, MLP 2 × {hidden_size}",
                partial(run_xaudit, network, X[:row_count], method, **options.get(method, {})),
                {"captum": (run_peer, target_speedup)},
                partial(compute_relative_error, expected=expected_values[method]),
                fitted.row_counter,
            )


def iter_comparisons():
    yield from iter_network_comparisons("taiwan", 64)
    yield from iter_network_comparisons("adult", 256)
