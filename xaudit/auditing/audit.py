"""`xaudit.audit`: from the user's arguments to an `AuditResult`."""

import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray
from xaudit.auditing.additivity import measure_interaction_share
from xaudit.auditing.config import (
    AuditConfig,
    adopt_configured_scale,
    build_config,
    read_groups,
    resolve_methods,
    restrict_precomputed,
)
from xaudit.auditing.correlated_features import METADATA_KEY, find_removal_disagreement
from xaudit.auditing.drift.noise import build_noise_table
from xaudit.auditing.metadata import collect_metadata
from xaudit.auditing.result_builder import build_result
from xaudit.auditing.rosenfeld.challengers import ChallengerComparison, compare_challengers
from xaudit.auditing.rosenfeld.tables import DISABLED_REASON, build_rosenfeld_tables
from xaudit.auditing.row_sampling import sample_row_indices
from xaudit.auditing.scheduler import MethodResult, evaluate_methods
from xaudit.auditing.verdicts import BUDGET_REASON
from xaudit.data.containers import check_row_order
from xaudit.data.reference import Reference
from xaudit.errors import InputError, ModelChangedError
from xaudit.evaluation.context import DEFAULT_RADIUS, EvaluationContext
from xaudit.evaluation.fingerprint import get_model_fingerprint
from xaudit.execution.external_access import record_accesses
from xaudit.execution.factory import open_executor
from xaudit.execution.progress import track_progress
from xaudit.explainers.adapters.precomputed import convert_precomputed
from xaudit.explainers.provenance import attach_explainer
from xaudit.models.base import DEFAULT_MEMORY_MB
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation, OutputScale, PredictionTask
from xaudit.tasks.builder import build_task
from xaudit.tasks.datasets import read_dataset_arguments
from xaudit.tasks.finalize import finalize_explanation
from xaudit.tasks.labels import build_retrainer, read_labels
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_positive

_EXTRA_STEPS_PER_METHOD = 4  # besides its checks: two of explaining, scoring, Rosenfeld's metrics


