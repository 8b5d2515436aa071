"""Consistency of counterfactuals with the user's causal graph."""

from functools import partial
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, is_different
from xaudit.counterfactuals.causal_graph import StructuralCausalModel
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.counterfactuals import evaluate_counterfactuals
from xaudit.metrics.registry import metric
from xaudit.results.guarantees import Recourse
from xaudit.validation import check_positive

causal_metric = partial(
    metric, "fidelity", "higher", bounds=(0, 1), kinds=("table",), explains=("counterfactual",)
)


@causal_metric(name="causal_agreement")
def causal_agreement(
    case: EvaluationCase, graph: Any = None, equations: Any = None, tolerance: float = 0.1
) -> FloatArray:
    """The fraction of valid counterfactuals that satisfy the structural equations.

    Args:
        graph: Maps each effect to its causes.
        equations: Maps effects to their structural equations. The others are fitted.
        tolerance: The largest accepted residual, in median absolute deviations.
    """
    check_positive("tolerance", tolerance)
    evaluated = evaluate_counterfactuals(case)
    causal_model = _build_causal_model(case, graph, equations)
    residuals = causal_model.compute_residuals(evaluated.inputs, evaluated.candidates)
    is_consistent = residuals <= tolerance * evaluated.distance.scales
    if isinstance(case.explanation, Recourse):  # an intervention overrides the column's equation
        is_consistent |= _find_interventions(case, causal_model)
    return evaluated.average_valid(is_consistent.all(axis=1))


@causal_metric(name="causal_validity")
def causal_validity(case: EvaluationCase, graph: Any = None, equations: Any = None) -> FloatArray:
    """The fraction of valid counterfactuals that stay valid when applied as causal interventions.

    Args:
        graph: Maps each effect to its causes.
        equations: Maps effects to their structural equations. The others are fitted.
    """
    evaluated = evaluate_counterfactuals(case)
    causal_model = _build_causal_model(case, graph, equations)
    is_intervened = _find_interventions(case, causal_model)
    propagated = causal_model.intervene(evaluated.inputs, evaluated.candidates, is_intervened)
    is_allowed = ~evaluated.constraints.find_violations(evaluated.inputs, propagated).any(axis=1)
    is_met = evaluated.goal.evaluate(propagated, evaluated.desired_indices).is_met
    return evaluated.average_valid(is_met & is_allowed)


def _build_causal_model(case: EvaluationCase, graph: Any, equations: Any) -> StructuralCausalModel:
    is_integer = evaluate_counterfactuals(case).constraints.is_integer
    return StructuralCausalModel(case.context.task.background, is_integer, graph, equations)


def _find_interventions(case: EvaluationCase, causal_model: StructuralCausalModel) -> BoolArray:
    """Mark each counterfactual's stated actions, or else all of its changed columns."""
    evaluated = evaluate_counterfactuals(case)
    if not isinstance(case.explanation, Recourse):
        return is_different(evaluated.inputs, evaluated.candidates)
    is_intervened = np.zeros(case.context.task.inputs.shape, dtype=bool)
    for row_index, names in enumerate(case.explanation.actions):
        is_intervened[row_index, [causal_model.get_column_index(name) for name in names]] = True
    return is_intervened[evaluated.row_indices]
