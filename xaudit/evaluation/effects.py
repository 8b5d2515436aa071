"""Each feature's measured effect on each row, which all methods are held against.

A contribution is measured in three ways: added to a coalition of random size, which estimates its
Shapley value; alone; and with all other features. From a fixed baseline, a differentiable model is
also measured along the straight path. Conditional removal takes only the first way, because the
other two differ so much there that interventional values lie between them. A sensitivity is
measured by finite differences at three radii. Each row's draws are keyed by its content, so they
don't depend on the other rows.
"""

import zlib
from dataclasses import dataclass, fields, replace

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices, safe_divide
from xaudit.data.background import CONDITIONAL_SCHEME, Baselines
from xaudit.evaluation.context import EvaluationContext, sample_perturbations
from xaudit.evaluation.effect_sampling import (
    apply_weights,
    average_halves,
    sample_background,
    sample_strata,
    summarize_samples,
)
from xaudit.evaluation.memoization import cache_on_disk, memoize
from xaudit.games.input import InputGame
from xaudit.models.capabilities import Differentiable
from xaudit.results.explanation import Meaning
from xaudit.spooling import iter_blocks
from xaudit.tasks.embedded import embed_with_baselines
from xaudit.tasks.task import ExplanationTask

REMEASURED_DRAW_FACTOR = 8

_MAX_DRAWS = 32
_MIN_DRAWS = 8
_MAX_DRAWS_TIMES_FEATURES = 4096
_CONDITIONAL_DRAW_FACTOR = 3  # one estimate at the cost of three
_FIXED_BASELINE_COALITIONS = 16
_RADII = (0.3, 0.01, 1.0)  # in standard deviations
_BAND_FRACTION = 0.4  # of the distance from the central estimate to each other one
_MAX_BATCH_ELEMENTS = 2**24


@dataclass(frozen=True, eq=False)
class MeasuredEffects:
    """Estimates of each feature's effect. The first estimate is the central one.

    Attributes:
        halves: Means over two independent halves of the draws, of shape
            (row_count, 2, estimate_count, feature_count).
        margins: The sampling error of their mean, shape (row_count, estimate_count, feature_count).
        real_changes: The row's score minus the reference's, by half; shape (row_count, 2).
        mixed_changes: The same for the rows that the measurement synthesizes from it.
    """

    halves: FloatArray
    margins: FloatArray
    real_changes: FloatArray
    mixed_changes: FloatArray

    @property
    def estimates(self) -> FloatArray:
        """Shape (row_count, estimate_count, feature_count)."""
        return self.halves.mean(axis=1)

    def center_on(self, estimate_indices: IntArray | int) -> MeasuredEffects:
        """Make one estimate the central one, and move the others part of the way toward it.

        Args:
            estimate_indices: One index, or one for each row.
        """
        row_count, estimate_count, _ = self.margins.shape
        order = (np.reshape(estimate_indices, (-1, 1)) + np.arange(estimate_count)) % estimate_count
        order = np.broadcast_to(order, (row_count, estimate_count))
        halves = np.take_along_axis(self.halves, order[:, None, :, None], axis=2)
        margins = np.take_along_axis(self.margins, order[..., None], axis=1)
        return replace(
            self,
            halves=_BAND_FRACTION * halves + (1 - _BAND_FRACTION) * halves[:, :, :1],
            margins=_BAND_FRACTION * margins + (1 - _BAND_FRACTION) * margins[:, :1],
        )

    def clip_to_band(self, values: FloatArray) -> FloatArray:
        """Clip (row_count, feature_count) values to the range of the estimates and their errors."""
        estimates = self.estimates
        lows = (estimates - self.margins).min(axis=1)
        return values.clip(lows, (estimates + self.margins).max(axis=1))


def get_effects(context: EvaluationContext, meaning: Meaning) -> MeasuredEffects:
    """Return the effects that values of this meaning claim to show, on the context's rows."""
    return _select_estimates(_get_raw_effects(context, context.measures_slopes(meaning)), meaning)


