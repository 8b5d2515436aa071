"""SmoothGrad (Smilkov et al. 2017) over any gradient method."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, iter_slices, to_numpy
from xaudit.data.grid.codec import GridCodec
from xaudit.errors import InputError
from xaudit.explainers.baselines import is_cuda_adapter
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.gradients.gradient import explain_gradient
from xaudit.explainers.registry import EXPLAINERS, Explainer, register_explainer
from xaudit.random_state import create_rng, derive_seed
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive


@register_explainer("smoothgrad", needs_gradients=True, is_sampled=True)
def explain_smoothgrad(
    task: ExplanationTask, of: Any = "gradient", samples: int = 25, noise: float = 0.15
) -> Explanation:
    """Average a gradient method over inputs with Gaussian noise.

    Args:
        task: A task with a differentiable model.
        of: The gradient method, by name or from `xaudit.method`.
        samples: The number of noisy copies of each row.
        noise: The noise's standard deviation as a fraction of the row's range; in a table or a
            series, of each column's or channel's range.

    Returns:
        The mean values with standard errors, with the meaning of the method's values.
    """
    check_integer("samples", samples, minimum=2)
    check_positive("noise", noise)
    explainer = _resolve_gradient_method(of)
    noise_scale = noise * _compute_value_range(task)
    # Other codecs reduce gradients to features by more than a sum.
    is_summed_gradient = explainer.compute is explain_gradient and isinstance(task.codec, GridCodec)
    if is_summed_gradient and is_cuda_adapter(task.model):
        return _smooth_on_device(task, noise_scale, samples)
    last_explanation = None

    def iter_values() -> Iterator[FloatArray]:
        nonlocal last_explanation
        for sample_number, draw in enumerate(_iter_draws(task, samples), 1):
            noisy_inputs = task.inputs + (noise_scale * draw).astype(task.inputs.dtype)
            seed = derive_seed(task.seed, "smoothgrad", sample_number)
            last_explanation = explainer(replace(task, inputs=noisy_inputs, seed=seed))
            yield last_explanation.flat

    mean, error = _estimate_mean(iter_values())
    assert last_explanation is not None
    return task.build_explanation(
        mean,
        last_explanation.meaning,
        base_values=last_explanation.base_values,
        error=error,
        reference=last_explanation.reference,
    )


def _smooth_on_device(
    task: ExplanationTask, noise_scale: FloatArray, sample_count: int
) -> Explanation:
    """Average the plain gradient, adding the noise and accumulating on the model's device."""
    from xaudit.explainers.gradients.device_backend import DeviceBackend

    check_gradients(task)
    backend = DeviceBackend(task)

    def smooth_batch(batch: slice) -> tuple[FloatArray, FloatArray]:
        rows = task.select_rows(batch)
        draws = _iter_draws(task, sample_count)
        gradients = backend.iter_noisy_gradients(
            rows.inputs, rows.target, noise_scale[batch], draws
        )
        if task.feature_mask.has_regions:  # a region's error depends on its pixels' covariances
            return _estimate_mean(
                rows.feature_mask.aggregate_base(to_numpy(values)) for values in gradients
            )
        return _estimate_mean(gradients)

    batches = iter_slices(len(task.inputs), backend.batch_size)
    means, errors = zip(*task.model.map_batches(smooth_batch, batches), strict=True)
    return task.build_explanation(
        np.concatenate(means), "sensitivity", error=np.concatenate(errors)
    )


def _iter_draws(task: ExplanationTask, sample_count: int) -> Iterator[FloatArray]:
    """Yield standard normal inputs. All rows share them, so a row doesn't depend on the others."""
    rng = create_rng(task.seed, "smoothgrad")
    return (rng.standard_normal(task.inputs.shape[1:]) for _ in range(sample_count))


def _estimate_mean(samples: Iterable[Any]) -> tuple[FloatArray, FloatArray]:
    """Return the mean of arrays or tensors and its standard error, by Welford's algorithm."""
    mean: Any = 0.0
    squared_deviations: Any = 0.0
    for sample_count, values in enumerate(samples, 1):
        deviation = values - mean
        mean = mean + deviation / sample_count
        squared_deviations = squared_deviations + deviation * (values - mean)
    variance = squared_deviations / (sample_count * (sample_count - 1))
    return to_numpy(mean), to_numpy(variance**0.5)


def _resolve_gradient_method(method: Any) -> Explainer:
    explainer = EXPLAINERS.resolve(method) if isinstance(method, str) else method
    if not isinstance(explainer, Explainer) or not explainer.needs_gradients:
        actual = explainer.name if isinstance(explainer, Explainer) else explainer
        raise InputError(
            f"of is {actual!r}, but smoothgrad wraps a gradient method. Pass one such as "
            "'gradient', by name or from xaudit.method."
        )
    return explainer


def _compute_value_range(task: ExplanationTask) -> FloatArray:
    """Return the range that `noise` is a fraction of; it broadcasts to the shape of the inputs."""
    if task.codec.kind in ("table", "composite"):
        return task.codec.restore_fixed(np.ptp(task.background.inputs, axis=0), np.zeros(1))
    first_axis = 2 if task.codec.kind == "series" else 1
    return np.ptp(task.inputs, axis=tuple(range(first_axis, task.inputs.ndim)), keepdims=True)
