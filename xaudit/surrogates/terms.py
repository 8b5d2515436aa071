"""Models that are weighted sums of terms, and the types of terms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
from scipy.special import softmax

from xaudit.arrays import FloatArray
from xaudit.data.table.codec import TableCodec
from xaudit.interpretable.conditions import Rule, format_threshold
from xaudit.interpretable.training_set import TrainingSet, impute_missing
from xaudit.surrogates.base import InterpretableModel

EPSILON = 1e-12
_MAX_EXPONENT = 100
_MIN_UNSCALED_RANGE = 0.5  # the penalty would remove a narrower basis unless it is standardized

# By name: the function, clipped to stay finite outside its domain, and its format string.
FUNCTIONS: dict[str, tuple[Callable[[FloatArray], FloatArray], str]] = {
    "identity": (np.asarray, "{}"),
    "square": (np.square, "{}²"),
    "cube": (lambda x: x**3, "{}³"),
    "Abs": (np.abs, "|{}|"),
    "sqrt": (lambda x: np.sqrt(x.clip(min=0)), "sqrt({})"),
    "log": (lambda x: np.log(x.clip(min=EPSILON)), "log({})"),
    "inverse": (lambda x: 1 / x.clip(min=EPSILON), "1/{}"),
    "exp": (lambda x: np.exp(x.clip(max=_MAX_EXPONENT)), "exp({})"),
    "sin": (np.sin, "sin({})"),
    "cos": (np.cos, "cos({})"),
    "tanh": (np.tanh, "tanh({})"),
}


class Term(Protocol):
    """One or more basis functions that are selected together and count as one term."""

    @property
    def column_indices(self) -> set[int]:
        """The indices of the columns that the term uses."""

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        """Evaluate the basis functions.

        Args:
            inputs: Encoded rows, of shape (row_count, column_count).

        Returns:
            Values of shape (row_count, basis_count).
        """

    def format_basis(self, codec: TableCodec) -> list[str]:
        """Return each basis function's text for the rule table."""


@dataclass(frozen=True)
class Indicators:
    """One basis function per rule: 1 if a row matches it, else 0."""

    rules: tuple[Rule, ...]

    @property
    def column_indices(self) -> set[int]:
        return {index for rule in self.rules for index in rule.column_indices}

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        return np.array([rule.match_rows(inputs) for rule in self.rules], dtype=float).T

    def format_basis(self, codec: TableCodec) -> list[str]:
        return [rule.format_text(codec) for rule in self.rules]


@dataclass(frozen=True, eq=False)
class LinearSpline:
    """A function of one column that is linear between knots and constant beyond them."""

    column_index: int
    knots: FloatArray
    fill_value: float

    @property
    def column_indices(self) -> set[int]:
        return {self.column_index}

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        values = impute_missing(inputs[:, self.column_index], self.fill_value)
        knot_indices = np.arange(len(self.knots))
        fractional_indices = np.interp(values, self.knots, knot_indices)
        return (1 - np.abs(fractional_indices[:, None] - knot_indices)).clip(min=0)

    def format_basis(self, codec: TableCodec) -> list[str]:
        column = codec.columns[self.column_index]
        return [f"{column.name} at {format_threshold(column, knot)}" for knot in self.knots]


@dataclass(frozen=True)
class Factor:
    """`function(rate * column)`.

    Attributes:
        column_index: A numeric or date column.
        fill_value: The value that replaces a missing one.
        function: A key of `FUNCTIONS`.
        rate: The multiplier of the column.
    """

    column_index: int
    fill_value: float
    function: str = "identity"
    rate: float = 1

    def compute_values(self, inputs: FloatArray) -> FloatArray:
        """Return the factor's value for each encoded row, of shape (row_count,)."""
        function, _ = FUNCTIONS[self.function]
        return function(self.rate * impute_missing(inputs[:, self.column_index], self.fill_value))

    def format_symbol(self, codec: TableCodec) -> str:
        """Return the column's symbol in a formula."""
        column = codec.columns[self.column_index]
        return f"days({column.name})" if column.kind == "date" else str(column.name)

    def format_text(self, codec: TableCodec) -> str:
        """Format the factor, as in "sin(3·age)"."""
        _, template = FUNCTIONS[self.function]
        rate_prefix = {1.0: "", -1.0: "-"}.get(self.rate, f"{self.rate:.6g}·")
        return template.format(rate_prefix + self.format_symbol(codec))


@dataclass(frozen=True)
class Product:
    """One basis function: the product of one or more factors."""

    factors: tuple[Factor, ...]

    @property
    def column_indices(self) -> set[int]:
        return {factor.column_index for factor in self.factors}

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        return np.prod([factor.compute_values(inputs) for factor in self.factors], axis=0)[:, None]

    def format_basis(self, codec: TableCodec) -> list[str]:
        return ["× " + " × ".join(factor.format_text(codec) for factor in self.factors)]


