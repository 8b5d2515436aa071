"""The codec of several inputs, whose elements are concatenated into one flat row."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise, permutations
from math import prod
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, to_numpy
from xaudit.data.codec import InputCodec
from xaudit.data.composite.part import InputPart
from xaudit.data.containers import check_row_order
from xaudit.data.feature_mask import NEVER_REMOVED, FeatureMask
from xaudit.data.limits import check_input_size
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.validation import build_unknown_error

_TOKENIZER_MASK_NAMES = ("attention_mask", "token_type_ids")


class CompositeCodec(InputCodec):
    """Encodes a dict or a tuple of inputs as (element_count,). An input's name is its key or index.

    Args:
        datasets: User data by parameter name. It must contain "X".
        features: The `features=` argument of each input that has one, by input name.
        fixed_inputs: The names of the inputs that are never removed or perturbed.
        has_2d_convolution: Whether the model has one.

    Attributes:
        parts: Every input, by name.
        element_slices: Each input's elements in an encoded row, by name.
        varied_parts: The inputs that aren't fixed, by name.
        has_integers: Whether an input is an array of integers or booleans.
        varies_integers: Whether such an input isn't fixed.
    """

    kind = "composite"

    def __init__(
        self,
        datasets: Mapping[str, Any],
        features: Any,
        fixed_inputs: Any,
        has_2d_convolution: bool,
    ) -> None:
        X = datasets["X"]
        self._is_mapping = isinstance(X, Mapping)
        self._names = list(X) if self._is_mapping else list(range(len(X)))
        fixed_names = _resolve_fixed_names(fixed_inputs, self._names)
        features = _check_features(features, self._names, fixed_names)
        inputs = {name: self._split_data(data, name) for name, data in {"X": X, **datasets}.items()}
        has_image_batch = any(getattr(data, "ndim", 0) == 4 for data in inputs["X"].values())
        self.parts: dict[Any, InputPart] = {}
        for name in self._names:
            with _name_input_in_errors(name):
                self.parts[name] = InputPart(
                    {dataset_name: data[name] for dataset_name, data in inputs.items()},
                    features.get(name),
                    name in fixed_names,
                    has_2d_convolution and not has_image_batch,
                )
        offsets = accumulate((prod(part.shape) for part in self.parts.values()), initial=0)
        slices = (slice(start, stop) for start, stop in pairwise(offsets))
        self.element_slices = dict(zip(self._names, slices, strict=True))
        self.varied_parts = {name: part for name, part in self.parts.items() if not part.is_fixed}
        self.has_integers = any(part.integer_dtype for part in self.parts.values())
        self.varies_integers = any(part.integer_dtype for part in self.varied_parts.values())
        self.feature_mask = self._build_feature_mask()
        if fixed_names:
            self.is_fixed = self.feature_mask.feature_ids == NEVER_REMOVED
        self.layout = {
            "inputs": {name: self._describe_input(name) for name in self.varied_parts},
            "fixed_inputs": [name for name in self._names if name in fixed_names],
        }

    @cached_property
    def region_mask(self) -> FeatureMask:
        """Groups the features into the regions that are removed together: tiles and columns."""
        region_ids = []
        names: list[str] = []
        for name, part in self.varied_parts.items():
            part_ids, labels = part.find_regions()
            region_ids.append(len(names) + part_ids)
            names += _format_names(name, labels)
        return FeatureMask.from_ids(np.concatenate(region_ids), names)

    @property
    def channel_ids(self) -> IntArray:
        """Number each table column, and each other input as a whole."""
        starts_channel = self.is_column
        starts_channel[[self.element_slices[name].start for name in self.varied_parts]] = True
        return (starts_channel.cumsum() - 1).clip(min=0)

    @property
    def is_column(self) -> BoolArray:
        """Whether each element is a column of a table that isn't fixed."""
        is_column = np.zeros(self.feature_mask.feature_ids.size, dtype=bool)
        for _, elements in self._iter_tables():
            is_column[elements] = True
        return is_column

    @property
    def is_index(self) -> BoolArray:
        """Whether each element is such a column, and holds indices."""
        is_index = self.is_column
        for codec, elements in self._iter_tables():
            is_index[elements] = codec.is_index
        return is_index

    def encode(self, data: Any, name: str = "X") -> FloatArray:
        elements = []
        for input_name, values in self._split_data(data, name).items():
            with _name_input_in_errors(input_name):
                elements.append(self.parts[input_name].encode(values, name))
        return np.concatenate(elements, axis=1)

    def decode(self, inputs: FloatArray) -> Any:
        return self.map_inputs(InputPart.decode, inputs)

    def map_inputs(self, convert: Callable[[InputPart, Any], Any], inputs: Any) -> Any:
        """Convert each input's elements in an array or tensor, into a dict or a tuple like `X`."""
        values = {
            name: convert(part, inputs[:, self.element_slices[name]])
            for name, part in self.parts.items()
        }
        return values if self._is_mapping else tuple(values.values())

    def call_model(self, function: Callable[..., Any], data: Any) -> Any:
        return function(**data) if self._is_mapping else function(*data)

    def check_numeric(self, consumer: str) -> None:
        for name, part in self.parts.items():
            with _name_input_in_errors(name):
                part.codec.check_numeric(consumer)

    def aggregate_gradients(self, gradients: FloatArray) -> FloatArray:
        for codec, elements in self._iter_tables():  # it refuses groups of columns
            codec.aggregate_gradients(gradients[:0, elements])
        return self.feature_mask.aggregate(gradients)

    def join_values(self, result: Any) -> Any:
        """Convert one array per input, in its shape, to shape (row_count, element_count).

        Args:
            result: A dict or a tuple, with or without the fixed inputs.

        Returns:
            Values per element. A tuple of other shapes, or any other `result`, is returned as is.
        """
        values = result
        if isinstance(result, tuple) and len(result) in (len(self.parts), len(self.varied_parts)):
            names = self.parts if len(result) == len(self.parts) else self.varied_parts
            values = dict(zip(names, result, strict=True))
        if not isinstance(values, Mapping):
            return result
        arrays = {name: to_numpy(values.get(name)) for name in self.varied_parts}
        row_shape = next(iter(arrays.values())).shape[:1]
        elements = np.zeros((*row_shape, self.feature_mask.feature_ids.size))
        for name, part in self.varied_parts.items():
            if row_shape and arrays[name].shape == (*row_shape, *part.row_shape):
                elements[:, self.element_slices[name]] = part.from_user_layout(arrays[name])
            elif isinstance(result, tuple):  # it may be (values, base_values)
                return result
            else:
                raise InputError(
                    f"The values of input {name!r} have shape {arrays[name].shape}, but its rows "
                    f"have shape {part.row_shape}. Return one array per input, in its shape."
                )
        return elements

    def mark_indices(self, is_index: BoolArray) -> None:
        """Record table columns that the model reads as indices, by an (element_count,) mask."""
        for codec, elements in self._iter_tables():
            codec.mark_indices(is_index[elements])

    def _iter_tables(self) -> Iterator[tuple[TableCodec, slice]]:
        """Yield the codec and the elements of each table that isn't fixed."""
        for name, part in self.varied_parts.items():
            if isinstance(part.codec, TableCodec):
                yield part.codec, self.element_slices[name]

    def _split_data(self, data: Any, name: str) -> dict[Any, Any]:
        """Return a dataset's inputs in the order of X, after checking their names and lengths."""
        if isinstance(data, tuple | list) and not self._is_mapping:
            data = dict(enumerate(data))
        elif not isinstance(data, Mapping) or not self._is_mapping:
            raise InputError(
                f"{name} is a {type(data).__name__}, but X is a "
                f"{'dict' if self._is_mapping else 'tuple'} of inputs. Pass {name} in that form."
            )
        if data.keys() != set(self._names):
            raise InputError(
                f"{name} has the inputs {format_list(data)}, but X has {format_list(self._names)}. "
                "Pass the same inputs, including the fixed ones."
            )
        row_counts = {key: _count_rows(data[key], f"{name}[{key!r}]") for key in self._names}
        first_name = self._names[0]
        for key, row_count in row_counts.items():
            if row_count != row_counts[first_name]:
                raise InputError(
                    f"{name}[{key!r}] has {row_count} rows, but {name}[{first_name!r}] has "
                    f"{row_counts[first_name]}. Pass one row of every input per example."
                )
        for key, other_key in permutations(self._names, 2):
            check_row_order(data[key], data[other_key], f"{name}[{key!r}]")
        return {key: data[key] for key in self._names}

    def _build_feature_mask(self) -> FeatureMask:
        feature_ids = np.full(self.element_slices[self._names[-1]].stop, NEVER_REMOVED)
        names: list[str] = []
        for name, part in self.varied_parts.items():
            part_ids = part.feature_mask.feature_ids.ravel()
            feature_ids[self.element_slices[name]] = len(names) + part_ids
            names += _format_names(name, part.feature_mask.names)
        return FeatureMask.from_ids(feature_ids, names)

    def _describe_input(self, name: Any) -> dict[str, Any]:
        """Return an input's entry in `layout`, with each element's feature in the user's axes."""
        part = self.parts[name]
        feature_ids = self.feature_mask.feature_ids[self.element_slices[name]]
        return {
            "data_kind": part.codec.kind,
            "layout": dict(part.codec.layout),
            "has_user_features": part.has_user_features,
            "feature_ids": part.to_user_layout(feature_ids)[0, ...].copy(),
        }


