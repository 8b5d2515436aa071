"""The interfaces that deletion curves need. Input features and layer features both have them."""

from typing import Any, Protocol

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.games.base import Game
from xaudit.results.explanation import Meaning


class RemovalContext[GameType: Game = Any](Protocol):
    """The games and samples that removal orders are tested on; see `EvaluationContext`.

    An implementation also has the attributes that `memoize` and `cache_on_disk` read.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """(row_count, feature_count)."""

    @property
    def data_kind(self) -> str:
        """The kind of data that the features belong to, such as "table" or "layer"."""

    @property
    def predictions(self) -> FloatArray:
        """The target scores with all features present, shape (row_count,)."""

    def create_rng(self, *purpose: object) -> np.random.Generator:
        """Create the random stream for `purpose`."""

    def resolve_scheme(self, meaning: Meaning, scheme: str | None = None) -> str:
        """Return the removal scheme that tests `meaning`; `scheme` overrides the default."""

    def get_lengths(self) -> IntArray:
        """Return each row's number of features, shape (row_count,)."""

    def get_padding_mask(self) -> BoolArray:
        """Return whether each feature is padding, shape (row_count, feature_count)."""

    def get_partner_indices(self) -> IntArray:
        """Pair each row with another; shape (row_count,)."""

    def get_game(self, scheme: str, draw_count: int, purpose: str = "scoring") -> GameType:
        """Return the game of a removal scheme. Each purpose has independent draws."""

    def get_displacements(self, game: GameType) -> FloatArray:
        """Return inputs minus baselines, shape (row_count, draw_count, feature_count)."""


class RemovalCase(Protocol):
    """Values to test by removal, such as an `EvaluationCase` or a `LayerCase`."""

    @property
    def context(self) -> RemovalContext:
        """The context whose features the values refer to."""

    @property
    def values(self) -> FloatArray:
        """Shape (row_count, feature_count)."""

    @property
    def meaning(self) -> Meaning:
        """The meaning of the values."""

    @property
    def pool_ids(self) -> IntArray | None:
        """Each row's pool, if rows share random samples."""
