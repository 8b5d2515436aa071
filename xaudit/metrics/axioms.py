"""Axioms that any attribution method should satisfy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, safe_divide
from xaudit.data.background_factory import build_background
from xaudit.errors import NotApplicableError
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import compute_relative_change
from xaudit.metrics.registry import metric
from xaudit.validation import build_unknown_error

_MAX_RELATIVE_EFFECT = 1e-6  # of an unused feature, relative to the largest effect


@metric("axioms", "lower", name="unused_feature_share", bounds=(0, 1), is_row_separable=False)
def unused_feature_share(case: EvaluationCase, unused: Sequence[Any] | None = None) -> FloatArray:
    """The fraction of the total magnitude that is attributed to features that the model ignores.

    Args:
        unused: The names of those features. By default they are detected by ablation.
    """
    names = case.explanation.feature_names
    if unused is None:
        is_unused = _detect_unused_features(case.context)
    else:
        for name in unused:
            if name not in names:
                raise build_unknown_error("feature", name, names)
        is_unused = np.array([name in list(unused) for name in names])
    if not is_unused.any():
        raise NotApplicableError(
            f"This metric needs an unused feature, but the model uses all {len(names)} features."
        )
    magnitudes = np.abs(case.normalize_units(case.values))
    return safe_divide(magnitudes[:, is_unused].sum(axis=1), magnitudes.sum(axis=1), 0)


@metric("axioms", "lower", name="shift_change", bounds=(0, 2**0.5), cost="explains again")
def shift_change(case: EvaluationCase) -> FloatArray:
    """The relative change of the values under an input shift that the model compensates for.

    The background is shifted by the same offset.
    """
    task = case.context.task
    shift_offset = task.background.shift_offset
    tasks = [
        replace(
            task,
            model=task.model.with_input_shift(offset),
            inputs=task.inputs + offset,
            optional_background=build_background(task.codec, task.background.inputs + offset),
        )
        for offset in (0 * shift_offset, shift_offset)
    ]
    original, shifted = case.explain_tasks(tasks)
    return compute_relative_change(
        case.normalize_units(original.flat), case.normalize_units(shifted.flat)
    )


@memoize
def _detect_unused_features(context: EvaluationContext) -> BoolArray:
    """Find features that vary but have no effect, with all others present or all others removed."""
    game = context.get_game(context.resolve_scheme("contribution"), deletion_curves.DRAW_COUNT)
    singletons = deletion_curves.build_singleton_masks(context)
    coalitions = np.pad(singletons, [(0, 1), (0, 0)])  # the last one is empty, as the reference
    effects = [
        outputs[..., :-1] - outputs[..., -1:]
        for outputs in map(game.evaluate_coalitions, (coalitions, ~coalitions))
    ]
    max_effects = np.abs(effects).max(axis=(0, 1, 2))
    is_varied = context.get_displacements(game).any(axis=(0, 1))
    return (max_effects <= _MAX_RELATIVE_EFFECT * max_effects.max()) & is_varied
