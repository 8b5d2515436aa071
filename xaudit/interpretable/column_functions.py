"""A separate small network for each column."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from xaudit.interpretable.network import build_perceptron


class ColumnFunctions(nn.Module):
    """Maps (row_count, column_count) inputs to (row_count, column_count, output_count) values.

    Args:
        column_count: The number of functions.
        layer_sizes: The unit counts of each function's hidden layers and output.
        generator: Source of the initial parameters.
    """

    def __init__(self, column_count: int, layer_sizes: Sequence[int], generator: Generator) -> None:
        super().__init__()
        # Each unit is a sigmoid step. Their slopes range from nearly linear to sharp.
        shape = (column_count, 1, layer_sizes[0])
        slopes = torch.logspace(-1, 4, layer_sizes[0], base=2, dtype=torch.float32)
        self.slopes = nn.Parameter(slopes.expand(shape).clone())
        centers = torch.empty(shape, dtype=torch.float32).uniform_(-1.3, 1.3, generator=generator)
        self.centers = nn.Parameter(centers)
        self.other_layers = build_perceptron(layer_sizes, generator, (column_count,), nn.Tanh)
        # Adam moves all weights at once, so the step of a sum would grow with its number of terms.
        self.output_scale = (column_count * layer_sizes[-2] / 16) ** -0.5

    def forward(self, inputs: Tensor) -> Tensor:
        columns = inputs.T[:, :, None].asinh()  # compresses heavy tails
        hidden = torch.addcmul(-self.centers * self.slopes, columns, self.slopes).tanh()
        return self.output_scale * self.other_layers(hidden).transpose(0, 1)
