"""`compare_audits`, its gate and `xaudit diff`."""

import json
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression, Ridge
from typer.testing import CliRunner

import xaudit
from xaudit.auditing.drift.effects import compare_explanations
from xaudit.cli.main import app
from xaudit.results.comparison import CHANGES

NAMES = ["<b>a</b>", "b", "c", "d", "e"]
WEIGHTS = (1.5, -1, 1, 0.8, 0.3)


def sample_rows(row_count, seed):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 5)), columns=NAMES)


ROWS = sample_rows(200, 0)


def run_audit(model, X=ROWS, background=ROWS[:20], **options):
    options = {"methods": ["shap"], "checks": ["sparsity"], "rosenfeld": False} | options
    return xaudit.audit(model, X, background=background, progress=False, **options)


def fit_classifier(weights, seed, row_count=5000):
    X = sample_rows(row_count, (1, seed))
    is_positive = np.random.default_rng((2, seed)).random(len(X)) < expit(X @ weights)
    return LogisticRegression().fit(X, np.where(is_positive, "yes", "no")), X


@cache
def audit_refit(weights=WEIGHTS, seed=0, row_seed=0, target=None):
    model, X_train = fit_classifier(weights, seed)
    return run_audit(model, sample_rows(200, row_seed), X_train[:20], target=target)


def audit_linear_function(weights, X=ROWS, **options):
    return run_audit(lambda inputs: inputs[NAMES].to_numpy(float) @ weights, X, **options)


def get_changes(old, new, **options):
    features = xaudit.compare_audits(old, new, **options).features
    return dict(zip(features.feature, features.change, strict=True))


def run_diff(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["diff", *map(str, arguments)])
    assert result.exit_code == exit_code, result.output
    return result


@pytest.mark.parametrize(("row_seed", "pairing"), [(0, "rows"), (7, "feature values")])
@pytest.mark.parametrize(
    ("weight", "change", "slope"),
    [(1, "reversed", -1), (0, "vanished", 0), (-2, "strengthened", 2)],
)
def test_gate_catches_changed_effect_after_refit(weight, change, slope, row_seed, pairing):
    new = audit_refit((1.5, weight, 1, 0.8, 0.3), seed=1, row_seed=row_seed)
    comparison = xaudit.compare_audits(audit_refit(), new)
    [row] = comparison.features.itertuples()
    assert (row.method, row.feature, row.change, row.paired_by) == ("shap", "b", change, pairing)
    assert row.slope == pytest.approx(slope, abs=0.3)
    assert len(comparison.find_failures(change)) == 1
    assert comparison.find_failures("reshaped") == []


def test_gate_fires_at_most_five_times_over_hundred_refits():
    def explain_refit(seed):
        model, X_train = fit_classifier(WEIGHTS, seed, row_count=1000)
        return {"shap": xaudit.explain(model, ROWS, "shap", background=X_train[:20])}

    alarms = [
        compare_explanations(*pair, has_same_background=False)[0].change.isin(CHANGES).any()
        for pair in pairwise(map(explain_refit, range(101)))
    ]
    assert sum(alarms) <= 5


@pytest.mark.parametrize(
    ("factors", "change"),
    [([-1], "reversed"), ([1, -1], "reversed"), ([0], "vanished"), ([2], "strengthened")],
)
def test_gate_catches_many_small_changes_in_wide_table(factors, change):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 120))

    def explain_refit(weights):
        X_train = rng.normal(size=(3000, 120))
        model = Ridge().fit(X_train, X_train @ weights + rng.normal(0, 11, 3000))
        return {"shap": xaudit.explain(model, X, "shap", background=X_train[:20])}

    weights = np.resize(factors, 120)
    old, refit, new = map(explain_refit, [np.ones(120), np.ones(120), weights])
    refit_effects, effects = (
        compare_explanations(old, other, has_same_background=False)[0] for other in (refit, new)
    )
    assert set(refit_effects.change) == {"unchanged"}
    assert (effects.change == change).sum() > 0.6 * (weights != 1).sum()


