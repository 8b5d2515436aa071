"""Conditions on one column, and rules that are conjunctions of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import ceil, log10
from operator import eq, gt, le, ne

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.columns import Column
from xaudit.data.table.formatting import format_values
from xaudit.interpretable.training_set import TrainingSet

_COMPARISONS = {"≤": le, ">": gt, "=": eq, "≠": ne}
_NEGATIONS = {"≤": ">", ">": "≤", "=": "≠", "≠": "="}


@dataclass(frozen=True)
class Condition:
    """A comparison of one column with a value.

    Attributes:
        column_index: The column to compare.
        operator: "≤", ">", "=" or "≠".
        value: An encoded value. With "=" or "≠", NaN tests whether the column's value is missing.
        matches_missing: Whether a missing value satisfies the condition.
        mentions_missing: Whether the text says so when it does.
    """

    column_index: int
    operator: str
    value: float
    matches_missing: bool
    mentions_missing: bool = False

    @classmethod
    def from_split(
        cls, training_set: TrainingSet, column_index: int, low: float, high: float
    ) -> Condition:
        """Build a "≤" condition between adjacent values. A missing value counts as the median."""
        is_date = training_set.codec.columns[column_index].kind == "date"
        threshold = low if is_date else round_between(low, high)
        matches_missing = bool(training_set.medians[column_index] <= threshold)
        has_missing = training_set.has_missing_values(column_index)
        return cls(column_index, "≤", threshold, matches_missing, has_missing)

    def match_rows(self, inputs: FloatArray) -> BoolArray:
        """Return whether each encoded row satisfies the condition, of shape (row_count,)."""
        values = inputs[:, self.column_index]
        matches = _COMPARISONS[self.operator](values, self.value)
        return np.where(np.isfinite(values), matches, self.matches_missing)

    def __invert__(self) -> Condition:
        operator = _NEGATIONS[self.operator]
        return replace(self, operator=operator, matches_missing=not self.matches_missing)

    def format_text(self, codec: TableCodec) -> str:
        """Format the condition with the column's name and a decoded value."""
        column = codec.columns[self.column_index]
        if np.isnan(self.value):
            return f"{column.name} is {'missing' if self.operator == '=' else 'present'}"
        text = f"{column.name} {self.operator} {format_threshold(column, self.value)}"
        return f"({text} or missing)" if self.matches_missing and self.mentions_missing else text


@dataclass(frozen=True)
class Rule:
    """A conjunction of conditions. The empty rule matches every row."""

    conditions: tuple[Condition, ...] = ()

    def __and__(self, added: Condition) -> Rule:
        """Append a tree's deeper split, which is tighter, and drop the conditions it implies."""

        def is_implied(condition: Condition) -> bool:
            if condition.column_index != added.column_index:
                return False
            if added.operator == "=":
                return condition.operator == "≠"
            return condition.operator == added.operator != "≠"

        retained = (condition for condition in self.conditions if not is_implied(condition))
        return Rule((*retained, added))

    def match_rows(self, inputs: FloatArray) -> BoolArray:
        """Return whether each encoded row satisfies all conditions, of shape (row_count,)."""
        matches = np.ones(len(inputs), dtype=bool)
        for condition in self.conditions:
            matches &= condition.match_rows(inputs)
        return matches

    def format_text(self, codec: TableCodec) -> str:
        """Format the conditions, joined by "and"."""
        texts = [condition.format_text(codec) for condition in self.conditions]
        return " and ".join(texts) or "any row"

    @property
    def column_indices(self) -> set[int]:
        """The indices of the columns that the conditions compare."""
        return {condition.column_index for condition in self.conditions}


