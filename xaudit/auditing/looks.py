"""Early stopping: a check looks at growing samples of the rows until it is decided."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any, NamedTuple

import numpy as np

from xaudit.arrays import IntArray
from xaudit.auditing.checks.base import Check
from xaudit.auditing.row_sampling import compute_stratum_minimum, get_stratum_ids, sample_strata
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.verdicts import MORE_ROWS_HINT, Verdict
from xaudit.errors import NotApplicableError, format_error
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.effects import get_row_keys
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.model_variants import FIRST_PERMUTATION_COUNT
from xaudit.evaluation.similarity import compute_relative_change
from xaudit.spooling import is_spooled

_GROWTH_FACTOR = 4
_SAMPLED_KINDS = ("attribution", "counterfactual", "rule")  # the others are fitted to all rows
_FIRST_PERTURBATION_COUNT = 2
_FIRST_POOL_COUNT = 8  # with 4, the interval is too wide to decide a sampled method
_MIN_GROUP_ROWS = 10
_CALIBRATED_STRATUM_ROWS = 4  # then each has two rows or more; one wrong row isn't significant
_MAX_OVERSAMPLED_FRACTION = 0.2  # of a look's rows; more would let rare strata decide a mean
_MAX_SAMPLED_FRACTION = 0.8  # a look at more of the rows takes all
_MAX_SUBSET_CHANGE = 0.01
_MAX_OUTPUT_RATIO = 3
_MIN_FUTILE_ROWS = 200
_MAX_WIDTH_RATIO = 0.8  # four times the rows would halve an interval that only rows determine
_FUTILE_HINT = "More rows no longer narrowed the interval."
_MAX_SPOOLED_LOOK_BYTES = 2**26  # of inputs; a look's neighbors and baselines take far more
_MEMORY_HINT = "To bound memory, no more rows were checked. Rows chosen by sample= have no limit."


@dataclass(frozen=True)
class Look:
    """The amount of evidence for one decision.

    Attributes:
        row_count: The number of distinct rows; None for all rows.
        is_reduced: Whether it also takes fewer perturbations, permutations and pools.
    """

    row_count: int | None = None
    is_reduced: bool = False


class LookResult(NamedTuple):
    """A check's verdict after one look, and the look that follows; None if it is final."""

    verdict: Verdict
    look: Look
    alpha: float
    next_look: Look | None = None

    @property
    def is_final(self) -> bool:
        return self.next_look is None


def plan_looks(check: Check[Any], case: EvaluationCase, early_stopping: bool = True) -> list[Look]:
    """List the looks that a check may take. The last has all rows and repeats."""
    first_row_count = check.first_row_count
    if not early_stopping or first_row_count is None or case.explanation.kind not in _SAMPLED_KINDS:
        return [Look()]
    context = case.context
    if context.groups is not None:
        first_row_count = max(first_row_count, _MIN_GROUP_ROWS * len(set(context.groups)))
    if not check.uses_repeats:
        stratum_count = len(np.unique(_get_stratum_ids(context)))
        first_row_count = max(first_row_count, _CALIBRATED_STRATUM_ROWS * stratum_count)
    looks = []
    for index in count():
        row_count = first_row_count * _GROWTH_FACTOR**index
        has_all_rows = row_count > _MAX_SAMPLED_FRACTION * _count_distinct_rows(context)
        looks.append(Look(None if has_all_rows else row_count, check.uses_repeats and index == 0))
        if looks[-1] == Look():
            break
    return looks


