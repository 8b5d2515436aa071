"""A user's code that changes the model, and scikit-learn's configuration in workers."""

from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
import sklearn
from audit_helpers import MODEL, TRAIN, X, explain_exactly, pivot_verdicts
from helpers import train_mlp
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xaudit

OPTIONS = {"train": TRAIN, "permutations": 2, "perturbations": 2, "progress": False}


def explain_and_scale_weights(model, inputs, target):
    values = explain_exactly(model, inputs, target)
    model.coef_ *= 1.01
    return values


def test_method_that_changes_model_is_named_and_others_are_not_judged_on_the_change():
    methods = {"before": explain_exactly, "mutating": explain_and_scale_weights}
    methods |= {"after": explain_exactly, "shap": "shap"}
    result = xaudit.audit(deepcopy(MODEL), X[:20], methods=methods, **OPTIONS)
    verdicts = result.verdicts.set_index("method")
    affected = verdicts.loc[["mutating", "after"]]
    assert set(affected.verdict) == {"not_run"}
    assert affected.reason.str.contains("'mutating' changed the model").all()
    assert any("'mutating' changed the model" in note for note in result.notes)
    assert list(verdicts.index.unique()) == list(methods)

    methods |= {"mutating": explain_exactly}
    expected = xaudit.audit(MODEL, X[:20], methods=methods, **OPTIONS).verdicts.set_index("method")
    pd.testing.assert_frame_equal(
        verdicts.loc[["before", "shap"]], expected.loc[["before", "shap"]]
    )


@pytest.mark.parametrize("changes_original", [True, False])
def test_change_in_a_later_call_or_to_a_retrained_model_revokes_every_pass(changes_original):
    original = deepcopy(MODEL)

    def explain(model, inputs, target):
        if model is not original and not changes_original:
            model.coef_[:] = 0
        if model is original and changes_original and not np.array_equal(inputs, X[:20]):
            model.intercept_[0] += 1
        return explain_exactly(model, inputs, target)

    result = xaudit.audit(original, X[:20], methods=[explain], **OPTIONS)
    assert set(result.verdicts.verdict) == {"not_run"}


def test_explain_refuses_method_that_changes_model_even_if_it_raises():
    def change_and_raise(model, inputs, target):
        del model.coef_
        raise RuntimeError("planted failure")

    for method in (explain_and_scale_weights, change_and_raise):
        with pytest.raises(xaudit.InputError, match=f"'{method.__name__}' changed the model"):
            xaudit.explain(deepcopy(MODEL), X, method)


def test_method_that_restores_model_is_accepted():
    def explain(model, inputs, target):
        model.coef_ *= 2
        values = explain_exactly(model, inputs, target)
        model.coef_ /= 2
        return values

    assert len(xaudit.explain(deepcopy(MODEL), X, explain)) == len(X)


def test_fit_function_that_refits_audited_model_is_named():
    model = deepcopy(MODEL)
    options = OPTIONS | {"fit": lambda inputs, labels, seed: deepcopy(model.fit(inputs, labels))}
    result = xaudit.audit(model, X[:20], methods="shap", **options)
    assert set(result.verdicts.verdict) == {"not_run"}
    assert "fit function changed the model" in result.verdicts.reason[0]


def test_backward_hook_left_on_module_is_a_change_but_forward_recorder_is_not():
    module = train_mlp(*TRAIN, 3, steps=5).eval()

    def record_activations(model, inputs, target):
        model[1].register_forward_hook(lambda *_: None)
        return inputs

    def clamp_gradients(model, inputs, target):
        model[1].register_full_backward_hook(lambda _, gradients, __: (gradients[0].relu(),))
        return inputs

    xaudit.explain(module, X, record_activations)
    with pytest.raises(xaudit.InputError, match="its gradients differ"):
        xaudit.explain(module, X, clamp_gradients)


def test_worker_processes_get_sklearn_config_and_report_a_change():
    def explain_if_configured(model, inputs, target):
        assert sklearn.get_config()["transform_output"] == "pandas"
        return inputs * model.coef_[target]

    def change_model(model, inputs, target):
        model.coef_ = model.coef_ * 2
        return inputs

    methods = {"configured": explain_if_configured, "mutating": change_model, "after": change_model}
    options = {"checks": "fidelity", "rosenfeld": False, "progress": False, "processes": 2}
    with sklearn.config_context(transform_output="pandas"):
        result = xaudit.audit(deepcopy(MODEL), X[:20], methods=methods, **options)
    reasons = result.verdicts.set_index("method").reason
    assert pivot_verdicts(result).fidelity["configured"] != "not_run"
    assert reasons[["mutating", "after"]].str.contains("'mutating' changed the model").all()


def test_worker_threads_get_sklearn_config():
    table = pd.DataFrame(TRAIN[0][:, :4], columns=list("abcd"))
    selector = make_column_transformer(("passthrough", ["a", "b"]))  # it needs a frame
    options = OPTIONS | {"train": (table, TRAIN[1]), "methods": "shap", "rosenfeld": False}
    with sklearn.config_context(transform_output="pandas"):
        model = make_pipeline(StandardScaler(), selector, LogisticRegression()).fit(table, TRAIN[1])
        serial, threaded = (
            xaudit.audit(model, table[:20], workers=workers, **options) for workers in (1, 2)
        )
    assert "not_run" not in set(pivot_verdicts(threaded).data_randomization)
    pd.testing.assert_frame_equal(threaded.verdicts, serial.verdicts)


@pytest.mark.parametrize("library_name", ["xgboost", "lightgbm", "catboost"])
def test_pipeline_ending_in_booster_runs_under_metadata_routing(library_name):
    library = pytest.importorskip(library_name)
    booster = {
        "xgboost": lambda: library.XGBClassifier(n_estimators=5),
        "lightgbm": lambda: library.LGBMClassifier(n_estimators=5, verbose=-1),
        "catboost": lambda: library.CatBoostClassifier(
            5, 0.5, 2, verbose=False, allow_writing_files=False, thread_count=1
        ),
    }[library_name]()
    model = make_pipeline(StandardScaler(), booster).fit(*TRAIN)
    options = OPTIONS | {"methods": "shap", "rosenfeld": False, "checks": "data_randomization"}
    expected = xaudit.audit(model, X[:10], workers=2, **options)
    with sklearn.config_context(enable_metadata_routing=True):
        actual = xaudit.audit(model, X[:10], workers=2, **options)
    assert actual.verdicts.verdict[0] != "not_run"
    pd.testing.assert_frame_equal(actual.verdicts, expected.verdicts)
