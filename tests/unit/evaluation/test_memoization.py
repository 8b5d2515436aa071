"""Memoized work runs once, and counts toward the time limit unless methods share it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from execution_helpers import INPUTS

import xaudit
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.standalone import build_case
from xaudit.execution.deadline import DeadlineExceeded
from xaudit.explainers.registry import Explainer

LIMIT_SECONDS = 0.3


@pytest.fixture
def case():
    return build_case(INPUTS, lambda x: x.sum(axis=1), X=INPUTS)


@memoize
def compute_slowly(instance):
    time.sleep(LIMIT_SECONDS + 0.1)
    return object()


def limit_time(case):
    return case.context.executor.deadline.limit_time(LIMIT_SECONDS)


def test_context_work_runs_once_outside_time_limit_from_several_threads(case):
    with limit_time(case), ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compute_slowly, [case.context, case.context])
        case.context.executor.deadline.raise_if_expired()
    assert first is second


def test_control_work_is_excluded_from_time_limit(case):
    control = EvaluationCase(case.explanation, case.context, is_shared=True)
    with limit_time(case):
        compute_slowly(control)
        case.context.executor.deadline.raise_if_expired()


def test_case_work_counts_toward_time_limit(case):
    with pytest.raises(DeadlineExceeded), limit_time(case):
        compute_slowly(case)
        case.context.executor.deadline.raise_if_expired()


def test_method_counts_toward_time_limit_when_shared_work_calls_it(case):
    def explain_slowly(task):
        time.sleep(LIMIT_SECONDS + 0.1)
        return task.build_explanation(task.inputs)

    @memoize
    def explain_in_shared_work(context):
        explainer = Explainer("slow", explain_slowly)
        return EvaluationCase(case.explanation, context, explainer).explain_with_new_seed()

    with pytest.raises(DeadlineExceeded), limit_time(case):
        explain_in_shared_work(case.context)


def test_exception_is_memoized(case):
    calls = []

    @memoize
    def raise_error(context):
        calls.append(context)
        raise xaudit.InputError("failed")

    for _ in range(2):
        with pytest.raises(xaudit.InputError, match="failed"):
            raise_error(case.context)
    assert len(calls) == 1
