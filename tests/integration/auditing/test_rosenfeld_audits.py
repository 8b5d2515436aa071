"""Rosenfeld's D, R, F and S in whole audits."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
from helpers import load_real_data, make_encoding_pipeline, make_mixed_table
from pytest import approx
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
)
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import f1_score, get_scorer, make_scorer
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import xaudit
from xaudit.report.challenger_plot import plot_challengers

X = np.random.default_rng(0).uniform(-1, 1, (2400, 5))
Y = (((X[:, 0] > 0.2) & (X[:, 1] > -0.3)) | (X[:, 2] > 0.7)).astype(int)
FAST_OPTIONS = {"bootstraps": 2, "retrain": False}


def split_and_audit(model, inputs, labels, rosenfeld=(), test_size=0.5, **options):
    """Fit `model` on a training split, and return its audit, the test rows and their labels."""
    X_train, X_test, y_train, y_test = train_test_split(
        inputs, labels, test_size=test_size, random_state=0
    )
    if hasattr(model, "fit"):
        model.fit(X_train, y_train)
    options = {"methods": "lime", "checks": [], "sample": 20, "progress": False} | options
    options["rosenfeld"] = FAST_OPTIONS | dict(rosenfeld)
    result = xaudit.audit(model, X_test, y_test, train=(X_train, y_train), **options)
    return result, X_test, y_test


def get_details(result, metric, method=None):
    """Return a metric's record in `rosenfeld_details`, by default that of the first method."""
    records = result.rosenfeld_details.query("metric == @metric")
    return (records if method is None else records[records.method == method]).iloc[0]


def return_ones(model, inputs, target):
    return np.ones(inputs.shape)


def return_inputs(model, inputs, target):
    return inputs


@pytest.mark.parametrize(
    ("tolerance", "expected_verdict"),
    [(0.001, "justified"), (0.04, "inconclusive"), (0.1, "not_justified")],
)
def test_d_matches_paper_example_with_verdict_by_tolerance(tolerance, expected_verdict):
    # x0 is the label in all but 9 of 200 rows, and the black box corrects 8 of those using x1.
    inputs = np.column_stack([np.arange(200) % 2, np.arange(200)]).astype(float)
    y = np.where(inputs[:, 1] < 9, 1 - inputs[:, 0], inputs[:, 0]).astype(int)

    def predict_black_box(x):
        return np.eye(2)[np.where(x[:, 1] < 8, 1 - x[:, 0], x[:, 0]).astype(int)]

    train = np.column_stack([inputs[:, 0], inputs[:, 1] + 1000]), inputs[:, 0].astype(int)
    rosenfeld = {"tolerance": tolerance, "challengers": "tree", **FAST_OPTIONS}
    options = {"methods": "lime", "checks": [], "sample": 5, "rosenfeld": rosenfeld}
    result = xaudit.audit(predict_black_box, inputs, y, train=train, **options)
    black_box = result.black_box.iloc[0]
    assert (black_box.score, black_box.challenger_score) == approx((0.995, 0.955))
    assert result.rosenfeld.D["lime"] == approx(0.04)
    assert black_box.verdict == expected_verdict


@pytest.mark.parametrize(("penalty_threshold", "expected_penalty"), [(1, 0.02), (5, 0), (4, 0.005)])
def test_r_penalty_and_composite_match_paper_example(penalty_threshold, expected_penalty):
    methods = {"proxy": xaudit.method("tree_proxy", size=5)}
    rosenfeld = {
        "weights": {"R": 0.005, "F": 0.1, "S": 0.5},
        "free": {"R": penalty_threshold},
        "challengers": "tree",
    }
    y = X[:, 0] + X[:, 1]
    result, *_ = split_and_audit(LinearRegression(), X, y, rosenfeld, methods=methods)
    D, R, F, S = result.rosenfeld.loc["proxy"]
    assert (R, F) == (5, 2)
    assert get_details(result, "R").penalty == approx(expected_penalty)
    assert get_details(result, "composite").value == approx(1 - D - expected_penalty - 0.1 - S)
    assert approx(1 - result.explanations["proxy"].r2, abs=0.15) == D


def test_d_is_near_zero_when_labels_follow_few_rules():
    result, *_ = split_and_audit(HistGradientBoostingClassifier(max_iter=30), X, Y)
    black_box = result.black_box.iloc[0]
    best_challenger = result.challengers.query("best").iloc[0]
    assert abs(black_box.D) < 0.005
    assert black_box.verdict == "not_justified"
    assert best_challenger.rules <= 8
    assert "isn't justified" in repr(result)
    assert len(result.challenger_rules) == best_challenger.rules


