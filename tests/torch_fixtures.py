"""Builders of torch modules. Importing this module skips the test file if torch is missing."""

from contextlib import contextmanager

import pytest

torch = pytest.importorskip("torch")
nn = torch.nn


class LambdaModule(nn.Module):
    """A module whose forward pass is `function(x, *submodules)`."""

    def __init__(self, function, *submodules):
        super().__init__()
        self.function = function
        self.submodules = nn.ModuleList(submodules)

    def forward(self, x):
        return self.function(x, *self.submodules)


class NamedLambdaModule(nn.Module):
    """A module whose forward pass is `function(self, x)`, with submodules as attributes."""

    def __init__(self, function, **submodules):
        super().__init__()
        self.function = function
        for name, submodule in submodules.items():
            self.add_module(name, submodule)

    def forward(self, x):
        return self.function(self, x)


@contextmanager
def seed_torch_rng():
    """Seed torch's global RNG with 0, and restore its state on exit."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def build_seeded_module(build_module):
    """Return the result of `build_module` under seed 0, in eval mode."""
    with seed_torch_rng():
        return build_module().eval()
