"""Fidelity of concepts and neurons, which are removed in their layer. See `docs/concepts.md`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.base import Fidelity
from xaudit.auditing.checks.fidelity.deletion_order import (
    DeletionEvidence,
    add_partners,
    collect_deletion_evidence,
    decide_order,
)
from xaudit.auditing.verdicts import Verdict, select_worst
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.deletion_curves import compute_gap
from xaudit.evaluation.layer_context import LayerCase, get_layer_cases
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.metrics.concepts import compute_removal_share


@dataclass(frozen=True, eq=False)
class LayerEvidence(Evidence):
    """The deletion evidence of each layer, by name."""

    layers: Mapping[str, DeletionEvidence]


class LayerFidelity(Fidelity[LayerEvidence]):
    """Apply the rule for attributions in each layer. The worst layer decides."""

    ranking_metric = compute_removal_share
    is_row_separable = False  # within a block of sorted rows, a partner would resemble its row

    def refine_evidence(
        self,
        case: EvaluationCase,
        row_blocks: Sequence[RowBlock],
        evidence: LayerEvidence,
        alpha: float,
    ) -> LayerEvidence:
        layers = dict(evidence.layers)
        for name, verdict in _decide_layers(evidence, alpha).items():
            if verdict.outcome == "inconclusive":
                cases = [get_layer_cases(case.select_rows(block))[name] for block in row_blocks]
                layers[name] = add_partners(layers[name], cases, alpha / len(layers))
        return LayerEvidence(layers)

    def _collect_block(self, case: EvaluationCase) -> LayerEvidence:
        layer_cases = get_layer_cases(case)
        return LayerEvidence({name: _collect_layer(layer_cases[name]) for name in layer_cases})

    def _apply_rule(self, evidence: LayerEvidence, alpha: float) -> Verdict:
        return select_worst(
            replace(verdict, reason=f"In layer {name!r}: {verdict.reason}")
            for name, verdict in _decide_layers(evidence, alpha).items()
        )


def _collect_layer(case: LayerCase) -> DeletionEvidence:
    context = case.context
    control_gaps = {
        name: compute_gap(context, values, case.meaning)
        for name, values in context.compute_control_values().items()
    }
    task = context.input_context.task
    return collect_deletion_evidence(case, case.get_gaps(), control_gaps, task)


def _decide_layers(evidence: LayerEvidence, alpha: float) -> dict[str, Verdict]:
    return {
        name: decide_order(layer_evidence, alpha / len(evidence.layers))
        for name, layer_evidence in evidence.layers.items()
    }
