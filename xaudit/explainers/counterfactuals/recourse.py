"""The minimum-cost intervention in a causal graph (Karimi, Schölkopf and Valera 2020)."""

from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different
from xaudit.counterfactuals.causal_graph import StructuralCausalModel
from xaudit.counterfactuals.constraints import Constraints
from xaudit.explainers.counterfactuals.candidates import Candidates
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
    with_desired_indices,
)
from xaudit.explainers.counterfactuals.search import search_nearest
from xaudit.models.base import DerivedAdapter
from xaudit.results.guarantees import Recourse
from xaudit.tasks.task import ExplanationTask

# The fractions of an intervention to test, because the search stops slightly past the boundary.
INTERVENTION_FRACTIONS = np.linspace(0.98, 1, 401)


@register_counterfactual_method("recourse", kinds=("table",))
def explain_recourse(
    task: ExplanationTask,
    graph: Any = None,
    equations: Any = None,
    actionable: Any = None,
    **problem_options: Any,
) -> Recourse:
    """Search for interventions whose causal effects meet the goal.

    Args:
        task: The rows to explain.
        graph: Maps each effect's column name to the names of its causes.
        equations: Structural equations by effect; see `StructuralCausalModel`.
        actionable: The columns that may be intervened on; by default, all.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`. The
            constraints also apply to the effects.

    Returns:
        At most one counterfactual per row, with its intervened columns and their cost.
    """
    problem = CounterfactualProblem.from_task(task, **problem_options)
    causal_model = StructuralCausalModel(
        task.background, problem.constraints.is_integer, graph, equations
    )
    is_actionable = np.ones(problem.inputs.shape[1], dtype=bool)
    if actionable is not None:  # `Constraints` resolves names, positions and groups to a mask
        is_actionable = Constraints(task.background, immutable=actionable).is_immutable
    task = with_desired_indices(task, problem.desired_indices)
    interventions = problem.inputs.copy()
    results = problem.inputs.copy()
    for index in np.flatnonzero(~problem.is_satisfied):
        model = _InterventionAdapter(problem, causal_model, problem.inputs[index], is_actionable)
        row_task = task.select_rows(slice(index, index + 1), model=model)
        for intervention in search_nearest(row_task, problem_options)[0]:
            shortened = model.shorten_intervention(intervention, problem.desired_indices[index])
            interventions[index] = np.where(is_actionable, shortened, interventions[index])
            results[index] = model.apply_interventions(interventions[index, None])[0]
    explanation = problem.build_explanation(Candidates(np.arange(len(results)), results))
    is_intervened = is_different(interventions, problem.inputs) & explanation.found[:, None]
    column_indices = {
        name: causal_model.get_column_index(name) for name in task.codec.user_element_names or ()
    }
    return Recourse(
        **vars(explanation),
        actions=tuple(
            tuple(name for name, index in column_indices.items() if mask[index])
            for mask in is_intervened
        ),
        costs=np.where(explanation.found, problem.distance(problem.inputs, interventions), np.nan),
    )


class _InterventionAdapter(DerivedAdapter):
    """The model as a function of interventions on one row: the values that differ from `row`."""

    def __init__(
        self,
        problem: CounterfactualProblem,
        causal_model: StructuralCausalModel,
        row: FloatArray,
        is_actionable: BoolArray,
    ) -> None:
        self._problem = problem
        self._causal_model = causal_model
        self._row = row
        self._is_actionable = is_actionable
        self._model = problem.goal.model
        super().__init__(self._model.user_model, self._model)

    def call_model(self, inputs: FloatArray) -> Any:
        return self._model.call_model(self.apply_interventions(inputs))

    def predict_class_indices(self, inputs: FloatArray, outputs: FloatArray) -> IntArray:
        return self._model.predict_class_indices(self.apply_interventions(inputs), outputs)

    def apply_interventions(self, interventions: FloatArray) -> FloatArray:
        """Return the (count, column_count) results; the row itself where they are not allowed."""
        inputs = np.broadcast_to(self._row, interventions.shape)
        is_intervened = is_different(inputs, interventions) & self._is_actionable
        results = self._causal_model.intervene(inputs, interventions, is_intervened)
        violations = self._problem.constraints.find_violations(inputs, results)
        return np.where(violations.any(axis=1, keepdims=True), inputs, results)

    def shorten_intervention(self, intervention: FloatArray, desired_index: int) -> FloatArray:
        """Scale down a (column_count,) intervention's continuous changes while the goal is met."""
        constraints = self._problem.constraints
        is_continuous = ~constraints.is_integer & np.isfinite(self._row)
        is_continuous[[*constraints.levels, *constraints.discrete_values]] = False
        reductions = (1 - INTERVENTION_FRACTIONS[:, None]) * np.nan_to_num(intervention - self._row)
        candidates = np.where(is_continuous, intervention - reductions, intervention)
        results = self.apply_interventions(candidates)
        is_met = self._problem.goal.evaluate(results, desired_index).is_strictly_met
        return candidates[is_met.argmax()] if is_met.any() else intervention
