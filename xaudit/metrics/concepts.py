"""Metrics of concepts and neurons, which are removed inside the network."""

from typing import Any, cast

import numpy as np

from xaudit.arrays import FloatArray, safe_divide, subsample_rows
from xaudit.errors import NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.layer_context import get_directions, get_layer_cases
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.order_search import compute_best_gap
from xaudit.evaluation.similarity import compute_relative_change
from xaudit.games.layer import build_layer_accessor
from xaudit.metrics.registry import metric
from xaudit.random_state import fork_global_rng
from xaudit.results.concepts import ConceptExplanation

_FOLD_COUNT = 5


def _compute_mean_best_gap(case: EvaluationCase) -> FloatArray:
    gaps = [
        compute_best_gap(layer.context, layer.meaning, layer.context.resolve_scheme(layer.meaning))
        for layer in get_layer_cases(case).values()
    ]
    return np.mean(gaps, axis=0)


@metric(
    "fidelity",
    "higher",
    name="removal_share",
    is_default=True,
    explains=("concept", "neuron"),
    relative_to=_compute_mean_best_gap,
)
def compute_removal_share(case: EvaluationCase) -> FloatArray:
    """The deletion gap of concepts or neurons in their layer; a greedy search scores 1."""
    return np.mean([layer.get_gaps() for layer in get_layer_cases(case).values()], axis=0)


@metric(
    "fidelity",
    "higher",
    name="concept_completeness",
    bounds=(-np.inf, 1),
    is_default=True,
    explains=("concept",),
    is_row_separable=False,
)
def compute_concept_completeness(case: EvaluationCase) -> FloatArray:
    """How well the concepts alone predict the model's decisions: 0 at chance, 1 if perfectly.

    This is the score of Yeh et al. (2020), with the model's predictions as the labels.
    """
    from sklearn.model_selection import KFold, cross_val_predict
    from sklearn.svm import SVC, SVR

    task = case.context.task
    stacked = _concatenate_padded(task.inputs, subsample_rows(task.background.inputs))
    # A row that is also in the background must not be in both the training and the test fold.
    _, first_indices, inverse = np.unique(stacked, axis=0, return_index=True, return_inverse=True)
    inputs = stacked[first_indices]
    row_indices = inverse.ravel()[: len(task.inputs)]
    projections = _standardize_columns(_project_on_concepts(case, inputs))
    outputs = task.model.predict(inputs)
    folds = KFold(_FOLD_COUNT, shuffle=True, random_state=0)
    if task.output_spec.is_regression:
        expected = _standardize_columns(outputs)[:, 0]
        with fork_global_rng(0):  # libsvm draws its seed from numpy's global generator.
            residuals = cross_val_predict(SVR(C=10), projections, expected, cv=folds) - expected
        return 1 - residuals[row_indices] ** 2
    classes = task.model.predict_class_indices(inputs, outputs)
    class_counts = np.bincount(classes)
    if class_counts.max() > len(inputs) - 2 * _FOLD_COUNT:
        raise NotApplicableError(
            f"The model predicts one class for {class_counts.max()} of {len(inputs)} rows, but at "
            f"least {2 * _FOLD_COUNT} must have another. Pass a more varied background."
        )
    classifier = SVC(C=10, class_weight="balanced", random_state=0)
    is_correct = cross_val_predict(classifier, projections, classes, cv=folds) == classes
    chance = 1 / np.count_nonzero(class_counts)
    return (is_correct[row_indices] - chance) / (1 - chance)


@metric(
    "stability",
    "lower",
    name="example_change",
    bounds=(0, 2**0.5),
    cost="explains again",
    explains=("concept",),
    is_default=True,
    pooled=True,
)
def compute_example_change(case: EvaluationCase) -> FloatArray:
    """The change under resampled concept examples: 0 for none, about 1 for unrelated values."""
    return compute_relative_change(case.values, _explain_with_resampled_examples(case))


@memoize
def _explain_with_resampled_examples(case: EvaluationCase) -> FloatArray:
    explainer: Any = case.explainer
    if "bootstrap" not in explainer.option_names:
        raise NotApplicableError("The method has no bootstrap option for its concepts' examples.")
    explainer = explainer.with_options(bootstrap=True)
    bootstrap_case = EvaluationCase(case.explanation, case.context, explainer)
    bootstrap_case.pool_ids = case.context.get_pool_ids()
    return bootstrap_case.explain_with_new_seed()


def _project_on_concepts(case: EvaluationCase, inputs: FloatArray) -> FloatArray:
    """Project activations on every concept's direction; shape (len(inputs), feature_count)."""
    explanation = cast(ConceptExplanation, case.explanation)
    layers = build_layer_accessor(case.context.task.model, explanation.layers, explanation.is_flat)
    activations = layers.compute_activations(inputs)
    return np.hstack(
        [activations[name] @ get_directions(explanation, name).T for name in layers.names]
    )


def _concatenate_padded(*batches: FloatArray) -> FloatArray:
    """Concatenate batches of inputs, padding the last axis because texts differ in width."""
    width = max(batch.shape[-1] for batch in batches)
    leading_padding = [(0, 0)] * (batches[0].ndim - 1)
    return np.concatenate(
        [np.pad(batch, [*leading_padding, (0, width - batch.shape[-1])]) for batch in batches]
    )


def _standardize_columns(values: FloatArray) -> FloatArray:
    return safe_divide(values - values.mean(axis=0), values.std(axis=0), 0)
