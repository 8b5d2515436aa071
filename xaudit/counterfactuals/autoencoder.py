"""A small variational autoencoder for tables and small images, trained on the background."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import nn

from xaudit.arrays import FloatArray, compute_finite_mean, select_rows
from xaudit.data.background import Background
from xaudit.data.table.background import TableBackground
from xaudit.errors import InputError
from xaudit.validation import check_positive

MAX_INPUT_DIM = 4096
MAX_LATENT_DIM = 16
MIN_TRAINING_ROWS = 20
HIDDEN_DIM = 128
TRAINING_STEP_COUNT = 1000
TRAINING_BATCH_SIZE = 64
RECONSTRUCTION_STD = 0.3  # of the Gaussian likelihood, in standard deviations of the column
MIN_ACTIVE_VARIANCE = 0.01  # of a dimension's posterior means, as in Burda et al. (2016)
CONCEPT_ROW_FRACTION = 0.25


class Autoencoder:
    """A VAE with a Gaussian, Bernoulli or categorical likelihood for each input element.

    Args:
        background: The training rows. Training draws from torch's global generator.
        beta: The weight of the KL divergence from the prior; 1 for the evidence lower bound.

    Attributes:
        active_dimensions: The indices of the latent dimensions that vary between the training
            rows. The others have collapsed to the prior.
    """

    def __init__(self, background: Background, beta: float = 1.0) -> None:
        check_positive("beta", beta)
        self.beta = beta
        self._codec = background.codec
        inputs = background.inputs.reshape(len(background), -1).astype(float)
        self._mean = compute_finite_mean(inputs)
        self._levels: dict[int, FloatArray] = {}
        self._is_table = isinstance(background, TableBackground)
        if isinstance(background, TableBackground):
            category_indices = np.flatnonzero(background.codec.is_category).tolist()
            self._levels = {index: np.unique(inputs[:, index]) for index in category_indices}
            self._offset = self._mean
            self._scale = np.where(background.column_std, background.column_std, 1)
        else:
            self._offset = inputs.min()
            self._scale = np.array(np.ptp(inputs) or 1)
        self._numeric_indices = np.setdiff1d(np.arange(inputs.shape[1]), list(self._levels))
        self._block_widths = [len(self._numeric_indices), *map(len, self._levels.values())]
        input_dim = sum(self._block_widths)
        if input_dim > MAX_INPUT_DIM or len(inputs) < MIN_TRAINING_ROWS:
            raise InputError(
                f"The built-in VAE got {len(inputs)} training rows of {input_dim} encoded values, "
                f"but needs at least {MIN_TRAINING_ROWS} rows of at most {MAX_INPUT_DIM}. Pass "
                "more or smaller rows, or give vae_counterfactual your own encoder= and decoder=."
            )
        self._latent_dim = min(MAX_LATENT_DIM, inputs.shape[1])
        with torch.inference_mode(False), torch.enable_grad():
            self._encoder = _build_network(input_dim, 2 * self._latent_dim)
            self._decoder = _build_network(self._latent_dim, input_dim)
            self._train_networks(self._preprocess_inputs(inputs))
        variances = self._compute_codes(inputs).var(axis=0)
        self.active_dimensions = np.flatnonzero(variances >= MIN_ACTIVE_VARIANCE)

    def encode(self, data: Any) -> FloatArray:
        """Return the (row_count, latent_dim) posterior means of rows in the user's form."""
        return self._compute_codes(self._codec.encode(data))

    def decode(self, codes: FloatArray) -> Any:
        """Return the most likely rows, in the user's form, for (row_count, latent_dim) codes."""
        if np.shape(codes)[1:] != (self._latent_dim,):
            raise InputError(
                f"codes has shape {np.shape(codes)}, but (row_count, {self._latent_dim}) is "
                "expected. Pass all the dimensions that encode returns."
            )
        with torch.no_grad():
            decoded = self._decoder(torch.tensor(codes).float())
        numbers, *category_logits = decoded.split(self._block_widths, 1)
        values = np.zeros((len(codes), len(self._mean)))
        values[:, self._numeric_indices] = (
            numbers if self._is_table else numbers.sigmoid()
        ).numpy()
        values = values * self._scale + self._offset
        for (index, levels), logits in zip(self._levels.items(), category_logits, strict=True):
            values[:, index] = levels[logits.argmax(1).numpy()]
        return self._codec.decode(values.reshape(-1, *self._codec.feature_mask.feature_ids.shape))

    def build_concepts(self, X: Any) -> dict[str, Any]:
        """Build one concept for each of `active_dimensions`, to pass as `concepts=`.

        Args:
            X: The rows to take examples from, usually the background.

        Returns:
            For each name "latent i", the quarter of X with the highest codes in dimension i, in
            descending order.
        """
        if not len(self.active_dimensions):
            raise InputError(
                f"With beta={self.beta}, no latent dimension varies between the training rows, so "
                "there is no concept. Train with a lower beta."
            )
        codes = self.encode(X)
        example_count = ceil(CONCEPT_ROW_FRACTION * len(codes))
        return {
            f"latent {index}": select_rows(X, np.argsort(-codes[:, index])[:example_count])
            for index in self.active_dimensions
        }

    def _compute_codes(self, inputs: FloatArray) -> FloatArray:
        with torch.no_grad():
            posterior = self._encoder(self._preprocess_inputs(inputs.reshape(len(inputs), -1)))
        return posterior.chunk(2, 1)[0].numpy()

    def _preprocess_inputs(self, inputs: FloatArray) -> torch.Tensor:
        """Impute and scale the numbers, and append one-hot categories: (row_count, input_dim)."""
        scaled = (np.where(np.isfinite(inputs), inputs, self._mean) - self._offset) / self._scale
        one_hot_blocks = [
            np.isclose(inputs[:, [index]], levels, 0, equal_nan=True)
            for index, levels in self._levels.items()
        ]
        return torch.tensor(np.hstack([scaled[:, self._numeric_indices], *one_hot_blocks])).float()

    def _train_networks(self, inputs: torch.Tensor) -> None:
        """Maximize the β-VAE objective on (row_count, input_dim) preprocessed inputs."""
        parameters = [*self._encoder.parameters(), *self._decoder.parameters()]
        optimizer = torch.optim.Adam(parameters, lr=0.003)
        for batch in torch.randint(len(inputs), (TRAINING_STEP_COUNT, TRAINING_BATCH_SIZE)):
            mean, log_variance = self._encoder(inputs[batch]).chunk(2, 1)
            codes = mean + torch.randn_like(mean) * (log_variance / 2).exp()
            numbers, *category_logits = self._decoder(codes).split(self._block_widths, 1)
            expected_numbers, *one_hot_blocks = inputs[batch].split(self._block_widths, 1)
            if self._is_table:
                loss = ((numbers - expected_numbers) ** 2).sum() / (2 * RECONSTRUCTION_STD**2)
            else:
                loss = nn.functional.binary_cross_entropy_with_logits(
                    numbers, expected_numbers, reduction="sum"
                )
            for logits, one_hot in zip(category_logits, one_hot_blocks, strict=True):
                loss = loss - (logits.log_softmax(1) * one_hot).sum()
            loss = loss + self.beta * (mean**2 + log_variance.exp() - log_variance).sum() / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def _build_network(input_dim: int, output_dim: int) -> nn.Module:
    """Build a ReLU network with one hidden layer."""
    layers = [nn.Linear(input_dim, HIDDEN_DIM), nn.ReLU(), nn.Linear(HIDDEN_DIM, output_dim)]
    return nn.Sequential(*layers).float()
