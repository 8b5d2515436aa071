"""The interface of all data kinds, so that explainers and metrics are written once.

Encoded inputs are one numeric array of shape (row_count, *input_shape). A feature consists of one
or more input elements.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.feature_mask import FeatureMask
from xaudit.errors import InputError
from xaudit.execution.shared import SharedResource


class InputCodec(SharedResource, ABC):
    """Converts user data to encoded inputs and back.

    Attributes:
        kind: The data kind, such as "table", "image", "series" or "text".
        prefers_log_odds: Whether probabilities are explained as log-odds by default.
        feature_mask: The shared mask that `features=` describes.
        notes: Messages for the user about how the data was read.
        layout: Saved with an explanation; `restore_features_argument` rebuilds `features=` from it.
        is_fixed: Whether each element belongs to one of `fixed_inputs`; None if none does.
    """

    is_sent_once = False  # encoding can extend a vocabulary, so a worker's copy would go stale
    kind: ClassVar[str]
    prefers_log_odds: ClassVar[bool] = False
    feature_mask: FeatureMask
    notes: tuple[str, ...] = ()
    layout: Mapping[str, Any] = MappingProxyType({})
    is_fixed: BoolArray | None = None

    @property
    def user_feature_names(self) -> tuple[Any, ...]:
        """The feature names in the user's order, which may differ from the model's."""
        return self.feature_mask.names

    @property
    def element_names(self) -> tuple[Any, ...]:
        """The names for matching external per-element values; empty if elements have none."""
        return ()

    @property
    def user_element_names(self) -> tuple[Any, ...] | None:
        """The element names in the user's order; None if elements have no names."""
        return None

    @property
    def channel_ids(self) -> IntArray:
        """Each element's column or channel, of shape (*input_shape)."""
        return np.indices(self.feature_mask.feature_ids.shape)[0]

    @abstractmethod
    def encode(self, data: Any, name: str = "X") -> FloatArray:
        """Validate user data and convert it to encoded inputs.

        Args:
            data: Rows of this data kind, in any supported container.
            name: Parameter name for error messages.

        Returns:
            Encoded rows of shape (row_count, *input_shape).
        """

    @abstractmethod
    def decode(self, inputs: FloatArray) -> Any:
        """Convert encoded inputs to user data.

        Args:
            inputs: Encoded rows of shape (row_count, *input_shape).

        Returns:
            The rows in the container type and dtypes of `X`.
        """

    def decode_for_model(self, inputs: FloatArray) -> Any:
        """Decode `inputs` into the container type that the model was trained on."""
        return self.decode(inputs)

    def decode_like(self, inputs: FloatArray, source: Any) -> Any:
        """Decode `inputs` with the column order and index of `source`, the data they encode."""
        return self.decode(inputs)

    def call_model(self, function: Callable[..., Any], data: Any) -> Any:
        """Call `function` with a batch in the user's form as its arguments."""
        return function(data)

    def restore_fixed(self, values: FloatArray, inputs: FloatArray) -> FloatArray:
        """Return `values` with the fixed elements of `inputs`; the two broadcast."""
        return values if self.is_fixed is None else np.where(self.is_fixed, inputs, values)

    def check_numeric(self, consumer: str) -> None:
        """Raise `InputError` if the data is not numeric; the message names `consumer`."""

    def build_feature_mask(self, inputs: FloatArray) -> FeatureMask:
        """Return the features of these rows: `feature_mask`, or a per-row mask over it."""
        return self.feature_mask

    def impute_removed(self, inputs: FloatArray) -> FloatArray:
        """Impute the removed elements whose baselines depend on the retained elements."""
        return inputs

    def to_element_layout(self, values: FloatArray) -> FloatArray:
        """Convert external per-element values to (row_count, *input_shape); return others as is."""
        return values

    def aggregate_gradients(self, gradients: FloatArray) -> FloatArray:
        """Convert per-element gradients to per-feature sensitivities.

        Args:
            gradients: Shape (..., *input_shape).

        Returns:
            Sensitivities of shape (..., feature_count).
        """
        column_count = self.feature_mask.feature_ids.size
        if column_count != self.feature_mask.feature_count:
            raise InputError(
                f"features= groups {column_count} columns into {self.feature_mask.feature_count} "
                "features, but sensitivities are in each column's unit and can't be added over a "
                "group. Omit features=, or use a method that returns contributions."
            )
        return self.feature_mask.aggregate(gradients)
