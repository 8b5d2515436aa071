"""The scikit-learn interface of RIPPER."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, check_X_y, validate_data

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.containers import read_table
from xaudit.data.table.codec import ExpectedColumns, TableCodec
from xaudit.interpretable.conditions import compute_rule_outputs, find_first_matches
from xaudit.interpretable.rule_induction import DEFAULT_PASS_COUNT, induce_rules
from xaudit.interpretable.training_set import TrainingSet
from xaudit.random_state import draw_seed
from xaudit.validation import check_integer

_UNKNOWN_LEVEL_CODE = -1


@dataclass(kw_only=True, repr=False, eq=False)
class RipperClassifier(ClassifierMixin, BaseEstimator):
    """An ordered list of rules, of which the first that a row matches gives its probabilities.

    Args:
        optimization_pass_count: How often each rule is compared with a replacement and a revision.
        random_state: An integer, a `RandomState`, or None for fresh entropy.

    Attributes:
        rule_table_: Each rule's text, then a column of probabilities for each class.
    """

    optimization_pass_count: int = DEFAULT_PASS_COUNT
    random_state: int | np.random.RandomState | None = None

    def fit(self, X: Any, y: Any) -> Self:
        """Induce the rules.

        Args:
            X: Shape (row_count, column_count): numbers, or a frame that may also hold text,
                categories and dates. Values may be missing, and an infinite one counts as missing.
            y: Labels, of shape (row_count,).

        Returns:
            This estimator.
        """
        check_integer("optimization_pass_count", self.optimization_pass_count, minimum=0)
        table = self._validate_table(X, reset=True)
        self._codec = TableCodec({"X": table}, ExpectedColumns())
        inputs, y = check_X_y(self._codec.encode(table), y, ensure_all_finite=False)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        targets = (y[:, None] == self.classes_).astype(float)
        seed = draw_seed(self.random_state)
        training_set = TrainingSet(self._codec, inputs, targets, self.classes_, True, seed)
        self._rules = induce_rules(training_set, self.optimization_pass_count)
        self._probabilities = compute_rule_outputs(training_set, self._rules)
        texts = [rule.format_text(self._codec) for rule in self._rules]
        class_names = [f"class {label}" for label in self.classes_]
        self.rule_table_ = pd.DataFrame(self._probabilities, columns=class_names)
        self.rule_table_.insert(0, "rule", texts)
        return self

    def apply(self, X: Any) -> IntArray:
        """Return the index in `rule_table_` of each row's first matching rule: (row_count,)."""
        inputs = self._encode_inputs(X)
        return find_first_matches(self._rules, inputs)

    def predict_proba(self, X: Any) -> FloatArray:
        """Return probabilities of shape (row_count, class_count)."""
        rule_indices = self.apply(X)
        return self._probabilities[rule_indices]

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable labels, of shape (row_count,)."""
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]

    def explain_predictions(self, X: Any) -> dict[str, Any]:
        """Report the importance 1 for the columns that determine a row's rule, else 0.

        They are the columns of that rule, and those whose conditions fail in earlier rules.
        """
        inputs = self._encode_inputs(X)
        rule_indices = find_first_matches(self._rules, inputs)
        values = np.zeros_like(inputs)
        for index, rule in enumerate(self._rules):
            for condition in rule.conditions:
                excludes_rule = (rule_indices > index) & ~condition.match_rows(inputs)
                values[excludes_rule | (rule_indices == index), condition.column_index] = 1
        return {"values": values, "meaning": "importance", "scale": "probability"}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _validate_table(self, X: Any, reset: bool) -> pd.DataFrame | np.ndarray:
        """Record or check the columns. A frame keeps its dtypes, and an array becomes floats."""
        if hasattr(X, "columns"):
            return read_table(validate_data(self, X, reset=reset, skip_check_array=True), "X")
        return validate_data(self, X, reset=reset, dtype=np.float64, ensure_all_finite=False)

    def _encode_inputs(self, X: Any) -> FloatArray:
        """Encode rows by position. A category that is new matches only "≠" conditions."""
        check_is_fitted(self, "rule_table_")
        table = self._validate_table(X, reset=False)
        if isinstance(table, np.ndarray) and not self._codec.is_category.any():
            return table
        encoded_columns = []
        for column, (_, values) in zip(
            self._codec.columns, pd.DataFrame(table).items(), strict=True
        ):
            is_unknown = np.zeros(len(values), dtype=bool)
            if column.kind == "category":
                is_unknown = (values.notna() & ~values.isin(column.levels)).to_numpy()
            codes = np.full(len(values), _UNKNOWN_LEVEL_CODE, dtype=float)
            codes[~is_unknown] = column.encode(values[~is_unknown])
            encoded_columns.append(codes)
        return np.column_stack(encoded_columns)
