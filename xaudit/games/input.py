"""The game that mixes inputs with baselines in host memory."""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from itertools import product
from math import ceil
from typing import Any, Self

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices, to_numpy
from xaudit.data.background import Baselines
from xaudit.data.feature_mask import FeatureMask
from xaudit.execution.threads import RemoteMap
from xaudit.games.base import Game
from xaudit.models.base import ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import Differentiable
from xaudit.models.target import Target
from xaudit.models.verification import VerificationSet

# Maps row indices, draw indices and a slice of coalitions to outputs of shape
# (pair_count, coalition_count, output_count).
type BlockPredictor = Callable[[IntArray, IntArray, slice], FloatArray]

MAX_HELD_SCORES = 2**22
REMOTE_JOB_COUNT = 8
MAX_REMOTE_ROWS = 2048


class InputGame(Game):
    """Replaces input elements by baseline values, after any feature-wise preprocessing.

    Args:
        model: The model to evaluate.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        target: Their targets.
        baselines: The replacement values, and each row's draws from them.
        feature_mask: The players.
        remote_map: Evaluates blocks of rows in other processes, if given.
    """

    def __init__(
        self,
        model: ModelAdapter,
        inputs: FloatArray,
        target: Target,
        baselines: Baselines,
        feature_mask: FeatureMask,
        remote_map: RemoteMap | None = None,
    ) -> None:
        self.model = model
        self.inputs = inputs
        self.target = target
        self.baselines = baselines
        self.feature_mask = feature_mask
        self._remote_map = remote_map
        self._prepare_rows(inputs, baselines)

    def _prepare_rows(self, inputs: FloatArray, baselines: Baselines) -> None:
        """Transform the rows and baselines to the form in which they are mixed."""
        model = self.model
        feature_mask = self.feature_mask
        transformed = None
        self._is_split_rejected = False
        if model.preprocessing_split.needs_verification:
            verification_set = VerificationSet(model, inputs, baselines.values)
            transformed = verification_set.transform_by_split(model.preprocessing_split)
            self._is_split_rejected = transformed is None
        split_ids = self._split.feature_ids
        self._transformed_mask = feature_mask.base
        if split_ids is not None:
            self._transformed_mask = replace(feature_mask.base, feature_ids=split_ids)
        if transformed is None:
            transformed = self._transform(inputs, baselines.values)
        self._transformed_inputs = transformed[: len(inputs)]
        self._transformed_baselines = transformed[len(inputs) :]

    @property
    def shape(self) -> tuple[int, int, int]:
        row_count, draw_count = self.baselines.indices.shape
        return row_count, draw_count, self.feature_mask.feature_count

    def select_rows(
        self, row_indices: IntArray | slice, baseline_indices: IntArray | None = None
    ) -> Self:
        """Return the game of these rows.

        Args:
            row_indices: The rows to select.
            baseline_indices: Other draws from the same baseline values; broadcasts to
                (selected_count, draw_count).

        Returns:
            A game that shares this one's transformed values.
        """
        game = copy(self)
        game.inputs = self.inputs[row_indices]
        game.target = self.target.select_rows(row_indices)
        game.feature_mask = self.feature_mask.select_rows(row_indices)
        game._transformed_inputs = self._transformed_inputs[row_indices]
        if baseline_indices is None:
            baseline_indices = self.baselines.indices[row_indices]
        shape = (len(game.inputs), baseline_indices.shape[-1])
        game.baselines = replace(self.baselines, indices=np.broadcast_to(baseline_indices, shape))
        return game

    def select_draws(self, draw_indices: IntArray) -> Self:
        return self.select_rows(slice(None), self.baselines.indices[:, draw_indices])

    def evaluate_coalitions(self, coalitions: BoolArray) -> FloatArray:
        if self._remote_map is not None:
            method = type(self).evaluate_coalitions
            return self._evaluate_remotely(method, coalitions, coalitions.ndim == 4)
        coalitions = np.broadcast_to(coalitions, (*self.shape[:2], *coalitions.shape[-2:]))

        def predict_block(row_indices: IntArray, draws: IntArray, block: slice) -> FloatArray:
            is_present = self._expand_coalitions(row_indices, coalitions[row_indices, draws, block])
            return self._predict_coalitions(*self._get_pairs(row_indices, draws), is_present)

        return self._evaluate_blocks(predict_block, coalitions.shape[2])

    def evaluate_removal_order(self, ranks: IntArray, removal_counts: IntArray) -> FloatArray:
        if self._remote_map is not None:
            method = type(self).evaluate_removal_order
            return self._evaluate_remotely(method, ranks, ranks.ndim == 3, removal_counts)
        step_by_rank = np.searchsorted(removal_counts, np.arange(ranks.shape[-1]), "right")
        removal_steps = np.broadcast_to(step_by_rank[ranks], (*self.shape[:2], ranks.shape[-1]))

        def predict_block(row_indices: IntArray, draws: IntArray, block: slice) -> FloatArray:
            step_count = block.stop - block.start
            steps = np.clip(removal_steps[row_indices, draws] - block.start, 0, step_count)
            steps = self.feature_mask.select_rows(row_indices).expand_to_base(steps, step_count)
            # Elements that are never removed index the appended column.
            steps = np.column_stack([steps, np.full(len(steps), step_count)])
            return self._predict_removals(*self._get_pairs(row_indices, draws), steps, step_count)

        return self._evaluate_blocks(predict_block, len(removal_counts))

    def average_over_baselines(self, coalitions: BoolArray) -> FloatArray:
        """Average the scores over all baseline values, regardless of the draws.

        Args:
            coalitions: Shape (coalition_count, feature_count).

        Returns:
            Mean scores of shape (row_count, coalition_count).
        """
        baseline_indices = np.arange(len(self.baselines.values))
        totals = np.zeros((len(self.inputs), len(coalitions)))
        for batch in iter_slices(len(baseline_indices), MAX_HELD_SCORES // max(totals.size, 1)):
            game = self.select_rows(slice(None), baseline_indices[batch])
            totals += game.evaluate_coalitions(coalitions).sum(axis=1)
        return totals / len(baseline_indices)

    def sum_linear_effects(
        self, baseline_indices: IntArray, coalitions: BoolArray, prediction: float | None = None
    ) -> FloatArray:
        """Sum gradient × (input - baseline) over coalitions, in a game of one row.

        Args:
            baseline_indices: Each coalition's index in `baselines.values`.
            coalitions: Shape (coalition_count, feature_count).
            prediction: The row's score, to sum the effects on the magnitude of the drop from it.

        Returns:
            Sums of shape (feature_count,), which are undefined for padding.
        """
        target = self.target.select_rows(np.zeros(len(coalitions), dtype=int))
        baselines = self.baselines.values[baseline_indices]
        is_present = self.feature_mask.expand(coalitions[None], True)[0]
        mixed = self.model.codec.impute_removed(np.where(is_present, self.inputs, baselines))
        effects = self.model.require(Differentiable).compute_gradients(mixed, target)
        effects = effects * (self.inputs - np.where(np.isnan(baselines), mixed, baselines))
        if prediction is not None:
            effects = (effects.T * np.sign(prediction - self.model.predict_scores(mixed, target))).T
        return self.feature_mask.aggregate(effects.sum(axis=0)[None])[0]

    @property
    def _split(self) -> PreprocessingSplit:
        """The model's split, or the identity if that differs from the model on this game's rows."""
        if self._is_split_rejected:
            return PreprocessingSplit(np.asarray, self.model.call_model)
        return self.model.preprocessing_split

    def _transform(self, inputs: FloatArray, baselines: FloatArray) -> Any:
        return self._split.transform(np.concatenate([inputs, baselines]))

    def _get_pairs(self, row_indices: IntArray, draws: IntArray) -> tuple[Any, Any]:
        """Return the transformed input and baseline of each (row, draw) pair."""
        baseline_indices = self.baselines.indices[row_indices, draws]
        return self._transformed_inputs[row_indices], self._transformed_baselines[baseline_indices]

    def _expand_coalitions(self, row_indices: IntArray, coalitions: BoolArray) -> Any:
        """Expand (pair_count, coalition_count, feature_count) coalitions to the base features."""
        return self.feature_mask.select_rows(row_indices).expand_to_base(coalitions, True)

    def _predict_coalitions(self, inputs: Any, baselines: Any, coalitions: BoolArray) -> FloatArray:
        """Predict (pair_count, coalition_count, base_feature_count) coalitions."""
        is_present = self._transformed_mask.expand(coalitions, True)
        mixed = np.where(is_present, inputs[:, None], baselines[:, None])
        outputs = self._predict(mixed.reshape(-1, *inputs.shape[1:]))
        return outputs.reshape(*coalitions.shape[:2], -1)

    def _predict_removals(
        self, inputs: Any, baselines: Any, removal_steps: IntArray, step_count: int
    ) -> FloatArray:
        """Predict each step, given the (pair_count, base_feature_count + 1) step of removal."""
        from xaudit.games.kernels import build_removal_inputs

        mixed, mixed_indices = build_removal_inputs(
            np.ascontiguousarray(inputs.reshape(len(inputs), -1)),
            np.ascontiguousarray(baselines.reshape(len(inputs), -1)),
            np.ascontiguousarray(removal_steps),
            self._transformed_mask.feature_ids.astype(np.int64, copy=False).ravel(),
            step_count,
        )
        return self._predict(mixed.reshape(-1, *inputs.shape[1:]))[mixed_indices]

    def _predict(self, mixed: Any) -> FloatArray:
        return self.model.predict_batch(self._split.predict, mixed)

    def _evaluate_blocks(self, predict_block: BlockPredictor, coalition_count: int) -> FloatArray:
        row_count, draw_count, _ = self.shape
        scores = np.empty((row_count * draw_count, coalition_count))
        batch_size = self.model.get_batch_size(self._transformed_inputs[0].nbytes)

        def evaluate_block(block: tuple[slice, slice]) -> None:
            pairs, coalitions = block
            row_indices, draws = np.divmod(np.arange(pairs.start, pairs.stop), draw_count)
            outputs = predict_block(row_indices, draws, coalitions)
            scores[block] = to_numpy(self.target.select_rows(row_indices).compute_scores(outputs))

        if coalition_count:
            pair_batches = iter_slices(len(scores), batch_size // coalition_count)
            blocks = product(pair_batches, iter_slices(coalition_count, batch_size))
            self.model.map_batches(evaluate_block, blocks)
        return scores.reshape(row_count, draw_count, coalition_count)

    def _evaluate_remotely(
        self, method: Callable[..., FloatArray], players: np.ndarray, has_row_axis: bool, *args: Any
    ) -> FloatArray:
        """Run `method(game, players, *args)` on blocks of rows in other processes."""
        assert self._remote_map is not None
        row_count = len(self.inputs)
        is_per_row = has_row_axis and len(players) > 1
        block_size = min(ceil(row_count / REMOTE_JOB_COUNT), MAX_REMOTE_ROWS)
        jobs = [
            (self._build_payload(block), players[block] if is_per_row else players, *args)
            for block in iter_slices(row_count, block_size)
        ]
        return np.concatenate(self._remote_map(method, jobs, self.model.is_thread_safe))

    def _build_payload(self, row_block: slice) -> Self:
        """Return a local game of these rows with only the baseline values that they use."""
        game = self.select_rows(row_block)
        used, indices = np.unique(game.baselines.indices, return_inverse=True)
        game.baselines = Baselines(game.baselines.values[used], indices.reshape(game.shape[:2]))
        game._transformed_baselines = game._transformed_baselines[used]
        game._remote_map = None
        return game
