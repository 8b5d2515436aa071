"""Audits of interaction values whose Shapley values are right, and whose pairs may not be."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import shap
from sklearn.ensemble import GradientBoostingRegressor

import xaudit
from benchmarks.pair_calibration import build_faulty_explainer, build_pair_faults
from benchmarks.subtle_faults import negate_rows
from xaudit.results.interactions import get_pair_values, list_pairs

X = np.random.default_rng(0).normal(size=(420, 5))
Y = 2 * X[:, 0] * X[:, 1] + X[:, 2] * X[:, 3] + X.sum(axis=1)
TRAIN = X[120:], Y[120:]
WIDE = np.random.default_rng(1).normal(size=(151, 24))
EXPLAINER = xaudit.method("shap_interactions")


@cache
def fit_booster(max_depth=4):
    booster = GradientBoostingRegressor(n_estimators=8, max_depth=max_depth, learning_rate=0.5)
    return booster.set_params(random_state=0).fit(*TRAIN)


def run_audit(model, methods, checks="fidelity", inputs=X[:120], **options):
    options = {"background": X[-40:], "rosenfeld": False, "progress": False, **options}
    return xaudit.audit(model, inputs, methods=methods, checks=checks, **options)


def get_verdicts(result):
    return result.verdicts.set_index(["method", "check"]).verdict


def predict_wide(rows):
    return rows.sum(axis=1) + 3 * rows[:, 20] * rows[:, 23] + 2 * rows[:, 5] * rows[:, 17]


def test_exact_pairs_pass_every_check_and_appear_in_report(tmp_path):
    checks = ["fidelity", "stability", "data_randomization", "model_randomization"]
    result = run_audit(fit_booster(), "shap_interactions", checks, train=TRAIN)
    assert set(result.verdicts.verdict) == {"pass"}
    assert result.verdicts.reason.str.contains("ts pairs").all()
    result.save(tmp_path / "audit")
    xaudit.load(tmp_path / "audit").to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert 'id="overall"' in page
    assert page.count("No additive explanation can show") == 1


def test_pair_faults_fail_fidelity():
    correct = xaudit.explain(fit_booster(), X[:120], EXPLAINER, background=X[-40:])
    methods = {
        name: build_faulty_explainer(EXPLAINER, distort)
        for (_, name), distort in build_pair_faults(correct).items()
    }
    methods["doubled"] = build_faulty_explainer(EXPLAINER, lambda task, values: 2 * values)
    methods["halved"] = build_faulty_explainer(EXPLAINER, lambda task, values: values / 2)
    verdicts = get_verdicts(run_audit(fit_booster(), methods, inputs=X))
    assert verdicts.pop(("halved", "fidelity")) == "inconclusive"
    assert verdicts.tolist() == ["fail"] * 6


def test_noise_that_cancels_within_each_pair_fails_fidelity():
    correct = xaudit.explain(predict_wide, WIDE[:32], EXPLAINER, background=WIDE[-4:])
    noise = np.zeros_like(correct.interaction_values)
    noise[:, :3, :3] = [[0, 1, -1], [-1, 0, 1], [1, -1, 0]]
    faulty = replace(correct, interaction_values=correct.interaction_values + noise)
    result = run_audit(predict_wide, {"faulty": faulty}, inputs=WIDE[:32], background=WIDE[-4:])
    assert result.verdicts.verdict.tolist() == ["fail"]
    assert "aren't symmetric" in result.verdicts.reason[0]


def test_asymmetry_in_one_row_fails_fidelity():
    correct = xaudit.explain(fit_booster(), X[:120], EXPLAINER, background=X[-40:])
    matrices = correct.interaction_values.copy()
    matrices[0, :3, :3] += np.array([[0, 1, -1], [-1, 0, 1], [1, -1, 0]]) / 5
    result = run_audit(fit_booster(), {"faulty": replace(correct, interaction_values=matrices)})
    assert "aren't symmetric" in result.verdicts.reason[0]


def test_pairs_that_are_wrong_in_few_rows_or_in_one_group_fail_fidelity():
    def zero_first_rows(task, values):
        return np.where(np.arange(len(values))[:, None] < 6, 0, values)

    distortions = {"negated": negate_rows(0.1), "group": zero_first_rows}
    methods = {name: build_faulty_explainer(EXPLAINER, item) for name, item in distortions.items()}
    groups = np.where(np.arange(200) < 6, "small", "large")
    result = run_audit(fit_booster(), methods, inputs=X[:200], groups=groups)
    assert set(result.verdicts.verdict) == {"fail"}
    reasons = result.verdicts.set_index("method").reason
    assert reasons.str.match("On its pairs: .* badly explained").all()
    assert "in group small" in reasons["group"]


@pytest.mark.parametrize(("background_count", "flagged_count"), [(1000, 5), (3000, 1), (3000, 3)])
def test_exact_pairs_that_rest_on_rare_background_rows_do_not_fail(background_count, flagged_count):
    def predict_flagged(rows):
        return background_count / flagged_count / 3 * rows[:, 0] * rows[:, 1] + rows[:, 2]

    table = np.random.default_rng(0).normal(size=(200 + background_count, 3))
    table[:, 0] = np.arange(len(table)) >= len(table) - flagged_count
    result = run_audit(predict_flagged, EXPLAINER, inputs=table[:200], background=table[200:])
    assert result.verdicts.verdict[0] in ("pass", "inconclusive")


def test_path_dependent_pairs_far_from_interventional_ones_fail_only_if_altered():
    table = np.random.default_rng(2).normal(size=(500, 3))
    table[:, 1] = table[:, 0] + table[:, 1] / 2
    booster = GradientBoostingRegressor(n_estimators=8, learning_rate=0.5, random_state=0)
    booster.fit(table[200:], table[200:].sum(axis=1))
    rows, background = table[:200], table[200:]
    path_dependent = xaudit.wrap(shap.TreeExplainer, interactions=True)
    actual, interventional = (
        xaudit.explain(booster, rows, method, background=background).interaction_values[:, 0, 1]
        for method in (path_dependent, EXPLAINER)
    )
    assert (np.abs(actual - interventional) > np.abs(interventional)).mean() > 0.1
    methods = {
        "array": shap.TreeExplainer(booster).shap_interaction_values(rows),
        "altered": build_faulty_explainer(path_dependent, negate_rows(0.1)),
    }
    result = run_audit(booster, methods, inputs=rows, background=background)
    records = result.verdicts.set_index("method")
    assert records.verdict.to_dict() == {"array": "inconclusive", "altered": "fail"}
    assert "equal path-dependent TreeSHAP's" in records.reason["array"]


def test_noise_fails_stability_and_fixed_pairs_fail_randomization_and_zeros_pass_neither():
    def sample_noise(task, values):
        return np.random.default_rng(task.seed).normal(size=values.shape)

    def multiply_inputs(task, values):
        return task.inputs[:, list_pairs(5)].prod(axis=2)

    distortions = {"noise": sample_noise, "fixed": multiply_inputs, "zero": lambda _, x: 0 * x}
    methods = {name: build_faulty_explainer(EXPLAINER, item) for name, item in distortions.items()}
    checks = ["stability", "model_randomization", "data_randomization"]
    verdicts = get_verdicts(
        run_audit(fit_booster(), methods, checks, X[:20], train=TRAIN, permutations=3)
    )
    assert verdicts["noise"].tolist() == ["fail", "inconclusive", "inconclusive"]
    assert verdicts["fixed"].tolist() == ["pass", "fail", "fail"]
    assert set(verdicts["zero"]) == {"inconclusive"}


def test_additive_model_passes_with_zero_pairs_and_fails_with_invented_ones():
    invented = build_faulty_explainer(EXPLAINER, lambda task, values: values + 0.2)
    methods = {"exact": EXPLAINER, "invented": invented}
    result = run_audit(fit_booster(1), methods, ["fidelity", "stability"])
    assert set(get_verdicts(result)["exact"]) == {"pass"}
    assert get_verdicts(result)["invented", "fidelity"] == "fail"
    assert result.metadata["interaction_share"]["high"] < 1e-9


def test_pairs_that_change_with_a_neighbor_as_the_model_does_are_stable():
    def predict_waves(rows):
        return np.sin(40 * rows[:, 0]) * rows[:, 1] + rows[:, 2] * np.cos(40 * rows[:, 3])

    result = run_audit(
        predict_waves, "shap_interactions", "stability", X[:16, :4], background=X[-40:, :4]
    )
    [record] = result.verdicts.itertuples()
    assert record.verdict == "pass"
    assert "beyond the effects' own change" in record.reason.partition("On its pairs")[2]


def test_hidden_pair_is_found_among_many():
    background = WIDE[-1:]
    differences = WIDE[:-1] - background
    matrices = np.zeros((150, 24, 24))
    for first, second, weight in [(20, 23, 3), (5, 17, 2)]:
        halves = weight * differences[:, first] * differences[:, second] / 2
        matrices[:, first, second] = matrices[:, second, first] = halves
    shapley = xaudit.explain(predict_wide, WIDE[:-1], background=background, samples=2)

    def attach_pairs(off_diagonal):
        diagonal = (shapley.values - off_diagonal.sum(axis=2))[..., None] * np.eye(24)
        return replace(shapley, interaction_values=off_diagonal + diagonal)

    methods = {"right": attach_pairs(matrices)}
    matrices[:, 5, 17] = matrices[:, 17, 5] = 0
    methods["hidden"] = attach_pairs(matrices)
    result = run_audit(predict_wide, methods, inputs=WIDE[:-1], background=background)
    assert get_verdicts(result).to_dict() == {
        ("right", "fidelity"): "pass",
        ("hidden", "fidelity"): "fail",
    }
    assert "x5 × x17" in result.verdicts.set_index("method").reason["hidden"]


def test_interaction_share_covers_closed_form():
    rows = X[:200]
    background = X[200:] - X[200:].mean(axis=0)
    result = run_audit(
        lambda x: x[:, 0] * x[:, 1] + x[:, 2], "shap", "fidelity", rows, background=background
    )
    mean_product = (background[:, 0] * background[:, 1]).mean()
    products = rows[:, 0] * rows[:, 1]
    expected = ((products + mean_product) ** 2).sum() / (
        (products + rows[:, 2] - mean_product) ** 2
    ).sum()
    share = result.metadata["interaction_share"]
    assert share["low"] < expected < share["high"] < share["low"] + 0.5


@pytest.mark.parametrize("rows", [None, 3])
def test_interaction_plot_shows_strongest_pair_first_with_literal_names(rows):
    table = pd.DataFrame(X, columns=["$a^$", "b", "c", "d", "e"])
    explanation = xaudit.explain(
        lambda x: x["$a^$"] * x.c * 9 + x.d * x.e / 99, table[:8], EXPLAINER, background=table[-9:]
    )
    figure = xaudit.plot(explanation, rows, kind="interactions", top=3)
    figure.canvas.draw()
    bar_axes = figure.axes[1]
    values = get_pair_values(explanation.interaction_values, np.array([[0, 2]]))
    expected = np.abs(values).mean() if rows is None else values[rows, 0]
    assert bar_axes.get_yticklabels()[0].get_text() == "$a^$ × c"
    assert bar_axes.patches[0].get_width() == pytest.approx(expected)
    with pytest.raises(xaudit.InputError, match="shap_interactions"):
        xaudit.plot(replace(explanation, interaction_values=None), kind="interactions")
