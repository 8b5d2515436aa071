"""The game that mixes inputs with baselines on the model's device."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices, to_numpy
from xaudit.games.input import InputGame
from xaudit.models.capabilities import AcceptsTensors


class TorchGame(InputGame):
    """Uploads inputs and baselines once, then only coalitions, and downloads only scores."""

    def sum_linear_effects(
        self, baseline_indices: IntArray, coalitions: BoolArray, prediction: float | None = None
    ) -> FloatArray:
        model = self._tensor_model
        inputs: Any = self._transformed_inputs
        is_present = self._expand_coalitions(np.zeros(1, dtype=int), coalitions[None])[0]
        is_present = _append_present_column(is_present)
        sums = torch.zeros_like(inputs, dtype=torch.float64)
        for batch in iter_slices(len(coalitions), self.model.get_batch_size(inputs.nbytes)):
            baselines: Any = self._transformed_baselines[baseline_indices[batch]]
            mixed = torch.where(is_present[batch, self._feature_ids], inputs, baselines)
            target = self.target.select_rows(np.zeros(len(mixed), dtype=int))
            effects = model.backpropagate(mixed, target).double() * (inputs - baselines)
            if prediction is not None:
                drops = prediction - to_numpy(target.compute_scores(model.predict_tensor(mixed)))
                effects *= effects.new_tensor(np.sign(drops)).view(-1, *[1] * (mixed.ndim - 1))
            sums += effects.sum(dim=0)
        return self.feature_mask.aggregate(to_numpy(sums))[0]

    def _transform(self, inputs: FloatArray, baselines: FloatArray) -> torch.Tensor:
        self._feature_ids = torch.tensor(self._transformed_mask.feature_ids, device=self._device)
        return torch.cat([self._tensor_model.to_tensor(rows) for rows in (inputs, baselines)])

    @cached_property
    def _tensor_model(self) -> AcceptsTensors:
        return self.model.require(AcceptsTensors)

    @property
    def _device(self) -> torch.device:
        return self._tensor_model.device

    def _expand_coalitions(self, row_indices: IntArray, coalitions: BoolArray) -> torch.Tensor:
        is_present = torch.tensor(coalitions, device=self._device)
        if not self.feature_mask.is_per_row:
            return is_present
        region_ids = torch.tensor(self.feature_mask.feature_ids[row_indices], device=self._device)
        is_present = _append_present_column(is_present)
        return is_present.take_along_dim(region_ids[:, None].long() % is_present.shape[2], dim=2)

    def _predict_coalitions(self, inputs: Any, baselines: Any, coalitions: Any) -> Any:
        return self._predict_mixed(inputs, baselines, _append_present_column(coalitions))

    def _predict_removals(
        self, inputs: Any, baselines: Any, removal_steps: IntArray, step_count: int
    ) -> Any:
        steps = torch.arange(step_count, device=self._device)[:, None]
        is_present = torch.tensor(removal_steps, device=self._device)[:, None] > steps
        return self._predict_mixed(inputs, baselines, is_present)

    def _predict_mixed(
        self, inputs: torch.Tensor, baselines: torch.Tensor, is_present: torch.Tensor
    ) -> Any:
        """Predict for `is_present` of shape (pair_count, coalition_count, feature_count + 1)."""
        mixed = torch.where(is_present[..., self._feature_ids], inputs[:, None], baselines[:, None])
        outputs = self._tensor_model.predict_tensor(mixed.flatten(0, 1))
        return outputs.reshape(*is_present.shape[:2], -1)


def _append_present_column(is_present: torch.Tensor) -> torch.Tensor:
    """Append the last column, which the id of an element that is never removed indexes."""
    return torch.nn.functional.pad(is_present, (0, 1), value=True)
