"""The interface of a game."""

from abc import ABC, abstractmethod
from typing import Self

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray


class Game(ABC):
    """Gives the target score of each row when only a coalition of its features is present.

    Each row has `draw_count` baselines, each of which replaces the absent features in turn.
    Coalitions and scores are NumPy arrays; where the model runs is the implementation's concern.
    """

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """(row_count, draw_count, feature_count)."""

    @abstractmethod
    def select_rows(self, row_indices: IntArray | slice) -> Self:
        """Return the game of these rows, sharing all precomputed state."""

    @abstractmethod
    def select_draws(self, draw_indices: IntArray) -> Self:
        """Return the game with these draws of every row. Indices may repeat."""

    @abstractmethod
    def evaluate_coalitions(self, coalitions: BoolArray) -> FloatArray:
        """Evaluate the model with the features outside each coalition replaced by baselines.

        Args:
            coalitions: True where a feature is present; broadcasts to
                (row_count, draw_count, coalition_count, feature_count).

        Returns:
            Target scores of shape (row_count, draw_count, coalition_count).
        """

    def evaluate_removal_order(self, ranks: IntArray, removal_counts: IntArray) -> FloatArray:
        """Evaluate the model while features are replaced by baselines in rank order.

        Args:
            ranks: Removal rank of each feature; broadcasts to
                (row_count, draw_count, feature_count).
            removal_counts: Number of features removed at each step, increasing.

        Returns:
            Target scores of shape (row_count, draw_count, len(removal_counts)).
        """
        ranks = np.expand_dims(ranks, tuple(range(3 - ranks.ndim)))
        return self.evaluate_coalitions(ranks[:, :, None] >= removal_counts[:, None])
