"""Gradients that are summed into features, on the host or on the model's CUDA device."""

from typing import Any, Protocol

from xaudit.arrays import FloatArray
from xaudit.explainers.baselines import is_cuda_adapter
from xaudit.models.capabilities import Differentiable
from xaudit.models.target import Target
from xaudit.tasks.task import ExplanationTask


class PathBackend(Protocol):
    """Attributes along straight paths. Its arrays are NumPy's, or tensors on the model's device."""

    def upload(self, inputs: FloatArray) -> Any:
        """Return encoded rows in the form that is fastest to index and pass repeatedly."""

    def attribute_paths(
        self, starts: Any, ends: Any, target: Target, positions: FloatArray, weights: FloatArray
    ) -> Any:
        """Multiply `Differentiable.integrate_gradients` by `ends - starts`, and sum each feature.

        Returns:
            float64 contributions of shape (segment_count, base_feature_count).
        """


class HostBackend:
    """The `PathBackend` of any differentiable model."""

    def __init__(self, task: ExplanationTask) -> None:
        self._model = task.model.require(Differentiable)
        self._feature_mask = task.feature_mask.base

    def upload(self, inputs: FloatArray) -> FloatArray:
        return inputs

    def attribute_paths(
        self, starts: Any, ends: Any, target: Target, positions: FloatArray, weights: FloatArray
    ) -> FloatArray:
        gradients = self._model.integrate_gradients(starts, ends, target, positions, weights)
        return self._feature_mask.aggregate(gradients * (ends - starts))


def select_path_backend(task: ExplanationTask) -> PathBackend:
    """Return the backend that works where the task's model is."""
    if not is_cuda_adapter(task.model):
        return HostBackend(task)
    from xaudit.explainers.gradients.device_backend import DeviceBackend

    return DeviceBackend(task)
