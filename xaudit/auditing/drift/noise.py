"""Each feature's refit noise, from the bootstrap models that Rosenfeld's S has already trained."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.auditing.config import AuditConfig
from xaudit.auditing.drift.pairing import MIN_ROWS, compute_feature_scales
from xaudit.auditing.looks import Look, get_look_case, get_look_rows
from xaudit.auditing.scheduler import MethodResult
from xaudit.metrics.bootstraps import explain_bootstraps, has_retrained_models
from xaudit.models.base import ModelAdapter
from xaudit.results.audit import REFIT_NOISE_COLUMNS
from xaudit.results.explanation import Explanation
from xaudit.results.targets import is_antisymmetric
from xaudit.tasks.task import ExplanationTask

_MIN_REFIT_COUNT = 5
_MAX_PREDICTED_ROWS = 500
_ADDITIVITY_TOLERANCE = 0.1  # of the standard deviation of the scores


def build_noise_table(
    results: Mapping[str, MethodResult],
    explanations: Mapping[str, Explanation],
    instabilities: pd.Series,
    config: AuditConfig,
) -> pd.DataFrame:
    """Build `AuditResult.refit_noise`, without training or explaining again.

    Args:
        results: Each method's result, by label.
        explanations: The finalized explanations, by label.
        instabilities: Rosenfeld's S by label; NaN where it wasn't measured.
        config: The audit's configuration.
    """
    records = []
    for label in instabilities.dropna().index:
        case, explanation = results[label].case, explanations[label]
        assert case is not None and config.rosenfeld is not None
        is_table_attribution = (explanation.data_kind, explanation.kind) == ("table", "attribution")
        options = config.rosenfeld.bootstrap_options
        if not is_table_attribution or options["bootstraps"] < _MIN_REFIT_COUNT:
            continue
        look = results[label].looks.get("stability", Look())
        look_case = get_look_case(case, look)
        tasks, row_indices, values = explain_bootstraps(
            look_case, options["bootstraps"], options["retrain"]
        )
        if has_retrained_models(tasks, look_case.context) and len(row_indices) >= MIN_ROWS:
            rows = explanation[get_look_rows(case.context, look)[row_indices]]
            models = [task.model for task in tasks]
            with suppress(Exception):  # a refit may reject a category that its sample lacks
                values = _align_rows(values * compute_feature_scales(explanation), rows)
                columns = (
                    *_measure_value_noise(values),
                    _measure_output_noise(case.context.task, explanation, models),
                )
                records += [
                    (label, *record)
                    for record in zip(explanation.feature_names, *columns, strict=True)
                ]
    return pd.DataFrame(records, columns=REFIT_NOISE_COLUMNS)


def _measure_value_noise(values: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Split the noise of (refit_count, row_count, feature_count) values into scale and shape."""
    directions = _normalize_columns(values.mean(axis=0))
    scale_variances = (values * directions).mean(axis=1).var(axis=0, ddof=1)
    total_variances = values.var(axis=0, ddof=1).mean(axis=0)
    return np.sqrt(scale_variances), np.sqrt((total_variances - scale_variances).clip(min=0))


def _measure_output_noise(
    task: ExplanationTask, explanation: Explanation, models: list[ModelAdapter]
) -> FloatArray:
    """Return the deviation of the refits' scores along each feature's values: (feature_count,).

    It takes only predictions, so it can use far more rows than the refits were explained on. It is
    NaN for values that don't add up to the score, and for a feature without an effect.
    """
    row_count = len(explanation)
    row_indices = np.linspace(0, row_count - 1, min(row_count, _MAX_PREDICTED_ROWS), dtype=int)
    explanation = explanation[row_indices]
    values = _align_rows(explanation.flat, explanation)
    scores = task.select_rows(row_indices).prediction
    if explanation.meaning != "contribution" or not _sums_to_scores(explanation, scores):
        return np.full(values.shape[1], np.nan)
    refit_scores = np.array(
        [task.select_rows(row_indices, model=model).prediction for model in models]
    )
    refit_scores = _align_rows((refit_scores - scores)[..., None], explanation)
    deviations = (refit_scores * _normalize_columns(values)).mean(axis=1).std(axis=0, ddof=1)
    return np.where(values.any(axis=0), deviations, np.nan)


def _sums_to_scores(explanation: Explanation, scores: FloatArray) -> bool:
    """Return whether the values sum to the (row_count,) scores minus a constant per target."""
    sums = explanation.flat.sum(axis=1)
    residuals = pd.Series(scores - sums).groupby(_get_target_ids(explanation)).std(ddof=0)
    return bool(residuals.max() < _ADDITIVITY_TOLERANCE * sums.std())


def _get_target_ids(explanation: Explanation) -> IntArray:
    targets = np.zeros(len(explanation)) if explanation.target is None else explanation.target
    return pd.factorize(targets)[0]


def _align_rows(values: FloatArray, explanation: Explanation) -> FloatArray:
    """Center contributions of shape (..., row_count, column_count), as a comparison does."""
    if explanation.meaning != "contribution":
        return values
    target_ids = _get_target_ids(explanation)
    values = values.astype(float)
    if is_antisymmetric(explanation):
        values[..., target_ids == 1, :] *= -1
        target_ids[:] = 0
    for target_id in np.unique(target_ids):
        is_selected = target_ids == target_id
        values[..., is_selected, :] -= values[..., is_selected, :].mean(axis=-2, keepdims=True)
    return values


def _normalize_columns(values: FloatArray) -> FloatArray:
    return safe_divide(values, np.sqrt((values**2).mean(axis=0)), 0)
