"""A search that avoids the fixed cost of each call of a pipeline or a scikit-learn forest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem
from xaudit.explainers.counterfactuals.tabulation import TabulatedTransform, find_covering_rows
from xaudit.models.base import PreprocessingSplit
from xaudit.models.capabilities import find_tree_ensemble
from xaudit.models.verification import MIN_MIXTURE_COUNT, VerificationSet

MAX_ROW_COUNT = 16  # with more rows, the batches are large enough to hide a forest's fixed cost


def build_fast_problem(problem: CounterfactualProblem) -> CounterfactualProblem | None:
    """Return the problem with a goal on lookup tables or trees, if they reproduce the model."""
    model = problem.goal.model
    split = model.preprocessing_split
    precise_transform = split.precise_transform if model.codec.feature_mask.is_identity else None
    predict_by_trees = _find_tree_predictor(problem)
    if precise_transform is None and predict_by_trees is None:
        return None
    verification_set, reference_outputs = _build_verification_set(problem)
    transform = split.transform
    if precise_transform is not None and split.feature_ids is not None:
        try:
            transform = TabulatedTransform(
                precise_transform, verification_set.inputs, split.feature_ids
            )
        except TypeError, ValueError:  # the transformed inputs are not numeric
            return None
    predict_transformed = predict_by_trees or split.predict

    def predict_outputs(inputs: FloatArray) -> FloatArray:
        return predict_transformed(transform(inputs))

    if verification_set.transform_by_split(PreprocessingSplit(np.asarray, predict_outputs)) is None:
        return None
    goal = replace(problem.goal, predict_outputs=predict_outputs)
    return replace(problem, goal=goal, reference_outputs=reference_outputs)


def _build_verification_set(problem: CounterfactualProblem) -> tuple[VerificationSet, FloatArray]:
    """Return the rows to verify and tabulate, and the reference rows' outputs, from one call."""
    background_inputs = problem.task.background.inputs
    reference_inputs = problem.reference_inputs
    covering_inputs = background_inputs[find_covering_rows(background_inputs)]
    baselines = np.concatenate([covering_inputs, reference_inputs[:MIN_MIXTURE_COUNT]])
    reference_outputs = np.empty((len(reference_inputs), problem.task.output_spec.output_count))

    def predict_all(mixtures: FloatArray) -> FloatArray:
        inputs = np.concatenate([reference_inputs, problem.inputs, baselines, mixtures])
        outputs = problem.goal.predict(inputs)
        reference_outputs[:] = outputs[: len(reference_inputs)]
        return outputs[len(reference_inputs) :]

    verification_set = VerificationSet(problem.goal.model, problem.inputs, baselines, predict_all)
    return verification_set, reference_outputs


def _find_tree_predictor(
    problem: CounterfactualProblem,
) -> Callable[[FloatArray], FloatArray] | None:
    """Return the traversal of a forest's trees, which takes transformed inputs.

    Only the default goal of a classifier qualifies. It has a margin above rounding errors, whereas
    a range or a probability may be met exactly.
    """
    goal = problem.goal
    output_spec = goal.model.output_spec
    is_default_goal = goal.between is None and goal.probability is None
    is_forest_output = output_spec.is_probability and not output_spec.is_multi_target
    if not is_default_goal or not is_forest_output or len(problem.inputs) > MAX_ROW_COUNT:
        return None
    ensemble = find_tree_ensemble(goal.model, is_probed=False)
    return None if ensemble is None else ensemble.predict
