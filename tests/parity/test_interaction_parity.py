"""shap's and shapiq's interaction values, through `wrap` and as precomputed results."""

import numpy as np
import pandas as pd
import pytest
import shap
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

import xaudit
from xaudit.games.pairs import sample_coalitions

X = np.random.default_rng(0).normal(size=(120, 4))
SCORES = X[:, 0] * X[:, 1] + X[:, 2]
ROWS = X[:6]
BACKGROUND = X[-10:]


def explain(model, method, inputs=ROWS, background=BACKGROUND, **options):
    return xaudit.explain(model, inputs, method, background=background, progress=False, **options)


def predict_product(rows):
    return rows[:, :3].prod(axis=1) + rows[:, 3]


@pytest.mark.parametrize("class_count", [2, 3, 4])
def test_shap_interaction_values_are_selected_by_class_in_every_form(class_count):
    labels = pd.qcut(SCORES, class_count, labels=False)
    model = RandomForestClassifier(3, random_state=0).fit(X, labels)
    result = shap.TreeExplainer(model)(ROWS, interactions=True)
    expected = result.values[np.arange(len(ROWS)), ..., model.predict(ROWS)]
    for method in (
        xaudit.wrap(shap.TreeExplainer, interactions=True),
        lambda model, X, target: shap.TreeExplainer(model).shap_interaction_values(X),
        result,
        expected,
        list(expected),
        (result.values, result.base_values),
    ):
        np.testing.assert_allclose(explain(model, method).interaction_values, expected)
    # With four classes, these have the shape of matrices.
    assert explain(model, result.values.sum(axis=2)).interaction_values is None


def test_last_step_matrices_are_summed_to_user_columns_and_negated_for_class_zero():
    table, scores = make_mixed_table()
    booster = GradientBoostingClassifier(n_estimators=4, random_state=0)
    model = make_encoding_pipeline(booster).fit(table, scores > 0.5)
    method = xaudit.wrap(shap.TreeExplainer, final_estimator=True, interactions=True)
    actual = explain(model, method, table[:8], table, target=False).interaction_values
    matrices = shap.TreeExplainer(booster).shap_interaction_values(model[0].transform(table[:8]))
    output_names = model[0].get_feature_names_out()
    is_derived = np.array([[f"__{name}" in item for item in output_names] for name in table])
    np.testing.assert_allclose(actual, -(is_derived @ matrices @ is_derived.T), atol=1e-12)


@pytest.mark.parametrize("final_estimator", [False, True])
def test_exact_explainer_matrices_of_classifier_are_selected_by_class(final_estimator):
    model = RandomForestClassifier(3, random_state=0).fit(X, pd.qcut(SCORES, 3, labels=False))
    method = xaudit.wrap(
        lambda model, background: shap.ExactExplainer(model.predict_proba, background),
        final_estimator=final_estimator,
        interactions=True,
    )
    explainer = shap.ExactExplainer(lambda rows: model.predict_proba(rows)[:, 2], BACKGROUND)
    expected = explainer(ROWS, interactions=True).values
    actual = explain(model, method, target=2).interaction_values
    np.testing.assert_allclose(actual, expected, atol=1e-12)


def test_exact_explainer_pairs_are_judged_as_shapley_taylor_indices():
    def predict_all_factors(rows):
        return np.sign(rows).prod(axis=1) + rows[:, 0]

    zeros = np.zeros((1, 4))
    explainer = shap.ExactExplainer(predict_all_factors, zeros)
    methods = {
        "declared": xaudit.wrap(lambda model: explainer, interactions=True),
        "undeclared": explainer(X, interactions=True),
    }
    options = {"checks": "fidelity", "rosenfeld": False, "progress": False}
    result = xaudit.audit(predict_all_factors, X, background=zeros, methods=methods, **options)
    verdicts = result.verdicts.set_index("method").verdict
    assert verdicts.to_dict() == {"declared": "pass", "undeclared": "inconclusive"}


def test_interventional_tree_explainer_with_interactions_is_refused():
    model = RandomForestClassifier(3, random_state=0).fit(X, SCORES > 0)
    method = xaudit.wrap(lambda model: shap.TreeExplainer(model, BACKGROUND), interactions=True)
    with pytest.raises(xaudit.InputError, match="feature_perturbation='interventional'"):
        explain(model, method)


@pytest.mark.parametrize("index", ["SII", "k-SII", "FSII", "STII"])
def test_sampled_coalitions_give_declared_index_of_four_way_product(index):
    shapiq = pytest.importorskip("shapiq")
    method = xaudit.wrap(
        lambda model, background: shapiq.TabularExplainer(
            model, background, index=index, max_order=2
        ),
        budget=16,
    )
    explanation = explain(lambda rows: rows.prod(axis=1), method, np.ones((1, 4)), np.zeros((2, 4)))
    index_name = explanation.settings["interaction_index"]
    coalitions = sample_coalitions(np.random.default_rng(0), 1, 40_000, 4, index_name)
    expected = 2 * explanation.interaction_values[0, 0, 1]
    assert coalitions[..., 2:].all(axis=2).mean() == pytest.approx(expected, abs=0.008)


def test_matrices_of_other_columns_are_refused():
    with pytest.raises(xaudit.InputError, match=r"\(6, 4, 4\) is expected"):
        explain(predict_product, np.ones((6, 5, 5)))


@pytest.mark.parametrize("index", ["SII", "k-SII", "FSII", "STII", "SV"])
def test_shapiq_indices_sum_to_shapley_values_and_pairs_match(index):
    shapiq = pytest.importorskip("shapiq")
    options = {"index": index, "max_order": 1 if index == "SV" else 2}
    method = xaudit.wrap(
        lambda model, background: shapiq.TabularExplainer(model, background, **options), budget=16
    )
    actual = explain(predict_product, method, ROWS[:2])
    expected = explain(predict_product, "shap_interactions", ROWS[:2])
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)
    assert (actual.interaction_values is None) == (index == "SV")
    if index.endswith("SII"):  # these agree on terms of up to three features
        np.testing.assert_allclose(
            actual.interaction_values, expected.interaction_values, atol=1e-6
        )


def test_shapiq_tree_results_match_and_higher_orders_are_refused():
    shapiq = pytest.importorskip("shapiq")
    model = RandomForestClassifier(3, max_depth=4, random_state=0).fit(X, SCORES > 0)
    options = {"mode": "interventional", "reference_dataset": BACKGROUND, "index": "k-SII"}
    results = shapiq.TreeExplainer(model, max_order=2, **options).explain_X(ROWS)
    expected = explain(model, "shap_interactions").interaction_values
    for method in (results, list(results)):
        np.testing.assert_allclose(explain(model, method).interaction_values, expected, atol=1e-6)
    with pytest.raises(xaudit.InputError, match="max_order=2"):
        explain(
            model, xaudit.wrap(lambda model: shapiq.TreeExplainer(model, max_order=3, **options))
        )
