"""The base result class, which every explainer returns and every metric takes."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from importlib import import_module
from math import prod
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, select_rows
from xaudit.errors import InputError
from xaudit.formatting import format_count, format_list
from xaudit.results.input_values import select_input_rows, split_by_input
from xaudit.results.interactions import check_interaction_values, describe_strongest_pair
from xaudit.spooling import find_nonfinite_rows, is_spooled
from xaudit.validation import build_unknown_error

type Meaning = Literal["contribution", "sensitivity", "importance"]
type OutputScale = Literal["raw", "probability", "margin"]
type PredictionTask = Literal[
    "binary", "multiclass", "multilabel", "regression", "anomaly", "clustering"
]
MEANINGS: tuple[Meaning, ...] = get_args(Meaning.__value__)
PREDICTION_TASKS: tuple[PredictionTask, ...] = get_args(PredictionTask.__value__)
SUMMARY_KINDS = ("summary", "loss_share")  # their values are the same in every row
TARGET_NOUNS = {"multilabel": "label", "regression": "output", "clustering": "cluster"}

# Metadata of fields with one entry per row, which indexing and concatenation then include.
PER_ROW = {"per_row": True}
# The setting which says that `base_values` are a surrogate's intercepts, not a reference's output.
INTERCEPT_SETTING = "has_intercept"
# The setting which says that some sensitivities of numeric columns are effects of keeping an index.
INDEX_SETTING = "has_indices"
# Replaces what may hold a training row, in a result that is saved without rows.
OMITTED = "left out, as it may reveal a training row"
MAX_DISPLAYED_ROWS = 5
MAX_DISPLAYED_FEATURES = 4


class FrozenMapping(Mapping[str, Any]):
    """A read-only mapping that, unlike a mapping proxy, can be copied and pickled."""

    def __init__(self, items: Mapping[str, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, name: str) -> Any:
        return self._items[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


class TransientReference:
    """An in-memory reference that copies share and that is empty after pickling or hashing."""

    __slots__ = ("value",)

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """An immutable value for each row and feature, with the metadata needed to interpret it.

    Attributes:
        values: Values in the user's features, of shape (row_count, *feature_shape).
        feature_names: One name per column of `flat`.
        method: Name of the method that computed the values.
        meaning: A `contribution` relative to the reference, a `sensitivity` per unit of the
            feature, or an unsigned `importance`.
        target: The explained class, label, cluster, output index or continuation of each row; None
            for a regression with one output.
        target_token_ids: For a language model, the scored tokens of each row's continuation.
        output: The explained output scale: `raw`, `probability` or `margin`.
        task: The model's prediction task, if it is known.
        scale_name: The scale in words, such as "log-odds", if it is known.
        prediction: The model's output for each row's target, of shape (row_count,).
        base_values: The output at the reference, of shape (row_count,); None if the method has
            no reference.
        error: The method's estimate of each value's error; zero if exact, None if unknown.
        reference: Description of the baseline or background.
        seed: The seed that the method ran with.
        settings: The method's options.
        data: The explained rows, in the user's container type.
        data_kind: `table`, `image`, `volume`, `text`, `series`, or `composite` for several inputs.
        lengths: Number of words or superpixels in each row. Values beyond it are zero padding.
        words: The words of each text, or the features of each prompt.
        regions: For patches, superpixels and windows, the column of `flat` that each pixel or
            time step belongs to.
        layout: The segmentation of images, series or prompts into features, and any channel axis.
        interaction_values: As in shap, each pair's interaction divided between its two entries and
            the main effects on the diagonal, of shape (row_count, feature_count, feature_count).
            They sum over the last axis to `values`. None if the method has no pairs.
        interaction_error: The `error` of each of those.
    """

    kind: ClassVar[str] = "attribution"  # overridden by subclasses
    has_input_features: ClassVar[bool] = True  # False if the features are concepts or neurons

    values: FloatArray = field(metadata=PER_ROW)
    feature_names: tuple[Any, ...]
    method: str = "values"
    meaning: Meaning = "contribution"
    target: np.ndarray | None = field(default=None, metadata=PER_ROW)
    output: OutputScale = "raw"
    prediction: FloatArray | None = field(default=None, metadata=PER_ROW)
    base_values: FloatArray | None = field(default=None, metadata=PER_ROW)
    error: FloatArray | None = field(default=None, metadata=PER_ROW)
    reference: str | None = None
    seed: int | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    data: Any = field(default=None, metadata=PER_ROW)
    data_kind: str = "table"
    lengths: IntArray | None = field(default=None, metadata=PER_ROW)
    words: tuple[tuple[str, ...], ...] | None = field(default=None, metadata=PER_ROW)
    regions: IntArray | None = field(default=None, metadata=PER_ROW)
    layout: Mapping[str, Any] = field(default_factory=dict)
    task: PredictionTask | None = field(default=None, kw_only=True)
    scale_name: str | None = field(default=None, kw_only=True)
    target_token_ids: tuple[tuple[int, ...], ...] | None = field(
        default=None, metadata=PER_ROW, kw_only=True
    )
    interaction_values: FloatArray | None = field(default=None, metadata=PER_ROW, kw_only=True)
    interaction_error: FloatArray | None = field(default=None, metadata=PER_ROW, kw_only=True)
    # The explainer that made it, for `xaudit.measure`. It may hold a lambda, so it isn't stored.
    explainer: TransientReference = field(default=TransientReference(), compare=False, kw_only=True)
    # The function given as `target=`, likewise.
    target_function: TransientReference = field(
        default=TransientReference(), compare=False, kw_only=True
    )

    def __post_init__(self) -> None:
        if self.meaning not in MEANINGS:
            raise build_unknown_error("meaning", self.meaning, MEANINGS)
        object.__setattr__(self, "values", np.asarray(self.values, dtype=float))
        object.__setattr__(self, "feature_names", tuple(self.feature_names))
        object.__setattr__(self, "settings", FrozenMapping(self.settings))
        object.__setattr__(self, "layout", FrozenMapping(self.layout))
        for name, value in self._get_per_row_fields().items():
            # A read-only view can still change through its base array.
            if isinstance(value, np.ndarray) and (value.flags.writeable or value.base is not None):
                frozen = value.view() if is_spooled(value) else value.copy()
                frozen.flags.writeable = False
                object.__setattr__(self, name, frozen)
        if self.values.ndim < 2 or self.flat.shape[1] != len(self.feature_names):
            raise InputError(
                f"values has shape {self.values.shape}, but {len(self.feature_names)} features "
                "per row are expected. Pass one row of values per explained row."
            )
        nonfinite_indices = find_nonfinite_rows(self.flat)
        if nonfinite_indices.size:
            raise InputError(
                f"The values are NaN or infinite in row {format_list(nonfinite_indices)}, "
                "but must be finite."
            )
        if self.interaction_values is not None:
            check_interaction_values(self.interaction_values, self.flat)

    @property
    def flat(self) -> FloatArray:
        """The values, of shape (row_count, feature_count) for any feature shape."""
        return self.values.reshape(len(self.values), prod(self.values.shape[1:]))

    @property
    def input_values(self) -> dict[Any, FloatArray]:
        """The values of each of several inputs in its own shape, by key or index.

        A feature's value is divided evenly among its elements. Fixed inputs have no entry.
        """
        if self.data_kind != "composite" or not self.has_input_features:
            raise AttributeError("input_values needs an explanation of several inputs. Use values.")
        return split_by_input(self.flat, self.layout)

    @property
    def heat(self) -> FloatArray:
        """The heatmap: the value of the feature that each pixel or time step belongs to.

        Its shape is (row_count, height, width), with a depth axis for volumes, or
        (row_count, channel_count, step_count).
        """
        if self.regions is None:
            return self.values
        feature_ids = self.regions.reshape(len(self), -1)
        return np.take_along_axis(self.flat, feature_ids, axis=1).reshape(self.regions.shape)

    @property
    def signal(self) -> FloatArray:
        """The explained images, volumes or series: (row_count, channel_count, *spatial_shape)."""
        data = self.data.cpu().double().numpy() if hasattr(self.data, "cpu") else self.data
        inputs = np.array(list(map(np.asarray, data)) if isinstance(data, list) else data, float)
        if inputs.ndim == {"image": 3, "volume": 4}.get(self.data_kind, 2):
            return inputs[:, None]
        return np.moveaxis(inputs, -1, 1) if self.layout.get("channels") == "last" else inputs

    @property
    def output_description(self) -> str:
        """The explained quantity in words."""
        return self.scale_name or f"{self.output} output"

    def format_target(self, row_index: int, default: str) -> str:
        """Return the target of row `row_index`, as in "class 1"; `default` without targets."""
        if self.target is None:
            return default
        if self.target_token_ids is not None:
            return f"continuation {self.target[row_index]!r}"
        return f"{TARGET_NOUNS.get(self.task or '', 'class')} {self.target[row_index]}"

    @property
    def heading(self) -> str:
        """A one-line description of the explanation."""
        reference = f", against {self.reference}" if self.reference else ""
        feature_noun = "concepts" if self.kind == "concept" else "features"
        return (
            f"{self.method}: {self.meaning} of {len(self.feature_names)} {feature_noun} to the "
            f"{self.output_description}, {format_count(len(self), 'row')}{reference}"
        )

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, key: Any) -> Self:
        """Select rows by index, slice or boolean mask. An integer keeps the row axis."""
        row_indices = np.atleast_1d(np.arange(len(self))[key])
        selected = {
            name: select_input_rows(value, row_indices)
            if name == "data" and self.data_kind == "composite"
            else select_rows(value, row_indices)
            for name, value in self._get_per_row_fields().items()
        }
        return replace(self, **selected)

    @classmethod
    def concatenate(cls, explanations: Sequence[Self]) -> Self:
        """Concatenate the rows of several explanations.

        Args:
            explanations: Results of one method. The first supplies the fields that are not per row.

        Returns:
            One explanation of all rows, whose `data` is None.
        """
        concatenated: dict[str, Any] = {"data": None}
        for name, first_value in explanations[0]._get_per_row_fields().items():
            if name != "data":
                values = [getattr(explanation, name) for explanation in explanations]
                is_array = isinstance(first_value, np.ndarray)
                concatenated[name] = np.concatenate(values) if is_array else sum(values, ())
        return replace(explanations[0], **concatenated)

    def reorder_features(self, names: Sequence[Any]) -> Self:
        """Reorder the features.

        Args:
            names: A permutation of `feature_names`.

        Returns:
            The explanation with its columns in the order of `names`.
        """
        if tuple(names) == self.feature_names:
            return self
        indices_by_name = {name: index for index, name in enumerate(self.feature_names)}
        if unmatched_names := set(names) ^ set(indices_by_name):
            raise InputError(
                f"{self.method} explains other features than expected: "
                f"{format_list(unmatched_names)} are in only one of the two feature sets. "
                "Use the same columns and grouping for both."
            )
        order = [indices_by_name[name] for name in names]
        error = None if self.error is None else self.error[:, order]
        matrices: dict[str, Any] = {
            name: value[:, np.c_[order], order]
            for name in ("interaction_values", "interaction_error")
            if (value := getattr(self, name)) is not None
        }
        values = self.values[:, order]
        return replace(self, values=values, error=error, feature_names=tuple(names), **matrices)

    def check_output_scale(self, expected: OutputScale) -> None:
        """Raise `InputError` unless the explained output scale is `expected`."""
        if self.output != expected:
            raise InputError(
                f"{self.method} explains the {self.output} output, not the {expected} output, and "
                f"the two can't be compared. Pass output={self.output!r}."
            )

    def to_frame(self) -> pd.DataFrame:
        """Convert the values to a data frame.

        Returns:
            A frame of shape (row_count, feature_count), with the index of `data` if it has one.
            For text, one record per word, with the columns row, position, word and value.
        """
        if self.words is not None:
            records = [
                (row_index, position, word, self.flat[row_index, position])
                for row_index, words in enumerate(self.words)
                for position, word in enumerate(words)
            ]
            return pd.DataFrame(records, columns=["row", "position", "word", "value"])
        index = self.data.index if isinstance(self.data, pd.DataFrame) else None
        return pd.DataFrame(self.flat.copy(), index=index, columns=list(self.feature_names))

    def to_shap(self, target: Any = None) -> Any:
        """Convert the explanation for shap's plots, with one target in all rows.

        Args:
            target: One of the rows' targets; by default the only one, or the greater of two
                classes. Rows of a binary model's other class are negated, and others are dropped.

        Returns:
            A `shap.Explanation`. It includes `data` if the inputs correspond to the features.

        Raises:
            InputError: If no row explains `target`, or if rows must be dropped and it is None.
        """
        return import_module("xaudit.report.shap_conversion").convert_to_shap(self, target)

    def omit_training_rows(self) -> Self:
        """Return the explanation without training and background rows, to save or to share."""
        return import_module("xaudit.report.training_rows").omit_from_explanation(self)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save the explanation for `xaudit.load`.

        Args:
            directory: A new or empty directory, or one with a saved explanation to replace.
        """
        import_module("xaudit.serialization").save(self, directory)

    def describe(self, rows: Iterable[int], row_labels: Iterable[int] | None = None) -> str:
        """Format rows as text.

        Args:
            rows: Indices of the rows to format.
            row_labels: The row number to print for each. By default, its index.

        Returns:
            The heading, followed by one entry per row.
        """
        row_indices = list(rows)
        labels = row_indices if row_labels is None else row_labels
        lines = [
            f"  row {label} {self.format_row(row_index)}"
            for label, row_index in zip(labels, row_indices, strict=True)
        ]
        return "\n".join([self.heading, *lines])

    def format_row(self, row_index: int) -> str:
        """Format one row for `describe`. Subclasses override this.

        Args:
            row_index: Index of the row.

        Returns:
            Its prediction, and the features with the largest magnitudes.
        """
        names = self.feature_names if self.words is None else self.words[row_index]
        length = len(names) if self.lengths is None else self.lengths[row_index]
        values = self.flat[row_index, :length]
        top_indices = np.argsort(-np.abs(values), kind="stable")[:MAX_DISPLAYED_FEATURES]
        label = self.format_target(row_index, "output")
        output = "" if self.prediction is None else f" = {self.prediction[row_index]:.4g}"
        terms = ", ".join(f"{names[index]} {values[index]:+.3g}" for index in top_indices)
        if self.interaction_values is not None:
            terms += describe_strongest_pair(self.interaction_values[row_index], names)
        return f"{label}{output}: {terms}"

    def _repr_html_(self) -> str:
        return import_module("xaudit.report.notebook").render_notebook_html(self)

    def __repr__(self) -> str:
        return self.describe(range(min(len(self), MAX_DISPLAYED_ROWS)))

    def _get_per_row_fields(self) -> dict[str, Any]:
        """Return the `PER_ROW` fields that are not None, by name."""
        names = _get_per_row_names(type(self))  # type: ignore[arg-type]
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@cache
def _get_per_row_names(explanation_class: type[Explanation]) -> tuple[str, ...]:
    return tuple(item.name for item in fields(explanation_class) if item.metadata.get("per_row"))
