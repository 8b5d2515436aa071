"""`intrinsic` reads every estimator of `xaudit.interpretable`, or gives the reason it can't."""

import numpy as np
import pytest

import xaudit
from xaudit import interpretable
from xaudit.tasks.builder import build_task

pytest.importorskip("torch")

X = np.random.default_rng(0).normal(size=(120, 4))
SCORES = X @ [2, -1, 0.5, 0]
LABELS = {
    "regression": SCORES,
    "binary": np.where(SCORES > 0, "yes", "no"),
    "multiclass": np.digitize(SCORES, [-1, 1]),
}
REFUSALS = {
    "ConceptBottleneckClassifier": "by concepts",
    "ConceptBottleneckRegressor": "by concepts",
    "DeepPinkSelector": "isn't a model",
}
CASES = [
    (name, task)
    for name in interpretable.__all__
    for task in (["regression"] if name.endswith("Regressor") else ["binary", "multiclass"])
    if name not in REFUSALS
]


def build_estimator(name):
    estimator = getattr(interpretable, name)(random_state=0)
    return estimator.set_params(max_iter=3) if hasattr(estimator, "max_iter") else estimator


@pytest.mark.parametrize(("name", "task"), CASES)
def test_intrinsic_returns_own_values_for_each_target(name, task):
    model = build_estimator(name).fit(X, LABELS[task])
    own = model.explain_predictions(X[:6])
    for index, target in enumerate(getattr(model, "classes_", [None])):
        expected = own["values"][..., index] if own["values"].ndim == 3 else own["values"]
        is_negated = task == "binary" and index == 0 and own["meaning"] != "importance"
        explanation = xaudit.explain(model, X[:6], "intrinsic", target=target)
        assert explanation.meaning == own["meaning"]
        np.testing.assert_allclose(explanation.values, -expected if is_negated else expected)


@pytest.mark.parametrize("name", [name for name, task in CASES if task == "binary"])
def test_intrinsic_reads_randomized_copy_and_leaves_model_unchanged(name):
    model = build_estimator(name).fit(X, LABELS["binary"])
    task = build_task(model, X[:6])
    if not hasattr(model, "network_"):
        assert not task.model.get_layer_names()
        return
    explainer = xaudit.method("intrinsic")
    expected = explainer(task).values
    clone = task.model.randomize_layers(task.model.get_layer_names(), seed=0, antithetic=False)
    randomized = explainer(task.select_rows(slice(None), model=task.model.adapt_clone(clone)))
    assert not np.allclose(randomized.values, expected)
    np.testing.assert_array_equal(explainer(task).values, expected)


@pytest.mark.filterwarnings("ignore:false_discovery_rate")
@pytest.mark.parametrize("name", REFUSALS)
def test_intrinsic_refuses_estimator_without_values_for_columns(name):
    concepts = [X[:, :2]] if name.startswith("Concept") else []
    model = build_estimator(name).fit(X, SCORES > 0, *concepts)
    with pytest.raises(xaudit.InputError, match=REFUSALS[name]):
        xaudit.explain(model, X[:6], "intrinsic")