def test_simultaneous_changes_have_exact_slopes_and_reversal_is_first():
    old = audit_linear_function([3, 2, 1, 0.5, 1])
    features = xaudit.compare_audits(old, audit_linear_function([6, 0, 1, -0.5, 1])).features
    assert features.change.tolist() == ["reversed", "strengthened", "vanished"]
    assert features.feature.tolist() == ["d", NAMES[0], "b"]
    assert features.slope.tolist() == pytest.approx([-1, 2, 0], abs=1e-9)


def test_min_change_replaces_estimated_threshold():
    old, new = audit_linear_function([9, 9, 9, 9, 0.1]), audit_linear_function([9, 9, 9, 9, -0.1])
    assert get_changes(old, new) == {}
    assert get_changes(old, new, min_change=0.001) == {"e": "reversed"}


def test_other_target_class_is_not_reversal():
    comparison = xaudit.compare_audits(audit_refit(target="yes"), audit_refit(target="no"))
    assert comparison.effects.slope.tolist() == pytest.approx([1] * 5)
    assert comparison.reasons.target_changed.tolist() == [1]


def test_negated_classifier_is_reversed_although_its_values_are_equal():
    model, _ = fit_classifier(WEIGHTS, 0)
    old = run_audit(model)
    model.coef_, model.intercept_ = -model.coef_, -model.intercept_
    new = run_audit(model)
    np.testing.assert_allclose(old.explanations["shap"].values, new.explanations["shap"].values)
    assert get_changes(old, new) == dict.fromkeys(NAMES, "reversed")


def test_multiclass_rows_are_paired_only_within_one_class():
    def audit_classes(sign):
        weights = np.array([[2, -2, 0], [0, 2, -2], [sign, 0, -sign], [0] * 3, [0] * 3])
        return run_audit(lambda X: softmax(X.to_numpy() @ weights, axis=1))

    assert get_changes(audit_classes(1), audit_classes(-1))["c"] == "reversed"


def test_rows_are_matched_by_content_in_any_order():
    reordered = ROWS[::-1][:150].reset_index(drop=True)[NAMES[::-1]]
    new = audit_linear_function(WEIGHTS, reordered, background=ROWS[20:25][NAMES[::-1]])
    comparison = xaudit.compare_audits(audit_linear_function(WEIGHTS), new)
    assert comparison.reasons.n.tolist() == [150]
    assert comparison.effects.slope.tolist() == pytest.approx([1] * 5)


def test_shifted_inputs_are_not_changed_effects():
    new = audit_linear_function(WEIGHTS, sample_rows(200, 3) * [2, 1, 1, 1, 1] + [0, 0.5, 0, 0, 0])
    assert get_changes(audit_linear_function(WEIGHTS), new) == {}


def test_dropped_column_has_vanished():
    new = run_audit(lambda X: X.to_numpy() @ WEIGHTS[1:], ROWS[NAMES[1:]], ROWS[NAMES[1:]][:20])
    assert get_changes(audit_linear_function(WEIGHTS), new) == {NAMES[0]: "vanished"}


def test_exchange_between_collinear_features_is_not_drift():
    X = ROWS.assign(b=ROWS.c + 0.01 * ROWS.b)
    old = audit_linear_function([1, 2, 0.01, 1, 1], X, background=X[:20])
    new = audit_linear_function([1, 0.01, 2, 1, 1], X, background=X[:20])
    assert get_changes(old, new) == {}
    assert set(xaudit.compare_audits(old, new).inconclusive.feature) == {"b", "c"}
    assert get_changes(old, new, min_change=0.1) == {"b": "vanished", "c": "appeared"}


def test_doubling_is_caught_despite_exchange_between_collinear_features():
    X = ROWS.assign(b=ROWS.c + 0.1 * ROWS.b, d=ROWS.c + ROWS.d)
    old = audit_linear_function([1, 2, -1, 1, 1], X, background=X[:20])
    new = audit_linear_function([1.05, 2.8, -1.8, 2, 0.95], X, background=X[:20])
    assert get_changes(old, new) == {"d": "strengthened"}


