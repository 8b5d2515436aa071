"""Constraints on which input elements a counterfactual may change, and to which values."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, is_different
from xaudit.counterfactuals.dummies import merge_dummy_features, project_block
from xaudit.data.background import Background
from xaudit.data.table.background import TableBackground
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.validation import build_unknown_error

CHANGE_SIGNIFICANT_DIGITS = 4


class Constraints:
    """The allowed changes to flattened rows. Array attributes have shape (element_count,).

    A column is given by its name, its position, or the name of its feature group.

    Args:
        background: The rows that determine the search ranges, levels and integer columns.
        immutable: Columns that may not change.
        ranges: Maps number or date columns to `(low, high)`; None leaves a side unbounded.
        only_rise: Number or date columns that may not decrease.
        only_fall: Number or date columns that may not increase.
        categories: Maps category columns to their allowed values.
        whole: Number columns to treat as integers, besides those that hold only integers.

    Attributes:
        is_immutable: Whether an element may not change.
        can_increase: Whether an element may increase.
        can_decrease: Whether an element may decrease.
        is_integer: Whether a changed element must be an integer.
        low: The lower bound from `ranges`, else -inf.
        high: The upper bound from `ranges`, else inf.
        levels: The allowed codes of each category column, by column index.
        search_min: `low` if finite, else the background's minimum. It limits searches only.
        search_max: `high` if finite, else the background's maximum. It limits searches only.
        discrete_values: The observed values of each date column and each column of few distinct
            numbers, by column index. They limit searches only.
        dummy_blocks: The sets of dummy columns, which must hold a valid level if they change.
        feature_mask: The sets of elements that change together: features and `dummy_blocks`.
    """

    def __init__(
        self,
        background: Background,
        immutable: Any = (),
        ranges: Mapping[Any, Any] | None = None,
        only_rise: Any = (),
        only_fall: Any = (),
        categories: Mapping[Any, Any] | None = None,
        whole: Any = (),
    ) -> None:
        self._codec = background.codec
        self._feature_ids = self._codec.feature_mask.feature_ids.ravel()
        element_count = len(self._feature_ids)
        self._is_grouped = np.zeros(element_count, dtype=bool)
        self.is_immutable = self._build_column_mask("immutable", immutable)
        self.can_decrease = ~self._build_column_mask("only_rise", only_rise, "number", "date")
        self.can_increase = ~self._build_column_mask("only_fall", only_fall, "number", "date")
        self.is_integer = self._build_column_mask("whole", whole, "number")
        self.low = np.full(element_count, -np.inf)
        self.high = np.full(element_count, np.inf)
        self.levels: dict[int, FloatArray] = {}
        self.discrete_values: dict[int, FloatArray] = {}
        _check_mapping("categories", categories)
        self._has_categories = self._build_column_mask("categories", categories, "category")
        _check_mapping("ranges", ranges)
        has_range = self._build_column_mask("ranges", ranges, "number", "date")
        self._check_conflict(
            ~self.can_increase & ~self.can_decrease, "is in both only_rise and only_fall"
        )
        is_restricted = has_range | self._has_categories | ~self.can_increase | ~self.can_decrease
        self._check_conflict(
            self.is_immutable & is_restricted,
            "is in immutable, and also in ranges, categories, only_rise or only_fall",
        )
        for name, bounds in (ranges or {}).items():
            for index in self._get_column_indices(name):
                self.low[index], self.high[index] = self._encode_range(index, bounds)
        self.dummy_blocks = []
        if isinstance(background, TableBackground):
            self.dummy_blocks = background.dummy_blocks
            self._infer_column_domains(background, has_range)
        else:
            self.search_min = np.full(element_count, background.inputs.min(), dtype=float)
            self.search_max = np.full(element_count, background.inputs.max(), dtype=float)
        self.feature_mask = merge_dummy_features(self._codec.feature_mask, self.dummy_blocks)
        for name, allowed_values in (categories or {}).items():
            for index in self._get_column_indices(name):
                self.levels[index] = self._encode_categories(index, allowed_values)

    def compute_bounds(self, inputs: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Compute the range in which a search may vary each numeric element.

        Args:
            inputs: Flattened rows, of shape (..., element_count).

        Returns:
            The lower and upper bounds, each in the shape of `inputs`.
        """
        low = np.maximum(np.minimum(self.search_min, inputs), self.low)
        high = np.minimum(np.maximum(self.search_max, inputs), self.high)
        low = np.where(self.can_decrease & ~self.is_immutable, low, np.maximum(low, inputs))
        high = np.where(self.can_increase & ~self.is_immutable, high, np.minimum(high, inputs))
        return low, high

    def project(self, inputs: FloatArray, candidates: FloatArray) -> FloatArray:
        """Project candidates onto the allowed values. Missing values stay missing.

        Args:
            inputs: Flattened rows, of shape (row_count, element_count).
            candidates: One candidate per row, of the same shape.

        Returns:
            Projected candidates, of the same shape.
        """
        low, high = self.compute_bounds(inputs)
        if self.dummy_blocks:
            candidates = candidates.copy()
        for block in self.dummy_blocks:
            values = project_block(block, inputs, candidates, (low, high))
            candidates[:, block.column_indices] = values
        is_fixed = self.is_immutable | ~np.isfinite(inputs)
        projected = np.where(np.isfinite(candidates), candidates, inputs).clip(low, high)
        changed = np.nonzero((projected != inputs) & ~is_fixed & ~self._is_grouped)
        rounded = _round_changes(projected[changed], inputs[changed], self.is_integer[changed[1]])
        projected[changed] = rounded.clip(low[changed], high[changed])
        for index, values in self.discrete_values.items():
            first = np.searchsorted(values, low[:, index])
            last = np.searchsorted(values, high[:, index], "right") - 1
            midpoints = (values[1:] + values[:-1]) / 2
            nearest = np.searchsorted(midpoints, projected[:, index]).clip(first, last)
            is_changed = (projected[:, index] != inputs[:, index]) & (first <= last)
            projected[:, index] = np.where(is_changed, values[nearest], inputs[:, index])
        for index, codes in self.levels.items():
            projected[:, index] = candidates[:, index]
            changed_rows = np.flatnonzero(candidates[:, index] != inputs[:, index])
            invalid_rows = changed_rows[~np.isin(candidates[changed_rows, index], codes)]
            projected[invalid_rows, index] = inputs[invalid_rows, index]
            if self._has_categories[index]:
                projected[~np.isin(projected[:, index], codes), index] = codes[0]
        projected = np.where(is_fixed, inputs, projected)
        # A group of columns changes exactly as proposed, or not at all.
        for feature_id in np.unique(self._feature_ids[self._is_grouped]):
            in_group = self._feature_ids == feature_id
            is_altered = is_different(projected[:, in_group], candidates[:, in_group])
            is_reverted = is_altered.any(axis=1, keepdims=True) & in_group
            projected = np.where(is_reverted, inputs, projected)
        return projected

    def find_violations(self, inputs: FloatArray, candidates: FloatArray) -> BoolArray:
        """Find the elements that violate a constraint.

        Args:
            inputs: Flattened rows that broadcast to `candidates`.
            candidates: Counterfactuals, of shape (..., element_count).

        Returns:
            A mask in the shape of `candidates`.
        """
        is_changed = is_different(inputs, candidates)
        is_fractional = np.floor(candidates) < candidates
        violations = is_changed & (self.is_immutable | self.is_integer & is_fractional)
        violations |= is_changed & ~self.can_increase & ~(candidates < inputs)
        violations |= is_changed & ~self.can_decrease & ~(candidates > inputs)
        violations |= (candidates < self.low) | (candidates > self.high)
        is_restricted = self._has_categories | np.isfinite(self.low) | np.isfinite(self.high)
        violations |= is_changed & is_restricted & np.isnan(candidates)
        for index in np.flatnonzero(self._has_categories).tolist():
            codes = candidates[..., index]
            violations[..., index] |= ~np.isin(codes, self.levels[index]) & ~np.isnan(codes)
        for block in self.dummy_blocks:
            is_block_changed = is_changed[..., block.column_indices].any(axis=-1)
            is_invalid = is_block_changed & ~block.is_valid(candidates)
            violations[..., block.column_indices] |= is_invalid[..., None]
        return violations

    def _infer_column_domains(self, background: TableBackground, has_range: BoolArray) -> None:
        """Set each column's levels, discrete values, integrality and search range."""
        self._is_grouped = np.bincount(self._feature_ids)[self._feature_ids] > 1
        self.search_min = self.low.copy()
        self.search_max = self.high.copy()
        for index, column in enumerate(background.codec.columns):
            observed, counts = np.unique(background.get_finite_values(index), return_counts=True)
            if column.kind == "category":
                self.levels[index] = observed[np.argsort(-counts, kind="stable")]
                continue
            is_discrete = 1 < len(observed) <= background.max_discrete_values
            has_user_domain = has_range[index] or self.is_integer[index]
            if len(observed) and (column.kind == "date" or (is_discrete and not has_user_domain)):
                self.discrete_values[index] = observed
            is_integral = column.kind == "number" and len(observed) > 1 and not (observed % 1).any()
            has_integer_dtype = getattr(column.dtype, "kind", "") in ("i", "u", "b")
            self.is_integer[index] |= is_integral or has_integer_dtype
            # Without observed values the range is empty, so each row can only keep its value.
            observed_min = observed[0] if len(observed) else np.inf
            observed_max = observed[-1] if len(observed) else -np.inf
            low = self.low[index]
            high = self.high[index]
            search_min = low if np.isfinite(low) else min(observed_min, high)
            search_max = high if np.isfinite(high) else max(observed_max, low)
            self.search_min[index], self.search_max[index] = self._round_inward(
                index, search_min, search_max, column.dtype
            )
            self.low[index], self.high[index] = self._round_inward(index, low, high, column.dtype)
        self._check_conflict(self.low > self.high, "holds integers, but its range contains none")

    def _round_inward(self, index: int, low: float, high: float, dtype: Any) -> tuple[float, float]:
        """Round both bounds to the nearest values between them that the column can represent."""
        if self.is_integer[index]:
            return np.ceil(low), np.floor(high)
        if dtype not in (np.float16, np.float32):
            return low, high
        bounds = np.array([low, high], dtype=dtype)
        is_outside = [float(bounds[0]) < low, float(bounds[1]) > high]
        return tuple(np.where(is_outside, np.nextafter(bounds, bounds[::-1]), bounds).tolist())

    def _require_table_codec(self) -> TableCodec:
        """Return the codec, or raise an `InputError` if the data isn't a table."""
        if not isinstance(self._codec, TableCodec):
            raise InputError(
                f"Constraints name table columns, but X is {self._codec.kind} data. Omit them."
            )
        return self._codec

    def _get_column_indices(self, name: Any) -> list[int]:
        """Return the index of a column given by name or position, or those of a group."""
        codec = self._require_table_codec()
        if name in codec.column_names:
            return [codec.column_names.index(name)]
        feature_names = codec.feature_mask.names
        if name in feature_names:
            return np.flatnonzero(self._feature_ids == feature_names.index(name)).tolist()
        if isinstance(name, int | np.integer) and 0 <= name < len(codec.columns):
            return [codec.column_names.index(codec.user_element_names[name])]
        raise build_unknown_error("column", name, codec.user_element_names)

    def _build_column_mask(self, parameter: str, names: Any, *allowed_kinds: str) -> BoolArray:
        """Return the (element_count,) mask of the columns in `names`, and check their kinds."""
        mask = np.zeros(len(self._feature_ids), dtype=bool)
        for name in _to_list(names):
            for index in self._get_column_indices(name):
                column = self._require_table_codec().columns[index]
                if allowed_kinds and column.kind not in allowed_kinds:
                    alternative = "categories=" if column.kind == "category" else "ranges="
                    raise InputError(
                        f"{parameter} applies to {' and '.join(allowed_kinds)} columns, but "
                        f"{column.name!r} is a {column.kind} column. Limit it with {alternative}."
                    )
                mask[index] = True
        return mask

    def _encode_range(self, index: int, bounds: Any) -> tuple[float, float]:
        """Convert a column's entry of `ranges` to encoded bounds."""
        column = self._require_table_codec().columns[index]
        if column.kind == "date" and isinstance(bounds, tuple | list):
            encoded = column.encode(pd.Series(bounds).astype(column.dtype)).tolist()
            bounds = [None if np.isnan(bound) else bound for bound in encoded]
        return parse_range(f"ranges[{column.name!r}]", bounds)

    def _encode_categories(self, index: int, allowed_values: Any) -> FloatArray:
        """Convert a column's entry of `categories` to distinct codes."""
        column = self._require_table_codec().columns[index]
        codes = column.encode(pd.Series(_to_list(allowed_values), dtype=object))
        if np.isnan(codes).all():
            raise InputError(
                f"categories[{column.name!r}] is {allowed_values!r}, which allows no value. List "
                "at least one."
            )
        return pd.unique(codes[~np.isnan(codes)])

    def _check_conflict(self, has_conflict: BoolArray, description: str) -> None:
        """Raise an `InputError` for the first column in `has_conflict`, if any."""
        if has_conflict.any():
            name = self._require_table_codec().column_names[has_conflict.argmax()]
            raise InputError(
                f"Column {name!r} {description}. The constraints contradict each other; change one."
            )


