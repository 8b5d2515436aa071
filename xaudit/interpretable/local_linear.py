"""The base of linear models whose coefficients depend on the row."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pandas.api.types import is_list_like
from torch import Tensor

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.interpretable.base import NetworkEstimator, apply_in_batches, drop_single_output
from xaudit.interpretable.network import Network
from xaudit.validation import build_unknown_error


class LocalLinearNetwork(Network, ABC):
    """An intercept plus the sum of each input times its coefficient."""

    @abstractmethod
    def compute_coefficients(self, inputs: Tensor) -> Tensor:
        """Return coefficients of shape (row_count, column_count, output_count)."""

    @abstractmethod
    def compute_intercepts(self, inputs: Tensor) -> Tensor:
        """Return intercepts of shape (row_count, output_count)."""

    def compute_contributions(self, inputs: Tensor) -> Tensor:
        """Return each coefficient times its input, in the shape of the coefficients."""
        return self.compute_coefficients(inputs) * inputs[:, :, None]

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compute_intercepts(inputs) + self.compute_contributions(inputs).sum(1)


class LocalLinearModel(NetworkEstimator):
    """An estimator whose network is a `LocalLinearNetwork`."""

    def compute_coefficients(self, X: Any) -> FloatArray:
        """Compute each row's coefficients, in logits or target units per unit of the column.

        Args:
            X: Shape (row_count, column_count).

        Returns:
            Shape (row_count, column_count), with a last axis of outputs if there are several.
        """
        inputs = self._standardize_inputs(X)
        coefficients = apply_in_batches(self.network_.compute_coefficients, inputs)
        return drop_single_output(coefficients * self.output_scale_ / self.input_scale_[:, None])

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report each coefficient times its centered input as a contribution."""
        inputs = self._standardize_inputs(X)
        values = apply_in_batches(self.network_.compute_contributions, inputs)
        intercepts = apply_in_batches(self.network_.compute_intercepts, inputs)
        return self._build_explanation(values, "contribution", intercepts)

    def _find_column_indices(self, parameter_name: str, columns: Any) -> list[int]:
        """Convert a column's name or index, or a sequence of them, to a list of indices."""
        if isinstance(columns, Mapping):
            raise InputError(
                f"{parameter_name} is a {type(columns).__name__}, but must be a column or a list "
                "of columns. Pass their names or indices."
            )
        names = list(getattr(self, "feature_names_in_", []))
        choices = [*range(self.n_features_in_), *names]
        indices = []
        for column in columns if is_list_like(columns) else [columns]:
            if isinstance(column, bool) or column not in choices:
                raise build_unknown_error(f"column in {parameter_name}", column, names or choices)
            indices.append(choices.index(column) % self.n_features_in_)
        return indices
