"""Audits of proxy models and of global feature importance."""

from dataclasses import replace

import numpy as np
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.explainers.registry import EXPLAINERS, Explainer

X = np.random.default_rng(0).uniform(-1, 1, (900, 6))
Y = X @ [5, -3, 2, 1, 0, 0.0]


def get_verdicts(result):
    return result.verdicts.set_index(["method", "check"]).verdict


def test_overfitted_proxy_fails_fidelity_on_held_out_rows():
    noise_model = DecisionTreeRegressor().fit(X[:200], np.random.default_rng(1).normal(size=200))
    method = xaudit.method("tree_proxy", size=200)
    result = xaudit.audit(noise_model, X[:200], methods=method, checks="fidelity")
    assert result.explanations["tree_proxy"].r2 < 0.1
    assert result.verdicts.verdict[0] == "fail"
    assert "50 held-out" in result.verdicts.reason[0]


def test_audit_recommends_linear_proxy_over_stump_for_linear_model():
    model = LinearRegression().fit(X[60:], Y[60:])
    methods = {"linear": "sparse_linear_proxy", "stump": xaudit.method("tree_proxy", size=2)}
    result = xaudit.audit(model, X[:60], Y[:60], train=(X[60:], Y[60:]), methods=methods)
    verdicts = get_verdicts(result)
    assert verdicts["stump", "fidelity"] == "fail"
    assert "Use linear." in result.advice
    assert verdicts["linear", "stability"] == "pass"
    assert verdicts["linear", "model_randomization"] == "pass"


def test_audit_passes_correct_global_importance_and_fails_planted_faults():
    training_set = X[60:300], Y[60:300]
    model = GradientBoostingRegressor(n_estimators=30, random_state=0).fit(*training_set)
    mean_attribution = EXPLAINERS["mean_attribution"]

    def explain_in_reverse_order(task):
        explanation = mean_attribution(task)
        return replace(explanation, values=explanation.values.max() - explanation.values)

    def explain_original_model(task):
        return mean_attribution(replace(task, model=task.model.adapt_clone(model)))

    methods = {
        "correct": mean_attribution,
        "reversed": Explainer("", explain_in_reverse_order),
        "fixed_model": Explainer("", explain_original_model),
    }
    result = xaudit.audit(model, X[:60], train=training_set, methods=methods, rosenfeld=False)
    verdicts = get_verdicts(result)
    assert "fail" not in set(verdicts["correct"])
    assert set(verdicts["correct"][["fidelity", "stability", "data_randomization"]]) == {"pass"}
    assert verdicts["reversed", "fidelity"] == "fail"
    assert verdicts["fixed_model", "data_randomization"] == "fail"
