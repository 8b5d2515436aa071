"""Gradients that stay on the model's device until they are summed into features."""

from collections.abc import Iterator
from functools import cached_property
from itertools import batched
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from xaudit.arrays import FloatArray, iter_slices
from xaudit.games.selection import can_stay_resident
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.target import Target
from xaudit.tasks.task import ExplanationTask


class DeviceBackend:
    """The `PathBackend` of a torch module on a device that has float64."""

    def __init__(self, task: ExplanationTask) -> None:
        self._model = cast(TorchAdapter, task.model)
        self._feature_mask = task.feature_mask.base
        self.batch_size = self._model.get_batch_size(task.inputs[0].nbytes)

    def upload(self, inputs: FloatArray) -> Any:
        return self._to_device(inputs) if can_stay_resident(self._model, inputs.nbytes) else inputs

    def attribute_paths(
        self, starts: Any, ends: Any, target: Target, positions: FloatArray, weights: FloatArray
    ) -> Tensor:
        model = self._model
        positions = np.broadcast_to(positions, (len(starts), len(weights)))

        def attribute_batch(batch: slice) -> Tensor:
            batch_starts = self._to_device(starts[batch])
            displacements = self._to_device(ends[batch]) - batch_starts
            integrals = torch.zeros_like(displacements, dtype=torch.float64)
            for partial_sums in model.iter_gradient_sums(
                batch_starts.to(model.input_dtype),
                displacements.to(model.input_dtype),
                target.select_rows(batch),
                positions[batch],
                weights,
            ):
                integrals += partial_sums
            return self._aggregate(integrals * displacements)

        batches = iter_slices(len(starts), self.batch_size // len(weights))
        return torch.cat(model.map_batches(attribute_batch, batches))

    def iter_noisy_gradients(
        self, inputs: FloatArray, target: Target, noise_scale: FloatArray, draws: Iterator[Any]
    ) -> Iterator[Tensor]:
        """Differentiate at `inputs + noise_scale * draw`, for as many draws at once as fit.

        Args:
            inputs: At most `batch_size` encoded rows, of shape (row_count, *input_shape).
            target: One target per row.
            noise_scale: Broadcasts to the shape of `inputs`.
            draws: Arrays of shape (*input_shape), which all rows share.

        Yields:
            Each draw's gradients, summed to shape (row_count, base_feature_count).
        """
        rows = self._to_device(inputs)
        scales = self._to_device(noise_scale)
        for draw_batch in batched(draws, self.batch_size // len(rows), strict=False):
            offsets = scales * self._to_device(np.stack(draw_batch))[:, None]
            points = (rows + offsets.to(rows.dtype)).flatten(0, 1).to(self._model.input_dtype)
            point_target = target.select_rows(np.tile(np.arange(len(rows)), len(draw_batch)))
            gradients = self._model.backpropagate(points, point_target)
            yield from self._aggregate(gradients).split(len(rows))

    def _to_device(self, rows: Any) -> Tensor:
        """Upload rows in their own precision, and a broadcast row only once."""
        if isinstance(rows, Tensor):
            return rows
        distinct_rows = rows if rows.strides[0] else rows[:1]
        return torch.tensor(distinct_rows, device=self._model.device).expand(rows.shape)

    def _aggregate(self, element_values: Tensor) -> Tensor:
        """Sum (row_count, *input_shape) into float64 of shape (row_count, base_feature_count)."""
        padded = torch.nn.functional.pad(element_values.flatten(1), (0, 1))
        return padded[:, self._element_indices].sum(dim=1, dtype=torch.float64)

    @cached_property
    def _element_indices(self) -> Tensor:
        """Each feature's elements, as a (max_element_count, feature_count) matrix padded with -1.

        Summing these is deterministic, whereas `index_add` uses atomic additions.
        """
        feature_ids = self._to_device(self._feature_mask.feature_ids).flatten()
        sorted_ids, order = feature_ids.sort(stable=True)
        ids = torch.arange(self._feature_mask.feature_count + 1, device=order.device)
        bounds = torch.searchsorted(sorted_ids, ids)
        offsets = torch.arange(int(bounds.diff().max()), device=order.device)
        indices = bounds[:-1] + offsets[:, None]
        return torch.where(indices < bounds[1:], order[indices.clamp(max=len(order) - 1)], -1)
