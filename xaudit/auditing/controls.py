"""Uninformative explanations and reference scores that real explanations are compared with."""

import zlib
from dataclasses import replace
from math import ceil
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import compute_spearman
from xaudit.explainers.registry import Explainer
from xaudit.games.input import InputGame
from xaudit.models.base import ModelAdapter
from xaudit.random_state import create_rng
from xaudit.results.explanation import Explanation, Meaning
from xaudit.tasks.task import ExplanationTask

_NOISE_DRAW_COUNT = 4
_COALITION_COUNT = 64
_INCLUSION_PROBABILITY = 0.6
_MAX_SIMILARITY_ROWS = 32


class ModelSimilarity(NamedTuple):
    """The mean over rows of two models' rank correlation, and of its absolute value."""

    signed: float
    absolute: float


@memoize
def get_control_cases(context: EvaluationContext, meaning: Meaning) -> dict[str, EvaluationCase]:
    """Return the noise control, followed by the model-blind controls of the data kind."""
    task = context.task
    explainers = {"noise": Explainer("noise", _explain_with_noise, {"meaning": meaning})}
    for name in task.background.compute_control_values(task.inputs[:1]):
        options = {"meaning": meaning, "name": name}
        explainers[name] = Explainer(name, _explain_without_model, options)
    return {
        name: EvaluationCase(explainer(task), context, explainer, is_shared=True)
        for name, explainer in explainers.items()
    }


@memoize
def get_noise_times_input(context: EvaluationContext) -> FloatArray:
    """Return |noise × standardized input|, shape (draw_count, row_count, feature_count).

    Any unsigned method shares this factor with its own values for another model.
    """
    task = context.task
    magnitudes = task.feature_mask.aggregate_base(np.abs(task.background.standardize(task.inputs)))
    rng = context.create_rng("noise times input")
    return np.abs(magnitudes * rng.standard_normal((_NOISE_DRAW_COUNT, *context.shape)))


@memoize
def get_model_similarity(context: EvaluationContext, model: ModelAdapter) -> ModelSimilarity:
    """Correlate the outputs of `model` and the audited model over shared random coalitions."""
    audited_outputs = _evaluate_random_coalitions(context, context.task.model)
    outputs = _evaluate_random_coalitions(context, model)
    if np.array_equal(outputs, audited_outputs):
        return ModelSimilarity(1, 1)
    has_variance = np.ptp(audited_outputs, axis=2).any(axis=1)
    if not has_variance.any():
        return ModelSimilarity(0, 0)
    # Centering leaves the effects of the features, without the differences between baselines.
    effects = np.stack([audited_outputs, outputs])[:, has_variance]
    effects -= effects.mean(axis=3, keepdims=True)
    correlations = compute_spearman(*effects.reshape(*effects.shape[:2], -1))
    return ModelSimilarity(correlations.mean(), np.abs(correlations).mean())


@memoize
def get_model_reliance(context: EvaluationContext, model: ModelAdapter) -> FloatArray:
    """Return the mean absolute output change when each feature is removed; (feature_count,)."""
    task = context.task
    game = _build_game(context, model, "importance")
    outputs = game.evaluate_coalitions(~np.eye(task.feature_count, dtype=bool))
    predictions = model.predict_scores(task.inputs, task.target)
    return deletion_curves.compute_mean_drops(outputs, predictions, "importance").mean(axis=0)


@memoize
def _evaluate_random_coalitions(context: EvaluationContext, model: ModelAdapter) -> FloatArray:
    """Evaluate a sample of the rows, with the coalitions divided among each row's baselines.

    Returns:
        Outputs of shape (sampled_row_count, draw_count, coalitions_per_draw).
    """
    row_count, feature_count = context.shape
    rng = context.create_rng("model similarity")
    row_indices = rng.permutation(row_count)[:_MAX_SIMILARITY_ROWS]
    game = _build_game(context, model, "contribution").select_rows(row_indices)
    draw_count = game.shape[1]
    shape = (1, draw_count, ceil(_COALITION_COUNT / draw_count), feature_count)
    return game.evaluate_coalitions(rng.random(shape) < _INCLUSION_PROBABILITY)


def _build_game(context: EvaluationContext, model: ModelAdapter, meaning: Meaning) -> InputGame:
    """Build the game of `model` against the baselines of the deletion curves."""
    scheme = context.resolve_scheme(meaning)
    baselines = context.get_game(scheme, deletion_curves.DRAW_COUNT).baselines
    return replace(context.task, model=model).build_game(baselines)


def _explain_with_noise(task: ExplanationTask, meaning: Meaning) -> Explanation:
    rng = create_rng(task.seed, "noise", zlib.crc32(task.inputs.tobytes()))
    values = rng.standard_normal((len(task.inputs), task.feature_count))
    return task.build_explanation(np.abs(values) if meaning == "importance" else values, meaning)


def _explain_without_model(task: ExplanationTask, meaning: Meaning, name: str) -> Explanation:
    values = task.background.compute_control_values(task.inputs)[name]
    return task.build_explanation(values, meaning)
