"""MACE against exhaustive search and closed forms."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table, train_mlp
from scipy.stats import median_abs_deviation
from sklearn import ensemble
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, SplineTransformer, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import xaudit
from xaudit.metrics import METRICS

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

GRID = pd.DataFrame(
    product(range(6), range(0, 15, 3), "pqr", range(3)), columns=["a", "b", "c", "d"]
)
MODEL_FACTORIES = {
    "linear": LogisticRegression,
    "tree": lambda: DecisionTreeClassifier(random_state=0),
    # Four fully grown trees, whose votes can tie.
    "deep_forest": lambda: ensemble.RandomForestClassifier(4, random_state=0),
    "shallow_forest": lambda: ensemble.RandomForestClassifier(4, max_depth=5, random_state=0),
    "histogram": lambda: ensemble.HistGradientBoostingClassifier(max_iter=6),
    "xgboost": lambda: pytest.importorskip("xgboost").XGBClassifier(n_estimators=6, max_depth=3),
    "lightgbm": lambda: pytest.importorskip("lightgbm").LGBMClassifier(n_estimators=6, verbose=-1),
    "relu": lambda: MLPClassifier((6, 4), solver="lbfgs", max_iter=60, random_state=0),
}


@pytest.fixture(params=["warm_start", "cold_start"])
def start_mode(request, monkeypatch):
    """Run the solver with and without the initial solution from the heuristic search."""
    if request.param == "cold_start":
        monkeypatch.setattr(
            "xaudit.explainers.counterfactuals.mace.search_nearest",
            lambda task, goals: [task.inputs[:0]] * len(task.inputs),
        )


def fit_grid_model(name, class_count=2):
    noise = np.random.default_rng(0).normal(size=len(GRID))
    score = GRID.a - GRID.b / 4 + 2 * (GRID.c == "q") * (GRID.d - 1) + noise
    labels = pd.qcut(score, class_count, labels=False)
    return make_encoding_pipeline(MODEL_FACTORIES[name]()).fit(GRID, labels)


def search_exhaustively(row, is_feasible, grid=GRID):
    """Return the distance from row to the nearest feasible grid point, or inf if there is none."""
    numeric = grid[["a", "b", "d"]]
    differences = (numeric - row[numeric.columns]).abs() / median_abs_deviation(numeric)
    distances = differences.sum(axis=1) + (grid.c != row.c)
    return np.min(distances[is_feasible].to_numpy(float), initial=np.inf)


def get_min_distances(explanation):
    return np.array([distances.min(initial=np.inf) for distances in explanation.distances])


@pytest.mark.parametrize(
    ("name", "class_count"), [(name, 2 + index % 2) for index, name in enumerate(MODEL_FACTORIES)]
)
def test_mace_matches_exhaustive_search_for_class_goal(name, class_count, start_mode):
    model = fit_grid_model(name, class_count)
    X = GRID.sample(5, random_state=1)
    predictions = model.predict(GRID)
    for constraints in ({}, {"immutable": ["d"], "only_rise": ["b"], "ranges": {"a": (1, 4)}}):
        explanation = xaudit.explain(model, X, "mace", background=GRID, **constraints)
        expected = []
        for (_, row), desired_class in zip(X.iterrows(), explanation.target, strict=True):
            is_feasible = predictions == desired_class
            if constraints:
                is_feasible &= (GRID.d == row.d) & (GRID.b >= row.b) & GRID.a.between(1, 4)
            expected.append(search_exhaustively(row, is_feasible))
        np.testing.assert_allclose(get_min_distances(explanation), expected)
        np.testing.assert_allclose(explanation.bounds, expected, rtol=1e-4)
        assert explanation.proofs == tuple(
            "optimal" if distance < np.inf else "none exists" for distance in expected
        )


@pytest.mark.parametrize("name", ["linear", "deep_forest", "histogram", "relu"])
def test_mace_matches_exhaustive_search_for_probability_goal(name):
    model = fit_grid_model(name)
    X = GRID.sample(4, random_state=2)
    explanation = xaudit.explain(model, X, "mace", background=GRID, target=1, probability=0.7)
    meets_goal = model.predict_proba(GRID)[:, 1] >= 0.7
    expected = [search_exhaustively(row, meets_goal) for _, row in X.iterrows()]
    np.testing.assert_allclose(get_min_distances(explanation), expected)


@pytest.mark.parametrize("seed", range(6))
def test_mace_matches_exhaustive_search_with_wide_integers_and_native_categories(seed, start_mode):
    grid = pd.DataFrame(product(range(-20, 20), range(36), "pqr", range(2)), columns=list("abcd"))
    grid = grid.astype({"c": "category"})
    rng = np.random.default_rng(seed)
    score = grid.a * (grid.d - rng.random()) / 10 + np.sin(grid.b / 6) + (grid.c == "q")
    name = ["linear", "relu", "histogram"][seed % 3]
    model = MODEL_FACTORIES[name]()
    if name != "histogram":
        model = make_encoding_pipeline(model)
    model.fit(grid[::23], pd.qcut(score, 3, labels=False)[::23])
    X = grid.sample(3, random_state=seed)
    predictions = model.predict(grid)
    explanation = xaudit.explain(model, X, "mace", background=grid, only_fall=["a"])
    expected = [
        search_exhaustively(row, (predictions == desired_class) & (grid.a <= row.a), grid)
        for (_, row), desired_class in zip(X.iterrows(), explanation.target, strict=True)
    ]
    np.testing.assert_allclose(get_min_distances(explanation), expected)
    assert (explanation.bounds <= np.add(expected, 1e-9)).all()


def test_mace_matches_closed_form_for_linear_regression(start_mode):
    X = np.random.default_rng(0).normal(size=(200, 3)) * [1, 100, 0.01]
    weights = np.array([1, 0.03, 50])
    model = make_pipeline(StandardScaler(), LinearRegression()).fit(X, X @ weights)
    inputs = X[X @ weights < 0][:5]
    explanation = xaudit.explain(model, inputs, "mace", background=X, between=(1, None))
    expected = (1 - inputs @ weights) / (weights * median_abs_deviation(X)).max()
    np.testing.assert_allclose(get_min_distances(explanation), expected, rtol=1e-3)
    assert (explanation.bounds <= expected).all()
    assert set(explanation.proofs) == {"optimal"}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["tree", "xgboost", "lightgbm"])
def test_mace_is_optimal_to_one_ulp_for_tree_thresholds(name, dtype):
    X = np.random.default_rng(0).uniform(100, 200, (200, 1)).astype(dtype)
    model = make_pipeline(StandardScaler(), MODEL_FACTORIES[name]()).fit(X, X[:, 0] > 151.3)
    inputs = np.array([[110], [190]], dtype)
    explanation = xaudit.explain(model, inputs, "mace", background=X)
    counterfactuals = np.concatenate(explanation.counterfactuals)
    assert model.predict(counterfactuals).tolist() == [1, 0]
    assert model.predict(np.nextafter(counterfactuals, inputs)).tolist() == [0, 1]


def test_mace_finds_tiny_region_that_heuristic_search_misses():
    X = np.random.default_rng(0).uniform(0, 1, (300, 3))
    training_points = 0.5 + np.concatenate([np.eye(3), -np.eye(3), np.zeros((1, 3))]) * 1e-3
    model = DecisionTreeClassifier(random_state=0).fit(training_points, np.arange(7) == 6)
    heuristic = xaudit.explain(model, X[:2], "counterfactual", background=X, target=True)
    assert METRICS["optimality_gap"](heuristic, model, background=X).tolist() == [1, 1]
    exact = xaudit.explain(model, X[:2], "mace", background=X, target=True)
    assert model.predict(np.concatenate(exact.counterfactuals)).all()
    assert METRICS["optimality_gap"](exact, model, background=X).tolist() == [0, 0]


def test_mace_matches_grid_search_for_torch_network(start_mode):
    torch = pytest.importorskip("torch")
    X = np.random.default_rng(0).normal(size=(200, 2))
    mlp = train_mlp(X, (X**2).sum(axis=1) > 1.4, 2, hidden=6)
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(2, eps=0.1), mlp, torch.nn.Dropout())
    explanation = xaudit.explain(network, X[:4], "mace", background=X)
    grid = np.stack(np.meshgrid(*np.linspace(X.min(0), X.max(0), 600).T), -1).reshape(-1, 2)
    predictions = network.eval()(torch.tensor(grid).float()).argmax(1).numpy()
    scales = median_abs_deviation(X)
    expected = [
        (abs(grid[predictions == desired_class] - row) / scales).sum(1).min()
        for row, desired_class in zip(X[:4], explanation.target, strict=True)
    ]
    assert set(explanation.proofs) == {"optimal"}
    assert (explanation.bounds <= expected).all()
    np.testing.assert_allclose(get_min_distances(explanation), expected, atol=0.03)


@pytest.mark.parametrize("name", ["linear", "shallow_forest", "xgboost"])
@pytest.mark.parametrize("features", [None, {"home": ["town", "children"]}])
def test_mace_is_no_worse_than_heuristic_search_with_missing_values(name, features, start_mode):
    X, score = make_mixed_table()
    model = make_encoding_pipeline(MODEL_FACTORIES[name]()).fit(X, score > 0)
    inputs = pd.concat([X[:2], X[X.income.isna()][:1], X[X.town.isna()][:1]])
    options = {"background": X, "features": features, "whole": ["debt"]}
    exact = xaudit.explain(model, inputs, "mace", **options)
    heuristic = xaudit.explain(model, inputs, "counterfactual", **options)
    assert set(exact.proofs) == {"optimal"}
    assert (get_min_distances(exact) <= get_min_distances(heuristic) * 1.001).all()
    assert pd.concat(exact.counterfactuals).income.isna().tolist() == inputs.income.isna().tolist()


def test_mace_returns_incumbent_and_reports_timeout():
    model = fit_grid_model("deep_forest")
    explanation = xaudit.explain(model, GRID[:2], "mace", background=GRID, seconds=1e-9)
    assert explanation.found.all()
    assert explanation.proofs == ("out of time",) * 2
    assert "timed out" in repr(explanation)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (KNeighborsClassifier(), {}, "No proof is possible for this KNeighborsClassifier"),
        (make_pipeline(PCA(), MODEL_FACTORIES["relu"]()), {}, "each column separately"),
        (
            make_pipeline(FunctionTransformer(lambda x: x.clip(-9, 9)), MODEL_FACTORIES["relu"]()),
            {},
            "No",
        ),
        (make_pipeline(SplineTransformer(), LogisticRegression()), {}, "'x0' to be linear"),
        (make_pipeline(SplineTransformer(), MODEL_FACTORIES["tree"]()), {}, "to be monotonic"),
        (LogisticRegression(), {"probability": 0.9}, "two classes"),
        (LogisticRegression(), {"seconds": 0}, "seconds must be"),
        (MLPClassifier((600,), max_iter=1), {}, "600 hidden units"),
    ],
)
def test_mace_rejects_unsupported_models_and_options(model, options, message):
    X = np.random.default_rng(0).normal(size=(90, 2))
    model.fit(X, np.digitize(X[:, 0], [-0.5, 0.5]))
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(model, X[:1], "mace", background=X, **options)
