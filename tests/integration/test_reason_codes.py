"""`compute_reason_codes` and `xaudit reasons`, against closed forms and brute force."""

import csv
import json
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import compute_brute_force_shapley, make_encoding_pipeline, make_mixed_table
from scipy.stats import binomtest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import xaudit
from benchmarks.reason_codes import enumerate_shapley_values
from xaudit.cli.main import app

WEIGHTS = np.array([3.0, -2, 1, 0.5, 0])
COLUMN_NAMES = ["row", "rank", "feature", "value", "contribution", "certified"]


def list_reasons(values, top_k):
    """Return (row, rank, feature) for the largest positive values of a frame."""
    return [
        (row_index, rank, feature)
        for row_index, (_, row) in enumerate(values.iterrows())
        for rank, feature in enumerate(row[row > 1e-9].nlargest(top_k).index, 1)
    ]


def to_records(codes):
    return list(codes[["row", "rank", "feature"]].itertuples(index=False, name=None))


def predict_interactions(X):
    hidden = np.tanh(X @ np.random.default_rng(0).normal(size=(X.shape[1], 4)) / 2)
    return hidden.sum(axis=1) + X[:, 0] * X[:, 1] * (X[:, 2] > 0)


@pytest.fixture(scope="module")
def linear():
    """A linear model, its rows, and their exact contributions."""
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 5)), columns=list("abcde"))
    return LinearRegression().fit(X, X @ WEIGHTS), X, (X - X.mean()) * WEIGHTS


@pytest.fixture(scope="module")
def credit():
    """A pipeline on a table with text and missing values, and its training data."""
    X, score = make_mixed_table(200)
    y = np.where(score < 0, "default", "repaid")
    return make_encoding_pipeline(LogisticRegression()).fit(X, y), X, y


def test_exact_codes_equal_the_closed_form_in_any_column_order(linear):
    model, X, values = linear
    codes = xaudit.compute_reason_codes(model, X.iloc[:, ::-1].set_axis(X.index + 7), top_k=3)
    assert list(codes.columns[:6]) == COLUMN_NAMES
    assert to_records(codes) == list_reasons(values, 3)
    assert codes.certified.all()
    cells = list(zip(codes.row, codes.feature, strict=True))
    assert codes.value.tolist() == [X.loc[cell] for cell in cells]
    np.testing.assert_allclose(codes.contribution, [values.loc[cell] for cell in cells])


def test_tree_pipeline_codes_equal_brute_force(credit):
    _, X, y = credit
    model = make_encoding_pipeline(DecisionTreeClassifier(max_depth=5, random_state=0)).fit(X, y)
    codes = xaudit.compute_reason_codes(model, X[:2], background=X[:40], target="default")
    values = [
        compute_brute_force_shapley(lambda rows: model.predict_proba(rows)[:, 0], X[i:][:1], X[:40])
        for i in range(2)
    ]
    assert to_records(codes) == list_reasons(pd.DataFrame(values, columns=X.columns), 4)


@pytest.mark.parametrize("background_count", [10, 300])
def test_black_box_certifies_most_ranks_and_none_wrongly(background_count):
    X = np.random.default_rng(1).normal(size=(40 + background_count, 8))
    X, background = X[:40], X[40:]
    exact_values = enumerate_shapley_values(predict_interactions, X, background)
    codes = xaudit.compute_reason_codes(
        predict_interactions, X, background=background, top_k=3, exact=False
    )
    expected = list_reasons(pd.DataFrame(exact_values).add_prefix("x"), 3)
    assert (codes.error_bound > 0).all()
    assert codes.certified.sum() >= 0.8 * len(expected)
    assert set(to_records(codes[codes.certified])) <= set(expected)
    true_values = exact_values[codes.row, codes.feature.str[1:].astype(int)]
    assert ((codes.contribution - true_values).abs() <= codes.error_bound).mean() > 0.98


