"""Assembling an `AuditResult` from the methods' results, with no model call."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from xaudit.auditing.config import AuditConfig
from xaudit.auditing.metadata import collect_tolerances
from xaudit.auditing.notes import build_notes
from xaudit.auditing.provenance import collect_provenance
from xaudit.auditing.ranking import build_robustness_table, rank_methods
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.tables import curves, methods, rows
from xaudit.evaluation.context import EvaluationContext
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import Explanation, FrozenMapping


def build_result(
    results: Mapping[str, MethodResult],
    explanations: Mapping[str, Explanation],
    context: EvaluationContext,
    config: AuditConfig,
    row_table: pd.DataFrame,
    rosenfeld_tables: Mapping[str, pd.DataFrame],
    sample_size: int | None,
    metadata: Mapping[str, object],
) -> AuditResult:
    """Build the tables, notes and settings of an audit.

    Args:
        results: The result of each method, by label.
        explanations: The finalized explanations, by label.
        context: The audit's context.
        config: The audit's checks, metrics and limits.
        row_table: Each audited row's index in X as `row` and, with groups, its `group`.
        rosenfeld_tables: The tables of Rosenfeld's metrics and of their refits, by field name.
        sample_size: The `sample` argument of the audit.
        metadata: The result of `collect_metadata`.
    """
    task = context.task
    groups = np.asarray(row_table.get("group", []))
    subgroups, gaps = rows.build_subgroup_tables(results, config.measurements, groups)
    tables = {
        "verdicts": methods.build_verdict_table(results),
        "scores": methods.build_score_table(results, config.measurements),
        "not_scored": methods.build_score_error_table(results),
        "ranking": rank_methods(results, config.checks),
        "robustness": build_robustness_table(results, config.checks, context.get_second_scheme()),
        "disagreement": methods.build_disagreement_table(results),
        "costs": methods.build_cost_table(results),
        "rows": row_table.assign(far=rows.find_outlier_rows(context)),
        "worst_rows": rows.build_worst_row_table(results, row_table.row.to_numpy()),
        "feature_scores": methods.build_feature_score_table(results),
        "row_scores": rows.build_row_score_table(
            results, config.measurements, row_table.row.to_numpy()
        ),
        "deletion_curves": curves.build_deletion_curve_table(results),
        "randomization_curves": curves.build_randomization_curve_table(results),
        "retraining": curves.build_retraining_table(results),
        "subgroups": subgroups,
        "gaps": gaps,
        **rosenfeld_tables,
    }
    training_procedure = None
    if len(tables["retraining"]):
        training_procedure = context.model_variants.require_retrainer().description
    settings = {
        "seed": task.seed,
        "task": task.output_spec.task,
        "output": task.output_spec.scale,
        **task.target_settings,
        "checks": config.checks,
        "limits": config.limits,
        "background_rows": len(task.background),
        "reference": None if context.reference is None else context.reference.description,
        "early_stopping": config.early_stopping,
        "perturbations": context.perturbation_count,
        "permutations": context.permutation_count,
        "radius": context.radius,
        "retraining": training_procedure,
        "sample": sample_size,
        "metrics": list(config.measurements),
        "rosenfeld": None if config.rosenfeld is None else config.rosenfeld.to_settings(),
        **collect_provenance(context),
    }
    return AuditResult(
        **tables,
        explanations=FrozenMapping(explanations),
        notes=build_notes(tables, results, context, training_procedure, metadata),
        settings=FrozenMapping(settings),
        metadata=FrozenMapping({**metadata, "tolerances": collect_tolerances(explanations)}),
    )
