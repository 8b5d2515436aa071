"""The game of a table whose removed features are drawn given the kept ones."""

from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.background import Baselines
from xaudit.games.base import Game
from xaudit.games.input import InputGame


class ConditionalGame(InputGame):
    """Calls the whole model on the draws of `baselines.sampler`, which are new rows.

    A transformed baseline is its index in the background.
    """

    def _prepare_rows(self, inputs: FloatArray, baselines: Baselines) -> None:
        self._remote_map = None  # a payload has only some baselines, but the sampler indexes all
        self._transformed_inputs = inputs
        self._transformed_baselines = np.arange(len(baselines.values))

    def evaluate_removal_order(self, ranks: IntArray, removal_counts: IntArray) -> FloatArray:
        return Game.evaluate_removal_order(self, ranks, removal_counts)

    def _predict_coalitions(self, inputs: Any, baselines: Any, coalitions: BoolArray) -> FloatArray:
        is_kept = self.feature_mask.base.expand(coalitions, True)
        rows = self.baselines.fill_removed(inputs, baselines, is_kept).reshape(-1, inputs.shape[1])
        outputs = self.model.predict_batch(self.model.call_model, rows)
        return outputs.reshape(*coalitions.shape[:2], -1)
