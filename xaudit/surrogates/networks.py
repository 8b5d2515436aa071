"""Networks from `xaudit.interpretable`, trained on the linear terms and written out as term sums.

Each fitted model predicts from its terms, not from the network, so its rule table is exact.
"""

from typing import Any

import numpy as np

from xaudit import interpretable
from xaudit.arrays import FloatArray
from xaudit.interpretable.conditions import Rule, round_within
from xaudit.interpretable.training_set import TrainingSet
from xaudit.optional import import_optional
from xaudit.surrogates.additive import build_linear_terms, build_shape_functions, build_spline
from xaudit.surrogates.network_terms import HiddenUnit, VaryingTerm
from xaudit.surrogates.selection import select_terms
from xaudit.surrogates.terms import EPSILON, Indicators, Term, TermSum

_STEPS_PER_SQRT_ROW_COUNT = 8
_MIN_KNOT_COUNT = 8
_MAX_HIDDEN_UNITS = 8
_MIN_WEIGHT_RATIO = 0.05  # to the largest standardized weight of the same hidden unit
_SYMBOL_INSTRUCTIONS = (
    "A condition in brackets is 1 if the row meets it, and otherwise 0. A missing number counts "
    "as the median."
)


class _NetworkFit:
    """A network estimator that is trained on the linear terms of the most important columns.

    Attributes:
        terms: The linear terms that vary; none if the targets are constant.
        design: Their values, of shape (row_count, len(terms)).
        estimator: The fitted estimator, if there are any terms.
    """

    def __init__(
        self, training_set: TrainingSet, max_columns: int, model_name: str, **parameters: Any
    ) -> None:
        import_optional("torch", "torch")
        self.training_set = training_set
        inputs = training_set.inputs
        targets = training_set.targets
        terms = build_linear_terms(training_set, training_set.screen_columns(max_columns))
        self.terms = [term for term in terms if np.ptp(term.compute_basis(inputs))]
        if not self.terms or not np.ptp(targets, axis=0).any():
            self.terms = []
            return
        self.design = np.hstack([term.compute_basis(inputs) for term in self.terms])
        task_name = "Classifier" if training_set.is_classification else "Regressor"
        self.estimator = getattr(interpretable, model_name + task_name)(
            max_iter=int(_STEPS_PER_SQRT_ROW_COUNT * len(inputs) ** 0.5),
            n_iter_no_change=100,
            random_state=training_set.seed,
            **parameters,
        )
        y = targets.argmax(axis=1) if training_set.is_classification else targets
        self.estimator.fit(self.design, y)

    def distill_terms(self, terms: list[Term]) -> TermSum:
        """Fit the weights of `terms` to the network's logits or predictions, by least squares."""
        targets = self.training_set.targets
        if not self.training_set.is_classification:
            totals = self.estimator.predict(self.design).reshape(targets.shape)
            return TermSum(self.training_set, terms, totals)
        logits = self.estimator.decision_function(self.design)
        totals = np.full(targets.shape, np.log(EPSILON))  # a fold may lack a class
        totals[:, self.estimator.classes_] = (
            np.outer(logits, [0, 1]) if logits.ndim == 1 else logits
        )
        return TermSum(self.training_set, terms, totals)


class _HiddenUnitSum(TermSum):
    """A sum of hidden units, each of which counts as many terms as it has inputs."""

    def __init__(self, training_set: TrainingSet, units: list[HiddenUnit]) -> None:
        super().__init__(training_set, units)
        self.instructions += f" {_SYMBOL_INSTRUCTIONS}"
        self.weight_count = sum(len(unit.weights) for unit in units)

    @property
    def rule_count(self) -> int:
        return max(self.weight_count, 1)


def fit_neural_additive(training_set: TrainingSet, max_columns: int) -> TermSum:
    """Train a neural additive model, and tabulate each column's shape function."""
    fit = _NetworkFit(training_set, max_columns, "NeuralAdditive", learning_rate=0.03)
    if not fit.terms:
        return TermSum(training_set, [])
    column_indices = sorted({index for term in fit.terms for index in term.column_indices})
    return fit.distill_terms(build_shape_functions(training_set, column_indices, _MIN_KNOT_COUNT))


def fit_varying_coefficient(training_set: TrainingSet, max_columns: int) -> TermSum:
    """Train a varying-coefficient model, and tabulate each coefficient by its effect modifier."""
    fit = _NetworkFit(training_set, max_columns, "VaryingCoefficient", learning_rate=0.03)
    if not fit.terms:
        return TermSum(training_set, [])
    terms: list[Term] = []
    for index, term in enumerate(fit.terms):
        modifier = fit.terms[fit.estimator.modifier_indices_[index]]
        if isinstance(modifier, Indicators) and modifier is term:
            terms.append(term)  # a constant coefficient, since the indicator is 0 or 1
            continue
        if isinstance(modifier, Indicators):
            modifier = Indicators((Rule(), *modifier.rules))
        else:
            (column_index,) = modifier.column_indices
            modifier = build_spline(training_set, column_index, _MIN_KNOT_COUNT)
        values = fit.design[:, index]
        terms.append(VaryingTerm(term, round_within(values.mean(), values.std() / 100), modifier))
    model = fit.distill_terms(terms)
    model.instructions += (
        " Text before a colon says where a line applies; interpolate between the 'at' lines that "
        f"have the same factor after it. {_SYMBOL_INSTRUCTIONS}"
    )
    return model


def fit_sparse_input_network(training_set: TrainingSet, max_columns: int) -> TermSum:
    """Train a sparse-input network, then select among its hidden units and refit their weights."""
    fit = _NetworkFit(training_set, max_columns, "SparseInput", learning_rate=0.1)
    units = []
    if fit.terms:
        layer = fit.estimator.network_.first_layer
        for weights, bias in zip(layer.weight.numpy().T, layer.bias.numpy()[0], strict=True):
            if weights.any():
                units.append(_build_hidden_unit(fit, weights, bias))
    return _HiddenUnitSum(training_set, select_terms(training_set, units, _MAX_HIDDEN_UNITS))


def _build_hidden_unit(
    fit: _NetworkFit, standardized_weights: FloatArray, bias: float
) -> HiddenUnit:
    """Convert a unit to the columns' own scale, with rounded numbers and no negligible weights."""
    magnitudes = np.abs(standardized_weights)
    indices = np.flatnonzero(magnitudes >= _MIN_WEIGHT_RATIO * magnitudes.max())
    # A ReLU's scale is arbitrary, and that of a nearly pruned unit is too small to print.
    weights = (standardized_weights / magnitudes.max() / fit.estimator.input_scale_)[indices]
    weights = np.array([round_within(weight, abs(weight) / 200) for weight in weights])
    bias = bias / magnitudes.max() - fit.estimator.input_mean_[indices] @ weights
    linear_terms = tuple(fit.terms[index] for index in indices)
    return HiddenUnit(linear_terms, weights, round(float(bias), 2))
