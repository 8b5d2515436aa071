"""A network of an image and a table with an index column, for the calibration benchmark."""

import numpy as np
import torch
from captum.attr import IntegratedGradients
from torch import nn

import xaudit
from benchmarks import signals
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

TRAIN_ROW_COUNT = 800
_NUMBER_WEIGHTS = np.array([1.0, -0.7, 0.4, 0.0])
_INDEX_EFFECTS = np.array([0.8, -0.8, 0.0, 0.5, -0.5])


class TwoInputNetwork(nn.Module):
    """Classifies a digit of shape (1, 14, 14) and four numbers, with an optional index column."""

    def __init__(self):
        super().__init__()
        self.image_layers = nn.Sequential(nn.Conv2d(1, 4, 4, 2), nn.ReLU(), nn.Flatten())
        self.embedding = nn.Embedding(len(_INDEX_EFFECTS), 2)
        self.head = nn.Sequential(nn.Linear(150, 24), nn.ReLU(), nn.Linear(24, 3))

    def forward(self, image, metadata):
        has_index = metadata.shape[1] > len(_NUMBER_WEIGHTS)
        embeddings = self.embedding(metadata[:, 4].long()) if has_index else 0 * metadata[:, :2]
        return self.head(torch.cat([self.image_layers(image), metadata[:, :4], embeddings], dim=1))


def build_scenario(name, family, seed, row_count):
    """Train the network on labels that depend on both inputs; `family` is "floats" or "indices".

    Returns:
        The evaluation context, the sound methods and the other methods.
    """
    inputs, labels = _generate_rows(family == "indices", TRAIN_ROW_COUNT + row_count, seed)
    X_train = {key: values[row_count:] for key, values in inputs.items()}
    X = {key: values[:row_count] for key, values in inputs.items()}
    train = X_train, labels[row_count:]
    model = signals.train_module(TwoInputNetwork, X_train.values(), labels[row_count:], seed)
    task = build_task(model, X, train=train, seed=seed, workers=1)
    context = EvaluationContext(task, 2, 5, retrainer=build_retrainer(task.model, train, None))
    sound_methods = {name: name for name in ("deeplift", "integrated_gradients", "gradient")}
    if family == "floats":  # captum can't interpolate an index
        sound_methods["captum's IG"] = xaudit.wrap(IntegratedGradients, n_steps=16)
    return context, sound_methods, {"occlusion": "occlusion"}


def _generate_rows(has_index, row_count, seed):
    """Label each row by the tercile of a sum of its digit's and its columns' effects."""
    rng = np.random.default_rng(seed)
    images, digits, _, _ = signals.load_mnist().split_rows(0, row_count, seed)
    metadata = rng.standard_normal((row_count, len(_NUMBER_WEIGHTS)))
    scores = (digits - 4.5) / 2 + metadata @ _NUMBER_WEIGHTS
    if has_index:
        indices = rng.integers(len(_INDEX_EFFECTS), size=row_count)
        metadata = np.column_stack([metadata, indices])
        scores += _INDEX_EFFECTS[indices]
    inputs = {"image": images.reshape(-1, 1, 14, 2, 14, 2).mean(axis=(3, 5)), "metadata": metadata}
    return inputs, np.digitize(scores, np.quantile(scores, [1 / 3, 2 / 3]))