def parse_range(parameter: str, bounds: Any) -> tuple[float, float]:
    """Validate a range from the user.

    Args:
        parameter: The argument's name in error messages.
        bounds: `(low, high)`, where None leaves a side unbounded.

    Returns:
        The bounds as floats, infinite where unbounded.
    """
    pair = _to_list(bounds)
    if len(pair) != 2 or not all(bound is None or isinstance(bound, Real) for bound in pair):
        raise InputError(f"{parameter} must be two numbers, (low, high), not {bounds!r}.")
    low = -np.inf if pair[0] is None else float(pair[0])
    high = np.inf if pair[1] is None else float(pair[1])
    if not low <= high or low == np.inf or high == -np.inf:
        raise InputError(
            f"{parameter} is {bounds!r}, which contains no number. Pass the lower bound first."
        )
    return low, high


def _round_changes(values: FloatArray, originals: FloatArray, is_integer: BoolArray) -> FloatArray:
    """Round values before the model sees them, so that the printed values are the tested ones."""
    decimals = CHANGE_SIGNIFICANT_DIGITS - 1 - np.floor(np.log10(np.abs(values - originals)))
    factors = 10 ** np.where(is_integer, 0, decimals.clip(0, 22))
    return np.round(values * factors) / factors


def _to_list(items: Any) -> list[Any]:
    """Convert None, a single item or an iterable to a list. A string is a single item."""
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def _check_mapping(parameter: str, value: Any) -> None:
    """Raise an `InputError` unless `value` is a mapping or None."""
    if value is not None and not isinstance(value, Mapping):
        raise InputError(f"{parameter} must be a dict keyed by column, not {value!r}.")
