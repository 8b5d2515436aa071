"""Reading a torch `Dataset` or `DataLoader` once, into the containers that the codecs take."""

import sys
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import is_tensor, to_numpy
from xaudit.data.layouts import is_pil_image
from xaudit.data.limits import check_stream_size
from xaudit.errors import InputError
from xaudit.random_state import fork_global_rng
from xaudit.spooling import RowSpool

_DATASET_BATCH_SIZE = 16
_REREAD_ROW_COUNT = 32


class LabeledRows(NamedTuple):
    """A dataset's inputs, and its labels if its items have any and they are needed."""

    inputs: Any
    labels: Any = None


def is_torch_dataset(data: Any) -> bool:
    """Return whether `data` is a `Dataset` or a `DataLoader`, without importing torch."""
    module = sys.modules.get("torch.utils.data")
    return module is not None and isinstance(data, module.Dataset | module.DataLoader)


def read_dataset(data: Any, name: str, needs_labels: bool = False) -> LabeledRows:
    """Read every row once, in the dataset's order, with the global generators seeded and restored.

    Args:
        data: A `Dataset` or `DataLoader` whose items are `x` or `(x, y)`.
        name: Parameter name for error messages.
        needs_labels: Whether to read each `y`.

    Returns:
        Each as a list of texts or PIL images, or as a tensor or array that is spooled if large.
    """
    inputs = _Column(f"the inputs of {name}")
    labels = _Column(f"the labels of {name}")
    with fork_global_rng(0):
        loader = _build_ordered_loader(data, name)
        for batch in map(_split_batch, loader):
            if _is_text_batch(batch.inputs) and _is_text_batch(batch.labels):
                raise InputError(
                    f"Each item of {name} is two texts, which may be a pair or a text and its "
                    "label. Pass a list of pairs or of texts, or return numeric labels."
                )
            inputs.append(batch.inputs)
            if needs_labels and batch.labels is not None:
                labels.append(batch.labels)
    if not inputs.row_count:
        raise InputError(f"{name} yields no rows. Pass a dataset that isn't empty or exhausted.")
    expected_count = inputs.row_count if _is_iterable(loader) else len(loader.sampler)
    if inputs.row_count != expected_count:
        raise InputError(
            f"{name} has {expected_count} items, but its collate_fn returned {inputs.row_count} "
            "rows. Pass a loader that returns one row per item, with rows on the first axis."
        )
    rows = inputs.to_container()
    if getattr(rows, "ndim", None) == 1:
        raise InputError(
            f"Each input of {name} is a single number, but must have at least one axis. Return "
            "each row as one tensor or array, since a tuple or list is read as (x, y)."
        )
    return LabeledRows(rows, labels.to_container() if labels.row_count else None)


def check_repeatable(data: Any, inputs: Any, name: str) -> None:
    """Raise `InputError` if the first rows differ when read singly and under another seed.

    Args:
        data: A `Dataset` or `DataLoader`. An exhausted iterator has nothing to compare.
        inputs: What `read_dataset` returned for it.
        name: Parameter name for error messages.
    """
    with fork_global_rng(1):
        batches = islice(_build_ordered_loader(data, name, batch_size=1), _REREAD_ROW_COUNT)
        for row_index, (batch, expected) in enumerate(zip(batches, inputs, strict=False)):
            if not _is_same_row(_split_batch(batch).inputs, expected):
                raise InputError(
                    f"Row {row_index} of {name} differs when it is read again alone, so its rows "
                    "can't be matched with the dataset's. Remove any random augmentation, "
                    "shuffling inside the dataset, or collate_fn that reorders or mixes rows."
                )


def _is_same_row(batch: Any, expected: Any) -> bool:
    if isinstance(expected, str):
        return list(batch) == [expected]
    actual = to_numpy(batch[0] if is_pil_image(expected) else batch).ravel()
    expected = to_numpy(expected).ravel()
    if actual.shape != expected.shape:
        return False
    return np.allclose(actual, expected, atol=1e-6, equal_nan=True)


def _is_iterable(loader: Any) -> bool:
    from torch.utils.data import IterableDataset

    return isinstance(loader.dataset, IterableDataset)


