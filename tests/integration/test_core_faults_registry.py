"""Faults that came from confusing labels, registry keys and option names."""

import copy
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shap
from sklearn.tree import DecisionTreeRegressor

import xaudit
from xaudit import InputError
from xaudit.evaluation.standalone import build_case
from xaudit.explainers.provenance import find_explainer
from xaudit.explainers.registry import EXPLAINERS
from xaudit.extend import isolate_registrations, metric, register_explainer
from xaudit.validation import get_signature

X = np.random.default_rng(0).normal(size=(40, 4))
INPUTS = X[:6]
MODEL = DecisionTreeRegressor(max_depth=3, random_state=0).fit(X, X[:, 0] + X[:, 1] * X[:, 2])
SAVED_DIRECTORY = Path(__file__).parents[1] / "saved/0.1.0"


@pytest.fixture(autouse=True)
def isolated_registries():
    with isolate_registrations():
        yield


def lime(model, X, target):
    """A deterministic method that has a built-in's name."""
    return X


def explain_in_audit(methods):
    result = xaudit.audit(
        MODEL, INPUTS, background=X, methods=methods, checks="sparsity", rosenfeld=False
    )
    return result.explanations


def measure_seed_change(explanation, **options):
    return xaudit.measure("seed_change", explanation, MODEL, background=X, **options)


def save_and_load(result, directory):
    result.save(directory)
    return xaudit.load(directory)


def remove_provenance(explanation):
    """Return the explanation as version 0.1.0 would have saved it."""
    settings = dict(explanation.settings)
    del settings["registry_key"]
    return replace(pickle.loads(pickle.dumps(explanation)), settings=settings)


@pytest.mark.parametrize(
    "transform",
    [lambda explanation: explanation, lambda explanation: explanation[:], copy.copy, copy.deepcopy],
    ids=["original", "slice", "copy", "deepcopy"],
)
def test_measure_repeats_user_function_with_builtin_name(transform):
    explanation = xaudit.explain(MODEL, INPUTS, lime, background=X)
    np.testing.assert_array_equal(measure_seed_change(transform(explanation)), 0)


def test_measure_repeats_audited_user_function_with_builtin_label():
    explanations = explain_in_audit({"lime": lambda model, X, target: X})
    np.testing.assert_array_equal(measure_seed_change(explanations["lime"]), 0)


def test_measure_repeats_original_method_of_precomputed_result():
    explanation = xaudit.explain(MODEL, INPUTS, lime, background=X)
    explanations = explain_in_audit({"shap": explanation, "lime": np.array(explanation.values)})
    assert find_explainer(explanations["shap"]).name == "lime"
    assert find_explainer(explanations["lime"]) is None


def test_explanation_made_by_lambda_pickles_without_its_explainer():
    explanation = xaudit.explain(MODEL, INPUTS, lambda model, X, target: X, background=X)
    restored = pickle.loads(pickle.dumps(explanation))
    np.testing.assert_array_equal(restored.values, explanation.values)
    assert find_explainer(restored) is None


def test_measure_asks_for_explainer_after_user_function_is_saved(tmp_path):
    loaded = save_and_load(xaudit.explain(MODEL, INPUTS, lime, background=X), tmp_path)
    with pytest.raises(InputError, match="explain="):
        measure_seed_change(loaded)
    np.testing.assert_array_equal(measure_seed_change(loaded, explain=xaudit.method(lime)), 0)


def test_user_function_does_not_inherit_key_of_builtin_that_it_calls(tmp_path):
    def explain_with_fixed_seed(model, inputs, target):
        return xaudit.explain(model, inputs, "lime", background=X, samples=50)

    explanation = explain_in_audit({"lime": explain_with_fixed_seed})["lime"]
    assert find_explainer(save_and_load(explanation, tmp_path)) is None


@pytest.mark.parametrize("label", ["exact", "lime"])
def test_measure_repeats_relabeled_builtin_after_loading(label, tmp_path):
    result = xaudit.audit(
        MODEL, INPUTS, background=X, methods={label: "shap"}, checks="sparsity", rosenfeld=False
    )
    loaded = save_and_load(result, tmp_path).explanations[label]
    assert loaded.settings["registry_key"] == "shap"
    np.testing.assert_allclose(measure_seed_change(loaded), 0, atol=1e-12)


@pytest.mark.parametrize("name", ["shap", "lime", "kernel_shap", "nearest_row"])
def test_builtin_is_recovered_from_result_without_key(name):
    options = {"between": (0.5, 2)} if name == "nearest_row" else {}
    explanation = xaudit.explain(MODEL, INPUTS, name, background=X, **options)
    assert find_explainer(remove_provenance(explanation)).registry_key == name


def test_builtin_without_options_is_recovered_from_result_without_key():
    torch = pytest.importorskip("torch")
    explanation = xaudit.explain(torch.nn.Linear(4, 1), INPUTS, "gradient")
    assert find_explainer(remove_provenance(explanation)).registry_key == "gradient"


