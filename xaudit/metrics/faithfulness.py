"""Fidelity metrics that compare the predicted effect of removing features with the observed one."""

from math import inf

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, safe_divide
from xaudit.data.table.background import TableBackground
from xaudit.data.table.discretizer import Discretizer
from xaudit.errors import NotApplicableError
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import PERTURBATION_SCHEME, EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import (
    compute_pearson,
    compute_ranks,
    compute_spearman,
    resolve_top_k,
)
from xaudit.metrics.registry import metric

_SIGNED_MEANINGS = ("contribution", "sensitivity")
_SUBSET_COUNT = 32
_SURROGATE_SAMPLE_COUNT = 1000
_KERNEL_WIDTH = 0.75  # LIME's default, times the square root of the feature count


@metric("fidelity", "higher", name="faithfulness_correlation", bounds=(-1, 1))
def faithfulness_correlation(
    case: EvaluationCase, k: float = 0.3, scheme: str | None = None
) -> FloatArray:
    """The correlation between predicted and observed drops in output over random feature subsets.

    Args:
        k: The subset size: a feature count if an integer, else a fraction of the features.
        scheme: The removal scheme; None for the default.
    """
    subset_size = resolve_top_k(k, case.values.shape[1])
    return compute_pearson(*_compute_subset_drops(case, (subset_size,), scheme))


