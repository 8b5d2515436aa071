"""The least core (Yan and Procaccia 2021) of the same game that `shap` uses."""

import numpy as np
import scipy

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.errors import InputError
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.shapley.game_solvers import enumerate_coalitions
from xaudit.games.base import Game
from xaudit.random_state import create_rng, sample_permutations
from xaudit.results.explanation import Explanation
from xaudit.results.guarantees import LeastCore
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

_DEFAULT_SAMPLE_COUNT = 1024
_DEFAULT_DRAW_COUNT = 256
_MAX_MATRIX_ENTRIES = 2**22  # coalitions times features


def _is_sampled(
    task: ExplanationTask, samples: int = _DEFAULT_SAMPLE_COUNT, **options: object
) -> bool:
    return 2**task.feature_count - 2 > samples


@register_explainer("least_core", kinds=("table",), min_block_rows=4, is_sampled=_is_sampled)
def compute_least_core(
    task: ExplanationTask, samples: int = _DEFAULT_SAMPLE_COUNT, draws: int = _DEFAULT_DRAW_COUNT
) -> Explanation:
    """Compute the contributions that minimize the largest deficit of any coalition.

    Args:
        task: The rows to explain.
        samples: The maximum number of coalitions.
        draws: The number of background rows for each coalition, if coalitions are sampled.

    Returns:
        Contributions, with each row's largest deficit.
    """
    feature_count = task.feature_count
    check_integer("draws", draws)
    check_integer("samples", samples, minimum=2 * feature_count)
    if min(samples, 2**feature_count) * feature_count > _MAX_MATRIX_ENTRIES:
        raise InputError(
            f"samples is {samples}, but the least core is limited to "
            f"{_MAX_MATRIX_ENTRIES // feature_count} coalitions of {feature_count} features. "
            "Lower samples=, or group columns."
        )
    is_sampled = _is_sampled(task, samples)
    if is_sampled:
        coalitions = _sample_coalitions(feature_count, samples, task.seed)
    else:
        coalitions = enumerate_coalitions(feature_count)[1:-1]
    base_values = task.mean_background_score
    totals = task.prediction - base_values
    game = task.build_game(task.background.inputs)
    rng = create_rng(task.seed, "least core draws")
    draw_indices = rng.permutation(len(task.background))[:draws]

    def solve_row(row_index: int) -> tuple[FloatArray, float]:
        row_game = game.select_rows(slice(row_index, row_index + 1))
        if is_sampled and draws < len(task.background):
            coalition_values = _estimate_coalition_values(row_game, coalitions, draw_indices)
        else:
            mean_scores = row_game.average_over_baselines(coalitions)[0]
            coalition_values = mean_scores - base_values[row_index]
        return _solve_least_core(coalitions, coalition_values, totals[row_index])

    solutions = task.model.map_batches(solve_row, range(len(task.inputs)))
    values, deficits = map(np.array, zip(*solutions, strict=True))
    explanation = task.build_explanation(
        values, base_values=base_values, error=None if is_sampled else 0, reference=task.background
    )
    return LeastCore(**vars(explanation), deficits=deficits)


def _estimate_coalition_values(
    game: Game, coalitions: BoolArray, draw_indices: IntArray
) -> FloatArray:
    """Estimate the (coalition_count,) values of a one-row game from a subset of its draws.

    The marginal contributions along one removal order are computed for all draws and serve as a
    control variate. Only the non-additive part is thus sampled, and no rare baseline is missed.
    """
    feature_count = coalitions.shape[1]
    scores = game.evaluate_removal_order(np.arange(feature_count), np.arange(feature_count + 1))[0]
    contributions = scores[:, :-1] - scores[:, 1:]
    sampled_scores = game.select_draws(draw_indices).evaluate_coalitions(coalitions)[0]
    sampled_values = sampled_scores - scores[draw_indices, -1:]
    corrections = contributions.mean(axis=0) - contributions[draw_indices].mean(axis=0)
    return sampled_values.mean(axis=0) + coalitions @ corrections


def _sample_coalitions(feature_count: int, sample_count: int, seed: int) -> BoolArray:
    """Return all singletons, coalitions of uniformly random cardinality, and their complements."""
    rng = create_rng(seed, "least core")
    ranks = sample_permutations(rng, sample_count // 2 - feature_count, feature_count)
    random_coalitions = ranks < rng.integers(1, feature_count, (len(ranks), 1))
    coalitions = np.concatenate([np.eye(feature_count, dtype=bool), random_coalitions])
    return np.unique(np.concatenate([coalitions, ~coalitions]), axis=0)


def _solve_least_core(
    coalitions: BoolArray, coalition_values: FloatArray, total: float
) -> tuple[FloatArray, float]:
    """Return the minimum-norm allocation in the least core, and its largest deficit."""
    feature_count = coalitions.shape[1]
    scale = max(np.abs(coalition_values).max(initial=0), abs(total))
    equal_split = np.full(feature_count, total / feature_count)
    if feature_count == 1 or not scale:
        return equal_split, 0.0
    # The variables are an offset from the equal split that preserves the total, and the deficit.
    basis = scipy.linalg.null_space(np.ones((1, feature_count)))
    payoffs = coalitions @ basis
    excesses = (coalition_values - coalitions @ equal_split) / scale
    constraints = -np.column_stack([payoffs, np.ones(len(coalitions))])
    objective = np.eye(feature_count)[-1]
    offset = scipy.optimize.linprog(objective, constraints, -excesses, bounds=(None, None)).x[:-1]
    deficit = (excesses - payoffs @ offset).max()
    # The shortest offset is a least-distance problem, which non-negative least squares solves.
    system = np.vstack([payoffs.T, excesses - deficit - 1e-9])
    multipliers, _ = scipy.optimize.nnls(system, objective, maxiter=30 * len(coalitions))
    residual = system @ multipliers - objective
    values = equal_split - scale * basis @ residual[:-1] / residual[-1]
    # A null feature gets zero, because rounding error would give it a rank and a sign.
    return np.where(np.abs(values) > 1e-7 * scale, values, 0), deficit * scale