@pytest.mark.parametrize(
    ("label", "source"),
    [("lime", lime), ("gradient", lime), ("lime", "shap"), ("kernel_shap", "lime")],
)
def test_label_alone_does_not_identify_method_of_result_without_key(label, source):
    explanation = explain_in_audit({label: source})[label]
    assert find_explainer(remove_provenance(explanation)) is None


@pytest.mark.parametrize("directory", sorted(SAVED_DIRECTORY.iterdir()), ids=lambda path: path.name)
def test_builtins_are_recovered_from_files_of_first_release(directory):
    loaded = xaudit.load(directory)
    is_audit = isinstance(loaded, xaudit.AuditResult)
    for explanation in loaded.explanations.values() if is_audit else [loaded]:
        explainer = find_explainer(explanation)
        expected = explanation.method if explanation.method in EXPLAINERS else None
        assert (explainer and explainer.registry_key) == expected


@pytest.mark.parametrize("option_name", get_signature(build_case).parameters)
@pytest.mark.parametrize("model", [None, MODEL])
def test_metric_option_wins_over_case_argument_of_same_name(option_name, model):
    namespace = {"np": np}
    exec(f"def echo(case, {option_name}=1): return np.full(6, {option_name})", namespace)
    echo = metric("sparsity", "lower")(namespace["echo"])
    explanation = xaudit.explain(MODEL, X, "shap")
    np.testing.assert_array_equal(echo(explanation, model, **{option_name: -7}), -7)
    np.testing.assert_array_equal(xaudit.measure("echo", explanation, model), 1)


def test_metric_option_named_background_also_reaches_case_that_needs_it():
    @metric("fidelity", "lower")
    def count_background_rows(case, background=()):
        return np.full(len(case.values), len(background) + len(case.context.task.background))

    explanation = xaudit.explain(MODEL, INPUTS, background=X)
    scores = count_background_rows(explanation, MODEL, background=X)
    np.testing.assert_array_equal(scores, 2 * len(X))


@pytest.mark.parametrize("name", ["gini", "deletion_curve"])
@pytest.mark.parametrize("is_curve", [False, True])
def test_metric_cannot_replace_builtin(name, is_curve):
    builtin = getattr(xaudit.metrics, name)
    with pytest.raises(InputError, match=f"'{name}' is already registered by xaudit"):
        metric("sparsity", "higher", name=name, is_curve=is_curve)(lambda case: case.values)
    assert getattr(xaudit.metrics, name) is builtin


def test_explainer_cannot_replace_builtin():
    with pytest.raises(InputError, match="'shap' is already registered by xaudit"):
        register_explainer("shap")(lambda task: task.build_explanation(task.inputs))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"family": "sparsty"}, "sparsity"),
        ({"better": "high"}, "higher"),
        ({"cost": "value only"}, "values only"),
        ({"bound": (0, 1)}, "bounds"),
    ],
)
def test_metric_rejects_misspelled_trait(arguments, expected):
    with pytest.raises(InputError, match=f"Did you mean '{expected}'"):
        metric(**{"family": "sparsity", "better": "higher", **arguments})(lambda case: case.values)


def test_explainer_rejects_misspelled_trait():
    with pytest.raises(InputError, match="Did you mean 'needs_gradients'"):
        register_explainer("custom", needs_gradient=True)


def test_metric_name_is_independent_of_function_name_and_shadows_submodule():
    @metric("sparsity", "lower", name="sparsity", cost="values only")
    def count_nonzero(case):
        return np.count_nonzero(case.values, axis=1)

    assert xaudit.metrics.sparsity is count_nonzero
    assert "count_nonzero" not in xaudit.metrics.METRICS


def test_registered_method_must_return_explanation():
    register_explainer("bare_values")(lambda task: task.inputs)
    with pytest.raises(InputError, match="returned a ndarray"):
        xaudit.explain(MODEL, X, "bare_values")


def test_option_named_baseline_is_not_overwritten_without_trait():
    @register_explainer("offset")
    def subtract_baseline(task, baseline=1):
        return task.build_explanation(task.inputs - baseline)

    np.testing.assert_allclose(xaudit.explain(MODEL, X, "offset").values, X - 1)


@pytest.mark.parametrize(
    "tree_factory", [shap.TreeExplainer, lambda model: shap.TreeExplainer(model)]
)
def test_wrapped_explainers_are_labeled_by_class_name(tree_factory):
    methods = [
        xaudit.wrap(tree_factory),
        xaudit.wrap(lambda model: shap.KernelExplainer(model.predict, X[:5])),
    ]
    assert list(explain_in_audit(methods)) == ["TreeExplainer", "KernelExplainer"]
    assert xaudit.explain(MODEL, INPUTS, methods[0]).method == "TreeExplainer"
    assert explain_in_audit({"wrapped": methods[0]})["wrapped"].method == "wrapped"


def test_failing_factory_does_not_stop_audit_of_other_methods():
    assert list(explain_in_audit(["shap", xaudit.wrap(lambda model: 1 / 0)])) == ["shap"]
