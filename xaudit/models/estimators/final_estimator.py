"""A pipeline's last step, its inputs, and the user's feature behind each of its columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse

from xaudit.arrays import FloatArray, IntArray, sum_by_id
from xaudit.data.codec import InputCodec
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.estimators import libraries
from xaudit.models.estimators.adapter import EstimatorAdapter
from xaudit.models.estimators.pipelines import to_dense_array, trace_columnwise_steps

_THRESHOLD_CLASS_NAMES = ("FixedThresholdClassifier", "TunedThresholdClassifierCV")


@dataclass(frozen=True, eq=False)
class FinalEstimator:
    """The last step of a pipeline whose other steps keep the features separate.

    Attributes:
        estimator: The fitted last step; the model itself if it isn't a pipeline.
        transformers: The fitted steps before it, in order.
        codec: Converts encoded rows to the first step's input.
        feature_ids: The feature of each column that `estimator` reads, of shape (column_count,).
    """

    estimator: Any
    transformers: list[Any]
    codec: InputCodec
    feature_ids: IntArray

    @classmethod
    def from_model(cls, model: ModelAdapter, consumer: str) -> FinalEstimator:
        """Split a model before its last step.

        Args:
            model: The adapter of an estimator, a pipeline or a parameter search.
            consumer: The method or option that needs the split, for error messages.

        Returns:
            The last step with the map from its columns to the features.

        Raises:
            InputError: If the model isn't an estimator of a table, or a step may mix features.
        """
        codec = model.codec
        if not isinstance(model, EstimatorAdapter) or codec.kind != "table":
            raise InputError(
                f"{consumer} needs a fitted estimator or pipeline of a table, but model is a "
                f"{type(model.user_model).__name__} of {codec.kind} data. Use 'shap'."
            )
        *transformers, estimator = _remove_threshold_wrappers(model.steps)
        step_count, feature_ids = trace_columnwise_steps(
            transformers, codec.feature_mask.feature_ids
        )
        if step_count < len(transformers):
            raise InputError(
                f"{consumer} maps the last step's columns back to those of X, but the pipeline's "
                f"{type(transformers[step_count]).__name__} may mix several columns of X. Use "
                "'shap', or apply that step in a ColumnTransformer to one column at a time, or to "
                "one group of features=."
            )
        return cls(estimator, transformers, codec, feature_ids)

    def transform_inputs(self, inputs: FloatArray) -> Any:
        """Convert encoded rows to the dense (row_count, column_count) input of `estimator`."""
        transformed = self.codec.decode_for_model(inputs)
        for step in self.transformers:
            transformed = step.transform(transformed)
        return to_dense_array(transformed, self.estimator) if issparse(transformed) else transformed

    def aggregate_values(self, values: FloatArray) -> FloatArray:
        """Sum (row_count, column_count, ...) contributions to (row_count, feature_count, ...)."""
        if values.shape[1:2] != self.feature_ids.shape:
            raise InputError(
                f"The explainer returned values of shape {values.shape}, but the pipeline's last "
                f"step reads {len(self.feature_ids)} columns. Return one value per column."
            )
        columns_last = np.moveaxis(values.astype(float, copy=False), 1, -1)
        feature_count = self.codec.feature_mask.feature_count
        sums = sum_by_id(
            columns_last.reshape(-1, len(self.feature_ids)), self.feature_ids, feature_count
        )
        return np.moveaxis(sums.reshape(*columns_last.shape[:-1], feature_count), -1, 1)


@contextmanager
def suggest_wrapped_model(model: ModelAdapter) -> Iterator[None]:
    """Replace an `InputError` about sums by advice, if a threshold wrapper hides the margin."""
    try:
        yield
    except InputError as error:
        steps = getattr(model, "steps", [model.user_model])
        estimator = _remove_threshold_wrappers(steps)[-1]
        is_booster = libraries.get_library_name(estimator) in ("xgboost", "lightgbm", "catboost")
        if estimator is steps[-1] or not is_booster or "raw" in model.output_spec.available_scales:
            raise
        raise InputError(
            f"model's {type(steps[-1]).__name__} returns only probabilities, but the "
            f"{type(estimator).__name__}'s values may sum to its margin. Pass the model that it "
            f"wraps, with decision_threshold=. The error was: {error}"
        ) from error


def _remove_threshold_wrappers(steps: list[Any]) -> list[Any]:
    """Replace a last step that only sets a decision threshold by the steps that it wraps."""
    *transformers, last_step = steps
    if type(last_step).__name__ not in _THRESHOLD_CLASS_NAMES:
        return steps
    wrapped = getattr(last_step, "estimator_", last_step.estimator)
    return transformers + _remove_threshold_wrappers(libraries.get_steps(wrapped))
