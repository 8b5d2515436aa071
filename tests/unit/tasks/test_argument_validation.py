"""Errors for invalid arguments of `explain` and `audit`."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline
from lightgbm import LGBMRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from table_fixtures import ARRAY, FOREST, FRAME, Y, predict_nonlinear

import xaudit


@pytest.mark.parametrize("entry_point", [xaudit.explain, xaudit.audit])
@pytest.mark.parametrize(
    ("model", "X", "options", "message"),
    [
        (FOREST, FRAME[:0], {}, "empty"),
        (FOREST, [], {}, "empty"),
        (FOREST, None, {}, "table of rows"),
        (FOREST, FRAME.drop(columns="column 3"), {}, "missing the columns 'column 3'"),
        (FOREST, FRAME.iloc[:, [*range(12), 4]], {}, "duplicate columns: 'column 4'"),
        (FOREST, ARRAY[:, :5], {}, "5 columns"),
        (FOREST, FRAME.astype({"column 1": str}), {"background": FRAME}, "'column 1' holds"),
        (FOREST, FRAME, {"target": "sideways"}, "Unknown class 'sideways'"),
        (FOREST, FRAME, {"target": ["up"] * 3}, "target has shape"),
        (FOREST, FRAME, {"output": "raw"}, "no 'raw' output"),
        (FOREST, FRAME, {"method": "lyme"}, "Did you mean 'lime'"),
        (FOREST, FRAME, {"method": "deeplift"}, "needs gradients"),
        (FOREST, FRAME, {"features": {"g": ["nope"]}}, "Unknown column 'nope'"),
        (FOREST, FRAME, {"seed": -1}, "seed"),
        (LinearRegression(), FRAME, {}, "not fitted"),
        (make_encoding_pipeline(LGBMRegressor()), FRAME, {}, "not fitted"),
        ("model.pkl", FRAME, {}, "isn't a model"),
        (lambda x: np.full(len(x), np.nan), ARRAY, {}, "NaN"),
        (lambda x: np.zeros(3), ARRAY, {}, r"shape \(3,\)"),
        (lambda x: np.zeros((len(x), 2, 2)), ARRAY, {}, "shape"),
        (FOREST.predict, FRAME, {}, "not labels"),
        (predict_nonlinear, ARRAY, {"target": 1}, "regression"),
    ],
)
def test_invalid_argument_error_names_cause(entry_point, model, X, options, message):
    if entry_point is xaudit.audit and "method" in options:
        options = {"methods": [options["method"]]}
    with pytest.raises(xaudit.InputError, match=message):
        entry_point(model, X, **options)


def test_explain_requires_background_for_single_row():
    with pytest.raises(xaudit.InputError, match="background="):
        xaudit.explain(FOREST, FRAME[:1])


def test_unknown_method_option_error_suggests_closest_name():
    with pytest.raises(xaudit.InputError, match="Did you mean 'samples'"):
        xaudit.explain(FOREST, FRAME, "lime", num_samples=5)


def test_audit_rejects_labels_whose_index_order_differs_from_inputs():
    labels = pd.Series((Y > 0).astype(int))
    model = LogisticRegression().fit(ARRAY, labels)
    with pytest.raises(xaudit.InputError, match="y has its rows in another order"):
        xaudit.audit(model, pd.DataFrame(ARRAY), labels[::-1])