@record_accesses
def audit(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    train: Any = None,
    sample_weight: Any = None,
    background: Any = None,
    methods: Any = None,
    checks: Any = None,
    fit: Callable[..., Any] | None = None,
    perturbations: int = 10,
    permutations: int = 10,
    seed: int = 0,
    metrics: Any = None,
    limits: Mapping[str, float] | None = None,
    truth: Any = None,
    groups: Any = None,
    sample: int | None = None,
    rosenfeld: bool | Mapping[str, Any] | None = None,
    target: Any = None,
    task: PredictionTask | None = None,
    output: OutputScale | None = None,
    decision_threshold: float | None = None,
    features: Any = None,
    fixed_inputs: Any = None,
    scheme: str | None = None,
    radius: float = DEFAULT_RADIUS,
    memory_mb: float = DEFAULT_MEMORY_MB,
    workers: int | None = None,
    processes: int | None = None,
    client: Any = None,
    out: str | os.PathLike[str] | None = None,
    rows: bool = False,
    early_stopping: bool = True,
    time_budget: float | None = None,
    time_limit: float | None = None,
    progress: bool = True,
) -> AuditResult:
    """Check which explanations of the model can be trusted on the rows of X.

    Args:
        model: The model to explain, as for `explain`.
        X: The rows to audit, as for `explain`. A dataset of `(x, y)` items also gives `y`.
        y: True labels of shape (row_count,) or (row_count, target_count), for the metrics that
            need them.
        train: `(X_train, y_train)`, or a torch dataset or loader of `(x, y)` items. It enables
            every check that retrains the model.
        sample_weight: The weights that the model was trained with, one per row of `train`.
        background: The reference rows. By default the training rows, else X.
        methods: Names, or `{label: method}`. By default, those that support the model.
        checks: Names of checks. By default, all.
        fit: `fit(X, y, seed) -> model`. By default an estimator is cloned, and a torch module is
            trained by a built-in procedure that the result describes. With `sample_weight`, it
            also receives that keyword.
        perturbations: Number of neighbors to explain for each row.
        permutations: Number of models to train on permuted labels.
        seed: Seeds every random draw.
        metrics: Additional metrics to score, as names or `{name: options}`.
        limits: `{metric: limit}`. The metric's check fails if its mean is past the limit by a
            statistically significant margin.
        truth: The true values, for each row or for all rows, to score agreement with.
        groups: A column name or one label per row, to compare subgroups.
        sample: Audit this many rows instead of all, stratified by predicted class and `groups`.
            Small strata are oversampled, and means are over the sampled rows.
        rosenfeld: Options for D, R, F and S, which `docs/rosenfeld.md` lists. False skips them,
            and True measures S even where the default skips it for its cost.
        target: As for `explain`.
        task: As for `explain`. By default it is inferred from the model and the labels.
        output: As for `explain`.
        decision_threshold: As for `explain`. It also decides which neighbors keep their row's
            class, the goal of counterfactuals, and the strata.
        features: As for `explain`.
        fixed_inputs: As for `explain`.
        scheme: How features are removed for every method, such as "conditional" or "zeros".
            By default, each method's fidelity is judged against its own reference.
        radius: Distance from a row to its neighbors, in standard deviations.
        memory_mb: As for `explain`.
        workers: As for `explain`.
        processes: Number of worker processes, for a model that threads don't speed up.
        client: A Dask client or scheduler address, to run the work on that cluster.
        out: The output directory. Completed work is cached there, so that a rerun resumes.
        rows: Whether the audit that is saved to `out` keeps training and background rows, such as
            those that `nearest_row` selects. The returned result always has them.
        early_stopping: Whether each check takes growing samples of the rows until it is decided.
            If False, it uses all rows, perturbations and permutations.
        time_budget: Seconds for the whole audit, which undecided checks share. Those still
            undecided at its end are inconclusive. Every row is explained in any case.
        time_limit: Seconds that each method may take.
        progress: Whether to show progress on standard error.

    Returns:
        The verdicts, scores, ranking and explanations. `docs/results.md` describes each table.

    Raises:
        InputError: If an argument is invalid, or every method rejects the input.
    """
    output_directory = out
    if time_limit is not None:
        check_positive("time_limit", time_limit)
    budget_end_time = math.inf
    if time_budget is not None:
        check_positive("time_budget", time_budget)
        budget_end_time = time.monotonic() + time_budget
    for name, flag in {"rows": rows, "early_stopping": early_stopping}.items():
        if not isinstance(flag, bool | np.bool):
            raise InputError(f"{name} must be True or False, not {flag!r}.")
    X, y, train, background = read_dataset_arguments(
        X, y, train, background, sample_weight=sample_weight, uses_y=not callable(target)
    )
    full_task = build_task(
        model,
        X,
        y,
        train=train,
        background=background,
        target=target,
        task=task,
        output=output,
        decision_threshold=decision_threshold,
        features=features,
        fixed_inputs=fixed_inputs,
        seed=seed,
        memory_mb=memory_mb,
        workers=workers,
        min_background_rows=1,
    )
    row_count = len(full_task.inputs)
    group_labels = read_groups(groups, X, row_count)
    row_indices = sample_row_indices(full_task, group_labels, sample)
    explainers = {
        label: explainer.with_default_labels(X, y)
        for label, explainer in resolve_methods(methods, full_task).items()
    }
    if output is None:
        full_task = adopt_configured_scale(full_task, explainers.values())
    true_values = None if truth is None else _convert_truth(truth, full_task)[row_indices]
    all_labels = None if y is None else read_labels(y, full_task.output_spec, row_count, "y")
    config = build_config(
        full_task, explainers, checks, metrics, limits, true_values, rosenfeld, all_labels
    )
    config = replace(
        config,
        early_stopping=bool(early_stopping),
        time_limit=time_limit,
        budget_end_time=budget_end_time,
    )
    precomputed = {label: explainer.precomputed_result for label, explainer in explainers.items()}
    for name, argument in {"groups": groups, "truth": truth, **precomputed}.items():
        check_row_order(argument, X, name)
    row_table = pd.DataFrame({"row": row_indices})
    if group_labels is not None:
        row_table["group"] = group_labels[row_indices]
    labels = None if all_labels is None else all_labels[row_indices]
    retrainer = build_retrainer(full_task.model, train, fit, sample_weight)
    reference = None if scheme is None else Reference.from_scheme(full_task.background, scheme)
    metadata = collect_metadata(full_task, all_labels, retrainer)
    step_count = len(explainers) * (len(config.checks) + _EXTRA_STEPS_PER_METHOD) + 1
    with open_executor(output_directory, processes, client) as executor:
        is_sampled = len(row_indices) < row_count
        sampled_task = full_task.select_rows(row_indices) if is_sampled else full_task
        if executor.has_cache:
            executor.key_prefix = get_model_fingerprint(sampled_task)
        context = EvaluationContext(
            sampled_task,
            perturbations,
            permutations,
            radius,
            retrainer,
            labels,
            executor,
            groups=None if group_labels is None else group_labels[row_indices],
            reference=reference,
        )
        with track_progress(step_count, progress) as start_step:
            comparison = ChallengerComparison(DISABLED_REASON)
            if config.rosenfeld is not None and time_budget is None:
                start_step("interpretable challengers")
                comparison = compare_challengers(full_task, all_labels, retrainer, config.rosenfeld)
            results = _evaluate_methods(context, config, full_task, row_indices, start_step)
            metadata["interaction_share"] = measure_interaction_share(context, config)
            if config.rosenfeld is not None and time_budget is not None:  # the checks come first
                comparison = ChallengerComparison(BUDGET_REASON)
                if config.has_time():
                    start_step("interpretable challengers")
                    comparison = compare_challengers(
                        full_task, all_labels, retrainer, config.rosenfeld
                    )
            tables = build_rosenfeld_tables(
                results, context, row_table, comparison, config, start_step
            )
            if "fidelity" in config.checks and config.has_time():
                metadata[METADATA_KEY] = find_removal_disagreement(context)
        source = X.iloc[row_indices] if isinstance(X, pd.DataFrame) else X
        explanations = {
            label: attach_explainer(
                finalize_explanation(sampled_task, method_result.explanation, source),
                explainers[label],
            )
            for label, method_result in results.items()
            if method_result.explanation is not None
        }
        tables["refit_noise"] = build_noise_table(
            results, explanations, tables["rosenfeld"].S, config
        )
        result = build_result(
            results, explanations, context, config, row_table, tables, sample, metadata
        )
        if output_directory is not None:
            (result if rows else result.omit_training_rows()).save(output_directory)
    return result


