"""The test of whether retraining on the true labels comes near the audited model.

Outputs are compared by correlation on the training rows. It ignores their scale and offset, as the
similarity of explanations does, and a refit on a subsample fits those rows as well as the original.
"""

from collections.abc import Callable, Sequence

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.models.base import ModelAdapter
from xaudit.models.retraining import LabeledInputs, Retrainer
from xaudit.random_state import create_rng, derive_seed

_MIN_CORRELATION = 0.8  # with the original's outputs; above it, nothing else is tested
# Of the original's correlation with the labels, the share that a refit must reach.
_MIN_LABEL_CORRELATION_SHARE = 0.8
_MIN_RECIPE_LABEL_CORRELATION_SHARE = 0.5
_MAX_NOISE_RATIO = 4  # of the distance to the original, over that to refits on bootstrap samples
_BOOTSTRAP_COUNT = 3
_MAX_TABLE_ROWS = 2000
_MAX_OTHER_ROWS = 256


def describe_refit_mismatch(
    retrainer: Retrainer,
    fit_models: Callable[[Sequence[LabeledInputs], int], list[ModelAdapter]],
    seed: int,
) -> str | None:
    """Refit the model on the true labels, and compare the result with the original.

    Args:
        retrainer: The model, its training set and the training procedure.
        fit_models: Trains one model per training set, given a seed.
        seed: The task's seed.

    Returns:
        Why the refit is another model, with the remedy; None if it is near the original.
    """
    rng = create_rng(seed, "reproduction")
    row_indices = _sample_row_indices(retrainer, rng)
    inputs = retrainer.inputs[row_indices]
    [refit] = fit_models([retrainer.training_set], derive_seed(seed, "refit"))
    original_outputs = _predict_normalized(retrainer.model, inputs)
    refit_outputs = _predict_normalized(refit, inputs)
    correlation = _correlate(original_outputs, refit_outputs)
    if correlation >= _MIN_CORRELATION or not np.ptp(original_outputs, axis=0).any():
        return None

    targets = _encode_targets(retrainer.model, retrainer.labels[row_indices])
    original_fit = _correlate(original_outputs, targets)
    refit_fit = _correlate(refit_outputs, targets)
    min_share = _MIN_LABEL_CORRELATION_SHARE
    if retrainer.uses_builtin_recipe:
        min_share = _MIN_RECIPE_LABEL_CORRELATION_SHARE
    sampling_margin = 2 / np.sqrt(len(np.unique(row_indices)))
    if refit_fit < min(min_share * original_fit, original_fit - sampling_margin):
        return _format_mismatch(
            retrainer,
            f"the labels at {refit_fit:z.2f}, but the model's do at {original_fit:.2f}",
        )
    if retrainer.uses_builtin_recipe:  # it isn't the model's procedure, and only has to learn
        return None

    training_sets = [retrainer.sample_bootstrap(rng) for _ in range(_BOOTSTRAP_COUNT)]
    bootstrap_correlations = [
        _correlate(refit_outputs, _predict_normalized(model, inputs))
        for model in fit_models(training_sets, derive_seed(seed, "refit bootstraps"))
    ]
    noise = 1 - np.mean(bootstrap_correlations)
    if 1 - correlation <= _MAX_NOISE_RATIO * noise:
        return None
    return _format_mismatch(
        retrainer,
        f"the model's at {correlation:z.2f}, but with those of other refits at {1 - noise:.2f}",
    )


def _sample_row_indices(retrainer: Retrainer, rng: np.random.Generator) -> np.ndarray:
    """Sample the training rows to compare on, in proportion to their weights."""
    max_count = _MAX_TABLE_ROWS if retrainer.model.codec.kind == "table" else _MAX_OTHER_ROWS
    weights = retrainer.sample_weight
    if weights is None:
        return rng.permutation(len(retrainer.inputs))[:max_count]
    return rng.choice(len(weights), min(max_count, 4 * len(weights)), p=weights / weights.sum())


def _predict_normalized(model: ModelAdapter, inputs: FloatArray) -> FloatArray:
    """Predict without the offset that a row's logits share, or the units of several targets."""
    outputs = model.predict(inputs)
    if model.output_spec.task in ("binary", "multiclass"):
        return outputs - outputs.mean(axis=1, keepdims=True)
    return _scale_columns(outputs)


def _scale_columns(values: FloatArray) -> FloatArray:
    """Give every target the same variance, so that the one in the largest unit doesn't decide."""
    return values / np.where(np.ptp(values, axis=0), values.std(axis=0), 1)


def _encode_targets(model: ModelAdapter, labels: np.ndarray) -> FloatArray:
    """Return the outputs of a perfect model up to scale, of shape (row_count, output_count)."""
    output_spec = model.output_spec
    if output_spec.is_regression or labels.ndim > 1:
        return _scale_columns(labels.astype(float).reshape(len(labels), -1))
    return np.eye(output_spec.output_count)[output_spec.get_output_indices(labels)]


def _correlate(left: FloatArray, right: FloatArray) -> float:
    """Correlate (row_count, output_count) arrays. A constant correlates only with a constant."""
    is_left_constant = not np.ptp(left, axis=0).any()
    is_right_constant = not np.ptp(right, axis=0).any()
    if is_left_constant or is_right_constant:
        return float(is_left_constant and is_right_constant)
    left = left - left.mean(axis=0)
    right = right - right.mean(axis=0)
    return float(np.vdot(left, right) / (np.linalg.norm(left) * np.linalg.norm(right)))


def _format_mismatch(retrainer: Retrainer, comparison: str) -> str:
    return (
        f"Retraining doesn't reproduce the model, so nothing is judged by it: on the true labels, "
        f"with {retrainer.description}, the outputs correlate with {comparison}. Pass the model's "
        "own training rows as train=, their sample_weight=, or its procedure as fit=."
    )
