"""Running the methods through an audit. All model calls on their behalf happen here."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from xaudit.arrays import IntArray
from xaudit.auditing.checks import get_check
from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.fidelity.attributions import (
    AttributionFidelity,
    EffectScores,
    collect_effect_scores,
)
from xaudit.auditing.checks.limits import LimitCheck
from xaudit.auditing.config import AuditConfig
from xaudit.auditing.diagnostics import Diagnostics, add_diagnostics
from xaudit.auditing.looks import (
    Look,
    LookResult,
    collect_first_look_scores,
    estimate_look_cost,
    get_look_case,
    get_look_rows,
    iter_looks,
    plan_looks,
)
from xaudit.auditing.pair_verdicts import add_pair_verdict
from xaudit.auditing.scoring import MetricScores
from xaudit.auditing.statistics import ALPHA, ScoreSample
from xaudit.auditing.verdicts import BUDGET_REASON, Verdict, select_worst
from xaudit.errors import ModelChangedError, NotApplicableError, format_error
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.runner import run_explainer
from xaudit.execution.deadline import DeadlineExceeded
from xaudit.explainers.registry import Explainer
from xaudit.models.mutation import check_unchanged
from xaudit.results.explanation import Explanation


@dataclass
class MethodResult:
    """Everything that the ranking and the result tables need to know about one method.

    Attributes:
        explanation: The explanation for the audit's seed; None if the method failed.
        case: The case of all rows; None if the method failed.
        seconds: Compute time of `explanation`; NaN for a precomputed result.
        verdicts: The verdict of each check, by name.
        looks: The look that each check ended on, by name.
        scores: The scores of each metric, by name.
        scored_rows: The indices of the audited rows that each metric scored, by name.
        score_errors: For each metric that couldn't be scored, the reason.
        ranking_scores: By check name and removal scheme, which is None for the default.
        diagnostics: The curves and fits behind the scores.
        effect_scores: The scores of each feature and row, if an attribution's fidelity was checked.
        effect_rows: The indices of the audited rows that `effect_scores` covers.
        error: The exception that stopped the method.
    """

    explanation: Explanation | None = None
    case: EvaluationCase | None = None
    seconds: float = float("nan")
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    looks: dict[str, Look] = field(default_factory=dict)
    scores: dict[str, MetricScores] = field(default_factory=dict)
    scored_rows: dict[str, IntArray] = field(default_factory=dict)
    score_errors: dict[str, str] = field(default_factory=dict)
    ranking_scores: dict[tuple[str, str | None], ScoreSample] = field(default_factory=dict)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    effect_scores: EffectScores | None = None
    effect_rows: IntArray | None = None
    error: Exception | None = None


def evaluate_methods(
    methods: Mapping[str, Explainer],
    context: EvaluationContext,
    config: AuditConfig,
    start_step: Callable[..., None],
) -> dict[str, MethodResult]:
    """Explain with each method, then run its checks and metrics.

    Under a time budget the methods take turns, one look each. Otherwise each runs to its end, which
    gives the same results.

    Args:
        methods: The methods to audit, by label.
        context: The work that all methods share.
        config: The checks, metrics and limits.
        start_step: Called with each step's name and, if known, the remaining seconds.

    Returns:
        The results by label. A failure of a method is recorded in its result, not raised.
    """
    runs = {
        label: _MethodRun(method, context, config, start_step) for label, method in methods.items()
    }
    # Nothing can be evaluated after a user's method has changed the model, so those run last.
    queue = deque(sorted(runs.values(), key=lambda run: run.method.runs_user_code))
    while queue:
        if not queue[0].take_step():
            queue.popleft()
        elif config.budget_end_time < math.inf:
            queue.rotate(-1)
    results = {label: run.result for label, run in runs.items()}
    _flag_unused_limits(results, config)
    return results


def run_check(
    name: str, case: EvaluationCase, alpha: float, early_stopping: bool = True
) -> Verdict:
    """Run the check of this name that serves the case's explanation kind.

    Args:
        name: One of `CHECKS`.
        case: The explanation under test.
        alpha: The error rate that the verdict may use.
        early_stopping: False to decide once, on all rows.

    Returns:
        The verdict, which is `not_run` if the check raises an exception.
    """
    *_, last = iter_looks(get_check(name, case.explanation.kind), case, alpha, early_stopping)
    return add_pair_verdict(last.verdict, name, case, alpha, early_stopping)


class _MethodRun:
    """One method's way through an audit, as a sequence of steps that `result` accumulates."""

    def __init__(
        self,
        method: Explainer,
        context: EvaluationContext,
        config: AuditConfig,
        start_step: Callable[..., None],
    ) -> None:
        self.method = method
        self.result = MethodResult()
        self._context = context
        self._config = config
        self._report_step = start_step
        self._alpha = ALPHA / len(config.methods)
        self._remaining_seconds = config.time_limit
        self._steps = self._iter_steps()

    def take_step(self) -> bool:
        """Take the next step under the method's time limit, and return whether others follow."""
        deadline = self._context.executor.deadline
        checks = self._config.checks
        has_more_steps = False
        try:
            with deadline.limit_time(self._remaining_seconds):
                has_more_steps = next(self._steps, False)
                self._remaining_seconds = deadline.get_remaining_seconds()
        except DeadlineExceeded:
            has_more_steps = False
            self._context.executor.detach_cluster()
            self.result.error = TimeoutError(
                f"It passed the time limit of {self._config.time_limit:g} s."
            )
            timed_out = Verdict("not_run", str(self.result.error))
            self.result.verdicts = {
                name: self.result.verdicts.get(name, timed_out) for name in checks
            }
        if has_more_steps and self._config.budget_end_time == math.inf:
            return True
        try:
            check_unchanged(self._context.task.model)
        except ModelChangedError as error:  # whatever was measured may be of the changed model
            failure = Verdict("not_run", str(error))
            self.result = MethodResult(verdicts=dict.fromkeys(checks, failure), error=error)
            return False
        return has_more_steps

    def _iter_steps(self) -> Iterator[bool]:
        """Explain, take a look of each undecided check in turn, and score."""
        self._explain_rows()
        case = self.result.case
        if case is None:
            return
        queue = deque(self._iter_check_steps(case, name) for name in self._config.checks)
        while queue:
            yield True
            if next(queue[0], False):
                queue.rotate(-1)
            else:
                queue.popleft()
        self.result.verdicts = {name: self.result.verdicts[name] for name in self._config.checks}
        yield True
        self._start_step("scoring")
        self._score_metrics(case)
        for name, _ in list(self.result.ranking_scores):
            if get_check(name).uses_removal_scheme and self._config.has_time():
                self._collect_ranking_scores(case, name, self._context.get_second_scheme())

    def _explain_rows(self) -> None:
        """Set the result's explanation and case, or else its error."""
        method, context, result = self.method, self._context, self.result
        self._start_step("explaining")
        try:
            if method.can_repeat:
                [explanation], result.seconds = run_explainer(
                    context.executor, method, [context.task]
                )
                repeat_count = 0
                if not self._config.early_stopping:
                    checks = map(get_check, self._config.checks)
                    repeat_count = sum(
                        check.estimate_explanation_count(context) for check in checks
                    )
                self._start_step(
                    "explaining again", result.seconds * repeat_count / context.executor.slot_count
                )
            else:
                self._start_step("reading")
                explanation = method(context.task)
            explanation.check_output_scale(context.task.output_spec.scale)
            if method.persistent_options:
                options = {name: explanation.settings[name] for name in method.persistent_options}
                method = method.with_options(**options)
            result.case = EvaluationCase(
                explanation, context, method if method.can_repeat else None
            )
            result.case.resolve_reference = (
                method.get_reference
            )  # a precomputed result may have one
            result.explanation = explanation
        except Exception as error:  # one method's failure doesn't stop the others
            failure = Verdict("not_run", f"The method gave no explanation. {format_error(error)}")
            result.verdicts = dict.fromkeys(self._config.checks, failure)
            result.error = error

    def _iter_check_steps(self, case: EvaluationCase, name: str) -> Iterator[bool]:
        """Take one look of the check in each step, and finally add the user's limits on it."""
        self._start_step(name.replace("_", " "))
        verdict = Verdict("inconclusive", BUDGET_REASON)
        try:
            check = get_check(name, case.explanation.kind)
        except NotApplicableError as error:
            verdict = Verdict("not_run", format_error(error))
        else:
            looks = iter_looks(check, case, self._alpha, self._config.early_stopping)
            last = None
            expected_seconds = 0.0
            while self._config.has_time(expected_seconds):
                start_time = time.monotonic()
                last = next(looks)
                if last.next_look is None:
                    break
                estimate_cost = partial(estimate_look_cost, check, self._context)
                cost_ratio = estimate_cost(last.next_look) / estimate_cost(last.look)
                expected_seconds = cost_ratio * (time.monotonic() - start_time)
                yield True
            if last is not None:
                verdict = self._record_last_look(case, check, last)
            verdict = add_pair_verdict(
                verdict, name, case, self._alpha, self._config.early_stopping, self._config.has_time
            )
        verdicts = [
            self._decide_limit(case, LimitCheck(self._config.measurements[metric_name], limit))
            for metric_name, limit in self._config.limits.items()
            if (metric := self._config.measurements[metric_name].metric).family == name
            and metric.supports(case)
        ]
        if get_check(name).has_pass_threshold or not verdicts:
            verdicts.append(verdict)
        self.result.verdicts[name] = select_worst(verdicts)

    def _record_last_look(
        self, case: EvaluationCase, check: Check[Any], last: LookResult
    ) -> Verdict:
        """Collect what the ranking and the tables need from a check, and return its verdict."""
        result = self.result
        verdict = last.verdict
        if verdict.outcome == "not_run" and not last.is_final:
            return Verdict("inconclusive", BUDGET_REASON)
        result.looks[check.name] = last.look
        if verdict.outcome != "not_run" and check.ranks_methods:
            self._collect_ranking_scores(case, check.name, None)
        if verdict.outcome != "not_run" and isinstance(check, AttributionFidelity):
            result.effect_scores = collect_effect_scores(get_look_case(case, last.look), last.alpha)
            result.effect_rows = get_look_rows(self._context, last.look)
        if last.is_final:
            return verdict
        return replace(verdict, reason=f"{verdict.reason} {BUDGET_REASON}")

    def _decide_limit(self, case: EvaluationCase, limit: LimitCheck) -> Verdict:
        if not self._config.has_time():
            return Verdict("inconclusive", BUDGET_REASON)
        return next(iter_looks(limit, case, self._alpha)).verdict

    def _score_metrics(self, case: EvaluationCase) -> None:
        """Score a check's default metrics on its last look, and all others on every row."""
        result = self.result
        for name, measurement in self._config.measurements.items():
            metric = measurement.metric
            if metric.is_default and not metric.supports(case):
                continue
            look = (
                None if name in self._config.requested_metrics else result.looks.get(metric.family)
            )
            if look is None and not self._config.has_time():
                result.score_errors[name] = BUDGET_REASON
                continue
            try:
                look_case = get_look_case(case, look or Look())
                scores = measurement.collect_scores(look_case)
                result.diagnostics = add_diagnostics(result.diagnostics, look_case, name)
                result.scores[name] = scores
                result.scored_rows[name] = get_look_rows(self._context, look or Look())
            except Exception as error:  # one metric's failure doesn't stop the others
                result.score_errors[name] = format_error(error)

    def _collect_ranking_scores(self, case: EvaluationCase, name: str, scheme: str | None) -> None:
        check = get_check(name, case.explanation.kind)
        first_look = plan_looks(check, case, self._config.early_stopping)[0]
        with suppress(Exception):  # one method's failure doesn't stop the others
            last_look = self.result.looks[name]
            scores = collect_first_look_scores(check, case, first_look, last_look, scheme)
            self.result.ranking_scores[name, scheme] = scores

    def _start_step(self, step: str, remaining_seconds: float = 0) -> None:
        self._report_step(f"{self.method.name}: {step}", remaining_seconds)


def _flag_unused_limits(results: Mapping[str, MethodResult], config: AuditConfig) -> None:
    """Keep a check from passing if a limit on it applies to no method, and so was never tested."""
    cases = [result.case for result in results.values() if result.case is not None]
    for name in config.limits:
        metric = config.measurements[name].metric
        if cases and not any(map(metric.supports, cases)):
            unused = Verdict("not_run", f"The limit on {name} applies to none of the methods.")
            for result in results.values():
                verdicts = result.verdicts
                verdicts[metric.family] = select_worst([verdicts[metric.family], unused])
