"""Out-of-sample precision, coverage and length of rule explanations."""

from functools import partial
from math import inf
from typing import cast

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.registry import metric
from xaudit.results.rules import Condition, Rules
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

_DEFAULT_SAMPLE_COUNT = 500

rule_metric = partial(metric, explains=("rule",), kinds=("table",), is_default=True)


@rule_metric("fidelity", "higher", name="rule_precision", bounds=(0, 1))
def rule_precision(case: EvaluationCase, samples: int = _DEFAULT_SAMPLE_COUNT) -> FloatArray:
    """The probability that a new sample that satisfies the rule is predicted as the row's class.

    A sample is a background row whose values are redrawn where they violate a condition.

    Args:
        samples: The number of samples for each row.
    """
    check_integer("samples", samples)
    return _estimate_precision(case, samples, apply_rule=True)


@rule_metric("fidelity", "higher", name="rule_coverage", bounds=(0, 1))
def rule_coverage(case: EvaluationCase) -> FloatArray:
    """The fraction of background rows that satisfy the rule."""
    task = case.context.task
    is_covered = np.ones((len(case.values), len(task.background.inputs)), dtype=bool)
    for row_index, rule in enumerate(_get_rules(case)):
        for condition in rule:
            is_covered[row_index] &= _evaluate_condition(task, row_index, condition)[1]
    return is_covered.mean(axis=1)


@rule_metric("sparsity", "lower", name="rule_length", bounds=(0, inf), cost="values only")
def rule_length(case: EvaluationCase) -> IntArray:
    """The number of conditions in the rule, one per column."""
    return np.array([len(rule) for rule in _get_rules(case)])


def compute_baseline_precision(case: EvaluationCase) -> FloatArray:
    """Estimate the precision of the empty rule, which is the base rate of each row's class.

    Returns:
        Precisions of shape (row_count,), from the background rows that `rule_precision` samples.
    """
    return _estimate_precision(case, _DEFAULT_SAMPLE_COUNT, apply_rule=False)


@memoize
def _estimate_precision(case: EvaluationCase, sample_count: int, *, apply_rule: bool) -> FloatArray:
    task = case.context.task
    background_inputs = task.background.inputs
    precisions = []
    for row_index, rule in enumerate(_get_rules(case)):
        rng = case.context.create_rng("rule precision", row_index)
        sample_indices = rng.integers(len(background_inputs), size=sample_count)
        samples = background_inputs[sample_indices]
        for condition in rule if apply_rule else ():
            column_index, is_satisfied = _evaluate_condition(task, row_index, condition)
            satisfying_values = background_inputs[is_satisfied, column_index]
            if not len(satisfying_values):
                satisfying_values = task.inputs[[row_index], column_index]
            replacements = rng.choice(satisfying_values, sample_count)
            is_violated = ~is_satisfied[sample_indices]
            samples[is_violated, column_index] = replacements[is_violated]
        classes = task.model.predict_class_indices(samples, task.model.predict(samples))
        precisions.append((classes == task.output_indices[row_index]).mean())
    return np.array(precisions)


def _get_rules(case: EvaluationCase) -> tuple[tuple[Condition, ...], ...]:
    return cast(Rules, case.explanation).conditions


def _evaluate_condition(
    task: ExplanationTask, row_index: int, condition: Condition
) -> tuple[int, BoolArray]:
    """Return the condition's column index, and whether each background row satisfies it."""
    name, low, high = condition
    column_index = task.codec.element_names.index(name)
    values = task.background.inputs[:, column_index]
    if low is None or high is None:
        return column_index, ~is_different(values, task.inputs[row_index, column_index])
    return column_index, (values > low) & (values <= high)
