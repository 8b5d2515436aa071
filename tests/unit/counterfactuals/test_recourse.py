"""Causal recourse and the causal metrics on linear structural causal models."""

import numpy as np
import pandas as pd
import pytest
from counterfactual_helpers import (
    CAUSAL_DATA,
    CAUSAL_GRAPH,
    CAUSAL_MODEL,
    TOTAL_EFFECTS,
    make_recourse_problem,
)
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.metrics import METRICS

SCALES = (CAUSAL_DATA - CAUSAL_DATA.median()).abs().median()


def explain(model, inputs, method, **options):
    """Search for inputs with a nonnegative output."""
    options |= {"background": CAUSAL_DATA, "between": (0, None)}
    return xaudit.explain(model, inputs, method, **options)


@pytest.mark.parametrize(
    ("equations", "tolerance"),
    [
        (CAUSAL_MODEL["equations"], 2e-4),
        ({"b": lambda x: 0.8 * x.a, "c": lambda x: 0.3 * x.a + 0.5 * x.b}, 2e-4),
        (None, 0.05),
    ],
)
def test_recourse_matches_closed_form_and_costs_less_than_mace(equations, tolerance):
    model, inputs = make_recourse_problem([0.5, 0.5, 0.6])
    explanation = explain(model, inputs, "recourse", graph=CAUSAL_GRAPH, equations=equations)
    step = -model.predict(inputs) / (0.5 + 0.5 * 0.8 + 0.6 * 0.7)
    np.testing.assert_allclose(explanation.costs, step / SCALES.a, rtol=tolerance)
    changes = pd.concat(explanation.counterfactuals).to_numpy() - inputs.to_numpy()
    np.testing.assert_allclose(changes, np.outer(step, TOTAL_EFFECTS[0]), rtol=2 * tolerance)
    assert explanation.actions == (("a",),) * 6
    assert (explanation.costs < explain(model, inputs, "mace").bounds).all()
    assert "act on a" in repr(explanation)


@pytest.mark.parametrize(
    ("constraint", "column", "effect"),
    [({"actionable": ["b", "c"]}, "b", 0.8), ({"immutable": ["b"]}, "c", 0.6)],
)
def test_constraints_restrict_actions_and_downstream_effects(constraint, column, effect):
    model, inputs = make_recourse_problem([0.5, 0.5, 0.6])
    explanation = explain(model, inputs, "recourse", **CAUSAL_MODEL, **constraint)
    assert explanation.actions == ((column,),) * 6
    expected = -model.predict(inputs) / effect / SCALES[column]
    np.testing.assert_allclose(explanation.costs, expected, rtol=2e-4)


def test_causal_metrics_detect_counterfactuals_invalidated_by_downstream_effects():
    model, inputs = make_recourse_problem([1, -0.5, -1.5])
    noncausal = explain(model, inputs, "mace", immutable=["b", "c"])
    causal = explain(model, inputs, "recourse", actionable=["a"], **CAUSAL_MODEL)
    for name in ("causal_agreement", "causal_validity"):
        assert METRICS[name](noncausal, model, background=CAUSAL_DATA, **CAUSAL_MODEL).max() == 0
        assert METRICS[name](causal, model, background=CAUSAL_DATA, **CAUSAL_MODEL).min() == 1


def test_recourse_handles_categories_missing_values_and_estimator_equations():
    X, score = make_mixed_table()
    model = make_encoding_pipeline(RandomForestClassifier(10, random_state=0)).fit(X, score > 0)
    options = {
        "background": X,
        "graph": {"children": ["town", "income"], "debt": "children"},
        "equations": {"debt": DecisionTreeRegressor()},
    }
    inputs = pd.concat([X[:3], X[X.income.isna()][:1]])
    explanation = xaudit.explain(model, inputs, "recourse", **options)
    counterfactuals = pd.concat(explanation.counterfactuals)
    assert (model.predict(counterfactuals) != model.predict(inputs)).all()
    assert counterfactuals.children.dtype == X.children.dtype
    assert METRICS["causal_agreement"](explanation, model, **options).min() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": CAUSAL_GRAPH | {"a": ["b"]}}, "cycle: (a → b → a|b → a → b)"),
        ({}, "Pass graph="),
        ({"graph": {"b": ["z"]}}, "Unknown column 'z'"),
        ({"graph": CAUSAL_GRAPH, "equations": {"a": {"b": 1}}}, "no causes"),
        ({"graph": CAUSAL_GRAPH, "equations": {"c": {"a": 1}}}, "each of its causes"),
        ({"graph": CAUSAL_GRAPH, "equations": {"b": lambda x: x.a * np.nan}}, "finite"),
    ],
)
def test_recourse_rejects_invalid_graph_or_equations(options, message):
    model, inputs = make_recourse_problem([1, 1, 1])
    with pytest.raises(xaudit.InputError, match=message):
        explain(model, inputs, "recourse", **options)
