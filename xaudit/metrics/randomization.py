"""Dependence of an explanation on the training labels, the model's parameters and the target."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, safe_divide
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.registry import metric
from xaudit.metrics.sparsity import entropy
from xaudit.models.target import OutputIndexTarget

_IMPORTANCE_DRAW_COUNT = 4
_MAX_MEMOIZED_VALUES = 2**19  # per explanation
# With fewer features, ranks often agree or are reversed by chance; with two, they always are.
_MIN_RANKED_FEATURES = 8

randomization_metric = partial(metric, better="lower", bounds=(-1, 1), cost="explains again")


class VariantSimilarities(NamedTuple):
    """Similarities to the values of model variants. Each has shape (..., row_count).

    Attributes:
        signed: The rank correlation.
        absolute: The similarity of `compare_up_to_sign`.
        chance: The same, after each of the variant's values is multiplied by Gaussian noise.
        magnitude: The rank correlation of the absolute values (Adebayo et al. 2018).
    """

    signed: FloatArray
    absolute: FloatArray
    chance: FloatArray
    magnitude: FloatArray


def compare_values(
    case: EvaluationCase, other_values: FloatArray, similarity: str = "rank"
) -> FloatArray:
    """Compute the signed similarity of the case's values to others, in normalized units.

    Args:
        case: The explanation under test.
        other_values: Shape (..., row_count, feature_count).
        similarity: "rank", "pearson" or "cosine"; for images also "ssim" or "hog".

    Returns:
        Similarities of shape (..., row_count).
    """
    feature_count = case.values.shape[1]
    if feature_count < 2:
        raise NotApplicableError(
            f"A similarity needs at least 2 features, but the explanation has {feature_count}."
        )
    return case.compute_similarity(
        case.normalize_units(case.values), case.normalize_units(other_values), similarity
    )


def compare_up_to_sign(case: EvaluationCase, other_values: FloatArray) -> FloatArray:
    """Compute the absolute rank correlation, or for a few signed values the absolute cosine.

    Args:
        case: The explanation under test.
        other_values: Shape (..., row_count, feature_count).

    Returns:
        Similarities of shape (..., row_count), from 0 to 1.
    """
    uses_ranks = case.meaning == "importance" or case.values.shape[1] >= _MIN_RANKED_FEATURES
    return np.abs(compare_values(case, other_values, "rank" if uses_ranks else "cosine"))


def compare_with_variants(case: EvaluationCase, variant_values: FloatArray) -> VariantSimilarities:
    """Compare the case's values with `variant_values` of shape (..., row_count, feature_count)."""
    noise = case.context.create_rng("chance similarity").standard_normal(variant_values.shape)
    magnitudes = np.abs(case.normalize_units(case.values))
    return VariantSimilarities(
        compare_values(case, variant_values),
        compare_up_to_sign(case, variant_values),
        compare_up_to_sign(case, noise * variant_values),
        case.compute_similarity(magnitudes, np.abs(case.normalize_units(variant_values))),
    )


@memoize
def get_variant_similarities(
    case: EvaluationCase, explain_variants: Callable[..., FloatArray], *arguments: bool
) -> VariantSimilarities:
    """Compare the case's values with those of `explain_variants(case, *arguments)`.

    All statistics are computed together, because large values aren't retained.
    """
    variant_values = _get_variant_values(case, explain_variants, *arguments)
    similarities = [compare_with_variants(case, values) for values in variant_values]
    return VariantSimilarities(*np.stack(similarities, axis=1))


@memoize
def explain_after_retraining(case: EvaluationCase) -> FloatArray:
    """Explain the models that are trained on permuted labels.

    Returns:
        Values of shape (permutation_count, row_count, feature_count).
    """
    case.require_explainer()
    models = [model for model, _ in case.context.get_permuted_label_models()]
    return case.explain_with_models(models, "retrained")


@memoize
def explain_after_randomizing(case: EvaluationCase, cascade: bool) -> FloatArray:
    """Explain the antithetic pair of randomized models at each depth.

    Args:
        case: The explanation under test.
        cascade: Whether all layers from the output down to a depth are randomized, or only one.

    Returns:
        Values of shape (depth_count, 2, row_count, feature_count).
    """
    case.require_explainer()
    pairs = case.context.model_variants.get_randomized_models(cascade).values()
    models = [model for pair in pairs for model in pair]
    values = case.explain_with_models(models, "randomized", is_paired=True)
    return values.reshape(len(pairs), 2, *values.shape[1:])