@pytest.mark.parametrize(("weight", "change"), [(0, "vanished"), (0.8, "strengthened")])
def test_gate_catches_change_of_feature_with_tenth_of_attribution(weight, change):
    old, new = (
        run_audit(fit_classifier((1.5, -1, 1, 0.3, last), seed, row_count=20_000)[0])
        for seed, last in enumerate([0.4, weight])
    )
    assert get_changes(old, new) == {"e": change}


def test_minor_change_within_noise_is_inconclusive_in_table_terminal_and_page(tmp_path):
    old, new = (
        audit_linear_function([2, 2, 2, 2, 1]),
        audit_linear_function([2.8, 1.5, 2.8, 1.5, 0]),
    )
    comparison = xaudit.compare_audits(old, new)
    effect = comparison.effects.set_index("feature").loc["e"]
    assert (effect.change, effect.pattern) == ("inconclusive", "vanished")
    assert comparison.find_failures() == comparison.find_inconclusive("reversed") == []
    paths = tmp_path / "old", tmp_path / "new"
    old.save(paths[0])
    new.save(paths[1])
    result = run_diff(*paths, "--fail-on", "vanished", "--out", tmp_path)
    assert "e: inconclusive, possibly vanished" in result.stdout
    assert "can't tell these minor changes from refit noise" in result.stderr
    assert "can't rule out 1 minor change," in (tmp_path / "diff.html").read_text("utf-8")
    run_diff(*paths, "--fail-on", "vanished,inconclusive", exit_code=1)
    run_diff(*paths, "--fail-on", "inconclusive", exit_code=1)
    run_diff(*paths, "--fail-on", "reversed,inconclusive")


def test_major_change_within_noise_does_not_pass_gate(tmp_path):
    old = audit_linear_function([2, 2, 2, 2, 1.5])
    new = audit_linear_function([2.9, 1.4, 2.9, 1.4, 0])
    comparison = xaudit.compare_audits(old, new)
    assert comparison.features.empty
    assert comparison.decide_gate("vanished") == "inconclusive"
    assert comparison.decide_gate("reversed") == "pass"
    [failure] = comparison.find_failures("vanished")
    assert "e: inconclusive, possibly vanished" in failure
    paths = tmp_path / "old", tmp_path / "new"
    old.save(paths[0])
    new.save(paths[1])
    result = run_diff(*paths, "--fail-on", "any", "--out", tmp_path, "--json", exit_code=1)
    assert json.loads(result.stdout)["verdict"] == "inconclusive"
    assert "The drift gate is inconclusive" in result.stderr
    assert "The drift gate is inconclusive" in (tmp_path / "diff.html").read_text("utf-8")
    run_diff(*paths, "--fail-on", "any", "--min-change", 0.2)


def test_share_of_changed_reasons_matches_brute_force():
    old, new = audit_linear_function(WEIGHTS), audit_linear_function([1.5, 1, 1, 0.8, 0.3])
    old_reasons, new_reasons = (
        [set(row[row > 0].nlargest(2).index) for _, row in frame.iterrows()]
        for frame in (audit.explanations["shap"].to_frame() for audit in (old, new))
    )
    comparison = xaudit.compare_audits(old, new, top_k=2)
    expected = np.mean([a != b for a, b in zip(old_reasons, new_reasons, strict=True)])
    assert comparison.reasons.changed.tolist() == [expected]
    assert len(comparison.find_failures(f"reasons={expected - 0.01}")) == 1
    assert comparison.find_failures(f"reasons={expected}") == []


