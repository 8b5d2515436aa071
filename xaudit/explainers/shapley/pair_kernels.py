"""One leaf's Shapley interaction indices, which both tree kernels add as they visit it.

In the unanimity game of `tree_exact`, the index of two features is a beta function, which is an
entry of `weights`: [p-1, q] if both come from the row, [q-1, p] if both come from the baseline, and
minus [p, q-1] otherwise. Pairs are in the order of `xaudit.results.interactions.list_pairs`.
"""

import numpy as np
from numba import njit

from xaudit.arrays import FloatArray, IntArray
from xaudit.models.trees.kernels import count_bits, count_trailing_zeros


@njit(cache=True, nogil=True, inline="always")
def _get_pair_index(first: int, second: int) -> int:
    high = max(first, second)
    return high * (high - 1) // 2 + min(first, second)


@njit(cache=True, nogil=True)
def add_path_pairs(
    features: IntArray,
    sources: IntArray,
    row_source: int,
    p: int,
    leaf_total: float,
    weights: FloatArray,
    pair_values: FloatArray,
) -> None:
    """Add to one row's (pair_count,) indices. `p` of the `features` have the `row_source`."""
    q = len(features) - p
    for step in range(len(features)):
        source = sources[features[step]]
        for earlier in range(step):
            if source != sources[features[earlier]]:
                weight = -weights[p, q - 1]
            else:
                weight = weights[p - 1, q] if source == row_source else weights[q - 1, p]
            pair_values[_get_pair_index(features[step], features[earlier])] += leaf_total * weight


@njit(cache=True, nogil=True)
def compute_pair_shares(
    row_patterns: IntArray,
    baseline_patterns: IntArray,
    baseline_counts: IntArray,
    path_length: int,
    weights: FloatArray,
) -> FloatArray:
    """Return the (path_pair_count, slot_count) indices of a leaf of value 1, over all baselines."""
    shares = np.zeros((path_length * (path_length - 1) // 2, len(row_patterns)))
    # By a feature's step, its index with any one feature that comes from the baseline.
    mixed_shares = np.empty(path_length)
    for slot in range(len(row_patterns)):
        from_baseline = np.int64(row_patterns[slot])
        q = count_bits(from_baseline)
        baseline_share = 0.0
        for step in range(path_length):
            mixed_shares[step] = 0
        for baseline_slot in range(len(baseline_patterns)):
            from_row = np.int64(baseline_patterns[baseline_slot])
            if from_row & from_baseline:
                continue
            count = baseline_counts[baseline_slot]
            p = count_bits(from_row)
            baseline_share += count * weights[max(q - 1, 0), p]
            mixed_share = count * weights[p, max(q - 1, 0)]
            row_share = count * weights[max(p - 1, 0), q]
            while from_row:
                step = count_trailing_zeros(from_row)
                mixed_shares[step] -= mixed_share
                from_row &= from_row - 1
                partners = from_row
                while partners:
                    shares[_get_pair_index(step, count_trailing_zeros(partners)), slot] += row_share
                    partners &= partners - 1
        for step in range(path_length):
            if from_baseline >> step & 1:
                mixed_shares[step] = baseline_share
                for partner in range(path_length):
                    if partner < step or not from_baseline >> partner & 1:
                        shares[_get_pair_index(step, partner), slot] = mixed_shares[partner]
    return shares


@njit(cache=True, nogil=True)
def add_pair_shares(
    shares: FloatArray,
    leaf_value: float,
    features: IntArray,
    rows: IntArray,
    slots: IntArray,
    pair_values: FloatArray,
) -> None:
    """Add the shares of the path's `features` to the (pair_count, row_count) indices of `rows`."""
    for step in range(len(features)):
        for earlier in range(step):
            source = np.uint64(_get_pair_index(step, earlier))
            pair = np.uint64(_get_pair_index(features[step], features[earlier]))
            for index in range(len(rows)):
                pair_values[pair, rows[index]] += leaf_value * shares[source, slots[index]]
