"""Proxy models, the metamodel, global feature importance and the submodular pick."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from pytest import approx
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score
from sklearn.tree import DecisionTreeClassifier

import xaudit
from xaudit.explainers.global_methods.submodular_pick import select_greedy_cover
from xaudit.explainers.registry import EXPLAINERS

X = np.random.default_rng(0).uniform(-1, 1, (900, 6))
WEIGHTS = np.array([5, -3, 2, 1, 0, 0.0])


def predict_linear(x):
    return x @ WEIGHTS


@pytest.mark.parametrize("input_range", [(0, 1), (-1, 1), (-3, 3)])
@pytest.mark.parametrize("is_learned", [False, True])
def test_metamodel_recovers_generating_formula(input_range, is_learned):
    sympy = pytest.importorskip("sympy")
    values = np.random.default_rng(1).uniform(*input_range, (2200, 4))
    table = pd.DataFrame(values, columns=["x1", "x2", "x3", "x4"])
    X_train = table[:2000]
    X_test = table[2000:]

    def evaluate_formula(x):
        return x.x1 + 2 * np.cos(x.x2) + np.exp(x.x3) + 0.1

    model = evaluate_formula
    if is_learned:
        model = HistGradientBoostingRegressor().fit(X_train, evaluate_formula(X_train))
    explanation = xaudit.explain(model, X_test[:3], "metamodel", background=X_train)
    x1, x2, x3 = sympy.symbols("x1 x2 x3", real=True)
    formula = explanation.formula()
    coefficients = {term: float(weight) for term, weight in formula.as_coefficients_dict().items()}
    assert coefficients == approx({x1: 1, sympy.cos(x2): 2, sympy.exp(x3): 1, 1: 0.1}, abs=0.02)
    assert explanation.r2 > 0.99
    predictions = sympy.lambdify([x1, x2, x3], formula)(X_test.x1, X_test.x2, X_test.x3)
    expected = evaluate_formula(X_test)
    assert np.mean((predictions - expected) ** 2) < 0.01 * expected.var()


def test_sympy_formula_matches_metamodel_outputs():
    sympy = pytest.importorskip("sympy")
    table = pd.DataFrame({"a b": X[:, 0] + 2, "E": X[:, 1], "c": np.where(X[:, 2] > 0, "p", "q")})

    def predict(x):
        margin = x.E / x["a b"] + np.sin(np.pi * x.E) + (x.c == "p") + np.log(x["a b"])
        return np.column_stack([-margin, 2 * margin])

    explanation = xaudit.explain(predict, table[:4], "metamodel", background=table[4:])
    for row, outputs in zip(table[:4].itertuples(index=False), explanation.outputs, strict=True):
        values = {"a b": row[0], "E": row.E, "[c = p]": row.c == "p", "[c = q]": row.c == "q"}
        bindings = {sympy.Symbol(name, real=True): float(value) for name, value in values.items()}
        actual = [float(explanation.formula(index).subs(bindings)) for index in (0, 1)]
        assert actual == approx(outputs, abs=1e-5)
    assert explanation.r2 > 0.99


def test_sparse_linear_proxy_recovers_linear_model():
    proxy = xaudit.explain(predict_linear, X[:20], "sparse_linear_proxy", background=X[20:])
    assert (proxy.rule_count, proxy.feature_count, proxy.r2) == approx((4, 4, 1))
    assert proxy.outputs[:, 0] == approx(proxy.prediction)
    assert proxy.base_values + proxy.values.sum(axis=1) == approx(proxy.prediction)
    assert proxy.values == approx((X[:20] - X[20:].mean(axis=0)) * WEIGHTS, abs=0.1)
    assert not proxy.values[:, 4:].any()
    assert proxy[3:5].outputs == approx(proxy.outputs[3:5])


@pytest.mark.parametrize(
    "method", [name for name in EXPLAINERS if name.endswith("_proxy") and "ebm" not in name]
)
def test_proxy_approximates_pipeline_on_held_out_rows(method):
    table, score = make_mixed_table(3000)
    labels = np.where(score > 0, "yes", "no")
    model = make_encoding_pipeline(LogisticRegression()).fit(table, labels)
    proxy = xaudit.explain(model, table[:10][table.columns[::-1]], method, background=table[10:])
    assert proxy.feature_names == tuple(table.columns[::-1])
    assert proxy.is_held_out.all()
    assert proxy.agreement > 0.7
    assert proxy.r2 > 0.3
    assert proxy.rules.rule[1] in repr(proxy)
    X_test, _ = make_mixed_table(300, seed=1)
    test_proxy = xaudit.explain(model, X_test, method, background=table[10:])
    margins = model.decision_function(test_proxy.data)
    assert proxy.r2 == approx(r2_score(margins, test_proxy.outputs[:, 1]), abs=0.1)
    target_outputs = proxy.outputs[np.arange(10), (proxy.target == "yes").astype(int)]
    assert proxy.base_values + proxy.values.sum(axis=1) == approx(target_outputs)


def test_proxy_accepts_regressor_and_rejects_classifier_or_small_background():
    def explain(method, background=X, **options):
        return xaudit.explain(predict_linear, X[:5], method, background=background, **options)

    assert explain("proxy", estimator=LinearRegression()).r2 == approx(1)
    with pytest.raises(xaudit.InputError, match="regressor"):
        explain("proxy", estimator=DecisionTreeClassifier())
    with pytest.raises(xaudit.InputError, match="20 rows"):
        explain("tree_proxy", background=X[:9])


def test_permutation_importance_matches_closed_form_without_labels():
    explanation = xaudit.explain(
        predict_linear, X[:3], "permutation_importance", background=X[:400], repeats=40
    )
    expected = np.abs(WEIGHTS) * np.abs(X[:400, None] - X[:400]).mean(axis=(0, 1))
    assert explanation.values == approx(np.tile(expected, (3, 1)), rel=0.02)
    grouped = xaudit.explain(
        predict_linear, X[:3], "permutation_importance", background=X, features={"unused": [4, 5]}
    )
    assert grouped.importance.index.tolist() == ["x0", "x1", "x2", "x3", "unused"]


def test_permutation_importance_matches_scikit_learn_with_labels():
    y = predict_linear(X) > 0
    model = LogisticRegression().fit(X, y)
    options = {"labelled": (X, y), "scorer": "roc_auc", "repeats": 10}
    explanation = xaudit.explain(model, X[:3], "permutation_importance", background=X, **options)
    reference = permutation_importance(model, X, y, scoring="roc_auc", n_repeats=10, random_state=0)
    assert explanation.values[0] == approx(reference.importances_mean, abs=0.015)


def test_mean_attribution_equals_mean_magnitude_of_shapley_values():
    model = LinearRegression().fit(X, predict_linear(X))
    explanation = xaudit.explain(model, X[:3], "mean_attribution", background=X[:80])
    shapley_values = (X[:80] - X[:80].mean(axis=0)) * WEIGHTS
    assert explanation.values[0] == approx(np.abs(shapley_values).mean(axis=0))


@pytest.mark.parametrize("seed", range(5))
def test_greedy_cover_meets_submodular_approximation_bound(seed):
    rng = np.random.default_rng(seed)
    magnitudes = rng.random((12, 10)) * rng.permuted(np.tile(np.arange(10) < 2, (12, 1)), axis=1)
    importance = np.sqrt(magnitudes.sum(axis=0))

    def compute_coverage(row_indices):
        return importance[magnitudes[list(row_indices)].any(axis=0)].sum() / importance.sum()

    def compute_optimal_coverage(row_count):
        return max(map(compute_coverage, combinations(range(12), row_count)))

    selection_ranks, coverage = select_greedy_cover(magnitudes, 3, 2)
    assert coverage.max() == approx(compute_coverage(np.flatnonzero(selection_ranks)))
    assert coverage[selection_ranks == 1] == approx(compute_optimal_coverage(1))
    assert coverage.max() >= (1 - 1 / np.e) * compute_optimal_coverage(3)


def test_submodular_pick_selects_one_row_per_used_feature():
    def predict(x):
        return (x[:, :3] > 0.5).sum(axis=1)

    explanation = xaudit.explain(predict, X[:60], "submodular_pick", background=X, top=1)
    assert sorted(np.abs(explanation.values[explanation.picked]).argmax(axis=1)) == [0, 1, 2]
    assert explanation.coverage[explanation.picked[-1]] == approx(1)
    assert "3 of 60 rows" in repr(explanation)
    lime = xaudit.explain(predict, X[:60], "lime", background=X)
    assert explanation.values == approx(lime.values)
