"""The advice of complete audits, and of audits of only some checks."""

import numpy as np
import pandas as pd
import pytest

import xaudit
from xaudit.auditing.checks import CHECKS
from xaudit.results.advice import ALL_CHECKS, build_advice


def make_advice(checks, outcomes_by_method, recommended=(), limits=None):
    records = [
        (method, check, outcome)
        for method, outcomes in outcomes_by_method.items()
        for check, outcome in zip(checks, outcomes, strict=True)
    ]
    verdicts = pd.DataFrame(records, columns=["method", "check", "verdict"])
    ranking = pd.DataFrame({"method": recommended, "meaning": "contribution"})
    return build_advice(verdicts, ranking, {"limits": limits or {}})


def test_advice_knows_every_check():
    assert ALL_CHECKS == CHECKS


def test_advice_without_fidelity_lists_verdicts_and_omitted_checks():
    outcomes = {
        "shap": ["pass", "pass"],
        "noise": ["fail", "pass"],
        "lime": ["inconclusive", "not_run"],
        "mine": ["pass", "pass"],
    }
    assert make_advice(["stability", "data_randomization"], outcomes) == (
        "shap, mine: passed stability, data randomization. "
        "lime: inconclusive on stability; data randomization didn't run. "
        "Don't use noise: it fails stability. "
        "Not checked: fidelity, sparsity, model randomization. A recommendation needs fidelity."
    )


@pytest.mark.parametrize(
    ("limits", "finding"),
    [({}, "sparsity measured, with no limit set"), ({"gini": 0.5}, "inconclusive on sparsity")],
)
def test_advice_with_fidelity_recommends_and_lists_omitted_checks(limits, finding):
    outcomes = {"shap": ["pass", "inconclusive"]}
    assert make_advice(["fidelity", "sparsity"], outcomes, ["shap"], limits) == (
        f"Use shap. shap: passed fidelity; {finding}. "
        "Not checked: stability, data randomization, model randomization."
    )


def test_advice_of_complete_audit_says_when_no_method_is_recommended():
    assert make_advice(CHECKS, {"shap": ["pass"] * 5}, ["shap"]) == "Use shap."
    advice = make_advice(CHECKS, {"shap": ["inconclusive"] * 5})
    assert advice.startswith("No method can be recommended")


@pytest.mark.parametrize("checks", [["stability"], []])
def test_text_report_and_notebook_of_partial_audit_list_omitted_checks(checks, tmp_path):
    X = np.random.default_rng(0).normal(size=(40, 3))
    options = {"methods": "shap", "checks": checks, "rosenfeld": False, "progress": False}
    result = xaudit.audit(lambda inputs: inputs @ [3, 2, 1], X, **options)
    result.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for text in (repr(result), result._repr_html_(), page):
        assert "Not checked: fidelity" in text
        assert "No method can be recommended" not in text
    assert ("shap: passed stability." in result.advice) == bool(checks)
    assert ("It is stable under small perturbations." in page) == bool(checks)
