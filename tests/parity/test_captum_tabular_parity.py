"""Gradient methods on tables against captum."""

import numpy as np
import pytest
from helpers import compute_relative_error, train_mlp
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale

import xaudit

torch = pytest.importorskip("torch")
attr = pytest.importorskip("captum.attr")

X, Y = load_wine(return_X_y=True)
X = scale(X).astype(np.float32)
# captum's backward pass takes quadratic time in the number of rows per batch.
INTEGRATION_OPTIONS = {"n_steps": 1000, "internal_batch_size": 600}


@pytest.fixture(scope="module", params=[torch.nn.ReLU, torch.nn.Tanh])
def mlp(request):
    return train_mlp(X, Y, 3, activation=request.param)


@pytest.mark.filterwarnings("ignore:Setting forward", "ignore:Input Tensor")
@pytest.mark.parametrize(
    ("method", "captum_class", "options", "tolerance"),
    [
        ("integrated_gradients", attr.IntegratedGradients, INTEGRATION_OPTIONS, 5e-3),
        ("deeplift", attr.DeepLift, {}, 1e-5),
        ("gradient", attr.Saliency, {"abs": False}, 1e-6),
        ("gradient_x_input", attr.InputXGradient, {}, 1e-6),
    ],
)
def test_gradient_method_matches_captum(mlp, method, captum_class, options, tolerance):
    inputs = torch.tensor(X[::6])
    explanation = xaudit.explain(mlp, inputs, method)
    expected = captum_class(mlp).attribute(
        inputs, target=torch.tensor(explanation.target), **options
    )
    assert compute_relative_error(explanation.values, expected.detach().numpy()) < tolerance


def test_expected_gradients_match_mean_of_captum_integrated_gradients(mlp):
    inputs = torch.tensor(X[::20])
    background = torch.tensor(X[1::9])
    explanation = xaudit.explain(mlp, inputs, "expected_gradients", background=background)
    explainer = attr.IntegratedGradients(mlp)
    target = torch.tensor(explanation.target)
    integrals = [
        explainer.attribute(inputs, baseline[None], target, n_steps=100).numpy()
        for baseline in background
    ]
    expected = np.mean(integrals, axis=0)
    assert compute_relative_error(explanation.values, expected) < 0.03
    assert np.mean(np.abs(explanation.values - expected) <= 2 * explanation.error) > 0.9


def test_custom_method_receives_tensor_target_with_tensor_inputs():
    inputs = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
    module = train_mlp(inputs, (inputs[:, 0] + inputs[:, 1] > 0).astype(int), 2)

    def compute_saliency(model, batch, target):
        return attr.Saliency(model).attribute(batch, target)

    actual = xaudit.explain(module, torch.tensor(inputs), compute_saliency).values
    expected = np.abs(xaudit.explain(module, inputs, "gradient").values)
    assert compute_relative_error(actual, expected) < 1e-5
