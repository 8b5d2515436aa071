"""The interface of interpretable models."""

from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.data.table.codec import TableCodec

MAX_ROWS = 10_000  # callers subsample a larger table to this many rows


class InterpretableModel(ABC):
    """A fitted model that can be written out as a table of rules or terms.

    Attributes:
        instructions: How to compute an output from the rule table.
    """

    instructions: str

    @abstractmethod
    def predict(self, inputs: FloatArray) -> FloatArray:
        """Predict the training targets.

        Args:
            inputs: Encoded rows, of shape (row_count, column_count).

        Returns:
            Outputs of shape (row_count, output_count); probabilities for a classification.
        """

    @abstractmethod
    def format_rules(self) -> list[tuple[str, FloatArray]]:
        """Return the text of each rule or term, with its values of shape (output_count,)."""

    @property
    @abstractmethod
    def rule_count(self) -> float:
        """The number of leaves, rules or terms; NaN if unknown."""

    @property
    @abstractmethod
    def column_indices(self) -> set[int]:
        """The indices of the columns that the model uses."""

    def count_features(self, codec: TableCodec) -> int:
        """Count the features of `codec` that the model uses. A group of columns counts once."""
        return len({codec.feature_mask.feature_ids[index] for index in self.column_indices})

    def build_rule_table(self, classes: np.ndarray | None) -> pd.DataFrame:
        """Tabulate the rules or terms.

        Args:
            classes: The class label of each output; None for a regression.

        Returns:
            A frame with the column "rule", then "value" or one column per class or output.
        """
        records = [(text, *values) for text, values in self.format_rules()]
        output_names = ["value"] if classes is None else [f"class {label}" for label in classes]
        if classes is None and records and len(records[0]) > 2:
            output_names = [f"output {index}" for index in range(len(records[0]) - 1)]
        return pd.DataFrame(records, columns=["rule", *output_names])
