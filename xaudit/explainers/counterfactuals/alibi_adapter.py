"""alibi: its gradient searches as a named method, wrapped explainers, and precomputed results."""

import io
from collections.abc import Mapping
from contextlib import redirect_stderr
from typing import Any

import numpy as np
from scipy.special import expit

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.explainers.counterfactuals import anchor_adapter
from xaudit.explainers.counterfactuals.candidates import flatten_rows
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
    with_desired_indices,
)
from xaudit.optional import import_optional
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error

ALGORITHM_CLASS_NAMES = {"proto": "CounterfactualProto", "wachter": "Counterfactual", "cem": "CEM"}
RL_CLASS_NAMES = ("CounterfactualRL", "CounterfactualRLTabular")
MIN_GRADIENT_STEP = 0.1  # of finite differences, in median absolute deviations


@register_counterfactual_method("alibi", kinds=("table",), is_external=True)
def explain_alibi(
    task: ExplanationTask,
    algorithm: str = "proto",
    settings: Mapping[str, Any] | None = None,
    **problem_options: Any,
) -> Counterfactuals:
    """Run one of alibi's gradient searches, with numerical gradients.

    Args:
        task: The rows to explain, with a classifier.
        algorithm: "proto", "wachter" or "cem".
        settings: Arguments of the alibi explainer's constructor.
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        At most one counterfactual per row, marked if invalid.
    """
    if algorithm not in ALGORITHM_CLASS_NAMES:
        raise build_unknown_error("algorithm", algorithm, ALGORITHM_CLASS_NAMES)
    explainers = import_optional("alibi.explainers", "alibi")
    tf = import_optional("tensorflow", "alibi")
    task.output_spec.check_single_target("alibi")
    if task.output_spec.is_regression:
        raise InputError(
            "alibi's searches need a classifier, but the model is a regression. Use "
            "'counterfactual'."
        )
    problem = CounterfactualProblem.from_task(task, **problem_options)
    reference_inputs = problem.reference_inputs
    # Threads and graph rewrites reorder sums between runs, and the search amplifies the rounding.
    session_config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=1, inter_op_parallelism_threads=-1
    )
    session_config.graph_options.rewrite_options.disable_meta_optimizer = True

    def explain_row(row_index: int) -> FloatArray | None:
        classifier = _RowClassifier(problem, row_index)
        if not classifier.is_free.any():
            return None
        # A separate graph avoids disable_v2_behavior(), which affects the whole process.
        with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config) as session:
            defaults = classifier.build_settings(algorithm, reference_inputs)
            options = {**defaults, **(settings or {}), "sess": session}
            explainer_class = getattr(explainers, ALGORITHM_CLASS_NAMES[algorithm])
            explainer = explainer_class(classifier.predict_proba, **options)
            if algorithm == "proto":
                explainer.fit(classifier.to_offsets(reference_inputs))
            result = explainer.explain(classifier.to_offsets(problem.inputs[[row_index]]))
            offsets = _extract_counterfactuals(result)
        return None if offsets is None else classifier.to_inputs(offsets)

    return problem.explain_each_row(explain_row)


