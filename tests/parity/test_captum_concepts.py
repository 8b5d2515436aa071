"""Conductance and TCAV against captum."""

import numpy as np
import pytest
from concept_helpers import (
    BACKGROUND,
    IMAGE_BACKGROUND,
    IMAGE_CONCEPTS,
    IMAGE_INPUTS,
    INPUTS,
    build_linear_network,
    to_tensor,
    train_image_network,
    train_table_network,
)

import xaudit

captum_attr = pytest.importorskip("captum.attr")
captum_concept = pytest.importorskip("captum.concept")


@pytest.fixture(scope="module")
def network():
    return train_table_network()


@pytest.fixture(scope="module")
def cnn():
    return train_image_network()


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_conductance_matches_captum(network):
    explanation = xaudit.explain(network, INPUTS, "conductance", layer="1", target=1)
    reference = captum_attr.LayerConductance(network, network[1])
    expected = reference.attribute(to_tensor(INPUTS), target=1, n_steps=64)
    np.testing.assert_allclose(explanation.values, expected.detach(), atol=1e-5)
    assert explanation.feature_names[0] == "1[0]"


@pytest.mark.filterwarnings("ignore:Using default classifier")
def test_tcav_scores_match_captum_with_captum_vectors(network, tmp_path):
    examples = {
        "high a": BACKGROUND[BACKGROUND.a > 0.8],
        "high k": BACKGROUND[BACKGROUND.k > 0.8],
        "random": BACKGROUND[:80],
    }
    high_a, high_k, random_concept = (
        captum_concept.Concept(index, name, [to_tensor(table)])
        for index, (name, table) in enumerate(examples.items())
    )
    experimental_sets = [[high_a, random_concept], [high_k, random_concept]]
    reference = captum_concept.TCAV(network, ["1", "2"], save_path=str(tmp_path))
    scores = reference.interpret(to_tensor(INPUTS), experimental_sets, target=1)
    pairs = [(key, layer) for key in ("0-2", "1-2") for layer in ("1", "2")]
    vectors = [reference.cavs[key][layer] for key, layer in pairs]
    explanation = xaudit.explain(network, INPUTS, vectors, target=1)
    for column, captum_name in {"sensitivity": "magnitude", "score": "sign_count"}.items():
        expected = [scores[key][layer][captum_name][0].item() for key, layer in pairs]
        np.testing.assert_allclose(explanation.summary[column], expected, rtol=1e-4, atol=1e-5)
    assert not explanation.summary.significant.any()
    assert explanation.feature_names[0] == "high a vs random @ 1"

    # save_path now caches the vectors of `network`, which must not be used for another model.
    cached_files = read_files(tmp_path)
    wrapped = xaudit.wrap(
        lambda model: captum_concept.TCAV(model, "1", save_path=str(tmp_path)),
        experimental_sets=experimental_sets[:1],
    )
    for sign in (1, -1):
        other_model = build_linear_network(np.eye(12), sign * np.eye(12), sign * np.eye(12)[:1])
        assert xaudit.explain(other_model, INPUTS, wrapped).summary.score.item() == 1
    assert read_files(tmp_path) == cached_files


@pytest.mark.parametrize("flatten", [True, False])
def test_tcav_sensitivities_match_projected_captum_layer_gradients(cnn, flatten):
    options = {"layer": "1", "concepts": IMAGE_CONCEPTS, "flatten": flatten, "target": 1}
    explanation = xaudit.explain(cnn, IMAGE_INPUTS, "tcav", background=IMAGE_BACKGROUND, **options)
    reference = captum_attr.LayerGradientXActivation(cnn, cnn[1], multiply_by_inputs=False)
    gradients = reference.attribute(to_tensor(IMAGE_INPUTS), target=1).detach().numpy()
    gradients = gradients.reshape(len(gradients), -1) if flatten else gradients.sum(axis=(2, 3))
    expected = gradients @ np.transpose(explanation.directions)
    np.testing.assert_allclose(explanation.values, expected, atol=1e-4)
