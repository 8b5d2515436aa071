"""SAGE (Covert, Lundberg and Lee, 2020): each feature's share of the model's performance."""

from typing import Any

import numpy as np

from xaudit.arrays import to_numpy
from xaudit.data.background import CONDITIONAL_SCHEME
from xaudit.errors import InputError
from xaudit.explainers.global_methods.sage_sampling import LossProblem, estimate_loss_values
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import check_sampling_options
from xaudit.formatting import format_count
from xaudit.results.global_explanations import LossShares
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error

SCHEMES = ("background", CONDITIONAL_SCHEME)
DEFAULT_TOLERANCE = 0.03
DEFAULT_SAMPLE_COUNT = 2**15

_MIN_LABELED_ROWS = 20  # fewer give no reliable standard error


@register_explainer("sage", kinds=("table",), needs_labels=True)
def explain_sage(
    task: ExplanationTask,
    labelled: Any = None,
    scheme: str = "background",
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int = DEFAULT_SAMPLE_COUNT,
) -> LossShares:
    """Divide the model's reduction of the log loss or squared error among the features.

    Args:
        task: A table task with a background.
        labelled: The pair `(X, y)` on which to measure the loss. An audit passes its own.
        scheme: "background" removes features independently of the kept ones, and "conditional"
            draws them given those.
        tolerance: The relative standard error of the sampling at which to stop.
        samples: The limit on the model calls, in units of 16 * (feature_count - 1).

    Returns:
        One value per feature, with standard errors.
    """
    check_sampling_options(tolerance, samples)
    if scheme not in SCHEMES:
        raise build_unknown_error("scheme for sage:", scheme, SCHEMES)
    if labelled is None:
        raise InputError(
            "sage measures the loss on labeled rows, but labelled is None. Pass labelled=(X, y), "
            "y to an audit, or --label to a command."
        )
    problem = LossProblem.from_labeled_rows(task, labelled)
    row_count = len(problem.task.inputs)
    if row_count < _MIN_LABELED_ROWS:
        raise InputError(
            f"labelled has {format_count(row_count, 'row')}, but sage needs at least "
            f"{_MIN_LABELED_ROWS}. Pass more labeled rows."
        )
    tolerance = max(tolerance, task.relative_tolerance)
    estimate = estimate_loss_values(problem, scheme, tolerance, samples, "sage")
    explanation = task.build_explanation(
        np.tile(estimate.values, (len(task.inputs), 1)),
        "importance",
        error=estimate.errors,
        reference=f"{row_count:,} labeled rows",
        # Unlike the user's lists, these are shown by shape only, and can always be saved.
        settings={"labelled": (task.codec.decode(problem.task.inputs), to_numpy(labelled[1]))},
    )
    return LossShares(
        **vars(explanation),
        loss_name="log loss" if problem.labels is None else "squared error",
        base_loss=problem.compute_mean_loss(problem.task.mean_background_score),
        model_loss=problem.compute_mean_loss(problem.task.prediction),
    )
