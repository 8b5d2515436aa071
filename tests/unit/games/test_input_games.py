"""`InputGame` and `TorchGame` against mixing each row by hand."""

from itertools import product

import numpy as np
import pytest

from xaudit.data.background import Baselines
from xaudit.data.feature_mask import NEVER_REMOVED, FeatureMask
from xaudit.games.base import Game
from xaudit.games.input import InputGame
from xaudit.tasks.builder import build_task

torch = pytest.importorskip("torch")

from xaudit.games.pytorch import TorchGame  # noqa: E402

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
INPUTS, BASELINE_VALUES = np.random.default_rng(0).normal(size=(2, 4, 5))
BASELINES = Baselines(BASELINE_VALUES, np.array([[0, 1], [2, 3], [1, 1], [3, 0]]))
COLUMNS = FeatureMask.from_ids(np.arange(5))
FEATURE_MASKS = {
    "columns": COLUMNS,
    "fixed column": FeatureMask.from_ids(np.array([0, 1, NEVER_REMOVED, 1, 2])),
    "regions": COLUMNS.group_per_row(np.random.default_rng(1).integers(3, size=(4, 5))),
    "padding": COLUMNS.truncate_per_row(np.array([5, 2, 3, 1])),
}


def build_network_task(device, memory_mb=64):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        layers = torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3)
    network = torch.nn.Sequential(*layers).double().to(device).eval()
    return build_task(
        network, INPUTS, target=[0, 2, 1, 2], output="probability", memory_mb=memory_mb
    )


@pytest.fixture(params=product([InputGame, TorchGame], DEVICES, FEATURE_MASKS, [64, 2e-4]), ids=str)
def game(request):
    game_class, device, mask_name, memory_mb = request.param
    task = build_network_task(device, memory_mb)
    return game_class(task.model, task.inputs, task.target, BASELINES, FEATURE_MASKS[mask_name])


def test_coalition_scores_match_manual_mixing(game):
    coalitions = np.random.default_rng(2).random((4, 2, 7, game.shape[2])) < 0.5
    expected = np.empty((4, 2, 7))
    for row, draw, index in np.ndindex(expected.shape):
        feature_ids = game.feature_mask.get_row_mask(row).feature_ids
        is_present = (feature_ids == NEVER_REMOVED) | coalitions[row, draw, index, feature_ids]
        mixed = np.where(is_present, INPUTS[row], BASELINE_VALUES[BASELINES.indices[row, draw]])
        expected[row, draw, index] = game.model.predict(mixed[None])[0, [0, 2, 1, 2][row]]
    np.testing.assert_allclose(game.evaluate_coalitions(coalitions), expected)
    selected = game.select_rows(np.array([3, 1])).evaluate_coalitions(coalitions[[3, 1]])
    np.testing.assert_allclose(selected, expected[[3, 1]])


def test_removal_order_scores_match_coalition_scores(game):
    ranks = np.argsort(np.random.default_rng(3).random(game.shape))
    removal_counts = np.arange(game.shape[2] + 1)
    expected = Game.evaluate_removal_order(game, ranks, removal_counts)
    np.testing.assert_allclose(game.evaluate_removal_order(ranks, removal_counts), expected)


@pytest.mark.parametrize("is_magnitude", [False, True])
def test_linear_effects_match_finite_differences(game, is_magnitude):
    row = 2
    feature_ids = game.feature_mask.get_row_mask(row).feature_ids
    coalitions = np.random.default_rng(4).random((7, game.shape[2])) < 0.5
    baseline_indices = np.arange(7) % 4
    baselines = BASELINE_VALUES[baseline_indices]
    is_present = (feature_ids == NEVER_REMOVED) | coalitions[:, feature_ids]
    mixed = np.where(is_present, INPUTS[row], baselines)
    # It equals no score, and gives drops of both signs.
    prediction = np.median(game.model.predict(mixed)[:, 1]) + 1e-4 if is_magnitude else None

    def sum_scores(inputs):
        scores = game.model.predict(inputs)[:, 1]
        return (-np.abs(prediction - scores) if is_magnitude else scores).sum()

    displacements = 1e-6 * (INPUTS[row] - baselines)
    steps = [displacements * (feature_ids == index) for index in range(feature_ids.max() + 1)]
    expected = [(sum_scores(mixed + step) - sum_scores(mixed - step)) / 2e-6 for step in steps]
    row_game = game.select_rows(np.array([row]))
    actual = row_game.sum_linear_effects(baseline_indices, coalitions, prediction)
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-8)


@pytest.mark.parametrize("device", DEVICES)
def test_task_builds_game_on_model_device(device):
    game = build_network_task(device).build_game(BASELINE_VALUES)
    assert type(game) is {"cpu": InputGame, "cuda": TorchGame}[device]
    assert game.shape == (4, 4, 5)
