"""Second differences of a game, whose means are the Shapley interaction indices of pairs."""

import numpy as np
from scipy.special import betaincinv

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.games.base import Game

_MAX_COALITION_ELEMENTS = 2**24
# Each index is the mean second difference if the other features are present with a probability
# from the beta distribution with these parameters.
_BETA_PARAMETERS = {"SII": (1, 1), "k-SII": (1, 1), "STII": (1, 2), "FSII": (2, 2)}


def sample_coalitions(
    rng: np.random.Generator,
    row_count: int,
    draw_count: int,
    feature_count: int,
    index_name: str = "SII",
) -> BoolArray:
    """Sample coalitions as an interaction index of order 2, by its name in shapiq, weighs them.

    Returns:
        Shape (row_count, draw_count, feature_count).
    """
    probabilities = betaincinv(
        *_BETA_PARAMETERS[index_name], rng.random((row_count, draw_count, 1))
    )
    return rng.random((row_count, draw_count, feature_count)) < probabilities


def compute_second_differences(game: Game, coalitions: BoolArray, pairs: IntArray) -> FloatArray:
    """Compute how much more each pair's features add together than separately.

    Args:
        game: The game.
        coalitions: The other features that are present; broadcasts to the game's shape.
        pairs: Feature indices, of shape (row_count or 1, pair_count, 2).

    Returns:
        v(S + i + j) - v(S + i) - v(S + j) + v(S), of shape (row_count, draw_count, pair_count).
    """
    row_count, draw_count, feature_count = game.shape
    # The features to toggle in each evaluation. The last of `masks` toggles none.
    singles = np.column_stack([np.arange(feature_count + 1), np.full(feature_count + 1, -1)])
    toggled = np.hstack([np.broadcast_to(singles, (len(pairs), *singles.shape)), pairs])
    masks = np.eye(feature_count + 1, feature_count, dtype=bool)
    batch_size = _MAX_COALITION_ELEMENTS // (row_count * draw_count * feature_count)
    scores = np.empty((row_count, draw_count, toggled.shape[1]))
    for batch in iter_slices(toggled.shape[1], batch_size):
        toggles = masks[toggled[:, batch, 0]] | masks[toggled[:, batch, 1]]
        scores[..., batch] = game.evaluate_coalitions(coalitions[:, :, None] ^ toggles[:, None])
    changes = scores - scores[..., feature_count, None]
    differences = changes[..., feature_count + 1 :]
    is_reversed: BoolArray = np.zeros(1, dtype=bool)
    for features in np.moveaxis(pairs[:, None], -1, 0):
        differences = differences - np.take_along_axis(changes, features, axis=2)
        is_reversed = is_reversed ^ np.take_along_axis(coalitions, features, axis=2)
    return np.where(is_reversed, -differences, differences)
