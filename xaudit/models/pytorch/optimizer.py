"""Adam through torch's functional interface.

`torch.optim.Adam` gives the same values, but it imports `torch._dynamo`, which takes seconds in
each process, and its hooks and profiling cost more than a small network's update.
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.adam import adam


class FusedAdam:
    """Adam with torch's default hyperparameters and fused kernel.

    Args:
        parameters: The tensors to update in place.
        learning_rate: The step size.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        self._learning_rate = learning_rate
        # Each parameter, its first and second moments, and its step count.
        self._states = [
            (
                parameter,
                torch.zeros_like(parameter),
                torch.zeros_like(parameter),
                torch.zeros((), dtype=torch.float32, device=parameter.device),
            )
            for parameter in parameters
        ]

    def apply_gradients(self) -> None:
        """Update each parameter that has a gradient, and clear that gradient."""
        updates = [
            (parameter, parameter.grad.to_dense(), *state)
            for parameter, *state in self._states
            if parameter.grad is not None
        ]
        if not updates:
            return
        parameters, gradients, first_moments, second_moments, step_counts = (
            list(tensors) for tensors in zip(*updates, strict=True)
        )
        with torch.no_grad():
            adam(
                parameters,
                gradients,
                first_moments,
                second_moments,
                [],
                step_counts,
                fused=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self._learning_rate,
                weight_decay=0,
                eps=1e-8,
                maximize=False,
            )
        for parameter in parameters:
            parameter.grad = None
