"""Small image, text and time series datasets, and the models that the benchmarks fit to them."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from torch import nn

from benchmarks.tables import Dataset, get_data_path


@cache
def load_mnist():
    """Load 5,000 digits of shape (1, 28, 28), with values in [0, 1]."""
    with np.load(get_data_path("mnist_5k.npz")) as archive:
        return Dataset(archive["images"][:, None] / np.float32(255), archive["labels"].astype(int))


@cache
def load_sentences():
    """Load sentences with binary sentiment labels."""
    frame = pd.read_csv(get_data_path("sentiment_sentences.csv"))
    texts = frame.drop(columns="label").iloc[:, 0].to_numpy(dtype=object)
    return Dataset(texts, frame.label.to_numpy())


@cache
def load_gunpoint():
    """Load series of shape (1, 150) with binary labels, from both the train and the test split."""
    with np.load(get_data_path("gunpoint.npz")) as archive:
        X = np.concatenate([archive["X_train"], archive["X_test"]])
        y = np.concatenate([archive["y_train"], archive["y_test"]])
    return Dataset(X[:, None].astype(np.float32), y.astype(int) - 1)


def train_image_cnn(X, y, seed=0):
    """Train a small CNN on MNIST."""

    def build_layers():
        return (
            *(nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(400, 10)),
        )

    return train_network(build_layers, X, y, seed)


def train_series_cnn(X, y, seed=0):
    """Train a small CNN on GunPoint."""

    def build_layers():
        return (
            *(nn.Conv1d(1, 8, 9, 2), nn.ReLU(), nn.Conv1d(8, 8, 9, 2), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(256, 2)),
        )

    return train_network(build_layers, X, y, seed)


def train_network(build_layers, X, y, seed):
    """Train a sequential classifier of one input."""
    return train_module(lambda: nn.Sequential(*build_layers()), [X], y, seed)


def train_module(build_module, arrays, y, seed):
    """Train a classifier on one array per input, without changing torch's global random state."""
    inputs = [torch.tensor(array).float() for array in arrays]
    labels = torch.tensor(y).long()
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = build_module()
        optimizer = torch.optim.Adam(network.parameters(), lr=0.005)
        for batch in torch.randint(len(labels), (300, 32)):
            outputs = network(*(tensor[batch] for tensor in inputs))
            nn.functional.cross_entropy(outputs, labels[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return network.eval()


def fit_text_pipeline(X, y, family="linear", seed=0):
    """Fit a classifier to TF-IDF features; `family` is "linear" or "mlp"."""
    if family == "linear":
        classifier = LogisticRegression(C=10)
    else:
        classifier = MLPClassifier((8,), solver="lbfgs", alpha=0.3, max_iter=40, random_state=seed)
    return make_pipeline(TfidfVectorizer(), classifier).fit(X, y)