@memoize
def get_neighbor_effects(
    context: EvaluationContext, meaning: Meaning, neighbor_context: EvaluationContext, index: int
) -> MeasuredEffects:
    """Measure the effects on each row's neighbor `index`, with the draws of the row itself.

    Args:
        context: The rows, with the features and the reference to measure.
        meaning: The meaning of the values to compare with.
        neighbor_context: The context of the same rows that drew the neighbors.
        index: Which neighbor of each row.
    """
    neighbors, outputs, _ = neighbor_context.get_neighbors()
    task = context.task.with_inputs(neighbors[:, index], outputs[:, index])
    effects = _measure_effects(context, task, context.measures_slopes(meaning))
    return _select_estimates(effects, meaning)


def remeasure_effects(context: EvaluationContext, meaning: Meaning) -> MeasuredEffects:
    """Do as `get_effects` does, with `REMEASURED_DRAW_FACTOR` times the draws."""
    measures_slopes = context.measures_slopes(meaning)
    effects = _measure_effects(context, context.task, measures_slopes, REMEASURED_DRAW_FACTOR)
    return _select_estimates(effects, meaning)


def find_column_groups(task: ExplanationTask) -> BoolArray:
    """Return whether each feature is a group of columns, which has no one direction for a slope."""
    if task.codec.kind != "table":
        return np.zeros(task.feature_count, dtype=bool)
    return task.feature_mask.element_counts > 1


@memoize
def get_row_keys(context: EvaluationContext) -> IntArray:
    """Return a checksum of each row's content, shape (row_count,). Duplicates share one."""
    inputs = context.task.inputs
    if context.data_kind == "text":  # word codes and padding depend on the other rows
        return np.array(
            [zlib.crc32(ascii(text).encode()) for text in context.task.codec.decode(inputs)]
        )
    return np.array([zlib.crc32(row.tobytes()) for block in iter_blocks(inputs) for row in block])


@memoize
@cache_on_disk
def _get_raw_effects(context: EvaluationContext, measures_slopes: bool) -> MeasuredEffects:
    return _measure_effects(context, context.task, measures_slopes)


