"""`decision_threshold=` in explanations, metrics, counterfactuals and audits."""

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app
from xaudit.errors import InputError
from xaudit.evaluation.standalone import build_case
from xaudit.execution.hashing import ContentHasher
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

THRESHOLD = 0.15
RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
Y = (X @ [1.5, -1, 0.3] + RNG.logistic(size=200) > 1).astype(int)
LOGISTIC = LogisticRegression().fit(X, Y)
MODELS = {
    "logistic": LOGISTIC,
    "forest": RandomForestClassifier(5, max_depth=3, random_state=0).fit(X, Y),
    "exponential": GradientBoostingClassifier(loss="exponential", n_estimators=20).fit(X, Y),
}


def apply_threshold(model, inputs):
    return (model.predict_proba(inputs)[:, 1] >= THRESHOLD).astype(int)


@pytest.mark.parametrize("output", [None, "probability"])
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_default_targets_follow_threshold_on_every_scale(model, output):
    task = build_task(model, X, output=output, decision_threshold=THRESHOLD)
    expected = apply_threshold(model, X)
    assert (expected != model.predict(X)).any()
    np.testing.assert_array_equal(task.output_indices, expected)
    np.testing.assert_array_equal(task.model.classify_outputs(task.outputs), expected)


def test_function_of_one_logit_follows_threshold():
    task = build_task(LOGISTIC.decision_function, X, decision_threshold=THRESHOLD)
    np.testing.assert_array_equal(task.output_indices, apply_threshold(LOGISTIC, X))


def test_probability_equal_to_threshold_predicts_second_class():
    task = build_task(lambda X: X[:, 0], [[0.1], [0.15]], task="binary", decision_threshold=0.15)
    assert task.output_indices.tolist() == [0, 1]


@pytest.mark.parametrize("fit", [None, lambda X, y, seed: LogisticRegression().fit(X, y)])
def test_retrained_and_randomized_models_keep_threshold(fit):
    model = build_task(LOGISTIC, X, decision_threshold=THRESHOLD).model
    retrainer = build_retrainer(model, (X, Y), fit)
    clones = retrainer.fit_models([retrainer.training_set], 0, None)
    clones.append(model.adapt_clone(model.randomize_layers(model.get_layer_names(), 0, False)))
    for clone in clones:
        actual = clone.predict_class_indices(X, clone.predict(X))
        np.testing.assert_array_equal(actual, apply_threshold(clone.user_model, X))


def test_metric_uses_recorded_threshold_for_neighbors():
    explanation = xaudit.explain(LOGISTIC, X, "shap", decision_threshold=THRESHOLD)
    assert explanation.settings["decision_threshold"] == THRESHOLD
    neighbors, _, has_same_class = build_case(explanation, LOGISTIC).context.get_neighbors()
    classes = apply_threshold(LOGISTIC, neighbors.reshape(-1, 3)).reshape(len(X), -1)
    np.testing.assert_array_equal(has_same_class, classes == explanation.target[:, None])


@pytest.mark.parametrize("method", ["counterfactual", "nearest_row", "mace"])
@pytest.mark.parametrize("name", ["logistic", "forest"])
def test_counterfactuals_cross_threshold_in_both_directions(name, method):
    model = MODELS[name]
    rows = X[:8]
    assert set(apply_threshold(model, rows)) == {0, 1}
    result = xaudit.explain(model, rows, method, background=X, decision_threshold=THRESHOLD)
    assert result.found.all()
    counterfactuals = np.array([found[0] for found in result.counterfactuals])
    np.testing.assert_array_equal(
        apply_threshold(model, counterfactuals), 1 - apply_threshold(model, rows)
    )
    assert xaudit.measure("validity", result, model, background=X).all()
    if name == "logistic" and method != "nearest_row":
        scores = model.decision_function(counterfactuals)
        np.testing.assert_allclose(scores, logit(THRESHOLD), atol=0.02)