class TermSum(InterpretableModel):
    """A weighted sum of terms, fitted by logistic regression or by ridge regression.

    Args:
        training_set: The data to fit the weights to.
        terms: The terms, other than the intercept.
        totals: Logits or predictions of shape (row_count, output_count). If given, the weights are
            fitted to these, by ridge regression, in place of the targets.

    Attributes:
        weights: Shape (1 + basis_count, output_count), with the intercepts first.
    """

    def __init__(
        self, training_set: TrainingSet, terms: Sequence[Term], totals: FloatArray | None = None
    ) -> None:
        self.codec = training_set.codec
        self.terms = list(terms)
        self.is_classification = training_set.is_classification
        self.instructions = _format_instructions(self.terms, self.is_classification)
        design = self._build_design_matrix(training_set.inputs)
        # Splines and grids have many weights, which are regularized on their bases' [0, 1] scale.
        is_regularized = design.shape[1] > len(self.terms) + 1
        means = design.mean(axis=0)
        stds = design.std(axis=0)
        is_in_unit_interval = ((design >= 0) & (design <= 1)).all(axis=0)
        ranges = np.ptp(design, axis=0)
        is_unscaled = (is_in_unit_interval & (ranges > _MIN_UNSCALED_RANGE)) | (stds == 0)
        scales = np.where(is_unscaled, 1, stds)
        if totals is not None:
            training_set = replace(training_set, targets=totals, is_classification=False)
        weights, intercepts = _fit_weights(training_set, (design - means) / scales, is_regularized)
        self.weights = weights / scales[:, None]
        self.weights[0] = intercepts - means[1:] @ self.weights[1:]

    def predict(self, inputs: FloatArray) -> FloatArray:
        totals = self._build_design_matrix(inputs) @ self.weights
        return softmax(totals, axis=1) if self.is_classification else totals

    def format_rules(self) -> list[tuple[str, FloatArray]]:
        texts = [text for term in self.terms for text in term.format_basis(self.codec)]
        return list(zip(["any row", *texts], self.weights, strict=True))

    @property
    def rule_count(self) -> int:
        return max(len(self.terms), 1)

    @property
    def column_indices(self) -> set[int]:
        return {index for term in self.terms for index in term.column_indices}

    def _build_design_matrix(self, inputs: FloatArray) -> FloatArray:
        """Return a column of ones and the terms' bases, of shape (row_count, 1 + basis_count)."""
        bases = [term.compute_basis(inputs) for term in self.terms]
        return np.hstack([np.ones((len(inputs), 1)), *bases])


def _fit_weights(
    training_set: TrainingSet, design: FloatArray, is_regularized: bool
) -> tuple[FloatArray, FloatArray]:
    """Return weights of shape (design.shape[1], output_count), and each output's intercept."""
    from sklearn.linear_model import LogisticRegression, Ridge

    targets = training_set.targets
    if not training_set.is_classification:
        ridge = Ridge(alpha=0.1 if is_regularized else 1e-8, solver="svd").fit(design, targets)
        return ridge.coef_.reshape(-1, design.shape[1]).T, ridge.intercept_
    class_indices = targets.argmax(axis=1)
    present_classes = np.unique(class_indices)
    weights = np.zeros((design.shape[1], targets.shape[1]))
    intercepts = np.full(targets.shape[1], np.log(EPSILON))
    intercepts[present_classes] = 0
    if len(present_classes) > 1:
        classifier = LogisticRegression(alpha=1.0 if is_regularized else 0.1, max_iter=1000)
        classifier.fit(design, class_indices)
        # A binary model has weights only for its second class; the first one's logit stays 0.
        fitted_classes = present_classes[-len(classifier.coef_) :]
        weights[:, fitted_classes] = classifier.coef_.T
        intercepts[fitted_classes] = classifier.intercept_
    return weights, intercepts


def _format_instructions(terms: Sequence[Term], is_classification: bool) -> str:
    """Describe how to compute an output from the rule table of these terms."""
    term_types = {type(term) for term in terms}
    sentences = {
        "Add the numbers of the lines that a row meets.": True,
        "On a line with ×, multiply first.": bool(term_types - {Indicators, LinearSpline}),
        "Between two 'at' lines of a column, interpolate.": LinearSpline in term_types,
        "A missing number counts as the median.": bool(term_types & {LinearSpline, Product}),
        "The softmax of the totals gives the probabilities.": is_classification,
    }
    return " ".join(sentence for sentence, applies in sentences.items() if applies)
