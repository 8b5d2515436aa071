"""Conditional removal: draws of a table's removed columns, given its kept ones.

The model is a Gaussian copula for numbers, with linear probabilities for categories and missing
cells. A draw starts from a background row, which changes only as far as the kept columns imply.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.table.dummies import DummyBlock
from xaudit.data.table.latents import LatentCodec
from xaudit.errors import InputError
from xaudit.random_state import create_rng

MIN_BACKGROUND_ROWS = 20
MAX_LATENTS = 1024

_MAX_BACKGROUND_LATENTS = 2**25
_DEPENDENCE_ALPHA = 0.05  # of finding any dependence between independent columns
_MIN_DISTINCT_FRACTION = 0.8  # of the distinct rows, for a column to count as continuous
_MIN_RIDGE = 1e-5
_IMPUTATION_ROUND_COUNT = 10


@dataclass(frozen=True, eq=False)
class _Component:
    """Columns that depend on each other, and on no others.

    Attributes:
        latent_indices: Their latents among those of all columns.
        mean: Shape (latent_count,).
        precision: Shape (latent_count, latent_count).
        background_latents: Shape (background_count, latent_count); unobserved scores are imputed.
        uniform_samples: The fixed draws of each background row, in the same shape.
    """

    latent_indices: IntArray
    mean: FloatArray
    precision: FloatArray
    background_latents: FloatArray
    uniform_samples: FloatArray


class ConditionalSampler:
    """The dependence between the columns of a background. It has no random state of its own.

    Args:
        inputs: The encoded background, of shape (background_count, column_count).
        is_category: Shape (column_count,).
        dummy_blocks: The sets of columns of which at most one is 1.

    Attributes:
        column_indices: The column of each latent.
        variances: The variance of each latent in the background.
        correlations: Of the latents, with unobserved scores at their mean.
    """

    def __init__(
        self, inputs: FloatArray, is_category: BoolArray, dummy_blocks: Sequence[DummyBlock]
    ) -> None:
        self._inputs = inputs
        self._codecs = list(map(LatentCodec.from_values, inputs.T, is_category, strict=True))
        self._variable_by_column = np.arange(len(is_category))
        self._is_complete = np.zeros(len(is_category), dtype=bool)
        for block in dummy_blocks:
            self._variable_by_column[block.column_indices] = block.column_indices[0]
            self._is_complete[block.column_indices] = block.is_complete
            for index in block.column_indices:
                self._codecs[index] = LatentCodec(np.ones(1), np.zeros(1))
        latent_counts = [codec.latent_count for codec in self._codecs]
        self._effective_row_count = _count_effective_rows(inputs, is_category)
        _check_size(len(inputs), self._effective_row_count, sum(latent_counts))
        self.column_indices = np.repeat(np.arange(len(latent_counts)), latent_counts)
        self._is_score = np.array(
            [i < codec.has_score for codec in self._codecs for i in range(codec.latent_count)], bool
        )
        self.variances, self.correlations = _compute_moments(np.nan_to_num(self._encode(inputs)))

    def sample_rows(
        self, inputs: FloatArray, background_indices: IntArray, is_kept: BoolArray
    ) -> FloatArray:
        """Draw the removed columns of each pair of a row and a background row.

        Args:
            inputs: Encoded rows, of shape (pair_count, column_count).
            background_indices: The background row that each draw starts from, shape (pair_count,).
            is_kept: Shape (pair_count, coalition_count, column_count).

        Returns:
            Encoded rows in the shape of `is_kept`. With no column kept, it is the background row.
        """
        baselines = self._inputs[background_indices]
        samples = np.repeat(baselines[:, None], is_kept.shape[1], axis=1)
        row_latents = self._encode(inputs)
        for component in self._components:
            latents = self._resample(component, row_latents, background_indices, is_kept)
            # Another row's samples are independent of those that decided between the levels.
            uniform_samples = component.uniform_samples[background_indices - 1]
            columns, starts = np.unique(
                self.column_indices[component.latent_indices], return_index=True
            )
            for column, start in zip(columns, starts, strict=True):
                codec = self._codecs[column]
                samples[..., column] = codec.decode(
                    latents[..., start : start + codec.latent_count],
                    baselines[:, column],
                    uniform_samples[:, start],
                )
        return np.where(is_kept, inputs[:, None], samples)

    def _resample(
        self,
        component: _Component,
        row_latents: FloatArray,
        background_indices: IntArray,
        is_kept: BoolArray,
    ) -> FloatArray:
        """Return the component's latents, of shape (pair_count, coalition_count, latent_count)."""
        from xaudit.data.table.conditional_kernel import resample_latents

        indices = component.latent_indices
        columns = self.column_indices[indices]
        rows = row_latents[:, indices]
        is_known = is_kept[..., columns] & ~np.isnan(rows)[:, None]
        masks = np.ascontiguousarray(is_known.reshape(-1, len(indices)))
        latents = np.array([np.nan_to_num(rows), component.background_latents[background_indices]])
        variable_ids = np.unique(self._variable_by_column[columns], return_inverse=True)[1]
        return resample_latents(
            component.precision,
            latents,
            (latents - component.mean) @ component.precision,
            np.ascontiguousarray(component.uniform_samples[background_indices]),
            np.where(self._is_score[indices], -1, variable_ids),
            self._is_complete[columns],
            masks,
            np.lexsort(np.packbits(masks, axis=1).T),
        ).reshape(is_known.shape)

    def _encode(self, inputs: FloatArray, tie_fractions: FloatArray | float = 0.5) -> FloatArray:
        pairs = zip(self._codecs, inputs.T, strict=True)
        return np.hstack([codec.encode(values, tie_fractions) for codec, values in pairs])

    @cached_property
    def _components(self) -> list[_Component]:
        """Fit each set of columns that significant correlations connect."""
        from scipy.sparse.csgraph import connected_components

        row_count = self._effective_row_count
        threshold = -ndtri(_DEPENDENCE_ALPHA / max(self.correlations.size, 2)) / row_count**0.5
        variables = self._variable_by_column[self.column_indices]
        is_linked = (np.abs(self.correlations) > threshold) | (variables == variables[:, None])
        component_count, component_ids = connected_components(is_linked)
        rng = create_rng(0, "conditional removal")
        latents = self._encode(self._inputs)
        # Equal values get different ranks, so that a small shift moves some of them.
        untied_latents = self._encode(self._inputs, rng.random(len(self._inputs)))
        components = []
        for component_id in range(component_count):
            indices = np.flatnonzero(component_ids == component_id)
            if np.ptp(self.column_indices[indices]):
                completed = _impute_scores(latents[:, indices], row_count, rng)
                untied = untied_latents[:, indices]
                components.append(
                    _Component(
                        indices,
                        completed.mean(axis=0),
                        _compute_precision(completed, row_count),
                        np.where(np.isnan(untied), completed, untied),
                        rng.random(completed.shape),
                    )
                )
        return components


