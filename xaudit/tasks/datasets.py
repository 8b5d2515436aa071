"""Replacing the torch datasets and loaders among the user's arguments by their rows."""

from typing import Any, NamedTuple

from xaudit.data.torch_datasets import (
    LabeledRows,
    check_repeatable,
    is_torch_dataset,
    read_dataset,
)
from xaudit.errors import InputError


class DataArguments(NamedTuple):
    """The arguments of these names, with no dataset or loader left in them."""

    X: Any
    y: Any
    train: Any
    background: Any


def read_dataset_arguments(
    X: Any,
    y: Any = None,
    train: Any = None,
    background: Any = None,
    *,
    sample_weight: Any = None,
    uses_y: bool = False,
) -> DataArguments:
    """Read each dataset or loader once. Other arguments are returned unchanged.

    Args:
        X: The rows to explain. A dataset must give the same rows on each pass.
        y: Their labels, which take precedence over a dataset's.
        train: A dataset of `(x, y)` items, or `(X_train, y_train)`.
        background: The reference rows.
        sample_weight: The training rows' weights, which like `y_train` are paired by position.
        uses_y: Whether to take `y` from the items of X, if it is None.
    """
    rows_by_id: dict[int, LabeledRows] = {}

    def read_rows(data: Any, name: str, needs_labels: bool, is_paired: bool) -> LabeledRows:
        if not is_torch_dataset(data):
            return LabeledRows(data)
        if id(data) not in rows_by_id:
            rows_by_id[id(data)] = read_dataset(data, name, needs_labels or data is train)
            if is_paired:
                check_repeatable(data, rows_by_id[id(data)].inputs, name)
        return rows_by_id[id(data)]

    needs_y = uses_y and y is None
    X, labels = read_rows(X, "X", needs_labels=needs_y, is_paired=True)
    if is_torch_dataset(train):
        train = read_rows(train, "train", needs_labels=True, is_paired=sample_weight is not None)
        if train.labels is None:
            raise InputError(
                "The items of train have no labels, but must be (x, y). Return both from the "
                "dataset, or pass train=(dataset, y_train)."
            )
    elif isinstance(train, tuple | list) and len(train) == 2:
        train = read_rows(train[0], "X_train", needs_labels=False, is_paired=True).inputs, train[1]
    background = read_rows(background, "background", needs_labels=False, is_paired=False).inputs
    return DataArguments(X, labels if needs_y else y, train, background)
