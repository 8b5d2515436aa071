"""Audits of counterfactuals and rules."""

from dataclasses import replace

import numpy as np
import pandas as pd
from counterfactual_check_helpers import GRID, build_counterfactuals, build_rules, predict_threshold
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.linear_model import LogisticRegression

import xaudit


def select_fidelity_verdicts(result):
    return result.verdicts.query("check == 'fidelity'").set_index("method")


def test_fidelity_fails_invalid_distant_and_missing_counterfactuals():
    inputs = GRID[:30]
    candidates = {
        "invalid": [inputs[i : i + 1].assign(a=50.0 if i == 3 else 51.0) for i in range(30)],
        "distant": [inputs[i : i + 1].assign(a=500.0) for i in range(30)],
        "missing": [inputs[i : i + (i % 2)].assign(a=51.0) for i in range(30)],
    }
    methods = {"search": "counterfactual", "control": "nearest_row"}
    methods |= {name: build_counterfactuals(inputs, candidates[name]) for name in candidates}
    result = xaudit.audit(
        predict_threshold, inputs, background=GRID, methods=methods, checks="fidelity"
    )
    verdicts = select_fidelity_verdicts(result)
    assert verdicts.verdict.tolist() == ["pass", "inconclusive", "fail", "fail", "fail"]
    assert verdicts.reason["invalid"] == "Of 30 results, 1 miss the goal; none is allowed to."
    assert result.ranking.method[0] == "search"


def test_counterfactuals_run_every_check_alongside_attributions():
    X, scores = make_mixed_table()
    y = np.where(scores > 0, "yes", "no")
    model = make_encoding_pipeline(LogisticRegression()).fit(X, y)
    methods = {"shap": "shap", "search": xaudit.method("counterfactual", immutable=["colour"])}
    options = {"permutations": 3, "perturbations": 3, "limits": {"features_changed": 3}}
    result = xaudit.audit(model, X[:30], train=(X, y), methods=methods, groups="colour", **options)
    verdicts = result.verdicts.query("method == 'search'").set_index("check").verdict
    assert verdicts["fidelity"] == verdicts["sparsity"] == "pass"
    assert "not_run" not in set(verdicts)
    assert "search" not in set(result.not_scored.method)
    explanation = result.explanations["search"]
    assert (explanation.target != model.predict(X[:30])).all()
    assert (explanation.prediction < 0).all()
    proximity = result.subgroups.query("method == 'search' and metric == 'proximity'")
    mean_distances = pd.Series([distances.mean() for distances in explanation.distances])
    np.testing.assert_allclose(proximity["mean"], mean_distances.groupby(X.colour[:30]).mean())


def test_desired_class_is_unchanged_for_retrained_models():
    X = np.random.default_rng(0).normal(size=(40, 3))
    nearest_row = xaudit.method("nearest_row")
    calls = []

    def explain_and_record(task):
        explanation = nearest_row(task)
        calls.append((task.inputs, explanation))
        return explanation

    method = replace(nearest_row, compute=explain_and_record)
    labels = X.argmax(axis=1)

    def fit_model(inputs, y, seed):  # on the true labels, it must reproduce the model
        return lambda x: x if np.array_equal(y, labels) else -x

    options = {"train": (X, labels), "fit": fit_model}
    xaudit.audit(
        lambda x: x, X, methods=method, checks="data_randomization", permutations=2, **options
    )
    assert len(calls) > 2
    for inputs, explanation in calls:
        np.testing.assert_array_equal(explanation.target, inputs.argsort(axis=1)[:, 1])


def test_fidelity_fails_rule_below_claimed_precision():
    inputs = GRID[80:]
    methods = {
        "true": build_rules(inputs, ("a", 50.0, np.inf)),
        "loose": build_rules(inputs, ("a", 25.0, np.inf)),
    }
    result = xaudit.audit(predict_threshold, inputs, background=GRID, methods=methods)
    assert select_fidelity_verdicts(result).verdict.tolist() == ["pass", "fail"]


def test_counterfactuals_and_rules_are_saved_loaded_and_reported(tmp_path):
    inputs = GRID[45:55]
    methods = {
        "search": xaudit.method("counterfactual", ranges={"a": (None, 90)}, immutable=["b"]),
        "rule": build_rules(inputs, ("a", 50.0, np.inf), ("c", None, None)),
    }
    result = xaudit.audit(predict_threshold, inputs, background=GRID, methods=methods)
    result.save(tmp_path / "audit")
    result.to_html(tmp_path / "audit.html")
    loaded = xaudit.load(tmp_path / "audit").explanations
    assert loaded["search"].summary.equals(result.explanations["search"].summary)
    assert loaded["rule"].conditions == methods["rule"].conditions
    assert xaudit.measure("coverage", loaded["search"], predict_threshold, background=GRID).all()
    assert "counterfactuals" in repr(loaded["search"])
