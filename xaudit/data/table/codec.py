"""The codec of tables: columns are matched by name and grouped into features."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray
from xaudit.data.codec import InputCodec
from xaudit.data.containers import ContainerSpec, read_table
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.table.columns import Column, cast_lossless
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.validation import build_unknown_error

type _Table = pd.DataFrame | np.ndarray


@dataclass(frozen=True)
class ExpectedColumns:
    """The input schema that a model recorded during training.

    Attributes:
        names: The column names in the model's order, or None if it has none.
        column_count: The number of columns, or None if it is unknown.
        accepts_arrays: Whether the model takes a NumPy array in place of a numeric frame.
    """

    names: Sequence[str] | None = None
    column_count: int | None = None
    accepts_arrays: bool = False


class TableCodec(InputCodec):
    """Encodes columns in the model's order, so that results don't depend on the user's order.

    Args:
        datasets: User tables by parameter name. It must contain "X". Where dtypes differ, an
            earlier table takes precedence.
        expected: The model's input schema.
        groups: The column names or indices of each feature group, by group name.

    Attributes:
        column_names: The column names in the model's order.
        columns: The encoding of each column, in the same order.
        container_spec: The container type of `X`.
        is_index: Whether each column holds indices, which are numbers but have no order.
        is_category: Whether each column holds categories or indices.
    """

    kind = "table"

    def __init__(
        self,
        datasets: Mapping[str, Any],
        expected: ExpectedColumns,
        groups: Mapping[Any, Sequence[Any]] | None = None,
    ) -> None:
        tables = {name: read_table(data, name) for name, data in datasets.items()}
        self.container_spec = ContainerSpec.from_data(datasets["X"])
        self.column_names = _resolve_column_names(tables, expected)
        aligned_tables = [self._align_columns(table, name) for name, table in tables.items()]
        self.columns = _infer_columns(aligned_tables, self.column_names)
        self.feature_mask = _group_columns(self.column_names, groups)
        self.is_index = np.zeros(len(self.columns), dtype=bool)
        self.is_category = np.array([column.kind == "category" for column in self.columns])
        self.layout = {"groups": deepcopy(dict(groups))} if groups else {}

        user_names = getattr(tables["X"], "columns", self.column_names)
        index_by_name = {name: index for index, name in enumerate(self.column_names)}
        self._user_order = [index_by_name[name] for name in user_names if name in index_by_name]
        if unused_names := [name for name in user_names if name not in index_by_name]:
            self.notes = (f"The model doesn't use {format_list(unused_names)}; ignored.",)

        is_frame = self.container_spec.is_frame
        self._model_container_spec = self.container_spec
        if expected.names is not None and not is_frame:
            self._model_container_spec = ContainerSpec("pandas")
        elif expected.accepts_arrays and is_frame and self._array_dtype.kind != "O":
            self._model_container_spec = ContainerSpec("array")

    @property
    def user_feature_names(self) -> tuple[Any, ...]:
        feature_ids = dict.fromkeys(self.feature_mask.feature_ids[self._user_order].tolist())
        return tuple(self.feature_mask.names[feature_id] for feature_id in feature_ids)

    @property
    def element_names(self) -> tuple[Any, ...]:
        return tuple(self.column_names)

    @property
    def user_element_names(self) -> tuple[Any, ...]:
        return tuple(self.column_names[index] for index in self._user_order)

    def mark_indices(self, is_index: BoolArray) -> None:
        """Record columns that the model reads as indices, before any background is built."""
        self.is_index = self.is_index | is_index
        self.is_category = self.is_category | is_index

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        table = self._align_columns(read_table(data, name), name)
        if _has_numeric_dtypes(table) and self._array_dtype.kind != "O":
            return np.array(table, dtype=float, order="C")
        frame = pd.DataFrame(table, columns=self.column_names)
        return np.column_stack([column.encode(frame[column.name]) for column in self.columns])

    def decode(self, inputs: FloatArray) -> Any:
        return self._decode_into(inputs, self.container_spec)

    def decode_for_model(self, inputs: FloatArray) -> Any:
        return self._decode_into(inputs, self._model_container_spec)

    def decode_like(self, inputs: FloatArray, source: Any) -> Any:
        data = self.decode(inputs)
        if self.container_spec.is_frame and self.user_element_names != self.element_names:
            data = data[list(self.user_element_names)]
        return data.set_axis(source.index) if isinstance(source, pd.DataFrame) else data

    def check_numeric(self, consumer: str) -> None:
        if names := [column.name for column in self.columns if column.kind != "number"]:
            raise InputError(
                f"{consumer} needs numbers, but {format_list(names)} hold text, categories or "
                "dates. Encode them first."
            )

    @cached_property
    def _array_dtype(self) -> np.dtype:
        """The common NumPy dtype of the columns; object if one is non-numeric or an extension."""
        dtypes = {column.dtype if column.kind == "number" else None for column in self.columns}
        if not all(isinstance(dtype, np.dtype) for dtype in dtypes):
            return np.dtype(object)
        return np.result_type(*dtypes)

    def _decode_into(self, inputs: FloatArray, spec: ContainerSpec) -> Any:
        """Decode (row_count, column_count) into the container type of `spec`."""
        dtype = self._array_dtype
        if dtype.kind != "O" and not spec.is_frame:
            return spec.from_array(cast_lossless(inputs, dtype))
        if dtype.kind == "f" and all(column.dtype == dtype for column in self.columns):
            frame = pd.DataFrame(inputs.astype(dtype), columns=self.column_names, copy=False)
        else:
            decoded_columns = {
                column.name: column.decode(inputs[:, index])
                for index, column in enumerate(self.columns)
            }
            frame = pd.DataFrame(decoded_columns, copy=False)
        return spec.from_frame(frame) if spec.is_frame else frame.to_numpy(dtype=object)

    def _align_columns(self, table: _Table, name: str) -> _Table:
        """Select the model's columns in its order; an array is only checked for its width."""
        if isinstance(table, np.ndarray):
            if table.shape[1] != len(self.column_names):
                raise InputError(
                    f"{name} has {table.shape[1]} columns, but {len(self.column_names)} are "
                    f"expected. Pass the columns {format_list(self.column_names)}."
                )
            return table
        if missing_names := [column for column in self.column_names if column not in table.columns]:
            raise InputError(
                f"{name} is missing the columns {format_list(missing_names)}. "
                f"Pass the columns {format_list(self.column_names)}."
            )
        return table if list(table.columns) == self.column_names else table[self.column_names]


