"""A numeric table with 12 columns, and models of it."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.ensemble import RandomForestClassifier

ARRAY = np.random.default_rng(0).normal(size=(150, 12))
FRAME = pd.DataFrame(ARRAY, columns=[f"column {index}" for index in range(12)])
Y = ARRAY[:, 0] * ARRAY[:, 1] + ARRAY[:, 2]
FOREST = RandomForestClassifier(5, random_state=0).fit(FRAME, np.where(Y > 0, "up", "down"))
MODEL_AGNOSTIC_METHODS = [
    ("shap", {}),
    ("lime", {}),
    ("lime", {"binned": False}),
    ("kernel_shap", {"samples": 50}),
]


def predict_nonlinear(inputs):
    """Return one score per row of a table in any container, shape (row_count,)."""
    array = inputs.toarray() if sparse.issparse(inputs) else np.asarray(inputs)
    return np.tanh(array[:, 0] * array[:, 1] * array[:, 3]) + array[:, 2]
