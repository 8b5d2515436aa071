"""Audits of concepts and neurons pass sound methods and detect faulty ones."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from concept_helpers import BACKGROUND, CONCEPTS, INPUTS, LABELS
from helpers import train_mlp

import xaudit
from xaudit.explainers.registry import Explainer

TCAV = xaudit.method("tcav", layer="1", concepts=CONCEPTS)
TRAIN = (BACKGROUND, LABELS)


@pytest.fixture(scope="module")
def network():
    return train_mlp(BACKGROUND, LABELS, 2, hidden=16)


def run_audit(network, methods, **options):
    return xaudit.audit(
        network, INPUTS, background=BACKGROUND, methods=methods, progress=False, **options
    )


def test_sound_concept_and_neuron_methods_pass(network):
    methods = {
        "tcav": TCAV,
        "ics": xaudit.method("ics", layer="1", concepts=CONCEPTS, steps=4),
        "conductance": xaudit.method("conductance", layer="1", steps=16),
        "shapley": xaudit.method("neuron_shapley", layer="1"),
    }
    result = run_audit(network, methods, train=TRAIN, permutations=5, perturbations=2)
    verdicts = result.verdicts.set_index("check").verdict
    for check in ("fidelity", "stability", "model_randomization"):
        assert (verdicts[check] == "pass").all(), result
    assert verdicts["data_randomization"].isin(["pass", "inconclusive"]).all(), result
    assert not len(result.not_scored)
    assert set(result.ranking.meaning) == {"concept", "neuron"}


@pytest.mark.parametrize("method", [TCAV, xaudit.method("conductance", layer="1")])
def test_fidelity_fails_flipped_values_and_never_passes_shuffled_values(network, method):
    def plant_fault(transform):
        def explain(task):
            explanation = method(task)
            return replace(explanation, values=transform(explanation.values))

        return Explainer("faulty", explain)

    methods = {"flipped": plant_fault(np.negative), "shuffled": plant_fault(np.fliplr)}
    verdicts = run_audit(network, methods, checks="fidelity").verdicts.set_index("method").verdict
    assert verdicts["flipped"] == "fail"
    assert verdicts["shuffled"] in ("fail", "inconclusive")


def test_stability_does_not_pass_noise_concepts(network):
    rng = np.random.default_rng(0)
    noise_concepts = {index: rng.normal(size=(12, 12)) for index in range(8)}
    method = xaudit.method("tcav", layer="1", concepts=noise_concepts)
    verdicts = run_audit(network, [method], checks="stability").verdicts
    assert verdicts.verdict.item() != "pass"
    assert "give more examples" in verdicts.reason.item()


def test_randomization_checks_fail_values_that_ignore_model(network):
    def explain_original_model(task):
        return TCAV(replace(task, model=task.model.adapt_clone(network)))

    checks = ["data_randomization", "model_randomization"]
    methods = [Explainer("frozen", explain_original_model)]
    result = run_audit(network, methods, checks=checks, train=TRAIN, permutations=2)
    assert (result.verdicts.verdict == "fail").all()


def test_cached_layer_scores_are_not_reused_for_other_weights(network, tmp_path):
    methods = [xaudit.method("conductance", layer="1", steps=8)]
    run_audit(network, methods, checks="fidelity", out=tmp_path)
    other_network = deepcopy(network)
    other_network[2].weight.data[:, :4] *= -1
    expected = run_audit(other_network, methods, checks="fidelity")
    result = run_audit(other_network, methods, checks="fidelity", out=tmp_path)
    pd.testing.assert_frame_equal(result.scores, expected.scores)


def test_layer_fidelity_is_unchanged_by_processes_and_resuming(network, tmp_path):
    methods = [TCAV, xaudit.method("conductance", layer="1", steps=8)]
    expected = run_audit(network, methods, checks="fidelity")
    parallel = run_audit(network, methods, checks="fidelity", out=tmp_path, processes=2)
    resumed = run_audit(network, methods, checks="fidelity", out=tmp_path)
    for result in (parallel, resumed):
        pd.testing.assert_frame_equal(result.scores, expected.scores)
    assert parallel.notes == expected.notes
    assert resumed.notes[:-1] == expected.notes
    assert resumed.notes[-1].startswith("Resumed: reused")
