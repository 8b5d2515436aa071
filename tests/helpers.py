"""Reference implementations and small datasets that several test files share."""

import os
from itertools import combinations
from math import factorial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def load_real_data(name, **options):
    """Load a CSV or .npz file from $XAUDIT_DATA, or skip the test if that is unset."""
    if "XAUDIT_DATA" not in os.environ:
        pytest.skip("XAUDIT_DATA is not set to the directory of real datasets")
    path = Path(os.environ["XAUDIT_DATA"], name)
    return np.load(path) if path.suffix == ".npz" else pd.read_csv(path, **options)


def compute_brute_force_shapley(score, row, background, groups=None):
    """Compute Shapley values from their definition, by enumerating all coalitions.

    Args:
        score: Maps a frame to one output per row.
        row: A frame with the one row to explain.
        background: A frame of baselines.
        groups: The column names of each feature. By default, one feature per column.

    Returns:
        Values of shape (feature_count,).
    """
    groups = groups or [[name] for name in row.columns]
    feature_count = len(groups)
    coalitions = [
        frozenset(members)
        for member_count in range(feature_count + 1)
        for members in combinations(range(feature_count), member_count)
    ]
    # One call scores all coalitions: a model's overhead per call exceeds its cost for these rows.
    source = pd.concat([background, row[:1]], ignore_index=True)
    baseline_indices = np.tile(np.arange(len(background)), len(coalitions))
    batch = source.iloc[baseline_indices].reset_index(drop=True)
    for player, names in enumerate(groups):
        is_present = np.repeat([player in members for members in coalitions], len(background))
        source_indices = np.where(is_present, len(background), baseline_indices)
        batch[names] = source[names].iloc[source_indices].reset_index(drop=True)
    outputs = np.asarray(score(batch), dtype=float).reshape(len(coalitions), len(background))
    coalition_values = dict(zip(coalitions, outputs.mean(axis=1), strict=True))
    values = np.zeros(feature_count)
    for members, value in coalition_values.items():
        for player in set(range(feature_count)) - members:
            order_count = factorial(len(members)) * factorial(feature_count - len(members) - 1)
            weight = order_count / factorial(feature_count)
            values[player] += weight * (coalition_values[members | {player}] - value)
    return values


def make_mixed_table(row_count=300, seed=0):
    """Return float, integer and string columns with missing values, and a nonadditive score."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "income": rng.normal(50, 10, row_count),
            "colour": rng.choice(["red", "green", "blue"], row_count),
            "children": rng.integers(0, 5, row_count),
            "town": rng.choice(["a", "b", "c", "d"], row_count),
            "debt": rng.exponential(3, row_count),
        }
    )
    score = (X.income - 50) / 10 + (X.colour == "red") * X.children / 2 - X.debt / 4
    score += X.town.isin(["a", "c"]) + rng.normal(0, 0.2, row_count)
    X.loc[rng.random(row_count) < 0.1, "income"] = np.nan
    X.loc[rng.random(row_count) < 0.1, "town"] = np.nan
    return X, score.to_numpy()


def make_encoding_pipeline(estimator, **options):
    """Build a pipeline that imputes and scales numeric columns and one-hot encodes the others."""
    encoder = make_column_transformer(
        (
            make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        **options,
    )
    return make_pipeline(encoder, estimator)


def compute_relative_error(values, expected):
    return np.linalg.norm(values - expected) / np.linalg.norm(expected)


def train_mlp(X, y, output_count, hidden=32, steps=200, activation=None, seed=0):
    """Train a perceptron with two hidden layers: a regressor if `output_count` is 1."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    activation = activation or nn.ReLU
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = nn.Sequential(
            nn.Linear(X.shape[1], hidden),
            activation(),
            nn.Linear(hidden, hidden),
            activation(),
            nn.Linear(hidden, output_count),
        )
    inputs = torch.tensor(np.asarray(X), dtype=torch.float32)
    targets = torch.tensor(np.asarray(y))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.01, weight_decay=1e-3)
    for _ in range(steps):
        if output_count == 1:
            loss = nn.functional.mse_loss(network(inputs)[:, 0], targets.float())
        else:
            loss = nn.functional.cross_entropy(network(inputs), targets.long())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return network.eval()
