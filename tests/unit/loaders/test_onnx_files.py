"""ONNX files from skl2onnx give their estimators' classes and scores."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.ensemble import IsolationForest, RandomForestClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit import InputError
from xaudit.loaders.models import infer_schema, load_model

onnx = pytest.importorskip("onnx")
skl2onnx = pytest.importorskip("skl2onnx")

pytestmark = pytest.mark.filterwarnings("ignore:Attribute `prob[AB]_`")  # read by skl2onnx

INPUTS = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
LABELS = {
    "two numbers": np.where(INPUTS[:, 0] > 0, 3, 7),
    "three words": np.array(["low", "medium", "high"])[np.digitize(INPUTS[:, 0], [-0.5, 0.5])],
}
CLASSIFIERS = {
    "svc": SVC,
    "linear svc": LinearSVC,
    "sgd": lambda: SGDClassifier(random_state=0),
    "one vs rest": lambda: OneVsRestClassifier(LogisticRegression()),
    "voting": lambda: VotingClassifier(
        [("a", LogisticRegression()), ("b", GaussianNB())], voting="soft", flatten_transform=False
    ),
    "neighbors": KNeighborsClassifier,
    "forest": lambda: RandomForestClassifier(3, random_state=0),
}


def convert_estimator(estimator, **options):
    opsets = {"": 21, "ai.onnx.ml": 3}
    try:
        return skl2onnx.to_onnx(estimator, INPUTS[:1], options=options, target_opset=opsets)
    except NameError:  # this converter has no such option
        return skl2onnx.to_onnx(estimator, INPUTS[:1], target_opset=opsets)


@pytest.fixture
def load_graph(tmp_path):
    def load_graph(graph):
        onnx.save(graph, tmp_path / "model.onnx")
        return load_model(str(tmp_path / "model.onnx"))

    return load_graph


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_onnx_classifier_has_classes_and_scores_of_estimator(name, labels, zipmap, load_graph):
    estimator = CLASSIFIERS[name]().fit(INPUTS, LABELS[labels])
    model = load_graph(convert_estimator(estimator, zipmap=zipmap))
    assert infer_schema(model).classes == estimator.classes_.tolist()
    explanation = xaudit.explain(model, INPUTS)
    np.testing.assert_array_equal(explanation.target, estimator.predict(INPUTS))
    if hasattr(estimator, "predict_proba"):
        expected = estimator.predict_proba(INPUTS)
    else:
        expected = estimator.decision_function(INPUTS)
    expected = np.column_stack([-expected, expected]) if expected.ndim == 1 else expected
    class_indices = np.searchsorted(estimator.classes_, explanation.target)
    expected = expected[np.arange(len(INPUTS)), class_indices]
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-4)


def test_onnx_graph_with_fixed_batch_size_has_same_scores(load_graph):
    graph = convert_estimator(SVC().fit(INPUTS, LABELS["two numbers"]))
    expected = load_graph(graph)(INPUTS)
    graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 7
    np.testing.assert_allclose(load_graph(graph)(INPUTS), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("estimator", "method"),
    [(Ridge(), "predict"), (IsolationForest(n_estimators=2, random_state=0), "decision_function")],
)
def test_onnx_single_score_is_explained(estimator, method, load_graph):
    estimator.fit(INPUTS, INPUTS[:, 0])
    explanation = xaudit.explain(load_graph(convert_estimator(estimator)), INPUTS)
    expected = getattr(estimator, method)(INPUTS)
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("estimator", "cause"),
    [(SVC(decision_function_shape="ovo"), "per pair"), (KMeans(3, random_state=0), "ArgMin")],
)
def test_onnx_scores_that_are_not_class_scores_are_refused(estimator, cause, load_graph):
    with pytest.raises(InputError, match=cause):
        load_graph(convert_estimator(estimator.fit(INPUTS, LABELS["three words"])))


def parse_graph(outputs, body):
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    return onnx.parser.parse_model(f"{header} g (float[N, 2] x) => ({outputs}) {{ {body} }}")


def test_onnx_logits_are_selected_among_several_outputs(load_graph):
    graph = parse_graph("float[N, 2] hidden, float[N, 2] logits", "hidden = Abs(x) logits = Neg(x)")
    np.testing.assert_array_equal(load_graph(graph)(INPUTS[:, :2]), -INPUTS[:, :2])
    with pytest.raises(InputError, match="outputs 'a', 'b'"):
        load_graph(parse_graph("float[N, 2] a, float[N, 2] b", "a = Abs(x) b = Neg(x)"))


def test_onnx_scores_that_contradict_label_are_refused(load_graph):
    body = "label = ArgMax<axis = 1, keepdims = 0>(x) scores = Neg(x)"
    model = load_graph(parse_graph("int64[N] label, float[N, 2] scores", body))
    with pytest.raises(InputError, match="disagree"):
        xaudit.explain(model, INPUTS[:, :2])


@pytest.mark.parametrize(
    ("estimator", "y"),
    [
        (Ridge(), INPUTS[:, :2]),
        (DecisionTreeRegressor(max_depth=3, random_state=0), INPUTS[:, :2]),
        (KNeighborsRegressor(), INPUTS[:, :2]),
        (Ridge(), (INPUTS[:, 0] > 0).astype(int)),
        (IsolationForest(n_estimators=2, random_state=0), (INPUTS[:, 0] > 1).astype(int)),
    ],
)
def test_onnx_graph_has_task_and_values_of_estimator(estimator, y, load_graph):
    model = load_graph(convert_estimator(estimator.fit(INPUTS, y)))
    options = {"methods": "shap", "checks": "sparsity", "rosenfeld": False, "sample": 5}
    actual, expected = (
        xaudit.audit(candidate, INPUTS, y, **options).explanations["shap"]
        for candidate in (model, estimator)
    )
    assert actual.task == expected.task
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-4)
