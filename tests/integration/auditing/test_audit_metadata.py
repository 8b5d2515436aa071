"""`AuditResult.metadata` against scikit-learn's scores."""

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xaudit

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(size=(160, 3)), columns=["a", "b", "c"])
Y = X.a - X.b + RNG.normal(size=160)
OPTIONS = {"methods": "shap", "checks": "sparsity", "rosenfeld": False, "sample": 10}


def test_metadata_scores_classifier_on_held_out_rows_and_survives_saving(tmp_path):
    y = np.where(Y > 0, "up", "down")
    model = make_pipeline(
        make_column_transformer((StandardScaler(), ["a"]), remainder="passthrough"),
        CalibratedClassifierCV(LogisticRegression(), cv=2),
    ).fit(X[60:], y[60:])
    xaudit.audit(model, X[:90], y[:90], train=(X[60:], y[60:]), **OPTIONS).save(tmp_path)
    metadata = xaudit.load(tmp_path).metadata
    assert metadata["steps"] == [
        "ColumnTransformer (StandardScaler)",
        "CalibratedClassifierCV (LogisticRegression)",
    ]
    assert metadata["classes"] == ["down", "up"]
    assert (metadata["row_count"], metadata["training_row_count"]) == (90, 100)
    performance = metadata["performance"]
    assert (performance["row_count"], performance["row_kind"]) == (60, "held-out")
    assert dict(performance["scores"]) == pytest.approx(
        {
            "roc_auc": roc_auc_score(y[:60], model.predict_proba(X[:60])[:, 1]),
            "accuracy": model.score(X[:60], y[:60]),
        }
    )


def test_metadata_identifies_regression_scores_on_training_rows():
    model = LinearRegression().fit(X, Y)
    performance = xaudit.audit(model, X, Y, train=(X, Y), **OPTIONS).metadata["performance"]
    assert performance["row_kind"] == "training"
    assert performance["scores"] == pytest.approx(
        {
            "r2": r2_score(Y, model.predict(X)),
            "root_mean_squared_error": root_mean_squared_error(Y, model.predict(X)),
        }
    )
