"""Detection of dummy columns, and counterfactuals that keep them valid."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from counterfactual_helpers import stack_counterfactuals
from helpers import train_mlp
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem
from xaudit.tasks.builder import build_task

RNG = np.random.default_rng(0)
RAW = pd.DataFrame(
    {
        "job": RNG.choice(["a", "b", "c_x", "c_y"], 300),
        "job_type": RNG.choice(["p", "q", "r"], 300),
        "has_car": RNG.integers(2, size=300),
        "has_pet": RNG.integers(2, size=300),
        "age": RNG.integers(5, size=300),
    }
)
SCORES = RAW.job.map({"a": 0, "b": 1, "c_x": 2, "c_y": 2.5}) + 0.3 * RAW.age
Y = (SCORES + RAW.job_type.map({"p": 0, "q": 1, "r": 1.5}) > 3.6).to_numpy(int)
VALID_ROWS = pd.DataFrame(product(*(np.unique(RAW[name]) for name in RAW)), columns=RAW.columns)


def encode(raw, drop_first):
    return pd.get_dummies(raw, drop_first=drop_first)


def find_blocks(data):
    task = build_task(lambda x: np.zeros(len(x)), data)
    return {
        (*block.column_indices.tolist(), block.is_complete)
        for block in task.background.dummy_blocks
    }


@pytest.mark.parametrize("has_names", [True, False])
@pytest.mark.parametrize(
    ("drop_first", "expected"),
    [(False, {(3, 4, 5, 6, True), (7, 8, 9, True)}), (True, {(3, 4, 5, False), (6, 7, False)})],
)
def test_dummy_blocks_are_found_with_and_without_names(drop_first, expected, has_names):
    X = encode(RAW, drop_first)
    assert find_blocks(X if has_names else X.to_numpy(float)) == expected


@pytest.mark.parametrize("density", [0.005, 0.05, 0.5])
def test_independent_flags_are_not_dummy_blocks(density):
    flags = np.random.default_rng(0).random((300, 200)) < density
    assert not find_blocks(pd.DataFrame(flags).add_prefix("word_"))


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("counterfactual", {}),
        ("mace", {}),
        ("nearest_row", {}),
        ("wachter", {}),
        ("dice", {}),
        ("recourse", {"graph": {"age": ["has_car"]}}),
        ("gan_counterfactual", {"steps": 5}),
    ],
)
def test_counterfactuals_encode_one_level_per_variable(method, options, drop_first):
    X = encode(RAW, drop_first)
    model = LogisticRegression().fit(X, Y)
    rows = X[model.predict(X) == 0][:6]
    if method == "dice":
        pytest.importorskip("dice_ml")
    elif method == "wachter":
        pytest.importorskip("torch")
        model = train_mlp(X.astype("float32"), Y, 2, steps=60)
    elif method == "gan_counterfactual":
        options = options | {"generator": lambda codes: codes + 0.5, "latent_size": X.shape[1]}
    explanation = xaudit.explain(model, rows, method, background=X, target=1, **options)
    assert explanation.found.all()
    actual = {tuple(row) for row in stack_counterfactuals(explanation)[0].to_numpy(float)}
    assert actual <= {tuple(row) for row in encode(VALID_ROWS, drop_first).to_numpy(float)}


@pytest.mark.parametrize("drop_first", [False, True])
@pytest.mark.parametrize("method", ["counterfactual", "mace"])
@pytest.mark.parametrize("model", [LogisticRegression(), RandomForestClassifier(5, random_state=0)])
def test_nearest_counterfactual_matches_brute_force_over_levels(model, method, drop_first):
    X = encode(RAW, drop_first)
    model.fit(X, Y)
    rows = X[model.predict(X) == 0][:8]
    valid_rows = encode(VALID_ROWS, drop_first)
    positives = valid_rows[model.predict(valid_rows) == 1].to_numpy(float)
    problem = CounterfactualProblem.from_task(build_task(model, rows, background=X))
    expected = problem.distance.compute_nearest(problem.inputs, positives)
    explanation = xaudit.explain(model, rows, method, background=X)
    np.testing.assert_allclose([distances[0] for distances in explanation.distances], expected)
    assert set(getattr(explanation, "proofs", ["optimal"])) == {"optimal"}


def test_constraints_on_single_dummies_select_levels():
    X = encode(RAW, False)
    model = LogisticRegression().fit(X, Y)
    options = {"ranges": {"job_c_x": (1, 1)}, "immutable": ["job_type_r"], "target": 1}
    explanation = xaudit.explain(model, X[:10], "counterfactual", background=X, **options)
    counterfactuals, originals = stack_counterfactuals(explanation)
    assert explanation.found.all()
    assert (counterfactuals.iloc[:, 3:7] == [False, False, True, False]).all(axis=None)
    assert counterfactuals.job_type_r.equals(originals.job_type_r)


@pytest.mark.parametrize("dummies", [[1, 0, 0, 1], [0, 0, 0, 0]])
def test_library_result_with_invalid_dummies_is_marked(dummies):
    X = encode(RAW, False)
    task = build_task(lambda x: np.tile([0.2, 0.8], (len(x), 1)), X[:1], background=X, target=1)
    candidate = task.inputs.copy()
    candidate[0, 3:7] = dummies
    explanation = CounterfactualProblem.from_task(task).build_unfiltered_explanation([candidate])
    assert not explanation.valid[0].any()
    assert "'job_a', 'job_b'" in explanation.problems[0][0]
