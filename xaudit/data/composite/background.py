"""Removal and perturbation of several inputs, each by the background of its own data kind."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background import Background, Baselines
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.background import GridBackground
from xaudit.data.table.background import TableBackground
from xaudit.validation import build_unknown_error

_COMMON_CONTROL_NAME = "distance from the mean"


class CompositeBackground(Background):
    """The background of several inputs; `inputs` has shape (background_count, element_count)."""

    schemes = ("background", "mean")
    codec: CompositeCodec

    def scale_draw_count(self, draw_count: int) -> int:
        return min(part.scale_draw_count(draw_count) for part in self._parts.values())

    def sample_baselines(
        self, scheme: str, inputs: FloatArray, draw_count: int, rng: np.random.Generator
    ) -> Baselines:
        if scheme not in self.schemes:
            raise build_unknown_error("removal scheme", scheme, self.schemes)
        if scheme == "mean":
            return Baselines.from_constant(self.mean, len(inputs))
        return self.sample_rows(len(inputs), draw_count, rng)

    def sample_neighbors(
        self,
        inputs: FloatArray,
        neighbor_count: int,
        radius: float,
        rng: np.random.Generator,
        continuous: bool = False,
    ) -> FloatArray:
        return self._replace_elements(
            np.repeat(inputs[:, None], neighbor_count, axis=1),
            lambda name, part: part.sample_neighbors(
                self._select_input(inputs, name), neighbor_count, radius, rng, continuous
            ),
        )

    def share_displacements(self, inputs: FloatArray, neighbors: FloatArray) -> FloatArray:
        """Displace all elements of a tile as its first is, in a result of `sample_neighbors`."""
        region_ids = self.feature_mask.expand(self.codec.region_mask.feature_ids, -1)
        _, first_indices, inverse = np.unique(region_ids, return_index=True, return_inverse=True)
        shared = inputs[:, None] + (neighbors - inputs[:, None])[..., first_indices[inverse]]
        return self._replace_elements(
            neighbors.copy(),
            lambda name, part: self._select_input(
                shared if isinstance(part, GridBackground) else neighbors, name
            ),
        )

    def compute_displacement(self, inputs: FloatArray, references: FloatArray) -> FloatArray:
        return self._join_features(
            lambda name, part: part.compute_displacement(
                self._select_input(inputs, name), self._select_input(references, name)
            )
        )

    def standardize(self, inputs: FloatArray) -> FloatArray:
        return self._join_features(
            lambda name, part: part.standardize(self._select_input(inputs, name))
        )

    def compute_control_values(self, inputs: FloatArray) -> dict[str, FloatArray]:
        part_controls = [
            part.compute_control_values(self._select_input(inputs, name))
            for name, part in self._parts.items()
        ]
        return {
            name: np.hstack([item.get(name, item[_COMMON_CONTROL_NAME]) for item in part_controls])
            for name in max(part_controls, key=len)
        }

    @cached_property
    def mean(self) -> FloatArray:
        """Each input's own `mean`, and the first row of a fixed input."""
        return self._replace_elements(self.inputs[0].copy(), lambda _, part: part.mean)

    @cached_property
    def scale(self) -> FloatArray:
        return self._join_features(
            lambda _, part: np.broadcast_to(part.scale, part.feature_mask.feature_count)
        )

    @property
    def shift_offset(self) -> FloatArray:
        zeros = np.zeros_like(self.inputs[0])
        return self._replace_elements(zeros, lambda _, part: part.shift_offset)

    @cached_property
    def _parts(self) -> dict[Any, Background]:
        """The background of each input that isn't fixed, with its share of `feature_mask`."""
        parts: dict[Any, Background] = {}
        for name, part in self.codec.varied_parts.items():
            feature_ids = self._select_input(self.feature_mask.feature_ids, name)
            background_class = TableBackground if part.codec.kind == "table" else GridBackground
            parts[name] = background_class(
                part.codec,
                self._select_input(self.inputs, name),
                FeatureMask.from_ids(feature_ids - feature_ids.min()),
            )
        return parts

    def _select_input(self, elements: np.ndarray, name: Any) -> np.ndarray:
        """Convert shape (..., element_count) to one input's (..., *input_shape)."""
        selected = elements[..., self.codec.element_slices[name]]
        return selected.reshape(*elements.shape[:-1], *self.codec.parts[name].shape)

    def _replace_elements(
        self, elements: FloatArray, compute_part: Callable[[Any, Background], FloatArray]
    ) -> FloatArray:
        """Overwrite the inputs that aren't fixed, in `elements` of shape (..., element_count)."""
        for name, part in self._parts.items():
            values = compute_part(name, part).reshape(*elements.shape[:-1], -1)
            elements[..., self.codec.element_slices[name]] = values
        return elements

    def _join_features(self, compute_part: Callable[[Any, Background], FloatArray]) -> FloatArray:
        return np.concatenate([compute_part(*item) for item in self._parts.items()], axis=-1)
