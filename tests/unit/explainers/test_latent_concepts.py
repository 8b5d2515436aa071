"""The β-VAE, the mutual information gap, and latent dimensions as concepts."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.stats import entropy

import xaudit

RNG = np.random.default_rng(0)
FACTORS = RNG.uniform(-1, 1, (1000, 3))
X = np.repeat(FACTORS, [6, 4, 2], axis=1) + RNG.normal(0, 0.2, (len(FACTORS), 12))
GRID = np.array(list(product(range(4), repeat=2)))  # two independent factors of 2 bits each
FIRST, SECOND = GRID.T


@pytest.mark.parametrize(
    ("code_columns", "expected"),
    [
        ([-SECOND, FIRST**2], [1, 1]),
        ([FIRST], [1, 0]),
        ([FIRST, FIRST, SECOND], [0, 1]),
        ([FIRST, FIRST // 2, SECOND % 2], [0.5, 0.5]),
        ([(FIRST + SECOND) % 4, (FIRST - SECOND) % 4], [0, 0]),
        ([FIRST == 0, SECOND], [entropy([1, 3]) / np.log(4), 1]),
    ],
)
def test_mutual_information_gap_equals_closed_form(code_columns, expected):
    gaps = xaudit.compute_mutual_information_gap(np.column_stack(code_columns), GRID)
    np.testing.assert_allclose(gaps, expected, atol=1e-12)


def test_mutual_information_gap_bins_numbers_by_quantile_and_reads_text():
    numbers = np.arange(100.0)
    factors = pd.DataFrame({"size": numbers, "parity": np.resize(["even", "odd"], 100)})
    codes = np.c_[np.exp(numbers), numbers >= 50]
    gaps = xaudit.compute_mutual_information_gap(codes, factors, bin_count=10)
    assert gaps.to_dict() == pytest.approx({"size": 1 - np.log(2) / np.log(10), "parity": 0})


@pytest.mark.parametrize(
    "factor", [np.arange(100), pd.Series(pd.date_range("2020-01-01", periods=100), name="day")]
)
def test_mutual_information_gap_bins_one_factor_of_numbers_or_dates(factor):
    gaps = xaudit.compute_mutual_information_gap(np.arange(100.0), factor)
    assert gaps.tolist() == pytest.approx([1])


@pytest.mark.parametrize(
    ("factors", "message"),
    [(GRID[:5], "has 5"), (GRID * [1, 0], "has one value"), (GRID * np.nan, "missing values")],
)
def test_mutual_information_gap_refuses_invalid_factors(factors, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.compute_mutual_information_gap(GRID, factors)


@pytest.fixture(scope="module")
def autoencoder():
    pytest.importorskip("torch")
    return xaudit.fit_autoencoder(X, beta=4)


@pytest.fixture
def short_training(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("xaudit.counterfactuals.autoencoder.TRAINING_STEP_COUNT", 3)


def test_beta_vae_uses_one_dimension_per_factor(autoencoder):
    codes = autoencoder.encode(X)[:, autoencoder.active_dimensions]
    assert codes.shape[1] == FACTORS.shape[1]
    assert xaudit.compute_mutual_information_gap(codes, FACTORS).min() > 0.2


def test_decode_refuses_codes_of_only_active_dimensions(autoencoder):
    with pytest.raises(xaudit.InputError, match=r"\(row_count, 12\) is expected"):
        autoencoder.decode(autoencoder.encode(X)[:, autoencoder.active_dimensions])


def test_tcav_is_highest_for_the_latent_concept_that_the_model_uses(autoencoder):
    from torch_fixtures import nn, torch

    network = nn.Sequential(nn.Identity(), nn.utils.skip_init(nn.Linear, 12, 1, bias=False))
    network[1].weight.data = torch.tensor([[1.0] * 6 + [0.0] * 6])  # the first factor's columns
    options = {"layer": "0", "concepts": autoencoder.build_concepts(X), "background": X}
    sensitivities = xaudit.explain(network, X[:20], "tcav", **options).values[0]
    codes = autoencoder.encode(X)[:, autoencoder.active_dimensions]
    correlations = np.corrcoef(FACTORS[:, 0], codes.T)[0, 1:]
    index = np.abs(correlations).argmax()
    used = sensitivities[index] * np.sign(correlations[index])
    assert used > 2 * np.abs(np.delete(sensitivities, index)).max()


def test_autoencoder_is_seeded_and_keeps_global_random_state(short_training):
    import torch

    images = RNG.random((30, 1, 4, 4))
    rng_state = torch.get_rng_state()
    first, second, other = (
        xaudit.fit_autoencoder(images, seed=seed).encode(images) for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, other)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_autoencoder_refuses_text_invalid_beta_and_concepts_of_constant_rows(short_training):
    with pytest.raises(xaudit.InputError, match="X is text data"):
        xaudit.fit_autoencoder(["a short text"] * 30)
    with pytest.raises(xaudit.InputError, match="beta must be a positive number"):
        xaudit.fit_autoencoder(X, beta=0)
    with pytest.raises(xaudit.InputError, match="no latent dimension varies"):
        xaudit.fit_autoencoder(np.ones((30, 2))).build_concepts(np.ones((30, 2)))


def test_vae_counterfactual_applies_beta_only_to_builtin_vae(short_training):
    def explain(**options):
        options |= {"background": X[:50], "steps": 1, "between": (0, None), "beta": 4}
        return xaudit.explain(lambda rows: rows[:, 0], X[:2], "vae_counterfactual", **options)

    settings = explain().settings
    assert settings["encoder"].__self__.beta == 4
    assert explain(encoder=settings["encoder"], decoder=settings["decoder"]).settings["beta"] == 4
    with pytest.raises(xaudit.InputError, match="already trained"):
        explain(encoder=np.asarray, decoder=np.asarray)
