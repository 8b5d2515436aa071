"""Audits that span several row blocks."""

from dataclasses import asdict, replace

import numpy as np
import pytest
from audit_helpers import (
    EXPECTED_VERDICTS,
    METHODS,
    MODEL,
    SOUND_METHODS,
    THRESHOLD_CHECKS,
    TRAIN,
    X,
    Y,
    assert_lime_passes_all_but_mean_error,
    explain_exactly,
    pivot_verdicts,
)
from counterfactual_check_helpers import GRID, build_rules, predict_threshold
from helpers import train_mlp

import xaudit
from xaudit.auditing.checks import CHECKS, get_check
from xaudit.evaluation import row_blocks
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

BLOCK_SIZE = 20


@pytest.fixture(scope="module", autouse=True)
def use_small_blocks():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(row_blocks, "ROW_BLOCK_SIZE", BLOCK_SIZE)
        yield


def allow_splitting(source):
    """Declare that a function explains each row independently, so that all checks use blocks."""
    explainer = xaudit.method(source)
    return replace(explainer, min_block_rows=BLOCK_SIZE) if explainer.is_external else explainer


def build_case(source, inputs, model=MODEL):
    task = build_task(model, inputs, train=TRAIN)
    context = EvaluationContext(task, 2, 2, retrainer=build_retrainer(task.model, TRAIN, None))
    explainer = allow_splitting(source)
    return EvaluationCase(explainer(task), context, explainer)


@pytest.fixture(scope="module")
def block_audit(use_small_blocks):
    methods = {label: allow_splitting(source) for label, source in METHODS.items()}
    options = {"rosenfeld": False, "early_stopping": False}
    return xaudit.audit(MODEL, X, Y, train=TRAIN, methods=methods, **options)


def test_sound_methods_pass_across_blocks(block_audit):
    verdicts = pivot_verdicts(block_audit)
    assert (verdicts.loc[SOUND_METHODS, THRESHOLD_CHECKS] == "pass").all(axis=None)


def test_binned_lime_passes_all_but_mean_error_across_blocks(block_audit):
    assert_lime_passes_all_but_mean_error(block_audit)


@pytest.mark.parametrize(("method", "check", "expected"), EXPECTED_VERDICTS)
def test_planted_fault_gets_expected_verdict_across_blocks(block_audit, method, check, expected):
    assert pivot_verdicts(block_audit).loc[method, check] == expected


def test_scores_cover_rows_of_all_blocks(block_audit):
    scores = block_audit.scores.query("method == 'shap'").set_index("metric")
    assert set(scores.n) == {len(X)}
    assert scores["mean"]["deletion_share"] == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", CHECKS)
def test_block_evidence_is_independent_of_later_rows(name):
    check = get_check(name)
    evidence = []
    for inputs in (X[:40], X, np.concatenate([X[:40], -X])):
        case = build_case(explain_exactly, inputs)
        for block in check.get_row_blocks(case)[2:]:
            check.collect_evidence(case, block)
        evidence.append(asdict(check.collect_evidence(case, check.get_row_blocks(case)[1])))
    np.testing.assert_equal(evidence[1], evidence[0])
    np.testing.assert_equal(evidence[2], evidence[0])


def test_collecting_block_evaluates_only_its_rows():
    inputs = X.copy()
    inputs[:BLOCK_SIZE] += 1000
    inputs[2 * BLOCK_SIZE :] += 1000
    largest_inputs = []

    def predict(batch):
        largest_inputs.append(batch.max())
        return MODEL.decision_function(batch)

    case = build_case(xaudit.method("shap", samples=8), inputs, predict)
    largest_inputs.clear()
    for check in map(get_check, ["fidelity", "stability"]):
        assert check.collect_evidence(case, check.get_row_blocks(case)[1]).row_count == BLOCK_SIZE
    assert max(largest_inputs) < 100


def test_blocks_add_no_fit_and_no_explained_row(monkeypatch):
    def count_work():
        counts = {"fits": 0, "rows": 0}

        def fit(inputs, labels, seed):
            counts["fits"] += 1
            return type(MODEL)().fit(inputs, labels)

        def explain(model, inputs, target):
            counts["rows"] += len(inputs)
            return explain_exactly(model, inputs, target)

        options = {"permutations": 2, "perturbations": 2, "rosenfeld": False, "workers": 1}
        xaudit.audit(MODEL, X, train=TRAIN, fit=fit, methods=[allow_splitting(explain)], **options)
        return counts

    block_counts = count_work()
    monkeypatch.setattr(row_blocks, "ROW_BLOCK_SIZE", len(X))
    assert block_counts == count_work()


def test_method_that_cannot_be_split_always_receives_all_rows():
    row_counts = set()

    def explain(model, inputs, target):
        row_counts.add(len(inputs))
        return explain_exactly(model, inputs, target)

    options = {"permutations": 2, "perturbations": 2, "early_stopping": False}
    xaudit.audit(MODEL, X, train=TRAIN, methods=[explain], **options)
    assert row_counts == {len(X)}


def test_scores_that_need_all_rows_do_not_depend_on_blocks(monkeypatch):
    names = ["consistency", "remove_and_retrain", "rank_correlation", "proxy_fit", "summary_gap"]

    def compute_scores():
        methods = ["shap", "tree_proxy", "permutation_importance"]
        options = {"metrics": names, "truth": X, "checks": "fidelity", "rosenfeld": False}
        scores = xaudit.audit(MODEL, X, Y, train=TRAIN, methods=methods, **options).scores
        return scores[scores.metric.isin(names)]

    block_scores = compute_scores()
    monkeypatch.setattr(row_blocks, "ROW_BLOCK_SIZE", len(X))
    assert set(block_scores.metric) == set(names)
    np.testing.assert_array_equal(block_scores["mean"], compute_scores()["mean"])


def test_counterfactuals_and_rules_are_decided_across_blocks():
    inputs = GRID[20:80]
    result = xaudit.audit(
        predict_threshold, inputs, background=GRID, methods=["counterfactual"], checks="fidelity"
    )
    assert result.verdicts.verdict.tolist() == ["pass"]
    inputs = GRID[55:]
    methods = {
        "true": build_rules(inputs, ("a", 50.0, np.inf)),
        "loose": build_rules(inputs, ("a", 25.0, np.inf)),
    }
    result = xaudit.audit(
        predict_threshold, inputs, background=GRID, methods=methods, checks="fidelity"
    )
    assert result.verdicts.verdict.tolist() == ["pass", "fail"]


def test_neurons_are_decided_across_blocks():
    network = train_mlp(*TRAIN, 3, hidden=16, steps=30)
    method = xaudit.method("neuron_shapley", layer="3")
    result = xaudit.audit(network, X, background=TRAIN[0], methods=[method], checks="fidelity")
    assert result.verdicts.verdict.tolist() == ["pass"]
