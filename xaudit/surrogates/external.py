"""Interpretable estimators from other libraries, which receive rows in the user's form."""

from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from xaudit.arrays import FloatArray
from xaudit.interpretable.training_set import TrainingSet
from xaudit.models.output_spec import find_class_indices
from xaudit.optional import import_optional
from xaudit.random_state import create_rng, fork_global_rng
from xaudit.surrogates.base import InterpretableModel

_PROBE_ROW_COUNT = 500


class ExternalModel(InterpretableModel):
    """Fitted clones of an estimator: one for a classification, or one per regression output.

    Args:
        estimator: A scikit-learn estimator, which is not modified.
        training_set: The data to fit the clones to.
    """

    instructions = "xaudit can't write out this estimator's rules."

    def __init__(self, estimator: Any, training_set: TrainingSet) -> None:
        from sklearn.base import clone

        self.training_set = training_set
        target_columns = list(training_set.targets.T)
        if training_set.is_classification and training_set.classes is not None:
            target_columns = [training_set.classes[training_set.targets.argmax(axis=1)]]
        with fork_global_rng(training_set.seed):
            self.estimators = [clone(estimator) for _ in target_columns]
            for cloned, y in zip(self.estimators, target_columns, strict=True):
                cloned.fit(training_set.codec.decode(training_set.inputs), y)

    def predict(self, inputs: FloatArray) -> FloatArray:
        X = self.training_set.codec.decode(inputs)
        classes = self.training_set.classes
        if not self.training_set.is_classification or classes is None:
            outputs = [regressor.predict(X) for regressor in self.estimators]
            return np.column_stack(outputs).astype(float)
        classifier = self.estimators[0]
        one_hot = np.eye(len(classes))
        if hasattr(classifier, "predict_proba"):
            probabilities = classifier.predict_proba(X)
        elif hasattr(classifier, "decision_function"):
            margins = classifier.decision_function(X)
            logits = np.outer(margins, [0, 1]) if margins.ndim == 1 else margins
            probabilities = softmax(logits, axis=1)
        else:
            return one_hot[find_class_indices(classes, np.asarray(classifier.predict(X)))]
        return probabilities @ one_hot[find_class_indices(classes, np.asarray(classifier.classes_))]

    def format_rules(self) -> list[tuple[str, FloatArray]]:
        return []

    @property
    def rule_count(self) -> float:
        from xaudit.models.estimators.libraries import get_steps

        return max(_count_rules(get_steps(estimator)[-1]) for estimator in self.estimators)

    @cached_property
    def column_indices(self) -> set[int]:
        """The indices of the columns whose permutation changes an output."""
        rng = create_rng(self.training_set.seed, "columns used")
        inputs = rng.choice(self.training_set.inputs, _PROBE_ROW_COUNT)
        permuted_inputs = rng.permutation(inputs)
        outputs = self.predict(inputs)
        return {
            column_index
            for column_index, is_permuted in enumerate(np.eye(inputs.shape[1], dtype=bool))
            if (self.predict(np.where(is_permuted, permuted_inputs, inputs)) != outputs).any()
        }


def fit_ebm(training_set: TrainingSet, max_interactions: int) -> ExternalModel:
    """Fit interpret's Explainable Boosting Machine, without interactions if it is multiclass."""
    glassbox = import_optional("interpret.glassbox", "challengers")
    estimator_class = glassbox.ExplainableBoostingRegressor
    if training_set.is_classification:
        estimator_class = glassbox.ExplainableBoostingClassifier
    is_multiclass = training_set.is_classification and training_set.targets.shape[1] > 2
    estimator = estimator_class(
        interactions=0 if is_multiclass else max_interactions,
        outer_bags=2,
        max_rounds=1000,
        n_jobs=1,
        random_state=training_set.seed,
    )
    return ExternalModel(estimator, training_set)


def _count_rules(estimator: Any) -> float:
    """Count a fitted estimator's leaves, rules, terms or nonzero coefficients; NaN if unknown."""
    if hasattr(estimator, "get_n_leaves"):
        return int(estimator.get_n_leaves())
    if hasattr(estimator, "complexity_"):  # imodels
        return float(estimator.complexity_)
    if hasattr(estimator, "term_features_"):  # interpret
        return len(estimator.term_features_)
    if hasattr(estimator, "coef_"):
        return int(np.atleast_2d(estimator.coef_).any(axis=0).sum())
    return np.nan
