"""Global explanations: surrogate models, feature importances and representative rows."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.optional import import_optional
from xaudit.results.explanation import PER_ROW, Explanation
from xaudit.validation import build_unknown_error

MAX_DISPLAYED_LINES = 25
_NORMAL_QUANTILE = 1.96  # of a 95% interval
_EXPONENTS = {"identity": 1, "square": 2, "cube": 3, "inverse": -1}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Proxy(Explanation):
    """An interpretable surrogate fitted to the model's outputs. `values` are its Shapley values.

    Attributes:
        rules: One record per rule or term, with its coefficient for each output.
        reading: Text that describes how to compute an output from `rules`.
        rule_count: Number of leaves, rules or terms; NaN if unknown.
        feature_count: Number of features that the surrogate uses.
        r2: Its R² for the model's outputs, on held-out background rows.
        agreement: Fraction of those rows on which it predicts the model's class; NaN for a
            regression.
        outputs: Its outputs for the explained rows, of shape (row_count, output_count).
        is_held_out: Whether each explained row was excluded from its training data.
    """

    kind: ClassVar[str] = "proxy"

    rules: pd.DataFrame
    reading: str
    rule_count: float
    feature_count: int
    r2: float
    agreement: float
    outputs: FloatArray = field(metadata=PER_ROW)
    is_held_out: BoolArray = field(metadata=PER_ROW)

    @property
    def heading(self) -> str:
        suffix = "" if np.isnan(self.agreement) else f", the same class for {self.agreement:.0%}"
        return (
            f"{self.method}: size {self.rule_count:g} on {self.feature_count} features. On "
            f"held-out rows, R² {self.r2:.3f} for the {self.output_description}{suffix}."
        )

    def __repr__(self) -> str:
        coefficients = self.rules.iloc[:MAX_DISPLAYED_LINES, 1:].to_string(
            index=False, na_rep="", float_format="{:.4g}".format
        )
        rule_texts = ["rule", *self.rules.rule] if len(self.rules) else []
        lines = [
            f"{coefficient_text}  {rule_text}"
            for coefficient_text, rule_text in zip(
                coefficients.split("\n"), rule_texts, strict=False
            )
        ]
        if len(self.rules) > MAX_DISPLAYED_LINES:
            lines.append(f"and {len(self.rules) - MAX_DISPLAYED_LINES} more lines in .rules")
        return "\n".join([self.heading, self.reading, *lines])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Metamodel(Proxy):
    """A surrogate that is a symbolic expression.

    Attributes:
        factors: For each record of `rules`, its factors as (function, symbol, rate), which means
            function(rate * symbol). A condition is a symbol whose value is 0 or 1.
    """

    factors: tuple[tuple[tuple[str, str, float], ...], ...]

    def formula(self, target: Any = None) -> Any:
        """Build the symbolic expression of one output.

        Args:
            target: Class label. By default, the last output.

        Returns:
            A sympy expression.
        """
        sympy = import_optional("sympy", "challengers")
        outputs = self.rules.columns[1:]
        noun = "output" if self.task == "regression" else "class"
        column = outputs[-1] if target is None else f"{noun} {target}"
        if column not in outputs:
            raise build_unknown_error("output", column, outputs)

        def build_factor(function: str, symbol: str, rate: float) -> Any:
            argument = sympy.nsimplify(rate, [sympy.pi]) * sympy.Symbol(symbol, real=True)
            if function in _EXPONENTS:
                return argument ** _EXPONENTS[function]
            return getattr(sympy, function)(argument)

        return sympy.Add(
            *(
                sympy.Float(weight, 8) * sympy.Mul(*(build_factor(*factor) for factor in factors))
                for weight, factors in zip(self.rules[column], self.factors, strict=True)
            )
        )


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Explanation):
    """Global feature importances, which are repeated in every row of `values`."""

    kind: ClassVar[str] = "summary"

    @property
    def importance(self) -> pd.Series:
        """The importance of each feature, in descending order."""
        importances = pd.Series(
            self.flat.max(axis=0, initial=0), index=list(self.feature_names), name=self.method
        )
        return importances.sort_values(ascending=False, kind="stable")

    @property
    def heading(self) -> str:
        return f"{self.method}: importance to the {self.output_description} over {self.reference}"

    def __repr__(self) -> str:
        table = self.importance[:MAX_DISPLAYED_LINES].to_string(float_format="{:.3g}".format)
        return f"{self.heading}\n{table}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LossShares(Summary):
    """Each feature's share of the model's loss reduction. It is negative if it raises the loss.

    Attributes:
        loss_name: "log loss" or "squared error".
        base_loss: The mean loss of always predicting the background's mean output.
        model_loss: The model's mean loss. The values sum to `base_loss - model_loss`.
    """

    kind: ClassVar[str] = "loss_share"

    loss_name: str
    base_loss: float
    model_loss: float

    @property
    def summary(self) -> pd.DataFrame:
        """Each feature's `value`, and its 95% interval `low` to `high`, by descending value."""
        values = self.flat[:1].sum(axis=0)
        half_widths = (
            np.nan if self.error is None else _NORMAL_QUANTILE * self.error[:1].sum(axis=0)
        )
        table = pd.DataFrame(
            {"value": values, "low": values - half_widths, "high": values + half_widths},
            index=pd.Index(self.feature_names, name="feature", tupleize_cols=False),
        )
        return table.sort_values("value", ascending=False, kind="stable")

    @property
    def importance(self) -> pd.Series:
        return self.summary.value.rename(self.method)

    @property
    def output_description(self) -> str:
        return f"reduction of the {self.loss_name}"

    @property
    def heading(self) -> str:
        return (
            f"{self.method}: each feature's share of the {self.output_description} from "
            f"{self.base_loss:.3g} to {self.model_loss:.3g}, on {self.reference}"
        )

    def __repr__(self) -> str:
        table = self.summary[:MAX_DISPLAYED_LINES].to_string(float_format="{:.3g}".format)
        return f"{self.heading}\n{table}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Picks(Explanation):
    """An attribution with a subset of representative rows, selected by submodular pick.

    Attributes:
        pick: Each row's 1-based rank in the selection; 0 if it was not selected.
        coverage: Fraction of the total feature importance covered once that row is selected.
    """

    pick: IntArray = field(metadata=PER_ROW)
    coverage: FloatArray = field(metadata=PER_ROW)

    @property
    def picked(self) -> IntArray:
        """The indices of the selected rows, in selection order."""
        row_indices = np.flatnonzero(self.pick)
        return row_indices[np.argsort(self.pick[row_indices])]

    @property
    def heading(self) -> str:
        coverage_text = f"cover {self.coverage.max(initial=0):.0%} of the features' importance"
        return f"{self.method}: {len(self.picked)} of {len(self)} rows {coverage_text}"

    def __repr__(self) -> str:
        return self.describe(self.picked.tolist())