def test_tied_features_are_rarely_certified_despite_repeated_looks():
    columns = np.random.default_rng(0).exponential(size=(60, 3))
    background = np.vstack([columns, columns[:, [1, 0, 2]]])

    def predict_symmetric(X):
        return X[:, 0] * X[:, 1] * (1 + X[:, 2]) - X[:, 2]

    options = {"background": background, "top_k": 2, "exact": False, "samples": 2000}
    X = np.array([[3, 3, 0.2]])
    results = [
        xaudit.compute_reason_codes(predict_symmetric, X, seed=seed, **options)
        for seed in range(100)
    ]
    assert sum(codes.certified.any() for codes in results) <= 5


def test_rare_baseline_with_large_effect_is_not_missed():
    background = np.random.default_rng(0).normal(size=(2000, 3))
    background[:, 0] = np.arange(2000) == 1234
    X = background[:, 1:].mean(axis=0) + np.array([[0.3, 0.1]])
    codes = xaudit.compute_reason_codes(
        lambda X: X @ [-1000, 1, 1], np.column_stack([[0], X]), background=background, exact=False
    )
    assert codes.feature.tolist() == ["x0", "x1", "x2"]
    assert codes.certified.all()


def test_only_undecided_features_are_sampled_further():
    background = np.random.default_rng(0).normal(size=(500, 4))
    X = background.mean(axis=0) + np.array([[9, 5, 4.99, -3]])
    options = {"background": background, "top_k": 3, "exact": False}
    codes = xaudit.compute_reason_codes(lambda X: X.sum(axis=1), X, **options)
    assert codes.certified.all()
    assert codes.error_bound[0] > 20 * codes.error_bound[1:].max()
    capped = xaudit.compute_reason_codes(lambda X: X.sum(axis=1), X, samples=64, **options)
    assert capped.certified.tolist() == [True, False, False]


def test_sampled_codes_of_a_row_are_independent_of_other_rows_and_threads():
    X = np.random.default_rng(1).normal(size=(70, 5))
    options = {"background": X, "exact": False, "samples": 600}
    codes = xaudit.compute_reason_codes(predict_interactions, X, workers=2, **options)
    alone = xaudit.compute_reason_codes(predict_interactions, X[-1:], **options)
    expected = codes[codes.row == 69].assign(row=0).reset_index(drop=True)
    pd.testing.assert_frame_equal(alone, expected)


def test_stochastic_method_is_repeated_on_undecided_rows_only(linear):
    model, X, values = linear
    row_counts = []

    def explain_with_noise(model, rows, target, seed):
        row_counts.append(len(rows))
        return (rows - X.mean()) * WEIGHTS + np.random.default_rng(seed).normal(0, 0.05, rows.shape)

    method = xaudit.method(explain_with_noise, meaning="contribution")
    codes = xaudit.compute_reason_codes(model, X, method, top_k=2)
    assert codes.certified.mean() > 0.8
    assert set(to_records(codes[codes.certified])) <= set(list_reasons(values, 2))
    assert row_counts[-1] < len(X) / 2


def test_values_of_unknown_error_are_not_certified(linear):
    model, X, values = linear
    function = xaudit.method(lambda model, rows, target: values, meaning="contribution")
    for method in (function, values):
        codes = xaudit.compute_reason_codes(model, X, method)
        assert to_records(codes) == list_reasons(values, 4)
        assert not codes.certified.any()


def test_threshold_selects_the_rows_and_their_targets(credit):
    model, X, _ = credit
    is_accepted = model.predict_proba(X)[:, 1] >= 0.85
    assert (is_accepted != (model.predict(X) == "repaid")).any()
    codes = xaudit.compute_reason_codes(model, X, decision_threshold=0.85)
    assert codes.target.tolist() == np.where(is_accepted, "repaid", "default")[codes.row].tolist()
    declined = xaudit.compute_reason_codes(model, X, decision_threshold=0.85, predicted="default")
    toward_default = xaudit.compute_reason_codes(
        model, X, decision_threshold=0.85, target="default"
    )
    for other in (codes, toward_default):
        expected = other[other.predicted == "default"].reset_index(drop=True)
        pd.testing.assert_frame_equal(declined, expected)


