"""The fidelity metrics of concepts."""

from dataclasses import replace

import numpy as np
import pytest
from concept_helpers import BACKGROUND, LABELS, build_linear_network, explain_table
from helpers import train_mlp

from xaudit.metrics import concept_completeness, removal_share


def test_removal_share_of_single_concept_follows_its_sign():
    network = train_mlp(BACKGROUND, LABELS, 2, hidden=16)
    explanation = explain_table(network, concepts={"high a": "a > 0"})
    for sign in (1, -1):
        signed = replace(explanation, values=sign * explanation.values)
        scores = removal_share(signed, network, background=BACKGROUND)
        assert scores.mean() == pytest.approx(sign, abs=0.02)


@pytest.mark.parametrize("top_weights", [[[1, 1], [-1, -1]], [[1, 1]]])
def test_concept_completeness_separates_sufficient_from_unused_concepts(top_weights):
    model = build_linear_network(np.eye(12), np.pad(top_weights, [(0, 0), (0, 10)]))

    def compute_completeness(*columns):
        concepts = {column: f"{column} > 0" for column in columns}
        options = {"inputs": BACKGROUND, "layer": "0", "concepts": concepts, "target": None}
        explanation = explain_table(model, **options)
        return concept_completeness(explanation, model, background=BACKGROUND).mean()

    assert compute_completeness("a", "b") > 0.85
    assert 0.3 < compute_completeness("a") < 0.65
    assert compute_completeness("k", "l") < 0.15
