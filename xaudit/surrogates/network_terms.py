"""The terms in which a trained network is written out."""

from dataclasses import dataclass

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.table.codec import TableCodec
from xaudit.surrogates.terms import Product, Term


@dataclass(frozen=True, eq=False)
class HiddenUnit:
    """One basis function: a ReLU of a weighted sum of linear terms."""

    linear_terms: tuple[Term, ...]
    weights: FloatArray
    bias: float

    @property
    def column_indices(self) -> set[int]:
        return {index for term in self.linear_terms for index in term.column_indices}

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        values = np.hstack([term.compute_basis(inputs) for term in self.linear_terms])
        return (self.bias + values @ self.weights[:, None]).clip(min=0)

    def format_basis(self, codec: TableCodec) -> list[str]:
        summands = [
            f" {_format_signed(weight)}·{_format_symbol(term, codec)}"
            for term, weight in zip(self.linear_terms, self.weights, strict=True)
        ]
        return [f"× max(0, {self.bias}{''.join(summands)})"]


@dataclass(frozen=True)
class VaryingTerm:
    """A centered linear term times each basis function of its effect modifier."""

    linear_term: Term
    center: float
    modifier: Term

    @property
    def column_indices(self) -> set[int]:
        return self.linear_term.column_indices | self.modifier.column_indices

    def compute_basis(self, inputs: FloatArray) -> FloatArray:
        values = self.linear_term.compute_basis(inputs) - self.center
        return values * self.modifier.compute_basis(inputs)

    def format_basis(self, codec: TableCodec) -> list[str]:
        factor = f"× ({_format_symbol(self.linear_term, codec)} {_format_signed(-self.center)})"
        return [f"{text}: {factor}" for text in self.modifier.format_basis(codec)]


def _format_symbol(linear_term: Term, codec: TableCodec) -> str:
    """Format a numeric column as its name, and an indicator as its condition in brackets."""
    if isinstance(linear_term, Product):
        return linear_term.factors[0].format_symbol(codec)
    return f"[{linear_term.format_basis(codec)[0]}]"


def _format_signed(value: float) -> str:
    """Format a summand with its operator, as in "- 0.5"."""
    return f"{'-' if value < 0 else '+'} {np.format_float_positional(abs(value), trim='-')}"