def test_no_row_of_the_predicted_class_gives_an_empty_table(credit):
    model, X, y = credit
    options = {"train": (X, y), "refits": 1, "deployed": "shap"}
    codes = xaudit.compute_reason_codes(model, X[y == "repaid"][:1], predicted="default", **options)
    assert codes.empty
    assert list(codes) == list(xaudit.compute_reason_codes(model, X[:1], **options))
    assert xaudit.summarize_reason_codes(codes).total.tolist() == [0, 0, 0]


def test_values_keep_their_types_and_groups_name_their_columns(credit):
    model, X, _ = credit
    codes = xaudit.compute_reason_codes(model, X, features={"family": ["children", "town"]})
    for record in codes.itertuples():
        row = X.iloc[record.row]
        if record.feature == "family":
            town = "missing" if pd.isna(row.town) else row.town
            assert record.value == f"children = {row.children}; town = {town}"
        else:
            assert str(record.value) == str(row[record.feature])


def test_deployed_mismatch_share_and_interval_equal_the_closed_form(linear):
    model, X, values = linear
    deployed_values = values.assign(c=values.c * 3)
    codes = xaudit.compute_reason_codes(model, X, top_k=2, deployed=deployed_values)
    deployed = codes.assign(feature=codes.deployed_feature).dropna(subset="feature")
    assert to_records(deployed) == list_reasons(deployed_values, 2)
    pairs = [
        {(row, feature) for row, _, feature in list_reasons(frame, 2)}
        for frame in (values, deployed_values)
    ]
    mismatched_rows = {row for row, _ in pairs[0] ^ pairs[1]}
    assert set(codes.row[~codes.deployed_match]) == mismatched_rows
    expected = binomtest(len(mismatched_rows), codes.row.nunique())
    record = xaudit.summarize_reason_codes(codes).loc["deployed_mismatch"]
    np.testing.assert_allclose(
        record[["share", "low", "high"]], [expected.statistic, *expected.proportion_ci()]
    )


def test_sampling_error_is_not_attributed_to_a_correct_deployed_explainer():
    X = np.random.default_rng(1).normal(size=(60, 6))
    deployed = enumerate_shapley_values(predict_interactions, X, X)
    codes = xaudit.compute_reason_codes(
        predict_interactions, X, top_k=2, deployed=deployed, exact=False, samples=16
    )
    record = xaudit.summarize_reason_codes(codes).loc["deployed_mismatch"]
    assert record["share"] > 0
    assert record["low"] == 0


def test_deployed_explainer_sets_the_scale_and_follows_the_selected_rows(credit):
    model, X, _ = credit
    deployed = xaudit.explain(model, X[:30], target="default", output="probability")
    options = {"target": "default", "predicted": "default", "deployed": deployed}
    codes = xaudit.compute_reason_codes(model, X[:30], **options)
    assert 0 < codes.row.nunique() < 30
    assert codes.feature.tolist() == codes.deployed_feature.tolist()
    with pytest.raises(xaudit.InputError, match="explains the probability output"):
        xaudit.compute_reason_codes(model, X[:30], output="raw", **options)


def test_real_effect_survives_retraining_and_noise_does_not():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(150, 9))).add_prefix("x")
    y = 3 * X.x0 + rng.normal(size=150)
    model = LinearRegression().fit(X, y)
    coefficients = model.coef_.copy()
    codes = xaudit.compute_reason_codes(model, X[X.x0 > 0.5], train=(X, y), top_k=2)
    assert (codes.survival[codes.feature == "x0"] == 1).all()
    assert codes.survival[codes.feature != "x0"].mean() < 0.6
    assert xaudit.summarize_reason_codes(codes).share["stable"] < 0.7
    np.testing.assert_array_equal(model.coef_, coefficients)
    with pytest.raises(xaudit.InputError, match="correlat"):
        xaudit.compute_reason_codes(
            model, X, train=(X, y), fit=lambda X, y, seed: LinearRegression().fit(X, -y)
        )


