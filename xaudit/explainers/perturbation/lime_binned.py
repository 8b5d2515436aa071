"""Tabular LIME on bin indicators, with an additive model as a control variate."""

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.data.table.background import ValueDomain
from xaudit.data.table.discretizer import Discretizer
from xaudit.errors import InputError
from xaudit.execution.threads import get_cpu_count, map_in_threads
from xaudit.explainers.perturbation.ridge import compute_stable_mean, fit_marginal_ridge, fit_ridge
from xaudit.models.verification import predict_samples
from xaudit.random_state import create_rng
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_MIN_BIN_SAMPLES = 10  # a bin with fewer is rare, and gets extra samples
_EXTRA_SAMPLE_COUNT = 200
_MIN_TERM_SAMPLES = 20  # a feature's bins with fewer share one term of the additive model
_BACKFITTING_ITERATIONS = 2
_MAX_JOINT_FEATURES = 200  # above this, a joint fit per row costs far more than it gains
_ROW_BATCH_SIZE = 32
_RARE_VALUE_BATCH_SIZE = 100


def fit_binned_lime(
    task: ExplanationTask,
    discretizer: Discretizer,
    sample_count: int,
    kernel_width: float,
    value_domain: ValueDomain,
) -> Explanation:
    """Run one round. The samples don't depend on the row, so all rows share their outputs.

    Args:
        task: A task on a table.
        discretizer: The bins and the sampling distribution.
        sample_count: The number of samples that all rows share.
        kernel_width: The width of the exponential kernel that weights the samples.
        value_domain: The values that a sampled number may take.

    Returns:
        Coefficients and their standard errors, of shape (row_count, feature_count).
    """
    background = discretizer.background
    row_count = len(task.inputs)
    feature_count = task.feature_count
    try:
        samples = discretizer.sample_inputs(
            sample_count, create_rng(task.seed, "lime"), value_domain
        )
        outputs = predict_samples(task.model, task.inputs, samples).T
    except InputError:  # the model accepts only values like those in its training data
        samples = discretizer.sample_inputs(sample_count, create_rng(task.seed, "lime"), "observed")
        outputs = predict_samples(task.model, task.inputs, samples).T
    sample_codes, row_codes, bin_counts = discretizer.compute_bin_codes(samples, task.inputs)
    rare_outputs, rare_values = _predict_rare_values(task, samples, bin_counts < _MIN_BIN_SAMPLES)
    numeric_values = discretizer.get_numeric_values(samples)
    additive_models = {
        index: _AdditiveModel(sample_codes, int(row_codes.max()), numeric_values, outputs[index])
        for index in set(task.output_indices)
    }
    scores = task.prediction
    fits = np.empty((row_count, 2, feature_count + 1))
    fit_surrogate = fit_ridge if feature_count <= _MAX_JOINT_FEATURES else fit_marginal_ridge

    def fit_batch(batch: slice) -> None:
        for row_index in range(batch.start, batch.stop):
            output_index = task.output_indices[row_index]
            additive_model = additive_models[output_index]
            contrasts, intercept = additive_model.compute_contrasts(
                row_codes[row_index], bin_counts[row_index] / sample_count
            )
            designs = [sample_codes == row_codes[row_index, :, None]]
            residuals = [additive_model.residuals]
            for feature, value_index in rare_values[row_index]:
                designs.append(designs[0][:, :_EXTRA_SAMPLE_COUNT].copy())
                designs[-1][feature] = True
                original_scores = outputs[output_index, :_EXTRA_SAMPLE_COUNT]
                changes = rare_outputs[value_index, :, output_index] - original_scores
                residuals.append(residuals[0][:_EXTRA_SAMPLE_COUNT] + changes - contrasts[feature])
            # As in the lime package, the explained row is one of the samples.
            design = np.concatenate([*designs, np.ones((feature_count, 1), dtype=bool)], axis=1)
            residuals.append(scores[row_index, None] - intercept - contrasts.sum())
            distances = feature_count - design.sum(axis=0, dtype=np.min_scalar_type(feature_count))
            fit = fit_surrogate(design, np.concatenate(residuals), distances, kernel_width)
            fits[row_index, 0] = fit[0] + np.append(contrasts, intercept)
            fits[row_index, 1] = fit[1] * additive_model.error_inflation

    thread_count = task.model.config.thread_count or get_cpu_count()
    map_in_threads(fit_batch, iter_slices(row_count, _ROW_BATCH_SIZE), thread_count)
    return task.build_explanation(
        fits[:, 0, :-1],
        base_values=fits[:, 0, -1],
        error=fits[:, 1, :-1],
        reference=background,
    )


