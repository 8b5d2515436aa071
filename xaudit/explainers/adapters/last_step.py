"""A library's explainer on a pipeline's last step, with values for the user's features."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.errors import InputError
from xaudit.explainers.adapters import lime_adapter, shap_adapter, shapiq_adapter
from xaudit.models.base import ModelAdapter
from xaudit.results.explanation import Explanation
from xaudit.tasks.builder import build_task
from xaudit.tasks.task import ExplanationTask

if TYPE_CHECKING:
    from xaudit.models.estimators.final_estimator import FinalEstimator


def split_last_step(model: ModelAdapter) -> FinalEstimator:
    """Return the last step of the model, or raise an `InputError` that names the option."""
    from xaudit.models.estimators.final_estimator import FinalEstimator

    return FinalEstimator.from_model(model, "final_estimator=True")


def explain_last_step(
    explainer: Any,
    package: str,
    final: FinalEstimator,
    task: ExplanationTask,
    options: Mapping[str, Any],
) -> Explanation:
    """Run an explainer on the transformed rows, and sum its values over each feature's columns.

    Args:
        explainer: The library's explainer of `final.estimator`.
        package: The library's name.
        final: The last step of the task's model.
        task: The rows and targets, in the user's columns.
        options: Arguments of the explainer's call.

    Returns:
        Contributions of the task's features.
    """
    from xaudit.models.estimators.final_estimator import suggest_wrapped_model

    if package == "lime":
        return _run_lime(explainer, final, task, options)
    if package not in ("shap", "shapiq"):
        raise InputError(
            f"final_estimator=True needs an explainer from shap, shapiq or lime, but source "
            f"returned a {type(explainer).__name__} from {package}. Build it on the whole "
            "pipeline."
        )
    inputs = final.transform_inputs(task.inputs)
    with suggest_wrapped_model(task.model):
        adapter = shap_adapter if package == "shap" else shapiq_adapter
        return adapter.explain_transformed(explainer, inputs, final.aggregate_values, task, options)


@contextmanager
def suggest_final_estimator(model: ModelAdapter) -> Iterator[None]:
    """If the model is a pipeline, turn an explainer's failure into advice to use its last step."""
    try:
        yield
    except Exception as error:
        steps = getattr(model, "steps", None)
        if steps is None or steps[-1] is model.user_model:
            raise
        raise InputError(
            f"The explainer failed on the whole {type(model.user_model).__name__} "
            f"({type(error).__name__}: {error}). To build it on the last step, a "
            f"{type(steps[-1]).__name__}, pass final_estimator=True to wrap."
        ) from error


def _run_lime(
    explainer: Any, final: FinalEstimator, task: ExplanationTask, options: Mapping[str, Any]
) -> Explanation:
    """Explain a task of the last step alone, since lime calls the model on its own samples."""
    if getattr(explainer, "discretizer", None) is None:
        raise InputError(
            "final_estimator=True sums contributions, but lime without discretize_continuous gives "
            "slopes in transformed units. Discretize, or use the built-in 'lime' with binned=False."
        )
    step_task = build_task(
        final.estimator,
        final.transform_inputs(task.inputs),
        output=task.output_spec.scale,
        seed=task.seed,
        workers=task.model.config.thread_count,
    )
    step_task = step_task.with_target(task.output_indices)
    columns = lime_adapter.run_explainer(explainer, step_task, options)
    explanation = task.build_explanation(
        final.aggregate_values(np.asarray(columns.flat)),
        base_values=columns.base_values,
        reference=columns.reference,
        settings=columns.settings,
    )
    return replace(explanation, output=columns.output)