class SplitCandidates:
    """Ordinal features whose thresholds are all the conditions on a training set's columns.

    Attributes:
        ranks: Dense ranks of shape (feature_count, row_count). A numeric column is one feature,
            and each equality condition is one with the ranks 0 and 1.
    """

    def __init__(self, training_set: TrainingSet) -> None:
        self._training_set = training_set
        # For each feature: the condition of rank 0, or a column index and its sorted values.
        self._features: list[Condition | tuple[int, FloatArray]] = []
        feature_ranks: list[np.ndarray] = []
        for column_index in training_set.screen_columns():
            for condition in iter_equality_conditions(training_set, column_index):
                self._features.append(~condition)
                feature_ranks.append(condition.match_rows(training_set.inputs))
            if not training_set.codec.is_category[column_index]:
                values = training_set.impute_column(column_index)
                unique_values, ranks = np.unique(values, return_inverse=True)
                self._features.append((column_index, unique_values))
                feature_ranks.append(ranks)
        self.ranks = np.array(feature_ranks, dtype=np.int32).reshape(-1, len(training_set.inputs))

    def build_condition(self, feature_index: int, rank: int) -> Condition:
        """Build the condition that a feature is at most `rank`, on the original column."""
        feature = self._features[feature_index]
        if isinstance(feature, Condition):
            return feature
        column_index, values = feature
        return Condition.from_split(self._training_set, column_index, *values[rank : rank + 2])


def find_first_matches(rules: Sequence[Rule], inputs: FloatArray) -> IntArray:
    """Return the index of the first rule that each encoded row matches, of shape (row_count,)."""
    return np.argmax([rule.match_rows(inputs) for rule in rules], axis=0)


def compute_rule_outputs(training_set: TrainingSet, rules: Sequence[Rule]) -> FloatArray:
    """Average the targets of the rows that match each rule first: (rule_count, output_count)."""
    rule_indices = find_first_matches(rules, training_set.inputs)
    return np.array(
        [
            training_set.average_targets(training_set.targets[rule_indices == index])
            for index in range(len(rules))
        ]
    )


def iter_equality_conditions(training_set: TrainingSet, column_index: int) -> Iterator[Condition]:
    """Yield a condition for each frequent level of a category, and one for any missing values."""
    if training_set.codec.is_category[column_index]:
        for level in training_set.find_frequent_levels(column_index):
            yield Condition(column_index, "=", level, matches_missing=False)
    if training_set.has_missing_values(column_index):
        yield Condition(column_index, "=", np.nan, matches_missing=True)


def build_equality_rules(training_set: TrainingSet, column_index: int) -> list[Rule]:
    """Build one rule for each of a column's equality conditions."""
    conditions = iter_equality_conditions(training_set, column_index)
    return [Rule((condition,)) for condition in conditions]


def build_quantile_conditions(
    training_set: TrainingSet, column_index: int, bin_count: int
) -> list[Condition]:
    """Build increasing "≤" conditions that split a numeric column into equal-frequency bins."""
    values = training_set.impute_column(column_index)
    unique_values = np.unique(values)
    quantiles = np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower")
    ranks = np.unique(np.searchsorted(unique_values, quantiles).clip(max=len(unique_values) - 2))
    return [
        Condition.from_split(training_set, column_index, *unique_values[rank : rank + 2])
        for rank in ranks[ranks >= 0]
    ]


def round_between(low: float, high: float) -> float:
    """Return a number with few significant digits in the interval [low, high)."""
    low = float(low)
    high = float(high)
    for digits in count(-ceil(log10(max(abs(low), abs(high))))):
        for candidate in (round((low + high) / 2, digits), round(low, digits)):
            if low <= candidate < high:
                return candidate + 0.0  # turns -0.0 into 0.0
    raise AssertionError


def round_within(value: float, tolerance: float) -> float:
    """Return a number with few significant digits that is within `tolerance` of `value`."""
    return round_between(value - tolerance, np.nextafter(value + tolerance, np.inf))


def format_threshold(column: Column, value: float) -> str:
    """Format an encoded value, which in a numeric column need not occur in the data."""
    if column.kind == "number":
        return np.format_float_positional(value, trim="-")
    return format_values(column, np.array([value]))[0]
