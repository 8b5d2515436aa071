"""TCAV and ICS on tables: closed forms, error rates and invalid input."""

from itertools import combinations

import numpy as np
import pytest
from concept_helpers import (
    BACKGROUND,
    CONCEPTS,
    INPUTS,
    SkipConnectionNetwork,
    build_linear_network,
    explain_table,
    train_table_network,
)
from sklearn.linear_model import Ridge

import xaudit
from xaudit.explainers.concepts import probe
from xaudit.explainers.concepts.summary import apply_holm_correction

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(scope="module")
def network():
    return train_table_network()


def test_tcav_is_significant_for_used_concept_but_not_for_unused_concept(network):
    explanation = explain_table(network)
    summary = explanation.summary
    assert explanation.values.shape == (60, 4)
    assert list(summary.index) == list(CONCEPTS)
    assert summary.significant["high a"]
    assert not summary.significant["high k"]
    assert summary.separable.all()
    np.testing.assert_allclose(summary.score, (explanation.values > 0).mean(axis=0))
    assert summary.score.between(summary.low, summary.high).all()
    assert "Raises the output" in repr(explanation)


def test_tcav_controls_false_positive_rate_for_random_concepts(network):
    rng = np.random.default_rng(1)
    concepts = {f"noise {index}": rng.normal(size=(20, 12)) for index in range(200)}
    summary = explain_table(network, concepts=concepts, background=BACKGROUND[:100]).summary
    assert not summary.significant.any()
    assert 3 <= (summary.p_value <= 0.05).sum() <= 17  # 1% in each tail of Binomial(200, 0.05)
    # Random concepts often have extreme scores, so the score is not the test statistic.
    assert summary.score.isin([0, 1]).mean() > 0.2
    assert summary.separable.mean() < 0.1
    assert "can't tell the examples" in summary.finding[~summary.separable].iloc[0]


@pytest.mark.parametrize("unit_count", [5, 60])
def test_probe_matches_ridge_regression_and_exact_permutation_test(unit_count):
    rng = np.random.default_rng(2)
    activations = rng.normal(size=(12, unit_count))
    gradient = rng.normal(size=unit_count)
    activations[:4] += 0.6
    labels = np.arange(12) < 4
    eigenvalues = np.linalg.svd(activations - activations.mean(axis=0))[1] ** 2
    ridge = Ridge(probe._select_penalty(eigenvalues))

    def fit_direction(labels):
        weights = ridge.fit(activations, labels).coef_
        return weights / np.linalg.norm(weights)

    fitted = probe.LinearProbe(activations[:4], activations[4:])
    np.testing.assert_allclose(fitted.direction, fit_direction(labels), atol=1e-8)

    statistics = [
        abs(fit_direction(np.isin(range(12), indices)) @ gradient)
        for indices in combinations(range(12), 4)
    ]
    expected = np.mean(np.array(statistics) >= statistics[0])
    p_values = fitted.compute_p_values(gradient[None], 20_000, rng)
    assert p_values[0] == pytest.approx(expected, abs=0.012)

    leave_one_out = np.array(
        [
            ridge.fit(activations[is_train], labels[is_train]).predict(activations[~is_train])[0]
            for is_train in ~np.eye(12, dtype=bool)
        ]
    )
    is_positive = leave_one_out > (leave_one_out[:4].mean() + leave_one_out[4:].mean()) / 2
    balanced_accuracy = (is_positive[:4].mean() + 1 - is_positive[4:].mean()) / 2
    assert fitted.accuracy == pytest.approx(balanced_accuracy)


def test_holm_correction_matches_known_values():
    corrected = apply_holm_correction(np.array([0.04, 0.01, 0.03, 0.6]))
    np.testing.assert_allclose(corrected, [0.09, 0.04, 0.09, 0.6])


def test_tcav_does_not_cache_vectors_across_models_or_write_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for sign in (1, -1):
        model = build_linear_network(sign * np.eye(12), sign * np.eye(12)[:1])
        explanation = explain_table(model, layer="0", concepts={"high a": "a > 0.8"}, target=None)
        assert explanation.summary.score.item() == 1
        assert explanation.summary.significant.item()
    assert not list(tmp_path.iterdir())


