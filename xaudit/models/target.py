"""Targets: the one number per row that an explanation attributes to the features."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from xaudit.arrays import IntArray, is_tensor
from xaudit.errors import NotApplicableError


class Target(ABC):
    """Maps a batch of model outputs to one score per row."""

    @abstractmethod
    def compute_scores(self, outputs: Any) -> Any:
        """Compute the scores, differentiably if `outputs` is a tensor.

        Args:
            outputs: Array or tensor of shape (row_count, ..., output_count).

        Returns:
            Scores of the same type, of shape (row_count, ...).
        """

    @abstractmethod
    def select_rows(self, row_indices: IntArray | slice) -> Self:
        """Return the target of these rows. Indices may repeat."""

    @property
    def output_indices(self) -> IntArray:
        """Each row's output column, for methods that read a model's structure per output."""
        raise NotApplicableError(
            f"This needs a class or an output column as the target, not a {type(self).__name__}."
        )


@dataclass(frozen=True, eq=False)
class OutputIndexTarget(Target):
    """One output column per row: a class, or the output of a regression.

    Attributes:
        indices: Output columns, of shape (row_count,).
    """

    indices: IntArray

    def compute_scores(self, outputs: Any) -> Any:
        if not is_tensor(outputs):
            return outputs[np.arange(len(outputs)), ..., self.indices]
        indices = outputs.new_tensor(self.indices, dtype=int)
        indices = indices.reshape(-1, *[1] * (outputs.ndim - 1)).expand(*outputs.shape[:-1], 1)
        return outputs.gather(-1, indices)[..., 0]

    def select_rows(self, row_indices: IntArray | slice) -> OutputIndexTarget:
        return OutputIndexTarget(self.indices[row_indices])

    @property
    def output_indices(self) -> IntArray:
        return self.indices
