"""Checks stop once they are decided, and share a time budget."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import Ridge

import xaudit
from xaudit.auditing import config, scheduler

RNG = np.random.default_rng(0)
WEIGHTS = np.linspace(3, -2, 12)
X = RNG.normal(size=(2000, 12))
X_TRAIN = RNG.normal(size=(100, 12))
MODEL = Ridge().fit(X_TRAIN, X_TRAIN @ WEIGHTS)


def explain_linear(model, rows, target):
    return (rows - X_TRAIN.mean(axis=0)) * model.coef_


def run_audit(methods, rows=X, **options):
    train = X_TRAIN, X_TRAIN @ WEIGHTS
    return xaudit.audit(
        MODEL, rows, train=train, methods=methods, rosenfeld=False, progress=False, **options
    )


def get_row_counts(result):
    return result.scores.set_index("metric").n


def get_outcomes(result):
    return result.verdicts.query("check != 'sparsity'").verdict.tolist()


def test_decided_checks_rest_on_first_look_and_every_row_is_explained():
    result = run_audit([explain_linear], metrics=["entropy"])
    assert get_outcomes(result) == ["pass"] * 4
    assert len(result.explanations["explain_linear"]) == len(X)
    row_counts = get_row_counts(result)
    assert row_counts["deletion_gap"] == 200
    assert row_counts["nearby_change"] == 16
    assert row_counts["entropy"] == len(X)
    assert result.row_scores.error.count() == 200


def test_without_early_stopping_all_rows_and_permutations_are_used():
    result = run_audit([explain_linear], X[:300], early_stopping=False)
    assert get_outcomes(result) == ["pass"] * 4
    assert set(get_row_counts(result)) == {300}
    assert len(result.retraining) == 10
    assert not any("stopped early" in note for note in result.notes)


def test_scores_refer_to_their_own_rows():
    result = run_audit([explain_linear], checks=["sparsity"])
    expected = xaudit.metrics.gini(result.explanations["explain_linear"])
    np.testing.assert_allclose(result.row_scores.gini, expected[result.row_scores.row])


@pytest.mark.parametrize("fault", ["last rows", "rare group"])
def test_first_look_sees_faults_in_sorted_rows_and_rare_groups(fault):
    is_faulty = np.arange(len(X)) >= (1800 if fault == "last rows" else 1990)
    values = explain_linear(MODEL, X, None) * np.where(is_faulty, -1, 1)[:, None]
    groups = is_faulty if fault == "rare group" else None
    result = run_audit({"wrong": values}, checks=["fidelity"], groups=groups)
    assert get_outcomes(result) == ["fail"]
    assert get_row_counts(result)["deletion_gap"] == 200


def test_undecided_check_takes_more_rows():
    values = explain_linear(MODEL, X, None) * np.where(np.arange(len(X)) % 22 == 0, -1, 1)[:, None]
    results = [run_audit({"wrong": values}, checks=["fidelity"], seed=seed) for seed in range(3)]
    assert all(get_outcomes(result) == ["fail"] for result in results)
    assert max(get_row_counts(result)["deletion_gap"] for result in results) > 200


def test_duplicates_count_as_one_row():
    rows = np.concatenate([X[:400], np.tile(X[:1], (1200, 1))])
    result = run_audit([explain_linear], rows, checks=["fidelity"])
    assert len(np.unique(rows[result.row_scores.row], axis=0)) >= 200


def explain_with_fixed_row_count(model, rows, target):
    return (rows - np.tile(X_TRAIN.mean(axis=0), (60, 1))) * model.coef_


def explain_against_batch_maximum(model, rows, target):
    return (rows - rows.max(axis=0)) * model.coef_


@pytest.mark.parametrize("method", [explain_with_fixed_row_count, explain_against_batch_maximum])
def test_method_that_depends_on_its_batch_is_explained_again_on_all_rows(method):
    result = run_audit([method], X[:60], checks=["stability"])
    assert get_outcomes(result) == ["pass"]
    scores = result.scores.set_index("metric")
    assert scores.n["seed_change"] == 60
    assert scores["mean"]["seed_change"] == 0


def test_method_that_needs_all_rows_is_ranked_with_its_equivalent():
    result = run_audit([explain_linear, explain_with_fixed_row_count], X[:60], checks=["stability"])
    assert set(result.ranking.tier) == {1}


def test_error_on_one_look_is_not_forgotten_by_next_look():
    """The method raises on neighbors in the first and last looks, but not in those between."""

    def explain_known_rows(model, rows, target):
        if len(rows) in (16, len(X)) and not np.isin(rows, X).all():
            raise ValueError("unknown row")
        return explain_linear(model, rows, target)

    result = run_audit([explain_known_rows], checks=["stability"])
    assert get_outcomes(result) == ["not_run"]
    assert "unknown row" in result.verdicts.reason[0]


def test_check_that_cannot_run_explains_no_row_again():
    row_counts = []
    lime = xaudit.method("lime")

    def explain_and_count(task):
        row_counts.append(len(task.inputs))
        return lime(task)

    result = xaudit.audit(
        lambda rows: rows @ WEIGHTS,
        X[:100],
        methods=[replace(lime, compute=explain_and_count)],
        checks=["data_randomization", "model_randomization"],
        rosenfeld=False,
    )
    assert get_outcomes(result) == ["not_run"] * 2
    assert 100 <= sum(row_counts) < 200


def test_rare_strata_do_not_outweigh_most_rows():
    """Fourteen rare classes would fill a first look of 16 rows. Only they are explained stably."""
    rows = X[:600].copy()
    rows[:, 0] = np.where(np.arange(600) < 28, np.arange(600) % 14 + 1, 0) * 100

    def predict_probabilities(inputs):
        return softmax(-np.abs(inputs[:, :1] / 10 - 10 * np.arange(15)), axis=1)

    def explain_with_noise(model, inputs, target, seed):
        noise = np.random.default_rng(seed).normal(size=inputs.shape)
        return np.where(inputs[:, :1] > 50, inputs, noise)

    result = xaudit.audit(
        predict_probabilities, rows, methods=[explain_with_noise], checks=["stability"],
        radius=0.01, rosenfeld=False,
    )  # fmt: skip
    assert get_outcomes(result) == ["fail"]
    assert (result.row_scores.row < 28).mean() < 0.3


def test_first_look_has_two_rows_of_each_of_many_classes():
    rows = X[:600, :2].copy()
    rows[:, 0] = np.arange(600) % 110

    def predict_probabilities(inputs):
        return softmax(-np.abs(inputs[:, :1] - np.arange(110)), axis=1)

    result = xaudit.audit(
        predict_probabilities, rows, methods={"input": rows}, checks=["sparsity"], rosenfeld=False
    )
    assert 2 <= np.bincount(result.row_scores.row % 110).min() < 5


def test_first_look_has_rows_whose_target_label_is_on():
    rows = X[:, :2].copy()
    rows[:, 0] = np.where(np.arange(len(X)) < 10, 1, -1)

    def predict_labels(inputs):
        return expit(inputs + np.array([0, 10]))

    result = xaudit.audit(
        predict_labels, rows, methods={"input": rows}, checks=["sparsity"], task="multilabel",
        target=0, rosenfeld=False,
    )  # fmt: skip
    assert (result.row_scores.row < 10).sum() == 10


def test_notes_and_retraining_table_cover_methods_that_stop_at_different_looks():
    methods = [explain_linear, explain_with_fixed_row_count]
    result = run_audit(methods, X[:60], checks=["data_randomization"])
    assert len(result.retraining) == 10
    assert "data randomization on 16 to 60." in result.notes[1]
    assert result.notes[2].startswith("Retrained 10 times")


def test_robustness_omits_scheme_that_time_budget_skipped(monkeypatch):
    answers = iter([True, True, True])
    monkeypatch.setattr(config.AuditConfig, "has_time", lambda *_: next(answers, False))
    result = run_audit({"a": "shap", "b": "shap"}, checks=["fidelity"], time_budget=1e6)
    assert get_outcomes(result) == ["pass"] * 2
    assert result.robustness.empty


def test_next_look_is_expected_to_cost_its_rows_times_its_repeats(monkeypatch):
    """With a clock that ticks once per reading, the first look takes one second."""
    expected_seconds = []
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr(
        config.AuditConfig,
        "has_time",
        lambda _, seconds=0: expected_seconds.append(seconds) or True,
    )
    run_audit([explain_with_fixed_row_count], X[:60], checks=["data_randomization"])
    assert max(expected_seconds) == 60 * 10 / (16 * 4)


def test_ample_time_budget_changes_no_result():
    methods = ["shap", explain_linear]
    expected = run_audit(methods)
    result = run_audit(methods, time_budget=1e6, workers=2)
    for name in ("verdicts", "scores", "ranking"):
        pd.testing.assert_frame_equal(getattr(result, name), getattr(expected, name))


def test_exhausted_time_budget_is_inconclusive(tmp_path):
    result = xaudit.audit(
        MODEL, X, methods=["shap"], limits={"gini": 0.1}, time_budget=1e-9, progress=False
    )
    assert set(result.verdicts.verdict) == {"inconclusive"}
    assert result.verdicts.reason.str.contains("time budget").all()
    assert len(result.explanations["shap"]) == len(X)
    result.to_html(tmp_path / "report.html")


def test_methods_take_turns_under_time_budget(monkeypatch):
    """The budget lasts for two looks, which go to the first check of each method."""
    answers = iter([True, True])
    monkeypatch.setattr(config.AuditConfig, "has_time", lambda *_: next(answers, False))
    result = run_audit(
        {"a": "shap", "b": "shap"}, checks=["fidelity", "stability"], time_budget=1e6
    )
    assert get_outcomes(result) == ["pass", "inconclusive"] * 2


@pytest.mark.parametrize("options", [{"time_budget": 0}, {"early_stopping": "no"}])
def test_invalid_option_is_named(options):
    with pytest.raises(xaudit.InputError, match=next(iter(options))):
        run_audit(["shap"], **options)


@pytest.mark.parametrize("seed", range(3))
def test_hidden_feature_that_is_rarely_active_fails(seed):
    rows = np.column_stack([np.arange(len(X)) % 200 == 0, X[:, :4]])
    weights = np.array([600, 3, -2, 2, 1])
    background = rows[1:101]
    values = (rows - background.mean(axis=0)) * weights
    result = xaudit.audit(
        lambda rows: rows @ weights,
        rows,
        background=background,
        methods={"right": values, "hidden": values * [0, 1, 1, 1, 1]},
        checks=["fidelity"],
        seed=seed,
        rosenfeld=False,
        progress=False,
    )
    assert get_outcomes(result) == ["pass", "fail"]
