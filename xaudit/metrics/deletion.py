"""Fidelity metrics that remove features in the explanation's order."""

from math import inf

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.evaluation import deletion_curves, order_search
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import PERTURBATION_SCHEME
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import resolve_top_k_per_row
from xaudit.metrics.registry import compute_row_shares, metric
from xaudit.results.explanation import Meaning

_RELATIVE_ROUNDING = 1e-12


def compute_drops(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """Compute the drops in output along both deletion curves.

    Args:
        case: The explanation whose order is used.
        scheme: The removal scheme; None for the default.

    Returns:
        Shape (2, row_count, step_count): most relevant first, then least relevant first.
    """
    return _compute_curves(case, case.context.resolve_scheme(case.meaning, scheme))


def get_best_gap(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """Return the deletion gap of the best order that a greedy search finds.

    Args:
        case: Supplies the context and the meaning; its values are not used.
        scheme: The removal scheme; None for the default.

    Returns:
        Gaps of shape (row_count,).
    """
    scheme = case.context.resolve_scheme(case.meaning, scheme)
    return order_search.compute_best_gap(case.context, case.meaning, scheme)


@metric("fidelity", "lower", name="deletion_curve", is_curve=True)
def deletion_curve(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The model's output as features are removed, most relevant first.

    Args:
        scheme: The removal scheme; None for the default.
    """
    return case.context.task.prediction[:, None] - compute_drops(case, scheme)[0]


@metric("fidelity", "higher", name="insertion_curve", is_curve=True)
def insertion_curve(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The model's output as features are restored, most relevant first.

    Args:
        scheme: The removal scheme; None for the default.
    """
    return case.context.task.prediction[:, None] - compute_drops(case, scheme)[1, :, ::-1]


@metric("fidelity", "higher", name="deletion_gap", is_default=True, scales_with_output=True)
def deletion_gap(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The area between the deletion curves for least and most relevant first; 0 by chance.

    Args:
        scheme: The removal scheme; None for the default.
    """
    most_first, least_first = compute_drops(case, scheme)
    return deletion_curves.compute_area(case.context, most_first - least_first)


def _compute_precise_shares(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """Return each row's share of its own best gap, with both orders scored on many baselines."""
    context = case.context
    scheme = context.resolve_scheme(case.meaning, scheme)
    draw_count = deletion_curves.PRECISE_DRAW_COUNT
    best_values = order_search.search_best_values(context, case.meaning, scheme, draw_count)
    gaps, best_gaps = (
        deletion_curves.compute_gap(context, values, case.meaning, scheme, draw_count)
        for values in (case.values, best_values)
    )
    gaps[np.abs(gaps) < _RELATIVE_ROUNDING * np.abs(context.predictions)] = 0
    best_gaps[best_gaps < _RELATIVE_ROUNDING * np.abs(context.predictions)] = 0
    return compute_row_shares(gaps, best_gaps)


@metric(
    "fidelity",
    "higher",
    name="deletion_share",
    is_default=True,
    relative_to=get_best_gap,
    standalone_function=_compute_precise_shares,
)
def deletion_share(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The deletion gap on a scale where a random order scores 0 and a greedy search 1.

    Args:
        scheme: The removal scheme; None for the default.
    """
    return deletion_gap.evaluate(case, scheme=scheme)


@metric("fidelity", "lower", name="deletion_area")
def deletion_area(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The area under the curve of the output as features are removed, most relevant first.

    Args:
        scheme: The removal scheme; None for the default.
    """
    return deletion_curves.compute_area(case.context, deletion_curve.evaluate(case, scheme=scheme))


@metric("fidelity", "higher", name="insertion_area")
def insertion_area(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The area under the curve of the output as features are restored, most relevant first.

    Args:
        scheme: The removal scheme; None for the default.
    """
    return deletion_curves.compute_area(case.context, insertion_curve.evaluate(case, scheme=scheme))


@metric("fidelity", "higher", name="comprehensiveness")
def comprehensiveness(
    case: EvaluationCase, k: float = 0.2, scheme: str | None = None
) -> FloatArray:
    """The mean drop in output when the top k features are removed.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        scheme: The removal scheme; None for the default.
    """
    scheme = case.context.resolve_scheme(case.meaning, scheme)
    return _compute_top_k_drop(case, case.values, case.meaning, k, scheme, remove_top=True)


@metric("fidelity", "lower", name="sufficiency")
def sufficiency(case: EvaluationCase, k: float = 0.2, scheme: str | None = None) -> FloatArray:
    """The mean drop in output when all but the top k features are removed.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        scheme: The removal scheme; None for the default.
    """
    scheme = case.context.resolve_scheme(case.meaning, scheme)
    return _compute_top_k_drop(case, case.values, case.meaning, k, scheme, remove_top=False)


@metric("fidelity", "higher", name="prediction_gap_important", bounds=(0, inf))
def prediction_gap_important(
    case: EvaluationCase, k: float = 0.25, scheme: str = PERTURBATION_SCHEME
) -> FloatArray:
    """The mean absolute change in output when the top k features by magnitude are perturbed.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        scheme: The removal scheme; by default small random perturbations.
    """
    values = case.normalize_units(case.values)
    return _compute_top_k_drop(case, values, "importance", k, scheme, remove_top=True)


@metric("fidelity", "lower", name="prediction_gap_unimportant", bounds=(0, inf))
def prediction_gap_unimportant(
    case: EvaluationCase, k: float = 0.25, scheme: str = PERTURBATION_SCHEME
) -> FloatArray:
    """The mean absolute change in output when all but the top k features are perturbed.

    Args:
        k: A feature count if an integer, else a fraction of the features.
        scheme: The removal scheme; by default small random perturbations.
    """
    values = case.normalize_units(case.values)
    return _compute_top_k_drop(case, values, "importance", k, scheme, remove_top=False)


@memoize
def _compute_curves(case: EvaluationCase, scheme: str) -> FloatArray:
    """Memoize on the resolved scheme, so that None and the default share one result."""
    return deletion_curves.compute_curves(case.context, case.values, case.meaning, scheme)


def _compute_top_k_drop(
    case: EvaluationCase,
    values: FloatArray,
    meaning: Meaning,
    k: float,
    scheme: str,
    *,
    remove_top: bool,
) -> FloatArray:
    """Return the (row_count,) mean drops when the top k, or else all others, are removed."""
    context = case.context
    game = context.get_game(scheme, deletion_curves.DRAW_COUNT)
    ranks = deletion_curves.rank_features(context, game, values, meaning)
    is_top = ranks < resolve_top_k_per_row(k, case.lengths)[:, None]
    coalitions = ~is_top if remove_top else is_top
    outputs = game.evaluate_coalitions(coalitions[:, :, None])
    return deletion_curves.compute_mean_drops(outputs, context.task.prediction, meaning)[:, 0]