@randomization_metric(
    "data_randomization", name="data_randomization", cost="retrains", is_default=True
)
def data_randomization(case: EvaluationCase, similarity: str = "rank") -> FloatArray:
    """The signed similarity to the explanations of models trained on permuted labels.

    The scores have one column per permutation.

    Args:
        similarity: "rank", "pearson" or "cosine"; for images also "ssim" or "hog".
    """
    return _compare_variants(case, explain_after_retraining, similarity).T


@randomization_metric("model_randomization", name="randomization_curve", is_curve=True)
def randomization_curve(
    case: EvaluationCase, cascade: bool = True, similarity: str = "rank"
) -> FloatArray:
    """The signed similarity to the original explanation as layers are randomized, output first.

    Args:
        cascade: Whether randomization accumulates over the layers, or affects one at a time.
        similarity: "rank", "pearson" or "cosine"; for images also "ssim" or "hog".
    """
    return _compare_variants(case, explain_after_randomizing, similarity, cascade).mean(axis=1).T


def _score_model_draws(
    case: EvaluationCase, cascade: bool = True, similarity: str = "rank"
) -> FloatArray:
    """Score `model_randomization`; for an importance, with one column per draw of the models.

    Signed values cancel over any antithetic pair, but unsigned ones depend on the draw.
    """
    scores = model_randomization.evaluate(case, cascade=cascade, similarity=similarity)
    if case.meaning != "importance":
        return scores
    columns = [scores]
    for index in range(1, _IMPORTANCE_DRAW_COUNT):
        pairs = case.context.model_variants.redraw(index).get_randomized_models(cascade).values()
        values = case.explain_with_models([pair[0] for pair in pairs], f"draw {index}")
        columns.append(np.mean([compare_values(case, stage, similarity) for stage in values], 0))
    return np.column_stack(columns)


@randomization_metric(
    "model_randomization",
    name="model_randomization",
    is_default=True,
    score_repeats=_score_model_draws,
)
def model_randomization(
    case: EvaluationCase, cascade: bool = True, similarity: str = "rank"
) -> FloatArray:
    """The signed similarity to the explanations of randomized models, averaged over layer depths.

    Args:
        cascade: Whether randomization accumulates over the layers, or affects one at a time.
        similarity: "rank", "pearson" or "cosine"; for images also "ssim" or "hog".
    """
    return randomization_curve.evaluate(case, cascade=cascade, similarity=similarity).mean(axis=1)


@metric("model_randomization", "higher", name="entropy_rise", cost="explains again")
def entropy_rise(case: EvaluationCase) -> FloatArray:
    """The relative increase in the explanation's entropy when all layers are randomized."""
    values = explain_after_randomizing(case, True)[-1, 0].reshape(case.explanation.values.shape)
    explanation = replace(case.explanation, values=values, interaction_values=None)
    randomized_case = EvaluationCase(explanation, case.context)
    return safe_divide(entropy.evaluate(randomized_case), entropy.evaluate(case)) - 1


@randomization_metric("model_randomization", name="random_target")
def random_target(case: EvaluationCase, similarity: str = "rank") -> FloatArray:
    """The signed similarity to the explanation of a different, randomly drawn class.

    Args:
        similarity: "rank", "pearson" or "cosine"; for images also "ssim" or "hog".
    """
    task = case.context.task
    if task.output_spec.is_regression:
        raise NotApplicableError(
            "random_target explains a different class, but the model is a regression."
        )
    class_count = task.output_spec.output_count
    offsets = case.context.create_rng("target").integers(1, class_count, len(task.inputs))
    target = OutputIndexTarget((task.output_indices + offsets) % class_count)
    [explanation] = case.explain_tasks([replace(task, target=target)])
    return compare_values(case, explanation.flat, similarity)


@memoize
def _compare_variants(
    case: EvaluationCase,
    explain_variants: Callable[..., FloatArray],
    similarity: str,
    *arguments: bool,
) -> FloatArray:
    """Return the signed similarities to the values of `explain_variants(case, *arguments)`."""
    if similarity == "rank":
        return get_variant_similarities(case, explain_variants, *arguments).signed
    variant_values = _get_variant_values(case, explain_variants, *arguments)
    return np.array([compare_values(case, values, similarity) for values in variant_values])


def _get_variant_values(
    case: EvaluationCase, explain_variants: Callable[..., FloatArray], *arguments: bool
) -> FloatArray:
    """Call the memoized `explain_variants`. To bound memory, large values bypass its cache."""
    if case.values.size > _MAX_MEMOIZED_VALUES or case.context.is_row_block:
        explain_variants = inspect.unwrap(explain_variants)
    return explain_variants(case, *arguments)
