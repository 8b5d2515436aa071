"""TCAV on a small CNN. Both libraries probe each concept and the same number of random sets.

captum gets an empty directory for every run; it would otherwise load cached results from disk.
"""

from functools import partial
from tempfile import TemporaryDirectory

import numpy as np
import torch
from captum.concept import TCAV, Concept
from sklearn.datasets import load_digits
from torch import nn

import xaudit
from benchmarks.harness import Comparison, RowCounter

EXAMPLE_COUNT = 40  # per concept
LAYERS = ["3", "6"]


class DigitClassifier(nn.Sequential):
    """A separate class, so that `RowCounter` doesn't patch other sequential modules."""


def build_colored_digits():
    """Return digits of shape (3, 16, 16), each in one random channel, and the channel indices."""
    grayscale = np.kron(load_digits().images / 16, np.ones((2, 2)))
    colors = np.random.default_rng(0).integers(3, size=len(grayscale))
    images = grayscale[:, None] * np.eye(3)[colors][:, :, None, None]
    return torch.tensor(images, dtype=torch.float32), torch.tensor(colors)


def train_cnn(images, labels, seed=0):
    """Train a binary classifier of colored digits."""
    torch.manual_seed(seed)
    network = DigitClassifier(
        *(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 2)),
    )
    optimizer = torch.optim.Adam(network.parameters(), 0.003)
    for batch in torch.randint(len(images), (200, 64)):
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()


def run_xaudit(network, X, concepts, background, random_set_count):
    options = {"layer": LAYERS, "concepts": concepts, "random_sets": random_set_count}
    return xaudit.explain(network, X, "tcav", background=background, target=1, **options).summary


def run_captum(network, X, concepts, background, random_set_count):
    random_sets = [
        background[torch.randperm(len(background))[:EXAMPLE_COUNT]]
        for _ in range(random_set_count + 1)
    ]
    negative_set, *positive_sets = (
        Concept(index, f"set{index}", [examples])
        for index, examples in enumerate([*random_sets, *concepts.values()])
    )
    with TemporaryDirectory() as directory:
        pairs = [[positive_set, negative_set] for positive_set in positive_sets]
        return TCAV(network, LAYERS, save_path=directory).interpret(X, pairs, target=1)


def iter_comparisons():
    images, colors = build_colored_digits()
    network = train_cnn(images[:1000], (colors[:1000] == 0).long())
    concepts = {
        str(color): images[1200:][colors[1200:] == color][:EXAMPLE_COUNT] for color in range(2)
    }
    for random_set_count in (100, 1000):
        arguments = network, images[1000:1100], concepts, images[:500], random_set_count
        yield Comparison(
            f"TCAV, 2 concepts, 2 layers, {random_set_count:,} random sets",
            "coloured digits, CNN",
            partial(run_xaudit, *arguments),
            {"captum": (partial(run_captum, *arguments), 5)},
            row_counter=RowCounter(network, "forward"),
        )
