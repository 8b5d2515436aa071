"""The module that the training loop fits, and layers that draw from a private generator."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn

# Maps outputs (..., row_count, output_count) and targets to losses of shape (..., row_count).
type Criterion = Callable[[Tensor, Tensor], Tensor]


class Network(nn.Module):
    """Maps standardized (row_count, column_count) inputs to (row_count, output_count) outputs."""

    def compute_loss(self, criterion: Criterion, *batch: Tensor) -> Tensor:
        """Compute the training objective. Override this to add loss terms.

        Early stopping calls it on the validation rows, in eval mode and with gradients enabled.

        Args:
            criterion: The prediction task's loss for each row.
            *batch: The inputs, the targets and any further training arrays, for the same rows.

        Returns:
            A scalar.
        """
        inputs, targets = batch
        return criterion(self(inputs), targets).mean()

    def apply_proximal_step(self, get_step_sizes: Callable[[Tensor], Tensor]) -> None:
        """Apply a non-smooth penalty's proximal operator in place, after each optimizer step.

        Args:
            get_step_sizes: Maps a parameter to Adam's current step size for each of its elements.
        """


class Linear(nn.Module):
    """An affine layer, or a stack of independent ones, that leaves the global random state alone.

    Args:
        input_count: The number of input units.
        output_count: The number of output units.
        generator: Source of the initial parameters.
        stack_shape: With (count,), inputs have the shape (count, row_count, input_count).
        gain: Multiplier of the initial parameters.

    Attributes:
        weight: Shape (*stack_shape, input_count, output_count).
        bias: Shape (*stack_shape, 1, output_count).
    """

    def __init__(
        self,
        input_count: int,
        output_count: int,
        generator: Generator,
        stack_shape: tuple[int, ...] = (),
        gain: float = 1,
    ) -> None:
        super().__init__()
        values = torch.empty(*stack_shape, input_count + 1, output_count, dtype=torch.float32)
        bound = gain / input_count**0.5
        values.uniform_(-bound, bound, generator=generator)
        self.weight = nn.Parameter(values[..., :-1, :].clone())
        self.bias = nn.Parameter(values[..., -1:, :].clone())

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.weight + self.bias


class PerceptronNetwork(Network):
    """A network that is one multilayer perceptron. The arguments are `build_perceptron`'s."""

    def __init__(
        self,
        layer_sizes: Sequence[int],
        generator: Generator,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        self.perceptron = build_perceptron(layer_sizes, generator, activation=activation)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.perceptron(inputs)


def build_perceptron(
    layer_sizes: Sequence[int],
    generator: Generator,
    stack_shape: tuple[int, ...] = (),
    activation: type[nn.Module] = nn.ReLU,
) -> nn.Sequential:
    """Build a multilayer perceptron whose initial outputs are near zero.

    Args:
        layer_sizes: The unit counts of the input, each hidden layer and the output.
        generator: Source of the initial parameters.
        stack_shape: As for `Linear`.
        activation: The function after each hidden layer.

    Returns:
        `Linear` layers that alternate with activations.
    """
    layers: list[nn.Module] = []
    for input_count, output_count in pairwise(layer_sizes[:-1]):
        layers += [Linear(input_count, output_count, generator, stack_shape), activation()]
    output_layer = Linear(layer_sizes[-2], layer_sizes[-1], generator, stack_shape, gain=0.01)
    return nn.Sequential(*layers, output_layer)


def compute_jacobian(module: nn.Module, inputs: Tensor, is_differentiable: bool = False) -> Tensor:
    """Differentiate a module whose rows are independent, even where gradients are disabled.

    Args:
        module: Maps (..., column_count) to (..., output_count).
        inputs: The rows, which are treated as constants.
        is_differentiable: Whether the result is differentiable in the module's parameters.

    Returns:
        Gradients of shape (..., column_count, output_count).
    """
    with torch.inference_mode(False), torch.enable_grad():
        inputs = inputs.detach().clone().requires_grad_()
        gradients = [
            torch.autograd.grad(
                output.sum(), inputs, retain_graph=True, create_graph=is_differentiable
            )[0]
            for output in module(inputs).unbind(-1)
        ]
        return torch.stack(gradients, -1)
