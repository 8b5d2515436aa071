"""Explanations of torch modules with nonstandard inputs, outputs or operations."""

import numpy as np
import pytest
from torch_fixtures import NamedLambdaModule, nn, seed_torch_rng, torch

import xaudit
from xaudit.tasks.builder import build_task

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)


@pytest.fixture(autouse=True)
def use_fixed_seed():
    with seed_torch_rng():
        yield


def forward_with_no_grad(module, x):
    with torch.no_grad():
        x = x * 2
    return module.head(x)


def test_module_may_squeeze_batch_dimension_of_single_row():
    module = NamedLambdaModule(lambda self, x: self.head(x).squeeze(), head=nn.Linear(4, 1))
    explanation = xaudit.explain(module, X[:1], "integrated_gradients")
    expected = X[:1] * module.head.weight.detach().numpy()
    np.testing.assert_allclose(explanation.values, expected, atol=1e-6)


def test_softmax_is_not_applied_to_multilabel_probabilities():
    module = nn.Sequential(nn.Linear(4, 3), nn.Sigmoid(), nn.Flatten())
    explanation = xaudit.explain(module, X, "gradient", output="probability", target=2)
    expected = module(torch.tensor(X))[:, 2].detach()
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("forward", "method", "tracks_running_stats", "message"),
    [
        (forward_with_no_grad, "gradient", True, "no gradient"),
        (lambda _, x: x[:, :1] + x[:, 3:].long(), "expected_gradients", True, "'x3'.*no gradient"),
        (lambda self, x: (self.head(x), x), "shap", True, "returns a tuple"),
        (lambda self, x: self.head(nn.functional.dropout(x)), "shap", True, "random outputs"),
        (lambda self, x: self.head(x), "shap", False, "batch's own statistics"),
    ],
)
def test_unsupported_module_is_rejected(forward, method, tracks_running_stats, message):
    norm = nn.BatchNorm1d(4, track_running_stats=tracks_running_stats)
    module = NamedLambdaModule(forward, head=nn.Linear(4, 1), norm=norm)
    rng_state = torch.get_rng_state()
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(module, X, method)
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "normalize",
    [
        lambda x: nn.functional.layer_norm(x, (4,)),
        lambda x: torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * x,
        lambda x: x / (x.pow(2).mean(-1, keepdim=True) + 1e-6).sqrt(),
    ],
)
def test_deeplift_is_complete_and_bounded_when_zero_baseline_is_normalized(normalize):
    module = NamedLambdaModule(lambda self, x: self.head(normalize(x)), head=nn.Linear(4, 1))
    explanation = xaudit.explain(module, X, "deeplift")
    output_differences = explanation.prediction - explanation.base_values
    np.testing.assert_allclose(explanation.values.sum(axis=1), output_differences, atol=1e-4)
    assert np.abs(explanation.values).max() < 10 * np.abs(output_differences).max()


@pytest.mark.parametrize(("hidden_size", "expected_batch_size"), [(8, 1), (2**20, 4)])
def test_only_large_module_gets_several_large_images_per_batch(hidden_size, expected_batch_size):
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, hidden_size)
    module = nn.Sequential(*layers, nn.Linear(hidden_size, 2))
    images = np.random.default_rng(0).normal(size=(2, 3, 224, 224)).astype(np.float32)
    assert build_task(module, images).model.get_batch_size(images[0].nbytes) == expected_batch_size
