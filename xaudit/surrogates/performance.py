"""Scoring of predictions with scikit-learn's scorers, and detection of held-out rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.errors import InputError, NotApplicableError, format_error
from xaudit.models.base import ModelAdapter
from xaudit.validation import build_unknown_error


@dataclass(frozen=True, eq=False)
class Predictions:
    """A predictor's outputs for a set of rows.

    Attributes:
        outputs: Shape (row_count, output_count); a regression has one column.
        class_indices: The output index of each row's predicted class, of shape (row_count,).
        classes: The class label of each output; None for a regression.
        are_probabilities: Whether `outputs` are probabilities.
    """

    outputs: FloatArray
    class_indices: IntArray
    classes: np.ndarray | None
    are_probabilities: bool

    @classmethod
    def from_model(cls, model: ModelAdapter, inputs: FloatArray) -> Predictions:
        """Predict encoded `inputs`, on the probability scale if the model has one."""
        model = model.with_label_scale()
        if "probability" in model.output_spec.available_scales:
            model = model.with_scale("probability")
        output_spec = model.output_spec
        outputs = model.predict(inputs)
        class_indices = model.predict_native_class_indices(inputs, outputs)
        are_probabilities = output_spec.scale == "probability"
        return cls(outputs, class_indices, output_spec.class_labels, are_probabilities)

    @property
    def labels(self) -> np.ndarray:
        """Each row's predicted class label or regression value, of shape (row_count,)."""
        return self.outputs[:, 0] if self.classes is None else self.classes[self.class_indices]

    def select_rows(self, row_indices: IntArray | BoolArray) -> Predictions:
        """Return the predictions of the rows at these indices, or under this mask."""
        return replace(
            self, outputs=self.outputs[row_indices], class_indices=self.class_indices[row_indices]
        )


def normalize_labels(model: ModelAdapter, labels: np.ndarray) -> np.ndarray:
    """Convert the user's labels so that they are comparable with `Predictions.labels`.

    Args:
        model: The model whose class labels to convert to.
        labels: Shape (row_count,).

    Returns:
        The model's class labels, or floats for a regression; shape (row_count,).
    """
    model.output_spec.check_single_target("Scoring predictions against labels")
    model.output_spec.check_predicts_labels("Scoring predictions")
    class_labels = model.output_spec.class_labels
    if class_labels is None:
        return labels.astype(float)
    try:
        return class_labels[model.output_spec.get_output_indices(labels)]
    except InputError as error:
        raise NotApplicableError(
            f"The labels can't be matched to the model's outputs. {error}"
        ) from None


class Scorer:
    """Applies a scikit-learn scorer to precomputed predictions.

    Args:
        scoring: A scorer's name, or a function `(estimator, X, y)`. None selects accuracy, or R²
            for a regression.
        model: The model whose task and codec apply.

    Attributes:
        scoring: The argument, with None resolved to a name.
        name: The score's name in results and messages.
    """

    def __init__(self, scoring: Any, model: ModelAdapter) -> None:
        from sklearn.metrics import get_scorer, get_scorer_names

        if scoring is None:
            scoring = "r2" if model.output_spec.is_regression else "accuracy"
        if isinstance(scoring, str):
            if scoring not in get_scorer_names():
                raise build_unknown_error("scorer", scoring, get_scorer_names())
            self.name = scoring
        elif callable(scoring):
            self.name = getattr(getattr(scoring, "_score_func", scoring), "__name__", "score")
        else:
            raise InputError(
                f"scorer must be a name or a function (estimator, X, y), not {scoring!r}."
            )
        self.scoring = scoring
        self._codec = model.codec
        self._function = get_scorer(scoring)

    def __call__(self, predictions: Predictions, inputs: FloatArray, labels: np.ndarray) -> float:
        """Score predictions.

        Args:
            predictions: The predictions for `inputs`.
            inputs: Encoded rows, of shape (row_count, *input_shape).
            labels: True labels from `normalize_labels`, of shape (row_count,).

        Returns:
            The score; higher is better.
        """
        from xaudit.surrogates.precomputed import build_precomputed_estimator

        X = inputs if isinstance(self.scoring, str) else self._codec.decode(inputs)
        estimator = build_precomputed_estimator(
            predictions.labels,
            predictions.outputs,
            predictions.classes,
            predictions.are_probabilities,
        )
        try:
            return float(self._function(estimator, X, labels))
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(
                f"The scorer {self.name!r} can't score this model: {format_error(error)}"
            ) from error


def find_held_out_rows(inputs: FloatArray, training_inputs: FloatArray) -> BoolArray:
    """Find the rows that were not used in training.

    Held-out rows duplicate training rows at the rate at which training rows duplicate each other.
    Duplicates count as training rows only if their rate is three standard errors above that.

    Args:
        inputs: Encoded rows, of shape (row_count, column_count).
        training_inputs: Encoded training rows, of shape (training_row_count, column_count).

    Returns:
        A mask of shape (row_count,).
    """
    hashes = pd.util.hash_pandas_object(pd.DataFrame(inputs), index=False)
    training_hashes = pd.util.hash_pandas_object(pd.DataFrame(training_inputs), index=False)
    is_duplicate = hashes.isin(training_hashes).to_numpy()
    expected_rate = training_hashes.duplicated(keep=False).mean()
    standard_error = np.sqrt(expected_rate * (1 - expected_rate) / len(inputs))
    has_leakage = is_duplicate.mean() > expected_rate + 3 * standard_error
    return ~is_duplicate if has_leakage else np.ones(len(inputs), dtype=bool)


def compute_r2_per_row(
    outputs: FloatArray, expected_outputs: FloatArray, reference_outputs: FloatArray
) -> FloatArray:
    """Compute per-row scores whose mean is R².

    Args:
        outputs: A proxy's outputs, of shape (row_count, output_count).
        expected_outputs: The outputs that it approximates, of the same shape.
        reference_outputs: The outputs whose variance normalizes the error, of shape
            (reference_row_count, output_count).

    Returns:
        1 - squared error / variance, of shape (row_count,). If the variance is zero, 1 where the
        outputs are equal up to rounding, and otherwise 0.
    """
    if not np.ptp(reference_outputs, axis=0).any():
        return np.isclose(outputs, expected_outputs).all(axis=1).astype(float)
    squared_errors = ((outputs - expected_outputs) ** 2).sum(axis=1)
    return 1 - squared_errors / reference_outputs.var(axis=0).sum()
