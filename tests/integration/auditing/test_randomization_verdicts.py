"""The randomization checks on values whose signs cancel, and on models with a high floor."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from audit_helpers import MODEL, RANDOMIZATION_CHECKS, TRAIN, X, explain_exactly, pivot_verdicts
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit.evaluation import case as case_module
from xaudit.metrics import randomization
from xaudit.report.charts import build_randomization_charts
from xaudit.tasks.builder import build_task

OPTIONS = {"checks": RANDOMIZATION_CHECKS, "rosenfeld": False, "progress": False}


def scale_input_by_logit(model, inputs, target):
    return inputs * model.decision_function(inputs)[np.arange(len(inputs)), target, None]


def scale_input_by_output(model, inputs, target):
    return inputs * model.predict(inputs)[:, None]


def make_regression(feature_count, seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(200, feature_count))
    return inputs, inputs @ rng.uniform(0.5, 1.5, feature_count) + rng.normal(0, 0.1, 200)


@pytest.fixture(scope="module")
def wine_audit():
    methods = {"exact": explain_exactly, "scaled": scale_input_by_logit}
    return xaudit.audit(MODEL, X, train=TRAIN, methods=methods, **OPTIONS)


def test_input_times_logit_fails_although_its_signed_similarity_is_zero(wine_audit):
    verdicts = pivot_verdicts(wine_audit)
    assert verdicts.loc["exact"].tolist() == ["pass", "pass"]
    assert verdicts.loc["scaled"].tolist() == ["fail", "fail"]
    curve = wine_audit.randomization_curves.set_index("method").loc["scaled"]
    assert curve[["mean", "floor", "absolute", "magnitude"]].tolist() == pytest.approx([0, 0, 1, 1])
    assert 0.2 < curve.absolute_floor < 0.5


def test_reasons_give_figure_interval_floor_and_threshold(wine_audit):
    pattern = r"similarity -?\d\.\d\d \(\S+ to \S+\), floor -?\d\.\d\d, threshold \d\.\d\d"
    assert wine_audit.verdicts.reason.str.contains(pattern).all()


def test_curve_matches_scipy_rank_correlations():
    variant_values = []

    def record_values(model, inputs, target):
        values = explain_exactly(model, inputs, target)
        if not np.array_equal(model.coef_, MODEL.coef_):
            variant_values.append(values)
        return values

    options = OPTIONS | {"checks": "model_randomization", "workers": 1, "early_stopping": False}
    result = xaudit.audit(MODEL, X, methods=[record_values], **options)
    values = explain_exactly(MODEL, X, MODEL.predict(X))
    pairs = [pair for other in variant_values for pair in zip(values, other, strict=True)]
    curve = result.randomization_curves.iloc[0]
    assert curve.absolute == pytest.approx(np.mean([abs(spearmanr(*pair)[0]) for pair in pairs]))
    assert curve.magnitude == pytest.approx(np.mean([spearmanr(*np.abs(p))[0] for p in pairs]))


def test_each_variant_is_explained_once_if_values_are_not_retained(monkeypatch):
    monkeypatch.setattr(randomization, "_MAX_MEMOIZED_VALUES", 0)
    purposes = []
    explain_with_models = case_module.EvaluationCase.explain_with_models

    def record_purpose(case, models, purpose, **options):
        if not case.is_shared:  # not a control
            purposes.append(purpose)
        return explain_with_models(case, models, purpose, **options)

    monkeypatch.setattr(case_module.EvaluationCase, "explain_with_models", record_purpose)
    options = OPTIONS | {"permutations": 2, "early_stopping": False}
    xaudit.audit(MODEL, X, train=TRAIN, methods=[explain_exactly], **options)
    assert purposes == ["retrained", "randomized"]


def test_report_shows_floors_and_renders_curves_without_them(wine_audit, tmp_path):
    curves = wine_audit.randomization_curves
    record = build_randomization_charts(wine_audit)[0].records[-1]
    assert (record["mean"], record["floor"]) == (curves.absolute[0], curves.absolute_floor[0])
    path = tmp_path / "report.html"
    wine_audit.to_html(path)
    assert 'title="floor: ' in path.read_text()
    replace(wine_audit, randomization_curves=curves.loc[:, :"n"]).to_html(path)
    assert "after randomizing to coefficients" in path.read_text()
    assert 'title="floor: ' not in path.read_text()


@pytest.mark.parametrize("feature_count", [2, 3, 5])
@pytest.mark.parametrize("seed", range(3))
def test_few_features_separate_exact_values_from_scaled_input(feature_count, seed):
    inputs, labels = make_regression(feature_count, seed)
    model = LinearRegression().fit(inputs, labels)
    methods = {"exact": lambda m, x, t: x * m.coef_, "scaled": scale_input_by_output}
    result = xaudit.audit(
        model, inputs, train=(inputs, labels), methods=methods, seed=seed, **OPTIONS
    )
    verdicts = pivot_verdicts(result)
    assert verdicts.loc["exact"].tolist() == ["pass", "pass"]
    assert verdicts.loc["scaled", "model_randomization"] == "fail"
    assert verdicts.loc["scaled", "data_randomization"] != "pass"


def test_model_that_randomizing_only_rescales_decides_nothing():
    inputs, labels = make_regression(8, seed=0)
    stump = DecisionTreeRegressor(max_depth=1).fit(inputs, labels)
    methods = ["shap", scale_input_by_output]
    options = OPTIONS | {"checks": "model_randomization"}
    result = xaudit.audit(stump, inputs, methods=methods, **options)
    assert result.verdicts.verdict.tolist() == ["inconclusive"] * 2
    assert result.verdicts.reason.str.contains("too much like").all()
    assert result.randomization_curves.absolute_floor.tolist() == pytest.approx([1, 1], abs=0.01)


def test_image_faults_fail_and_gradient_passes():
    torch = pytest.importorskip("torch")
    pytest.importorskip("benchmarks")
    from benchmarks.randomization_faults import build_randomization_faults
    from benchmarks.signals import train_network

    def build_layers():
        nn = torch.nn
        return nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10)

    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    network = train_network(build_layers, images, digits.target, seed=0)
    faults = build_randomization_faults(build_task(network, images[:20], background=images))
    options = OPTIONS | {"checks": "model_randomization"}
    result = xaudit.audit(
        network, images[:20], methods={"gradient": "gradient", **faults}, **options
    )
    assert result.verdicts.verdict.tolist() == ["pass", "fail", "fail", "fail"]


def test_integrated_gradients_of_variant_stay_within_loosened_tolerance():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    with torch.random.fork_rng():
        torch.manual_seed(7)
        network = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
    inputs = 5 * np.random.default_rng(0).normal(size=(300, 2))
    task = replace(build_task(network, inputs, background=inputs), relative_tolerance=0.15)
    explanation = xaudit.method("integrated_gradients")(task)
    assert (explanation.error[:, 0] <= 0.05 * np.abs(explanation.flat).sum(axis=1) + 1e-5).all()


def test_model_randomization_interval_of_importance_covers_other_draws():
    X = np.random.default_rng(0).normal(size=(60, 12))
    model = LinearRegression().fit(X, X @ np.arange(12))
    method = xaudit.method(lambda model, X, target: abs(X * model.coef_), meaning="importance")
    options = {"checks": [], "metrics": ["model_randomization"], "rosenfeld": False}
    scores = pd.concat(
        xaudit.audit(model, X, methods=[method], seed=seed, progress=False, **options).scores
        for seed in range(20)
    )
    mean = scores["mean"].mean()
    assert ((scores.low <= mean) & (mean <= scores.high)).sum() >= 17
