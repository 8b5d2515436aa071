"""The interface to a user's model, and the batched, checked path that every call takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self, cast
from weakref import WeakKeyDictionary

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices, to_numpy
from xaudit.data.background import Background
from xaudit.data.codec import InputCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.table.codec import ExpectedColumns
from xaudit.errors import InputError, NotApplicableError
from xaudit.execution.shared import SharedResource
from xaudit.execution.threads import get_cpu_count, map_in_threads
from xaudit.models.capabilities import MISSING_CAPABILITY_MESSAGES
from xaudit.models.decision_threshold import convert_threshold
from xaudit.models.output_spec import OutputSpec
from xaudit.models.outputs import call_checked, call_user_function
from xaudit.models.target import Target
from xaudit.models.task_inference import TaskHints
from xaudit.results.explanation import OutputScale
from xaudit.spooling import release_pages

DEFAULT_MEMORY_MB = 64
MIN_PROBABILITY = 1e-9  # keeps log-odds finite


@dataclass(frozen=True)
class InferenceConfig:
    """The settings that a model shares with its retrained and randomized clones.

    Attributes:
        codec: Converts encoded inputs to the form that the model takes.
        probe_inputs: A few real rows, of shape (row_count, *input_shape), to test the model on.
        memory_mb: Memory limit of one input batch.
        thread_count: The user's `workers`; None lets the adapter choose.
        change_messages: Describe what changed the model or a clone in place, once that is detected.
        task_hints: What the user's arguments say about the prediction task.
        decision_threshold: The probability from which a binary model predicts its second class;
            None for the model's own decision rule.
        target_function: The user's `target` if it is a function, which `user_model` then includes.
    """

    codec: InputCodec
    probe_inputs: FloatArray
    memory_mb: float = DEFAULT_MEMORY_MB
    thread_count: int | None = None
    change_messages: list[str] = field(default_factory=list)
    task_hints: TaskHints = field(default_factory=TaskHints)
    decision_threshold: float | None = None
    target_function: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class PreprocessingSplit:
    """A point inside a model up to which features stay separate, so inputs can be mixed there.

    Attributes:
        transform: Maps encoded inputs to that point.
        predict: Maps transformed inputs to the model's outputs.
        feature_ids: The feature of each transformed column; None if elements keep their indices.
        needs_verification: Whether the two functions reconstruct the model instead of calling it,
            so that each game compares them with the model on its own rows.
        precise_transform: For a pipeline, `transform` without a final cast to float32.
    """

    transform: Callable[[FloatArray], FloatArray]
    predict: Callable[[FloatArray], Any]
    feature_ids: IntArray | None = None
    needs_verification: bool = False
    precise_transform: Callable[[FloatArray], FloatArray] | None = None

    def get_feature_ids(self, feature_mask: FeatureMask) -> IntArray:
        """Return the base feature of each transformed element, under the inputs' mask."""
        return feature_mask.base.feature_ids if self.feature_ids is None else self.feature_ids


