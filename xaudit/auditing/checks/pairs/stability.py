"""Stability of pairs, by the rule for other values."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray, safe_divide
from xaudit.auditing.checks.stability import Stability, StabilityEvidence
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.effect_comparison import get_effect_comparison, get_method_reference
from xaudit.evaluation.pair_case import get_pair_case, get_strongest_pairs
from xaudit.evaluation.pair_effects import measure_pair_effects
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.evaluation.similarity import compute_masked_mean
from xaudit.results.interactions import get_index_name

_MEASURED_NEIGHBOR_COUNT = 2
_MEASURED_PAIR_COUNT = 32  # those of a row that change most; the others' change stays unexplained


class PairStability(Stability):
    """The pairs must change little with the seed, the row's neighbors and the background."""

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: StabilityEvidence,
        alpha: float,
    ) -> StabilityEvidence:
        """Discount the part of the neighbors' change that the model's interactions share."""
        unchanged = replace(evidence.neighbor_changes, scores=0 * evidence.neighbor_changes.scores)
        outcome = self.decide(evidence, alpha).outcome
        if self.decide(replace(evidence, neighbor_changes=unchanged), alpha).outcome == outcome:
            return evidence
        block_cases = map(case.select_rows, row_blocks)
        changes = np.concatenate([*map(_compute_unexplained_changes, block_cases)])
        sample = replace(evidence.neighbor_changes, scores=changes)
        return replace(evidence, neighbor_changes=sample, excludes_effects=True)

    def _collect_block(self, case: EvaluationCase) -> StabilityEvidence:
        # Unlike concepts, pairs that are the same in all rows aren't stable for a good reason.
        return replace(super()._collect_block(get_pair_case(case)), has_input_features=True)


def _compute_unexplained_changes(case: EvaluationCase) -> FloatArray:
    """Return each row's change for its first neighbors, less that of the measured interactions."""
    pair_case = get_pair_case(case)
    context = case.context.with_reference(get_method_reference(case))
    pairs = get_strongest_pairs(case)
    scale = get_effect_comparison(case).scale
    values = scale * pair_case.values
    neighbors, outputs, has_same_class = case.context.get_neighbors()
    index_name = get_index_name(case.explanation.settings)
    changes = []
    for index in range(min(_MEASURED_NEIGHBOR_COUNT, context.perturbation_count)):
        neighbor_values = scale * pair_case.explain_neighbors()[:, index]
        neighbor_task = context.task.with_inputs(neighbors[:, index], outputs[:, index])
        value_changes = neighbor_values - values
        indices = np.argsort(-np.abs(value_changes), axis=1)[:, :_MEASURED_PAIR_COUNT]
        before, after = (
            measure_pair_effects(context, task, pairs[indices], index_name)
            for task in (context.task, neighbor_task)
        )
        selected = np.take_along_axis(value_changes, indices, axis=1)
        explained = (selected**2 - (selected - (after - before)).prod(axis=0)).sum(axis=1)
        total_squares = (value_changes**2).sum(axis=1)
        squares = total_squares - explained.clip(0, total_squares)
        changes.append(safe_divide(squares, (values**2 + neighbor_values**2).sum(axis=1), 0) ** 0.5)
    return compute_masked_mean(np.transpose(changes), has_same_class[:, : len(changes)])