@metric("fidelity", "higher", name="faithfulness_estimate", bounds=(-1, 1))
def faithfulness_estimate(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The correlation between predicted and observed drops in output over single features.

    Args:
        scheme: The removal scheme; None for the default.
    """
    predicted, observed = _compute_subset_drops(case, (1,), scheme)
    if case.meaning == "sensitivity":
        return compute_pearson(predicted, observed)
    return case.apply_unpadded(compute_pearson, predicted, observed)


@metric("fidelity", "higher", name="sensitivity_n", bounds=(-1, 1))
def sensitivity_n(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The faithfulness correlation, averaged over subset sizes from one feature to 80% of them.

    Args:
        scheme: The removal scheme; None for the default.
    """
    subset_sizes = np.unique(np.linspace(1, max(1, 0.8 * case.values.shape[1]), 4).astype(int))
    scores = [faithfulness_correlation.evaluate(case, k=k, scheme=scheme) for k in subset_sizes]
    return np.mean(scores, axis=0)


@metric("fidelity", "lower", name="infidelity", bounds=(0, inf), meanings=_SIGNED_MEANINGS)
def infidelity(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The mean squared error of the predicted drops in output, over the mean squared observed drop.

    Args:
        scheme: The removal scheme; None for the default.
    """
    subset_sizes = np.linspace(1, case.values.shape[1], _SUBSET_COUNT).round().astype(int)
    predicted, observed = _compute_subset_drops(case, tuple(subset_sizes.tolist()), scheme)
    return safe_divide(((predicted - observed) ** 2).sum(axis=1), (observed**2).sum(axis=1))


@metric("fidelity", "higher", name="monotonicity", bounds=(-1, 1))
def monotonicity(case: EvaluationCase, scheme: str | None = None) -> FloatArray:
    """The rank correlation between the magnitudes of values and of feature effects; 0 by chance.

    Args:
        scheme: The removal scheme; None for the default.
    """
    predicted, observed = _compute_subset_drops(case, (1,), scheme)
    if case.meaning == "sensitivity":  # compare with least-squares estimates of the gradients
        displacements = _get_perturbation_displacements(case.context)
        products = observed.reshape(displacements.shape) * displacements
        gradients = safe_divide(products.sum(axis=1), (displacements**2).sum(axis=1), 0)
        predicted = case.normalize_units(case.values)
        observed = case.normalize_units(gradients)
    return case.apply_unpadded(compute_spearman, np.abs(predicted), np.abs(observed))


@metric("fidelity", "higher", name="completeness", bounds=(0, 1), meanings=("contribution",))
def completeness(case: EvaluationCase, tolerance: float = 0.01) -> BoolArray:
    """The indicator that the values sum to the output minus the base value, within a tolerance.

    Args:
        tolerance: The largest accepted difference, as a fraction of the total magnitude.
    """
    task = case.context.task
    base_values = case.explanation.base_values
    if base_values is None:
        base_values = task.mean_background_score
    max_errors = tolerance * np.abs(case.values).sum(axis=1) + 1e-6 * np.abs(task.prediction)
    return np.abs(case.values.sum(axis=1) - (task.prediction - base_values)) <= max_errors


@metric(
    "fidelity",
    "higher",
    name="local_fit",
    bounds=(-inf, 1),
    meanings=_SIGNED_MEANINGS,
    kinds=("table",),
)
def local_fit(case: EvaluationCase) -> FloatArray:
    """The out-of-sample R² of the values as a local linear surrogate, weighted by LIME's kernel."""
    context = case.context
    build_design = _build_binary_design if case.meaning == "contribution" else _build_linear_design
    scores = []
    for row_index, values in enumerate(case.values):
        displacements, standardized, outputs = build_design(context, row_index)
        weights = np.exp(-(standardized**2).sum(axis=1) / (2 * _KERNEL_WIDTH**2 * len(values)))
        observed = outputs[:, context.task.output_indices[row_index]]
        residual_variance = np.cov(observed + displacements @ values, aweights=weights)
        scores.append(1 - safe_divide(residual_variance, np.cov(observed, aweights=weights)))
    return np.array(scores)


def _compute_subset_drops(
    case: EvaluationCase, subset_sizes: tuple[int, ...], scheme: str | None
) -> tuple[FloatArray, FloatArray]:
    """Return the predicted and the observed drops in output, each (row_count, trial_count).

    A trial is a removed subset; for sensitivities, a subset under one perturbation.
    """
    context = case.context
    is_removed = _sample_subsets(context, subset_sizes).swapaxes(1, 2)
    scheme = context.resolve_scheme(case.meaning, scheme)
    prediction = context.task.prediction
    if case.meaning != "sensitivity":
        # A contribution is an expectation over the background, so it needs a precise mean.
        outputs = _evaluate_subsets(
            context, scheme, deletion_curves.PRECISE_DRAW_COUNT, subset_sizes
        )
        observed = deletion_curves.compute_mean_drops(outputs, prediction, case.meaning)
        return (case.values[:, None] @ is_removed)[:, 0], observed
    outputs = _evaluate_subsets(context, scheme, deletion_curves.DRAW_COUNT, subset_sizes)
    observed = prediction[:, None, None] - outputs
    predicted = (case.values[:, None] * _get_perturbation_displacements(context)) @ is_removed
    return predicted.reshape(len(predicted), -1), observed.reshape(len(observed), -1)


def _get_perturbation_displacements(context: EvaluationContext) -> FloatArray:
    game = context.get_game(PERTURBATION_SCHEME, deletion_curves.DRAW_COUNT)
    return context.get_displacements(game)


@memoize
def _sample_subsets(context: EvaluationContext, subset_sizes: tuple[int, ...]) -> BoolArray:
    """Return masks of removed features, of shape (row_count or 1, subset_count, feature_count).

    For `subset_sizes=(1,)` they are all singletons. A shorter row loses the same fraction.
    """
    feature_count = context.shape[1]
    if feature_count < 2:
        raise NotApplicableError(
            f"This metric compares subsets of at least 2 features, but X has {feature_count}."
        )
    if subset_sizes == (1,):
        return deletion_curves.build_singleton_masks(context)[None]
    rng = context.create_rng("subsets", subset_sizes)
    ranks = np.argsort(rng.random((_SUBSET_COUNT, feature_count)), axis=1)
    removal_counts = np.resize(subset_sizes, _SUBSET_COUNT)[:, None]
    if context.task.lengths is None:
        return (ranks < removal_counts)[None]
    row_ranks = compute_ranks(np.where(context.get_padding_mask()[:, None], -np.inf, -ranks))
    lengths = context.get_lengths()[:, None, None]
    return row_ranks < np.ceil(removal_counts * lengths / feature_count)


@memoize
def _evaluate_subsets(
    context: EvaluationContext, scheme: str, draw_count: int, subset_sizes: tuple[int, ...]
) -> FloatArray:
    """Return the outputs without each subset, of shape (row_count, draw_count, subset_count)."""
    coalitions = ~_sample_subsets(context, subset_sizes)[:, None]
    return context.get_game(scheme, draw_count).evaluate_coalitions(coalitions)


def _build_linear_design(
    context: EvaluationContext, row_index: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Sample around a row; return the displacements, the same standardized, and the outputs."""
    task = context.task
    samples = task.background.sample_neighbors(
        task.inputs[[row_index]], _SURROGATE_SAMPLE_COUNT, 1, context.create_rng("fresh")
    )[0]
    displacements = task.background.compute_displacement(task.inputs[row_index], samples)
    return displacements, displacements / task.background.scale, task.model.predict(samples)


def _build_binary_design(
    context: EvaluationContext, row_index: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Like `_build_linear_design`, with displacement 1 where a sample is outside the row's bin."""
    sample_codes, row_codes, outputs = _sample_discretized(context)
    is_other_bin = (sample_codes != row_codes[row_index, :, None]).T
    return is_other_bin, is_other_bin, outputs


@memoize
def _sample_discretized(context: EvaluationContext) -> tuple[IntArray, IntArray, FloatArray]:
    """Draw samples for all rows; return their bin codes, the rows' bin codes, and their outputs."""
    task = context.task
    assert isinstance(task.background, TableBackground)
    discretizer = Discretizer(task.background)
    samples = discretizer.sample_inputs(_SURROGATE_SAMPLE_COUNT, context.create_rng("fresh"))
    sample_codes, row_codes, _ = discretizer.compute_bin_codes(samples, task.inputs)
    return sample_codes, row_codes, task.model.predict(samples)
