"""Real tabular datasets, and the model families that the benchmarks fit to them."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.harness import RowCounter

# name: (file name, label column, dropped columns, is_regression)
DATASETS = {
    "penguins": ("penguins.csv", "species", ["island", "sex", "year"], False),
    "california": ("california_housing.csv", "median_house_value", [], True),
    "wine": ("winequality-red.csv", "quality", [], True),
    "adult": ("adult.csv.gz", "income", [], False),
    "german": ("german_credit.csv", "credit_risk", [], False),
    "taiwan": ("taiwan_credit_default.csv.gz", "default_payment_next_month", ["ID"], False),
    "ames": ("ames_housing.csv", "SalePrice", ["Id"], True),
}


@dataclass(frozen=True)
class Dataset:
    """Inputs with one label per row."""

    X: pd.DataFrame | np.ndarray
    y: np.ndarray
    is_regression: bool = False

    def to_numeric(self):
        """Factorize text, impute medians and standardize, so that every peer can read a table."""
        codes = self.X.apply(
            lambda column: column if column.dtype.kind in "if" else pd.factorize(column)[0]
        )
        return replace(self, X=StandardScaler().fit_transform(codes.fillna(codes.median())))

    def split_rows(self, test_count, train_count, seed):
        """Return a random split as (X_train, y_train, X_test, y_test)."""
        permutation = np.random.default_rng(seed).permutation(len(self.y))
        test_indices = permutation[:test_count]
        train_indices = permutation[test_count:][:train_count]
        X = getattr(self.X, "iloc", self.X)
        return X[train_indices], self.y[train_indices], X[test_indices], self.y[test_indices]


@dataclass(frozen=True)
class FittedModel:
    """A model with its training rows and its held-out rows `X`.

    Attributes:
        predict: Returns the regression values, or the probabilities of all classes.
    """

    model: object
    predict: Callable
    X_train: np.ndarray
    X: np.ndarray
    row_counter: RowCounter
    is_regression: bool

    def predict_target(self, X):
        """Return the regression values, or the probabilities of class 1."""
        return self.predict(X) if self.is_regression else self.predict(X)[:, 1]

    @property
    def target(self):
        """The `target=` that selects the class of `predict_target`."""
        return None if self.is_regression else 1

    @property
    def output_options(self):
        """The options with which xaudit explains the output of `predict_target`."""
        return {} if self.is_regression else {"output": "probability", "target": 1}


def get_data_path(file_name):
    """Return the path of a data file, or exit if `XAUDIT_DATA` is not set."""
    if "XAUDIT_DATA" not in os.environ:
        sys.exit("Set XAUDIT_DATA to the directory of the datasets that docs/benchmarks.md lists.")
    return Path(os.environ["XAUDIT_DATA"], file_name)


@cache
def load_dataset(name):
    """Load one of `DATASETS`, with standardized regression labels or integer class labels."""
    file_name, label_column, dropped_columns, is_regression = DATASETS[name]
    separator = ";" if name == "wine" else ","
    X = pd.read_csv(get_data_path(file_name), sep=separator, na_values="?")
    X = X.drop(columns=dropped_columns)
    y = X.pop(label_column)
    y = (y - y.mean()) / y.std() if is_regression else pd.factorize(y, sort=True)[0]
    return Dataset(X, np.asarray(y), is_regression)


def build_one_hot_pipeline(estimator):
    """Prepend imputation and scaling of numeric columns, and one-hot encoding of the others."""
    numeric_steps = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    encoder = make_column_transformer(
        (numeric_steps, make_column_selector(dtype_include="number")),
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
        sparse_threshold=0,
    )
    return make_pipeline(encoder, estimator)


def build_estimator(family, is_regression=False, tree_count=100, **options):
    """Build an unfitted estimator; `family` is "linear", "forest", "lightgbm" or "xgboost"."""
    if family == "linear":
        return Ridge() if is_regression else LogisticRegression(max_iter=1000)
    if family == "forest":
        estimator_class = RandomForestRegressor if is_regression else RandomForestClassifier
    elif family == "lightgbm":
        from lightgbm import LGBMClassifier, LGBMRegressor

        estimator_class = LGBMRegressor if is_regression else LGBMClassifier
        options = {"verbose": -1, **options}
    else:
        from xgboost import XGBClassifier, XGBRegressor

        estimator_class = XGBRegressor if is_regression else XGBClassifier
    return estimator_class(n_estimators=tree_count, random_state=0, **options)


def train_mlp(X, y, is_regression=False, hidden_size=64, seed=0):
    """Train a torch MLP with two hidden layers."""
    import torch
    from torch import nn

    torch.manual_seed(seed)
    network = nn.Sequential(
        nn.Linear(X.shape[1], hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, hidden_size),
        nn.ReLU(),
        nn.Linear(hidden_size, 1 if is_regression else y.max() + 1),
    )
    inputs = torch.tensor(X, dtype=torch.float32)
    labels = torch.tensor(y, dtype=torch.float32)[:, None] if is_regression else torch.tensor(y)
    compute_loss = nn.MSELoss() if is_regression else nn.CrossEntropyLoss()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.003, weight_decay=1e-3)
    for batch in torch.randint(len(y), (300, 128)):
        optimizer.zero_grad()
        compute_loss(network(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return network.eval()


def fit_model(name, family, test_count, train_count=10_000, **options):
    """Fit a model to the numeric form of a dataset; `family` may also be "mlp"."""
    dataset = load_dataset(name).to_numeric()
    is_regression = dataset.is_regression
    X_train, y_train, X, _ = dataset.split_rows(test_count, train_count, seed=1)
    if family == "mlp":
        import torch

        model = train_mlp(X_train, y_train, is_regression, **options)
        method_name = "forward"

        def predict(inputs):
            with torch.no_grad():
                outputs = model(torch.as_tensor(inputs, dtype=torch.float32))
            return (outputs[:, 0] if is_regression else outputs.softmax(1)).numpy()
    else:
        model = build_estimator(family, is_regression, **options).fit(X_train, y_train)
        method_name = "predict" if is_regression else "predict_proba"

        def predict(inputs):
            return getattr(model, method_name)(inputs)  # looked up late: `RowCounter` patches it

    return FittedModel(model, predict, X_train, X, RowCounter(model, method_name), is_regression)
