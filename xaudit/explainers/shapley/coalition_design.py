"""The coalitions at which a surrogate of a game is fitted.

A coalition is a vector of signs, +1 for a present player, and stands for itself and its complement.
"""

import threading
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

import numpy as np
from scipy.special import comb

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.random_state import create_rng
from xaudit.tasks.task import ExplanationTask

MIN_PAIRS_PER_PLAYER = 2  # one for a linear fit, and one for its error

_MAX_HELD_ELEMENTS = 2**22
_CANDIDATE_COUNT = 16
_SIZE_EXPONENT = 0.35  # size s gets a share proportional to (s * (player_count - s)) ** -exponent

_design_lock = threading.Lock()


def find_varying_features(task: ExplanationTask) -> BoolArray:
    """Return which features differ from each baseline. The others are null players.

    Returns:
        A mask of shape (row_count, baseline_count, feature_count).
    """
    inputs = task.inputs[:, None]
    baselines = task.background.inputs
    is_different = (inputs != baselines) & ~(np.isnan(inputs) & np.isnan(baselines))
    batches = iter_slices(len(baselines), _MAX_HELD_ELEMENTS // inputs.size)
    counts = [
        task.feature_mask.aggregate(is_different[:, batch].astype(float)) for batch in batches
    ]
    return np.concatenate(counts, axis=1) > 0


def count_pairs_by_size(player_count: int) -> FloatArray:
    """Count the complementary pairs whose smaller coalition has 0, 1, 2, ... players."""
    sizes = np.arange(player_count // 2 + 1)
    return np.rint(comb(player_count, sizes) / np.where(2 * sizes == player_count, 2, 1))


def build_design(player_count: int, pair_count: int) -> IntArray:
    """Build distinct coalitions, stratified by size and nearly orthogonal within each size.

    The design is fixed, so that it can be cached; callers randomize it by permuting the players.
    A shorter design is a prefix of a longer one.

    Args:
        player_count: The number of players.
        pair_count: The number of coalitions, at most 2 ** (player_count - 1).

    Returns:
        Signs of shape (pair_count, player_count). The first coalition is the full one.
    """
    with _design_lock:
        coalitions, remaining = _get_design_state(player_count)
        try:
            coalitions.extend(islice(remaining, max(pair_count - len(coalitions), 0)))
        except BaseException:  # such as KeyboardInterrupt, which ends the cached generator
            _get_design_state.cache_clear()
            raise
    return np.array(coalitions[:pair_count])


@lru_cache(maxsize=128)
def _get_design_state(player_count: int) -> tuple[list[IntArray], Iterator[IntArray]]:
    """Return the coalitions generated so far, and the generator of the others."""
    return [np.ones(player_count, np.int8)], _iter_coalitions(player_count)


def _iter_coalitions(player_count: int) -> Iterator[IntArray]:
    """Yield one coalition of every pair but the full and the empty one."""
    rng = create_rng(0, "design", player_count)
    capacities = count_pairs_by_size(player_count)[1:]
    sizes = np.arange(1, len(capacities) + 1)
    shares = (sizes * (player_count - sizes)) ** -_SIZE_EXPONENT
    shares[2 * sizes == player_count] /= 2
    counts = np.zeros(len(sizes))
    strata = [np.empty((0, player_count), np.int8) for _ in sizes]
    used_keys = set()
    while (is_open := counts < capacities).any():
        size_index = np.where(is_open, (counts + 0.5) / shares, np.inf).argmin()
        size = sizes[size_index]
        ranks = rng.random((_CANDIDATE_COUNT, player_count)).argsort(axis=1)
        candidates = np.where(ranks < size, np.int8(-1), np.int8(1))
        centered = candidates - (1 - 2 * size / player_count)
        overlaps = ((centered @ strata[size_index].T) ** 2).sum(axis=1)
        # Rounding makes ties independent of the BLAS library.
        for candidate in candidates[overlaps.round(6).argsort(kind="stable")]:
            key = (candidate == candidate[0]).tobytes()
            if key not in used_keys:
                used_keys.add(key)
                strata[size_index] = np.vstack([strata[size_index], candidate])
                counts[size_index] += 1
                yield candidate.copy()
                break


def compute_unsampled_fractions(signs: FloatArray) -> FloatArray:
    """Return, for each coalition, the fraction of the pairs of its size that `signs` lacks."""
    player_count = signs.shape[1]
    member_counts = (signs > 0).sum(axis=1)
    sizes = np.minimum(member_counts, player_count - member_counts)
    return 1 - np.bincount(sizes)[sizes] / count_pairs_by_size(player_count)[sizes]