class ModelAdapter(SharedResource, ABC):
    """Predicts with a user's model in checked batches.

    A subclass implements `infer_output_spec` and `call_model`, and any of the protocols in
    `xaudit.models.capabilities`.

    Args:
        user_model: The user's model, which is never modified.
        config: The codec, probe inputs and resource limits.
        scale: The output scale; None selects the model's default.
        template: The adapter of the model that `user_model` is a clone of, if any.

    Attributes:
        output_spec: The meaning of the output columns.
        is_thread_safe: Whether several threads may call the model at once.
        has_custom_code: Whether the model may run more than the estimators of known libraries.
        is_row_function: Whether the model's types imply that it is deterministic and treats each
            row separately, so that it needs no probe for that.
        is_large: Whether full retraining and sampled methods are too costly to be defaults.
        predicts_argmax: Whether the model's own predicted class always has the highest output.
        training_description: How `fit_clone` trains, for an audit's notes.
    """

    max_batch_size: ClassVar[int] = 32_768
    trains_in_threads: ClassVar[bool] = False
    is_thread_safe = False
    has_custom_code = True
    is_row_function = False
    is_large = False
    predicts_argmax = True
    training_description = "the adapter's fit_clone"

    def __init__(
        self,
        user_model: Any,
        config: InferenceConfig,
        scale: OutputScale | None = None,
        template: ModelAdapter | None = None,
    ) -> None:
        self.user_model = user_model
        self.config = config
        self.codec = config.codec
        self._background_outputs: WeakKeyDictionary[Background, FloatArray] = WeakKeyDictionary()
        output_spec = self.infer_output_spec(template)
        if output_spec.available_scales == ("probability",) and self.codec.prefers_log_odds:
            output_spec = replace(
                output_spec,
                available_scales=("raw", "probability"),
                derives_log_odds=True,
                is_raw_margin=True,
                raw_name="log-odds",
            )
        self.output_spec = output_spec.with_scale(scale)

    @classmethod
    def get_expected_columns(cls, user_model: Any) -> ExpectedColumns:
        """Return the names and count of the table columns that the model declares, if any."""
        return ExpectedColumns()

    @abstractmethod
    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        """Describe the model's outputs. `template` is the adapter of its original, for a clone."""

    @abstractmethod
    def call_model(self, inputs: FloatArray) -> Any:
        """Call the model on one batch.

        Args:
            inputs: Encoded rows, of shape (row_count, *input_shape).

        Returns:
            Outputs on `output_spec.scale`, of shape (row_count,) or (row_count, output_count);
            probabilities if `output_spec.derives_log_odds`.
        """

    def call_uncached(self, inputs: FloatArray) -> Any:
        """Do as `call_model` does, but bypass any outputs that the adapter has cached."""
        return self.call_model(inputs)

    def get_probe_outputs(self) -> FloatArray | None:
        """Return the outputs of a table's first `config.probe_inputs`, if that takes no call."""
        return None

    def get_hashed_state(self) -> object:
        return self.user_model, self.output_spec, self.codec, self.config.decision_threshold

    def supports(self, capability: type) -> bool:
        """Return whether the model has a capability from `xaudit.models.capabilities`."""
        return isinstance(self, capability)

    def require[Capability](self, capability: type[Capability]) -> Capability:
        """Return this adapter typed as `capability`, or raise `NotApplicableError`."""
        if not self.supports(capability):
            default = f"A {{}} doesn't implement {capability.__name__}."
            message = MISSING_CAPABILITY_MESSAGES.get(capability, default)
            raise NotApplicableError(message.format(type(self.user_model).__name__))
        return cast(Capability, self)

    @property
    def preprocessing_split(self) -> PreprocessingSplit:
        """Where inputs are mixed; by default, before the whole model."""
        return PreprocessingSplit(np.asarray, self.call_model)

    def count_multiplications(self) -> int | None:
        """Return the multiplications for one row after `preprocessing_split`; None if unknown."""
        return None

    @property
    def embeds_indices(self) -> bool:
        """Whether the inputs hold indices, whose gradients are taken at their embeddings."""
        return False

    @property
    def thread_count(self) -> int:
        """The number of threads that call the model."""
        return self.config.thread_count or (get_cpu_count() if self.is_thread_safe else 1)

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Predict in batches.

        Args:
            inputs: Encoded rows, of shape (row_count, *input_shape).

        Returns:
            Outputs of shape (row_count, output_count).
        """
        batches = iter_slices(len(inputs), self.get_batch_size(inputs[0].nbytes))
        return np.concatenate(
            self.map_batches(
                lambda batch: self.predict_batch(self.call_model, inputs[batch]), batches
            )
        )

    def predict_scores(self, inputs: FloatArray, target: Target) -> FloatArray:
        """Return the target's score for each row of `inputs`, of shape (row_count,)."""
        return target.compute_scores(self.predict(inputs))

    def predict_background(self, background: Background) -> FloatArray:
        """Return the background's (row_count, output_count) outputs, predicting each row once."""
        if background.source is not None:
            parent, row_indices = background.source
            return self.predict_background(parent)[row_indices]
        if background not in self._background_outputs:
            self._background_outputs[background] = self.predict(background.inputs)
        return self._background_outputs[background]

    def predict_with_background(
        self, background: Background, inputs: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return `predict_background` and the outputs of zero or more `inputs`, sharing a call."""
        if background.source is None and background not in self._background_outputs:
            outputs = self.predict(np.concatenate([background.inputs, inputs]))
            self._background_outputs[background] = outputs[: len(background)]
            return outputs[: len(background)], outputs[len(background) :]
        background_outputs = self.predict_background(background)
        return background_outputs, self.predict(inputs) if len(inputs) else background_outputs[:0]

    def predict_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        """Return the output index of each row's predicted class, given `predict(inputs)`."""
        threshold = self.config.decision_threshold
        if threshold is None:
            return self.predict_native_class_indices(inputs, outputs)
        if not self.output_spec.is_probability:
            outputs = self._probability_model.predict(inputs)
        return (outputs[:, 1] >= threshold).astype(int)

    def predict_native_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        """Do as `predict_class_indices` does, by the model's own rule and not the threshold."""
        self.output_spec.check_single_target("Comparing predicted classes")
        return outputs.argmax(axis=1)

    def classify_outputs(self, outputs: FloatArray) -> IntArray:
        """Return the class indices of a surrogate's (row_count, output_count) outputs."""
        threshold = self.config.decision_threshold
        if threshold is None:
            return outputs.argmax(axis=1)
        if self.output_spec.is_probability:
            return (outputs[:, 1] >= threshold).astype(int)
        inputs = self.config.probe_inputs
        probabilities = self._probability_model.predict(inputs)[:, 1]
        boundary = convert_threshold(threshold, np.diff(self.predict(inputs))[:, 0], probabilities)
        return (np.diff(outputs)[:, 0] >= boundary).astype(int)

    @cached_property
    def _probability_model(self) -> Self:
        return self.with_scale("probability")

    def predict_labels(self, predict: Callable[[Any], Any], inputs: FloatArray) -> np.ndarray:
        """Call the model's own `predict` in batches, giving shape (row_count, target_count)."""

        def predict_batch_labels(batch: FloatArray) -> np.ndarray:
            data = self.codec.decode_for_model(self.codec.impute_removed(batch))
            return to_numpy(self.codec.call_model(predict, data)).reshape(len(batch), -1)

        batches = iter_slices(len(inputs), self.get_batch_size(inputs[0].nbytes))
        return np.concatenate(
            [call_user_function(predict_batch_labels, inputs[batch]) for batch in batches]
        )

    def predict_label_mask(self, inputs: FloatArray, outputs: FloatArray) -> BoolArray:
        """Return which labels a multi-label model predicts, in the shape of `predict(inputs)`."""
        return outputs > (0.5 if self.output_spec.is_probability else 0)

    def predict_decisions(self, inputs: FloatArray, outputs: FloatArray) -> np.ndarray:
        """Return (row_count, width) codes that identify the predicted class or labels."""
        if self.output_spec.is_regression:
            return np.zeros((len(outputs), 1), dtype=int)
        if self.output_spec.task == "multilabel":
            return self.predict_label_mask(inputs, outputs)
        return self.predict_class_indices(inputs, outputs)[:, None]

    def predict_default_targets(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        """Return each row's predicted class, its highest label, or a regression's first output."""
        if self.output_spec.task == "multilabel":
            return outputs.argmax(axis=1)
        return self.predict_decisions(inputs, outputs)[:, 0]

    def predict_batch(self, function: Callable[[FloatArray], Any], batch: FloatArray) -> FloatArray:
        """Make one checked call of `call_model`, or of a split's `predict`.

        Args:
            function: The model, or its second half.
            batch: Its input, with rows on the first axis.

        Returns:
            Outputs of shape (row_count, output_count).
        """
        release_pages()
        return self.finalize_outputs(call_checked(function, self.codec.impute_removed(batch)))

    def finalize_outputs(self, outputs: FloatArray) -> FloatArray:
        """Check the column count of (row_count, column_count) outputs, and derive log-odds."""
        output_spec = self.output_spec
        if outputs.shape[1] != output_spec.output_count:
            raise InputError(
                f"The model returned shape {outputs.shape}, where {output_spec.output_count} "
                "output columns were expected. It must give one value per row, or one per class."
            )
        if not output_spec.derives_log_odds or output_spec.scale != "raw":
            return outputs
        totals = 1 if output_spec.is_multi_target else outputs.sum(axis=1, keepdims=True)
        complements = totals - outputs
        return np.log(outputs.clip(min=MIN_PROBABILITY) / complements.clip(min=MIN_PROBABILITY))

    def get_batch_size(self, row_bytes: int) -> int:
        """Return how many rows of `row_bytes` each fit in one model call."""
        return int(min(max(self.config.memory_mb * 2**20 // row_bytes, 1), self.max_batch_size))

    def map_batches[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Apply a function that calls the model to each item, on the model's threads."""
        return map_in_threads(function, items, self.thread_count)

    def adapt_clone(self, user_model: Any, scale: OutputScale | None = None) -> Self:
        """Adapt another model of the same type and classes, by default on the same scale."""
        return type(self)(user_model, self.config, scale or self.output_spec.scale, self)

    def with_scale(self, scale: OutputScale) -> Self:
        """Return an adapter of the same model on another output scale."""
        return self if scale == self.output_spec.scale else self.adapt_clone(self.user_model, scale)

    def with_label_scale(self) -> Self:
        """Return an adapter whose outputs compare with the labels, which a margin doesn't."""
        return self.with_scale("raw") if self.output_spec.scale == "margin" else self

    def with_labels(self, labels: np.ndarray) -> Self:
        """Return an adapter whose anonymous outputs are named by these (row_count,) labels."""
        output_spec = self.output_spec.with_labels(labels)
        if output_spec is self.output_spec:
            return self
        labeled = copy(self)
        labeled.output_spec = output_spec
        return labeled

    def with_input_shift(self, offset: FloatArray) -> ModelAdapter:
        """Return a model g with g(x + offset) = f(x), for an offset of shape (*input_shape)."""
        return DerivedAdapter(lambda X: self.predict(self.codec.encode(X) - offset), self)


class DerivedAdapter(ModelAdapter):
    """A function that xaudit derives from a model, with that model's classes and scale.

    Args:
        function: Maps inputs in the user's form to outputs.
        template: The original model's adapter.
    """

    def __init__(self, function: Any, template: ModelAdapter) -> None:
        super().__init__(function, template.config, template.output_spec.scale, template)
        self.output_spec = self.infer_output_spec(template)  # its outputs are never converted
        self._template = template

    def infer_output_spec(self, template: ModelAdapter | None) -> OutputSpec:
        assert template is not None
        output_spec = template.output_spec
        return replace(
            output_spec,
            available_scales=(output_spec.scale,),
            derives_log_odds=False,
            has_single_column=False,
        )

    def call_model(self, inputs: FloatArray) -> Any:
        return self.user_model(self.codec.decode_for_model(inputs))

    def predict_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        if self.config.decision_threshold is None:
            return super().predict_class_indices(inputs, outputs)
        return self._template.classify_outputs(outputs)

    def adapt_clone(self, user_model: Any, scale: OutputScale | None = None) -> Self:
        raise NotApplicableError("A function derived from the model has no other scale or clone.")
