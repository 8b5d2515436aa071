"""The ranking of any method's contributions, with the intervals that the method allows."""

from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from xaudit.auditing.reasons.ranks import ReasonRanking
from xaudit.auditing.reasons.shapley_intervals import DEFAULT_MAX_DRAWS, sample_shapley_ranking
from xaudit.auditing.statistics import ALPHA
from xaudit.errors import InputError
from xaudit.explainers.registry import Explainer
from xaudit.random_state import derive_seed
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_ROUTE_PROBE_ROWS = 32
_RUN_COUNTS = (8, 16, 32, 64)  # the looks at a stochastic method other than `shap`


def estimate_ranking(task: ExplanationTask, explainer: Explainer, top_k: int) -> ReasonRanking:
    """Rank a method's contributions, and sample until the first `top_k` ranks are certified."""
    if explainer.registry_key == "shap" and explainer.can_repeat:
        return _estimate_shapley_ranking(task, explainer, top_k)
    explanation = compute_contributions(task, explainer)
    if _is_exact(explanation):
        return ReasonRanking.from_exact_values(explanation.flat, top_k)
    if explainer.can_repeat:
        second_run = compute_contributions(_reseed_task(task, 1), explainer)
        if not np.allclose(explanation.flat, second_run.flat, rtol=1e-12, atol=0):
            return _average_runs(task, explainer, [explanation, second_run], top_k)
    if explanation.error is not None:
        margins = -ndtri(ALPHA / (2 * task.feature_count)) * explanation.error
        return ReasonRanking(explanation.flat, margins, top_k)
    # Other code may sample with a seed of its own, so equal runs don't show that it is exact.
    is_deterministic = explainer.can_repeat and not explainer.runs_user_code
    margins = np.full(explanation.flat.shape, 0 if is_deterministic else np.inf)
    return ReasonRanking(explanation.flat, margins, top_k)


def compute_contributions(task: ExplanationTask, explainer: Explainer) -> Explanation:
    """Explain once, and refuse values that aren't signed contributions on the task's scale."""
    explanation = explainer(task)
    if explanation.kind != "attribution" or explanation.meaning != "contribution":
        actual = explanation.meaning if explanation.kind == "attribution" else explanation.kind
        raise InputError(
            f"Reason codes need each feature's signed contribution, but {explainer.name!r} gives "
            f"{actual} values. Use a method such as 'shap'."
        )
    explanation.check_output_scale(task.output_spec.scale)
    return explanation.reorder_features(task.feature_names)


def _estimate_shapley_ranking(
    task: ExplanationTask, explainer: Explainer, top_k: int
) -> ReasonRanking:
    if not explainer.shares_samples(task.select_rows(slice(_ROUTE_PROBE_ROWS))):
        explanation = compute_contributions(task, explainer)
        if _is_exact(explanation):  # an exact route may fail its verification on the other rows
            return ReasonRanking.from_exact_values(explanation.flat, top_k)
    return sample_shapley_ranking(task, top_k, explainer.options.get("samples", DEFAULT_MAX_DRAWS))


def _average_runs(
    task: ExplanationTask, explainer: Explainer, first_runs: list[Explanation], top_k: int
) -> ReasonRanking:
    """Average runs with independent seeds, on the rows whose ranks are undecided at each look."""
    tail_probability = ALPHA / (2 * task.feature_count * len(_RUN_COUNTS))
    runs = [explanation.flat for explanation in first_runs]
    values, margins = np.empty((2, *runs[0].shape))
    row_indices = np.arange(len(values))
    for run_count in _RUN_COUNTS:
        active_task = task.select_rows(row_indices)
        for run_index in range(len(runs), run_count):
            runs.append(compute_contributions(_reseed_task(active_task, run_index), explainer).flat)
        standard_errors = np.std(runs, axis=0, ddof=1) / np.sqrt(run_count)
        values[row_indices] = np.mean(runs, axis=0)
        margins[row_indices] = -stdtrit(run_count - 1, tail_probability) * standard_errors
        ranking = ReasonRanking(values[row_indices], margins[row_indices], top_k)
        is_undecided = ranking.find_undecided_features().any(axis=1)
        if not is_undecided.any():
            break
        row_indices = row_indices[is_undecided]
        runs = [run[is_undecided] for run in runs]
    return ReasonRanking(values, margins, top_k)


def _reseed_task(task: ExplanationTask, run_index: int) -> ExplanationTask:
    return replace(task, seed=derive_seed(task.seed, "reason codes", run_index))


def _is_exact(explanation: Explanation) -> bool:
    return explanation.error is not None and not explanation.error.any()