class _AdditiveModel:
    """The samples' scores as one term per feature plus residuals, fitted by backfitting.

    Features are drawn independently and the kernel is a product over them, so LIME's coefficients
    for an additive function have a closed form. Fitting the surrogate to the residuals alone gives
    the same estimate with much less variance.

    Args:
        codes: The samples' bins, of shape (feature_count, sample_count).
        max_row_code: The highest bin code among the explained rows.
        numeric_values: The samples' values, in the shape of `codes`.
        scores: The samples' target scores, of shape (sample_count,).
    """

    def __init__(
        self, codes: IntArray, max_row_code: int, numeric_values: FloatArray, scores: FloatArray
    ) -> None:
        self._mean = compute_stable_mean(scores)
        self.residuals = scores - self._mean
        bin_count = max(int(codes.max()), max_row_code) + 1
        self._effects = np.zeros((len(codes), bin_count))
        terms = []
        for feature_codes, values in zip(codes.astype(np.intp), numeric_values, strict=True):
            counts = np.bincount(feature_codes, minlength=bin_count)
            bin_means = np.bincount(feature_codes, values, bin_count) / counts.clip(min=1)
            centered = values - bin_means[feature_codes]
            terms.append((feature_codes, counts, centered / (np.sqrt(centered @ centered) or 1)))
        parameter_count = sum((counts >= _MIN_TERM_SAMPLES).sum() for _, counts, _ in terms)
        # The residuals understate the noise by the degrees of freedom that the terms use.
        self.error_inflation = 1 / max(1 - parameter_count / len(scores), 0.1)
        for _ in range(_BACKFITTING_ITERATIONS):
            for effects, (feature_codes, counts, basis) in zip(self._effects, terms, strict=True):
                sums = np.bincount(feature_codes, self.residuals, bin_count)
                is_pooled = counts < _MIN_TERM_SAMPLES
                pooled_mean = sums[is_pooled].sum() / (counts[is_pooled].sum() or 1)
                update = np.where(is_pooled, pooled_mean, sums / counts.clip(min=1))
                effects += update
                self.residuals -= update[feature_codes] + basis * (basis @ self.residuals)

    def compute_contrasts(
        self, row_codes: IntArray, frequencies: FloatArray
    ) -> tuple[FloatArray, float]:
        """Contrast each of a row's bins with the feature's other bins.

        Args:
            row_codes: The row's bins, of shape (feature_count,).
            frequencies: The fraction of samples in each of those bins.

        Returns:
            Contrasts of shape (feature_count,), and the mean score outside all of those bins.
        """
        effects = self._effects[np.arange(len(row_codes)), row_codes]
        varies = frequencies < 1
        contrasts = np.where(varies, effects, 0) / np.where(varies, 1 - frequencies, 1)
        return contrasts, self._mean - float(contrasts @ frequencies)


def _predict_rare_values(
    task: ExplanationTask, samples: FloatArray, is_rare: BoolArray
) -> tuple[FloatArray, list[list[tuple[int, int]]]]:
    """Predict on the first samples with each distinct value from a rare bin substituted.

    Args:
        task: The task to explain.
        samples: Encoded samples, of shape (sample_count, column_count).
        is_rare: Whether each row's bin is rare, of shape (row_count, feature_count).

    Returns:
        Outputs of shape (value_count, extra_sample_count, output_count), and for each row its
        pairs of a feature and an index into those outputs.
    """
    feature_ids = task.feature_mask.feature_ids
    value_indices: dict[tuple[int, bytes], int] = {}
    rare_values: list[list[tuple[int, int]]] = [[] for _ in task.inputs]
    sources: list[tuple[int, int]] = []  # the first row and the feature of each distinct value
    for row_index, feature in zip(*np.nonzero(is_rare), strict=True):
        key = (feature, task.inputs[row_index, feature_ids == feature].tobytes())
        if key not in value_indices:
            value_indices[key] = len(sources)
            sources.append((row_index, feature))
        rare_values[row_index].append((feature, value_indices[key]))
    samples = samples[:_EXTRA_SAMPLE_COUNT]
    outputs = np.empty((len(sources), len(samples), task.outputs.shape[1]))
    for batch in iter_slices(len(sources), _RARE_VALUE_BATCH_SIZE):
        row_indices, features = np.array(sources[batch]).T
        is_substituted = (feature_ids == features[:, None])[:, None]
        mixed = np.where(is_substituted, task.inputs[row_indices, None], samples)
        batch_outputs = task.model.predict(mixed.reshape(-1, samples.shape[1]))
        outputs[batch] = batch_outputs.reshape(len(row_indices), len(samples), -1)
    return outputs, rare_values