def _count_rows(data: Any, name: str) -> int:
    try:
        shape = data.shape if hasattr(data, "shape") else np.shape(data)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in shape. Pad them to one shape.") from error
    if not len(shape):
        raise InputError(
            f"{name} is a single {type(data).__name__}, but an input needs rows on its first axis. "
            "Bind a constant argument in a wrapper of the model."
        )
    check_input_size(data, name)
    return int(shape[0])


def _resolve_fixed_names(fixed_inputs: Any, names: list[Any]) -> set[Any]:
    """Validate `fixed_inputs`, and add the masks in a tokenizer's output."""
    if fixed_inputs is None:
        fixed_inputs = []
    elif isinstance(fixed_inputs, str) or not isinstance(fixed_inputs, Iterable):
        fixed_inputs = [fixed_inputs]
    fixed_names = set(_TOKENIZER_MASK_NAMES) & set(names)
    for name in fixed_inputs:
        if name not in names:
            raise build_unknown_error("input in fixed_inputs", name, names)
        fixed_names.add(name)
    if len(fixed_names) == len(names):
        raise InputError(
            f"All inputs of X ({format_list(names)}) are fixed, so none is left to explain. "
            "Remove one from fixed_inputs."
        )
    return fixed_names


def _check_features(features: Any, names: list[Any], fixed_names: Collection[Any]) -> Any:
    """Validate `features=`, and return it as a mapping."""
    varied_names = [name for name in names if name not in fixed_names]
    if features is not None and not isinstance(features, Mapping):
        raise InputError(
            f"features is {features!r}, but X has several inputs. Pass a dict by input, such as "
            f"{{{varied_names[0]!r}: {features!r}}}."
        )
    for name in features or ():
        if name not in varied_names:
            raise build_unknown_error("input in features", name, varied_names)
    return features or {}


def _format_names(input_name: Any, labels: Iterable[Any]) -> list[str]:
    """Name features like "metadata[age]"; an input of scalars has no label."""
    prefix = input_name if isinstance(input_name, str) else f"input {input_name}"
    return [prefix if label == "" else f"{prefix}[{label}]" for label in labels]


@contextmanager
def _name_input_in_errors(name: Any) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"In input {name!r}: {error}") from error