def iter_looks(
    check: Check[Any], case: EvaluationCase, alpha: float, early_stopping: bool = True
) -> Iterator[LookResult]:
    """Decide on each look in turn, until the verdict is decided or more rows no longer help.

    The last planned look spends half of `alpha`, and the others share the rest.

    Args:
        check: The check to run.
        case: The explanation of all rows.
        alpha: The error rate of all looks together.
        early_stopping: False for a single look at everything.
    """
    looks = plan_looks(check, case, early_stopping)
    try:
        check.check_requirements(case)
    except Exception as error:  # one method's failure doesn't stop the others
        yield LookResult(Verdict("not_run", format_error(error)), looks[0], alpha)
        return
    *early_looks, last_look = looks
    previous = None
    for look, next_look in pairwise(looks):
        look_alpha = alpha / 2 / len(early_looks)
        verdict = _decide_look(check, case, look, look_alpha)
        if verdict.outcome == "not_run" and not _exceeds_memory(case.context, last_look):
            # A user's method may only take all rows at once. Another sample could instead pass by
            # missing the inputs that the method raises on.
            yield LookResult(verdict, look, look_alpha, last_look)
            break
        is_futile = _is_futile(check, previous, verdict, look)
        is_row_pass = verdict.outcome == "pass" and not check.uses_repeats
        if is_row_pass and _misses_extreme_rows(case.context, look):
            reason = "The rows checked so far pass, but others have far more extreme outputs."
            verdict = Verdict("inconclusive", reason)
        if is_futile:
            verdict = replace(verdict, reason=verdict.reason.replace(MORE_ROWS_HINT, _FUTILE_HINT))
        elif verdict.outcome == "inconclusive" and _exceeds_memory(case.context, next_look):
            reason = verdict.reason.removesuffix(f" {MORE_ROWS_HINT}")
            verdict = replace(verdict, reason=f"{reason} {_MEMORY_HINT}")
            is_futile = True
        if is_futile or verdict.outcome != "inconclusive":
            yield LookResult(verdict, look, look_alpha)
            return
        previous = LookResult(verdict, look, look_alpha, next_look)
        yield previous
    last_alpha = alpha / 2 if early_looks else alpha
    yield LookResult(_decide_look(check, case, last_look, last_alpha), last_look, last_alpha)


def estimate_look_cost(check: Check[Any], context: EvaluationContext, look: Look) -> int:
    """Return a number that is proportional to a look's time: its rows times their repeats."""
    look_context = context if look == Look() else _get_look_context(context, look)
    return look_context.shape[0] * max(check.estimate_explanation_count(look_context), 1)


def collect_first_look_scores(
    check: Check[Any], case: EvaluationCase, first_look: Look, last_look: Look, scheme: str | None
) -> ScoreSample:
    """Return the ranking scores of the first look's rows, which all methods of one kind share.

    Args:
        check: A check that ranks methods.
        case: The explanation of all rows.
        first_look: The first of `plan_looks`.
        last_look: The look that the check ended on.
        scheme: A removal scheme; None for the default.
    """
    try:
        return check.collect_ranking_scores(_get_checked_case(check, case, first_look), scheme)
    except Exception:
        if last_look != Look():
            raise
    scores = check.collect_ranking_scores(get_look_case(case, last_look), scheme)
    first_rows = get_look_rows(case.context, first_look)
    return scores.select_rows(np.isin(np.arange(len(scores)), first_rows))