class _RowClassifier:
    """One row's goal as a binary classifier of scaled offsets from its mutable numbers.

    Integers are rounded inside `predict_proba`, so alibi tests the values that are returned.
    """

    def __init__(self, problem: CounterfactualProblem, row_index: int) -> None:
        self._problem = problem
        self._row = problem.inputs[row_index]
        self._desired_index = problem.desired_indices[row_index]
        self._bounds = problem.constraints.compute_bounds(self._row)
        self.is_free = ~problem.distance.is_category & (self._bounds[0] < self._bounds[1])
        self._scales = problem.distance.scales[self.is_free]

    def to_offsets(self, inputs: FloatArray) -> FloatArray:
        """Convert one or more encoded rows to offsets of shape (row_count, free_count)."""
        return np.nan_to_num((np.atleast_2d(inputs) - self._row)[:, self.is_free] / self._scales)

    def to_inputs(self, offsets: FloatArray) -> FloatArray:
        """Convert offsets to (row_count, column_count) rows, projected onto the constraints."""
        inputs = np.tile(self._row, (len(offsets), 1))
        candidates = inputs.copy()
        candidates[:, self.is_free] += offsets * self._scales
        return self._problem.constraints.project(inputs, candidates)

    def predict_proba(self, offsets: FloatArray) -> FloatArray:
        """Return (row_count, 2) probabilities, where class 1 meets the goal."""
        margins = self._problem.goal.evaluate(self.to_inputs(offsets), self._desired_index).margin
        probabilities = expit(margins)
        return np.column_stack([1 - probabilities, probabilities])

    def build_settings(self, algorithm: str, reference_inputs: FloatArray) -> dict[str, Any]:
        """Build the default arguments of the constructor of `algorithm`."""
        is_integer = self._problem.constraints.is_integer[self.is_free]
        # A step of over one half changes a rounded integer.
        integer_steps = np.where(is_integer, 0.51 / self._scales, 0)
        gradient_steps = np.maximum(MIN_GRADIENT_STEP, integer_steps)[None]
        bounds = tuple(self.to_offsets(bound).astype(np.float32) for bound in self._bounds)
        settings = {"shape": gradient_steps.shape, "feature_range": bounds}
        if algorithm == "wachter":
            goal_settings = {"target_class": 1, "target_proba": 0.76, "tol": 0.25}
            return {**settings, "eps": gradient_steps, **goal_settings}
        settings["eps"] = (1e-3, gradient_steps)
        if algorithm == "cem":
            # A pertinent negative only moves away from `no_info_val`. At the row's offset of
            # zero, every direction does.
            return settings | {"mode": "PN", "no_info_val": 0.0}
        # alibi fails to build the prototypes of a class with too few rows.
        class_indices = self.predict_proba(self.to_offsets(reference_inputs)).argmax(axis=1)
        has_both_classes = np.bincount(class_indices, minlength=2).min() > 1
        return settings | ({"use_kdtree": True, "theta": 10.0} if has_both_classes else {})


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Run a user's alibi explainer.

    Args:
        explainer: A fitted counterfactual explainer, or an `AnchorTabular`.
        task: The rows to explain.
        options: Arguments of its `explain` method.

    Returns:
        Counterfactuals, with invalid ones marked, or rules.
    """
    name = _get_explainer_name(explainer)
    task.codec.check_numeric("A wrapped alibi explainer")
    if name == "AnchorTabular":
        return anchor_adapter.run_anchor_explainer(explainer, task, options)
    if name == "Counterfactual" and not isinstance(explainer.target_class, str):
        task = with_desired_indices(task, np.full(len(task.inputs), explainer.target_class))
    immutable = _get_immutable_names(explainer, task)
    problem = CounterfactualProblem.from_task(task, immutable=immutable)

    def explain_row(row_index: int) -> FloatArray | None:
        defaults: dict[str, Any] = {}
        if name == "CounterfactualProto":
            defaults["target_class"] = [int(problem.desired_indices[row_index])]
        if name in RL_CLASS_NAMES:
            defaults["Y_t"] = problem.desired_indices[[row_index]]
        if name == "CounterfactualRLTabular":
            defaults["C"] = []
        with redirect_stderr(io.StringIO()):  # alibi prints a progress bar for each call
            result = explainer.explain(task.inputs[[row_index]], **{**defaults, **options})
        return _extract_counterfactuals(result)

    return problem.explain_each_row(explain_row)


def convert_result(result: Any, task: ExplanationTask) -> Explanation:
    """Convert precomputed alibi results.

    Args:
        result: An alibi `Explanation`, or a list of them, for the task's rows in order.
        task: The rows that were explained.

    Returns:
        Counterfactuals, with invalid ones marked, or rules.
    """
    results = list(result) if isinstance(result, list | tuple) else [result]
    name = _get_explainer_name(results[0])
    task.codec.check_numeric("A precomputed alibi result")
    if name == "AnchorTabular":
        return anchor_adapter.convert_anchors(results, task)
    row_candidates = [_extract_counterfactuals(item) for item in results]
    if name in RL_CLASS_NAMES:
        desired_indices = np.concatenate([item.data["target"].ravel() for item in results])
        if len(row_candidates[0]) == len(results[0].data["orig"]["X"]):  # one per row of a batch
            row_candidates = [row[None] for batch in row_candidates for row in batch]
        task = with_desired_indices(task, desired_indices[: len(task.inputs)])
    if len(row_candidates) != len(task.inputs):
        raise InputError(
            f"There are {len(row_candidates)} alibi results, but X has {len(task.inputs)} rows. "
            "Pass one result per row of X."
        )
    return CounterfactualProblem.from_task(task).build_unfiltered_explanation(row_candidates)


def _get_explainer_name(explainer_or_result: Any) -> str:
    """Return the alibi explainer's class name, or raise an `InputError` if it is unsupported."""
    metadata = explainer_or_result.meta
    name = metadata["name"]
    supported_names = [*ALGORITHM_CLASS_NAMES.values(), *RL_CLASS_NAMES, "AnchorTabular"]
    if name not in supported_names:
        raise build_unknown_error("alibi explainer", name, supported_names)
    if name == "CEM" and metadata["params"]["mode"] != "PN":
        raise InputError(
            f"CEM has mode={metadata['params']['mode']!r}, but a pertinent positive isn't a "
            "counterfactual. Build it with mode='PN'."
        )
    return name


def _get_immutable_names(explainer: Any, task: ExplanationTask) -> list[Any]:
    """Return the task's names for the explainer's immutable features, matched by position."""
    params = getattr(explainer, "params", {})
    indices = [params["feature_names"].index(name) for name in params.get("immutable_features", ())]
    return [task.codec.element_names[index] for index in indices]


def _extract_counterfactuals(result: Any) -> Any:
    """Return a result's (count, element_count) counterfactuals, or None if it has none."""
    values = result.data["PN"] if "PN" in result.data else (result.data["cf"] or {}).get("X")
    return None if values is None or not len(values) else flatten_rows(np.asarray(values))
