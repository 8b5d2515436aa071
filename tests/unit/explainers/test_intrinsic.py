"""The method `intrinsic` on linear models, Explainable Boosting Machines and users' models."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn import linear_model
from sklearn.compose import make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(1, [1, 2, 1, 1], (160, 4)), columns=list("abcd"))
SCORES = (X - 1) @ [2, -0.7, 0.5, 0] + RNG.normal(0, 0.5, len(X))
BINARY = np.where(SCORES > 0, "yes", "no")
MULTICLASS = np.digitize(SCORES, [-1, 1])
COUNTS = RNG.poisson(np.exp(SCORES / 4))
MIXED = X.assign(color=RNG.choice(["red", "green", "blue"], len(X)))
ROWS = X[:12]


class SelfExplainingClassifier(linear_model.LogisticRegression):
    """Returns its terms against zeros, after `edit_result` has changed the dict."""

    edit_result = staticmethod(dict)

    def explain_predictions(self, X):
        values = np.asarray(X)[:, :, None] * self.coef_.T
        base_values = self.intercept_
        if len(self.classes_) == 2:
            values = values[..., 0]
            base_values = base_values[0]
        result = {"values": values, "meaning": "contribution", "scale": "logit"}
        return self.edit_result(result | {"base_values": base_values})


def fit_self_explaining(edit_result=dict, labels=BINARY):
    model = SelfExplainingClassifier().fit(X, labels)
    model.edit_result = edit_result
    return model


def explain(model, rows=ROWS, background=X, method="intrinsic", **arguments):
    return xaudit.explain(model, rows, method, background=background, progress=False, **arguments)


def assert_sums_to_prediction(explanation):
    totals = explanation.values.sum(axis=1) + explanation.base_values
    np.testing.assert_allclose(totals, explanation.prediction, atol=1e-5)


def get_verdicts(model, **arguments):
    result = xaudit.audit(
        model, X[:60], methods=["intrinsic"], rosenfeld=False, progress=False, **arguments
    )
    return result.verdicts.set_index("check").verdict.to_dict()


@pytest.mark.parametrize(
    ("estimator", "labels", "scale"),
    [
        (linear_model.LinearRegression(), SCORES, "raw"),
        (linear_model.Ridge(), np.c_[SCORES, COUNTS], "raw"),
        (PLSRegression(), SCORES, "raw"),
        (linear_model.PoissonRegressor(), COUNTS, "margin"),
        (linear_model.LogisticRegression(), BINARY, "raw"),
        (linear_model.LogisticRegression(), MULTICLASS, "raw"),
        (linear_model.RidgeClassifier(), BINARY, "raw"),
        (SVC(kernel="linear"), BINARY, "raw"),
        (FixedThresholdClassifier(linear_model.LogisticRegression(), threshold=0.2), BINARY, "raw"),
        (GridSearchCV(linear_model.Lasso(), {"alpha": [0.1]}, cv=2), SCORES, "raw"),
    ],
)
def test_linear_terms_equal_exact_shapley_values(estimator, labels, scale):
    model = estimator.fit(X, labels)
    actual = explain(model)
    expected = explain(model, method="shap", exact=True, output=scale)
    assert actual.output == scale
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
    np.testing.assert_allclose(actual.base_values, expected.base_values, atol=1e-9)


def test_linear_terms_of_pipeline_are_summed_over_one_hot_columns_in_batches():
    encoder = make_column_transformer(
        (OneHotEncoder(), ["color"]), remainder=StandardScaler(), sparse_threshold=1
    )
    model = make_pipeline(encoder, linear_model.LogisticRegression()).fit(MIXED, BINARY)
    actual = explain(model, MIXED[:12], MIXED, memory_mb=0.0004)
    expected = explain(model, MIXED[:12], MIXED, "shap")
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


@pytest.mark.parametrize(
    ("estimator", "labels", "message"),
    [
        (DecisionTreeClassifier(), BINARY, "doesn't explain its predictions"),
        (SVC(), BINARY, "doesn't explain its predictions"),
        (SVC(kernel="linear"), MULTICLASS, "terms that add up"),
        (SVC(kernel="linear"), np.arange(len(X)) % 4, "has 6 for 4 outputs"),
        (make_pipeline(PCA(), linear_model.LogisticRegression()), BINARY, "PCA may mix"),
    ],
)
def test_estimator_without_own_terms_is_refused(estimator, labels, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain(estimator.fit(X, labels))


def test_other_output_scale_than_the_explained_one_is_refused():
    with pytest.raises(xaudit.InputError, match="explains the raw output, not the probability"):
        explain(fit_self_explaining(), output="probability")


@pytest.mark.parametrize(
    ("class_name", "labels", "options"),
    [
        ("ExplainableBoostingClassifier", BINARY, {"interactions": [(0, 1)]}),
        ("ExplainableBoostingClassifier", MULTICLASS, {"interactions": 0}),
        (
            "ExplainableBoostingRegressor",
            COUNTS,
            {"interactions": 0, "objective": "poisson_deviance"},
        ),
    ],
)
def test_ebm_terms_equal_its_local_explanation(class_name, labels, options):
    estimator_class = getattr(pytest.importorskip("interpret.glassbox"), class_name)
    model = estimator_class(outer_bags=1, max_rounds=20, n_jobs=1, **options).fit(X, labels)
    explanation = explain(model)
    local = model.explain_local(ROWS)
    terms = np.array([local.data(index)["scores"] for index in range(len(ROWS))])
    if labels is MULTICLASS:
        terms = terms[np.arange(len(ROWS)), :, explanation.target]
    if labels is BINARY:
        terms[:, :2] += terms[:, [4]] / 2
        terms *= np.where(explanation.target == "yes", 1, -1)[:, None]
    np.testing.assert_allclose(explanation.values, terms[:, :4], atol=1e-12)
    assert_sums_to_prediction(explanation)


@pytest.mark.parametrize(("target", "sign"), [("yes", 1), ("no", -1)])
def test_values_without_output_axis_explain_second_class(target, sign):
    model = fit_self_explaining()
    explanation = explain(model, target=target)
    np.testing.assert_allclose(explanation.values, sign * ROWS * model.coef_[0])
    assert_sums_to_prediction(explanation)


def test_values_with_output_axis_are_selected_by_target():
    model = fit_self_explaining(labels=MULTICLASS)
    explanation = explain(model, ROWS[["d", "c", "b", "a"]])
    expected = ROWS * model.coef_[model.predict(ROWS)]
    np.testing.assert_allclose(explanation.to_frame()[list("abcd")], expected)
    assert_sums_to_prediction(explanation)


@pytest.mark.parametrize("has_transformer", [False, True])
def test_frame_of_values_is_matched_by_column_name(has_transformer):
    def reverse_columns(result):
        frame = pd.DataFrame(result["values"], columns=estimator.feature_names_in_)
        return result | {"values": frame.iloc[:, ::-1]}

    estimator = SelfExplainingClassifier()
    transformer = make_column_transformer(("passthrough", ["c"]), remainder="passthrough")
    transformer.set_output(transform="pandas")
    model = (make_pipeline(transformer, estimator) if has_transformer else estimator).fit(X, BINARY)
    rows = ROWS[["b", "a", "d", "c"]]
    expected = explain(model, rows)
    estimator.edit_result = reverse_columns
    np.testing.assert_array_equal(explain(model, rows).values, expected.values)


def convert_to_probability(result):
    probabilities = expit(result["values"].sum(axis=1) + result["base_values"])
    values = np.outer(probabilities - 0.3, np.full(4, 0.25))
    return result | {"values": values, "base_values": 0.3}


def test_probability_contributions_of_both_classes_sum_to_their_probability():
    model = fit_self_explaining(
        lambda result: convert_to_probability(result) | {"scale": "probability"}
    )
    explanation = explain(model)
    assert set(explanation.target) == {"yes", "no"}
    assert explanation.output == "probability"
    assert_sums_to_prediction(explanation)


@pytest.mark.parametrize("labels", [BINARY, MULTICLASS])
def test_importances_without_output_axis_serve_every_class(labels):
    result = {"values": ROWS.abs(), "meaning": "importance", "scale": "logit"}
    explanation = explain(fit_self_explaining(lambda _: result, labels))
    np.testing.assert_array_equal(explanation.values, ROWS.abs())


@pytest.mark.parametrize(
    ("edit_result", "message"),
    [
        (lambda result: result["values"], "returned a ndarray"),
        (lambda result: result | {"base_value": 0}, "Unknown key.*Did you mean 'base_values'"),
        (lambda result: {"values": result["values"]}, "lacks 'meaning'"),
        (lambda result: result | {"meaning": "weight"}, "Unknown meaning"),
        (lambda result: result | {"scale": "odds"}, "Unknown scale"),
        (lambda result: result | {"values": result["values"].T}, r"shape \(4, 12\)"),
        (lambda result: result | {"values": "text"}, "aren't an array of numbers"),
        (lambda result: result | {"values": result["values"] * np.nan}, "NaN"),
        (lambda result: result | {"base_values": [0, 1]}, r"base_values has shape \(2,\)"),
        (lambda result: result | {"meaning": "sensitivity"}, "Leave out base_values"),
        (lambda result: result | {"meaning": "importance", "base_values": None}, "negative"),
        (lambda result: result | {"scale": "probability"}, "add up to the decision score, but"),
        (convert_to_probability, "add up to the probability, but"),
        (
            lambda result: result | {key: -result[key] for key in ("values", "base_values")},
            "of the other class",
        ),
        (lambda result: result["weights"], "KeyError"),
    ],
)
def test_invalid_result_is_refused(edit_result, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain(fit_self_explaining(edit_result))


def test_multiclass_contributions_without_output_axis_are_refused():
    model = fit_self_explaining(lambda result: result | {"values": ROWS}, MULTICLASS)
    with pytest.raises(xaudit.InputError, match=r"\(12, 4, 3\) is expected"):
        explain(model)


def test_last_step_contributions_are_summed_and_its_sensitivities_refused():
    encoder = make_column_transformer((OneHotEncoder(), ["color"]), remainder="passthrough")
    model = make_pipeline(encoder, SelfExplainingClassifier()).fit(MIXED, BINARY)
    explanation = explain(model, MIXED[:12], MIXED, target="yes")
    np.testing.assert_allclose(explanation.values[:, :4], ROWS * model[-1].coef_[0, 3:])
    assert_sums_to_prediction(explanation)
    model[-1].edit_result = lambda result: result | {"meaning": "sensitivity", "base_values": None}
    with pytest.raises(xaudit.InputError, match="units of X are expected"):
        explain(model, MIXED[:12], MIXED)


def test_logit_values_of_model_with_only_probabilities_are_refused():
    class ProbabilityModel:
        predict_proba = fit_self_explaining().predict_proba
        explain_predictions = fit_self_explaining().explain_predictions

    with pytest.raises(xaudit.InputError, match="returns only its probability"):
        explain(ProbabilityModel())


def test_method_that_changes_the_model_is_refused():
    def double_coefficients(result):
        model.coef_ = 2 * model.coef_
        return result

    model = fit_self_explaining(double_coefficients)
    with pytest.raises(xaudit.InputError, match="changed the model in place"):
        explain(model)


def build_module(output_count):
    torch = pytest.importorskip("torch")

    class GradientModule(torch.nn.Sequential):
        def explain_predictions(self, X):
            [gradients] = torch.autograd.grad(self(X.requires_grad_())[:, -1].sum(), X)
            return {"values": gradients, "meaning": "sensitivity", "scale": "logit"}

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return GradientModule(
            torch.nn.Linear(4, 8),
            torch.nn.Dropout(),
            torch.nn.Tanh(),
            torch.nn.Linear(8, output_count),
        )


def test_module_is_read_in_eval_mode_for_both_classes():
    module = build_module(1)
    arguments = {"task": "binary", "target": np.arange(len(ROWS)) % 2}
    expected = explain(module, method="gradient", **arguments)
    np.testing.assert_allclose(explain(module, **arguments).values, expected.values, atol=1e-6)
    assert module.training


@pytest.mark.parametrize(
    ("output_count", "arguments", "message"),
    [
        (1, {}, "regression model.*task='binary'"),
        (2, {}, r"\(12, 4, 2\) is expected"),
        (2, {"target": lambda outputs: outputs[:, 0]}, "target is a function"),
    ],
)
def test_module_with_ambiguous_output_is_refused(output_count, arguments, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain(build_module(output_count), **arguments)


def test_audit_reads_retrained_and_randomized_models():
    verdicts = get_verdicts(SelfExplainingClassifier().fit(X, BINARY), train=(X, BINARY))
    del verdicts["sparsity"]
    assert set(verdicts.values()) == {"pass"}


def test_audit_fails_explanation_that_ignores_the_parameters():
    model = fit_self_explaining()
    model.explain_predictions = lambda rows: fit_self_explaining().explain_predictions(rows)
    assert get_verdicts(model, checks=["model_randomization"]) == {"model_randomization": "fail"}


def test_audit_fails_contributions_that_add_up_to_no_output():
    model = fit_self_explaining(lambda result: result | {"values": result["values"][:, ::-1] / 2})
    assert get_verdicts(model, checks=["fidelity"]) == {"fidelity": "fail"}


def test_audit_randomizes_sparse_coefficients():
    model = linear_model.LogisticRegression().fit(X, BINARY).sparsify()
    assert get_verdicts(model, checks=["model_randomization"]) == {"model_randomization": "pass"}


def test_audit_reads_retrained_and_randomized_ebm():
    estimator_class = pytest.importorskip("interpret.glassbox").ExplainableBoostingClassifier
    model = estimator_class(interactions=0, outer_bags=1, max_rounds=20, n_jobs=1).fit(X, BINARY)
    checks = ["data_randomization", "model_randomization"]
    assert get_verdicts(model, train=(X, BINARY), checks=checks) == dict.fromkeys(checks, "pass")


def test_command_saves_and_reports_audit_on_the_explained_scale(tmp_path):
    pytest.importorskip("skops.io").dump(
        linear_model.PoissonRegressor().fit(X, COUNTS), tmp_path / "model.skops"
    )
    X[:40].to_csv(tmp_path / "rows.csv", index=False)
    paths = [str(tmp_path / name) for name in ("model.skops", "rows.csv")]
    options = ["--methods", "intrinsic", "--checks", "fidelity", "--out", str(tmp_path / "audit")]
    result = CliRunner().invoke(app, ["audit", *paths, *options])
    assert result.exit_code == 0, result.output
    explanation = xaudit.load(tmp_path / "audit").explanations["intrinsic"]
    assert explanation.output == "margin"
    assert_sums_to_prediction(explanation)
    assert "intrinsic" in (tmp_path / "audit/report.html").read_text(encoding="utf-8")
