"""Audits shared by the report tests."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from report_helpers import FAILING_METHOD, FEATURE_NAMES
from sklearn.linear_model import LogisticRegression

import xaudit


@pytest.fixture(autouse=True)
def close_figures():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def table_audit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 5)), columns=FEATURE_NAMES)
    y = np.where(X @ [3, -2, 1, 0.5, 0] > 0, "<u>up</u>", "$down$")
    methods = {
        "shap": "shap",
        FAILING_METHOD: lambda model, inputs, target: inputs.to_numpy() ** 2,
        "counterfactual": xaudit.method("counterfactual", count=1),
    }
    return xaudit.audit(
        LogisticRegression().fit(X[80:], y[80:]),
        X[:80],
        y[:80],
        train=(X[80:], y[80:]),
        methods=methods,
        groups=["<a>", "=b"] * 40,
        sample=50,
        perturbations=2,
        permutations=2,
    )


def run_fidelity_audit(model, X, **options):
    return xaudit.audit(model, X, methods=["shap"], checks=["fidelity"], rosenfeld=False, **options)


@pytest.fixture(scope="session")
def audits_by_kind():
    """Audits of models that add an input's first region and subtract its last, by data kind."""
    rng = np.random.default_rng(0)
    images = rng.random((6, 1, 8, 8))
    series = rng.random((6, 2, 12))
    images[0] = 1
    series[0] = 1
    texts = ["good <b>$x$</b>  =sum, bad", "good", "so so", "bad day", "good good", "a day"]

    def predict_sentiment(inputs):
        return np.array([text.count("good") - text.count("bad") for text in inputs], float)

    return {
        "image": run_fidelity_audit(
            lambda x: (x[:, 0, :4, :4] - x[:, 0, 4:, 4:]).sum(axis=(1, 2)),
            images,
            features=xaudit.Images("patches", size=4),
        ),
        "series": run_fidelity_audit(
            lambda x: (x[:, 0, :4] - x[:, 1, 8:]).sum(axis=1), series, features=xaudit.Series(4)
        ),
        "text": run_fidelity_audit(predict_sentiment, texts),
    }
