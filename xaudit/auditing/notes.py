"""The sentences that an `AuditResult` shows below its verdicts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from xaudit.auditing.additivity import describe_interaction_share
from xaudit.auditing.correlated_features import describe_removal_disagreement
from xaudit.auditing.looks import get_look_rows
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.subgroup_gaps import describe_subgroup_gaps
from xaudit.evaluation.context import EvaluationContext
from xaudit.execution.executor import Executor
from xaudit.formatting import format_count, format_list

_MAX_LISTED_ROWS = 5


def build_notes(
    tables: Mapping[str, pd.DataFrame],
    results: Mapping[str, MethodResult],
    context: EvaluationContext,
    training_procedure: str | None,
    metadata: Mapping[str, Any],
) -> tuple[str, ...]:
    """Summarize the audit's scope and caveats.

    Args:
        tables: The result tables, by field name.
        results: The result of each method, by label.
        context: The audit's context.
        training_procedure: A description of how models were retrained; None if none was.
        metadata: The audit's metadata.
    """
    task = context.task
    row_table = tables["rows"]
    scale_name = task.output_spec.describe_scale()
    scope = f"the {scale_name} on {len(row_table)} rows against {task.background}"
    notes = [f"Audited {scope}.", *_describe_early_stopping(results, context)]
    if training_procedure is not None:
        score_name = "R²" if task.output_spec.is_regression else "accuracy"
        notes.append(_describe_retraining(tables["retraining"], training_procedure, score_name))
    if (refit_mismatch := context.model_variants.refit_mismatch) is not None:
        notes.append(refit_mismatch)
    notes += task.model.config.change_messages[:1]
    for variant in tables["robustness"].itertuples():
        if not variant.holds:
            notes.append(f"The order changes ({variant.variant}): {variant.order}.")
    notes += describe_removal_disagreement(metadata)
    if share := metadata["interaction_share"]:
        notes.append(describe_interaction_share(share))
    notes += _describe_execution(context.executor)
    if row_table.far.any():
        outliers = format_list(row_table.row[row_table.far], _MAX_LISTED_ROWS)
        notes.append(f"Far from the background, so read with care: row {outliers}.")
    if subgroup_statement := describe_subgroup_gaps(tables["gaps"]):
        notes.append(subgroup_statement)
    black_box = tables["black_box"]
    return (*notes, *black_box.reason[black_box.verdict != "not_run"], *task.codec.notes)


def _describe_early_stopping(
    results: Mapping[str, MethodResult], context: EvaluationContext
) -> list[str]:
    """Give the range of row counts of each check that used only a sample for some method."""
    row_counts: dict[str, set[int]] = {}
    for result in results.values():
        for name, verdict in result.verdicts.items():
            if name in result.looks and verdict.outcome != "not_run":
                row_count = len(get_look_rows(context, result.looks[name]))
                row_counts.setdefault(name, set()).add(row_count)
    phrases = [
        f"{name.replace('_', ' ')} on "
        + " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        for name, counts in row_counts.items()
        if min(counts) < context.shape[0]
    ]
    if not phrases:
        return []
    return [
        f"Checks stopped early, on a sample of the rows: {', '.join(phrases)}. For all rows, pass "
        "early_stopping=False."
    ]


def _describe_retraining(fits: pd.DataFrame, training_procedure: str, score_name: str) -> str:
    if fits.fit.isna().all():
        return f"Compared with {len(fits)} models: {training_procedure}."
    return (
        f"Retrained {len(fits)} times on permuted labels with {training_procedure}. Mean "
        f"{score_name} on them was {fits.fit.mean():.2f}; a constant gets "
        f"{fits.constant.mean():.2f}."
    )


def _describe_execution(executor: Executor) -> list[str]:
    notes = []
    if executor.reused_unit_count:
        notes.append(
            f"Resumed: reused {format_count(executor.reused_unit_count, 'work unit')} from an "
            "earlier run, after checking the model's outputs and a few rows of each method."
        )
    if not executor.is_fully_cached:
        notes.append("Some work wasn't kept for resuming: the model or a method can't be pickled.")
    if sources := executor.unhashed_sources:
        notes.append(
            f"Some work wasn't kept for resuming: the audit used {', '.join(sources)}, where a "
            "change can't be detected. To resume, load that state before calling the audit."
        )
    if executor.has_left_cluster:
        notes.append("After a method passed its time limit, the rest ran here, not on the cluster.")
    return notes
