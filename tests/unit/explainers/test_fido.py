"""FIDO on a planted shortcut and on a linear model."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import xaudit

torch = pytest.importorskip("torch")
nn = torch.nn

SHORTCUT_MASK = np.zeros((12, 12), dtype=bool)
SHORTCUT_MASK[:2, :2] = True


def train_cnn(X, y, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(nn.Conv2d(1, 6, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(216, 2))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02, weight_decay=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(torch.as_tensor(X)), torch.as_tensor(y)).backward()
        optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def shortcut_problem():
    """Return a CNN, images and labels, where SHORTCUT_MASK is bright in the images of class 1."""
    digits = load_digits()
    X = np.pad(digits.images[:300] / 16, [(0, 0), (2, 2), (2, 2)])
    y = digits.target[:300] % 2
    X = X + np.random.default_rng(0).normal(0, 0.05, X.shape) + y[:, None, None] * SHORTCUT_MASK
    X = X[:, None].astype(np.float32)
    return train_cnn(X, y, 0), X, y


def impute_mean(images, is_removed):
    assert not images[is_removed].any()
    return np.where(is_removed, images.mean(axis=(2, 3), keepdims=True), images)


@pytest.mark.parametrize("region", ["keep", "remove"])
@pytest.mark.parametrize("imputer", ["background", "mean", "blur", "neighbours", impute_mean])
def test_fido_localizes_planted_shortcut(shortcut_problem, region, imputer):
    network, X, y = shortcut_problem
    options = {"background": X, "region": region, "fill": imputer, "size": 2}
    explanation = xaudit.explain(network, X[y == 1][:3], "fido", **options)
    assert explanation.values[:, SHORTCUT_MASK].min() > 0.9
    assert (explanation.values[:, ~SHORTCUT_MASK] > 0.5).mean() < 0.15


def test_fido_passes_data_and_model_randomization_checks(shortcut_problem):
    network, X, y = shortcut_problem
    checks = ["data_randomization", "model_randomization"]
    options = {"train": (X[20:], y[20:]), "fit": train_cnn, "rosenfeld": False, "progress": False}
    result = xaudit.audit(network, X[:20], methods=["fido"], checks=checks, **options)
    assert list(result.verdicts.verdict) == ["pass", "pass"], list(result.verdicts.reason)


def test_fido_selects_time_steps_whose_contribution_exceeds_sparsity_penalty():
    network = nn.Sequential(nn.Flatten(), nn.Linear(8, 1))
    network[1].weight.data = torch.tensor([[3, 0, -2, 0.1, 2, 0, 0, 0]])
    options = {"background": np.random.default_rng(0).normal(size=(500, 1, 8)), "fill": "mean"}
    explanation = xaudit.explain(network, np.ones((1, 1, 8)), "fido", **options)
    assert np.flatnonzero(explanation.flat > 0.5).tolist() == [0, 4]


@pytest.mark.parametrize("features", ["pixels", "patches", "superpixels"])
def test_fido_single_row_matches_batch(shortcut_problem, features):
    network, X, _ = shortcut_problem
    options = {"background": X, "features": features, "steps": 10}
    single = xaudit.explain(network, X[2:3], "fido", **options).heat
    batched = xaudit.explain(network, X[:3], "fido", **options).heat
    np.testing.assert_allclose(single[0], batched[2], atol=1e-3)
    assert 0 < single.min() < single.max() < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"region": "drop"}, "Unknown region"),
        ({"fill": "black"}, "Unknown removal scheme"),
        ({"fill": lambda images, is_removed: images[:1]}, "returned 1 rows"),
    ],
)
def test_fido_rejects_invalid_options(shortcut_problem, options, message):
    network, X, _ = shortcut_problem
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(network, X[:1], "fido", background=X, **options)
