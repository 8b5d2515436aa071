"""A CNN audit against captum and Quantus, and image and text LIME against the lime package."""

import contextlib
import io
from functools import partial

import numpy as np
import torch
from captum import attr
from lime.lime_image import LimeImageExplainer
from lime.lime_text import LimeTextExplainer
from skimage.segmentation import slic
from sklearn.datasets import load_digits
from torch import nn

import xaudit
from benchmarks import signals
from benchmarks.harness import Comparison, RowCounter, compute_relative_error
from benchmarks.suites.audits import build_audit_metrics

SAMPLE_COUNT = 1000
REFERENCE_SAMPLE_COUNT = 20 * SAMPLE_COUNT


def build_cnn_layers():
    return (
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )


def build_peer_explainers(background):
    """Build Quantus `explain_func`s. Expected gradients uses as many gradients as xaudit's."""
    baselines = torch.tensor(background)
    mean = baselines.mean(0)[None]

    def adapt_captum(attribution_class, **options):
        def explain_inputs(model, inputs, targets, **_):
            inputs = torch.as_tensor(inputs, dtype=torch.float32).requires_grad_()
            targets = torch.as_tensor(targets)
            values = attribution_class(model).attribute(inputs, target=targets, **options)
            return values.detach().numpy()

        return explain_inputs

    return {
        "integrated_gradients": adapt_captum(attr.IntegratedGradients, baselines=mean),
        "expected_gradients": adapt_captum(attr.GradientShap, baselines=baselines, n_samples=128),
        "deeplift": adapt_captum(attr.DeepLift, baselines=mean),
    }


def run_quantus(network, X, explainers):
    targets = network(torch.tensor(X)).argmax(1).numpy()
    options = {"model": network, "x_batch": X, "y_batch": targets, "device": "cpu"}
    for explain in explainers:
        values = explain(network, X, targets)
        for metric in build_audit_metrics(features_per_step=49):
            metric(**options, a_batch=values, explain_func=explain, softmax=False)


def run_image_lime(network, images):
    """Run the lime package on xaudit's superpixels. Segmentation is timed on both sides."""

    def predict_probabilities(batch):
        with torch.no_grad():
            return network(torch.tensor(batch[..., :1]).permute(0, 3, 1, 2)).softmax(1).numpy()

    explainer = LimeImageExplainer(feature_selection="none", random_state=0)
    heatmaps = []
    for image in images[:, 0]:
        with contextlib.redirect_stderr(io.StringIO()):
            explanation = explainer.explain_instance(
                image,
                predict_probabilities,
                top_labels=1,
                hide_color=0,
                num_samples=SAMPLE_COUNT,
                batch_size=100,
                segmentation_fn=lambda rgb: slic(rgb[..., 0], 24, 0.3, channel_axis=None) - 1,
            )
        weights = np.array([weight for _, weight in sorted(*explanation.local_exp.values())])
        segments = explanation.segments
        heatmaps.append((weights / np.bincount(segments.ravel()))[segments])
    return np.array(heatmaps)


def run_text_lime(model, texts, word_count):
    """Run the lime package on xaudit's words, and pad its values to `word_count`."""
    explainer = LimeTextExplainer(
        split_expression=xaudit.split_words, bow=False, mask_string=" ", feature_selection="none"
    )
    values = np.zeros((len(texts), word_count))
    for row_index, text in enumerate(texts):
        explanation = explainer.explain_instance(
            text, model.predict_proba, num_samples=SAMPLE_COUNT
        )
        for word_index, weight in explanation.local_exp[1]:
            values[row_index, word_index] = weight
    return values


def run_xaudit_lime(model, X, sample_count=SAMPLE_COUNT, **options):
    return xaudit.explain(
        model, X, "lime", output="probability", samples=sample_count, **options
    ).values


def build_audit_comparison(setting, network, X, background):
    """Compare a three-method audit with the same audit by hand."""
    explainers = build_peer_explainers(background)
    options = {"methods": list(explainers), "rosenfeld": False, "progress": False}
    return Comparison(
        f"CNN audit with IG, EG and DeepLIFT, {len(X)} images",
        setting,
        partial(xaudit.audit, network, X, background=background, **options),
        {"captum and Quantus": (partial(run_quantus, network, X, explainers.values()), 5)},
        row_counter=RowCounter(network, "forward"),
    )


def iter_comparisons():
    X_train, y_train, X, _ = signals.load_mnist().split_rows(32, 2000, seed=0)
    network = signals.train_network(build_cnn_layers, X_train, y_train, seed=0)
    row_counter = RowCounter(network, "forward")
    yield build_audit_comparison("MNIST, two convolutions", network, X, X_train)
    X_other, y_other, X_test, _ = signals.load_mnist().split_rows(100, 2000, seed=1)
    small_network = signals.train_image_cnn(X_other, y_other, seed=1)
    yield build_audit_comparison("MNIST, strided CNN", small_network, X_test, X_other)
    digits = load_digits()
    images = np.kron(digits.images / 16, np.ones((3, 3)))
    images = np.pad(images, [(0, 0), (2, 2), (2, 2)])[:, None].astype(np.float32)
    digit_network = signals.train_network(build_cnn_layers, images[48:], digits.target[48:], seed=0)
    yield build_audit_comparison(
        "digits, two convolutions", digit_network, images[:48], images[48:]
    )
    expected = run_xaudit_lime(network, X[:2], REFERENCE_SAMPLE_COUNT, fill=0, seed=1)
    yield Comparison(
        "Image LIME, 16 images",
        "MNIST, CNN",
        partial(run_xaudit_lime, network, X[:16], fill=0),
        {"lime": (partial(run_image_lime, network, X[:16]), 1)},
        partial(compute_relative_error, expected=expected),
        row_counter,
    )
    X_train, y_train, X, _ = signals.load_sentences().split_rows(50, 900, seed=0)
    model = signals.fit_text_pipeline(X_train, y_train)
    expected = run_xaudit_lime(model, X, REFERENCE_SAMPLE_COUNT, target=1, seed=1)
    yield Comparison(
        "Text LIME, 50 sentences",
        "TF-IDF, linear",
        partial(run_xaudit_lime, model, X, target=1),
        {"lime": (partial(run_text_lime, model, X, expected.shape[1]), 1)},
        partial(compute_relative_error, expected=expected),
    )
