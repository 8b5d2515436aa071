"""Concepts and neurons as the features of deletion curves, one layer at a time."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.deletion_curves import compute_gap
from xaudit.evaluation.memoization import memoize
from xaudit.execution.executor import Executor
from xaudit.games.layer import LayerGame, build_layer_accessor, build_layer_game
from xaudit.results.concepts import ConceptExplanation, LayerExplanation
from xaudit.results.explanation import Meaning


@dataclass(eq=False)
class LayerContext:
    """The `RemovalContext` of one layer's features. Its only removal scheme is mean ablation.

    Attributes:
        input_context: The context of the same rows, which supplies the random streams.
        game: The game over the layer's features.
        is_shared: Whether its memoized work pauses the time limit.
    """

    data_kind: ClassVar[str] = "layer"

    input_context: EvaluationContext
    game: LayerGame
    is_shared: bool = False
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def shape(self) -> tuple[int, int]:
        row_count, _, feature_count = self.game.shape
        return row_count, feature_count

    @property
    def predictions(self) -> FloatArray:
        return self.input_context.predictions

    @property
    def executor(self) -> Executor:
        return self.input_context.executor

    @property
    def cache_key(self) -> object:
        game = self.game
        features = game.layer_name, game.layers.is_flat, game.ablation, game.null_feature_count
        return self.input_context.cache_key, features

    def create_rng(self, *purpose: object) -> np.random.Generator:
        return self.input_context.create_rng(*purpose)

    def resolve_scheme(self, meaning: Meaning, scheme: str | None = None) -> str:
        return "mean"

    def get_lengths(self) -> IntArray:
        return np.full(self.shape[0], self.shape[1])

    def get_padding_mask(self) -> BoolArray:
        return np.zeros(self.shape, dtype=bool)

    def get_partner_indices(self) -> IntArray:
        return self.input_context.get_partner_indices()

    def get_game(self, scheme: str, draw_count: int, purpose: str = "scoring") -> LayerGame:
        return self.game

    def get_displacements(self, game: LayerGame) -> FloatArray:
        return game.displacements[:, None]

    def compute_control_values(self) -> dict[str, FloatArray]:
        """Return named (row_count, feature_count) values that ignore the layers above this one."""
        return {"the activation's distance from its mean": np.abs(self.game.displacements)}


@dataclass(eq=False)
class LayerCase:
    """The `RemovalCase` of an explanation's values in one layer.

    Attributes:
        context: The layer's context.
        values: Contributions of shape (row_count, feature_count).
        pool_ids: Each row's pool, if the explainer shares random samples between rows.
    """

    meaning: ClassVar[Meaning] = "contribution"

    context: LayerContext
    values: FloatArray
    pool_ids: IntArray | None
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @property
    def is_shared(self) -> bool:
        return self.context.is_shared

    @memoize
    def get_gaps(self) -> FloatArray:
        """Return the deletion gaps, shape (row_count,). The metric and the check share them."""
        return compute_gap(self.context, self.values, self.meaning)


@memoize
def get_layer_cases(case: EvaluationCase) -> dict[str, LayerCase]:
    """Split the case of a concept or neuron explanation by layer.

    Each layer gets one null feature with the value zero. Its rank tests the signs of the other
    values, so that even a single concept has an order.

    Args:
        case: The case of a `LayerExplanation`.

    Returns:
        The cases by layer name.
    """
    explanation = cast(LayerExplanation, case.explanation)
    task = case.context.task
    layers = build_layer_accessor(task.model, explanation.layers, explanation.is_flat)
    cases = {}
    for name in layers.names:
        directions = None
        if isinstance(explanation, ConceptExplanation):
            directions = get_directions(explanation, name)
        game = build_layer_game(
            layers, name, task.inputs, task.target, task.background.inputs, directions
        )
        values = case.values[:, np.equal(explanation.layers, name)]
        if case.meaning == "sensitivity":  # a derivative times a displacement predicts a drop
            values = values * game.displacements
        context = LayerContext(case.context, replace(game, null_feature_count=1), case.is_shared)
        cases[name] = LayerCase(context, np.pad(values, [(0, 0), (0, 1)]), case.pool_ids)
    return cases


def get_directions(explanation: ConceptExplanation, layer_name: str) -> FloatArray:
    """Return the directions of one layer's concepts, shape (concept_count, unit_count)."""
    pairs = zip(explanation.layers, explanation.directions, strict=True)
    return np.array([direction for name, direction in pairs if name == layer_name])