def _select_estimates(effects: MeasuredEffects, meaning: Meaning) -> MeasuredEffects:
    """Select from a removal's signed estimates, and the same number of mean magnitudes."""
    if meaning == "sensitivity":
        return effects
    if meaning == "importance":  # either the magnitude of the mean, or the mean magnitude
        return replace(effects, halves=np.abs(effects.halves))
    signed = slice(effects.margins.shape[1] // 2)
    return replace(effects, halves=effects.halves[:, :, signed], margins=effects.margins[:, signed])


def _measure_effects(
    context: EvaluationContext, task: ExplanationTask, measures_slopes: bool, draw_factor: int = 1
) -> MeasuredEffects:
    """Measure `task`, whose rows are those of `context` or their neighbors, in batches of rows."""
    feature_count = task.feature_count
    draw_count = min(_MAX_DRAWS, _MAX_DRAWS_TIMES_FEATURES // feature_count // 2 * 2)
    draw_count = max(task.background.scale_draw_count(draw_count) // 2 * 2, _MIN_DRAWS)
    draw_count *= draw_factor
    if not measures_slopes and context.resolve_scheme("contribution") == CONDITIONAL_SCHEME:
        draw_count *= _CONDITIONAL_DRAW_FACTOR
    rngs = [np.random.default_rng([task.seed, key]) for key in get_row_keys(context)]
    row_elements = draw_count * max(feature_count**2, task.inputs[0].size)
    lengths = context.get_lengths()
    row_order = np.argsort(lengths, kind="stable")  # a batch of short texts skips their padding
    batch_size = _MAX_BATCH_ELEMENTS // row_elements
    if lengths.min() < feature_count:
        batch_size = min(batch_size, 32)
    game, draw_weights = None, np.ones((len(rngs), 1))
    if not measures_slopes:
        game, draw_weights = _build_removal_game(context, task, draw_count, rngs)
    batches = []
    for batch in iter_slices(len(row_order), batch_size):
        row_indices = row_order[batch]
        batch_task = task.select_rows(row_indices)
        batch_rngs = [rngs[index] for index in row_indices]
        if game is None:
            batches.append(_measure_slopes(context, batch_task, draw_count, batch_rngs))
        else:
            batch_game = game.select_rows(row_indices)
            batches.append(
                _measure_removals(batch_task, batch_game, draw_weights[row_indices], batch_rngs)
            )
    arrays = (
        np.concatenate([getattr(effects, item.name) for effects in batches])[np.argsort(row_order)]
        for item in fields(MeasuredEffects)
    )
    return MeasuredEffects(*arrays)


def _build_removal_game(
    context: EvaluationContext,
    task: ExplanationTask,
    draw_count: int,
    rngs: list[np.random.Generator],
) -> tuple[InputGame, FloatArray]:
    """Build the game of the context's reference, and the (row_count, draw_count) draws' weights."""
    scheme = context.resolve_scheme("contribution")
    draws_rows = scheme in ("background", CONDITIONAL_SCHEME)
    if draws_rows and context.data_kind != "text" and len(task.background) > 1:
        quantiles = np.array([sample_strata(rng, draw_count) for rng in rngs])
        baselines, weights = sample_background(task, quantiles, scheme)
    else:
        baselines = context.get_game(scheme, _MAX_DRAWS, "search").baselines
        weights = np.ones(baselines.indices.shape)
    return task.build_game(baselines, context.executor.remote_map), weights


def _measure_removals(
    task: ExplanationTask,
    game: InputGame,
    draw_weights: FloatArray,
    rngs: list[np.random.Generator],
) -> MeasuredEffects:
    _, draw_count, feature_count = game.shape
    coalition_game = game
    if draw_count == 1:
        coalition_game = game.select_draws(np.zeros(_FIXED_BASELINE_COALITIONS, dtype=int))
    coalition_count = coalition_game.shape[1]
    fractions = np.array([sample_strata(rng, coalition_count) for rng in rngs])
    uniform_samples = np.array([rng.random((feature_count, coalition_count)).T for rng in rngs])
    coalitions = uniform_samples < fractions[..., None]
    empty = np.zeros((1, 1, feature_count), dtype=bool)
    mixed_scores, mixed_effects = _toggle_features(task, coalition_game, coalitions)
    signed_samples = [mixed_effects]
    if game.baselines.sampler is None:
        empty_scores, single_effects = _toggle_features(task, game, empty)
        signed_samples += [single_effects, _toggle_features(task, game, ~empty)[1]]
    else:
        empty_scores = game.evaluate_coalitions(empty[None])[..., 0]
    if draw_count == 1 and _has_straight_path(task, game):
        signed_samples.append(_measure_along_path(task, game, coalitions))
    samples = [*signed_samples, *map(np.abs, signed_samples)]
    halves, margins = summarize_samples([apply_weights(sample, draw_weights) for sample in samples])
    # A coalition that is nearly empty or nearly full gives a real row.
    weights = 6 * fractions * (1 - fractions) * draw_weights
    return MeasuredEffects(
        halves,
        margins,
        average_halves(draw_weights * (task.prediction[:, None] - empty_scores)),
        average_halves(weights * (mixed_scores - empty_scores)),
    )


def _has_straight_path(task: ExplanationTask, game: InputGame) -> bool:
    is_finite = np.isfinite(game.baselines.values).all() and np.isfinite(task.inputs).all()
    if not is_finite or task.codec.kind == "text" or not task.model.supports(Differentiable):
        return False
    return task.model.embeds_indices or not np.any(getattr(task.codec, "is_index", False))


def _measure_along_path(
    task: ExplanationTask, game: InputGame, coalitions: BoolArray
) -> FloatArray:
    """Measure each feature's effect on consecutive segments from the baseline to the row.

    Finite differences, unlike gradients, also see a feature whose gradient is blocked.

    Returns:
        Their sums over the segments, of shape (row_count, 1, feature_count).
    """
    row_count, segment_count, feature_count = coalitions.shape
    baselines = game.baselines.values[game.baselines.indices[:, 0]]
    task, baselines = embed_with_baselines(task, task.codec.restore_fixed(baselines, task.inputs))
    baselines = baselines[:, None]
    fractions = np.linspace(0, 1, segment_count + 1, dtype=task.inputs.dtype)
    fractions = fractions.reshape(-1, *[1] * (task.inputs.ndim - 1))
    points = baselines + fractions * (task.inputs[:, None] - baselines)
    starts, stops = (
        ends.reshape(-1, *points.shape[2:]) for ends in (points[:, :-1], points[:, 1:])
    )
    segment_task = task.select_rows(np.repeat(np.arange(row_count), segment_count), inputs=stops)
    segment_game = segment_task.build_game(Baselines.from_rows(starts))
    _, effects = _toggle_features(
        segment_task, segment_game, coalitions.reshape(-1, 1, feature_count)
    )
    return effects.reshape(coalitions.shape).sum(axis=1, keepdims=True)


def _measure_slopes(
    context: EvaluationContext,
    task: ExplanationTask,
    draw_count: int,
    rngs: list[np.random.Generator],
) -> MeasuredEffects:
    """Regress each feature's effect on its displacement, in standard deviations."""
    background = task.background
    row_tasks = [task.select_rows(np.array([index])) for index in range(len(rngs))]
    indices = np.arange(len(rngs) * draw_count).reshape(-1, draw_count)
    empty = np.zeros((1, 1, task.feature_count), dtype=bool)
    samples = []
    perturbed_scores = []
    is_unmeasured = []
    for radius in _RADII:
        pairs = zip(row_tasks, rngs, strict=True)
        perturbed = np.concatenate(
            [sample_perturbations(row, draw_count, radius, rng).values for row, rng in pairs]
        )
        game = task.build_game(Baselines(perturbed, indices), context.executor.remote_map)
        scores, effects = _toggle_features(task, game, empty)
        displacements = background.compute_displacement(task.inputs[:, None], perturbed[indices])
        displacements = task.feature_mask.average_base(displacements / background.scale)
        mean_squares = (displacements**2).mean(axis=1, keepdims=True)
        slopes = safe_divide((effects * displacements).mean(axis=1, keepdims=True), mean_squares, 0)
        # Each draw's first-order effect on the slope, so that a linear model's has no error.
        residuals = (effects - slopes * displacements) * displacements
        samples.append(slopes + safe_divide(residuals, mean_squares, 0))
        perturbed_scores.append(scores)
        is_unmeasured.append(mean_squares == 0)
    for index in (0, 1):  # a small radius may never change a discrete feature
        samples[index] = np.where(is_unmeasured[index], samples[-1], samples[index])
    halves, margins = summarize_samples(samples)
    margins = np.where(np.all(is_unmeasured, axis=0) | find_column_groups(task), np.inf, margins)
    base_scores = task.mean_background_score[:, None]
    real_changes = average_halves(task.prediction[:, None] - base_scores)
    return MeasuredEffects(
        halves, margins, real_changes, average_halves(perturbed_scores[0] - base_scores)
    )


def _toggle_features(
    task: ExplanationTask, game: InputGame, coalitions: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Evaluate coalitions of shape (row_count or 1, draw_count or 1, feature_count).

    Returns:
        Their scores, of shape (row_count, draw_count), and each feature's effect when it is present
        instead of absent, of shape (row_count, draw_count, feature_count).
    """
    feature_count = task.feature_count
    length = feature_count if task.lengths is None else int(task.lengths.max())
    toggles = np.eye(length + 1, feature_count, -1, dtype=bool)
    scores = game.evaluate_coalitions(coalitions[:, :, None] ^ toggles)
    changes = np.pad(
        scores[..., 1:] - scores[..., :1], [(0, 0), (0, 0), (0, feature_count - length)]
    )
    return scores[..., 0], np.where(coalitions, -changes, changes)
