"""Nothing is judged by a retraining procedure that doesn't reproduce the model."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import train_mlp
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app
from xaudit.evaluation.standalone import build_case

_rng = np.random.default_rng(0)
X = _rng.normal(size=(600, 4))
SIGNAL = 2 * X[:, 0] - X[:, 1]
NOISY_Y = SIGNAL + 3 * _rng.normal(size=600)
# The rows with a high weight follow another feature than the others.
IS_WEIGHTED = np.arange(600) % 4 == 0
Y = np.where(IS_WEIGHTED, 3 * X[:, 2], SIGNAL)
WEIGHTS = np.where(IS_WEIGHTED, 1, 0.001)
WEIGHTED_MODEL = LinearRegression().fit(X, Y, WEIGHTS)
OPTIONS = {"methods": "shap", "permutations": 3, "perturbations": 2, "progress": False}
MISMATCH = "doesn't reproduce the model"


def get_model_variants(model, train, **options):
    case = build_case(np.ones((5, 4)), model, X=X[:5], train=train, permutations=1, **options)
    return case.context.model_variants


def test_omitted_sample_weight_is_reported_and_no_retraining_result_is_used():
    options = OPTIONS | {"metrics": "remove_and_retrain"}
    result = xaudit.audit(WEIGHTED_MODEL, X[:20], Y[:20], train=(X, Y), **options)
    record = result.verdicts.set_index("check").loc["data_randomization"]
    assert record.verdict == "not_run"
    assert MISMATCH in record.reason
    assert MISMATCH in result.not_scored.set_index("metric").reason["remove_and_retrain"]
    assert "of the background" in result.rosenfeld_details.set_index("metric").note["S"]
    assert any(MISMATCH in note for note in result.notes)

    result = xaudit.audit(
        WEIGHTED_MODEL, X[:20], Y[:20], train=(X, Y), sample_weight=WEIGHTS, **options
    )
    assert result.verdicts.set_index("check").verdict["data_randomization"] != "not_run"
    assert "remove_and_retrain" in set(result.scores.metric)
    assert "retraining on each" in result.rosenfeld_details.set_index("metric").note["S"]
    assert not any(MISMATCH in note for note in result.notes)


@pytest.mark.parametrize(
    "fit",
    [
        lambda inputs, labels, seed: lambda x: np.zeros(len(x)),
        lambda inputs, labels, seed: LinearRegression().fit(inputs, -labels),
        lambda inputs, labels, seed: LinearRegression().fit(inputs * [0, 1, 1, 1], labels),
        lambda inputs, labels, seed: (
            lambda x: np.sin(x @ np.random.default_rng(seed).random(4) * 9)
        ),
    ],
    ids=["constant", "inverted", "drops_column", "untrained"],
)
def test_fit_function_that_trains_another_model_is_refused(fit):
    variants = get_model_variants(LinearRegression().fit(X, SIGNAL), (X, SIGNAL), fit=fit)
    with pytest.raises(xaudit.InputError, match=MISMATCH):
        variants.get_permuted_label_models()


def test_refit_must_reproduce_a_target_in_a_small_unit_too():
    targets = np.column_stack([1e4 * SIGNAL, X[:, 2]])
    options = {"target": 1, "checks": "data_randomization"} | OPTIONS
    model = LinearRegression().fit(X, targets)
    result = xaudit.audit(model, X[:20], train=(X, targets), **options)
    assert result.verdicts.verdict[0] != "not_run"
    result = xaudit.audit(model, X[:20], train=(X, targets * [1, -1]), **options)
    assert MISMATCH in result.verdicts.reason[0]


@pytest.mark.parametrize("row_count", [60, 200, 600])
@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(splitter="random"),
        DecisionTreeRegressor(max_depth=3),
        RandomForestClassifier(5),
        GradientBoostingRegressor(n_estimators=20, learning_rate=0.3),
        KNeighborsClassifier(),
        LogisticRegression(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_noisy_learner_is_reproduced_from_a_subsample_of_noisy_labels(model, row_count):
    labels = NOISY_Y if "Regressor" in type(model).__name__ else NOISY_Y > 0
    if "random_state" in model.get_params():
        model.set_params(random_state=1)
    model.fit(X, labels)
    variants = get_model_variants(model, (X[:row_count], labels[:row_count]))
    assert len(variants.get_permuted_label_models()) == 1


def test_builtin_recipe_must_learn_the_labels_and_uses_sample_weight():
    module = train_mlp(X[IS_WEIGHTED], Y[IS_WEIGHTED], 1, hidden=8, steps=100)
    variants = get_model_variants(module, (X, Y), sample_weight=WEIGHTS)
    [refit] = variants.fit_models([variants.retrainer.training_set], 0)
    assert np.corrcoef(refit.predict(X)[:, 0], X[:, 2])[0, 1] > 0.95

    # The recipe's 300 steps can't find a feature whose unit is far smaller than the others'.
    scales = np.array([1e3, 1e3, 1e-3, 1e3])
    module[0].weight.data /= module[0].weight.new_tensor(scales)
    with pytest.raises(xaudit.InputError, match=MISMATCH):
        get_model_variants(module, (X * scales, X[:, 2])).get_permuted_label_models()


def test_fit_function_receives_each_label_with_its_weight():
    weight_by_label = dict(zip(Y, WEIGHTS, strict=True))
    label_sets = []

    def fit(inputs, labels, seed, sample_weight):
        label_sets.append(tuple(labels))
        assert sample_weight.tolist() == [weight_by_label[label] for label in labels]
        return LinearRegression().fit(inputs, labels, sample_weight)

    xaudit.audit(WEIGHTED_MODEL, X[:20], train=(X, Y), sample_weight=WEIGHTS, fit=fit, **OPTIONS)
    assert len(set(label_sets)) == 1 + 3 + 5  # true labels, permutations and bootstrap samples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_weight": WEIGHTS[:9]}, r"shape \(9,\), but train has 600"),
        ({"sample_weight": -WEIGHTS}, "non-negative"),
        ({"sample_weight": 0 * WEIGHTS}, "all zeros"),
        ({"sample_weight": ["heavy"] * 600}, "finite"),
        ({"sample_weight": WEIGHTS, "train": None}, "train is None"),
        ({"sample_weight": WEIGHTS, "fit": lambda inputs, labels, seed: None}, "no parameter"),
    ],
)
def test_invalid_sample_weight_is_refused(options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.audit(WEIGHTED_MODEL, X[:20], **{"train": (X, Y)} | options)


def test_audit_command_reads_sample_weight_from_training_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    joblib.dump(WEIGHTED_MODEL, "model.pkl")
    table = pd.DataFrame(X, columns=list("abcd")).assign(y=Y)
    table[:20].to_csv("rows.csv", index=False)
    table.insert(0, "exposure", WEIGHTS)
    table.to_csv("train.csv", index=False)
    command = (
        "audit model.pkl rows.csv --allow-pickle --label y --train train.csv --methods shap "
        "--checks data_randomization --permutations 3 --no-rosenfeld --json --sample-weight"
    )
    result = CliRunner().invoke(app, f"{command} exposure")
    assert result.exit_code == 0, result.output
    assert json.loads(result.stdout)["verdicts"][0]["verdict"] != "not_run"
    result = CliRunner().invoke(app, f"{command} missing")
    assert result.exit_code != 0
    assert "--sample-weight" in result.output
