"""Stability metrics and a full audit of an MLP, against Quantus with shap, lime and captum."""

from functools import partial

import numpy as np
import quantus
import torch
from captum import attr
from sklearn.datasets import make_classification

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, RowCounter
from benchmarks.suites.black_box import run_permutation_shap
from benchmarks.suites.lime import run_lime_package

NEIGHBOR_COUNT = 10
QUANTUS_OPTIONS = {"disable_warnings": True, "normalise": False}
STABILITY_METRICS = {
    "max_sensitivity": quantus.MaxSensitivity,
    "average_sensitivity": quantus.AvgSensitivity,
    "local_lipschitz": quantus.LocalLipschitzEstimate,
    "relative_input_stability": quantus.RelativeInputStability,
    "relative_output_stability": quantus.RelativeOutputStability,
    "relative_representation_stability": quantus.RelativeRepresentationStability,
}


def predict_logit(model, X):
    """Return the logits of class 1."""
    with torch.no_grad():
        return model(torch.as_tensor(X, dtype=torch.float32)).numpy()[:, 1]


def run_captum(attribution_class, model, X, **options):
    inputs = torch.as_tensor(X, dtype=torch.float32)
    return attribution_class(model).attribute(inputs, target=1, **options).detach().numpy()


def build_peer_explainers(background):
    """Build each method as a Quantus `explain_func`, at its library's default budget."""
    baselines = torch.tensor(background)
    mean = baselines.mean(0)[None]
    methods = {
        "shap": lambda model, X: run_permutation_shap(partial(predict_logit, model), background, X),
        "lime": lambda model, X: run_lime_package(
            partial(predict_logit, model), background, X, is_regression=True
        ),
        "integrated_gradients": partial(run_captum, attr.IntegratedGradients, baselines=mean),
        "expected_gradients": partial(
            run_captum, attr.GradientShap, baselines=baselines, n_samples=400
        ),
        "deeplift": partial(run_captum, attr.DeepLift, baselines=mean),
    }

    def adapt_method(method):
        def explain_inputs(model, inputs, targets, **_):
            return method(model, inputs.reshape(len(inputs), -1)).reshape(inputs.shape)

        return explain_inputs

    return {name: adapt_method(method) for name, method in methods.items()}


def build_audit_metrics(features_per_step):
    """Build the closest Quantus metric to each check; fidelity is one curve without controls."""
    return [
        quantus.PixelFlipping(
            features_in_step=features_per_step, perturb_baseline="mean", **QUANTUS_OPTIONS
        ),
        quantus.Sparseness(**QUANTUS_OPTIONS),
        quantus.MaxSensitivity(nr_samples=NEIGHBOR_COUNT, **QUANTUS_OPTIONS),
        quantus.MPRT(return_average_correlation=True, **QUANTUS_OPTIONS),
    ]


def run_quantus(network, X, explainers, metrics):
    targets = np.ones(len(X), dtype=int)
    options = {"model": network, "x_batch": X, "y_batch": targets, "device": "cpu"}
    for explain in explainers:
        values = explain(network, X, None)
        for metric in metrics:
            metric(
                **options, a_batch=values, explain_func=explain, batch_size=len(X), softmax=False
            )


def build_audit_comparison(setting, network, X, background):
    """Compare a five-method audit with the same audit by hand."""
    explainers = build_peer_explainers(background)
    metrics = build_audit_metrics(features_per_step=1)
    options = {"target": 1, "progress": False, "rosenfeld": False}
    return Comparison(
        f"Five-method audit, {len(X)} rows",
        setting,
        partial(
            xaudit.audit, network, X, background=background, methods=list(explainers), **options
        ),
        {"by hand": (partial(run_quantus, network, X, explainers.values(), metrics), 25)},
        row_counter=RowCounter(network, "forward"),
    )


def iter_comparisons():
    X, y = make_classification(700, 28, n_informative=12, random_state=0)
    X = X.astype(np.float32)
    network = tables.train_mlp(X[50:], y[50:], hidden_size=48)
    yield build_audit_comparison(
        "generated, MLP 2 × 48, 650 background rows", network, X[:50], X[50:]
    )
    for name, hidden_size in [("taiwan", 64), ("adult", 128)]:
        fitted = tables.fit_model(name, "mlp", 500, hidden_size=hidden_size)
        network = fitted.model
        X = fitted.X.astype(np.float32)
        background = fitted.X_train[:100].astype(np.float32)
        explainers = build_peer_explainers(background)
        setting = f"{name}, MLP 2 × {hidden_size}"
        run_audit = partial(
            xaudit.audit,
            network,
            background=background,
            target=1,
            perturbations=NEIGHBOR_COUNT,
            progress=False,
            rosenfeld=False,
        )
        method = "integrated_gradients"
        metrics = [
            metric_class(nr_samples=NEIGHBOR_COUNT, **QUANTUS_OPTIONS)
            for metric_class in STABILITY_METRICS.values()
        ]
        yield Comparison(
            "Six stability metrics of IG, 500 rows",
            setting,
            partial(run_audit, X, methods=method, checks=[], metrics=list(STABILITY_METRICS)),
            {"Quantus": (partial(run_quantus, network, X, [explainers[method]], metrics), 5)},
            row_counter=fitted.row_counter,
        )
        yield build_audit_comparison(setting, network, X[:100], background)
