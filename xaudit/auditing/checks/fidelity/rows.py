"""The rule for single rows: few may be badly explained, overall and in each stratum."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil, log

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.statistics import ALPHA, Interval, compute_share_interval
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Outcome, Verdict
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.effects import get_row_keys
from xaudit.evaluation.memoization import memoize

FAIL_SHARE = 0.02  # of badly explained rows; significantly more fails
PASS_SHARE = 0.1  # a pass needs significantly less
_SUSPICION_ALPHA = 0.25  # a share that is over `FAIL_SHARE` at this level doesn't pass
MIN_PASS_ROWS = ceil(log(ALPHA) / log(1 - PASS_SHARE))


@dataclass(frozen=True, eq=False)
class RowEvidence(Evidence):
    """Each row's distance from its measured effects. Arrays have shape (row_count,).

    Attributes:
        errors: At the scale that is common to all rows.
        row_keys: Equal for duplicate rows, which share their draws and so their errors.
        strata: Each row's label in each partition, keyed by words such as "predicted as".
    """

    errors: FloatArray
    row_keys: IntArray
    strata: Mapping[str, np.ndarray]

    @classmethod
    def from_errors(cls, errors: FloatArray, context: EvaluationContext) -> RowEvidence:
        """Combine (row_count,) errors with the keys and strata of the context's rows."""
        return cls(errors, get_row_keys(context), _get_strata(context))

    def get_stratum_masks(self) -> dict[str, BoolArray]:
        """Return the mask of each stratum that isn't all rows, by a name like "rows in group a"."""
        return {
            f"rows {phrase} {label}": labels == label
            for phrase, labels in self.strata.items()
            if (labels != labels[0]).any()
            for label in np.unique(labels)
        }


def decide_rows(evidence: RowEvidence, max_error: float, alpha: float) -> Verdict:
    """Bound the share of rows with an error over `max_error`, with exact binomial intervals."""
    is_bad = evidence.errors > max_error
    masks = {"rows": np.ones(len(is_bad), dtype=bool), **evidence.get_stratum_masks()}
    distinct_flags = {
        name: _merge_duplicates(is_bad[mask], evidence.row_keys[mask])
        for name, mask in masks.items()
    }
    outcome: Outcome
    for outcome, level in (("fail", alpha), ("inconclusive", _SUSPICION_ALPHA)):
        shares = {
            name: compute_share_interval(flags, level / len(masks))
            for name, flags in distinct_flags.items()
        }
        name = max(shares, key=lambda name: shares[name].low)
        if shares[name].low > FAIL_SHARE:
            share = compute_share_interval(distinct_flags[name], alpha / len(masks))
            reason = f"{_describe_share(share, name)}; the limit is {FAIL_SHARE:.0%}."
            hint = "" if outcome == "fail" else f" {MORE_ROWS_HINT}"
            return Verdict(outcome, reason + hint, share, FAIL_SHARE)
    share = compute_share_interval(is_bad, ALPHA)
    summary = f"{_describe_share(share, 'rows')}; a pass needs under {PASS_SHARE:.0%}"
    if share.high < PASS_SHARE:
        return Verdict("pass", f"{summary}.", share, PASS_SHARE)
    hint = MORE_ROWS_HINT if share.n >= MIN_PASS_ROWS else f"Audit at least {MIN_PASS_ROWS} rows."
    return Verdict("inconclusive", f"{summary}. {hint}", share, PASS_SHARE)


@memoize
def _get_strata(context: EvaluationContext) -> dict[str, np.ndarray]:
    task = context.task
    strata = {} if context.groups is None else {"in group": context.groups}
    output_spec = task.output_spec
    decisions = task.model.predict_decisions(task.inputs, task.outputs)
    if output_spec.task == "multilabel":
        is_on = task.target.compute_scores(decisions.astype(float)) > 0
        strata["whose label is predicted"] = np.where(is_on, "on", "off")
    elif not output_spec.is_regression:
        strata["predicted as"] = np.asarray(output_spec.get_labels(decisions[:, 0]), dtype=str)
    return strata


def _merge_duplicates(is_bad: BoolArray, row_keys: IntArray) -> BoolArray:
    """Return for each distinct row whether any of its copies is badly explained."""
    return np.bincount(np.unique(row_keys, return_inverse=True)[1], is_bad) > 0


def _describe_share(share: Interval, name: str) -> str:
    return f"{share.format('.0%')} of the {share.n:,} {name} are badly explained"
