"""The partition of an audit's rows into blocks that are evaluated independently."""

from dataclasses import dataclass
from itertools import pairwise

ROW_BLOCK_SIZE = 4096


@dataclass(frozen=True)
class RowBlock:
    """The rows from `start` up to `stop`. `index` keys the block's random streams."""

    index: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def row_slice(self) -> slice:
        return slice(self.start, self.stop)


def split_rows(row_count: int) -> list[RowBlock]:
    """Split rows into blocks of `ROW_BLOCK_SIZE`.

    Boundaries are fixed, so appending rows changes only the last block. A remainder of less than
    half a block joins the preceding block, because some controls pair the rows of one block.
    """
    block_count = max(1, (row_count + ROW_BLOCK_SIZE // 2) // ROW_BLOCK_SIZE)
    boundaries = [*range(0, block_count * ROW_BLOCK_SIZE, ROW_BLOCK_SIZE), row_count]
    return [RowBlock(index, *bounds) for index, bounds in enumerate(pairwise(boundaries))]
