"""Counterfactual search in the latent space of a VAE or a GAN."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier

import xaudit

ANGLES = np.random.default_rng(0).normal(size=(400, 1))


def decode_angles(angles):
    return np.hstack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gan_counterfactual", {"generator": decode_angles, "latent_size": 1}),
        (
            "vae_counterfactual",
            {"decoder": decode_angles, "encoder": lambda x: np.arctan2(x[:, 1:], x[:, :1])},
        ),
    ],
)
def test_counterfactual_is_intersection_of_manifold_and_goal_boundary(method, options):
    background = decode_angles(ANGLES)

    def explain(X, lower_bound):
        between = (lower_bound, None)
        return xaudit.explain(
            lambda x: x[:, 1], X, method, background=background, between=between, **options
        )

    inputs = decode_angles(np.array([[-0.5], [0.2], [1.0]]))
    counterfactuals = explain(inputs, 0.6).counterfactuals
    expected = [[0.8, 0.6], [0.8, 0.6], inputs[2]]
    np.testing.assert_allclose(np.concatenate(counterfactuals), expected, atol=0.01)
    np.testing.assert_array_equal(explain(inputs[1:2], 0.6).counterfactuals[0], counterfactuals[1])
    assert not explain(inputs, 1.1).found.any()


def test_causal_penalty_enforces_structural_equations():
    X = np.random.default_rng(0).normal(size=(500, 2)) @ [[1, 0.8], [0, 1]]
    pca = PCA().fit(X)
    inputs = X[X[:, 0] < 0][:10]
    causal_model = {"graph": {"x1": ["x0"]}, "equations": {"x1": {"x0": 0.8}}}

    def predict(x):
        return x[:, 0]

    def measure_agreement(**options):
        options |= {"encoder": pca.transform, "decoder": pca.inverse_transform}
        explanation = xaudit.explain(
            predict, inputs, "vae_counterfactual", background=X, between=(0.5, None), **options
        )
        return xaudit.metrics.causal_agreement(explanation, predict, background=X, **causal_model)

    assert measure_agreement().max() == 0
    assert measure_agreement(**causal_model).min() == 1


def test_builtin_vae_handles_mixed_table_and_is_reusable():
    torch = pytest.importorskip("torch")
    X, score = make_mixed_table()
    model = make_encoding_pipeline(RandomForestClassifier(10, random_state=0)).fit(X, score > 0)
    inputs = X[:12]
    rng_state = torch.get_rng_state()
    options = {"background": X, "immutable": ["town"], "steps": 8}
    explanation = xaudit.explain(model, inputs, "vae_counterfactual", **options)
    counterfactuals = pd.concat(explanation.counterfactuals, ignore_index=True)
    assert (model.predict(counterfactuals) != model.predict(inputs)).all()
    assert counterfactuals.town.equals(inputs.town)
    assert counterfactuals.dtypes.equals(X.dtypes)
    assert torch.equal(rng_state, torch.get_rng_state())
    trained_vae = {name: explanation.settings[name] for name in ("encoder", "decoder")}
    repeated = xaudit.explain(model, inputs, "vae_counterfactual", **options, **trained_vae)
    assert repeated.changes == explanation.changes


def test_gan_counterfactual_does_not_mutate_torch_generator():
    nn = pytest.importorskip("torch").nn
    generator = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(2))
    X = np.random.default_rng(0).normal(size=(200, 2))
    options = {"generator": generator, "latent_size": (2, 1), "between": (1.5, None)}
    explanation = xaudit.explain(
        lambda x: x[:, 0], X[:2], "gan_counterfactual", background=X, **options
    )
    expected = [[1.5, value] for value in X[:2, 1]]
    np.testing.assert_allclose(np.vstack(explanation.counterfactuals), expected, atol=0.05)
    assert generator.training
    assert not generator[1].running_mean.any()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("gan_counterfactual", {}, "generator= must be"),
        ("gan_counterfactual", {"generator": decode_angles}, "latent_size must be"),
        ("gan_counterfactual", {"generator": decode_angles, "latent_size": 2}, "4 columns"),
        ("vae_counterfactual", {"decoder": decode_angles}, "encoder= must be"),
        (
            "vae_counterfactual",
            {"decoder": decode_angles, "encoder": lambda x: x.mu},
            "encoder failed",
        ),
    ],
)
def test_invalid_generative_model_is_rejected(method, options, message):
    X = decode_angles(ANGLES)
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(lambda x: x[:, 1], X[:1], method, background=X, between=(2, 3), **options)