def _resolve_column_names(tables: Mapping[str, _Table], expected: ExpectedColumns) -> list[Any]:
    """Return the column names in the model's order and the user's spelling."""
    frames = [table for table in tables.values() if isinstance(table, pd.DataFrame)]
    if expected.names is not None:
        # Boosters store names as strings, and LightGBM replaces spaces with underscores.
        user_names = [name for frame in frames for name in frame.columns]
        user_name_by_alias = {str(name).replace(" ", "_"): name for name in user_names}
        user_name_by_alias |= {str(name): name for name in user_names}
        return [user_name_by_alias.get(name, name) for name in expected.names]
    column_count = tables["X"].shape[1]
    if expected.column_count not in (None, column_count):
        raise InputError(
            f"X has {column_count} columns, but the model takes {expected.column_count}. "
            "Pass the columns that it was trained on."
        )
    # A model without names reads columns by position, and the training data has its order.
    for frame in frames:
        if frame.shape[1] == column_count:
            return list(frame.columns)
    return [f"x{index}" for index in range(column_count)]


def _has_numeric_dtypes(table: _Table) -> bool:
    """Return whether every column has a numeric or boolean NumPy dtype."""
    dtypes = {table.dtype} if isinstance(table, np.ndarray) else set(table.dtypes)
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iufb" for dtype in dtypes)


def _infer_columns(tables: Sequence[_Table], names: list[Any]) -> list[Column]:
    """Infer each column's encoding from its values in all `tables`."""
    if all(isinstance(table, np.ndarray) and _has_numeric_dtypes(table) for table in tables):
        dtype = np.result_type(*tables)
        return [Column(name, "number", dtype) for name in names]
    frames = [pd.DataFrame(table, columns=names) for table in tables]
    dtypes = {dtype for frame in frames for dtype in frame.dtypes}
    if dtypes == {np.dtype(float)}:
        return [Column(name, "number", np.dtype(float)) for name in names]
    return [Column.from_series(name, [frame[name] for frame in frames]) for name in names]


def _group_columns(names: list[Any], groups: Mapping[Any, Sequence[Any]] | None) -> FeatureMask:
    """Build the mask in which each group is one feature, at the position of its first column."""
    if groups is not None and not isinstance(groups, Mapping):
        raise InputError(
            f"features is a {type(groups).__name__}, but a table needs a dict that maps a group's "
            "name to a list of its columns."
        )
    group_by_column: dict[Any, Any] = {}
    for group, members in (groups or {}).items():
        for member in [members] if isinstance(members, str) else members:
            if member not in names and member not in range(len(names)):
                raise build_unknown_error("column", member, names)
            name = member if member in names else names[int(member)]
            if group_by_column.setdefault(name, group) != group:
                raise InputError(
                    f"features= lists column {name!r} in two groups, {group_by_column[name]!r} "
                    f"and {group!r}. List it in only one."
                )
    conflicts = [group for group in groups or () if group in names and group not in group_by_column]
    if conflicts:
        raise InputError(
            f"Group {format_list(conflicts)} in features= has the name of another column. "
            "Rename the group."
        )
    id_by_feature: dict[Any, int] = {}
    feature_ids = [
        id_by_feature.setdefault(group_by_column.get(name, name), len(id_by_feature))
        for name in names
    ]
    return FeatureMask.from_ids(np.array(feature_ids), id_by_feature)