def test_audit_records_threshold_and_samples_its_strata():
    options = {"methods": ["shap"], "checks": ["fidelity"], "rosenfeld": False, "progress": False}
    result = xaudit.audit(LOGISTIC, X, sample=100, decision_threshold=THRESHOLD, **options)
    assert result.settings["decision_threshold"] == THRESHOLD
    expected = apply_threshold(LOGISTIC, X)
    targets = result.explanations["shap"].target
    np.testing.assert_array_equal(targets, expected[result.rows.row])
    assert abs(targets.sum() - expected.sum() / 2) <= 1


def test_cache_key_depends_on_threshold():
    models = [build_task(LOGISTIC, X, decision_threshold=value).model for value in (None, 0.1, 0.2)]
    assert len({ContentHasher().compute_hash(model) for model in models}) == 3


@pytest.mark.parametrize("threshold", [0, 1, 15, -0.1, np.nan, True, "0.15", [0.15]])
def test_invalid_threshold_is_refused(threshold):
    with pytest.raises(InputError, match="decision_threshold must be a probability"):
        xaudit.explain(LOGISTIC, X, decision_threshold=threshold)


@pytest.mark.parametrize(
    ("estimator", "labels", "message"),
    [
        (LinearRegression(), X[:, 0], "task is 'regression'"),
        (LogisticRegression(), np.arange(200) % 3, "task is 'multiclass'"),
        (LinearSVC(), Y, "returns no probabilities"),
    ],
)
def test_threshold_is_refused_without_binary_probabilities(estimator, labels, message):
    with pytest.raises(InputError, match=message):
        xaudit.explain(estimator.fit(X, labels), X, decision_threshold=THRESHOLD)


def test_dice_finds_rows_between_threshold_and_one_half():
    inputs = X.round(1)  # DiCE's linear search takes steps of the data's precision
    rows = inputs[apply_threshold(LOGISTIC, inputs) == 0][:2]
    result = xaudit.explain(
        LOGISTIC, rows, "dice", algorithm="kdtree", background=inputs, decision_threshold=THRESHOLD
    )
    probabilities = LOGISTIC.predict_proba(np.concatenate(result.counterfactuals))[:, 1]
    assert THRESHOLD <= probabilities.min() < 0.5


def test_exact_proxy_agrees_with_model_at_threshold():
    proxy = xaudit.explain(
        LOGISTIC,
        X[:40],
        "proxy",
        estimator=LinearRegression(),
        background=X[40:],
        decision_threshold=THRESHOLD,
    )
    assert proxy.agreement == 1
    assert xaudit.measure("proxy_agreement", proxy, LOGISTIC, background=X[40:]).all()


@pytest.mark.parametrize("output_count", [1, 2])
def test_wachter_crosses_threshold_of_torch_module(output_count):
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(3, output_count).requires_grad_(False)
    module.weight.zero_()[-1] = torch.as_tensor(LOGISTIC.coef_[0])
    module.bias.zero_()[-1] = LOGISTIC.intercept_[0]
    probabilities = LOGISTIC.predict_proba(X)[:, 1]
    inputs = X[[np.abs(probabilities - value).argmin() for value in (0.05, 0.3)]]
    explanation = xaudit.explain(
        module, inputs, "wachter", background=X, task="binary", decision_threshold=THRESHOLD
    )
    counterfactuals = np.concatenate(explanation.counterfactuals)
    assert apply_threshold(LOGISTIC, counterfactuals).tolist() == [1, 0]
    assert LOGISTIC.predict_proba(counterfactuals)[:, 1] == pytest.approx(THRESHOLD, abs=0.01)


def test_audit_command_explains_decision_at_threshold(tmp_path):
    joblib.dump(LOGISTIC, tmp_path / "model.pkl")
    table = pd.DataFrame(X[:40], columns=list("abc")).assign(label=Y[:40])
    table.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["audit", tmp_path / "model.pkl", tmp_path / "rows.csv", "--allow-pickle"]
    arguments += ["--methods", "shap", "--checks", "sparsity", "--out", tmp_path / "out"]
    arguments += ["--label", "label", "--decision-threshold", THRESHOLD]
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    targets = xaudit.load(tmp_path / "out").explanations["shap"].target
    np.testing.assert_array_equal(targets, apply_threshold(LOGISTIC, X[:40]))
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert f"accuracy {np.mean(targets == Y[:40]):.3g} at the decision threshold" in page
