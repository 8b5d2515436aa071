"""The test that contributions add up to an output, which identifies their scale and class."""

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.results.explanation import Explanation

MAX_RELATIVE_SUM_ERROR = 1e-4  # of a sum of single-precision values


def sums_to_scores(explanation: Explanation, scores: FloatArray) -> bool:
    """Return whether each row's values and base value add up to its score, up to rounding."""
    base_values = np.asarray(explanation.base_values)
    totals = base_values + explanation.flat.sum(axis=1)
    magnitudes = np.abs(base_values) + np.abs(explanation.flat).sum(axis=1)
    tolerances = MAX_RELATIVE_SUM_ERROR * np.maximum(magnitudes, magnitudes.mean())
    return bool((np.abs(totals - scores) <= tolerances).all())
