"""Audits of real tabular datasets with default options."""

import pytest
from helpers import load_real_data, make_encoding_pipeline, train_mlp
from lightgbm import LGBMRegressor
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import xaudit


def run_passing_audit(table, label_column, fit_model, **options):
    """Audit `fit_model(X_train, y_train)` on 50 test rows, and return the result.

    Assert that shap passes every check, and that at most binned LIME's fidelity fails.
    """
    X_train, X_test, y_train, y_test = train_test_split(
        table.drop(columns=label_column), table[label_column], test_size=50, random_state=0
    )
    model = fit_model(X_train, y_train)
    result = xaudit.audit(model, X_test, y_test, train=(X_train, y_train), **options)
    verdicts = result.verdicts.query("check != 'sparsity'").set_index(["method", "check"])
    assert set(verdicts.verdict["shap"]) == {"pass"}
    assert not {"fail", "not_run"} & set(verdicts.verdict.drop(("lime", "fidelity")))
    assert result.explanations["shap"].feature_names == tuple(X_test.columns)
    return result


def assert_lime_fidelity(result, expected_verdict, expected_reason):
    row = result.verdicts.set_index(["method", "check"]).loc["lime", "fidelity"]
    assert row.verdict == expected_verdict
    assert expected_reason in row.reason


def test_audit_recommends_shap_for_forest_on_german_credit():
    model = make_encoding_pipeline(RandomForestClassifier(30, random_state=0))
    result = run_passing_audit(load_real_data("german_credit.csv"), "credit_risk", model.fit)
    assert result.advice == "Use shap. Don't use lime: it fails fidelity."
    assert_lime_fidelity(result, "fail", "they miss the prediction")


def test_audit_explains_every_class_on_penguins():
    model = make_encoding_pipeline(LogisticRegression())
    result = run_passing_audit(load_real_data("penguins.csv"), "species", model.fit)
    assert set(result.explanations["lime"].target) == {"Adelie", "Chinstrap", "Gentoo"}
    assert_lime_fidelity(result, "inconclusive", "Its values miss the effects")


def test_shap_ranks_overall_quality_first_on_ames_housing():
    table = load_real_data("ames_housing.csv").drop(columns="Id")
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    result = run_passing_audit(table, "SalePrice", LGBMRegressor(n_estimators=30, verbose=-1).fit)
    assert result.explanations["shap"].to_frame().abs().mean().idxmax() == "OverallQual"
    assert_lime_fidelity(result, "fail", "rows are badly explained")


def test_audit_includes_gradient_methods_for_mlp_on_taiwan_credit_default():
    table = load_real_data("taiwan_credit_default.csv.gz").drop(columns="ID")
    label_column = "default_payment_next_month"
    table = ((table - table.mean()) / table.std()).assign(**{label_column: table[label_column]})
    result = run_passing_audit(table, label_column, lambda X, y: train_mlp(X, y, 2, steps=50))
    assert {"integrated_gradients", "expected_gradients", "deeplift"} < set(result.explanations)
    assert_lime_fidelity(result, "fail", "they miss the prediction")


def test_audit_reports_subgroup_gap_by_sex_on_adult():
    table = load_real_data("adult.csv.gz", na_values="?")[:3000]
    model = make_encoding_pipeline(LogisticRegression(max_iter=500))
    result = run_passing_audit(table, "income", model.fit, groups="sex")
    assert_lime_fidelity(result, "fail", "capital-loss has")
    scores = result.subgroups.query("method == 'lime' and metric == 'deletion_share'")
    gap = result.gaps.query("method == 'lime' and metric == 'deletion_share'").iloc[0]
    assert scores.group.tolist() == ["Female", "Male"]
    assert scores.n.sum() == 50
    assert gap.low < gap.gap
    assert gap.gap == pytest.approx(scores["mean"].max() - scores["mean"].min())