def test_retraining_keeps_a_category_that_occurs_once():
    X = pd.DataFrame({"town": ["rare"] + ["a", "b"] * 20, "debt": np.arange(41.0)})
    encoder = make_column_transformer((OneHotEncoder(), ["town"]), remainder="passthrough")
    model = make_pipeline(encoder, LinearRegression()).fit(X, X.debt)
    options = {"train": (X, X.debt), "sample_weight": np.ones(41), "refits": 6}
    assert xaudit.compute_reason_codes(model, X[-1:], top_k=1, **options).survival.tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k must be an integer"),
        ({"refits": 0}, "refits must be an integer"),
        ({"exact": False, "samples": 1}, "samples must be an integer"),
        ({"predicted": 1}, "no single predicted class"),
        ({"deployed": xaudit.wrap(np.ones((200, 5)), meaning="importance")}, "gives importance"),
        ({"method": np.ones((200, 5)), "train": (np.eye(5), np.arange(5.5, 10))}, "precomputed"),
    ],
)
def test_invalid_argument_is_refused(linear, options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.compute_reason_codes(*linear[:2], **options)


def test_text_is_refused():
    with pytest.raises(xaudit.InputError, match="need a table"):
        xaudit.compute_reason_codes(lambda texts: np.array(list(map(len, texts))) / 3, ["a b"])


class TestCommand:
    @pytest.fixture(autouse=True)
    def input_files(self, credit, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        _, X, y = credit
        self.X = X.replace({"red": "=1+1"}).rename(columns={"debt": "@debt"})
        self.model = make_encoding_pipeline(LogisticRegression()).fit(self.X, y)
        joblib.dump(self.model, "model.pkl")
        self.X.assign(outcome=y).to_csv("rows.csv", index=False)

    def run_reasons(self, arguments, exit_code=0):
        command = f"reasons model.pkl rows.csv --allow-pickle --label outcome {arguments}"
        result = CliRunner().invoke(app, command.split())
        assert result.exit_code == exit_code, result.output
        return result

    @pytest.mark.parametrize(("out", "path"), [("a.csv", "a.csv"), ("a", "a/reasons.csv")])
    def test_csv_escapes_formulas_and_keeps_numbers(self, out, path):
        assert "have a certified rank: 100.0%" in self.run_reasons(f"--out {out}").stdout
        with open(path, encoding="utf-8-sig") as stream:
            records = list(csv.DictReader(stream))
        expected = xaudit.compute_reason_codes(self.model, self.X)
        assert {"'=1+1", "'@debt"} <= {cell for record in records for cell in record.values()}
        contributions = [float(record["contribution"]) for record in records]
        np.testing.assert_allclose(contributions, expected.contribution)

    def test_options_reach_the_library(self):
        values = xaudit.explain(self.model, self.X, target="default").to_frame()
        values.assign(income=0).to_csv("deployed.csv", index=False)
        arguments = (
            "--target default --predicted default --decision-threshold 0.85 --top-k 2 "
            "--train rows.csv --refits 2 --deployed deployed.csv"
        )
        content = json.loads(self.run_reasons(f"{arguments} --json").stdout)
        codes = pd.DataFrame(content["reasons"])
        assert set(codes["rank"]) == {1, 2}
        assert (self.model.predict_proba(self.X)[codes.row, 1] < 0.85).all()
        assert set(codes.survival) <= {0, 0.5, 1}
        assert content["summary"][2]["count"] == (codes.feature == "income").sum()
        assert (
            "from the deployed explainer: 0.0% (95%" in self.run_reasons("--deployed shap").stdout
        )

    @pytest.mark.parametrize("out", ["rows.csv", "model.pkl", "codes.xlsx"])
    def test_output_path_never_replaces_an_input(self, out):
        contents = {path: path.read_bytes() for path in Path().iterdir()}
        assert "--out" in self.run_reasons(f"--out {out}", exit_code=2).stderr
        assert {path: path.read_bytes() for path in Path().iterdir()} == contents