def test_probe_accuracy_is_one_for_well_separated_examples():
    rng = np.random.default_rng(3)
    background = rng.normal(0, 0.1, (30, 2))
    concepts = {"distant": rng.normal(3, 0.1, (30, 2))}
    model = build_linear_network(np.eye(2), [[1, 0]])
    explanation = xaudit.explain(
        model, background, "tcav", layer="0", concepts=concepts, background=background
    )
    assert explanation.summary.accuracy.item() == 1


def test_summary_has_row_per_layer_and_class_with_joint_correction(network):
    explanation = explain_table(network, layer=["1", "3"], target=None)
    summary = explanation.summary
    assert explanation.feature_names[:2] == ("high a @ 1", "high a @ 3")
    assert len(summary) == 16
    per_class = summary.loc["high a"].query("layer == '1'")
    assert list(np.sign(per_class.sensitivity)) == [-1, 1]
    assert per_class.significant.all()
    assert summary.p_corrected.min() == pytest.approx(16 * summary.p_value.min())
    single_layer = explain_table(network, target=None)
    np.testing.assert_allclose(explanation.values[:, ::2], single_layer.values, atol=1e-6)


def test_callable_condition_on_single_row_matches_string_condition_on_batch(network):
    expected = explain_table(network, concepts={"a": "a > 0.8"})
    actual = explain_table(network, inputs=INPUTS[:1], concepts={"a": lambda X: X.a > 0.8}, seed=5)
    np.testing.assert_allclose(actual.values, expected.values[:1], rtol=1e-4)


def test_tcav_does_not_mutate_model():
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Linear(8, 2))
    model.requires_grad_(False)
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with torch.inference_mode():
        explanation = explain_table(model)
    assert np.abs(explanation.values).max() > 0
    assert model.training
    assert all(torch.equal(state[name], tensor) for name, tensor in model.state_dict().items())
    assert not any(module._forward_hooks for module in model.modules())


def test_ics_equals_output_change_for_single_unit_layer():
    model = nn.Sequential(build_linear_network(np.eye(12)[:1]), nn.Tanh())
    options = {"layer": "0", "concepts": {"high a": "a > 0"}, "target": None}
    explanation = explain_table(model, "ics", **options)
    expected = np.tanh(INPUTS.a) - np.tanh(BACKGROUND.a.mean())
    np.testing.assert_allclose(explanation.values[:, 0], expected, atol=1e-5)
    from_zero = explain_table(model, "ics", start=0, **options)
    np.testing.assert_allclose(from_zero.values[:, 0], np.tanh(INPUTS.a), atol=1e-5)
    assert explanation.meaning == "contribution"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": "fc"}, "Unknown layer 'fc'. Choose from '0', '1', '2', '3', '4'"),
        ({"layer": None}, "Pass layer=, the name of one of: 0, 1"),
        ({"concepts": None}, "Pass concepts="),
        ({"concepts": {"few": BACKGROUND[:4]}}, "'few' has too few examples: 4"),
        ({"concepts": {"rare": "a > 9"}}, "too few background rows that meet"),
        ({"concepts": {"typo": "z > 1"}}, "'typo' has a condition that fails"),
        ({"concepts": {"sum": "a + b"}}, "True or False"),
        ({"concepts": {"mask": BACKGROUND.a > 0}}, "is a mask"),
        ({"concepts": {"narrow": BACKGROUND[["a"]]}}, "'narrow' is missing the columns"),
        ({"background": BACKGROUND[:5]}, "background has too few rows"),
        ({"random_sets": 20}, "random_sets=79 or more"),
    ],
)
def test_tcav_rejects_invalid_options(network, options, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain_table(network, **options)


def test_tcav_rejects_layer_that_is_called_twice():
    with pytest.raises(xaudit.InputError, match="runs 2 times"):
        explain_table(SkipConnectionNetwork(), layer="activation", target=None)


def test_no_concept_is_separable_in_constant_layer():
    explanation = explain_table(build_linear_network(np.zeros((3, 12)), np.ones((2, 3))), layer="0")
    assert not explanation.values.any()
    assert not explanation.summary.separable.any()