def test_d_is_significantly_positive_when_no_challenger_fits():
    y = (np.sin(5 * X[:, 0] + 3 * X[:, 1]) * np.sin(4 * X[:, 1]) > 0).astype(int)
    result, *_ = split_and_audit(KNeighborsClassifier(), X[:, :2], y)
    black_box = result.black_box.iloc[0]
    assert black_box.low > 0.05
    assert black_box.verdict == "justified"
    assert "itself is linear" not in black_box.reason


def test_reason_notes_linear_model_when_black_box_is_justified():
    y = X.sum(axis=1)
    result, *_ = split_and_audit(LinearRegression(), X[:400], y[:400], {"challengers": "tree"})
    assert result.black_box.verdict[0] == "justified"
    assert "itself is linear" in result.black_box.reason[0]


def test_challenger_selection_ignores_test_labels():
    train = X[:300], Y[:300]
    model = LogisticRegression().fit(*train)
    original, flipped = (
        xaudit.audit(model, X[300:400], y, train=train, methods="shap", checks=[]).challengers
        for y in (Y[300:400], 1 - Y[300:400])
    )
    pd.testing.assert_frame_equal(original.drop(columns="score"), flipped.drop(columns="score"))
    assert original.score.tolist() == approx((1 - flipped.score).tolist())


def test_d_excludes_training_rows_in_x():
    train = X[:300], Y[:300]
    model = DecisionTreeClassifier().fit(*train)
    options = {"train": train, "methods": "shap", "checks": [], "sample": 5}
    training_only = xaudit.audit(model, X[:300], Y[:300], **options)
    assert "aren't training rows" in get_details(training_only, "D").note
    partly_held_out = xaudit.audit(model, X[:400], Y[:400], **options)
    assert partly_held_out.black_box.n[0] == 100


@pytest.mark.parametrize(
    "scorer", ["roc_auc", "neg_log_loss", make_scorer(f1_score, pos_label="yes")]
)
def test_d_matches_sklearn_with_custom_scorer_and_challenger(scorer):
    table, scores = make_mixed_table(300)
    y = np.where(scores > 0, "yes", "no")
    challenger = make_encoding_pipeline(DecisionTreeClassifier(max_leaf_nodes=3))
    model = make_encoding_pipeline(LogisticRegression())
    challengers = {"pipeline": challenger, "no_encoder": LogisticRegression()}
    rosenfeld = {"scorer": scorer, "challengers": challengers}
    result, X_test, y_test = split_and_audit(model, table, y, rosenfeld, methods=return_ones)
    assert not hasattr(challenger[-1], "tree_")
    X_train = table.drop(X_test.index)
    challenger.fit(X_train, y[X_train.index])
    compute_score = get_scorer(scorer)
    expected_gap = compute_score(model, X_test, y_test) - compute_score(challenger, X_test, y_test)
    black_box = result.black_box.iloc[0]
    assert approx(expected_gap) == black_box.D
    assert black_box.low < black_box.D < black_box.high
    assert result.challengers.rules[0] == 3
    assert "'no_encoder' couldn't be fitted" in black_box.reason


@pytest.mark.parametrize("similarity", ["tanimoto", "jaccard"])
def test_s_is_near_zero_for_stable_proxy_and_high_for_deep_tree_on_noise(similarity):
    rosenfeld = {"similarity": similarity, "bootstraps": 5, "retrain": None, "challengers": []}
    y = 3 * X[:, 0] + np.random.default_rng(1).normal(0, 0.1, len(X))
    stable, *_ = split_and_audit(LinearRegression(), X, y, rosenfeld, methods="sparse_linear_proxy")
    assert stable.rosenfeld.S.item() < 0.01
    noise = np.random.default_rng(2).normal(size=(600, 16))
    methods = {"deep": xaudit.method("tree_proxy", size=100), "shap": "shap"}
    unstable, *_ = split_and_audit(
        DecisionTreeRegressor(), noise[:, 1:], noise[:, 0], rosenfeld, methods=methods
    )
    assert (unstable.rosenfeld.S > 0.5).all()
    assert "retraining" in get_details(unstable, "S").note


