"""The paired interval of the difference in score between two predictors."""

import numpy as np
import pytest

from xaudit.auditing.rosenfeld import difference  # pytest would try to collect an imported TestSet
from xaudit.surrogates.performance import Predictions, Scorer
from xaudit.tasks.builder import build_task

X = np.random.default_rng(0).uniform(-1, 1, (100, 5))


@pytest.mark.parametrize("scorer_name", ["accuracy", "r2"])
def test_gap_interval_covers_true_gap_at_nominal_rate(scorer_name):
    rng = np.random.default_rng(0)
    classes = None if scorer_name == "r2" else np.arange(2)
    scorer = Scorer(scorer_name, build_task(lambda x: x[:, 0], X).model)
    is_covered = []
    for _ in range(200):
        if scorer_name == "r2":
            true_gap = 0.5**2 - 0.3**2
            y = rng.normal(size=100)
            output_pair = [(y + rng.normal(0, noise, 100))[:, None] for noise in (0.3, 0.5)]
        else:
            true_gap = 0.04
            y = rng.integers(2, size=100)
            uniform_samples = rng.random(100)
            output_pair = [np.eye(2)[y ^ (uniform_samples < rate)] for rate in (0.05, 0.09)]
        model_predictions, challenger_predictions = (
            Predictions(outputs, outputs.argmax(axis=1), classes, are_probabilities=True)
            for outputs in output_pair
        )
        test_set = difference.TestSet(scorer, X, y, model_predictions, seed=0)
        interval = test_set.compute_gap_interval(challenger_predictions)
        is_covered.append(interval.low <= true_gap <= interval.high)
    assert 0.92 <= np.mean(is_covered) < 1
