"""A method's pairs as the features of a case, to which the rules for other values then apply."""

from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.reference import Reference
from xaudit.errors import InputError
from xaudit.evaluation.case import EvaluationCase, RepeatableExplainer
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.similarity import compute_norm
from xaudit.results.explanation import Explanation
from xaudit.results.interactions import format_pairs, get_pair_values, list_pairs
from xaudit.tasks.task import ExplanationTask

_MAX_PAIR_COUNT = 512
_RELATIVE_ROUNDING = 1e-5  # of a row's values; rounding error would have a rank and a sign


@dataclass(frozen=True, eq=False)
class _PairExplainer:
    """Runs `explainer`, and keeps only the values of `pairs`, of shape (pair_count, 2)."""

    explainer: RepeatableExplainer
    pairs: IntArray

    def __call__(self, task: ExplanationTask) -> Explanation:
        return _convert_to_pairs(self.explainer(task), self.pairs)

    @property
    def is_external(self) -> bool:
        return self.explainer.is_external

    @property
    def uses_background(self) -> bool:
        return self.explainer.uses_background

    @property
    def runs_user_code(self) -> bool:
        return self.explainer.runs_user_code

    def get_min_block_rows(self, task: ExplanationTask) -> int | None:
        return self.explainer.get_min_block_rows(task)

    def shares_samples(self, task: ExplanationTask) -> bool:
        return self.explainer.shares_samples(task)

    def get_reference(self, task: ExplanationTask) -> Reference | None:
        return self.explainer.get_reference(task)


@memoize
def get_pair_squares(case: EvaluationCase) -> FloatArray:
    """Return the mean square of the method's values for each of all pairs, shape (pair_count,)."""
    matrices = case.explanation.interaction_values
    assert matrices is not None
    return (get_pair_values(matrices, list_pairs(matrices.shape[1])) ** 2).mean(axis=0)


def get_strongest_pairs(case: EvaluationCase) -> IntArray:
    """Return the pairs of `get_pair_case`, of shape (pair_count, 2)."""
    order = np.argsort(-get_pair_squares(case), kind="stable")
    return list_pairs(case.values.shape[1])[order[:_MAX_PAIR_COUNT]]


@memoize
def get_pair_case(case: EvaluationCase) -> EvaluationCase:
    """Return the case whose features are the strongest pairs, also when it explains again."""
    pairs = get_strongest_pairs(case)
    explanation = _convert_to_pairs(case.explanation, pairs)
    return case.with_method(explanation, _PairExplainer(case.explainer, pairs))


def _convert_to_pairs(explanation: Explanation, pairs: IntArray) -> Explanation:
    if explanation.interaction_values is None:
        raise InputError(
            f"{explanation.method} gave interaction values in its first call, but none in a later "
            "one. Return them in every call."
        )
    values = get_pair_values(explanation.interaction_values, pairs)
    values[np.abs(values) < _RELATIVE_ROUNDING * compute_norm(explanation.flat)[:, None]] = 0
    return replace(
        explanation,
        values=values,
        feature_names=tuple(format_pairs(explanation.feature_names, pairs)),
        base_values=None,
        error=None,
        interaction_values=None,
        interaction_error=None,
    )
