"""Values stored by earlier releases load in their current form."""

from dataclasses import replace
from pathlib import Path

import numpy as np

import xaudit


def predict_sum(inputs):
    return inputs.sum(axis=1)


def test_default_background_described_in_words_loads_as_row_count(tmp_path):
    explanation = xaudit.explain(predict_sum, np.random.default_rng(0).normal(size=(25, 3)))
    replace(explanation, settings={"background": "the 25 rows explained"}).save(tmp_path)
    loaded = xaudit.load(tmp_path)
    assert dict(loaded.settings) == {"background": "X", "background_rows": 25}
    assert xaudit.metrics.completeness(loaded, predict_sum).all()


def test_first_release_explanation_without_classes_loads_as_regression():
    directory = Path(__file__).parents[2] / "saved" / "0.1.0"
    assert xaudit.load(directory / "table").task == "regression"
    assert xaudit.load(directory / "least_core").task is None