@memoize
def get_look_rows(context: EvaluationContext, look: Look) -> IntArray:
    """Return the increasing indices of a look's rows, a stratified sample. All methods share it."""
    if look.row_count is None:
        return np.arange(context.shape[0])
    stratum_ids = _get_stratum_ids(context)
    sizes = np.unique(stratum_ids, return_counts=True)[1]
    min_count = compute_stratum_minimum(len(sizes), look.row_count)
    sample_size = look.row_count
    while _compute_oversampled_fraction(sizes, min_count, sample_size) > _MAX_OVERSAMPLED_FRACTION:
        sample_size += 1
    while True:  # duplicates are sampled, so that means are unbiased, but count as one row
        row_indices = sample_strata(stratum_ids, sample_size, context.create_rng("look"), min_count)
        distinct_count = len(np.unique(get_row_keys(context)[row_indices]))
        if distinct_count >= look.row_count or sample_size >= len(stratum_ids):
            return row_indices
        sample_size += max(look.row_count - distinct_count, sample_size // 32)


@memoize
def get_look_case(case: EvaluationCase, look: Look) -> EvaluationCase:
    """Return the case of a look's rows, with independent samples for each pool."""
    if look == Look():
        return case.explain_per_pool()
    context = _get_look_context(case.context, look)
    look_case = case.select_subset(get_look_rows(case.context, look), context)
    return look_case.explain_per_pool()


@memoize
def _get_look_context(context: EvaluationContext, look: Look) -> EvaluationContext:
    changes = {}
    if look.is_reduced:
        changes = {
            "perturbation_count": min(context.perturbation_count, _FIRST_PERTURBATION_COUNT),
            "permutation_count": min(context.permutation_count, FIRST_PERMUTATION_COUNT),
            "pool_count": _FIRST_POOL_COUNT,
        }
    return context.select_subset(get_look_rows(context, look), **changes)


def _compute_oversampled_fraction(sizes: IntArray, min_count: int, sample_size: int) -> float:
    """Return the fraction of a sample that the strata's minimums add to their proportions."""
    extra_counts = np.minimum(sizes, min_count) - sample_size * sizes / sizes.sum()
    return extra_counts.clip(min=0).sum() / sample_size


def _exceeds_memory(context: EvaluationContext, look: Look) -> bool:
    """Return whether the rows are spooled, and the look would load too many of them."""
    inputs = context.task.inputs
    return is_spooled(inputs) and inputs[: look.row_count].nbytes > _MAX_SPOOLED_LOOK_BYTES


def _misses_extreme_rows(context: EvaluationContext, look: Look) -> bool:
    """Return whether a row outside the look has an output far beyond all of those inside."""
    distances = np.abs(context.predictions - np.median(context.predictions))
    return bool(distances.max() > _MAX_OUTPUT_RATIO * distances[get_look_rows(context, look)].max())


@memoize
def _get_stratum_ids(context: EvaluationContext) -> IntArray:
    return get_stratum_ids(context.task, context.groups)


@memoize
def _count_distinct_rows(context: EvaluationContext) -> int:
    return len(np.unique(get_row_keys(context)))


def _decide_look(check: Check[Any], case: EvaluationCase, look: Look, alpha: float) -> Verdict:
    """Collect the evidence of one look, and decide. Any exception gives `not_run`."""
    try:
        look_case = _get_checked_case(check, case, look)
        row_blocks = check.get_row_blocks(look_case)
        blocks = [check.collect_evidence(look_case, row_block) for row_block in row_blocks]
        evidence = type(blocks[0]).concatenate(blocks)
        verdict = check.decide(evidence, alpha)
        is_settled = verdict.outcome == "pass" or (
            verdict.outcome == "fail" and not check.refines_failures
        )
        if is_settled or evidence.row_count < check.min_row_count:
            return verdict
        refined = check.refine_evidence(look_case, row_blocks, evidence, alpha)
        return verdict if refined is evidence else check.decide(refined, alpha)
    except Exception as error:  # one method's failure doesn't stop the others
        return Verdict("not_run", format_error(error))


def _get_checked_case(check: Check[Any], case: EvaluationCase, look: Look) -> EvaluationCase:
    """Return a look's case, or raise if the check can't explain its rows again on their own."""
    if look.row_count is not None and check.estimate_explanation_count(case.context):
        _check_rows_are_separable(case, look)
    return get_look_case(case, look)


@memoize
def _check_rows_are_separable(case: EvaluationCase, look: Look) -> None:
    """Raise unless a user's method treats a sample of the rows as it treats all of them."""
    if not case.explainer.runs_user_code:
        return
    look_case = get_look_case(case, look)
    repeated = look_case.explain_with_new_seed()
    change = compute_relative_change(look_case.values, repeated).mean()
    if change > _MAX_SUBSET_CHANGE:
        # The method is either random or depends on its batch. Only the latter repeats itself.
        [again] = look_case.explain_tasks([look_case.context.task])
        if compute_relative_change(again.flat, repeated).mean() < change / 2:
            raise NotApplicableError("The method's values depend on the other rows of the call.")


def _is_futile(
    check: Check[Any], previous: LookResult | None, verdict: Verdict, look: Look
) -> bool:
    """Return whether more rows wouldn't decide an inconclusive verdict."""
    if verdict.outcome != "inconclusive" or (look.row_count or 0) < _MIN_FUTILE_ROWS:
        return False
    if verdict.interval is None or not check.has_pass_threshold:
        return MORE_ROWS_HINT not in verdict.reason
    if previous is None or previous.verdict.interval is None or previous.look.is_reduced:
        return False
    old, new = previous.verdict.interval, verdict.interval
    # With shared draws, such as a few permutations, an interval stops shrinking.
    return check.uses_repeats and new.high - new.low > _MAX_WIDTH_RATIO * (old.high - old.low)
