"""`FusedAdam` against `torch.optim.Adam`."""

from copy import deepcopy

import pytest
from torch_fixtures import build_seeded_module, nn, torch

from xaudit.models.pytorch.optimizer import FusedAdam


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_fused_adam_equals_torch_adam_when_some_steps_skip_a_layer(dtype, is_sparse):
    expected = build_seeded_module(lambda: nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2)))
    expected.to(dtype)
    actual = deepcopy(expected)
    actual[0].sparse = is_sparse
    reference_optimizer = torch.optim.Adam(expected.parameters(), lr=0.01, fused=True)
    optimizer = FusedAdam(actual.parameters(), 0.01)
    for step_index in range(10):
        for network in (actual, expected):
            network[: 1 + step_index % 2](torch.arange(4)).square().sum().backward()
        optimizer.apply_gradients()
        reference_optimizer.step()
        reference_optimizer.zero_grad()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
