"""The meaning of a model's output columns."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray
from xaudit.errors import InputError, NotApplicableError
from xaudit.formatting import format_list
from xaudit.results.explanation import Explanation, OutputScale, PredictionTask
from xaudit.validation import build_unknown_error

BINARY_OUTPUT_HINT = "If its one column is a logit or a probability, pass task='binary'."
CLASS_LABELS_SETTING = "class_labels"
CONTINUATION_SCALE_NAME = "log-probability"


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """The prediction task, class labels and scale of a model's outputs.

    Inside xaudit a class is an output index. Labels appear only in arguments and results.

    Attributes:
        task: The kind of prediction.
        model_classes: The model's own label for each output, or the output indices if it declares
            none. Empty for a regression with one output.
        available_scales: The scales that the model offers, the default first.
        scale: The scale of the adapter's predictions.
        derives_log_odds: Whether the raw scale is computed from the model's probabilities.
        has_anonymous_classes: Whether the model only numbers its outputs, so that the user's labels
            may name them.
        user_labels: The label of each output, where it came from `y` or `train=`.
        class_names: Alternative names accepted for the outputs, such as Hugging Face's `id2label`.
        has_single_column: Whether a binary model returns only the positive class's logit or
            probability, from which the adapter derives both columns.
        is_raw_margin: Whether the raw scale precedes any link function, so that it is the margin.
        raw_name: A classifier's raw scale in words.
        is_function_score: Whether the one output is the score of a function given as `target`.
    """

    task: PredictionTask
    model_classes: np.ndarray
    available_scales: tuple[OutputScale, ...]
    scale: OutputScale
    derives_log_odds: bool = False
    has_anonymous_classes: bool = False
    user_labels: tuple[Any, ...] = ()
    class_names: tuple[Any, ...] = ()
    has_single_column: bool = False
    is_raw_margin: bool = False
    raw_name: str = "decision score"
    is_function_score: bool = False

    @classmethod
    def for_regression(
        cls, output_count: int = 1, scales: tuple[OutputScale, ...] = ("raw",)
    ) -> OutputSpec:
        """Describe a regression with `output_count` outputs, on the first of its `scales`."""
        return cls(
            "regression", np.arange(output_count if output_count > 1 else 0), scales, scales[0]
        )

    @classmethod
    def from_classes(
        cls, classes: Any = None, scales: tuple[OutputScale, ...] = ("raw",)
    ) -> OutputSpec:
        """Describe a model on its default scale.

        Args:
            classes: The label of each output column; None for a regression.
            scales: The scales that the model offers, the default first.

        Returns:
            The specification of a regression, binary or multiclass model.
        """
        if classes is None:
            return cls.for_regression(1, scales)
        task: PredictionTask = "binary" if len(classes) == 2 else "multiclass"
        return cls(task, np.asarray(classes), scales, scales[0])

    @property
    def is_regression(self) -> bool:
        """Whether the output is a number and not a score per class."""
        return self.task in ("regression", "anomaly")

    @property
    def is_multi_target(self) -> bool:
        """Whether each output predicts a separate label or value, so that labels are 2-D."""
        return self.task == "multilabel" or (self.is_regression and self.output_count > 1)

    @property
    def ignores_labels(self) -> bool:
        """Whether the outputs predict no labels, as those of an unsupervised model don't."""
        return self.task in ("anomaly", "clustering") or self.is_function_score

    @property
    def has_complementary_outputs(self) -> bool:
        """Whether there are two outputs, and what raises one lowers the other."""
        return self.output_count == 2 and not self.is_multi_target

    @property
    def uses_sigmoid(self) -> bool:
        """Whether each of the model's own columns has its own probability, and not a softmax."""
        return self.has_single_column or self.task == "multilabel"

    @property
    def is_probability(self) -> bool:
        """Whether the adapter's predictions are probabilities."""
        return self.scale == "probability" or self.raw_name == "probability"

    @property
    def output_count(self) -> int:
        """The number of output columns."""
        return len(self.model_classes) or 1

    @property
    def class_labels(self) -> np.ndarray | None:
        """The label that results show for each output; None for a regression."""
        return None if self.is_regression else self.get_labels(slice(None))

    def get_labels(self, output_indices: Any) -> Any:
        """Return a classifier's labels at an output index, or an array or slice of them."""
        labels = np.array(self.user_labels) if self.user_labels else self.model_classes
        return labels[output_indices]

    def describe_scale(self, scale: OutputScale | None = None) -> str:
        """Name a scale in words; by default, that of the adapter's predictions."""
        match scale or self.scale, self.task:
            case "margin", _:
                return "margin before the link function"
            case "probability", "clustering":
                return "cluster membership"
            case "probability", _:
                return "probability"
            case _, "regression" if self.is_function_score:
                return "target function's score"
            case _, "regression" if self.raw_name != CONTINUATION_SCALE_NAME:
                return "prediction"
            case _, "anomaly":
                return "anomaly detector's score"
        return self.raw_name

    def with_scale(self, scale: OutputScale | None) -> OutputSpec:
        """Return the specification on one of `available_scales`; None selects the default."""
        if scale == "margin" and self.is_raw_margin:
            scale = "raw"
        if scale is not None and scale not in self.available_scales:
            choices = " or ".join(map(repr, self.available_scales))
            may_be_binary = self.task == "regression" and self.output_count == 1
            hint = f" {BINARY_OUTPUT_HINT}" if may_be_binary and scale == "probability" else ""
            raise InputError(f"This model has no {scale!r} output. Use output={choices}.{hint}")
        return replace(self, scale=scale or self.available_scales[0])

    def check_task(self, task: PredictionTask | None) -> None:
        """Raise an `InputError` if the user's `task=` contradicts this specification."""
        is_binary_special_case = self.task == "binary" and (
            task == "multiclass" or (task == "multilabel" and self.has_single_column)
        )
        if task not in (None, self.task) and not is_binary_special_case:
            raise InputError(
                f"task is {task!r}, but the model's own task is {self.task!r}. Leave out task=, or "
                "pass a function that returns the outputs to explain."
            )

    def check_single_target(self, consumer: str) -> None:
        """Raise `NotApplicableError`, which names `consumer`, if the model has several targets."""
        if self.is_multi_target:
            raise NotApplicableError(
                f"{consumer} needs a model with one target, but this {self.task} model has "
                f"{self.output_count}. Pass a function that returns one of its outputs."
            )

    def check_predicts_labels(self, consumer: str) -> None:
        """Raise `NotApplicableError`, which names `consumer`, if the outputs predict no labels."""
        if self.is_function_score:
            raise NotApplicableError(
                f"{consumer} needs labels, but target is a function, whose score has none. For "
                "data randomization, pass fit= as a list of models trained on permuted labels."
            )
        if self.ignores_labels:
            raise NotApplicableError(
                f"{consumer} needs labels, but the model's task is {self.task!r}, which uses none."
            )

    def with_labels(self, labels: np.ndarray) -> OutputSpec:
        """Name k anonymous outputs by k distinct labels, in sorted order.

        Args:
            labels: Observed labels, of shape (row_count,).

        Returns:
            This specification if the labels are already known or don't determine the outputs.
        """
        if not self.has_anonymous_classes or self.user_labels or pd.isna(labels).any():
            return self
        distinct = set(labels.tolist())
        is_known = distinct <= set(self.model_classes.tolist()) or distinct <= set(self.class_names)
        if is_known or len(distinct) != self.output_count:
            return self
        try:
            return replace(self, user_labels=tuple(sorted(distinct)))
        except TypeError as error:
            raise InputError(
                f"The labels {format_list(distinct)} mix types, so they have no order. Expected "
                "all numbers or all text."
            ) from error

    def get_output_indices(self, labels: np.ndarray) -> IntArray:
        """Look up the output index of each label.

        Args:
            labels: Class labels or class names, of shape (label_count,). Where the user's labels
                are text, numbers are output indices.

        Returns:
            Indices of shape (label_count,).
        """
        is_text = len(labels) > 0 and isinstance(labels[0], str)
        known = self.get_labels(slice(None))
        if self.user_labels and isinstance(self.user_labels[0], str) and not is_text:
            known = self.model_classes
        elif is_text and self.class_names and not set(labels.tolist()) <= set(known.tolist()):
            known = np.array(self.class_names)
        return find_class_indices(known, labels)

    def get_explained_indices(self, explanation: Explanation) -> IntArray | None:
        """Return the output index of each target of a result that the user passed in, if any."""
        if (targets := get_model_classes(explanation)) is None or not len(self.model_classes):
            return None
        if CLASS_LABELS_SETTING in explanation.settings and not self.has_anonymous_classes:
            return self.get_output_indices(np.asarray(explanation.target))
        if set(targets.tolist()) <= set(self.model_classes.tolist()):
            return find_class_indices(self.model_classes, targets)
        return self.get_output_indices(targets)


def get_model_classes(explanation: Explanation) -> np.ndarray | None:
    """Return an explanation's targets as the model numbers them, undoing the user's labels."""
    user_labels = explanation.settings.get(CLASS_LABELS_SETTING)
    if explanation.target is None or user_labels is None:
        return explanation.target
    return find_class_indices(np.array(user_labels), explanation.target)


def find_class_indices(classes: np.ndarray, labels: np.ndarray) -> IntArray:
    """Return the index in `classes` of each of `labels`, or raise an `InputError`."""
    index_by_label = {label: index for index, label in enumerate(classes.tolist())}
    try:
        return np.array([index_by_label[label] for label in labels.tolist()], dtype=int)
    except KeyError as error:
        raise build_unknown_error("class", error.args[0], classes) from None
