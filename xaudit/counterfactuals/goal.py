"""The goal of a counterfactual: a class, a minimum probability, or a range for a regression."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.counterfactuals.constraints import parse_range
from xaudit.errors import InputError
from xaudit.models.base import ModelAdapter
from xaudit.models.decision_threshold import center_probabilities
from xaudit.tasks.task import ExplanationTask

# A model's rounding errors vary with the batch, so searches keep this margin from the boundary.
MIN_MARGIN = 1e-5
DEFAULT_MIN_PROBABILITY = 1e-300


class GoalEvaluation(NamedTuple):
    """How rows relate to a goal. Each field has shape (row_count,).

    Attributes:
        output: The output of the desired class, or of the regression.
        is_met: Whether the row meets the goal.
        is_strictly_met: Whether it meets the goal by more than the model's rounding error.
        margin: Signed distance to the boundary, in log-odds or output units; negative outside.
    """

    output: FloatArray
    is_met: BoolArray
    is_strictly_met: BoolArray
    margin: FloatArray


@dataclass(frozen=True, eq=False)
class Goal:
    """A condition on the model's output. By default, that the desired class is predicted.

    Attributes:
        model: The adapter, on the scale of the condition.
        probability: The minimum probability of the desired class, if any.
        between: The range of a regression's output.
        min_probability: The floor on probabilities that keeps margins finite.
        predict_outputs: Replaces the model's call during a search, if given.
    """

    model: ModelAdapter
    probability: float | None = None
    between: tuple[float, float] | None = None
    min_probability: float = DEFAULT_MIN_PROBABILITY
    predict_outputs: Callable[[FloatArray], FloatArray] | None = None

    @classmethod
    def from_options(
        cls, model: ModelAdapter, probability: Any = None, between: Any = None
    ) -> Goal:
        """Validate the user's options.

        Args:
            model: The adapter, on any scale.
            probability: For a classifier, the desired class's minimum probability, in (0, 1].
            between: For a regression, `(low, high)`; None leaves a side unbounded.

        Returns:
            The goal.
        """
        if model.output_spec.is_regression:
            if between is None or probability is not None:
                raise InputError(
                    f"between is {between!r} and probability is {probability!r}, but the goal of "
                    "a regression is a range. Pass between=(low, high), with None for an "
                    "unbounded side, and no probability=."
                )
            return cls(model, between=parse_range("between", between))
        if between is not None:
            raise InputError(
                f"between={between!r} is for a regression, but the model is a classifier. Use "
                "target= and probability=."
            )
        scales = model.output_spec.available_scales
        if probability is None:
            has_threshold = model.config.decision_threshold is not None
            return cls(model.with_scale("probability" if has_threshold else scales[0]))
        if not isinstance(probability, Real) or not 0 < float(probability) <= 1:
            raise InputError(f"probability must be above 0 and at most 1, not {probability!r}.")
        if "probability" not in scales:
            raise InputError(
                f"probability is {probability!r}, but the model returns no probabilities. Omit "
                "probability=."
            )
        return cls(model.with_scale("probability"), float(probability))

    def get_min_probability(self, desired_index: int) -> float | None:
        """Return the probability that the desired class must reach, if the goal sets one."""
        threshold = self.model.config.decision_threshold
        if self.probability is not None or threshold is None:
            return self.probability
        return threshold if desired_index == 1 else 1 - threshold

    def center_outputs(self, outputs: FloatArray) -> FloatArray:
        """Rescale the result of `predict`, so that a decision threshold becomes the argmax rule."""
        threshold = self.model.config.decision_threshold
        if self.probability is not None or threshold is None:
            return outputs
        return center_probabilities(outputs, threshold)

    def predict(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count, output_count) outputs of zero or more flattened rows."""
        if not len(inputs):
            return np.empty((0, self.model.output_spec.output_count))
        if self.predict_outputs is not None:
            predict_batch = partial(self.model.predict_batch, self.predict_outputs)
            batches = iter_slices(len(inputs), self.model.get_batch_size(inputs[0].nbytes))
            return np.concatenate([predict_batch(inputs[batch]) for batch in batches])
        return self.model.predict(self._unflatten_rows(inputs))

    def evaluate(
        self, inputs: FloatArray, desired_indices: IntArray | int, outputs: FloatArray | None = None
    ) -> GoalEvaluation:
        """Test rows against the goal.

        Args:
            inputs: Flattened rows, of shape (row_count, element_count).
            desired_indices: The desired output index, for all rows or of shape (row_count,).
            outputs: The result of `predict(inputs)`, if already computed.

        Returns:
            The output, status and margin of each row.
        """
        outputs = self.predict(inputs) if outputs is None else outputs
        desired = (np.arange(len(inputs)), desired_indices)
        output = outputs[desired]
        if self.between is not None:
            low, high = self.between
            margin = np.minimum(output - low, high - output)
            min_margin = np.minimum(MIN_MARGIN * np.abs(output) / 10, (high - low) / 4)
            # An output exactly at a bound is from a piecewise constant model, which is repeatable.
            is_strictly_met = (margin >= min_margin) | (margin == 0)
            return GoalEvaluation(output, margin >= 0, is_strictly_met, margin)
        if self.probability is not None:
            is_strictly_met = output >= min(self.probability * (1 + MIN_MARGIN), 1)
            margin = self._compute_logit(output) - self._compute_logit(np.array(self.probability))
            return GoalEvaluation(output, output >= self.probability, is_strictly_met, margin)
        is_probability = self.model.output_spec.is_probability
        if self.model.output_spec.task == "multilabel":
            margin = self._compute_logit(output) if is_probability else output
            is_met = np.zeros(0, dtype=bool)
            if len(inputs):
                is_met = self.model.predict_label_mask(self._unflatten_rows(inputs), outputs)[
                    desired
                ]
            return GoalEvaluation(output, is_met, is_met & (np.abs(margin) > MIN_MARGIN), margin)
        scores = (
            self._compute_log(self.center_outputs(outputs)) if is_probability else outputs.copy()
        )
        desired_scores = scores[desired]
        scores[desired] = -np.inf
        margin = desired_scores - scores.max(axis=1)
        is_met = np.zeros(0, dtype=bool)
        if len(inputs):
            predicted = self.model.predict_class_indices(self._unflatten_rows(inputs), outputs)
            is_met = predicted == desired_indices
        return GoalEvaluation(output, is_met, is_met & (np.abs(margin) > MIN_MARGIN), margin)

    def select_satisfying(
        self, inputs: FloatArray, desired_indices: IntArray, outputs: FloatArray | None = None
    ) -> dict[int, FloatArray]:
        """Select the rows that meet the goal, for each distinct desired output.

        Args:
            inputs: Flattened rows, of shape (row_count, element_count).
            desired_indices: Any number of output indices.
            outputs: The result of `predict(inputs)`, if already computed.

        Returns:
            Rows of shape (selected_count, element_count), by output index.
        """
        outputs = self.predict(inputs) if outputs is None else outputs
        return {
            index: inputs[self.evaluate(inputs, index, outputs).is_met]
            for index in np.unique(desired_indices).tolist()
        }

    def _unflatten_rows(self, inputs: FloatArray) -> FloatArray:
        """Reshape (row_count, element_count) rows to (row_count, *input_shape)."""
        return inputs.reshape(len(inputs), *self.model.codec.feature_mask.feature_ids.shape)

    def _compute_log(self, probabilities: FloatArray) -> FloatArray:
        """Return finite log-probabilities."""
        return np.log(probabilities.clip(min=self.min_probability))

    def _compute_logit(self, probabilities: FloatArray) -> FloatArray:
        """Return finite log-odds."""
        return self._compute_log(probabilities) - self._compute_log(1 - probabilities)


def get_desired_indices(task: ExplanationTask) -> IntArray:
    """Return each row's desired output index: the user's target, else the runner-up class."""
    output_spec = task.output_spec
    if task.has_explicit_target or task.runner_up_indices is None or output_spec.is_regression:
        return task.output_indices
    if output_spec.task == "multilabel":
        raise InputError(
            "target is None, but a multi-label model has no runner-up class. Pass the label that "
            "a counterfactual should turn on as target=."
        )
    return task.runner_up_indices
