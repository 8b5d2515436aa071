"""Properties that every model adapter has, for each built-in adapter and a registered one."""

from functools import cache

import numpy as np
import pytest
from contract_helpers import (
    LABEL_SETS,
    ROW_COUNT,
    TABLE,
    assert_unchanged,
    build_network,
    get_labels,
    train_booster,
)
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from text_fixtures import TEXTS, build_tiny_bert

from xaudit.models.base import DerivedAdapter, ModelAdapter
from xaudit.models.capabilities import Differentiable, Randomizable, Trainable
from xaudit.models.function import ProbedAdapter
from xaudit.models.onnx.model import OnnxModel
from xaudit.models.resolution import register_model_adapter
from xaudit.registry import isolate_registrations
from xaudit.tasks.builder import build_task

catboost = pytest.importorskip("catboost")
lightgbm = pytest.importorskip("lightgbm")
skl2onnx = pytest.importorskip("skl2onnx")


class ExternalModel:
    def score(self, inputs):
        return np.column_stack([-inputs[:, 0], inputs[:, 0] * inputs[:, 1]])


class ExternalAdapter(ProbedAdapter):
    def call_native(self, inputs):
        return self.user_model.score(inputs)


def fit(estimator):
    return lambda label_set: estimator.fit(TABLE, get_labels(label_set))


def build_onnx_model(label_set):
    graph = skl2onnx.to_onnx(train_booster(label_set), TABLE.to_numpy(np.float32)[:1])
    return OnnxModel(graph.SerializeToString())


TABLE_MODELS = {
    "booster": train_booster,
    "pipeline": fit(make_pipeline(StandardScaler(), LogisticRegression())),
    "svm": fit(SVC()),
    "lightgbm": fit(lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=5, verbose=-1)),
    "catboost": lambda label_set: catboost.CatBoostClassifier(
        3, verbose=False, allow_writing_files=False, thread_count=1
    ).fit(TABLE, get_labels(label_set)),
    "onnx": build_onnx_model,
    "bound method": lambda label_set: train_booster(label_set).predict_proba,
    "function": lambda label_set: lambda table: ExternalModel().score(np.asarray(table)),
    "torch": lambda label_set: build_network("table"),
    "registered": lambda label_set: ExternalModel(),
}
TOKEN_MODELS = {
    "transformer": lambda label_set: build_tiny_bert(),
    "token ids": lambda label_set: build_tiny_bert()[0],
}
MODELS = TABLE_MODELS | TOKEN_MODELS


@pytest.fixture(autouse=True)
def register_external_adapter():
    with isolate_registrations():
        register_model_adapter("external", lambda model: isinstance(model, ExternalModel))(
            ExternalAdapter
        )
        yield


def build_model_task(name, label_set="indices", model=None, inputs=None, **arguments):
    if name == "token ids":
        inputs = build_tiny_bert()[1](TEXTS, padding=True, return_tensors="pt").input_ids
    elif inputs is None:
        inputs = TEXTS if name == "transformer" else TABLE
    labels = get_labels(label_set)[: len(inputs)]
    return build_task(model or MODELS[name](label_set), inputs, labels, **arguments)


@cache
def get_reference_outputs(name):
    return build_model_task(name).outputs


def assert_outputs_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def iter_subclasses(base):
    for subclass in base.__subclasses__():
        yield subclass
        yield from iter_subclasses(subclass)


def test_suite_covers_every_adapter_of_user_models():
    from xaudit.models.pytorch.embedded_indices import EmbeddedAdapter
    from xaudit.models.pytorch.embeddings import EmbeddingAdapter
    from xaudit.models.pytorch.inference import TorchInferenceAdapter

    covered = {type(build_model_task(name).model) for name in MODELS}
    built_in = {
        adapter
        for adapter in iter_subclasses(ModelAdapter)
        if adapter.__module__.startswith("xaudit.models.")
        and not adapter.__name__.startswith("_")
        and not adapter.__abstractmethods__
    }
    built_in.remove(TorchInferenceAdapter)  # only instantiated through its subclasses
    of_derived_models = {DerivedAdapter, EmbeddedAdapter, EmbeddingAdapter}
    assert built_in - covered == of_derived_models


@pytest.mark.parametrize("name", MODELS)
def test_adapter_gives_same_outputs_for_single_rows_and_batch(name):
    task = build_model_task(name)
    assert task.outputs.shape == (len(task.inputs), task.output_spec.output_count)
    outputs = [task.model.predict(row[None])[0] for row in task.inputs[:ROW_COUNT]]
    assert_outputs_close(outputs, task.outputs[:ROW_COUNT])


@pytest.mark.parametrize("name", MODELS)
def test_adapter_gives_same_outputs_serially_and_in_threads(name):
    task = build_model_task(name, workers=3, memory_mb=2e-4)
    assert_outputs_close(task.outputs, get_reference_outputs(name))


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_adapter_gives_same_outputs_for_array_and_frame(name):
    task = build_model_task(name, inputs=TABLE.to_numpy())
    assert_outputs_close(task.outputs, get_reference_outputs(name))


@pytest.mark.parametrize("label_set", ["offset", "text"])
@pytest.mark.parametrize("name", MODELS)
def test_adapter_explains_requested_class_for_any_labels(name, label_set):
    labels = LABEL_SETS[label_set]
    for index, label in enumerate(labels):
        task = build_model_task(name, label_set, target=label)
        assert tuple(task.output_spec.class_labels) == labels
        assert_outputs_close(task.prediction, get_reference_outputs(name)[:, index])


@pytest.mark.parametrize("name", MODELS)
def test_adapter_split_reproduces_outputs_on_every_scale(name):
    task = build_model_task(name)
    for scale in task.output_spec.available_scales:
        model = task.model.with_scale(scale)
        split = model.preprocessing_split
        outputs = model.predict_batch(split.predict, split.transform(task.inputs))
        assert_outputs_close(outputs, model.predict(task.inputs))
        if scale == "probability":
            assert_outputs_close(outputs.sum(axis=1), 1)


@pytest.mark.parametrize("name", MODELS)
def test_adapter_capabilities_repeat_with_same_seed_and_mutate_nothing(name):
    user_model = MODELS[name]("indices")
    task = build_model_task(name, model=user_model)
    model = task.model
    labels = 1 - get_labels("indices")[: len(task.inputs)]
    clone_builders = []
    if model.supports(Randomizable):
        layer_names = model.get_layer_names()
        clone_builders.append(lambda: model.randomize_layers(layer_names, 5, False))
    if model.supports(Trainable) and name not in TOKEN_MODELS:  # training them takes many seconds
        clone_builders.append(lambda: model.fit_clone(task.inputs, labels, 5))
    with assert_unchanged(task.inputs):
        for build_clone in clone_builders:
            first, second = (
                model.adapt_clone(build_clone()).predict(task.inputs) for _ in range(2)
            )
            np.testing.assert_array_equal(first, second)
            assert not np.allclose(first, task.outputs)
    np.testing.assert_array_equal(build_model_task(name, model=user_model).outputs, task.outputs)


@pytest.mark.parametrize("name", TABLE_MODELS)
def test_adapter_gradients_match_finite_differences_if_differentiable(name):
    task = build_model_task(name)
    assert task.model.supports(Differentiable) == (name == "torch")
    if task.model.supports(Differentiable):
        steps = 1e-6 * np.eye(task.feature_count)
        expected = [
            (task.predict_scores(task.inputs + step) - task.prediction) / 1e-6 for step in steps
        ]
        assert_outputs_close(task.model.compute_gradients(task.inputs, task.target).T, expected)
