"""Oracles and data that the counterfactual and recourse tests share."""

import numpy as np
import pandas as pd
from sklearn.linear_model import LinearRegression

CAUSAL_GRAPH = {"b": ["a"], "c": ["a", "b"]}
CAUSAL_MODEL = {"graph": CAUSAL_GRAPH, "equations": {"b": {"a": 0.8}, "c": {"a": 0.3, "b": 0.5}}}
TOTAL_EFFECTS = np.array([[1, 0.8, 0.7], [0, 1, 0.5], [0, 0, 1]])
CAUSAL_DATA = pd.DataFrame(
    np.random.default_rng(0).normal(size=(2000, 3)) @ TOTAL_EFFECTS, columns=list("abc")
)


def make_recourse_problem(weights):
    """Return a linear model of CAUSAL_DATA and six inputs with outputs between -1 and -0.2."""
    outputs = CAUSAL_DATA @ weights
    model = LinearRegression().fit(CAUSAL_DATA, outputs)
    return model, CAUSAL_DATA[outputs.between(-1, -0.2)][:6]


def stack_counterfactuals(explanation):
    """Return all counterfactuals as a frame, and an aligned frame of their original inputs."""
    counts = [len(is_valid) for is_valid in explanation.valid]
    row_indices = np.repeat(np.arange(len(explanation)), counts)
    originals = explanation.data.iloc[row_indices].reset_index(drop=True)
    return pd.concat(explanation.counterfactuals, ignore_index=True), originals
