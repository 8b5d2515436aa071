"""The split into row blocks, and what derived contexts share with their parent."""

import numpy as np
import pytest
from audit_helpers import MODEL, TRAIN, X

from xaudit.evaluation import row_blocks
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task


@pytest.fixture
def context(monkeypatch):
    monkeypatch.setattr(row_blocks, "ROW_BLOCK_SIZE", 20)
    return EvaluationContext(build_task(MODEL, X, background=TRAIN[0]))


@pytest.mark.parametrize(
    ("row_count", "expected"),
    [(1, [1]), (4096, [4096]), (6143, [6143]), (6144, [4096, 2048]), (8193, [4096, 4097])],
)
def test_split_rows_merges_short_remainder(row_count, expected):
    assert [len(block) for block in row_blocks.split_rows(row_count)] == expected


def test_block_contexts_share_row_independent_work(context):
    for block in context.row_blocks:
        block_context = context.select_rows(block)
        assert block_context.executor is context.executor
        assert block_context.model_variants is context.model_variants
        assert block_context.get_resampled_background(0) is context.get_resampled_background(0)
        pool_ids = context.get_pool_ids()[block.row_slice]
        np.testing.assert_array_equal(block_context.get_pool_ids(), pool_ids)


def test_block_contexts_have_distinct_random_streams(context):
    draws = {context.select_rows(block).create_rng("ties").random() for block in context.row_blocks}
    assert len(draws) == 3


def test_with_task_keeps_executor_and_random_streams(context):
    block_context = context.select_rows(context.row_blocks[1])
    nested = block_context.with_task(block_context.task)
    assert nested.executor is context.executor
    assert nested.cache is not block_context.cache
    assert nested.create_rng("ties").random() == block_context.create_rng("ties").random()
