"""Detection of the rows that were not used in training."""

import numpy as np

from xaudit.surrogates.performance import find_held_out_rows


def test_find_held_out_rows_keeps_chance_duplicates_of_binary_rows():
    inputs = (np.random.default_rng(0).uniform(-1, 1, (2400, 5)) > 0).astype(float)
    assert find_held_out_rows(inputs[300:], inputs[:300]).all()
