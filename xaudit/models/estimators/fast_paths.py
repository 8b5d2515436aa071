"""Faster equivalents of an estimator's prediction, each verified against the estimator."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, to_numpy
from xaudit.models.base import ModelAdapter, PreprocessingSplit
from xaudit.models.estimators import libraries, wrappers
from xaudit.models.estimators.links import get_inverse_link, read_linked_trees
from xaudit.models.estimators.pipelines import (
    MAX_DENSE_COLUMNS,
    build_transform,
    trace_columnwise_steps,
)
from xaudit.models.estimators.predictors import get_predictors
from xaudit.models.estimators.support_vectors import build_svm_predictor
from xaudit.models.estimators.tree_readers import read_tree_ensemble
from xaudit.models.trees.ensemble import TreeEnsemble
from xaudit.models.trees.linked import LinkedTrees
from xaudit.models.verification import VerificationSet


class _ColumnwiseSplit(NamedTuple):
    """The split of an estimator after its column-wise steps.

    Attributes:
        split: The split; the identity if the estimator has no such steps.
        transformed_probes: The transformed probe inputs, if they were needed to verify the split.
        to_estimator_input: Converts transformed inputs for the final estimator. None if another
            step lies between them or prediction is overridden.
    """

    split: PreprocessingSplit
    transformed_probes: FloatArray | None = None
    to_estimator_input: Callable[[FloatArray], Any] | None = None


class FastPaths:
    """Lazily builds each fast path, and discards it unless it reproduces the probe rows' outputs.

    Games and Shapley routes verify a fast path again on the rows that they evaluate.

    Args:
        model: The estimator's adapter.
        steps: The estimator's transformers in order, followed by its final estimator.
    """

    def __init__(self, model: ModelAdapter, steps: list[Any]) -> None:
        self._model = model
        unwrapped = wrappers.unwrap_target_transform(wrappers.unwrap_thresholds(steps))
        self._steps, self._target_transformer = unwrapped
        self._target_scale = wrappers.compute_target_scale(self._target_transformer)

    @cached_property
    def preprocessing_split(self) -> PreprocessingSplit:
        """The split after the column-wise steps. An SVM predicts by matrix products."""
        split, _, to_estimator_input = self._columnwise_split
        if to_estimator_input is None:
            return split
        predict_svm = build_svm_predictor(self._steps[-1])
        if predict_svm is None:
            return split

        def predict_transformed(transformed: FloatArray) -> FloatArray:
            matrix = to_numpy(to_estimator_input(transformed)).astype(float, copy=False)
            return wrappers.invert_target(self._target_transformer, predict_svm(matrix))

        return replace(split, predict=predict_transformed, needs_verification=True)

    @cached_property
    def unverified_trees(self) -> TreeEnsemble | None:
        """The final estimator's trees, over the split's transformed inputs."""
        to_estimator_input = self._columnwise_split.to_estimator_input
        if to_estimator_input is None or self._target_scale is None:
            return None
        output_spec = self._model.output_spec
        if get_inverse_link(self._steps[-1], output_spec.scale) is not None:
            return None
        return read_tree_ensemble(
            self._steps[-1], to_estimator_input, output_spec.output_count, self._target_scale
        )

    @cached_property
    def tree_ensemble(self) -> TreeEnsemble | None:
        """`unverified_trees`, if they reproduce the probe rows' outputs."""
        ensemble = self.unverified_trees
        if ensemble is None:
            return None
        try:
            matrix = ensemble.to_matrix(self._transform_probes())
        except TypeError, ValueError:  # the model takes columns that the reader can't encode
            return None
        return ensemble if self._probes.matches_trees(ensemble, matrix) else None

    @cached_property
    def linked_trees(self) -> LinkedTrees | None:
        """The trees behind a link function, a calibration or a nonlinear target transform."""
        if self._model.codec.kind != "table":
            return None
        try:
            trees = read_linked_trees(self._model, self._steps, self._target_transformer)
        except TypeError, ValueError:  # the model takes columns that the reader can't encode
            return None
        if trees is None or self._probes.encode_for_linked_trees(trees) is None:
            return None
        return trees

    @cached_property
    def linear_weights(self) -> FloatArray | None:
        """The final estimator's weights, of shape (column_count, output_count)."""
        estimator = self._steps[-1]
        if not type(estimator).__module__.startswith("sklearn.") or not hasattr(estimator, "coef_"):
            return None
        to_estimator_input = self._columnwise_split.to_estimator_input
        output_spec = self._model.output_spec
        if to_estimator_input is None or output_spec.scale == "probability":
            return None
        if self._target_scale is None:
            return None
        weights = self._target_scale * np.atleast_2d(to_numpy(estimator.coef_)).T.astype(float)
        if weights.shape[1] == 1 and output_spec.output_count == 2:
            weights = np.hstack([-weights, weights])
        try:
            transformed = self._transform_probes()
        except TypeError, ValueError:  # the steps' output is not numeric
            return None
        return weights if self._probes.matches_weights(weights, transformed) else None

    def _transform_probes(self) -> FloatArray:
        split, transformed, _ = self._columnwise_split
        return split.transform(self._probes.inputs) if transformed is None else transformed

    @cached_property
    def _probes(self) -> VerificationSet:
        probe_inputs = self._model.config.probe_inputs
        return VerificationSet(self._model, probe_inputs, probe_inputs)

    @cached_property
    def _columnwise_split(self) -> _ColumnwiseSplit:
        codec = self._model.codec
        steps = self._steps
        unsplit = _ColumnwiseSplit(PreprocessingSplit(np.asarray, self._model.call_model))
        if codec.kind != "table":
            return unsplit
        is_standard = libraries.has_standard_predict(steps[-1])
        if len(steps) == 1:
            to_estimator_input = codec.decode_for_model if is_standard else None
            return _ColumnwiseSplit(unsplit.split, None, to_estimator_input)
        step_count, feature_ids = trace_columnwise_steps(steps[:-1], codec.feature_mask.feature_ids)
        if not step_count or len(feature_ids) > MAX_DENSE_COLUMNS:
            return unsplit
        transform, to_step_input = build_transform(codec, steps, step_count)
        tail = libraries.build_pipeline(steps[step_count:])
        predict_tail = get_predictors(tail)[self._model.output_spec.scale]

        def predict_transformed(transformed: FloatArray) -> FloatArray:
            predictions = predict_tail(to_step_input(transformed))
            return wrappers.invert_target(self._target_transformer, predictions)

        split = PreprocessingSplit(
            transform,
            predict_transformed,
            feature_ids,
            needs_verification=True,
            precise_transform=partial(transform, dtype=float),
        )
        transformed = None
        # Known types split as traced, and each use verifies the split on its own rows in any case.
        if not self._model.is_row_function:
            transformed = self._probes.transform_by_split(split)
            if transformed is None:
                return unsplit
        is_last_step = is_standard and step_count == len(steps) - 1
        return _ColumnwiseSplit(split, transformed, to_step_input if is_last_step else None)
