"""The interface of the `Explanation` that `explain` returns."""

import pickle
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
from table_fixtures import ARRAY, FOREST, FRAME

import xaudit


@pytest.fixture(scope="module")
def explanation():
    return xaudit.explain(FOREST, FRAME[10:15], background=FRAME, seed=3)


def test_explanation_records_request(explanation):
    assert explanation.output == "probability"
    assert explanation.meaning == "contribution"
    assert explanation.seed == 3
    assert explanation.reference == "150 background rows"
    np.testing.assert_array_equal(explanation.target, FOREST.predict(FRAME[10:15]))


def test_explanation_selects_rows_by_slice_index_and_mask(explanation):
    assert explanation[1:3].to_frame().index.tolist() == [11, 12]
    assert explanation[-1].prediction == explanation.prediction[-1]
    row_mask = explanation.target == "up"
    assert len(explanation[row_mask]) == sum(row_mask)


def test_explanation_converts_to_shap(explanation):
    converted = explanation.to_shap()
    expected = explanation.values[:, 2] * np.where(explanation.target == "up", 1, -1)
    np.testing.assert_array_equal(converted[:, "column 2"].values, expected)
    np.testing.assert_array_equal(converted.data, ARRAY[10:15])


def test_explanation_repr_names_class_and_features(explanation):
    assert f"class {explanation.target[0]}" in repr(explanation)
    assert "column" in repr(explanation)


def test_explanation_round_trips_through_pickle(explanation):
    restored = pickle.loads(pickle.dumps(explanation))
    np.testing.assert_array_equal(restored.values, explanation.values)


def test_explanation_is_immutable(explanation):
    with pytest.raises(ValueError, match="read-only"):
        explanation.values[0, 0] = 1
    with pytest.raises(FrozenInstanceError):
        explanation.method = "other"
    with pytest.raises(TypeError):
        explanation.settings["route"] = "other"