def test_bootstraps_preserve_labels_and_predictions_under_small_noise():
    train = X[:400], Y[:400]
    model = DecisionTreeClassifier().fit(*train)
    fit_calls = []

    def fit_tree(inputs, labels, seed):
        fit_calls.append((inputs, labels))
        return DecisionTreeClassifier(random_state=0).fit(inputs, labels)

    xaudit.audit(model, X[400:410], train=train, fit=fit_tree, checks="stability", permutations=1)
    assert len(fit_calls) == 1 + 5  # the methods share the refit and the bootstrap models
    for inputs, labels in fit_calls[1:]:
        distances = np.abs(inputs[:, None] - X[:400]).max(axis=2)
        assert (labels == Y[:400]).all()
        assert (model.predict(inputs) == labels).all()
        assert 0 < np.median(distances.min(axis=1)) < 0.1
        assert 0.55 < len(set(distances.argmin(axis=1))) / 400 < 0.72


@pytest.fixture(scope="module")
def logistic_model():
    return LogisticRegression().fit(X, Y)


def test_inapplicable_metrics_are_nan_with_reason(logistic_model):
    inputs = X[:30]
    methods = {"shap": "shap", "ones": np.ones(inputs.shape), "broken": lambda m, x, t: 1 / 0}
    result = xaudit.audit(logistic_model, inputs, methods=methods, checks="stability")
    assert result.rosenfeld.columns.tolist() == ["D", "R", "F", "S"]
    assert result.rosenfeld.notna().sum(axis=1).to_dict() == {"shap": 2, "ones": 1, "broken": 0}
    assert "train=" in get_details(result, "D").note
    assert "no rules" in get_details(result, "R").note
    assert "precomputed result" in get_details(result, "S", "ones").note
    assert result.rosenfeld.F["ones"] == 5
    assert result.black_box.verdict[0] == "not_run"


def test_s_is_nan_for_method_that_ignores_background(logistic_model):
    methods = {"shap": "shap", "input": return_inputs}
    result = xaudit.audit(logistic_model, X[:30], methods=methods, checks=[], rosenfeld=True)
    assert result.rosenfeld.S.isna().tolist() == [False, True]


def test_notes_name_missing_arguments_without_labels_or_stability_check(logistic_model):
    result = xaudit.audit(logistic_model, X[:30], train=(X[30:], Y[30:]), checks=[])
    assert "labels y" in get_details(result, "D").note
    assert "=True" in get_details(result, "S").note


def test_all_metrics_are_nan_when_disabled(logistic_model):
    result = xaudit.audit(logistic_model, X[:30], checks=[], rosenfeld=False)
    assert result.rosenfeld.isna().all(axis=None)
    assert "turned off" in get_details(result, "F").note
    with pytest.raises(xaudit.InputError, match="no challengers"):
        plot_challengers(result)


def test_function_outputs_are_scored_under_user_labels(logistic_model):
    def predict_probabilities(x):
        return logistic_model.predict_proba(x)

    rosenfeld = {"scorer": "f1", "challengers": "tree"}
    result, X_test, y_test = split_and_audit(predict_probabilities, X, Y + 1, rosenfeld)
    assert result.black_box.score[0] == approx(f1_score(y_test, logistic_model.predict(X_test) + 1))
    single_class = xaudit.audit(predict_probabilities, X[:9], ["a"] * 9, checks=[])
    assert single_class.logic.gap.isna().all()


def test_d_and_s_are_skipped_for_images():
    images = X.reshape(-1, 1, 10, 10)[:40]
    y = np.arange(40) % 2

    def predict_logits(x):
        return np.outer(x.sum(axis=(1, 2, 3)), [-1, 1])

    methods = {"input": return_inputs}
    result = xaudit.audit(predict_logits, images, y, methods=methods, checks="stability")
    assert "for tables" in get_details(result, "D").note
    assert "=True" in get_details(result, "S").note
    assert result.rosenfeld.F["input"] > 1


def test_r_and_f_count_counterfactual_changes_and_anchor_conditions():
    def predict_conjunction(x):
        return np.eye(2)[((x[:, 0] > 0) & (x[:, 1] > 0)).astype(int)]

    # The class requires both features, so changing either one flips it.
    inputs = X[(X[:, :2] > 0.6).all(axis=1)][:6]
    methods = {"counterfactual": xaudit.method("counterfactual", count=2), "anchors": "anchors"}
    result = xaudit.audit(predict_conjunction, inputs, background=X, methods=methods, checks=[])
    assert np.isnan(result.rosenfeld.R["counterfactual"])
    assert result.rosenfeld.F["counterfactual"] == 1
    if find_spec("alibi"):
        assert result.rosenfeld.R["anchors"] == 2
        assert result.rosenfeld.F["anchors"] == 2


def test_single_logit_is_not_scored_as_regression(logistic_model):
    result, X_test, y_test = split_and_audit(logistic_model.decision_function, X, Y)
    scorer = get_scorer(result.black_box.scorer.item())
    assert result.black_box.score.item() == pytest.approx(scorer(logistic_model, X_test, y_test))


