"""Small images and models of them. Importing this module skips the test file without torch."""

import numpy as np
from torch_fixtures import build_seeded_module, nn, torch

_rng = np.random.default_rng(0)
IMAGES = _rng.random((6, 3, 12, 12), dtype=np.float32)
WEIGHTS = _rng.normal(size=(3, 12, 12))
# Exact attributions of the linear model with a zero baseline, shape (6, 12, 12).
LINEAR_ATTRIBUTIONS = (IMAGES * WEIGHTS).sum(axis=1)


def predict_linear(images):
    """Return one score per channels-first image, shape (row_count,)."""
    return (images * WEIGHTS).sum(axis=(1, 2, 3))


def build_linear_module():
    """Return a torch module that computes `predict_linear`."""
    module = nn.Sequential(nn.Flatten(), nn.Linear(WEIGHTS.size, 1, bias=False)).eval()
    module[1].weight.data = torch.tensor(WEIGHTS.reshape(1, -1), dtype=torch.float32)
    return module


def build_cnn():
    """Return a seeded, untrained CNN with 3 outputs; layer 4 is its last feature map."""
    return build_seeded_module(
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(4, 6, 3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(54, 3),
        )
    )
