"""Adapters of models that declare no classes or scale, which are inferred from their outputs."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from xaudit.arrays import FloatArray, IntArray, to_numpy
from xaudit.data.table.codec import ExpectedColumns
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.output_spec import OutputSpec, find_class_indices
from xaudit.models.outputs import add_negative_class, are_probabilities, call_checked
from xaudit.models.task_inference import FinalOperation, infer_from_outputs
from xaudit.results.explanation import PredictionTask


class ProbedAdapter(ModelAdapter):
    """Infers the output specification from the probe inputs. A subclass implements `call_native`.

    `xaudit.models.task_inference` has the rules.
    """

    _native_probe_outputs: FloatArray | None = None

    @abstractmethod
    def call_native(self, inputs: FloatArray) -> Any:
        """Call the model on one batch, without converting its scale.

        Args:
            inputs: Encoded rows, of shape (row_count, *input_shape).

        Returns:
            Outputs of shape (row_count,) or (row_count, output_count).
        """

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        if template is not None:
            return template.output_spec
        probe_inputs = self.config.probe_inputs
        batch_size = self.get_batch_size(probe_inputs[0].nbytes)
        outputs = call_checked(self.call_native, probe_inputs[:batch_size])
        self._native_probe_outputs = outputs
        if self.config.target_function is not None:
            return replace(OutputSpec.for_regression(), is_function_score=True)
        hints = self.config.task_hints
        declared_task = self.get_declared_task(outputs.shape[1])
        may_be_probability = are_probabilities(outputs)
        final_operation = self.find_final_operation() if may_be_probability else "unknown"
        return infer_from_outputs(outputs, hints, declared_task, final_operation)

    def get_probe_outputs(self) -> FloatArray | None:
        if self._native_probe_outputs is None or self.codec.kind != "table":
            return None
        return self.finalize_outputs(self.convert_outputs(self._native_probe_outputs))

    def get_declared_task(self, column_count: int) -> PredictionTask | None:
        """Return the task that a model with this many output columns declares, if any."""
        return None

    def find_final_operation(self) -> FinalOperation:
        """Return the operation that produces the model's outputs."""
        return "unknown"

    @property
    def returns_probabilities(self) -> bool:
        """Whether `call_native` returns probabilities."""
        output_spec = self.output_spec
        return output_spec.available_scales[0] == "probability" or output_spec.derives_log_odds

    @property
    def applies_activation(self) -> bool:
        """Whether xaudit turns the model's logits into probabilities."""
        return self.output_spec.scale == "probability" and not self.returns_probabilities

    def call_model(self, inputs: FloatArray) -> Any:
        return self.convert_outputs(self.call_native(inputs))

    def convert_outputs(self, native_outputs: Any) -> Any:
        """Convert what `call_native` returns to one column per output, on the selected scale."""
        output_spec = self.output_spec
        if not output_spec.uses_sigmoid and not self.applies_activation:
            return native_outputs
        outputs = to_numpy(native_outputs).astype(float)
        if self.returns_probabilities and not are_probabilities(outputs):
            raise InputError(
                "The model's outputs were from 0 to 1 on the first rows and were read as "
                f"probabilities, but it now returns {outputs.min():.3g} to {outputs.max():.3g}. "
                "For logits, pass a background with rows of both classes; for a regression, pass "
                "task='regression'."
            )
        if output_spec.has_single_column:
            outputs = add_negative_class(np.atleast_1d(outputs), self.returns_probabilities)
        if not self.applies_activation:
            return outputs
        return expit(outputs) if output_spec.uses_sigmoid else softmax(outputs, axis=-1)


class FunctionAdapter(ProbedAdapter):
    """A function of rows, or an object that only predicts.

    It is called from one thread unless `workers` is given.
    A bound method such as `forest.predict_proba` has the columns and classes of its estimator.
    """

    @classmethod
    def get_expected_columns(cls, user_model: Any) -> ExpectedColumns:
        estimator = getattr(user_model, "__self__", None)
        if not hasattr(estimator, "get_params"):
            return ExpectedColumns()
        from xaudit.models.estimators.libraries import get_expected_columns

        return get_expected_columns(estimator)

    def get_declared_task(self, column_count: int) -> PredictionTask | None:
        estimator = getattr(self.user_model, "__self__", None)
        if not hasattr(estimator, "get_params"):
            return None
        from xaudit.models.estimators.output_specs import get_method_task
        from xaudit.models.estimators.predictors import bind_label_prediction

        def count_targets() -> int:
            predict = bind_label_prediction(estimator)
            inputs = self.config.probe_inputs[:2]
            return 1 if predict is None else self.predict_labels(predict, inputs).shape[1]

        if self.config.task_hints.task is not None:
            return None
        return get_method_task(estimator, self.user_model.__name__, column_count, count_targets)

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        output_spec = super().infer_output_spec(template)
        classes = getattr(getattr(self.user_model, "__self__", self.user_model), "classes_", ())
        has_classes = output_spec.task in ("binary", "multiclass")
        if not has_classes or np.shape(classes) != (output_spec.output_count,):
            return output_spec
        if list(classes) == output_spec.model_classes.tolist():
            return replace(output_spec, model_classes=np.asarray(classes))
        return replace(
            output_spec,
            model_classes=np.asarray(classes),
            has_anonymous_classes=False,
            user_labels=(),
        )

    def predict_native_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        """Use the object's own `predict`, if it has that beside `predict_proba`."""
        argmax_indices = super().predict_native_class_indices(inputs, outputs)
        if not all(hasattr(self.user_model, name) for name in ("predict", "predict_proba")):
            return argmax_indices
        labels = self.predict_labels(self.user_model.predict, inputs)
        for classes in (self.output_spec.get_labels(slice(None)), self.output_spec.model_classes):
            if labels.shape[1] == 1 and set(labels[:, 0].tolist()) <= set(classes.tolist()):
                return find_class_indices(classes, labels[:, 0])
        return argmax_indices

    def find_final_operation(self) -> FinalOperation:
        is_score = getattr(self.user_model, "__name__", None) == "decision_function"
        return "linear" if is_score else "unknown"

    def call_native(self, inputs: FloatArray) -> Any:
        function = get_prediction_function(self.user_model)
        return self.codec.call_model(function, self.codec.decode_for_model(inputs))


def get_prediction_function(model: Any) -> Any:
    """Return an object's `predict_proba` or `predict`, or the object if it is called itself."""
    return getattr(model, "predict_proba", model.predict if is_predictor(model) else model)


def is_predictor(model: Any) -> bool:
    """Return whether an object predicts with its `predict` method, and not by being called."""
    return hasattr(model, "predict") and (hasattr(model, "fit") or not callable(model))
