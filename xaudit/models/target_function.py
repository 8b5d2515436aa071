"""A function as `target=`, which makes a model of any outputs a regression with one output."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from xaudit.arrays import is_tensor
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.function import get_prediction_function

type TargetFunction = Callable[[Any], Any]

TARGET_FUNCTION_SETTING = "target_function"


class TargetFunctionError(InputError):
    """The target function failed on the model's outputs, or returned no score per row."""


class ScoredModel:
    """A model followed by a target function.

    Attributes:
        original_model: The user's model.
        target_function: Maps what that model returns for a batch to one score per row.
    """

    original_model: Any
    target_function: TargetFunction

    def compute_scores(self, outputs: Any, row_count: int) -> Any:
        """Apply the target function, and return its scores with shape (row_count, 1)."""
        try:
            scores = self.target_function(outputs)
        except InputError, MemoryError:  # LRP and DeepLIFT name an operation without a rule
            raise
        except Exception as error:
            raise TargetFunctionError(
                f"target raised {type(error).__name__}: {error}. It received the model's outputs "
                f"for {row_count} rows, {describe_outputs(outputs)}, and must accept any row count."
            ) from error
        shape = getattr(scores, "shape", None)
        is_squeezed = shape == () and row_count == 1
        if shape not in ((row_count,), (row_count, 1)) and not is_squeezed:
            raise TargetFunctionError(
                f"target returned {describe_outputs(scores)} for {row_count} rows, but must return "
                f"one score per row, of shape ({row_count},). Index or reduce every axis but the "
                f"first of the model's outputs, {describe_outputs(outputs)}."
            )
        return (scores if is_tensor(scores) else np.asarray(scores)).reshape(row_count, 1)


class ScoredFunction(ScoredModel):
    """A function of rows, or an object that only predicts, followed by a target function."""

    def __init__(self, model: Any, target_function: TargetFunction) -> None:
        self.original_model = model
        self.target_function = target_function
        self.__name__ = get_name(model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outputs = get_prediction_function(self.original_model)(*args, **kwargs)
        X = args[0] if args else next(iter(kwargs.values()))
        return self.compute_scores(outputs, X.shape[0] if hasattr(X, "shape") else len(X))


def get_name(value: object) -> str:
    """Return the name of a function, or else that of the object's class."""
    return str(getattr(value, "__name__", type(value).__name__))


def get_original_model(model: Any) -> Any:
    """Return `model` without its target function, if it has one."""
    return model.original_model if isinstance(model, ScoredModel) else model


def describe_outputs(outputs: Any) -> str:
    """Describe the type of a return value, with its shape, keys or length."""
    description = f"a {type(outputs).__name__}"
    if isinstance(outputs, Mapping):
        return f"{description} with the keys {format_list(list(outputs))}"
    if isinstance(outputs, tuple | list):
        return f"{description} of {len(outputs)} items"
    if hasattr(outputs, "shape"):
        return f"{description} of shape {tuple(outputs.shape)}"
    return description


def check_target_options(task: object, output: object) -> None:
    """Raise an `InputError` if `task=` or `output=` asks for more than the function's score."""
    for name, value, expected in (("task", task, "regression"), ("output", output, "raw")):
        if value not in (None, expected):
            raise InputError(
                f"{name} is {value!r}, but target is a function, whose score is explained as it "
                f"is. Omit {name}=, and apply any softmax or sigmoid in the function."
            )
