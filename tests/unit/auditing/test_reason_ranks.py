"""What intervals prove about ranks, on constructed values."""

import numpy as np
import pytest

from xaudit.auditing.reasons.ranks import NO_REASON, ReasonRanking


def build_ranking(values, margins=0, top_k=3):
    values = np.array([values], dtype=float)
    return ReasonRanking(values, np.broadcast_to(margins, values.shape), top_k)


@pytest.mark.parametrize(
    ("values", "margins", "expected_ids", "expected_certified", "expected_undecided"),
    [
        ([1, 3, -9, 2], 0, [1, 3, 0], [True, True, True], []),
        ([1, 0, -9, 1e-9], 0, [0, NO_REASON, NO_REASON], [True, False, False], []),
        ([2, 2, 1, 0], 0, [0, 1, 2], [False, False, True], []),
        ([5, 4.9, 3, 1], 0.1, [0, 1, 2], [False, False, True], [0, 1]),
        ([5, 4, 3, 1], [0.1, 0.1, 0.1, 3], [0, 1, 2], [True, False, False], [1, 2, 3]),
        ([5, 4, 0.05, -1], 0.1, [0, 1, 2], [True, True, False], [2]),
        ([5, 0, -0.05, -1], 0.1, [0, NO_REASON, NO_REASON], [True, False, False], [2]),
        ([3, 2, 1, 0], np.inf, [0, 1, 2], [False, False, False], [0, 1, 2, 3]),
    ],
    ids=["exact", "short", "tie", "overlap", "distant competitor", "sign", "missing", "unknown"],
)
def test_rank_is_certified_only_if_its_interval_is_separate(
    values, margins, expected_ids, expected_certified, expected_undecided
):
    ranking = build_ranking(values, margins)
    assert ranking.reason_ids[0].tolist() == expected_ids
    assert ranking.is_certified[0].tolist() == expected_certified
    assert np.flatnonzero(ranking.find_undecided_features()).tolist() == expected_undecided


def test_certified_ranks_are_right_whenever_intervals_cover():
    rng = np.random.default_rng(0)
    true_values = rng.normal(size=(5000, 6))
    margins = rng.exponential(0.15, true_values.shape)
    ranking = ReasonRanking(true_values + margins * rng.uniform(-1, 1, margins.shape), margins, 3)
    truth = ReasonRanking.from_exact_values(true_values, 3)
    assert ranking.is_certified.mean() > 0.2
    assert (ranking.reason_ids == truth.reason_ids)[ranking.is_certified].all()

    other_values = true_values + rng.normal(0, 0.3, true_values.shape)
    other_ids = ReasonRanking.from_exact_values(other_values, 3).reason_ids
    is_match, is_decided = ranking.compare_reasons(other_ids)
    is_true_match = (np.sort(other_ids) == np.sort(truth.reason_ids)).all(axis=1)
    assert set(is_match[is_decided]) == {False, True}
    np.testing.assert_array_equal(is_match[is_decided], is_true_match[is_decided])
    np.testing.assert_array_equal(truth.compare_reasons(other_ids)[0], is_true_match)


@pytest.mark.parametrize(
    ("other_ids", "expected"),
    [([1, 0], True), ([0, 2], True), ([1, 2], False), ([0, NO_REASON], False), ([0, 3], False)],
)
def test_reason_sets_match_regardless_of_order_and_ties(other_ids, expected):
    is_match, is_decided = build_ranking([3, 2, 2, 0], top_k=2).compare_reasons(
        np.array([other_ids])
    )
    assert is_match.tolist() == [expected]
    assert is_decided.all()
