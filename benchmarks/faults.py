"""Fault injection: deliberately wrong explainers, most of them derived from a correct one."""

import zlib
from functools import partial

import numpy as np

from xaudit.explainers.registry import Explainer

NOISE_LEVELS = (0.1, 0.25, 0.5, 1)  # RMS of the noise, relative to that of the correct values


def memoize_values(reference_explainer):
    """Return `compute_correct_values(task, **changes)`, which explains each task only once."""
    cache = {}

    def compute_correct_values(task, **changes):
        task = task.select_rows(slice(None), seed=0, **changes)
        key = task.model, task.inputs.tobytes(), task.output_indices.tobytes()
        if key not in cache:
            cache[key] = reference_explainer(task).flat
        return cache[key]

    return compute_correct_values


def build_faulty_explainers(compute_correct_values, original_model):
    """Build explainers with gross faults.

    Args:
        compute_correct_values: The result of `memoize_values`.
        original_model: The adapter of the audited model, before any randomization or retraining.

    Returns:
        Two dicts by name: entirely wrong explainers, and blends of correct values with noise.
    """

    def explain_wrong_class(task):
        output_indices = (task.output_indices + 1) % original_model.output_spec.output_count
        return compute_correct_values(task.with_target(output_indices))

    def shuffle_columns(task):
        cycle = np.argsort(_sample_constant_row(task))  # a single cycle moves every column
        return compute_correct_values(task)[:, np.roll(cycle, 1)[np.argsort(cycle)]]

    def add_noise(noise_level, task):
        values = compute_correct_values(task)
        rms = np.sqrt((values**2).mean(axis=1, keepdims=True))
        return values + noise_level * rms * _sample_noise(task)

    faults = {
        "noise": _sample_noise,
        "constant": lambda task: np.tile(_sample_constant_row(task), (len(task.inputs), 1)),
        "input only": _standardize_inputs,
        "noise × input": lambda task: _sample_noise(task) * _standardize_inputs(task),
        "flipped sign": lambda task: -compute_correct_values(task),
        "shuffled columns": shuffle_columns,
        "shuffled rows": lambda task: np.roll(compute_correct_values(task), 1, axis=0),
        "blind to the model": lambda task: compute_correct_values(task, model=original_model),
    }
    if not original_model.output_spec.is_regression:
        faults["wrong class"] = explain_wrong_class
    blends = {f"blend {level}": partial(add_noise, level) for level in NOISE_LEVELS}
    return [
        {name: build_explainer(name, function) for name, function in functions.items()}
        for functions in (faults, blends)
    ]


def _sample_noise(task):
    rng = np.random.default_rng([task.seed, zlib.crc32(task.inputs.tobytes())])
    return rng.standard_normal((len(task.inputs), task.feature_count))


def _sample_constant_row(task):
    return np.random.default_rng(0).standard_normal(task.feature_count)


def _standardize_inputs(task):
    return task.background.standardize(task.inputs)


def build_explainer(name, compute_values):
    """Wrap `compute_values(task)` as a user's function would be, with no units or reference."""
    return Explainer(
        name,
        lambda task: task.build_explanation(compute_values(task)),
        uses_background=False,
        is_external=True,
    )
