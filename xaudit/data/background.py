"""Reference rows, and the baselines that replace removed features."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, compute_finite_mean
from xaudit.data.codec import InputCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.execution.shared import SharedResource
from xaudit.formatting import format_count

MIN_ANONYMOUS_ROWS = 5  # a value that fewer rows have may identify them
CONDITIONAL_SCHEME = "conditional"

_DUPLICATE_PROBE_ROWS = 1024


class RowSampler(Protocol):
    """Draws removed elements given the kept ones; see `ConditionalSampler`."""

    def sample_rows(
        self, inputs: FloatArray, background_indices: IntArray, is_kept: BoolArray
    ) -> FloatArray: ...


@dataclass(frozen=True)
class Baselines:
    """Replacement values for removed features: `values[indices[row_index, draw_index]]`.

    Attributes:
        values: Encoded baselines of shape (baseline_count, *input_shape).
        indices: Index into `values` for each row and draw, of shape (row_count, draw_count).
        sampler: For conditional removal, it adjusts each baseline to the kept features. `values` is
            then its whole background.
    """

    values: FloatArray
    indices: IntArray
    sampler: RowSampler | None = None

    @classmethod
    def from_rows(cls, values: FloatArray) -> Baselines:
        """Use `values[i]` as the only baseline of row i."""
        return cls(values, np.arange(len(values))[:, None])

    @classmethod
    def from_constant(cls, baseline: FloatArray, row_count: int) -> Baselines:
        """Use one `baseline` of shape (*input_shape) for all of `row_count` rows."""
        return cls(baseline[None], np.zeros((row_count, 1), dtype=int))

    def fill_removed(self, inputs: FloatArray, indices: IntArray, is_kept: BoolArray) -> FloatArray:
        """Replace the removed elements of each pair of an input and a baseline.

        Args:
            inputs: Shape (pair_count, *input_shape).
            indices: Into `values`, of shape (pair_count,).
            is_kept: Shape (pair_count, coalition_count, *input_shape), as is the result.
        """
        if self.sampler is not None:
            return self.sampler.sample_rows(inputs, indices, is_kept)
        return np.where(is_kept, inputs[:, None], self.values[indices, None])


class Background(SharedResource, ABC):
    """Reference rows, whose distribution defines how features are removed and perturbed.

    Attributes:
        schemes: Names of the removal schemes. An audit uses the first two.
        codec: The codec that encoded `inputs`.
        inputs: Encoded rows of shape (background_count, *input_shape).
        feature_mask: A shared mask; by default that of `codec`.
        source: The parent background and row indices if this is a subset, otherwise None.
    """

    schemes: tuple[str, ...]

    def __init__(
        self, codec: InputCodec, inputs: FloatArray, feature_mask: FeatureMask | None = None
    ) -> None:
        self.codec = codec
        self.inputs = inputs
        self.feature_mask = feature_mask or codec.feature_mask
        self.source: tuple[Background, IntArray | slice] | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def __str__(self) -> str:
        return format_count(len(self), "background row")

    def select_rows(
        self, row_indices: IntArray | slice, feature_mask: FeatureMask | None = None
    ) -> Background:
        """Select a subset of the rows.

        Args:
            row_indices: Indices into `inputs`.
            feature_mask: A shared mask that replaces the current one.

        Returns:
            A background of the same class, with this one recorded as its `source`.
        """
        subset = type(self)(self.codec, self.inputs[row_indices], feature_mask or self.feature_mask)
        subset.source = self, row_indices
        return subset

    @cached_property
    def mean(self) -> FloatArray:
        """The mean of each element's finite values, of shape (*input_shape)."""
        return compute_finite_mean(self.inputs)

    @cached_property
    def weighted_subsets(self) -> list[tuple[float, FloatArray]]:
        """Pairs of a weight and rows. The weighted sum of their means is the mean over `inputs`.

        If most rows of a table are repeats, as in a weighted background, each appears only once.
        """
        probe = self.inputs[:_DUPLICATE_PROBE_ROWS]
        if self.codec.kind != "table" or 2 * len({row.tobytes() for row in probe}) > len(probe):
            return [(1.0, self.inputs)]
        keys = np.ascontiguousarray(self.inputs).view(f"V{self.inputs[0].nbytes}").ravel()
        _, indices, counts = np.unique(keys, return_index=True, return_counts=True)
        return [
            (counts[counts == count].sum() / len(self), self.inputs[indices[counts == count]])
            for count in np.unique(counts)
        ]

    @cached_property
    def standardized_inputs(self) -> FloatArray:
        """The standard scores of `inputs`, of shape (background_count, feature_count)."""
        return self.standardize(self.inputs)

    @cached_property
    def standardized_summary(self) -> tuple[FloatArray, FloatArray]:
        """The mean of `standardized_inputs` per feature, and its squared norm per row."""
        scores = self.standardized_inputs
        return scores.mean(axis=0), np.einsum("ij,ij->i", scores, scores)

    @property
    @abstractmethod
    def scale(self) -> FloatArray:
        """Each feature's standard deviation, or 1 if it has none; broadcasts to the features."""

    @property
    def shift_offset(self) -> FloatArray:
        """An offset of about one standard deviation that keeps every input element valid."""
        return np.full(self.inputs.shape[1:], self.inputs.std())

    def scale_draw_count(self, draw_count: int) -> int:
        """Convert the number of baselines per row for a table to the number for this data kind."""
        return draw_count

    def select_baselines(self, row_indices: IntArray, scheme: str = "background") -> Baselines:
        """Use background rows as baselines.

        Args:
            row_indices: Indices into `inputs`, of shape (row_count, draw_count).
            scheme: "background", or for a table also `CONDITIONAL_SCHEME`.
        """
        unique_indices, inverse = np.unique(row_indices, return_inverse=True)
        return Baselines(self.inputs[unique_indices], inverse.reshape(row_indices.shape))

    def sample_rows(
        self, row_count: int, draw_count: int, rng: np.random.Generator, scheme: str = "background"
    ) -> Baselines:
        """Draw background rows as baselines, by systematic sampling.

        Args:
            row_count: Number of rows that need baselines.
            draw_count: Baselines per row. A background of at most this many rows is used in full.
            rng: Random generator.
            scheme: As for `select_baselines`.

        Returns:
            Baselines with `min(draw_count, len(self))` draws per row.
        """
        background_count = len(self)
        if background_count <= draw_count:
            all_indices = np.tile(np.arange(background_count), (row_count, 1))
            return self.select_baselines(all_indices, scheme)
        permutation = rng.permutation(background_count)
        starts = rng.integers(background_count, size=(row_count, 1))
        strides = np.arange(draw_count) * background_count // draw_count
        return self.select_baselines(permutation[(starts + strides) % background_count], scheme)

    @abstractmethod
    def sample_baselines(
        self, scheme: str, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> Baselines:
        """Draw the baselines of a removal scheme.

        Args:
            scheme: One of `schemes`.
            inputs: Encoded rows of shape (row_count, *input_shape).
            draw_count: Maximum number of baselines per row.
            rng: Random generator.

        Returns:
            Baselines for each row; a deterministic scheme has one draw.
        """

    @abstractmethod
    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        """Draw random perturbations of each row.

        Args:
            inputs: Encoded rows of shape (row_count, *input_shape).
            neighbor_count: Perturbations per row.
            radius: Noise scale, in standard deviations of each feature.
            rng: Random generator.
            continuous: Whether discrete numeric columns may take any real value.

        Returns:
            Encoded rows of shape (row_count, neighbor_count, *input_shape).
        """

    @abstractmethod
    def compute_displacement(self, inputs: FloatArray, references: FloatArray) -> FloatArray:
        """Compute `inputs - references` per feature, in the unit that sensitivities refer to.

        Args:
            inputs: Encoded rows of shape (..., *input_shape).
            references: Encoded rows that broadcast with `inputs`.

        Returns:
            Differences of shape (..., feature_count).
        """

    @abstractmethod
    def standardize(self, inputs: FloatArray) -> FloatArray:
        """Compute each feature's deviation from the background, in standard deviations.

        Args:
            inputs: Encoded rows of shape (row_count, *input_shape).

        Returns:
            Standard scores of shape (row_count, feature_count).
        """

    @abstractmethod
    def compute_control_values(self, inputs: FloatArray) -> dict[str, FloatArray]:
        """Compute model-independent attributions, which serve as controls.

        Args:
            inputs: Encoded rows of shape (row_count, *input_shape).

        Returns:
            Values of shape (row_count, feature_count), by the name of the control.
        """
