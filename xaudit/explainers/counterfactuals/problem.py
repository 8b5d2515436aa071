"""The goal, constraints, distance and final validation that all counterfactual methods share."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray, select_rows
from xaudit.counterfactuals.constraints import Constraints
from xaudit.counterfactuals.distance import Distance
from xaudit.counterfactuals.goal import Goal, get_desired_indices
from xaudit.data.background import MIN_ANONYMOUS_ROWS
from xaudit.data.table.formatting import format_changes
from xaudit.execution.threads import map_in_threads
from xaudit.explainers.counterfactuals.candidates import Candidates, flatten_rows
from xaudit.explainers.registry import register_explainer
from xaudit.formatting import format_list
from xaudit.models.target import OutputIndexTarget
from xaudit.random_state import create_rng, fork_global_rng
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import get_signature

MAX_REFERENCE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class CounterfactualProblem:
    """A task, with the goal and constraints that its counterfactuals must satisfy.

    Attributes:
        task: The model, the rows to explain and the background.
        inputs: The task's rows, flattened to (row_count, element_count).
        desired_indices: Each row's desired output index, of shape (row_count,).
        goal: The condition on the model's output.
        constraints: The allowed changes.
        distance: The cost of a change.
        constraint_options: The user's arguments to `Constraints`.
        reference_outputs: The goal's outputs for `reference_inputs`, if they are already known.
    """

    task: ExplanationTask
    inputs: FloatArray
    desired_indices: IntArray
    goal: Goal
    constraints: Constraints
    distance: Distance
    constraint_options: Mapping[str, Any]
    reference_outputs: FloatArray | None = None

    @classmethod
    def from_task(
        cls,
        task: ExplanationTask,
        probability: Any = None,
        between: Any = None,
        **constraint_options: Any,
    ) -> CounterfactualProblem:
        """Validate the user's options.

        Args:
            task: The task. Its target is the desired class if the user chose it.
            probability: For a classifier, the desired class's minimum probability.
            between: For a regression, the range `(low, high)` of the output.
            **constraint_options: Arguments of `Constraints`.

        Returns:
            The problem.
        """
        return cls(
            task,
            flatten_rows(task.inputs),
            get_desired_indices(task),
            Goal.from_options(task.model, probability, between),
            Constraints(task.background, **constraint_options),
            Distance(task.background),
            deepcopy(constraint_options),
        )

    @cached_property
    def reference_inputs(self) -> FloatArray:
        """A flattened sample of the background, small enough to predict."""
        background = self.task.background
        indices = create_rng(0, "reference").permutation(len(background))[:MAX_REFERENCE_ROWS]
        return flatten_rows(background.inputs[indices])

    @cached_property
    def is_satisfied(self) -> BoolArray:
        """Whether each row meets the goal and the constraints without a change."""
        is_allowed = ~self.constraints.find_violations(self.inputs, self.inputs).any(axis=1)
        return is_allowed & self.goal.evaluate(self.inputs, self.desired_indices).is_met

    def explain_each_row(self, explain_row: Callable[[int], FloatArray | None]) -> Counterfactuals:
        """Call a library for each row that needs a change.

        Args:
            explain_row: Maps a row index to candidates of shape (count, element_count), or None.

        Returns:
            The explanation, with invalid candidates included and marked.
        """

        def find_candidates(index: int) -> FloatArray | None:
            if self.is_satisfied[index]:
                return self.inputs[[index]]
            with fork_global_rng(self.task.seed):  # a row's draws don't depend on earlier rows
                return explain_row(index)

        return self.build_unfiltered_explanation(
            map_in_threads(find_candidates, range(len(self.inputs)), workers=1)
        )

    def build_unfiltered_explanation(
        self, row_candidates: Sequence[FloatArray | None]
    ) -> Counterfactuals:
        """Build the explanation from a library's results.

        Args:
            row_candidates: For each row, candidates of shape (count, element_count), or None.

        Returns:
            The explanation, with invalid candidates included and marked.
        """
        blocks = [self.inputs[:0] if block is None else block for block in row_candidates]
        row_indices = np.repeat(np.arange(len(blocks)), [len(block) for block in blocks])
        candidates = Candidates(row_indices, np.concatenate(blocks))
        return self.build_explanation(candidates, keep_invalid=True)

    def build_explanation(
        self, candidates: Candidates, keep_invalid: bool = False
    ) -> Counterfactuals:
        """Validate candidates in the form and precision that the user receives.

        Args:
            candidates: Any number per row. The order within a row is preserved.
            keep_invalid: Whether to mark invalid candidates instead of dropping them.

        Returns:
            The explanation. Its values are each feature's mean share of the distance.
        """
        codec = self.task.codec
        row_count = len(self.inputs)
        candidates = candidates.select(np.argsort(candidates.row_indices, kind="stable"))
        # One input row is appended, because a codec can't convert an empty batch.
        padded = np.concatenate([candidates.values, self.inputs[:1]])
        decoded = codec.decode_like(padded.reshape(-1, *codec.feature_mask.feature_ids.shape), None)
        rounded = flatten_rows(codec.encode(decoded, "A counterfactual"))[:-1]
        copies_background = self._find_background_copies(candidates)
        candidates = Candidates(candidates.row_indices, rounded)
        is_met = self.goal.evaluate(rounded, self.desired_indices[candidates.row_indices]).is_met
        violations = self.constraints.find_violations(self.inputs[candidates.row_indices], rounded)
        is_valid = is_met & ~violations.any(axis=1)

        selected = np.flatnonzero(is_valid | keep_invalid)
        row_indices, values = candidates.select(selected)
        inputs = self.inputs[row_indices]
        feature_distances = self.distance.compute_per_feature(inputs, values)
        distances = feature_distances.sum(axis=1)
        changes = format_changes(codec, inputs, values)
        problems = [self._format_problems(is_met[index], violations[index]) for index in selected]
        counts = np.bincount(row_indices, minlength=row_count)
        groups = np.split(np.arange(len(selected)), counts.cumsum()[:-1])
        shares = feature_distances / (distances * counts[row_indices]).clip(1e-300)[:, None]
        importance = np.zeros((row_count, codec.feature_mask.feature_count))
        np.add.at(importance, row_indices, shares)
        task = with_desired_indices(self.task, self.desired_indices)
        return Counterfactuals(
            **vars(task.build_explanation(importance, "importance", reference=task.background)),
            counterfactuals=tuple(
                _reset_index(select_rows(decoded, selected[group])) for group in groups
            ),
            valid=tuple(is_valid[selected[group]] for group in groups),
            problems=tuple(tuple(problems[index] for index in group) for group in groups),
            changes=tuple(tuple(changes[index] for index in group) for group in groups),
            distances=tuple(distances[group] for group in groups),
            probability=self.goal.probability,
            between=self.goal.between,
            constraints=self.constraint_options,
            copies_background=np.isin(
                np.arange(row_count), row_indices[copies_background[selected]]
            ),
        )

    def _find_background_copies(self, candidates: Candidates) -> BoolArray:
        """Mark the candidates that changed to a background row, or to a rare value of one."""
        background = flatten_rows(self.task.background.inputs)
        is_copy = np.zeros(len(candidates.values), dtype=bool)
        for index, (row_index, values) in enumerate(zip(*candidates, strict=True)):
            changed = np.flatnonzero(~_match_values(values, self.inputs[row_index]))
            if changed.size:
                matches = _match_values(background[:, changed], values[changed])
                counts = matches.sum(axis=0)
                is_equal = _match_values(background[matches.all(axis=1)], values).all(axis=1)
                is_copy[index] = (
                    is_equal.any() or ((counts > 0) & (counts < MIN_ANONYMOUS_ROWS)).any()
                )
        return is_copy

    def _format_problems(self, is_met: bool, violations: BoolArray) -> str:
        """Describe why a candidate is invalid; empty if it is valid."""
        problems = [] if is_met else ["misses the goal"]
        if violations.any():
            names = [self.task.codec.element_names[index] for index in np.flatnonzero(violations)]
            problems.append(f"breaks the constraint on {format_list(names)}")
        return " and ".join(problems)


def with_desired_indices(task: ExplanationTask, desired_indices: IntArray) -> ExplanationTask:
    """Return the task with these (row_count,) output indices as its explicit target."""
    return replace(task, target=OutputIndexTarget(desired_indices), has_explicit_target=True)


def register_counterfactual_method[Compute: Callable[..., Explanation]](
    name: str, **traits: Any
) -> Callable[[Compute], Compute]:
    """Register a method whose options include the goal and the constraints.

    Args:
        name: The method's name.
        **traits: Fields of `Explainer`.

    Returns:
        A decorator for `compute(task, ..., **problem_options)`. It replaces `**problem_options` in
        the signature by the options of `CounterfactualProblem.from_task` and `Constraints`.
    """

    def register(compute: Compute) -> Compute:
        problem_parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (CounterfactualProblem.from_task, Constraints)
            for parameter in _get_named_parameters(function)[1:]
        ]
        parameters = [*_get_named_parameters(compute), *problem_parameters]
        compute.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return register_explainer(name, **traits)(compute)

    return register


def _get_named_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a function's parameters, without `**kwargs`."""
    parameters = get_signature(function).parameters.values()
    return [parameter for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]


def _match_values(first: FloatArray, second: FloatArray) -> BoolArray:
    """Compare elementwise in single precision, which some libraries use. NaN equals NaN."""
    with np.errstate(over="ignore"):
        is_equal = first.astype(np.float32) == second.astype(np.float32)
    return is_equal | (np.isnan(first) & np.isnan(second))


def _reset_index(data: Any) -> Any:
    """Number a pandas frame's rows from zero. Other data is returned unchanged."""
    return data.reset_index(drop=True) if isinstance(data, pd.DataFrame) else data
