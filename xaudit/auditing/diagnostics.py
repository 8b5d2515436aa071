"""The curves and fits behind a method's scores, collected so that tables need no model call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from xaudit.auditing.checks.model_randomization import (
    ModelRandomization,
    ModelRandomizationEvidence,
)
from xaudit.auditing.checks.randomization import build_similarity_tests
from xaudit.auditing.scoring import Measurement
from xaudit.auditing.statistics import ScoreSample
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.deletion import compute_drops, deletion_gap, deletion_share
from xaudit.metrics.randomization import data_randomization, model_randomization
from xaudit.models.retraining import compute_losses

_MAX_FIT_ROWS = 2000


class CurvePoint(NamedTuple):
    """The mean output drop with a fraction of the features removed, in either order."""

    removed: float
    most_first: float
    least_first: float


class RandomizationStage(NamedTuple):
    """The similarities and floors of one stage. All but `similarities` are means over the rows."""

    layer: str
    similarities: ScoreSample
    floor: float
    absolute: float
    absolute_floor: float
    magnitude: float


class RetrainingFit(NamedTuple):
    """Accuracy or R² on the permuted labels, of one retrained model and of a constant."""

    permutation: int
    fit: float
    constant: float


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """The inputs of the detail tables. A field is empty unless its metric was scored.

    Attributes:
        deletion_curve: One point for each removal step.
        deletion_shares: Each row's deletion gap, with the best order's gap as the denominator.
        randomization_stages: One entry for each stage, from the output down.
        retraining_fits: One entry for each model trained on permuted labels.
    """

    deletion_curve: tuple[CurvePoint, ...] = ()
    deletion_shares: ScoreSample | None = None
    randomization_stages: tuple[RandomizationStage, ...] = ()
    retraining_fits: tuple[RetrainingFit, ...] = ()


def add_diagnostics(
    diagnostics: Diagnostics, case: EvaluationCase, metric_name: str
) -> Diagnostics:
    """Return `diagnostics` with the field that belongs to a scored metric, if there is one."""
    if metric_name not in _COLLECTORS:
        return diagnostics
    field_name, collect = _COLLECTORS[metric_name]
    return replace(diagnostics, **{field_name: collect(case)})  # type: ignore[arg-type]


def _collect_deletion_curve(case: EvaluationCase) -> tuple[CurvePoint, ...]:
    row_blocks = Measurement(deletion_gap).get_row_blocks(case)
    drops = np.concatenate([compute_drops(case.select_rows(block)) for block in row_blocks], axis=1)
    fractions = deletion_curves.get_removal_counts(case.context) / case.context.shape[1]
    return tuple(map(CurvePoint, fractions, *drops.mean(axis=1), strict=True))


def _collect_randomization_stages(case: EvaluationCase) -> tuple[RandomizationStage, ...]:
    check = ModelRandomization()
    blocks = [check.collect_evidence(case, block) for block in check.get_row_blocks(case)]
    evidence = ModelRandomizationEvidence.concatenate(blocks)
    stages = []
    for layer, stage in evidence.stages.items():
        signed, absolute = build_similarity_tests(stage, evidence.reference)
        stages.append(
            RandomizationStage(
                layer,
                ScoreSample(stage.signed, case.pool_ids),
                floor=signed.floors.mean(),
                absolute=stage.absolute.mean(),
                absolute_floor=absolute.floors.mean(),
                magnitude=stage.magnitude.mean(),
            )
        )
    return tuple(stages)


@memoize
def _get_retraining_fits(context: EvaluationContext) -> tuple[RetrainingFit, ...]:
    inputs = context.model_variants.require_retrainer().inputs[:_MAX_FIT_ROWS]
    fits = []
    for index, (model, labels) in enumerate(context.get_permuted_label_models()):
        if labels is None:  # the user trained the model
            fits.append(RetrainingFit(index, np.nan, np.nan))
            continue
        labels = labels[: len(inputs)]
        constant_fit = 0
        if not model.output_spec.is_regression:
            columns = pd.DataFrame(labels).items()
            constant_fit = np.mean([y.value_counts(normalize=True).max() for _, y in columns])
        model_fit = 1 - compute_losses(model, inputs, labels).mean()
        fits.append(RetrainingFit(index, model_fit, constant_fit))
    return tuple(fits)


# For each metric name, the field of `Diagnostics` and the function that computes it.
_COLLECTORS: dict[str, tuple[str, Callable[[EvaluationCase], object]]] = {
    deletion_gap.name: ("deletion_curve", _collect_deletion_curve),
    deletion_share.name: ("deletion_shares", Measurement(deletion_share).collect_sample),
    model_randomization.name: ("randomization_stages", _collect_randomization_stages),
    data_randomization.name: ("retraining_fits", lambda case: _get_retraining_fits(case.context)),
}
