"""`xaudit.measure`: one metric by name, repeating the explanation's method where needed."""

from typing import Any

from xaudit.arrays import FloatArray
from xaudit.explainers.provenance import find_explainer
from xaudit.metrics.registry import METRICS_AND_CURVES
from xaudit.results.explanation import Explanation


def measure(metric: str, explanation: Any, model: Any = None, **options: Any) -> FloatArray:
    """Score an explanation with one metric, explaining again with the method that made it.

    That method is known for a result of `explain` or `audit`. After saving or pickling, only a
    registered method is known, and any other must be passed as `explain=xaudit.method(...)`.

    Args:
        metric: The name of a metric or a curve.
        explanation: An `Explanation`, or values of shape (row_count, feature_count).
        model: The explained model; for an agreement metric, the other explanation.
        options: As for calling `xaudit.metrics.<metric>`.

    Returns:
        Scores of shape (row_count,), (row_count, repeat_count) or, for a curve,
        (row_count, step_count).
    """
    registered_metric = METRICS_AND_CURVES.resolve(metric)
    has_model = model is not None and not registered_metric.is_comparison
    explainer = None
    if isinstance(explanation, Explanation) and has_model and "explain" not in options:
        explainer = find_explainer(explanation)
    return registered_metric.evaluate_standalone(explanation, model, options, explainer)
