"""Neuron Shapley against exact Shapley values of a layer's units."""

import numpy as np
import pandas as pd
import pytest
from concept_helpers import BACKGROUND, INPUTS, LABELS, SkipConnectionNetwork, to_tensor
from helpers import compute_brute_force_shapley, compute_relative_error, train_mlp

import xaudit

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("has_skip_connection", [False, True])
def test_neuron_shapley_matches_brute_force(has_skip_connection):
    if has_skip_connection:
        model = SkipConnectionNetwork()
        layer = "inner"
    else:
        model = train_mlp(BACKGROUND, LABELS, 1, hidden=4, steps=20)
        layer = "0"

    def get_activations(inputs):
        activations = model.get_submodule(layer)(to_tensor(inputs))
        return pd.DataFrame(activations.detach().numpy(), columns=list("wxyz"))

    explanation = xaudit.explain(
        model, INPUTS[:3], "neuron_shapley", layer=layer, background=BACKGROUND
    )
    baseline = get_activations(BACKGROUND).mean().to_frame().T
    for index, row in enumerate(to_tensor(INPUTS[:3])):

        def predict_from_layer(activations, row=row):
            tensor = to_tensor(activations)
            outputs = model.apply_head(tensor, row) if has_skip_connection else model[1:](tensor)
            return outputs.detach().numpy()

        activations = get_activations(row[None])
        expected = compute_brute_force_shapley(predict_from_layer, activations, baseline)
        np.testing.assert_allclose(explanation.values[index], expected, atol=1e-5)


def test_sampled_neuron_shapley_approximates_exact_values():
    model = train_mlp(BACKGROUND, LABELS, 2, hidden=12, steps=30)
    sampled = xaudit.explain(
        model, INPUTS[:4], "neuron_shapley", layer="1", background=BACKGROUND, target=1
    )
    with torch.no_grad():
        activations = model[:2](to_tensor(INPUTS[:4]))
        baseline = model[:2](to_tensor(BACKGROUND)).mean(dim=0, keepdim=True)
    exact = xaudit.explain(model[2:], activations, background=baseline, target=1, exact=True)
    assert compute_relative_error(sampled.values, exact.values) < 0.06
    output_changes = sampled.prediction - sampled.base_values
    np.testing.assert_allclose(sampled.values.sum(axis=1), output_changes, atol=1e-4)
