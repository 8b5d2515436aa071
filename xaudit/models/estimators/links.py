"""Reading an estimator as trees behind a link function, a calibration or a target transform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from xaudit.arrays import FloatArray
from xaudit.models.base import ModelAdapter
from xaudit.models.estimators import libraries, wrappers
from xaudit.models.estimators.output_specs import LOGISTIC_OBJECTIVES
from xaudit.models.estimators.pipelines import (
    MAX_DENSE_COLUMNS,
    build_transform,
    trace_columnwise_steps,
)
from xaudit.models.estimators.predictors import get_predictors
from xaudit.models.estimators.tree_readers import read_tree_ensemble
from xaudit.models.trees.linked import ArrayFunction, LinkedMember, LinkedTrees
from xaudit.results.explanation import OutputScale

LOG_OBJECTIVES = {
    *("poisson", "gamma", "tweedie", "count:poisson", "reg:gamma", "reg:tweedie"),
    *("survival:cox", "survival:aft", "Poisson", "Tweedie"),
}
SIGMOID_OBJECTIVES = {"reg:logistic", "binary:logistic", "cross_entropy", "MultiLogloss"}
MARGIN_SCALES: tuple[OutputScale, ...] = ("margin", "raw", "probability")  # the first on offer


def get_inverse_link(estimator: Any, scale: OutputScale) -> ArrayFunction | None:
    """Return the known function from a final estimator's margins to `scale`, if it is nonlinear."""
    scales = get_predictors(estimator)
    if scale == next(name for name in MARGIN_SCALES if name in scales):
        return None
    objective = libraries.get_objective(estimator).partition(":variance_power")[0]
    if objective in LOG_OBJECTIVES:
        return np.exp
    if objective in SIGMOID_OBJECTIVES:
        return expit
    return _apply_logistic if objective in LOGISTIC_OBJECTIVES else None


def read_linked_trees(
    model: ModelAdapter, steps: list[Any], transformer: Any
) -> LinkedTrees | None:
    """Read a model whose output is a nonlinear function of its trees. The result is unverified.

    Args:
        model: The adapter of a model of tables.
        steps: Its transformers in order, followed by its final estimator, with thresholds and
            target transforms unwrapped.
        transformer: The transformer of its target, or None.

    Returns:
        None for a plain sum of trees, and for any step, wrapper or tree that isn't known.
    """
    scale = model.output_spec.scale
    recipes: list[tuple[list[Any], Callable[[type], ArrayFunction | None]]]
    if wrappers.is_sklearn_instance(steps[-1], "CalibratedClassifierCV"):
        folds = [
            (steps[:-1] + libraries.get_steps(fold.estimator), fold)
            for fold in steps[-1].calibrated_classifiers_
        ]
        recipes = [(steps, partial(wrappers.build_calibration, fold)) for steps, fold in folds]
    elif wrappers.compute_target_scale(transformer) is None or get_inverse_link(steps[-1], scale):
        recipes = [(steps, partial(_build_target_inverse, transformer))]
    else:
        return None
    members = []
    for member_steps, build_postprocess in recipes:
        member = _read_member(model, wrappers.unwrap_thresholds(member_steps), build_postprocess)
        if member is None:
            return None
        members.append(member)
    return LinkedTrees(members, model.output_spec.task == "binary")


def _read_member(
    model: ModelAdapter, steps: list[Any], build_postprocess: Callable[[type], ArrayFunction | None]
) -> LinkedMember | None:
    """Read one estimator after column-wise steps. `build_postprocess` takes its output's dtype."""
    codec = model.codec
    output_spec = model.output_spec
    *transformers, estimator = steps
    step_count, feature_ids = trace_columnwise_steps(transformers, codec.feature_mask.feature_ids)
    is_columnwise = step_count == len(transformers) and len(feature_ids) <= MAX_DENSE_COLUMNS
    predictors = get_predictors(estimator)
    is_standard = libraries.has_standard_predict(estimator) and output_spec.scale in predictors
    if not is_columnwise or not is_standard:
        return None
    transform, to_step_input = build_transform(codec, steps, step_count)

    def to_estimator_input(inputs: FloatArray) -> Any:
        return to_step_input(transform(inputs)) if transformers else codec.decode_for_model(inputs)

    ensemble = read_tree_ensemble(estimator, to_estimator_input, output_spec.output_count)
    if ensemble is None or ensemble.output_count != output_spec.output_count:
        return None
    if not ensemble.leaf_tables:
        return None
    outputs = slice(-1, None) if output_spec.task == "binary" else slice(None)
    probe_inputs = model.config.probe_inputs
    margin_scale = next(name for name in MARGIN_SCALES if name in predictors)
    margins = predictors[margin_scale](to_estimator_input(probe_inputs))
    margins = np.reshape(margins, (len(probe_inputs), -1))
    # The readers leave out the intercept, which each library stores on another scale.
    intercepts = np.median(margins - ensemble.predict(probe_inputs), axis=0)[outputs]
    is_float32 = margins.dtype == np.float32
    postprocess = build_postprocess(np.float32 if is_float32 else np.float64)
    if postprocess is None:
        return None
    inverse_link = get_inverse_link(estimator, output_spec.scale) or np.asarray
    return LinkedMember(
        ensemble.to_matrix,
        feature_ids,
        ensemble.leaf_tables[outputs],
        lambda sums: inverse_link(sums + intercepts),
        postprocess,
        2e-6 * max(1, np.sqrt(len(ensemble.roots)) / 8) if is_float32 else 1e-12,
    )


def _build_target_inverse(transformer: Any, dtype: type) -> ArrayFunction:
    return partial(wrappers.invert_target, transformer)


def _apply_logistic(margins: FloatArray) -> FloatArray:
    return expit(margins) if margins.shape[1] == 1 else softmax(margins, axis=1)