def test_gate_refuses_what_it_cannot_evaluate():
    old = audit_refit()
    probabilities = run_audit(fit_classifier(WEIGHTS, 0)[0], output="probability")
    grouped = [
        audit_linear_function([sign, sign, 1, 1, 1], X, features={"ab": NAMES[:2]})
        for sign, X in [(1, ROWS), (-1, sample_rows(200, 7))]
    ]
    zeros = audit_linear_function(WEIGHTS, methods={"zeros": np.zeros(ROWS.shape)})
    constants = [
        audit_linear_function(WEIGHTS, ROWS.iloc[[0] * 30], background=background)
        for background in (ROWS[:20], ROWS[20:40])
    ]
    overlapping = [audit_linear_function(WEIGHTS, X) for X in (ROWS[:30], ROWS[29:60])]
    for audits, condition, message in [
        ((zeros, zeros), "vanished", "No feature has an effect"),
        ((zeros, zeros), "reasons=0.5", "too few"),
        (constants, "any", "No feature has an effect"),
        (overlapping, "reasons=0.5", "too few"),
        ((old, probabilities), "any", "'raw' in the old audit, but 'probability'"),
        (grouped, "reversed", "direction of 'ab' is unknown"),
        ((old, audit_refit(row_seed=7)), "reasons=0.5", "same rows"),
        ((old, old), "reasons=30", "share from 0"),
        ((old, old), "reverse", "reversed"),
        ((old, old.explanations["shap"]), "any", "new has type Explanation"),
    ]:
        with pytest.raises(xaudit.InputError, match=message):
            xaudit.compare_audits(*audits).find_failures(condition)


def test_gate_on_unsigned_importances_refuses_reversal_and_accepts_magnitudes():
    old, new = (
        audit_linear_function(weights, y=ROWS @ weights, methods=["permutation_importance"])
        for weights in ([1, 1, 1, 1, 1], [1, -1, 1, 1, 1])
    )
    comparison = xaudit.compare_audits(old, new)
    assert comparison.find_failures("vanished") == []
    for condition in ("reversed", "any"):
        with pytest.raises(xaudit.InputError, match="needs signed effects"):
            comparison.find_failures(condition)


def test_diff_command_lists_reversal_first_and_sets_exit_code(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    audit_refit().save(old)
    audit_refit((1.5, 1, 1, 0.8, 0.3), seed=1, row_seed=0).save(new)
    assert run_diff(old, new).stdout.startswith("Effects that changed:\n  shap, b: reversed")
    assert "b: reversed" in run_diff(old, new, "--fail-on", "vanished,reversed", exit_code=1).stderr
    printed = json.loads(run_diff(old, new, "--fail-on", "vanished", "--json").stdout)
    assert printed["features"][0]["correlation"] == pytest.approx(-1)
    run_diff(old, old, "--fail-on", "any")
    run_diff(old, new, "--fail-on", "unknown", exit_code=2)
    run_diff(old, new, "--fail-on", "", exit_code=2)


def test_diff_page_has_no_row_or_path_and_escapes_names(tmp_path):
    X = ROWS.assign(e=ROWS.e + 7654321, note=[f"secret{index}" for index in range(len(ROWS))])
    for name, sign in [("old", 1), ("new", -1)]:
        audit = audit_linear_function([sign, 1, 1, 1, 0], X, background=X[:20])
        command = {"data": str(tmp_path / name), "options": {"start": f"secret{sign}"}}
        replace(audit, settings={**audit.settings, "command": command}).save(tmp_path / name)
    path = Path(tmp_path, "pages", "drift.html")
    run_diff(tmp_path / "old", tmp_path / "new", "--fail-on", "any", "--out", path, exit_code=1)
    page = path.read_text("utf-8")
    assert "The drift gate failed" in page
    assert "&lt;b&gt;a&lt;/b&gt;" in page
    assert [text for text in (NAMES[0], "secret", "765432", tmp_path.name) if text in page] == []


def test_audit_saved_by_first_release_equals_itself():
    audit = xaudit.load(Path(__file__).parents[1] / "saved" / "0.1.0" / "audit")
    assert xaudit.compare_audits(audit, audit).find_failures() == []
