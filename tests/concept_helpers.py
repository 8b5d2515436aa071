"""Data and small networks that the concept and neuron tests share."""

import numpy as np
import pandas as pd
import pytest
from helpers import train_mlp
from sklearn.datasets import load_digits

import xaudit

torch = pytest.importorskip("torch")
nn = torch.nn

TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(700, 12)), columns=list("abcdefghijkl"))
BACKGROUND = TABLE[:400]
INPUTS = TABLE[400:460]
LABELS = (BACKGROUND.a + BACKGROUND.b * BACKGROUND.c / 2 > 0).astype(int)
CONCEPTS = {"high a": "a > 0.8", "high b": "b > 0.8", "high c": "c > 0.8", "high k": "k > 0.8"}

# Each digit is drawn in one random color channel; index 0 is red.
DIGITS = load_digits()
COLOR_INDICES = np.random.default_rng(0).integers(3, size=len(DIGITS.target))
IS_RED = COLOR_INDICES == 0
IMAGES = (DIGITS.images[:, None] / 16 * np.eye(3)[COLOR_INDICES, :, None, None]).astype("float32")
IMAGE_BACKGROUND = IMAGES[:300]
IMAGE_INPUTS = IMAGES[1000:1040]
IMAGE_CONCEPTS = {"red": IMAGES[1300:][IS_RED[1300:]][:40], "any": IMAGES[1100:1140]}


def explain_table(network, method="tcav", inputs=INPUTS, **options):
    defaults = {"layer": "1", "concepts": CONCEPTS, "background": BACKGROUND, "target": 1}
    return xaudit.explain(network, inputs, method, **defaults | options)


def to_tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float32)


def build_linear_network(*weight_matrices):
    layers = [nn.Linear(len(weights[0]), len(weights), bias=False) for weights in weight_matrices]
    for layer, weights in zip(layers, weight_matrices, strict=True):
        layer.weight.data = to_tensor(weights)
    return nn.Sequential(*layers)


def train_table_network():
    return train_mlp(BACKGROUND, LABELS, 2, activation=nn.Tanh)


def train_image_network(labels=IS_RED, seed=0):
    """Train a binary CNN on the first 1,000 of IMAGES."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Conv2d(3, 8, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(8, 16, 3, 2),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(144, 2),
        )
        optimizer = torch.optim.Adam(network.parameters(), 0.01, weight_decay=1e-3)
        inputs = torch.tensor(IMAGES)
        targets = torch.tensor(labels).long()
        for indices in torch.randint(1000, (150, 64)):
            nn.functional.cross_entropy(network(inputs[indices]), targets[indices]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return network.eval()


class SkipConnectionNetwork(nn.Module):
    """A network whose input bypasses the layer `inner`, and which calls `activation` twice."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.inner = nn.Linear(12, 4)
            self.outer = nn.Linear(4, 1)
            self.skip = nn.Linear(12, 4)
        self.activation = nn.Tanh()

    def apply_head(self, activations, x):
        return self.outer(self.activation(activations * self.activation(self.skip(x))))

    def forward(self, x):
        return self.apply_head(self.inner(x), x)
