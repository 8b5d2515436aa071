"""Fidelity of SAGE values: they must match each feature's measured effect on the loss."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import ndtri

from xaudit.arrays import FloatArray, safe_divide
from xaudit.auditing.checks.base import CALIBRATED_LOOK_ROWS
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.checks.fidelity.magnitudes import RealRowEvidence, decide_real_rows
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import Verdict, select_worst
from xaudit.data.reference import Reference
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.effects import get_effects
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import compute_norm
from xaudit.explainers.global_methods import sage
from xaudit.explainers.global_methods.sage_sampling import (
    LossEstimate,
    LossProblem,
    estimate_loss_values,
)

_MAX_RELATIVE_ERROR = 0.2  # of a feature's own effect
_MAX_NORM_ERROR = 0.04  # in addition, of the norm of all effects
_MAX_SUM_ERROR = 0.05  # of the sum of their magnitudes
_ERROR_RATIO = 2  # of the standard error of a default run of `sage` to that of the measurement


@dataclass(frozen=True, eq=False)
class LossEvidence(Evidence):
    """Values beside the measured effects on the loss. Arrays have shape (feature_count,).

    Attributes:
        real_rows: For the model's behavior on real against mixed rows.
        feature_names: One name per feature.
        values: The values under test; if rows differ, those furthest from `effects`.
        effects: The measured Shapley values of the loss; their sum is exact.
        errors: The standard errors of `effects`.
        reference: Completes "measured against ...".
    """

    real_rows: RealRowEvidence
    feature_names: tuple[Any, ...]
    values: FloatArray
    effects: FloatArray
    errors: FloatArray
    reference: str


class LossFidelity(Fidelity[LossEvidence]):
    """Each value must be near its effect, and their sum near the model's loss reduction."""

    is_row_separable = False  # the loss is a mean over all labeled rows

    def collect_ranking_scores(self, case: EvaluationCase, scheme: str | None) -> ScoreSample:
        """Score one minus the relative distance from the effects, equally for all rows."""
        evidence = _get_loss_evidence(case)
        distance = compute_norm(evidence.values - evidence.effects)
        score = 1 - safe_divide(distance, compute_norm(evidence.effects), 0)
        return ScoreSample(np.full(len(case.values), score))

    def _collect_block(self, case: EvaluationCase) -> LossEvidence:
        return _get_loss_evidence(case)

    def _apply_rule(self, evidence: LossEvidence, alpha: float) -> Verdict:
        if not evidence.effects.any() and not evidence.values.any():
            return Verdict("inconclusive", "No feature changes the loss on these rows.")
        verdicts = [_decide_features(evidence, alpha), decide_real_rows(evidence.real_rows, alpha)]
        actual = evidence.values.sum()
        expected = evidence.effects.sum()
        if abs(actual - expected) > _MAX_SUM_ERROR * np.abs(evidence.effects).sum():
            reason = f"Its values sum to {actual:.3g}, but the loss falls by {expected:.3g}."
            verdicts.append(Verdict("fail", reason))
        return select_worst(verdicts)


def _decide_features(evidence: LossEvidence, alpha: float) -> Verdict:
    """Decide on the feature that is furthest past its limit, or else nearest to it."""
    effects = evidence.effects
    limits = _MAX_RELATIVE_ERROR * np.abs(effects) + _MAX_NORM_ERROR * compute_norm(effects)
    margins = limits - np.abs(evidence.values - effects)
    half_widths = -ndtri(alpha / len(effects)) * evidence.errors
    lows = margins - half_widths
    highs = margins + np.hypot(1, _ERROR_RATIO) * half_widths  # sound values have errors too
    index = highs.argmin() if highs.min() < 0 else lows.argmin()
    interval = Interval(margins[index], lows[index], highs[index], evidence.row_count)
    figures = (
        f"{evidence.feature_names[index]} has the value {evidence.values[index]:.3g} and the "
        f"effect {effects[index]:.3g}, which may differ by {limits[index]:.2g}."
    )
    subject = f"the effects on the loss, measured against {evidence.reference}"
    if interval.high < 0:
        return Verdict("fail", f"Its values miss {subject}: {figures}", interval, 0)
    if interval.low > 0:
        reason = f"Its values match {subject}. Nearest to its limit, {figures}"
        return Verdict("pass", reason, interval, 0)
    reason = f"Sampling error leaves open whether its values match {subject}: {figures}"
    return Verdict("inconclusive", reason, interval, 0)


@dataclass(frozen=True)
class _KeyedProblem:
    """A problem that compares by the checksum of its labeled rows, so that methods share it."""

    problem: LossProblem = field(compare=False)
    checksum: int


@memoize
def _get_loss_evidence(case: EvaluationCase) -> LossEvidence:
    """Compare the values with the effects on the method's rows, with the audit's labels if any."""
    context = case.context
    task = context.task
    settings = case.explanation.settings
    reference = context.reference or Reference.from_scheme(task.background, settings["scheme"])
    if reference.scheme not in sage.SCHEMES:
        raise NotApplicableError(
            f"Effects on the loss are measured under the schemes {' and '.join(sage.SCHEMES)}, but "
            f"scheme selects {reference.description}. Omit scheme=."
        )
    problem = LossProblem.from_labeled_rows(task, settings["labelled"])
    if context.labels is not None and np.array_equal(
        problem.task.inputs, task.inputs, equal_nan=True
    ):  # the method's labels may be in another order, or of another column
        labeled_rows = task.codec.decode(task.inputs), context.labels
        problem = LossProblem.from_labeled_rows(task, labeled_rows)
    labels = problem.task.output_indices if problem.labels is None else problem.labels
    checksum = zlib.crc32(problem.task.inputs.tobytes() + labels.tobytes())
    estimate, real_rows = _measure_effects(context, reference, _KeyedProblem(problem, checksum))
    return LossEvidence(
        real_rows,
        task.feature_names,
        case.values[np.abs(case.values - estimate.values).sum(axis=1).argmax()],
        estimate.values,
        estimate.sampling_errors,
        reference.description,
    )


@memoize
def _measure_effects(
    context: EvaluationContext, reference: Reference, keyed: _KeyedProblem
) -> tuple[LossEstimate, RealRowEvidence]:
    """Measure with draws that are independent of any method's, and more numerous."""
    estimate = estimate_loss_values(
        keyed.problem,
        reference.scheme,
        sage.DEFAULT_TOLERANCE / _ERROR_RATIO,
        sage.DEFAULT_SAMPLE_COUNT * _ERROR_RATIO**2,
        "loss effects",
    )
    row_indices = context.create_rng("real rows").permutation(context.shape[0])
    sample = context.select_subset(row_indices[:CALIBRATED_LOOK_ROWS]).with_reference(reference)
    effects = get_effects(sample, "contribution")
    return estimate, RealRowEvidence(effects.real_changes, effects.mixed_changes)
