"""Tabular LIME on continuous values, sampled around each row."""

from math import ceil, log2

import numpy as np
from scipy.special import ndtri

from xaudit.arrays import BoolArray, FloatArray, iter_slices
from xaudit.data.table.background import TableBackground, ValueDomain
from xaudit.errors import InputError
from xaudit.explainers.perturbation.ridge import fit_ridge
from xaudit.random_state import create_rng
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_KEEP_PROBABILITY = 0.25
_PROBE_ROW_COUNT = 256


def fit_unbinned_lime(
    task: ExplanationTask,
    background: TableBackground,
    is_index: BoolArray,
    sample_count: int,
    kernel_width: float,
    value_domain: ValueDomain,
) -> Explanation:
    """Run one round. Features without a unit are retained or resampled, as binary terms.

    Those are categories, groups, and the columns in `is_index`, of shape (column_count,).
    """
    codec = background.codec
    feature_ids = codec.feature_mask.feature_ids
    rng = create_rng(task.seed, "lime")
    column_shape = (sample_count, feature_ids.size)
    feature_shape = (sample_count, task.feature_count)
    normal_samples = _sample_sobol_normal(column_shape, rng)
    uniform_samples = rng.random(column_shape)
    donor_indices = rng.integers(len(background), size=feature_shape)[:, feature_ids]
    resampled = np.take_along_axis(background.inputs, donor_indices, axis=0)
    is_retained = (rng.random(feature_shape) < _KEEP_PROBABILITY)[:, feature_ids]
    is_unitless = codec.is_category | is_index | (np.bincount(feature_ids) > 1)[feature_ids]
    is_index_feature = codec.feature_mask.aggregate(is_index) > 0
    scale = np.where(is_index_feature, 1, background.scale)
    probe = slice(_PROBE_ROW_COUNT)
    try:
        extreme_samples = background.perturb(
            resampled[probe], 2 * normal_samples[probe], uniform_samples[probe], value_domain
        )
        task.model.predict(np.where(is_index, resampled[probe], extreme_samples))
    except InputError:  # the model accepts only values like those in its training data
        value_domain = "observed"

    def sample_neighbors(row: FloatArray) -> FloatArray:
        perturbed = background.perturb(row[None], normal_samples, uniform_samples, value_domain)
        is_binary = is_unitless | np.isnan(row)
        if not is_binary.any():
            return perturbed
        return np.where(is_binary, np.where(is_retained, row, resampled), perturbed)

    def fit_batch(batch: slice) -> FloatArray:
        neighbors = np.stack([sample_neighbors(row) for row in task.inputs[batch]])
        outputs = task.model.predict(neighbors.reshape(-1, feature_ids.size))
        outputs = outputs.reshape(*neighbors.shape[:2], -1)
        scores = task.target.select_rows(batch).compute_scores(outputs)
        fits = []
        for row, samples, row_scores in zip(task.inputs[batch], neighbors, scores, strict=True):
            displacements = background.compute_displacement(row, samples)
            displacements[:, is_index_feature] = displacements[:, is_index_feature] != 0
            design = -displacements.T / scale[:, None]
            fits.append(fit_ridge(design, row_scores, (design**2).sum(axis=0), kernel_width))
        return np.array(fits)

    batch_size = task.model.get_batch_size(task.inputs[0].nbytes) // sample_count
    batches = iter_slices(len(task.inputs), batch_size)
    fits = np.concatenate(task.model.map_batches(fit_batch, batches))
    coefficients, errors = np.moveaxis(fits[:, :, :-1] / scale, 1, 0)
    return task.build_explanation(coefficients, "sensitivity", error=errors, reference=background)


def _sample_sobol_normal(shape: tuple[int, int], rng: np.random.Generator) -> FloatArray:
    """Sample standard normals from a Sobol sequence, which is less noisy than independent draws."""
    from scipy.stats import qmc

    sample_count, column_count = shape
    points = qmc.Sobol(column_count, seed=rng).random_base2(ceil(log2(sample_count)))
    return ndtri(points[:sample_count].clip(1e-9, 1 - 1e-9))
