"""The predicted classes, for metrics that apply only to classifiers."""

from xaudit.arrays import IntArray
from xaudit.errors import NotApplicableError
from xaudit.tasks.task import ExplanationTask


def predict_row_classes(task: ExplanationTask) -> IntArray:
    """Return each row's predicted class index, or raise `NotApplicableError` for a regression."""
    if task.output_spec.is_regression:
        raise NotApplicableError(
            "This metric compares predicted classes, but the model is a regression."
        )
    return task.model.predict_class_indices(task.inputs, task.outputs)
