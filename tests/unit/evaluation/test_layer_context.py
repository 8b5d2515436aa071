"""Deletion curves of concepts and neurons, through the layer context."""

from dataclasses import replace

import numpy as np
import pytest
from concept_helpers import BACKGROUND, INPUTS, explain_table, train_table_network

from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.layer_context import get_layer_cases
from xaudit.execution.hashing import ContentHasher
from xaudit.tasks.builder import build_task


@pytest.fixture(scope="module")
def network():
    return train_table_network()


def build_layer_cases(network, explanation):
    task = build_task(network, INPUTS, background=BACKGROUND, target=1)
    return get_layer_cases(EvaluationCase(explanation, EvaluationContext(task)))


def test_each_layer_gets_its_concepts_and_one_null_feature(network):
    cases = build_layer_cases(network, explain_table(network, layer=["1", "3"]))
    assert list(cases) == ["1", "3"]
    for case in cases.values():
        assert case.context.shape == (len(INPUTS), 5)
        np.testing.assert_array_equal(case.values[:, -1], 0)


def test_cache_key_changes_only_with_the_directions(network):
    def compute_key(explanation):
        context = build_layer_cases(network, explanation)["1"].context
        return ContentHasher().compute_hash(context.cache_key)

    explanation = explain_table(network)
    key = compute_key(explanation)
    assert compute_key(replace(explanation, values=-explanation.values)) == key
    assert compute_key(replace(explanation, directions=explanation.directions[::-1])) != key
