"""Audits of `conditional_shap` and `sage`, with planted faults, and the note on correlations."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import xaudit

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(RNG.normal(size=(500, 4)), columns=["income", "rent", "age", "debt"])
ROWS["rent"] = 0.9 * ROWS.income + 0.4 * ROWS.rent
X = ROWS[:100]
BACKGROUND = ROWS[100:]


def predict_score(rows):
    return 2 * rows.income + rows.age * (1 + 0.5 * rows.debt) - rows.debt


LABELS = predict_score(ROWS) + RNG.normal(size=len(ROWS))
FAULTS = {
    "hidden": lambda values: values * [1, 1, 0, 1],
    "swapped": lambda values: values[:, [2, 1, 0, 3]],
    "negated": lambda values: values * [1, 1, 1, -1],
    "cubed": lambda values: values**3,
    "scaled": lambda values: 1.5 * values,
    "zeros": lambda values: 0 * values,
}


def run_audit(methods, model=predict_score, **options):
    options = {"background": BACKGROUND, "checks": "fidelity", "rosenfeld": False, **options}
    return xaudit.audit(model, X, LABELS[:100], methods=methods, progress=False, **options)


def get_outcomes(result):
    return result.verdicts.set_index("method").verdict.to_dict()


def plant_faults(explanation, faults):
    return {name: replace(explanation, values=f(explanation.values)) for name, f in faults.items()}


def explain_rows(method, model, X, target=None):
    return xaudit.explain(model, X, method, background=BACKGROUND, progress=False)


def test_sound_conditional_shap_passes_and_planted_faults_fail():
    explanation = explain_rows("conditional_shap", predict_score, X)
    faults = FAULTS | {
        "interventional": lambda _: explain_rows("shap", predict_score, X).values,
        "other rows": lambda values: np.vstack([values[:20][::-1], values[20:]]),
    }
    result = run_audit({"sound": "conditional_shap", **plant_faults(explanation, faults)})
    assert get_outcomes(result) == {"sound": "pass", **dict.fromkeys(faults, "fail")}
    assert "given the kept features" in result.verdicts.reason[0]


def test_each_method_is_judged_under_its_declared_scheme():
    conditional = partial(explain_rows, "conditional_shap")
    methods = {
        "shap": "shap",
        "function": xaudit.method(conditional, removal_scheme="conditional"),
        "values": xaudit.wrap(conditional(predict_score, X).values, removal_scheme="conditional"),
        "undeclared": conditional,
        "misdeclared": xaudit.method(partial(explain_rows, "shap"), removal_scheme="conditional"),
    }
    outcomes = list(get_outcomes(run_audit(methods)).values())
    assert outcomes == ["pass", "pass", "pass", "fail", "fail"]


def test_interventional_values_fail_as_conditional_under_weak_correlations():
    rows = np.random.default_rng(1).multivariate_normal(np.zeros(6), 0.3 + 0.7 * np.eye(6), 600)
    X, background = rows[:128], rows[128:]
    methods = {
        "sound": xaudit.method("conditional_shap", samples=64),
        "interventional": xaudit.wrap(X - background.mean(axis=0), removal_scheme="conditional"),
    }
    options = {"background": background, "checks": "fidelity", "rosenfeld": False}
    result = xaudit.audit(lambda rows: rows.sum(axis=1), X, methods=methods, **options)
    assert get_outcomes(result) == {"sound": "pass", "interventional": "fail"}


def test_audit_scheme_overrides_declared_schemes():
    result = run_audit(["shap", "conditional_shap"], scheme="conditional")
    assert get_outcomes(result) == {"shap": "fail", "conditional_shap": "pass"}


def test_conditional_shap_and_sage_fail_no_check():
    train = BACKGROUND, LABELS[100:]
    options = {"train": train, "checks": None, "perturbations": 2, "permutations": 3}
    methods = ["conditional_shap", xaudit.method("sage", tolerance=0.06)]
    result = run_audit(methods, Ridge().fit(*train), **options)
    assert set(result.verdicts.verdict) <= {"pass", "inconclusive"}
    assert result.not_scored.empty
    assert set(result.recommended.method) == {"conditional_shap", "sage"}


@pytest.mark.parametrize("scheme", ["background", "conditional"])
def test_sound_sage_passes_and_planted_faults_fail(scheme):
    explain_sage = partial(
        xaudit.explain, predict_score, X, "sage", background=BACKGROUND, labelled=(X, LABELS[:100])
    )
    other_scheme = "conditional" if scheme == "background" else "background"
    magnitudes = np.abs(explain_rows("shap", predict_score, X).values).mean(axis=0)
    faults = FAULTS | {
        "other scheme": lambda _: explain_sage(scheme=other_scheme).values,
        "ignores labels": lambda values: magnitudes * values.sum(1)[:, None] / magnitudes.sum(),
        "wrong after one row": lambda values: np.vstack([values[:1], -values[1:]]),
    }
    faulty = plant_faults(explain_sage(scheme=scheme), faults)
    result = run_audit({"sound": xaudit.method("sage", scheme=scheme), **faulty})
    assert get_outcomes(result) == {"sound": "pass", **dict.fromkeys(faults, "fail")}


def test_sage_of_audited_rows_with_other_labels_fails():
    method = xaudit.method("sage", labelled=(X, np.roll(LABELS[:100], 1)))
    assert get_outcomes(run_audit({"misaligned": method})) == {"misaligned": "fail"}


def test_report_proposes_groups_under_which_the_schemes_agree(tmp_path):
    run_audit("shap").save(tmp_path / "audit")
    result = xaudit.load(tmp_path / "audit")
    features = result.metadata["correlated_features"]["features"]
    assert features == {"income + rent": ["income", "rent"]}
    result.to_html(tmp_path / "report.html")
    assert "Consider each of these groups" in (tmp_path / "report.html").read_text("utf-8")
    grouped = run_audit("shap", features=features, scheme="conditional")
    assert grouped.metadata["correlated_features"] is None
    assert get_outcomes(grouped) == {"shap": "pass"}


def test_correlated_features_that_the_model_ignores_get_no_note():
    result = run_audit("shap", lambda rows: rows.age - rows.debt)
    assert not any("correlated" in note for note in result.notes)


def test_proposed_groups_retain_the_given_ones():
    result = run_audit("shap", features={"other": ["age", "debt"]})
    features = result.metadata["correlated_features"]["features"]
    assert features == {"income + rent": ["income", "rent"], "other": ["age", "debt"]}
