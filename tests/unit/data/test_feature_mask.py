"""`FeatureMask` against loops over its definition."""

import numpy as np
import pytest

from xaudit.data.feature_mask import NEVER_REMOVED, FeatureMask

SHARED_IDS = {
    "identity": np.arange(6),
    "groups": np.array([1, 0, 1, 2, 0, 2]),
    "never removed": np.array([0, NEVER_REMOVED, 1, 1, NEVER_REMOVED, 2]),
    "channels": np.broadcast_to(np.arange(6).reshape(2, 3), (3, 2, 3)),
    "embeddings": np.indices((3, 4))[0],
}


@pytest.mark.parametrize("feature_ids", SHARED_IDS.values(), ids=SHARED_IDS)
def test_shared_mask_sums_and_expands_by_feature_id(feature_ids):
    mask = FeatureMask.from_ids(feature_ids)
    values = np.random.default_rng(0).normal(size=(2, 5, *feature_ids.shape))
    sums = [values[..., feature_ids == index].sum(axis=-1) for index in range(mask.feature_count)]
    np.testing.assert_allclose(mask.aggregate(values), np.stack(sums, axis=-1))
    expanded = mask.expand(np.arange(mask.feature_count), NEVER_REMOVED)
    np.testing.assert_array_equal(expanded, feature_ids)
    assert mask.element_counts.sum() == (feature_ids != NEVER_REMOVED).sum()


@pytest.mark.parametrize("seed", range(5))
def test_per_row_mask_equals_shared_mask_of_each_row(seed):
    rng = np.random.default_rng(seed)
    base = FeatureMask.from_ids(SHARED_IDS["channels"])
    mask = base.group_per_row(10 * rng.integers(3, size=(4, 6)))
    values = rng.normal(size=(4, 3, 2, 3))
    sums = mask.aggregate(values)
    for row_index, length in enumerate(mask.lengths):
        row_mask = mask.get_row_mask(row_index)
        np.testing.assert_allclose(sums[row_index, :length], row_mask.aggregate(values[row_index]))
        assert not sums[row_index, length:].any()
        expected = row_mask.expand(sums[row_index], 0)
        np.testing.assert_array_equal(mask.expand(sums, 0)[row_index], expected)


def test_truncated_mask_never_removes_padding():
    mask = FeatureMask.from_ids(np.arange(3)).truncate_per_row(np.array([3, 1]))
    assert mask.select_rows(np.array([1])).lengths.tolist() == [1]
    is_present = mask.expand(np.zeros((2, 3), dtype=bool), True)
    assert is_present.tolist() == [[False, False, False], [False, True, True]]
