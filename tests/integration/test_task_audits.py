"""A default audit of each prediction task gives verdicts or a reason, a report and a saved copy."""

import json

import numpy as np
import pandas as pd
import pytest
import skops.io
import torch
import xgboost
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.multioutput import MultiOutputClassifier
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(160, 4)), columns=list("abcd"))
WEIGHTS = np.array([[3.0, -1, 0.3, 0], [0, 0.4, 1, -3]])
VALUES = X.to_numpy() @ WEIGHTS.T
LABELS = (VALUES > 0).astype(int)
COUNTS = RNG.poisson(np.exp(VALUES[:, 0] / 4))


def build_net(weights):
    layer = torch.nn.Linear(4, len(weights), bias=False)
    layer.weight.data = torch.tensor(weights, dtype=torch.float32)
    return layer.eval()


def fit_booster(labels):
    return xgboost.XGBClassifier(n_estimators=5, max_depth=3).fit(X[40:], labels[40:])


# The model's factory, its labels, its task, its scale in words, and further arguments.
CASES = {
    "one logit": (lambda: build_net(WEIGHTS[:1]), LABELS[:, 0], "binary", "log-odds", {}),
    "multilabel net": (lambda: build_net(WEIGHTS), LABELS, "multilabel", "log-odds", {"target": 1}),
    "multilabel booster": (
        lambda: fit_booster(LABELS),
        pd.DataFrame(LABELS),
        "multilabel",
        "log-odds",
        {"target": 0},
    ),
    "multi-output": (
        lambda: LinearRegression().fit(X, VALUES),
        VALUES,
        "regression",
        "prediction",
        {"target": 1},
    ),
    "anomaly": (
        lambda: IsolationForest(n_estimators=3, random_state=0).fit(X),
        None,
        "anomaly",
        "anomaly detector's score",
        {},
    ),
    "clustering": (
        lambda: KMeans(3, random_state=0).fit(X),
        LABELS[:, 0],
        "clustering",
        "cluster membership",
        {},
    ),
    "margin": (
        lambda: PoissonRegressor().fit(X, COUNTS),
        COUNTS,
        "regression",
        "margin before the link function",
        {"output": "margin"},
    ),
}


@pytest.mark.parametrize("case_name", CASES)
def test_audit_reports_saves_and_loads(case_name, tmp_path):
    build_model, labels, task, scale_name, arguments = CASES[case_name]
    y, y_train = (None, None) if labels is None else (labels[:40], labels[40:])
    goal = {"between": (0.1, None)} if task in ("regression", "anomaly") else {}
    methods = {
        "shap": "shap",
        "tree_proxy": "tree_proxy",
        "counterfactual": xaudit.method("counterfactual", count=1, **goal),
    }
    result = xaudit.audit(
        build_model(),
        X[:40],
        y,
        train=(X[40:], y_train),
        methods=methods,
        sample=20,
        perturbations=2,
        permutations=2,
        rosenfeld=True,
        progress=False,
        **arguments,
    )
    verdicts = result.verdicts.set_index(["method", "check"])
    assert not verdicts.reason.str.contains(r"\w+Error").any(), verdicts.reason.tolist()
    assert set(result.explanations) == set(methods)
    assert verdicts.verdict["shap", "fidelity"] in ("pass", "inconclusive")
    is_unsupervised = task in ("anomaly", "clustering")
    assert (verdicts.verdict["shap", "data_randomization"] == "not_run") == is_unsupervised
    has_one_label = np.ndim(labels) == 1 and not is_unsupervised
    assert (result.black_box.verdict.item() != "not_run") == has_one_label
    assert not result.logic.query("method == 'shap'").disagree.any()
    assert result.notes[0].startswith(f"Audited the {scale_name} on 20 rows")
    result.save(tmp_path / "audit")
    loaded = xaudit.load(tmp_path / "audit")
    explanation = loaded.explanations["shap"]
    assert (explanation.task, explanation.scale_name) == (task, scale_name)
    loaded.to_html(tmp_path / "report.html")
    assert scale_name.partition("'")[0] in (tmp_path / "report.html").read_text()


def test_scores_against_labels_are_the_same_on_the_margin():
    labels = np.exp(VALUES[:, 0] / 4)
    model = PoissonRegressor(alpha=0).fit(X[40:], labels[40:])
    prediction_audit, margin_audit = (
        xaudit.audit(
            model,
            X[:40],
            labels[:40],
            train=(X[40:], labels[40:]),
            methods=["shap"],
            checks=["data_randomization"],
            permutations=2,
            output=output,
            progress=False,
        )
        for output in ("raw", "margin")
    )
    assert margin_audit.black_box.score.item() == pytest.approx(model.score(X[:40], labels[:40]))
    pd.testing.assert_frame_equal(margin_audit.black_box, prediction_audit.black_box)
    pd.testing.assert_frame_equal(margin_audit.retraining, prediction_audit.retraining)
    assert margin_audit.logic.gap.isna().all()


def run_command(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)))
    assert outcome.exit_code == 0, outcome.output
    return json.loads(outcome.stdout)


def test_command_takes_task_and_output_from_its_config_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "identity_model.py").write_text("def predict(X):\n    return X\n")
    (tmp_path / "options.toml").write_text(
        'task = "multilabel"\noutput = "probability"\ntarget = 1'
    )
    X[:30].to_csv("rows.csv", index=False)
    printed = run_command(
        "explain", "identity_model:predict", "rows.csv", "--config", "options.toml", "--json"
    )
    np.testing.assert_allclose(printed["prediction"], 1 / (1 + np.exp(-X.b[:30])))


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_command_audits_several_label_columns(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = MultiOutputClassifier(LogisticRegression()).fit(X.to_numpy(), LABELS)
    skops.io.dump(model, "model.skops")
    table = X.assign(cat=LABELS[:, 0], dog=LABELS[:, 1])
    for name, rows in {"test": slice(30), "train": slice(30, None)}.items():
        table[rows].to_csv(f"{name}.csv", index=False)
        np.savez(name, X=X[rows], y=LABELS[rows])
    label, target = ("cat,dog", "dog") if suffix == "csv" else ("y", "1")
    run_command(
        *("audit", "model.skops", f"test.{suffix}", "--train", f"train.{suffix}"),
        *("--label", label, "--target", target, "--methods", "shap"),
        *("--checks", "data_randomization", "--permutations", 2, "--out", "audit", "--json"),
    )
    result = xaudit.load("audit")
    expected = model.predict_proba(X[:30].to_numpy())[1][:, 1]
    np.testing.assert_allclose(result.explanations["shap"].prediction, expected)
    assert len(result.retraining) == 2
