"""FIDO (Chang et al. 2019): the smallest region to keep, or to remove, by concrete dropout."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit

from xaudit.arrays import BoolArray, FloatArray, iter_slices, sum_by_id
from xaudit.data.grid.codec import GridCodec
from xaudit.errors import InputError
from xaudit.explainers.baselines import get_differentiable_model
from xaudit.explainers.gradient_check import check_gradients
from xaudit.explainers.registry import register_explainer
from xaudit.random_state import create_rng
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, check_integer, check_positive

# (inputs, is_present, rng) -> baselines; all three arrays have shape (row_count, *input_shape)
type BaselineSampler = Callable[[FloatArray, BoolArray, np.random.Generator], FloatArray]

_REGION_OPTIONS = ("keep", "remove")
_DRAW_COUNT = 4
_TEMPERATURE = 0.3
_LEARNING_RATE = 0.2
_RMSPROP_DECAY = 0.9
_MAX_BATCH_ELEMENTS = 2**20


@register_explainer("fido", kinds=("image", "series"), needs_gradients=True, is_sampled=True)
def explain_fido(
    task: ExplanationTask,
    region: str = "keep",
    fill: Any = "background",
    size: int | None = None,
    sparsity: float = 1.0,
    steps: int = 60,
) -> Explanation:
    """Estimate each feature's probability of lying in the smallest region that sets the score.

    Args:
        task: An image or series task with a background and a differentiable model.
        region: "keep" for the region that preserves the score alone, or "remove" for the region
            whose removal lowers it.
        fill: A removal scheme, or an inpainter `(rows, is_removed) -> rows`.
        size: The side of the patches that make up the region.
        sparsity: The penalty for the whole input, in standard deviations of the output.
        steps: The number of optimization steps.

    Returns:
        Importances in [0, 1].
    """
    if region not in _REGION_OPTIONS:
        raise build_unknown_error("region", region, _REGION_OPTIONS)
    check_positive("sparsity", sparsity)
    check_integer("steps", steps)
    codec = task.codec
    assert isinstance(codec, GridCodec)
    model = get_differentiable_model(task)
    check_gradients(task)
    patch_size = max(1, codec.default_tile_size // 2) if size is None else size
    check_integer("size", patch_size)
    patch_ids = np.broadcast_to(codec.compute_tile_ids(patch_size), codec.input_shape)
    patch_count = patch_ids.max() + 1
    area_fractions = np.bincount(patch_ids.ravel()) / patch_ids.size
    output_stds = task.model.predict_background(task.background).std(axis=0)
    score_scales = np.where(output_stds > 0, output_stds, 1)[task.output_indices, None]
    penalties = (sparsity * score_scales * area_fractions)[:, None]
    if callable(fill):
        sample_baselines = _build_inpainting_sampler(codec, fill)
    else:
        sample_baselines = _build_scheme_sampler(task, fill)

    def optimize_batch(batch: slice) -> FloatArray:
        row_indices = np.arange(batch.start, batch.stop).repeat(_DRAW_COUNT)
        inputs = task.inputs[row_indices]
        target = task.target.select_rows(row_indices)
        logits = np.zeros(penalties[batch].shape)  # (row_count, 1, patch_count)
        second_moments = np.zeros(logits.shape)
        for step in range(1, steps + 1):
            rng = create_rng(task.seed, "fido", step)  # every row gets the same draws
            noise = rng.logistic(size=(_DRAW_COUNT, patch_count))
            membership = expit((logits + noise) / _TEMPERATURE)
            presence = membership if region == "keep" else 1 - membership
            presence = presence.reshape(len(inputs), patch_count)[:, patch_ids]
            offsets = inputs - sample_baselines(inputs, presence > 0.5, rng)
            gradients = model.compute_gradients(inputs - (1 - presence) * offsets, target) * offsets
            # For either region, a patch belongs in it if its presence raises the score.
            gains = sum_by_id(gradients.reshape(len(inputs), -1), patch_ids.ravel(), patch_count)
            # This is the gradient with respect to the probability; the logit's is far noisier.
            ascent = gains.reshape(membership.shape).mean(axis=1, keepdims=True) - penalties[batch]
            second_moments = _RMSPROP_DECAY * second_moments + (1 - _RMSPROP_DECAY) * ascent**2
            normalizer = np.sqrt(second_moments / (1 - _RMSPROP_DECAY**step)) + penalties[batch]
            logits = logits + _LEARNING_RATE * ascent / normalizer
        probabilities = expit(logits[:, 0])[:, patch_ids]
        return codec.feature_mask.aggregate(probabilities) / codec.feature_mask.element_counts

    batches = iter_slices(len(task.inputs), _MAX_BATCH_ELEMENTS // (_DRAW_COUNT * patch_ids.size))
    values = np.concatenate([optimize_batch(batch) for batch in batches])
    return task.build_explanation(
        task.feature_mask.average_base(values),
        "importance",
        reference="the inpainter's output" if callable(fill) else f"the {fill!r} fill",
    )


def _build_scheme_sampler(task: ExplanationTask, scheme: Any) -> BaselineSampler:
    background = task.background
    if not isinstance(scheme, str):
        raise InputError(
            "fill must be a removal scheme's name, or a function (rows, is_removed), not a "
            f"{type(scheme).__name__}."
        )

    def sample_baselines(
        inputs: FloatArray, is_present: BoolArray, rng: np.random.Generator
    ) -> FloatArray:
        if scheme == "background":
            background_indices = rng.integers(len(background), size=_DRAW_COUNT)
            return background.inputs[np.resize(background_indices, len(inputs))]
        sampled = background.sample_baselines(scheme, inputs, 1, rng)
        baselines = sampled.values[sampled.indices[:, 0]]
        if np.isnan(baselines).any():
            return task.codec.impute_removed(np.where(is_present, inputs, baselines))
        return baselines

    return sample_baselines


def _build_inpainting_sampler(
    codec: GridCodec, inpaint: Callable[[Any, Any], Any]
) -> BaselineSampler:
    def sample_baselines(
        inputs: FloatArray, is_present: BoolArray, rng: np.random.Generator
    ) -> FloatArray:
        # Removed elements are zeroed, so that the inpainter can't reproduce them.
        is_removed = codec.decode((~is_present).astype(float)) != 0
        inpainted = inpaint(codec.decode(inputs * is_present), is_removed)
        baselines = codec.encode(inpainted, "the inpainter's result")
        if len(baselines) != len(inputs):
            raise InputError(
                f"The inpainter in fill returned {len(baselines)} rows, but received "
                f"{len(inputs)}. Return one row per input row."
            )
        return baselines

    return sample_baselines
