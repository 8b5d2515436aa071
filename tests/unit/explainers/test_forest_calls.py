"""Work on few rows of a forest shares or avoids model calls, and is still verified."""

import numpy as np
import pytest
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

import xaudit
from xaudit.explainers.counterfactuals import fast_route
from xaudit.models.capabilities import find_tree_ensemble
from xaudit.models.trees.ensemble import MIN_LEAF_TABLE_ROWS
from xaudit.tasks.builder import build_task

X = np.random.default_rng(0).uniform(-1, 1, size=(200, 4))
Y = X[:, 0] + X[:, 1] * X[:, 2]


def fit_recorded_forest(postprocess=lambda inputs, probabilities: probabilities):
    """Return a forest, and the list to which `predict_proba` appends each batch's row count."""
    model = RandomForestClassifier(8, random_state=0).fit(X, Y > 0)
    predict_proba = model.predict_proba
    batch_sizes = []

    def predict_recorded(inputs):
        batch_sizes.append(len(inputs))
        return postprocess(inputs, predict_proba(inputs))

    model.predict_proba = predict_recorded
    return model, batch_sizes


def test_exact_shap_of_one_row_calls_forest_four_times():
    model, batch_sizes = fit_recorded_forest()
    assert xaudit.explain(model, X[:1], background=X[:50]).settings["route"] == "trees"
    assert len(batch_sizes) == 4


def test_counterfactuals_on_trees_equal_those_on_model_with_fewer_calls(monkeypatch):
    model, batch_sizes = fit_recorded_forest()
    actual = xaudit.explain(model, X[:2], "counterfactual", background=X)
    call_count = len(batch_sizes)
    monkeypatch.setattr(fast_route, "MAX_ROW_COUNT", 0)
    expected = xaudit.explain(model, X[:2], "counterfactual", background=X)
    assert 2 * call_count < len(batch_sizes) - call_count
    np.testing.assert_allclose(
        np.vstack(actual.counterfactuals), np.vstack(expected.counterfactuals)
    )


def test_counterfactual_search_calls_model_when_it_rejects_results_from_trees(monkeypatch):
    def reject_near_row(inputs, probabilities):
        is_new_value = ~np.isin(inputs, X).all(axis=1)
        is_near = np.abs(inputs - X[0]).sum(axis=1) < 1
        return np.where((is_new_value & is_near)[:, None], row_probabilities, probabilities)

    row_probabilities = fit_recorded_forest()[0].predict_proba(X[:1])
    model, _ = fit_recorded_forest(reject_near_row)
    actual = xaudit.explain(model, X[:1], "counterfactual", background=X)
    monkeypatch.setattr(fast_route, "MAX_ROW_COUNT", 0)
    expected = xaudit.explain(model, X[:1], "counterfactual", background=X)
    np.testing.assert_array_equal(actual.counterfactuals[0], expected.counterfactuals[0])


@pytest.mark.parametrize("max_depth", [1, 4, None])
def test_leaf_tables_match_traversal_on_thresholds_infinities_and_missing_values(max_depth):
    model = RandomForestRegressor(5, max_depth=max_depth, random_state=0).fit(X, np.c_[Y, Y**2])
    ensemble = find_tree_ensemble(build_task(model, X).model)
    assert ensemble.leaf_tables
    values = np.append(ensemble.nodes.threshold, [np.nan, np.inf, -np.inf] * 20)
    matrix = np.random.default_rng(0).choice(values, (MIN_LEAF_TABLE_ROWS, 4))
    expected = np.vstack([ensemble.predict_matrix(half) for half in np.split(matrix, 2)])
    np.testing.assert_allclose(ensemble.predict_matrix(matrix), expected, atol=1e-12)
