"""Every predictor gives its own predictions and brute-force Shapley values, or is refused."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import compute_brute_force_shapley
from predictor_cases import CASES, SCORE

import xaudit
from xaudit.models.capabilities import Randomizable
from xaudit.tasks.builder import build_task

pytestmark = pytest.mark.filterwarnings("ignore")  # tiny fits don't converge

ROW_INDICES = np.argsort(SCORE)[[2, 30, 57]]
BACKGROUND_ROW_COUNT = 8


@cache
def read_documented_refusals():
    """Return the quoted cause of each model in the manual's table of refused models."""
    text = Path(__file__, "../../../docs/data-and-models.md").resolve().read_text(encoding="utf-8")
    section = text.partition("### Refused models")[2].partition("\n#")[0]
    rows = re.findall(r'^\| (.+?) \| "(.+?)"', section, flags=re.MULTILINE)
    return {name: cause for names, cause in rows for name in re.findall(r"`(.+?)`", names)}


def predict_columns(case, scale, table):
    """Call the model's own method, giving one column per class, label or target."""
    outputs = case.methods[scale](table)
    if isinstance(outputs, list):  # one array of class probabilities per label
        outputs = np.column_stack([array[:, 1] for array in outputs])
    outputs = np.asarray(outputs, dtype=float).reshape(len(table), -1)
    if case.classes is not None and len(case.classes) == 2 and outputs.shape[1] == 1:
        return np.hstack([(scale == "probability") - outputs, outputs])
    return outputs


def assert_explanation_matches_model(case, scale):
    rows = case.table.iloc[ROW_INDICES]
    background = case.table[:BACKGROUND_ROW_COUNT]
    outputs = predict_columns(case, scale, rows)
    output_indices = np.full(len(rows), outputs.shape[1] - 1)
    has_several_targets = case.classes is None and outputs.shape[1] > 1
    target = output_indices[0] if has_several_targets else None
    output = None if scale == next(iter(case.methods)) else scale
    explanation = xaudit.explain(
        case.model, rows, "shap", background=background, output=output, target=target
    )
    if case.classes is not None:
        expected_classes = case.classes[outputs.argmax(axis=1)]
        if case.predict_classes is not None:
            expected_classes = np.ravel(case.predict_classes(rows))
        np.testing.assert_array_equal(explanation.target, expected_classes)
        output_indices = np.searchsorted(case.classes, expected_classes)
    tolerance = 1e-5 * np.abs(outputs).max() + 1e-9
    expected_predictions = outputs[np.arange(len(rows)), output_indices]
    np.testing.assert_allclose(explanation.prediction, expected_predictions, atol=tolerance)
    for row_index in (0, 2) if case.classes is not None else (2,):  # of the two extreme classes
        expected = compute_brute_force_shapley(
            lambda table, index=output_indices[row_index]: predict_columns(case, scale, table)[
                :, index
            ],
            rows.iloc[[row_index]],
            background,
        )
        np.testing.assert_allclose(explanation.values[row_index], expected, atol=tolerance)
    totals = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(totals, expected_predictions, atol=tolerance)


def assert_randomization_changes_outputs(task):
    if task.model.supports(Randomizable):
        clone = task.model.randomize_layers(task.model.get_layer_names(), 0, True)
        assert not np.allclose(task.model.adapt_clone(clone).predict(task.inputs), task.outputs)


@pytest.mark.parametrize(
    ("subject", "label_kind", "fit_case"),
    [pytest.param(subject, kind, fit, id=f"{subject}, {kind}") for subject, kind, fit in CASES],
)
def test_predictor_matches_brute_force_or_is_refused_as_documented(subject, label_kind, fit_case):
    case = fit_case()
    refusals = read_documented_refusals()
    if cause := refusals.get(subject) or refusals.get(label_kind):
        with pytest.raises(xaudit.InputError, match=re.escape(cause)):
            xaudit.explain(case.model, case.table, "shap")
        return
    assert case.methods, "expected a model without predictions to be documented as refused"
    for scale in case.methods:
        assert_explanation_matches_model(case, scale)
    task = build_task(case.model, case.table)
    assert (task.output_spec.task == "multilabel") == (label_kind == "multilabel")
    assert_randomization_changes_outputs(task)


def test_documented_refusals_are_all_tested():
    assert set(read_documented_refusals()) <= {name for case in CASES for name in case[:2]}
    assert read_documented_refusals()