def _build_ordered_loader(data: Any, name: str, batch_size: int | None = None) -> Any:
    """Build a loader of all rows in order. The user's loader and its generator aren't advanced."""
    from torch.utils.data import DataLoader

    if not isinstance(data, DataLoader):
        return DataLoader(data, batch_size or _DATASET_BATCH_SIZE, collate_fn=_collate_items)
    if type(data).__iter__ is not DataLoader.__iter__ or data.batch_size is None:
        raise InputError(
            f"{name} is a {type(data).__name__} with its own __iter__, a batch_sampler or "
            "batch_size=None, so the order of its rows is unknown. Pass its dataset, or a "
            "DataLoader with a batch_size."
        )
    batch_size = batch_size or data.batch_size
    if _is_iterable(data):  # workers would interleave its rows, or each repeat all of them
        return DataLoader(data.dataset, batch_size, collate_fn=data.collate_fn)
    return DataLoader(
        data.dataset,
        batch_size,
        sampler=_get_sampled_indices(data.sampler, name),
        num_workers=data.num_workers,
        collate_fn=data.collate_fn,
        timeout=data.timeout,
        worker_init_fn=data.worker_init_fn,
        multiprocessing_context=data.multiprocessing_context,
    )


def _get_sampled_indices(sampler: Any, name: str) -> Sequence[int]:
    """Return the indices that a sampler yields in each epoch, before any shuffling."""
    from torch.utils.data import RandomSampler, SequentialSampler, SubsetRandomSampler

    if isinstance(sampler, Sequence | np.ndarray) or is_tensor(sampler):
        return to_numpy(sampler).tolist()
    if type(sampler) is SubsetRandomSampler:
        return to_numpy(sampler.indices).tolist()
    is_permutation = (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )
    if is_permutation or type(sampler) is SequentialSampler:
        return range(len(sampler))
    raise InputError(
        f"{name} has a {type(sampler).__name__} that may omit or repeat rows, but each row must be "
        "read once. Pass its dataset, or a Subset of it."
    )


def _collate_items(items: Sequence[Any]) -> Any:
    """Collate as torch does, except that arrays stay arrays and PIL images stay a list."""
    first_item = items[0]
    if isinstance(first_item, tuple | list):
        return [_collate_items(column) for column in zip(*items, strict=True)]
    if isinstance(first_item, Mapping):
        return first_item  # refused by `_Column`
    if _is_object_row(first_item):
        return list(items)
    if len(shapes := {tuple(np.shape(item)) for item in items}) > 1:
        raise InputError(
            f"The dataset's items have the shapes {sorted(shapes)}, but must have one shape. "
            "Resize or pad them in the dataset."
        )
    return sys.modules["torch"].stack(list(items)) if is_tensor(first_item) else np.stack(items)


def _is_object_row(row: Any) -> bool:
    return isinstance(row, str) or is_pil_image(row)


def _is_text_batch(batch: Any) -> bool:
    return isinstance(batch, tuple | list) and any(isinstance(row, str) for row in batch)


def _split_batch(batch: Any) -> LabeledRows:
    """Separate a batch of `(x,)` or `(x, y)` items; any other batch is the inputs."""
    is_split = isinstance(batch, tuple | list) and len(batch) in (1, 2)
    return LabeledRows(*batch) if is_split and not _is_object_row(batch[0]) else LabeledRows(batch)


class _Column:
    """Accumulates the inputs or the labels of all batches.

    Args:
        description: Names them in error messages.
    """

    def __init__(self, description: str) -> None:
        self._description = description
        self._objects: list[Any] = []
        self._spool = RowSpool()
        self._row_format: str | None = None
        self._is_tensor = False

    @property
    def row_count(self) -> int:
        return len(self._objects) + self._spool.row_count

    def append(self, batch: Any) -> None:
        """Add one batch: a tensor, a numeric array, or a sequence of texts or PIL images."""
        if isinstance(batch, tuple | list) and all(map(_is_object_row, batch)):
            self._check_format("texts or PIL images")
            self._objects += batch
        elif is_tensor(batch) or (isinstance(batch, np.ndarray) and batch.dtype.kind in "biuf"):
            block = np.atleast_1d(to_numpy(batch))
            self._check_format(f"{batch.dtype} rows of shape {block.shape[1:]}")
            self._is_tensor = is_tensor(batch)
            self._spool.append(block)
        else:
            raise InputError(
                f"A batch of {self._description} is a {type(batch).__name__}, but each item must "
                "be x or (x, y), where each is a tensor, a numeric array, a text or a PIL image. "
                "Wrap the dataset so that it returns only those."
            )
        check_stream_size(self.row_count, self._spool.byte_count, self._description)

    def to_container(self) -> Any:
        """Return all rows in the container type of the batches."""
        if self._objects:
            return self._objects
        array = self._spool.to_array()
        return sys.modules["torch"].from_numpy(array) if self._is_tensor else array

    def _check_format(self, row_format: str) -> None:
        self._row_format = self._row_format or row_format
        if row_format != self._row_format:
            raise InputError(
                f"From row {self.row_count} on, {self._description} are {row_format}, but before "
                f"it they are {self._row_format}. Convert them to one shape and dtype."
            )
