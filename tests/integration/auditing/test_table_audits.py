"""Whole audits of tabular models: verdicts on planted faults, the ranking and the tables."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from audit_helpers import (
    EXPECTED_VERDICTS,
    METHODS,
    MODEL,
    RANDOMIZATION_CHECKS,
    SOUND_METHODS,
    THRESHOLD_CHECKS,
    TRAIN,
    WINE,
    X,
    Y,
    assert_lime_passes_all_but_mean_error,
    explain_exactly,
    pivot_verdicts,
)
from catboost import CatBoostClassifier
from helpers import make_encoding_pipeline, make_mixed_table, train_mlp
from lightgbm import LGBMClassifier
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from xgboost import XGBClassifier

import xaudit
from xaudit.auditing import audit as audit_module
from xaudit.execution import progress


@pytest.fixture(scope="module")
def full_audit():
    return xaudit.audit(MODEL, X, Y, train=TRAIN, methods=METHODS)


def test_sound_methods_pass_every_check(full_audit):
    verdicts = pivot_verdicts(full_audit)
    assert (verdicts.loc[SOUND_METHODS, THRESHOLD_CHECKS] == "pass").all(axis=None)
    assert "fail" not in verdicts.loc["magnitudes"].tolist()


def test_binned_lime_passes_all_but_mean_error_for_linear_model(full_audit):
    assert_lime_passes_all_but_mean_error(full_audit)


@pytest.mark.parametrize(("method", "check", "expected"), EXPECTED_VERDICTS)
def test_planted_fault_gets_expected_verdict(full_audit, method, check, expected):
    assert pivot_verdicts(full_audit).loc[method, check] == expected


def test_ranking_orders_by_failures_then_fidelity(full_audit):
    tiers = full_audit.ranking.set_index("method").tier
    assert tiers.is_monotonic_increasing
    assert "crashes" not in tiers
    assert tiers["shap"] == tiers["exact"] == 1 < tiers["lime"] < tiers["frozen"]
    has_failed = (pivot_verdicts(full_audit) == "fail").any(axis=1)[tiers.index]
    assert tiers[has_failed].min() > tiers[~has_failed].max()
    assert "planted failure" in " ".join(repr(full_audit).split())
    assert "Don't use noise" in full_audit.advice


def test_tables_report_scores_controls_and_costs(full_audit):
    scores = full_audit.scores.set_index(["method", "metric"]).sort_index()
    assert (scores.low <= scores["mean"] + 1e-9).drop("constant").all()
    assert (scores["mean"] <= scores.high + 1e-9).drop("constant").all()
    share = scores.loc["shap", "deletion_share"]
    assert share["mean"] == pytest.approx(1, abs=0.03)
    assert abs(share.noise) < 0.15
    assert share.n == 60
    assert scores.loc["shap", "data_randomization"].blind == 1
    disagreement = full_audit.disagreement.loc["shap", ["exact", "flipped"]]
    assert disagreement.tolist() == pytest.approx([0, 2])
    assert len(full_audit.retraining) == 10
    assert full_audit.retraining.fit.max() < 0.7
    assert "removal by typical" in full_audit.robustness.variant.tolist()
    assert (full_audit.costs.set_index("method").seconds.drop("precomputed") > 0).all()
    np.testing.assert_array_equal(
        full_audit.explanations["lime"].values,
        xaudit.explain(MODEL, X, "lime", background=TRAIN[0]).values,
    )


def test_ranking_and_tables_make_no_model_call(monkeypatch):
    call_count = 0
    call_counts_at_build = []

    def build_counting_function(estimator):
        def predict(inputs):
            nonlocal call_count
            call_count += 1
            return estimator.predict_proba(inputs)

        return predict

    def fit(inputs, labels, seed):
        return build_counting_function(LogisticRegression().fit(inputs, labels))

    def build_result(*args, build=audit_module.build_result):
        call_counts_at_build.append(call_count)
        return build(*args)

    monkeypatch.setattr(audit_module, "build_result", build_result)
    methods = ["lime", "permutation_importance", "tree_proxy"]
    options = {"train": TRAIN, "fit": fit, "permutations": 2, "perturbations": 1, "groups": Y[:20]}
    model = build_counting_function(MODEL)
    result = xaudit.audit(model, X[:20], methods=methods, rosenfeld=False, **options)
    assert call_count > 0
    assert call_counts_at_build == [call_count]
    assert "removal by typical" in result.robustness.variant.tolist()
    for table in (result.retraining, result.deletion_curves, result.worst_rows, result.gaps):
        assert len(table)


def test_audit_lists_worst_rows_and_outliers():
    inputs = X.copy()
    inputs[5] += 30

    def negate_row_7(model, x, target):
        return explain_exactly(model, x, target) * np.where(np.arange(len(x)) == 7, -1, 1)[:, None]

    result = xaudit.audit(
        MODEL, inputs, background=TRAIN[0], methods=[negate_row_7], checks="fidelity"
    )
    assert result.worst_rows.row[0] == 7
    assert result.rows.row[result.rows.far].tolist() == [5]


def test_robustness_reports_order_that_depends_on_removal_scheme():
    skewed = np.random.default_rng(0).lognormal(0, 1.5, size=(200, 6)) * [1, -1, 1, -1, 1, -1]
    methods = {
        "mean": lambda m, x, t: x - skewed.mean(axis=0),
        "median": lambda m, x, t: x - np.median(skewed, axis=0),
    }
    result = xaudit.audit(lambda x: x.sum(axis=1), skewed, methods=methods, checks="fidelity")
    assert result.ranking.method.tolist() == ["mean", "median"]
    assert not result.robustness.holds[0]
    assert "median > mean" in repr(result).replace("\n", " ")


def test_gaps_table_finds_method_that_is_unfaithful_for_one_group():
    def negate_low_group(model, x, target):
        return explain_exactly(model, x, target) * np.where(x[:, :1] > 0, 1, -1)

    groups = np.where(X[:, 0] > 0, "high", "low")
    methods = [negate_low_group, explain_exactly]
    result = xaudit.audit(
        MODEL, X, background=TRAIN[0], methods=methods, checks="fidelity", groups=groups
    )
    gaps = result.gaps.set_index(["method", "metric"])
    gap = gaps.loc["negate_low_group", "deletion_share"]
    assert gap.highest == "high"
    assert 1.9 < gap.low < gap.gap < gap.high < 2.1
    assert gaps.loc["explain_exactly", "deletion_share"].gap < 0.03


@pytest.mark.parametrize(("limit", "expected"), [(2, "fail"), (12, "pass")])
def test_sparsity_is_decided_only_against_a_limit(full_audit, limit, expected):
    assert set(pivot_verdicts(full_audit).sparsity) == {"inconclusive", "not_run"}
    limits = {"features_needed": limit}
    result = xaudit.audit(MODEL, X, methods="shap", checks="sparsity", limits=limits)
    assert result.verdicts.verdict.tolist() == [expected]


def test_every_tabular_attribution_metric_is_scored():
    network = train_mlp(*TRAIN, 3, steps=30)
    names = [
        name
        for name, metric in xaudit.metrics.METRICS.items()
        if metric.kinds in (None, ("table",))
        and "contribution" in metric.meanings
        and (metric.explains is None or "attribution" in metric.explains)
    ]
    options = {"metrics": names, "truth": np.arange(13), "permutations": 2}
    result = xaudit.audit(network, X[:12], Y[:12], train=TRAIN, methods="deeplift", **options)
    assert result.not_scored.metric.tolist() == ["unused_feature_share"]
    assert len(result.scores) == len(names) - 1
    assert "Adam" in result.settings["retraining"]
    assert "Adam" in repr(result)


def test_fit_receives_permuted_labels_in_original_container():
    table, scores = make_mixed_table(120)
    y = pd.Series(np.where(scores > 0, "yes", "no"), name="answer")
    calls = []

    def fit(inputs, labels, seed):
        pd.testing.assert_frame_equal(inputs, table)
        calls.append((tuple(labels), seed))
        assert labels.name == "answer"
        assert sorted(labels) == sorted(y)
        assert labels.equals(y) == (len(calls) == 1)  # the first fit must reproduce the model
        return make_encoding_pipeline(LogisticRegression()).fit(inputs, labels).predict_proba

    model = make_encoding_pipeline(LogisticRegression()).fit(table, y)
    options = {"permutations": 4, "checks": "data_randomization", "output": "probability"}
    result = xaudit.audit(model, table[:30], train=(table, y), fit=fit, **options)
    assert len(set(calls)) == len(calls) == 1 + 4
    assert "not_run" not in set(result.verdicts.verdict)


@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(10, random_state=0),
        HistGradientBoostingClassifier(max_iter=10),
        XGBClassifier(n_estimators=10),
        make_pipeline(StandardScaler(), LGBMClassifier(n_estimators=10, verbose=-1)),
        CatBoostClassifier(10, verbose=False, allow_writing_files=False),
        MLPClassifier((8, 8), solver="lbfgs", max_iter=50, random_state=0),
    ],
)
def test_randomization_checks_pass_without_side_effects_for_each_family(model, capfd):
    expected_outputs = model.fit(*TRAIN).predict_proba(X)
    method = xaudit.method("shap", samples=16)
    result = xaudit.audit(
        model, X[:30], train=TRAIN, methods=[method], checks=RANDOMIZATION_CHECKS, progress=False
    )
    assert result.verdicts.verdict.tolist() == ["pass", "pass"]
    np.testing.assert_array_equal(model.predict_proba(X), expected_outputs)
    assert capfd.readouterr() == ("", "")


def test_model_randomization_covers_every_parameter_and_stage():
    torch = pytest.importorskip("torch")

    class GatedNetwork(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.top = torch.nn.Linear(8, 3)
            self.gate = torch.nn.Parameter(torch.ones(8))
            self.bottom = torch.nn.Linear(13, 8)

        def forward(self, x):
            return self.top(torch.tanh(self.bottom(x)) * self.gate)

    torch.manual_seed(0)
    gate_sums = set()

    def use_bottom_layer(model, x, target):
        gate_sums.add(model.gate.sum().item())
        return x * model.bottom.weight[0].detach().numpy()

    methods = [use_bottom_layer, "gradient"]
    result = xaudit.audit(GatedNetwork(), X, methods=methods, checks="model_randomization")
    assert result.verdicts.verdict.tolist() == ["fail", "pass"]
    assert len(gate_sums) > 1
    curve = result.randomization_curves.query("method == 'use_bottom_layer'")
    assert curve.layer.tolist() == ["top", "gate", "bottom"]
    assert curve["mean"].tolist()[:2] == [1, 1]
    assert curve["mean"].iloc[2] < 0.6


def test_constant_gradient_passes_for_linear_model():
    model = LinearRegression().fit(*TRAIN)
    method = xaudit.method(lambda m, x, t: np.tile(m.coef_, (len(x), 1)), meaning="sensitivity")
    verdicts = pivot_verdicts(xaudit.audit(model, X, train=TRAIN, methods=[method]))
    assert (verdicts[THRESHOLD_CHECKS] == "pass").all(axis=None)


def test_zero_values_do_not_fail_for_constant_model():
    result = xaudit.audit(DummyClassifier().fit(*TRAIN), X[:10], train=TRAIN, methods="shap")
    assert set(result.verdicts.verdict) == {"inconclusive", "not_run"}


def test_wrong_base_value_fails_for_constant_model():
    model = DummyClassifier().fit(*TRAIN)
    exact = xaudit.explain(model, X, background=TRAIN[0])
    methods = {
        "exact": exact,
        "lime": "lime",
        "shifted": replace(exact, base_values=exact.base_values + 0.01),
    }
    result = xaudit.audit(model, X, background=TRAIN[0], methods=methods, checks="fidelity")
    assert result.verdicts.verdict.tolist() == ["inconclusive", "inconclusive", "fail"]


def test_checks_give_reason_when_inputs_are_insufficient():
    verdicts = xaudit.audit(MODEL.predict_proba, X[:10], methods="lime").verdicts.set_index("check")
    assert verdicts.verdict[RANDOMIZATION_CHECKS].tolist() == ["not_run"] * 2
    assert "train=" in verdicts.reason["data_randomization"]
    two_row_audit = xaudit.audit(MODEL, X[:2], train=TRAIN, methods="shap")
    assert set(two_row_audit.verdicts.verdict) == {"inconclusive"}


def test_sampled_audit_depends_on_seed_but_not_on_workers():
    def run_audit(**options):
        return xaudit.audit(MODEL, WINE, train=TRAIN, sample=25, permutations=3, **options)

    expected = run_audit(workers=1)
    assert len(expected.rows) == len(expected.explanations["shap"]) == 25
    np.testing.assert_array_equal(expected.explanations["shap"].data, WINE[expected.rows.row])
    pd.testing.assert_frame_equal(run_audit(workers=2).scores, expected.scores, check_exact=True)
    assert not run_audit(seed=1).rows.equals(expected.rows)


def test_slow_audit_logs_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_MIN_LOGGED_SECONDS", 0)
    xaudit.audit(MODEL, X, methods="shap", checks="sparsity")
    assert "shap: sparsity" in capsys.readouterr().err


def test_importing_cli_loads_no_heavy_library():
    code = "import sys, xaudit.cli.main; print({'numpy', 'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
