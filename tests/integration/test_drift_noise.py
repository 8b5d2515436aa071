"""The noise that the drift gate tests against: of refits, and of LIME's background."""

from dataclasses import replace
from functools import cache
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import xaudit
from xaudit.auditing.drift.effects import compare_explanations
from xaudit.results.comparison import CHANGES

NAMES = list("abcdefgh")
WEIGHTS = (1,) * len(NAMES)
TRAINING_ROW_COUNT = 1000
METHODS = {"shap": "shap", "unbinned lime": xaudit.method("lime", binned=False, samples=50)}


def sample_rows(row_count, seed, correlation=0):
    X = pd.DataFrame(np.random.default_rng(seed).normal(size=(row_count, 8)), columns=NAMES)
    return X.assign(b=correlation * X.a + np.sqrt(1 - correlation**2) * X.b)


def run_audit(model, train, X=None, **options):
    options = {"methods": ["shap"], "checks": ["sparsity"], "rosenfeld": True} | options
    X = sample_rows(200, 0) if X is None else X
    return xaudit.audit(model, X, train=train, background=train[0][:20], progress=False, **options)


@cache
def audit_refit(weights=WEIGHTS, seed=0, label_noise=2, correlation=0, method="shap"):
    X = sample_rows(TRAINING_ROW_COUNT, (1, seed), correlation)
    y = X @ weights + np.random.default_rng((2, seed)).normal(0, label_noise, len(X))
    rows = sample_rows(200, 0, correlation)
    return run_audit(LinearRegression().fit(X, y), (X, y), rows, methods={method: METHODS[method]})


def get_changes(old, new):
    features = xaudit.compare_audits(old, new).features
    return dict(zip(features.feature, features.change, strict=True))


def drop_noise(audit):
    return replace(audit, refit_noise=audit.refit_noise[:0])


def test_refit_noise_matches_standard_error_of_least_squares():
    noise = audit_refit(label_noise=5).refit_noise
    deviations = (noise[["scale", "output"]] ** 2).mean() ** 0.5
    np.testing.assert_allclose(deviations, 5 / np.sqrt(TRAINING_ROW_COUNT), rtol=0.3)
    np.testing.assert_allclose(noise["shape"], 0, atol=1e-6)


def test_refit_noise_of_two_classes_does_not_depend_on_target():
    X = sample_rows(300, 1)
    y = X @ WEIGHTS + np.random.default_rng(2).logistic(size=len(X)) > 0
    model = LogisticRegression().fit(X, y)
    tables = [
        run_audit(model, (X, y), X[:20], target=target, output="probability").refit_noise
        for target in (None, True)
    ]
    assert len(tables[0]) == len(NAMES)
    pd.testing.assert_frame_equal(*tables, rtol=1e-6)


def test_default_audit_saves_refit_noise(tmp_path):
    X = sample_rows(100, 1)
    y = X @ WEIGHTS + np.random.default_rng(2).normal(size=len(X))
    model = LinearRegression().fit(X, y)
    xaudit.audit(model, X[:40], train=(X, y), methods=["shap"], out=tmp_path, progress=False)
    noise = xaudit.load(tmp_path).refit_noise
    assert noise.feature.tolist() == NAMES
    assert (noise.output > 0).all()
    assert xaudit.audit(model, X[:40], methods=["shap"], progress=False).refit_noise.empty


@pytest.mark.parametrize("has_new_noise", [True, False])
def test_measured_noise_finds_change_that_other_changes_would_mask(has_new_noise):
    old = audit_refit()
    new = audit_refit((1.4, 0.75, 1.4, 0.75, 1.4, 0.75, 1.4, 0), seed=1)
    new = new if has_new_noise else drop_noise(new)
    assert get_changes(old, new)["h"] == "vanished"
    assert set(xaudit.compare_audits(old, new).effects.noise) == {"measured"}
    assert get_changes(drop_noise(old), drop_noise(new)) == {}


@pytest.mark.parametrize("method", ["shap", "unbinned lime"])
@pytest.mark.parametrize(
    ("weight", "change"), [(-0.5, "reversed"), (0, "vanished"), (1, "strengthened")]
)
def test_measured_noise_finds_change_of_feature_with_seven_percent(weight, change, method):
    old = audit_refit((*WEIGHTS[1:], 0.5), method=method)
    new = audit_refit((*WEIGHTS[1:], weight), seed=1, method=method)
    assert get_changes(old, new) == {"h": change}


def test_measured_noise_separates_exchange_of_correlated_features_from_noise():
    old, refit = (audit_refit(seed=seed, correlation=0.95) for seed in range(2))
    exchanged = audit_refit((5, -3, *WEIGHTS[2:]), seed=1, correlation=0.95)
    assert get_changes(old, refit) == {}
    assert get_changes(old, exchanged) == {"b": "reversed", "a": "appeared"}


def test_measured_noise_raises_few_alarms_between_noisy_refits():
    audits = [audit_refit(seed=seed, label_noise=5) for seed in range(7)]
    verdicts = [xaudit.compare_audits(*pair).decide_gate() for pair in combinations(audits, 2)]
    assert verdicts.count("pass") >= 20


def test_noisier_new_model_does_not_excuse_its_doubled_effect():
    new = audit_refit((2, *WEIGHTS[1:]), seed=2, label_noise=12)
    comparison = xaudit.compare_audits(audit_refit(), new)
    assert comparison.effects.set_index("feature").slope["a"] > 1.7
    assert comparison.decide_gate("strengthened") == "fail"


@pytest.mark.parametrize(
    ("factor", "change"),
    [(1, "unchanged"), (-1, "reversed"), (0, "vanished"), (2, "strengthened")],
)
def test_gate_tests_small_sensitivities_of_wide_table_jointly(factor, change):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 120))
    explanation = xaudit.explain(
        lambda X: X.sum(axis=1), X, xaudit.method("lime", binned=False, samples=130)
    )
    old, new = (
        {"lime": replace(explanation, values=np.tile(rng.normal(mean, 0.1, 120), (len(X), 1)))}
        for mean in (1, factor)
    )
    effects = compare_explanations(old, new, has_same_background=True)[0]
    assert (effects.change == change).mean() > 0.9


def explain_with_lime(seed):
    def sample_inputs(row_count, rng):
        X = rng.normal(size=(row_count, 4))
        X[:, 0] = (rng.random(row_count) < 0.1) * rng.lognormal(1, 1, row_count)
        return X

    return xaudit.explain(
        lambda X: X.sum(axis=1),
        sample_inputs(100, np.random.default_rng(0)),
        xaudit.method("lime", samples=300),
        background=sample_inputs(30, np.random.default_rng((1, seed))),
        seed=seed,
    )


def compare_lime(old, new):
    options = {"has_same_background": False, "background_row_count": 30}
    return compare_explanations({"lime": old}, {"lime": new}, **options)[0].set_index("feature")


def test_other_small_background_of_lime_is_not_drift():
    tables = [compare_lime(*pair) for pair in pairwise(map(explain_with_lime, range(21)))]
    assert sum((table.magnitude > 0.1).any() for table in tables) > 5
    assert not any(table.change.isin(CHANGES).any() for table in tables)
    assert all((table.net_magnitude < 0.03).all() for table in tables)


def test_negated_lime_values_are_reversed_although_model_is_unchanged():
    old, new = map(explain_with_lime, range(2))
    effects = compare_lime(old, replace(new, values=new.values * [1, 1, 1, -1]))
    assert effects.change[old.feature_names[-1]] == "reversed"
