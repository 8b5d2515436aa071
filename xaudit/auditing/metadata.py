"""The description of the audited model and data, which the report's first screen shows."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict
from datetime import date
from typing import Any

import numpy as np

from xaudit.auditing.checks.fidelity.tolerances import get_tolerances
from xaudit.auditing.rosenfeld_scoring import AucScorer
from xaudit.errors import NotApplicableError
from xaudit.models.base import ModelAdapter
from xaudit.models.retraining import Retrainer
from xaudit.results.explanation import Explanation
from xaudit.surrogates.performance import Predictions, find_held_out_rows, normalize_labels
from xaudit.tasks.task import ExplanationTask


def collect_metadata(
    task: ExplanationTask, labels: np.ndarray | None, retrainer: Retrainer | None
) -> dict[str, Any]:
    """Describe the model, its performance and the data. `docs/results.md` lists the keys.

    Args:
        task: The model and all rows of X.
        labels: The user's labels of X, if any.
        retrainer: Holds the training rows, if any.
    """
    class_labels = task.output_spec.class_labels
    has_fixed_features = task.lengths is None
    return {
        "date": date.today().isoformat(),
        "steps": _list_steps(task.model),
        "classes": None if class_labels is None else class_labels.tolist(),
        "scale": task.output_spec.describe_scale(),
        "data_kind": task.codec.kind,
        "row_count": len(task.inputs),
        "feature_count": int(task.feature_count) if has_fixed_features else None,
        "training_row_count": None if retrainer is None else len(retrainer.inputs),
        "performance": None if labels is None else _measure_performance(task, labels, retrainer),
    }


def collect_tolerances(explanations: Mapping[str, Explanation]) -> dict[str, dict[str, float]]:
    """Return the limits behind `feature_scores` and `row_scores`, by method label."""
    return {
        label: asdict(
            get_tolerances(explanation.meaning, explanation.data_kind, explanation.layout)
        )
        for label, explanation in explanations.items()
        if explanation.kind == "attribution"
    }


def _list_steps(model: ModelAdapter) -> list[str]:
    from xaudit.models.estimators.adapter import EstimatorAdapter

    if isinstance(model, EstimatorAdapter):
        return list(map(_describe_step, model.steps))
    return [str(getattr(model.user_model, "__name__", type(model.user_model).__name__))]


def _describe_step(step: object) -> str:
    """Return the step's class name, followed by those of the estimators that it composes."""
    attributes = getattr(step, "__dict__", {})
    children = [
        entry[1]
        for name in ("steps", "transformers", "transformer_list", "estimators")
        if isinstance(entries := attributes.get(name), list)
        for entry in entries
        if isinstance(entry, tuple)
    ]
    if "estimator" in attributes and "estimator" in inspect.signature(type(step)).parameters:
        children.append(attributes["estimator"])  # a forest has the attribute, but no parameter
    names = dict.fromkeys(_describe_step(child) for child in children if hasattr(child, "fit"))
    if names and "steps" in attributes:  # a nested pipeline
        return " → ".join(names)
    return type(step).__name__ + (f" ({', '.join(names)})" if names else "")


def _measure_performance(
    task: ExplanationTask, labels: np.ndarray, retrainer: Retrainer | None
) -> dict[str, Any] | None:
    """Score the model on X, without training rows unless there are no others."""
    model = task.model
    try:
        labels = normalize_labels(model, labels)
    except NotApplicableError:
        return None
    row_kind = "labeled"
    row_indices = np.arange(len(labels))
    if retrainer is not None and task.codec.kind == "table":
        is_held_out = find_held_out_rows(task.inputs, retrainer.inputs)
        row_kind = "held-out" if is_held_out.any() else "training"
        if is_held_out.any():
            row_indices = np.flatnonzero(is_held_out)
    predictions = _get_predictions(task).select_rows(row_indices)
    labels = labels[row_indices]
    if predictions.classes is None:
        mean_squared_error = np.mean((predictions.labels - labels) ** 2)
        scores = {
            "r2": 1 - mean_squared_error / (labels.var() or np.nan),
            "root_mean_squared_error": np.sqrt(mean_squared_error),
        }
    else:
        scorer = AucScorer(model)
        scores = {
            scorer.name: scorer(predictions, task.inputs, labels),
            "accuracy": np.mean(predictions.labels == labels),
        }
    return {
        "scores": {name: float(score) for name, score in scores.items() if np.isfinite(score)},
        "row_count": len(labels),
        "row_kind": row_kind,
    }


def _get_predictions(task: ExplanationTask) -> Predictions:
    """Reuse the task's outputs, unless they are a regression's margins."""
    output_spec = task.output_spec
    if output_spec.is_regression and output_spec.scale == "margin":
        return Predictions.from_model(task.model, task.inputs)
    class_indices = task.model.predict_class_indices(task.inputs, task.outputs)
    return Predictions(
        task.outputs, class_indices, output_spec.class_labels, output_spec.is_probability
    )
