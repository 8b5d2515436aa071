"""Properties that every registered explainer has."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from contract_helpers import (
    IMAGES,
    LABEL_SETS,
    ROW_COUNT,
    TABLE,
    assert_unchanged,
    build_network,
    get_labels,
    train_booster,
)
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.explainers.registry import EXPLAINERS
from xaudit.tasks.builder import build_task
from xaudit.tasks.finalize import finalize_explanation

CONCEPTS = {"high a": TABLE.nlargest(20, "a"), "low b": TABLE.nsmallest(20, "b")}
OPTIONS = {
    "shap": {"exact": False, "samples": 16},
    "conditional_shap": {"exact": False, "samples": 16},
    "sage": {"samples": 64},
    "lime": {"samples": 300},
    "kernel_shap": {"samples": 10},
    "expected_gradients": {"samples": 16},
    "fido": {"steps": 3},
    "smoothgrad": {"samples": 3},
    "tcav": {"layer": "1", "concepts": CONCEPTS},
    "ics": {"layer": "1", "concepts": CONCEPTS},
    "ace": {"layer": "1", "count": 2},
    "conductance": {"layer": "1"},
    "neuron_shapley": {"layer": "1"},
    "recourse": {"graph": {"b": ["a"]}},
    "proxy": {"estimator": DecisionTreeRegressor(max_depth=2)},
    "ebm_proxy": {"size": 1},
    "vae_counterfactual": {"steps": 2, "encoder": np.asarray, "decoder": np.asarray},
    "gan_counterfactual": {"steps": 2, "generator": np.asarray, "latent_size": 4},
    "alibi": {"settings": {"max_iterations": 20, "c_steps": 1}},
}
ALIBI_METHODS = ("alibi", "anchors")  # `make test-alibi` runs them in alibi's environment
BATCH_METHODS = ["ace"]  # it discovers its concepts in the rows that it explains
NAMES = [name for name in EXPLAINERS if name not in ALIBI_METHODS or find_spec("alibi")]


def get_data_kind(name):
    if name == "ace":  # it clusters segments of the rows, and a few table rows have too few
        return "image"
    return "table" if "table" in (EXPLAINERS[name].kinds or ["table"]) else "image"


def build_problem(name, label_set="indices"):
    """Return a model, its inputs and its background that the method supports."""
    data_kind = get_data_kind(name)
    data = (TABLE if data_kind == "table" else IMAGES).copy()
    is_network = EXPLAINERS[name].needs_gradients or data_kind == "image"
    architecture = "transformer" if name == "attention_rollout" else data_kind
    model = build_network(architecture) if is_network else train_booster(label_set)
    if name == "intrinsic":
        model = LogisticRegression().fit(TABLE, get_labels(label_set))
    return model, data[:ROW_COUNT], data[ROW_COUNT:]


def get_options(name, label_set="indices"):
    labels = {"labelled": (TABLE, get_labels(label_set))} if EXPLAINERS[name].needs_labels else {}
    return OPTIONS.get(name, {}) | labels


def explain(name, model, inputs, background, **arguments):
    arguments = {"seed": 3, "workers": 1, "progress": False, **get_options(name), **arguments}
    return xaudit.explain(model, inputs, name, background=background, **arguments)


@cache
def get_reference(name):
    return explain(name, *build_problem(name))


def assert_values_close(actual, expected):
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-5, atol=1e-8)
    np.testing.assert_allclose(actual.prediction, expected.prediction, rtol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_explainer_repeats_with_same_seed_and_mutates_nothing(name):
    expected = get_reference(name)
    problem = build_problem(name)
    np.random.seed(11)
    with assert_unchanged(*problem):
        actual = explain(name, *problem)
    assert expected.values.any()
    np.testing.assert_array_equal(actual.values, expected.values)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in BATCH_METHODS])
def test_explainer_gives_same_values_for_single_row_and_batch(name):
    model, inputs, background = build_problem(name)
    assert_values_close(explain(name, model, inputs[5:6], background), get_reference(name)[5])


@pytest.mark.parametrize("name", NAMES)
def test_explainer_gives_same_values_serially_and_in_threads(name):
    assert_values_close(explain(name, *build_problem(name), workers=3), get_reference(name))


@pytest.mark.parametrize("name", [name for name in NAMES if get_data_kind(name) == "table"])
def test_explainer_gives_same_values_for_array_and_frame(name):
    model, inputs, background = build_problem(name)
    assert_values_close(explain(name, model, inputs.to_numpy(), background), get_reference(name))


@pytest.mark.parametrize("label_set", ["offset", "text"])
@pytest.mark.parametrize("name", NAMES)
def test_explainer_gives_same_values_for_any_class_labels(name, label_set):
    model, inputs, background = build_problem(name, label_set)
    labels = get_labels(label_set)[:ROW_COUNT]
    task = build_task(model, inputs, labels, background=background, seed=3, workers=1)
    explainer = xaudit.method(name, **get_options(name, label_set))
    actual = finalize_explanation(task, explainer(task), inputs)
    expected = get_reference(name)
    assert_values_close(actual, expected)
    assert actual.target.tolist() == [LABEL_SETS[label_set][index] for index in expected.target]