def _count_effective_rows(inputs: FloatArray, is_category: BoolArray) -> int:
    """Return the number of distinct rows if the repeats are weights, and else that of all rows.

    Independent rows repeat if all columns are discrete, but not if several are continuous.
    """
    keys = np.ascontiguousarray(inputs).view(f"V{inputs[0].nbytes}").ravel()
    _, row_indices = np.unique(keys, return_index=True)
    if 2 * len(row_indices) > len(inputs):
        return len(inputs)
    min_value_count = max(_MIN_DISTINCT_FRACTION * len(row_indices), 3)
    columns = inputs[row_indices][:, ~is_category].T
    if sum(len(np.unique(values)) >= min_value_count for values in columns) < 2:
        return len(inputs)
    return len(row_indices)


def _check_size(row_count: int, effective_row_count: int, latent_count: int) -> None:
    if latent_count > MAX_LATENTS:
        raise InputError(
            f"X has {latent_count:,} numeric columns and category levels, but conditional removal "
            f"models at most {MAX_LATENTS:,}. Use the scheme 'background', as 'shap' does."
        )
    max_row_count = _MAX_BACKGROUND_LATENTS // max(latent_count, 1)
    if not MIN_BACKGROUND_ROWS <= row_count <= max_row_count:
        raise InputError(
            f"background has {row_count:,} rows, but conditional removal needs "
            f"{MIN_BACKGROUND_ROWS} to {max_row_count:,} for these columns. Pass background= with "
            "a few thousand training rows."
        )
    if effective_row_count < MIN_BACKGROUND_ROWS:
        raise InputError(
            f"background has {effective_row_count} distinct rows, but conditional removal needs "
            f"{MIN_BACKGROUND_ROWS}. Pass background= with training rows, not a summary of them."
        )


def _compute_moments(latents: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the variances and correlations of complete latents. A constant has variance 1."""
    centered = latents - latents.mean(axis=0)
    covariances = centered.T @ centered / len(latents)
    variances = np.where(covariances.diagonal() > 0, covariances.diagonal(), 1)
    correlations = covariances / np.sqrt(np.outer(variances, variances))
    np.fill_diagonal(correlations, 1)
    return variances, correlations


def _compute_precision(latents: FloatArray, row_count: int) -> FloatArray:
    """Invert the covariance, with a ridge that vanishes as the effective `row_count` grows."""
    latent_count = latents.shape[1]
    variances, correlations = _compute_moments(latents)
    ridge = _MIN_RIDGE + (latent_count / row_count) ** 2
    precision = np.linalg.inv(correlations + ridge * np.eye(latent_count))
    return np.ascontiguousarray(precision / np.sqrt(np.outer(variances, variances)))


def _impute_scores(latents: FloatArray, row_count: int, rng: np.random.Generator) -> FloatArray:
    """Replace each NaN by a draw given the rest of its row, by stochastic EM."""
    is_unobserved = np.isnan(latents)
    completed = np.nan_to_num(latents)
    for _ in range(_IMPUTATION_ROUND_COUNT if is_unobserved.any() else 0):
        mean = completed.mean(axis=0)
        precision = _compute_precision(completed, row_count)
        for index in np.flatnonzero(is_unobserved.any(axis=0)):
            row_indices = np.flatnonzero(is_unobserved[:, index])
            variance = 1 / precision[index, index]
            residuals = (completed[row_indices] - mean) @ precision[index] * variance
            completed[row_indices, index] += rng.normal(-residuals, variance**0.5)
    return completed
