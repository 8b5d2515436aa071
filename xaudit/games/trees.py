"""The game of trees behind a link function, a calibration or a target transform."""

from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.background import Baselines
from xaudit.games.input import InputGame
from xaudit.models.capabilities import find_linked_trees
from xaudit.models.outputs import call_checked
from xaudit.models.trees.leaf_kernels import sum_coalitions, sum_removals
from xaudit.models.verification import VerificationSet


class LinkedTreeGame(InputGame):
    """Evaluates mixtures by leaf tables, if they reproduce the model on this game's rows.

    Otherwise it calls the model. A transformed row is its index among the verified rows.
    """

    def _prepare_rows(self, inputs: FloatArray, baselines: Baselines) -> None:
        trees = find_linked_trees(self.model)
        assert trees is not None
        self._trees = trees
        verification_set = VerificationSet(self.model, inputs, baselines.values)
        self._verified = verification_set.encode_for_linked_trees(trees)
        if self._verified is None:
            super()._prepare_rows(inputs, baselines)
            return
        self._remote_map = None  # sending the tables takes longer than evaluating them
        indices = np.arange(len(verification_set.inputs))
        self._transformed_inputs = indices[: len(inputs)]
        self._transformed_baselines = indices[len(inputs) :]

    def _predict_coalitions(self, inputs: Any, baselines: Any, coalitions: BoolArray) -> FloatArray:
        if self._verified is None:
            return super()._predict_coalitions(inputs, baselines, coalitions)
        trees = self._trees
        coalitions = np.require(coalitions, requirements=["C", "W"])
        sums = [
            sum_coalitions(
                table.masks, table.values, bins[inputs], bins[baselines], ids, coalitions
            )
            for table, ids, bins in zip(
                trees.tables, trees.feature_ids, self._verified.bins, strict=True
            )
        ]
        return self._compute_outputs(np.array(sums), inputs, baselines)

    def _predict_removals(
        self, inputs: Any, baselines: Any, removal_steps: IntArray, step_count: int
    ) -> FloatArray:
        if self._verified is None:
            return super()._predict_removals(inputs, baselines, removal_steps, step_count)
        trees = self._trees
        sums = []
        for table, ids, bins in zip(
            trees.tables, trees.feature_ids, self._verified.bins, strict=True
        ):
            paths = bins[inputs], bins[baselines], removal_steps.take(ids, axis=1), step_count
            sums.append(sum_removals(table.masks, table.values, *paths))
        return self._compute_outputs(np.array(sums), inputs, baselines)

    def _compute_outputs(
        self, sums: FloatArray, inputs: IntArray, baselines: IntArray
    ) -> FloatArray:
        """Convert (table_count, pair_count, coalition_count) sums of these pairs to outputs."""
        verified = self._verified
        assert verified is not None
        outputs = call_checked(
            lambda rows: self._trees.compute_outputs(rows.T), sums.reshape(len(sums), -1).T
        ).reshape(*sums.shape[1:], -1)
        # A mixture with the leaves of its row or baseline takes the model's own output for that
        # row. The model rounds differently, which would give an unused feature an effect.
        for indices in (baselines, inputs):
            pairs, coalitions = np.nonzero((sums == verified.sums[:, indices, None]).all(axis=0))
            outputs[pairs, coalitions] = verified.outputs[indices[pairs]]
        return outputs
