"""Inputs and assertions shared by the tests of processes, resuming and limits."""

import numpy as np
import pandas as pd

INPUTS = np.random.default_rng(0).normal(size=(30, 4))
FAST_OPTIONS = {"permutations": 2, "perturbations": 2, "rosenfeld": False, "progress": False}


def assert_audits_equal(actual, expected):
    pd.testing.assert_frame_equal(actual.verdicts, expected.verdicts)
    pd.testing.assert_frame_equal(actual.scores, expected.scores, rtol=1e-9)
    for label, explanation in actual.explanations.items():
        expected_values = expected.explanations[label].values
        np.testing.assert_allclose(explanation.values, expected_values, atol=1e-12)
