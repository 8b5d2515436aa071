"""Calls are reproducible and leave arguments and process-wide state unchanged."""

import pickle
import random
import sys
import warnings

import numpy as np
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from table_fixtures import ARRAY, MODEL_AGNOSTIC_METHODS, Y, predict_nonlinear

import xaudit


@pytest.mark.parametrize(("method", "options"), MODEL_AGNOSTIC_METHODS)
def test_values_depend_on_seed_but_not_on_batch_or_workers(method, options):
    def compute_values(inputs, **overrides):
        arguments = {"background": ARRAY, **options, **overrides}
        return xaudit.explain(predict_nonlinear, inputs, method, **arguments).values

    expected = compute_values(ARRAY[:40], workers=1)
    np.testing.assert_array_equal(compute_values(ARRAY[:40], workers=3), expected)
    np.testing.assert_allclose(compute_values(ARRAY[37:38]), expected[37:38], atol=1e-9)
    assert not np.array_equal(compute_values(ARRAY[:1], seed=1), expected[:1])


def test_audit_does_not_mutate_arguments_or_global_state():
    torch = pytest.importorskip("torch")
    X, score = make_mixed_table(120)
    model = make_encoding_pipeline(LogisticRegression()).fit(X, score > 0)

    def serialize_state():
        rng_states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
        return pickle.dumps((rng_states, model, torch.get_num_threads())), X.to_csv()

    def explain_with_side_effects(model, inputs, target):
        inputs["debt"] = torch.rand(1).item() + random.random()
        return np.random.normal(size=inputs.shape)

    model.predict(X)
    initial_state = serialize_state()
    xaudit.audit(
        model,
        X[:6],
        train=(X, score > 0),
        methods=["shap", "lime", "kernel_shap", explain_with_side_effects],
        permutations=2,
        perturbations=1,
    )
    assert serialize_state() == initial_state


def test_worker_threads_do_not_modify_warning_filters(recwarn):
    forest = RandomForestClassifier(50, random_state=0).fit(ARRAY, Y > 0)
    initial_filters = warnings.filters[:]
    switch_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)  # Frequent thread switches make a race condition almost certain.
    try:
        xaudit.explain(
            forest,
            ARRAY[:4],
            background=ARRAY[:20],
            exact=False,
            workers=4,
            memory_mb=0.05,
            samples=32,
        )
    finally:
        sys.setswitchinterval(switch_interval)
    assert warnings.filters == initial_filters
    assert not recwarn