def _evaluate_methods(
    context: EvaluationContext,
    config: AuditConfig,
    full_task: ExplanationTask,
    row_indices: IntArray,
    start_step: Callable[..., None],
) -> dict[str, MethodResult]:
    """Evaluate each method. If all of them reject the input, raise the first one's error."""
    methods = {
        label: replace(restrict_precomputed(method, full_task, row_indices), name=label)
        for label, method in config.methods.items()
    }
    results = evaluate_methods(methods, context, config, start_step)
    errors = [result.error for result in results.values() if isinstance(result.error, InputError)]
    if len(errors) == len(results) and not isinstance(errors[0], ModelChangedError):
        raise errors[0]
    return results


def _convert_truth(truth: Any, task: ExplanationTask) -> Explanation:
    """Convert true values to an explanation. A single row of values applies to every row."""
    truth = pd.DataFrame([dict(truth)]) if isinstance(truth, pd.Series | Mapping) else truth
    if isinstance(truth, Explanation) or np.size(truth) != task.feature_mask.base.feature_count:
        return convert_precomputed(truth, task, None, in_users_order=True)
    first_row = convert_precomputed(truth, task.select_rows(slice(1)), None, in_users_order=True)
    return task.build_explanation(np.repeat(first_row.flat, len(task.inputs), axis=0))
