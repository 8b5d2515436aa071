"""Properties that every registered metric and curve has."""

from functools import cache

import numpy as np
import pytest
from contract_helpers import (
    IMAGES,
    ROW_COUNT,
    TABLE,
    assert_unchanged,
    build_network,
    get_labels,
    train_booster,
)

import xaudit
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.explainers.counterfactuals.anchor_adapter import build_rules
from xaudit.explainers.registry import Explainer
from xaudit.metrics.registry import METRICS_AND_CURVES
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

NAMES = list(METRICS_AND_CURVES)
CONCEPTS = {"high a": TABLE.nlargest(20, "a"), "low b": TABLE.nsmallest(20, "b")}
RULE = (("a", 0.0, np.inf),)
EXPLAINERS_BY_KIND = {
    "attribution": xaudit.method("shap"),
    "counterfactual": xaudit.method("nearest_row"),
    "concept": xaudit.method("tcav", layer="1", concepts=CONCEPTS),
    "proxy": xaudit.method("tree_proxy"),
    "summary": xaudit.method("permutation_importance"),
    "rule": Explainer(
        "rule", lambda task: build_rules(task, [RULE] * len(task.inputs), [0.9] * len(task.inputs))
    ),
}
OPTIONS = {
    "causal_agreement": {"graph": {"b": ["a"]}},
    "causal_validity": {"graph": {"b": ["a"]}},
    "unused_feature_share": {"unused": ["d"]},
    "consistency": {"nearest": 2},
    "bootstrap_similarity": {"bootstraps": 2},
    "validity_after_retraining": {"models": 2},
}
NETWORK_METRICS = ["relative_representation_stability", "relative_output_stability"]
# These compare rows, train on them, or scale ranks to the row with the most regions.
BATCH_METRICS = ["consistency", "concept_completeness", "proxy_fit", "irof"]
ROW_METRICS = [name for name in NAMES if name not in BATCH_METRICS]
# The first row's random draws depend on the row count, so a single row gets other samples.
ROW_COUNT_SEEDED_METRICS = [
    *("prediction_gap_important", "relative_representation_stability", "relative_output_stability"),
    *("resample_change", "tanimoto", "validity_with_errors", "example_change"),
]


def get_data_kind(name):
    return "table" if "table" in (METRICS_AND_CURVES[name].kinds or ["table"]) else "image"


def build_problem(name, label_set="indices"):
    """Return a model, data and an explainer that the metric supports."""
    explanation_kind = (METRICS_AND_CURVES[name].explains or ["attribution"])[0]
    if get_data_kind(name) == "image":
        return build_network("image"), IMAGES.copy(), xaudit.method("gradient_x_input")
    is_network = explanation_kind == "concept" or name in NETWORK_METRICS
    model = build_network("table") if is_network else train_booster(label_set)
    return model, TABLE.copy(), EXPLAINERS_BY_KIND[explanation_kind]


def evaluate(name, model, data, explainer, label_set="indices", inputs=None, workers=1):
    """Return the metric's scores for the first rows of `data`, which is also the training set."""
    metric = METRICS_AND_CURVES[name]
    inputs = data[:ROW_COUNT] if inputs is None else inputs
    labels = get_labels(label_set)
    train = data[ROW_COUNT:], labels[ROW_COUNT:]
    task = build_task(model, inputs, train=train, seed=3, workers=workers)
    retrainer = build_retrainer(task.model, train, None)
    context = EvaluationContext(task, 2, 2, retrainer=retrainer, labels=labels[: len(inputs)])
    case = EvaluationCase(explainer(task), context, explainer)
    options = dict(OPTIONS.get(name, {}))
    if metric.is_comparison:
        options["other"] = np.random.default_rng(1).normal(
            size=(1, *case.explanation.values.shape[1:])
        )
    return metric.evaluate(case, **options)


@cache
def get_reference(name):
    return evaluate(name, *build_problem(name))


def assert_scores_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", NAMES)
def test_metric_gives_bounded_score_per_row(name):
    scores = get_reference(name)
    low, high = METRICS_AND_CURVES[name].bounds
    assert len(scores) == ROW_COUNT
    assert np.isfinite(scores).any()
    assert np.nanmin(scores) >= low - 1e-9
    assert np.nanmax(scores) <= high + 1e-9


@pytest.mark.parametrize("name", NAMES)
def test_metric_repeats_with_same_seed_and_mutates_nothing(name):
    expected = get_reference(name)
    model, data, explainer = build_problem(name)
    np.random.seed(11)
    with assert_unchanged(model, data):
        np.testing.assert_array_equal(evaluate(name, model, data, explainer), expected)


@pytest.mark.parametrize("name", NAMES)
def test_metric_gives_same_scores_serially_and_in_threads(name):
    assert_scores_close(evaluate(name, *build_problem(name), workers=3), get_reference(name))


@pytest.mark.parametrize("name", [name for name in NAMES if get_data_kind(name) == "table"])
def test_metric_gives_same_scores_for_array_and_frame(name):
    inputs = TABLE[:ROW_COUNT].to_numpy()
    assert_scores_close(evaluate(name, *build_problem(name), inputs=inputs), get_reference(name))


@pytest.mark.parametrize("label_set", ["offset", "text"])
@pytest.mark.parametrize("name", NAMES)
def test_metric_gives_same_scores_for_any_class_labels(name, label_set):
    scores = evaluate(name, *build_problem(name, label_set), label_set)
    assert_scores_close(scores, get_reference(name))


@pytest.mark.parametrize("name", ROW_METRICS)
def test_metric_score_of_row_is_independent_of_other_rows(name):
    model, data, explainer = build_problem(name)
    inputs = data.take([0, *range(40, 39 + ROW_COUNT)], axis=0)
    scores = evaluate(name, model, data, explainer, inputs=inputs)
    assert_scores_close(scores[0], get_reference(name)[0])


@pytest.mark.parametrize(
    "name", [name for name in ROW_METRICS if name not in ROW_COUNT_SEEDED_METRICS]
)
def test_metric_gives_same_score_for_single_row_and_batch(name):
    model, data, explainer = build_problem(name)
    scores = evaluate(name, model, data, explainer, inputs=data[:1])
    assert_scores_close(scores, get_reference(name)[:1])
