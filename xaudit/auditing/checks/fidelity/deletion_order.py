"""The rule for the order of the features: its deletion gap must exceed that of every control."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import FloatArray, IntArray, safe_divide
from xaudit.auditing.checks.best_order import BestOrderEvidence, get_best_order_evidence
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.controls import get_control_cases
from xaudit.auditing.scoring import get_scores
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.removal import RemovalCase
from xaudit.formatting import format_list
from xaudit.metrics.deletion import deletion_gap
from xaudit.tasks.task import ExplanationTask

DELETION_SCALE = "on a scale where a random order scores 0 and a greedy search 1"

_MIN_HEADROOM = 0.05  # between a control and the best order, as a fraction of the best gap
_MIN_ADVANTAGE = 0.25  # over a control, as a fraction of the headroom
_REFINED_PARTNER_COUNT = 6
_PARTNER_CONTROL = "its own values for other rows"


@dataclass(frozen=True, eq=False)
class DeletionEvidence(Evidence):
    """Deletion gaps of an attribution and its controls. Arrays have shape (row_count,).

    Attributes:
        gaps: For the attribution's order.
        best_order: For the best order found.
        control_gaps: For each model-blind control, by name.
        partner_gaps: For the attribution's values of other rows. It is None if the best order of
            some row block is the same for all its rows.
        pool_ids: Each row's pool, if rows share random samples.
        output_indices: Each row's target, if the model has exactly two classes.
        class_labels: The formatted labels of those two classes.
    """

    gaps: FloatArray
    best_order: BestOrderEvidence
    control_gaps: Mapping[str, FloatArray]
    partner_gaps: FloatArray | None = None
    pool_ids: IntArray | None = None
    output_indices: IntArray | None = None
    class_labels: tuple[str, ...] = ()


def collect_input_deletion_evidence(case: EvaluationCase) -> DeletionEvidence:
    """Collect the evidence of one row block, for values of the input's features."""
    _, *blind_controls = get_control_cases(case.context, case.meaning).items()
    control_gaps = {name: get_scores(control, deletion_gap) for name, control in blind_controls}
    gaps = get_scores(case, deletion_gap)
    return collect_deletion_evidence(case, gaps, control_gaps, case.context.task)


def decide_order(evidence: DeletionEvidence, alpha: float) -> Verdict:
    """Decide whether the values order the features better than every control."""
    verdict = _compare_with_controls(evidence, alpha)
    label = None if verdict.outcome == "pass" else _find_single_explained_class(evidence)
    if label is None:
        return verdict
    reason = verdict.reason.removesuffix(MORE_ROWS_HINT).strip()
    hint = f"The values seem to be for class {label} in every row. If so, pass it as target=."
    return replace(verdict, reason=f"{reason} {hint}")


def collect_deletion_evidence(
    case: RemovalCase,
    gaps: FloatArray,
    control_gaps: Mapping[str, FloatArray],
    task: ExplanationTask,
) -> DeletionEvidence:
    """Collect the evidence of one row block, with one partner for each row.

    Args:
        case: The values under test, of input features or of one layer.
        gaps: Their deletion gaps, shape (row_count,).
        control_gaps: The gaps of each model-blind control, by name.
        task: Gives the rows' classes.
    """
    best_order = get_best_order_evidence(case.context, case.meaning)
    evidence = DeletionEvidence(
        gaps,
        best_order,
        control_gaps,
        partner_gaps=_get_partner_gaps(case, 1) if best_order.is_row_dependent else None,
        pool_ids=case.pool_ids,
    )
    if not task.output_spec.has_complementary_outputs:
        return evidence
    class_labels = tuple(format_list(task.output_spec.get_labels([index])) for index in (0, 1))
    return replace(evidence, output_indices=task.output_indices, class_labels=class_labels)


def add_partners(
    evidence: DeletionEvidence, block_cases: Sequence[RemovalCase], alpha: float
) -> DeletionEvidence:
    """Average the partner control over more partners per row, which lowers its variance."""
    if not evidence.best_order.is_row_dependent or not _has_signal(evidence, alpha):
        return evidence
    partner_gaps = []
    for case in block_cases:
        offsets = range(1, len(case.values))[:_REFINED_PARTNER_COUNT]
        partner_gaps.append(np.mean([_get_partner_gaps(case, offset) for offset in offsets], 0))
    return replace(evidence, partner_gaps=np.concatenate(partner_gaps))


