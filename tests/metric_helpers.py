"""A linear model and small inputs on which metrics have closed forms."""

import numpy as np

WEIGHTS = np.array([3.0, 2.0, 1.0])
ONES = np.ones((1, 3))
ZEROS = np.zeros((1, 3))
BACKGROUND = np.random.default_rng(0).normal(size=(200, 3))


def predict_linear(x):
    return x @ WEIGHTS
