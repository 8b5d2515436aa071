"""`xaudit.compute_reason_codes`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray
from xaudit.auditing.config import adopt_configured_scale, restrict_precomputed
from xaudit.auditing.reasons.estimation import compute_contributions, estimate_ranking
from xaudit.auditing.reasons.ranks import ReasonRanking
from xaudit.auditing.reasons.survival import fit_bootstrap_models, measure_survival
from xaudit.auditing.reasons.table import build_reason_table
from xaudit.data.containers import check_row_order
from xaudit.errors import InputError
from xaudit.execution.progress import track_progress
from xaudit.explainers.api import resolve_explainer
from xaudit.explainers.registry import Explainer
from xaudit.models.base import DEFAULT_MEMORY_MB
from xaudit.results.explanation import OutputScale, PredictionTask
from xaudit.tasks.builder import build_task
from xaudit.tasks.datasets import read_dataset_arguments
from xaudit.tasks.labels import build_retrainer
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer


def compute_reason_codes(
    model: Any,
    X: Any,
    method: Any = "shap",
    *,
    background: Any = None,
    target: Any = None,
    top_k: int = 4,
    decision_threshold: float | None = None,
    predicted: Any = None,
    deployed: Any = None,
    train: tuple[Any, Any] | None = None,
    fit: Callable[..., Any] | None = None,
    sample_weight: Any = None,
    refits: int = 20,
    task: PredictionTask | None = None,
    output: OutputScale | None = None,
    features: Any = None,
    seed: int = 0,
    memory_mb: float = DEFAULT_MEMORY_MB,
    workers: int | None = None,
    progress: bool = True,
    **options: Any,
) -> pd.DataFrame:
    """List the features that push each row of a table most toward a target, and certify the ranks.

    A sampled method keeps sampling the features whose ranks are undecided. The probability that a
    row has any wrong certified rank is at most 5%. `task`, `output`, `decision_threshold`,
    `features`, `seed`, `memory_mb`, `workers` and `progress` are as for `explain`.

    Args:
        model: The model, as for `explain`.
        X: A table of shape (row_count, column_count).
        method: A method that gives contributions, as for `explain`.
        background: The reference rows. By default the training rows, else X if it has 20 rows.
        target: The class or output that the reasons raise. By default, each row's predicted class.
        top_k: The maximum number of reasons per row. Only a positive contribution is a reason.
        predicted: A class. Only the rows that are predicted as this class get reasons.
        deployed: The explainer in production, or its precomputed values for X, to compare with.
        train: `(X_train, y_train)`, to measure how often each reason survives retraining.
        fit: `fit(X, y, seed) -> model`, as for `audit`.
        sample_weight: The weights that the model was trained with, one per row of `train`.
        refits: The number of models to train on bootstrap samples of `train`.
        options: The method's options. For `shap`, `samples` limits the draws of one feature.

    Returns:
        One record per reason: `row` (its position in X), `rank` (from 1), `feature`, `value`,
        `contribution`, `certified` and `error_bound`; `target` and `predicted` where they apply;
        with `train`, `survival`; and with `deployed`, `deployed_feature`, `deployed_match` and
        `match_certified`. `docs/reason-codes.md` defines them.

    Raises:
        InputError: If an argument is invalid, X isn't a table, or retraining gives another model.
    """
    check_integer("top_k", top_k)
    check_integer("refits", refits)
    explainers = {"method": resolve_explainer(method, **options)}
    if deployed is not None:
        explainers["deployed"] = resolve_explainer(deployed)
    X, _, train, background = read_dataset_arguments(
        X, None, train, background, sample_weight=sample_weight
    )
    request = build_task(
        model,
        X,
        train=train,
        background=background,
        target=target,
        task=task,
        output=output,
        decision_threshold=decision_threshold,
        features=features,
        seed=seed,
        memory_mb=memory_mb,
        workers=workers,
    )
    _check_inputs(request, explainers, X, train)
    if output is None:
        request = adopt_configured_scale(request, explainers.values())
    retrainer = build_retrainer(request.model, train, fit, sample_weight)
    row_indices, predicted_labels = _select_predicted_rows(request, predicted)
    top_k = min(top_k, request.feature_count)
    if not len(row_indices):
        no_ranking = ReasonRanking.from_exact_values(np.empty((0, request.feature_count)), top_k)
        return build_reason_table(
            request,
            no_ranking,
            predicted_labels,
            None if retrainer is None else np.empty((0, top_k)),
            None if deployed is None else no_ranking.reason_ids,
        )
    explainers = {
        name: restrict_precomputed(explainer, request, row_indices)
        for name, explainer in explainers.items()
    }
    if predicted is not None:
        request = request.select_rows(row_indices)

    deployed_ids = survival = None
    with track_progress(0, progress, "reason codes"):
        if deployed is not None:
            values = compute_contributions(request, explainers["deployed"]).flat
            deployed_ids = ReasonRanking.from_exact_values(values, top_k).reason_ids
        models = [] if retrainer is None else fit_bootstrap_models(retrainer, refits, seed)
        ranking = estimate_ranking(request, explainers["method"], top_k)
        if models:
            survival = measure_survival(request, explainers["method"], models, ranking.reason_ids)
    return build_reason_table(request, ranking, predicted_labels, survival, deployed_ids)


def _check_inputs(
    task: ExplanationTask, explainers: dict[str, Explainer], X: Any, train: Any
) -> None:
    if task.codec.kind != "table":
        raise InputError(
            f"X is {task.codec.kind} data, but reason codes need a table. Use xaudit.explain."
        )
    for name, explainer in explainers.items():
        explainer.check_supported(task.model)
        check_row_order(explainer.precomputed_result, X, name)
    if train is not None and not explainers["method"].can_repeat:
        raise InputError(
            "train= explains retrained models, but method is a precomputed result. Pass it as "
            "deployed=, or omit train=."
        )


def _select_predicted_rows(
    task: ExplanationTask, predicted: Any
) -> tuple[IntArray, np.ndarray | None]:
    """Return the indices of the rows predicted as `predicted`, or of all, and their classes."""
    output_spec = task.output_spec
    row_indices = np.arange(len(task.inputs))
    if output_spec.is_regression or output_spec.is_multi_target:
        if predicted is not None:
            raise InputError(
                f"predicted is {predicted!r}, but the model's task is {output_spec.task!r}, which "
                "has no single predicted class. Select the rows of X instead."
            )
        return row_indices, None
    class_indices = task.output_indices
    if task.has_explicit_target:
        class_indices = task.model.predict_class_indices(task.inputs, task.outputs)
    if predicted is not None:
        if np.ndim(predicted):
            raise InputError(f"predicted has shape {np.shape(predicted)}, but must be one class.")
        expected_index = output_spec.get_output_indices(np.array([predicted]))[0]
        row_indices = np.flatnonzero(class_indices == expected_index)
    return row_indices, output_spec.get_labels(class_indices[row_indices])
