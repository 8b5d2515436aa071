"""The adapter of scikit-learn estimators and pipelines, XGBoost, LightGBM and CatBoost."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.table.codec import ExpectedColumns
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.base import InferenceConfig, ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import Randomizable, Trainable
from xaudit.models.estimators import builtin_types, libraries, predictors, randomization, refitting
from xaudit.models.estimators.fast_paths import FastPaths
from xaudit.models.estimators.output_specs import describe_estimator
from xaudit.models.output_spec import OutputSpec, find_class_indices
from xaudit.models.trees.ensemble import TreeEnsemble
from xaudit.models.trees.linked import LinkedTrees
from xaudit.results.explanation import OutputScale


class EstimatorAdapter(ModelAdapter):
    """Adapts a fitted estimator, pipeline, parameter search or booster.

    Attributes:
        steps: The model's transformers in order, followed by its final estimator.
    """

    trains_in_threads = True
    training_description = "a clone of the estimator, fitted again"

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        self.steps = libraries.get_steps(user_model)
        self._predictors = predictors.get_predictors(user_model)
        self._own_predict = predictors.bind_label_prediction(user_model)
        self.is_row_function = builtin_types.is_row_function(user_model)
        super().__init__(user_model, config, scale, template)
        self.is_thread_safe = self.is_row_function or libraries.is_thread_safe(user_model)
        self.has_custom_code = not self.is_row_function and (
            not self.is_thread_safe or libraries.applies_function(user_model)
        )

    @classmethod
    def get_expected_columns(cls, user_model: Any) -> ExpectedColumns:
        return libraries.get_expected_columns(user_model)

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        if template is not None and template.output_spec.is_multi_target:
            target_count = template.output_spec.output_count
        elif self.is_row_function and builtin_types.has_single_target(self.steps[-1]):
            target_count = 1
        elif self._own_predict is None:
            target_count = libraries.count_booster_targets(self.steps[-1])
        else:
            target_count = 1 if template is not None else self._probe_labels.shape[1]
        output_spec = describe_estimator(self.steps[-1], tuple(self._predictors), target_count)
        if template is not None:
            actual = output_spec.model_classes
            expected = template.output_spec.model_classes
            if not np.array_equal(actual, expected):
                raise InputError(
                    f"The retrained model has classes {format_list(actual)}, but the audited model "
                    f"has {format_list(expected)}. Pass training labels that include every class."
                )
        return output_spec

    def supports(self, capability: type) -> bool:
        if capability is Trainable:
            return hasattr(self.user_model, "get_params")
        if capability is Randomizable:
            return bool(self.get_layer_names())
        return super().supports(capability)

    def call_model(self, inputs: FloatArray) -> Any:
        scale = "probability" if self.output_spec.derives_log_odds else self.output_spec.scale
        return self._predictors[scale](self.codec.decode_for_model(inputs))

    @cached_property
    def predicts_argmax(self) -> bool:  # type: ignore[override]
        """Whether no custom decision rule is known, and none shows on the probe inputs."""
        if self.is_row_function:
            return True
        if not libraries.predicts_argmax(self.steps[-1], self.output_spec.scale):
            return False
        if self.output_spec.is_regression or self.output_spec.is_multi_target:
            return True
        inputs = self.config.probe_inputs
        own_indices = self._predict_own_class_indices(inputs)
        return own_indices is None or np.array_equal(own_indices, self.predict(inputs).argmax(1))

    def predict_native_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        argmax_indices = super().predict_native_class_indices(inputs, outputs)
        if self.output_spec.is_regression or self.predicts_argmax:
            return argmax_indices
        own_indices = self._predict_own_class_indices(inputs)
        return argmax_indices if own_indices is None else own_indices

    def predict_default_targets(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        has_threshold = self.config.decision_threshold is not None
        has_one_class = not (self.output_spec.is_regression or self.output_spec.is_multi_target)
        if has_threshold or self.is_row_function or not has_one_class:
            return super().predict_default_targets(inputs, outputs)
        own_indices = self._predict_own_class_indices(inputs)
        if own_indices is None:
            return outputs.argmax(axis=1)
        if not np.array_equal(own_indices, outputs.argmax(axis=1)):
            self.predicts_argmax = False  # the probe inputs may not show it
        return own_indices

    def predict_label_mask(self, inputs: FloatArray, outputs: FloatArray) -> BoolArray:
        if self._own_predict is None:
            return super().predict_label_mask(inputs, outputs)
        return self._call_predict(inputs) == 1

    def _predict_own_class_indices(self, inputs: FloatArray) -> IntArray | None:
        """Return the output indices that `predict` gives; None unless it returns classes."""
        if self._own_predict is None:
            return None
        probe_head = self.config.probe_inputs[: len(inputs)]
        is_probed = np.array_equal(inputs, probe_head, equal_nan=True)
        labels = (self._probe_labels[: len(inputs)] if is_probed else self._call_predict(inputs))[
            :, 0
        ]
        classes = self.output_spec.model_classes
        if not set(labels.tolist()) <= set(classes.tolist()):
            return None
        return find_class_indices(classes, labels)

    @cached_property
    def _probe_labels(self) -> np.ndarray:
        return self._call_predict(self.config.probe_inputs)

    def _call_predict(self, inputs: FloatArray) -> np.ndarray:
        """Call the estimator's own `predict` in batches, giving shape (row_count, target_count)."""
        assert self._own_predict is not None
        return self.predict_labels(self._own_predict, inputs)

    @cached_property
    def _fast_paths(self) -> FastPaths:
        return FastPaths(self, self.steps)

    @property
    def preprocessing_split(self) -> PreprocessingSplit:
        return self._fast_paths.preprocessing_split

    def count_multiplications(self) -> int | None:
        estimator = self.steps[-1]
        weights = getattr(estimator, "coefs_", getattr(estimator, "coef_", None))
        if not self.is_row_function or not isinstance(weights, list | np.ndarray):
            return None
        return sum(map(np.size, weights))

    def get_tree_ensemble(self) -> TreeEnsemble | None:
        return self._fast_paths.tree_ensemble

    def get_unverified_trees(self) -> TreeEnsemble | None:
        return self._fast_paths.unverified_trees

    def get_linked_trees(self) -> LinkedTrees | None:
        return self._fast_paths.linked_trees

    def get_linear_weights(self) -> FloatArray | None:
        return self._fast_paths.linear_weights

    def fit_clone(
        self,
        inputs: FloatArray,
        labels: np.ndarray,
        seed: int,
        sample_weight: FloatArray | None = None,
    ) -> Any:
        X = self.codec.decode_for_model(inputs)
        return refitting.fit_clone(self.user_model, X, labels, seed, sample_weight)

    def get_layer_names(self) -> list[str]:
        return randomization.get_layer_names(self.steps[-1])

    def randomize_layers(self, layer_names: Sequence[str], seed: int, antithetic: bool) -> Any:
        clone = deepcopy(self.user_model)
        final_estimator = libraries.get_steps(clone)[-1]
        randomization.randomize_in_place(final_estimator, layer_names, seed, antithetic)
        return clone