@memoize
def _get_partner_gaps(case: RemovalCase, offset: int) -> FloatArray:
    """Return the gaps for the values of the row `offset` steps along the partner cycle."""
    values = case.values
    for _ in range(offset):
        values = values[case.context.get_partner_indices()]
    return deletion_curves.compute_gap(case.context, values, case.meaning)


def _compare_with_controls(evidence: DeletionEvidence, alpha: float) -> Verdict:
    best_gaps = evidence.best_order.gaps
    mean_best_gap = best_gaps.mean()

    def compute_interval(scores: FloatArray, pool_ids: IntArray | None = None) -> Interval:
        return _compute_weighted_interval(scores, best_gaps, pool_ids, alpha)

    if not _has_signal(evidence, alpha):
        best_gap = ScoreSample(best_gaps).compute_interval(alpha).format(".2g")
        reason = (
            "No order of the features moves the output beyond noise: a greedy search has a "
            f"deletion gap of {best_gap}, which must be above 0."
        )
        return Verdict("inconclusive", reason, compute_interval(best_gaps), 0)
    controls = {"a random order": np.zeros(evidence.row_count)}
    controls |= {f"{name} alone": gaps for name, gaps in evidence.control_gaps.items()}
    if evidence.best_order.is_row_dependent and evidence.partner_gaps is not None:
        controls[_PARTNER_CONTROL] = evidence.partner_gaps
    share = ScoreSample(evidence.gaps, evidence.pool_ids, best_gaps).compute_interval(alpha)
    summary = f"Its deletion score is {share.format('.2f')} {DELETION_SCALE}"
    advantages = []
    undecided = []
    for name, control_gaps in controls.items():
        control = f"{name} ({control_gaps.mean() / mean_best_gap:z.2f})"
        differences = evidence.gaps - control_gaps
        headroom = best_gaps - control_gaps
        has_headroom = headroom.mean() > _MIN_HEADROOM * mean_best_gap
        margin = compute_interval(differences - _MIN_ADVANTAGE * headroom, evidence.pool_ids)
        if has_headroom and compute_interval(headroom).low > 0 and margin.high < 0:
            required = (control_gaps + _MIN_ADVANTAGE * headroom).mean() / mean_best_gap
            reason = f"{summary}: little or no better than {control}; it needs {required:z.2f}."
            return Verdict("fail", reason, margin, 0)
        advantage = compute_interval(differences, evidence.pool_ids)
        advantages.append(advantage)
        if advantage.low <= 0:
            cause = (
                f"its advantage over {control} isn't statistically significant. {MORE_ROWS_HINT}"
                if has_headroom
                else f"there is no headroom above {control}. Try more varied rows."
            )
            undecided.append(Verdict("inconclusive", f"{summary}, but {cause}", advantage, 0))
    if undecided:
        return undecided[0]
    if evidence.best_order.is_row_dependent and evidence.partner_gaps is None:
        return Verdict("inconclusive", f"{summary}, but wasn't compared with {_PARTNER_CONTROL}.")
    strongest_score = max(gaps.mean() for gaps in controls.values()) / mean_best_gap
    reason = f"{summary}; the strongest control scores {strongest_score:z.2f}."
    return Verdict("pass", reason, min(advantages, key=lambda interval: interval.low), 0)


def _has_signal(evidence: DeletionEvidence, alpha: float) -> bool:
    """Return whether the best order's gap is significantly positive."""
    best_gaps = evidence.best_order.gaps
    interval = _compute_weighted_interval(best_gaps, best_gaps, None, alpha)
    return bool(best_gaps.mean() > 0 and interval.low > 0)


def _compute_weighted_interval(
    scores: FloatArray, best_gaps: FloatArray, pool_ids: IntArray | None, alpha: float
) -> Interval:
    """Downweight rows with large effects, which would dominate the mean and widen the interval."""
    scales = best_gaps.clip(min=0) + np.abs(best_gaps).mean()
    weights = safe_divide(np.ones(len(scales)), scales, 0)
    return ScoreSample(weights * scores, pool_ids).compute_interval(alpha)


def _find_single_explained_class(evidence: DeletionEvidence) -> str | None:
    """Return the label of the class with positive gaps, if the other class has negative gaps."""
    if evidence.output_indices is None or len(set(evidence.output_indices)) != 2:
        return None
    intervals = [
        ScoreSample(evidence.gaps[evidence.output_indices == index]).compute_interval()
        for index in (0, 1)
    ]
    for index, label in enumerate(evidence.class_labels):
        if intervals[index].low > 0 > intervals[1 - index].high:
            return label
    return None