def test_single_logit_declared_as_regression_is_not_scored(logistic_model):
    result, *_ = split_and_audit(logistic_model.decision_function, X, Y, task="regression")
    assert "logit" in get_details(result, "D").note
    assert result.logic.gap.isna().all()


def test_logic_tables_report_disagreement_with_model_by_group():
    table = pd.DataFrame(X[:800], columns=list("abcde"))
    model = DecisionTreeClassifier(random_state=0)
    methods = {"shap": "shap", "stump": xaudit.method("tree_proxy", size=2)}
    _, test_inputs = train_test_split(X[:800], test_size=0.5, random_state=0)
    groups = np.where(test_inputs[:, 2] > 0, "+", "-")
    options = {"methods": methods, "groups": groups, "sample": None}
    result, X_test, y_test = split_and_audit(model, table, Y[:800], {"challengers": []}, **options)
    model_labels = model.predict(X_test)
    proxy_labels = result.explanations["stump"].outputs.argmax(axis=1)
    disagrees = proxy_labels != model_labels
    logic = result.logic.set_index(["method", "group"])
    assert result.logic_rows.row.tolist() == np.flatnonzero(disagrees).tolist()
    assert logic.disagree["stump", "+"] == approx(disagrees[groups == "+"].mean())
    expected_gap = (model_labels == y_test).mean() - (proxy_labels == y_test).mean()
    assert logic.gap["stump", "all"] == approx(expected_gap)
    assert result.rosenfeld.D["stump"] == approx(expected_gap)
    assert logic.disagree["shap", "all"] == 0
    assert logic.gap["shap", "all"] == 0


@pytest.mark.parametrize(
    ("rosenfeld", "message"),
    [
        ("yes", "True, False or a dict"),
        ({"tolerence": 0}, "Did you mean 'tolerance'"),
        ({"tolerance": -1}, "at least 0"),
        ({"scorer": "auc"}, "Unknown scorer"),
        ({"scorer": 3}, "name or a function"),
        ({"scorer": "neg_mean_gamma_deviance"}, "can't score"),
        ({"challengers": ["trees"]}, "Did you mean 'tree'"),
        ({"challengers": ["tree", "tree"]}, "'tree' more than once"),
        ({"challengers": [LogisticRegression]}, "estimator"),
        ({"weights": {"D": 1}}, "Unknown metric"),
        ({"free": "five"}, "number"),
        ({"bootstraps": 1}, "at least 2"),
        ({"similarity": "cosine"}, "Unknown similarity"),
    ],
)
def test_audit_rejects_invalid_rosenfeld_options(logistic_model, rosenfeld, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.audit(logistic_model, X[:30], Y[:30], train=(X[30:], Y[30:]), rosenfeld=rosenfeld)


def test_challenger_plot_shows_every_family_and_black_box():
    result, *_ = split_and_audit(LogisticRegression(), X[:400], Y[:400])
    black_box_line, *family_lines = plot_challengers(result).axes[0].lines
    assert black_box_line.get_ydata()[0] == result.black_box.score[0]
    assert len(family_lines) == 4
    assert len({line.get_marker() for line in family_lines}) == 4
    points = np.concatenate([line.get_xydata() for line in family_lines])
    assert points == approx(result.challengers[["rules", "score"]].to_numpy())


def test_ebm_challenger_outperforms_linear_model_on_rule_labels():
    pytest.importorskip("interpret")
    result, *_ = split_and_audit(LogisticRegression(), X[:400, :3], Y[:400], {"challengers": "ebm"})
    assert result.black_box.D[0] < -0.05
    assert result.challengers.features[0] == 3


@pytest.mark.parametrize(
    ("file_name", "label_column", "estimator"),
    [
        ("german_credit.csv", "credit_risk", RandomForestClassifier(50, random_state=0)),
        ("california_housing.csv", "median_house_value", HistGradientBoostingRegressor()),
    ],
)
def test_summary_names_best_challenger_on_real_data(file_name, label_column, estimator):
    table = load_real_data(file_name)
    y = table.pop(label_column)
    model = make_encoding_pipeline(estimator, sparse_threshold=0)
    result, *_ = split_and_audit(model, table, y, test_size=0.25)
    black_box = result.black_box.iloc[0]
    summary = repr(result).replace("\n", " ")
    assert black_box.low < black_box.D < black_box.high
    assert f"best challenger, {black_box.challenger}" in summary
    assert f"{black_box.low:.3g}" in summary
    assert (black_box.verdict == "justified") == file_name.startswith("california")
