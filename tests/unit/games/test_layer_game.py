"""LayerGame against manual ablations with forward hooks."""

from dataclasses import replace

import numpy as np
import pytest
from concept_helpers import (
    BACKGROUND,
    IMAGE_BACKGROUND,
    IMAGE_INPUTS,
    INPUTS,
    SkipConnectionNetwork,
    to_tensor,
)

from xaudit.explainers.shapley.game_solvers import compute_exact_values, estimate_values
from xaudit.games.layer import build_layer_accessor, build_layer_game
from xaudit.tasks.builder import build_task

torch = pytest.importorskip("torch")
nn = torch.nn

ROW_COUNT = 5
UNIT_COUNT = 4
DIRECTIONS = np.array([[1.0, 0, 0, 0], [0.6, 0.8, 0, 0], [0, 1, 1, 1]])  # not orthogonal


class Setting:
    """A network whose layer `layer_name` has four units, with its task and games."""

    def __init__(self, architecture, **task_options):
        self.layer_name = "inner" if architecture == "skip" else "1"
        self.inputs = (IMAGE_INPUTS if architecture == "cnn" else INPUTS)[:ROW_COUNT]
        self.background = IMAGE_BACKGROUND if architecture == "cnn" else BACKGROUND
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.network = build_network(architecture).eval()
        self.task = build_task(
            self.network, self.inputs, background=self.background, **task_options
        )

    def build_game(self, directions=None):
        task = self.task
        layers = build_layer_accessor(task.model, self.layer_name)
        return build_layer_game(
            layers, self.layer_name, task.inputs, task.target, task.background.inputs, directions
        )

    def predict_with_hook(self, inputs, hook):
        layer = self.network.get_submodule(self.layer_name)
        with torch.no_grad(), layer.register_forward_hook(lambda _, __, output: hook(output)):
            return self.network(to_tensor(inputs)).numpy()

    def compute_activations(self, inputs):
        """Return (row_count, unit_count) activations, averaged over an image's positions."""
        outputs = []
        self.predict_with_hook(inputs, outputs.append)
        return outputs[0].reshape(len(inputs), UNIT_COUNT, -1).mean(dim=2).numpy()

    def compute_edited_scores(self, scales, shifts):
        """Return the target scores with each unit scaled and shifted at every position."""

        def edit_output(output):
            shape = (-1, UNIT_COUNT, *[1] * (output.ndim - 2))
            return output * to_tensor(scales).reshape(shape) + to_tensor(shifts).reshape(shape)

        outputs = self.predict_with_hook(self.inputs, edit_output)
        return outputs[np.arange(ROW_COUNT), self.task.output_indices]


def build_network(architecture):
    if architecture == "skip":
        return SkipConnectionNetwork()
    if architecture == "cnn":
        head = nn.Conv2d(UNIT_COUNT, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 3)
        return nn.Sequential(nn.Conv2d(3, UNIT_COUNT, 3), nn.Tanh(), *head)
    head = nn.Linear(UNIT_COUNT, 8), nn.Tanh(), nn.Linear(8, 3)
    return nn.Sequential(nn.Linear(12, UNIT_COUNT), nn.Tanh(), *head)


def sample_coalitions(*shape):
    return np.random.default_rng(0).random(shape) < 0.5


@pytest.fixture(scope="module", params=["mlp", "cnn", "skip"])
def setting(request):
    return Setting(request.param)


def test_unit_removal_matches_mean_ablation_hook(setting):
    coalitions = sample_coalitions(ROW_COUNT, 1, 6, UNIT_COUNT)
    scores = setting.build_game().evaluate_coalitions(coalitions)
    means = setting.compute_activations(setting.background).mean(axis=0)
    for index in range(6):
        is_present = coalitions[:, 0, index]
        expected = setting.compute_edited_scores(is_present, np.where(is_present, 0, means))
        np.testing.assert_allclose(scores[:, 0, index], expected, atol=1e-5)


@pytest.mark.parametrize("removed", [[0], [0, 1], [1, 2], [0, 1, 2]])
def test_direction_removal_matches_joint_projection_hook(setting, removed):
    coalition = ~np.isin(np.arange(3), removed)
    scores = setting.build_game(DIRECTIONS).evaluate_coalitions(coalition[None])
    means = setting.compute_activations(setting.background).mean(axis=0)
    centered = setting.compute_activations(setting.inputs) - means
    basis, _ = np.linalg.qr(DIRECTIONS[removed].T)
    expected = setting.compute_edited_scores(np.ones(UNIT_COUNT), -centered @ basis @ basis.T)
    np.testing.assert_allclose(scores[:, 0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("directions", [None, DIRECTIONS, np.zeros((2, UNIT_COUNT))])
def test_full_coalition_gives_the_prediction(setting, directions):
    game = setting.build_game(directions)
    scores = game.evaluate_coalitions(np.ones((1, game.shape[2]), dtype=bool))
    np.testing.assert_allclose(scores[:, 0, 0], setting.task.prediction, atol=1e-5)


@pytest.mark.parametrize("directions", [None, DIRECTIONS])
def test_selected_rows_and_draws_match_the_whole_game(setting, directions):
    game = setting.build_game(directions)
    coalitions = sample_coalitions(6, game.shape[2])
    subgame = game.select_rows(slice(1, None)).select_rows(np.array([3, 0, 3]))
    subgame = subgame.select_draws(np.zeros(2, dtype=int))
    expected = game.evaluate_coalitions(coalitions)[[4, 1, 4]].repeat(2, axis=1)
    np.testing.assert_allclose(subgame.evaluate_coalitions(coalitions), expected, atol=1e-5)
    np.testing.assert_array_equal(subgame.displacements, game.displacements[[4, 1, 4]])


def test_removal_order_matches_its_coalitions(setting):
    game = setting.build_game().select_draws(np.zeros(2, dtype=int))
    ranks = np.random.default_rng(0).random(game.shape).argsort(axis=-1)
    removal_counts = np.array([0, 1, 3, 4])
    expected = game.evaluate_coalitions(ranks[:, :, None] >= removal_counts[:, None])
    np.testing.assert_array_equal(game.evaluate_removal_order(ranks, removal_counts), expected)


def test_null_feature_does_not_change_scores(setting):
    game = setting.build_game()
    coalitions = sample_coalitions(8, UNIT_COUNT + 1)
    scores = replace(game, null_feature_count=1).evaluate_coalitions(coalitions)
    np.testing.assert_array_equal(scores, game.evaluate_coalitions(coalitions[:, :-1]))


def test_scores_do_not_depend_on_the_memory_limit():
    coalitions = sample_coalitions(ROW_COUNT, 1, 40, 3)
    expected = Setting("mlp").build_game(DIRECTIONS).evaluate_coalitions(coalitions)
    game = Setting("mlp", memory_mb=0.001).build_game(DIRECTIONS)
    np.testing.assert_allclose(game.evaluate_coalitions(coalitions), expected, atol=1e-5)


@pytest.mark.parametrize("game_kind", ["input", "units", "directions"])
def test_sampled_shapley_values_match_exact_values_on_any_game(game_kind):
    setting = Setting("mlp")
    if game_kind == "input":
        game = setting.task.build_game(setting.task.background.inputs[:3])
    else:
        game = setting.build_game(DIRECTIONS if game_kind == "directions" else None)
    empty_scores = game.evaluate_coalitions(np.zeros((1, game.shape[2]), dtype=bool))[..., 0]
    values, errors = estimate_values(game, setting.task.prediction, empty_scores, 0.01, 512, 0)
    np.testing.assert_array_less(np.abs(values - compute_exact_values(game)), 5 * errors + 1e-5)
