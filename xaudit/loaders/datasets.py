"""Loading of data files as model inputs, labels and subgroups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xaudit.data.grid.image_files import load_image_directory
from xaudit.data.table.column_type import TEXT, ColumnType
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.loaders.arrays import ARRAY_SUFFIXES, read_array
from xaudit.loaders.headers import name_input_columns
from xaudit.loaders.labels import read_label_columns
from xaudit.loaders.numbers import parse_numeric_columns
from xaudit.loaders.raw_table import RawTable, normalize_name
from xaudit.loaders.schema import ModelSchema
from xaudit.loaders.table_files import WORKBOOK_SUFFIXES, Dialect, read_raw_table
from xaudit.loaders.values import convert_columns, format_cell, infer_column_type

_SUBDIRECTORY_COLUMN = "folder"  # the only column of an image directory, as in `--label folder`


@dataclass(frozen=True)
class DataSource:
    """The location of a dataset.

    Attributes:
        name: A path, optionally followed by `#` and the name of a sheet or an array.
        label_column: The column, npz array or npy file that contains the labels. The columns of
            several targets are separated by commas.
        group_column: The column, npz array or npy file that contains the subgroups.
        weight_column: The column, npz array or npy file that contains the sample weights.
    """

    name: str
    label_column: str | None = None
    group_column: str | None = None
    weight_column: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """User options that apply to all data files.

    Attributes:
        dialect: The format of delimited text files.
        text_column: The column that contains the inputs of a text model.
        dropped_columns: Columns to ignore.
        categorical_columns: Columns not to parse as numbers.
        class_names: The labels that the files use, in the order of the model's classes.
    """

    dialect: Dialect = field(default_factory=Dialect)
    text_column: str | None = None
    dropped_columns: Sequence[str] = ()
    categorical_columns: Sequence[str] = ()
    class_names: Sequence[str] = ()


@dataclass
class Dataset:
    """A loaded dataset.

    Attributes:
        source: The location that it was read from.
        table: The raw cells and notes; for arrays and images, only the label and group columns.
        X: The inputs: a DataFrame, an array, or a list of strings or images.
        y: Labels of shape (row_count,), or a frame with one column per target.
        groups: Subgroup names of shape (row_count,).
        sample_weight: Weights of shape (row_count,).
    """

    source: DataSource
    table: RawTable
    X: Any = None
    y: np.ndarray | pd.DataFrame | None = None
    groups: np.ndarray | None = None
    sample_weight: np.ndarray | None = None


def resolve_path(name: str) -> tuple[Path, str | None]:
    """Resolve `path` or `path#member`, and raise InputError if the path doesn't exist.

    Args:
        name: A path, optionally followed by `#` and the name of a sheet or an array.

    Returns:
        The path, and the name of the sheet or array or None.
    """
    if Path(name).exists():
        return Path(name), None
    file_name, _, member_name = name.rpartition("#")
    path = Path(file_name)
    if path.suffix.lower() not in (".npz", *WORKBOOK_SUFFIXES) or not path.is_file():
        raise InputError(f"{name} doesn't exist.")
    return path, member_name


def read_datasets(
    sources: Mapping[str, DataSource], schema: ModelSchema, options: ReadOptions
) -> dict[str, Dataset]:
    """Read datasets together, so that a column has the same name and type in all of them.

    Args:
        sources: The sources by role. The first table is the primary one: column options are
            validated against it, and it receives the notes.
        schema: The schema of the model.
        options: The user's options.

    Returns:
        The datasets by role.
    """
    model_classes = schema.classes or schema.class_names
    if model_classes and options.class_names and len(model_classes) != len(options.class_names):
        raise InputError(
            f"--classes has {len(options.class_names)} names, but the model has "
            f"{len(model_classes)} classes. Pass one name per class."
        )
    named_columns = [options.text_column]
    for source in sources.values():
        named_columns += [source.label_column, source.group_column, source.weight_column]
        if "," in (source.label_column or ""):
            named_columns += str(source.label_column).split(",")
    column_names = [
        *(schema.column_names or ()),
        *options.dropped_columns,
        *filter(None, named_columns),
    ]
    datasets = {
        role: _read_source(source, column_names, options.dialect)
        for role, source in sources.items()
    }
    if tabular := [dataset for dataset in datasets.values() if dataset.X is None]:
        if options.text_column or schema.is_text_model:
            _set_text_inputs(tabular, options)
        else:
            _set_table_inputs(tabular, schema, options)
    for dataset in datasets.values():
        table = dataset.table
        if label_headers := _require_label_headers(dataset):
            dataset.y = read_label_columns(
                table, label_headers, schema, options.class_names, options.dialect.decimal
            )
        if dataset.source.group_column is not None:
            column = table.frame[table.require_header(dataset.source.group_column, "--groups")]
            dataset.groups = np.array([format_cell(cell).strip() or None for cell in column])
        if dataset.source.weight_column is not None:
            header = table.require_header(dataset.source.weight_column, "--sample-weight")
            weights = parse_numeric_columns(table, [header], options.dialect.decimal)
            dataset.sample_weight = weights[header]
    return datasets


def _read_source(source: DataSource, column_names: list[str], dialect: Dialect) -> Dataset:
    """Read one source. For a table file, `X` remains None."""
    path, member_name = resolve_path(source.name)
    if path.is_dir():
        return _read_images(source, path)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return _read_arrays(source, path, member_name)
    return Dataset(source, read_raw_table(path, member_name, column_names, dialect))


def _read_images(source: DataSource, directory: Path) -> Dataset:
    images, image_paths, skipped_count = load_image_directory(directory)
    subdirectories = [path.parent.as_posix() for path in image_paths]
    frame = pd.DataFrame({_SUBDIRECTORY_COLUMN: subdirectories}, dtype=object)
    table = RawTable(str(directory), frame)
    if skipped_count:
        table.notes.append(
            f"Skipped {skipped_count} of the files in {directory}, which aren't images."
        )
    return Dataset(source, table, images)


def _read_arrays(source: DataSource, path: Path, array_name: str | None) -> Dataset:
    inputs = read_array(path, array_name, exclude=source.label_column)
    columns: dict[str, np.ndarray] = {}
    for name in filter(None, (source.label_column, source.group_column, source.weight_column)):
        if name.endswith(".npy"):
            column = read_array(Path(name))
        elif path.suffix.lower() == ".npz":
            column = read_array(path, name)
        else:
            raise InputError(f"{path} has no column {name!r}. Pass an npy file that contains it.")
        if (
            name == source.label_column
            and column.shape[:-1] == (len(inputs),)
            and column.shape[1] > 1
        ):
            headers = list(map(str, range(column.shape[1])))
            columns |= dict(zip(headers, column.T, strict=True))
            source = replace(source, label_column=",".join(headers))
            continue
        if column.shape not in ((len(inputs),), (len(inputs), 1)):
            raise InputError(
                f"{name} has shape {column.shape}, but {source.name} has {len(inputs)} rows. "
                "Pass one value per row."
            )
        columns[name] = column.ravel()
    return Dataset(source, RawTable(str(path), pd.DataFrame(columns)), inputs)


def _require_label_headers(dataset: Dataset) -> list[str]:
    """Return the header that `--label` names, or else those in its comma-separated list."""
    table = dataset.table
    name = dataset.source.label_column
    if name is None:
        return []
    names = name.split(",") if table.find_header(name) is None else [name]
    return [table.require_header(name, "--label") for name in names]


def _get_input_headers(dataset: Dataset, primary: Dataset, options: ReadOptions) -> list[str]:
    """Return the headers of `dataset` that are neither labels nor dropped."""
    for name in options.dropped_columns:
        primary.table.require_header(name, "--drop")
    label_columns = _require_label_headers(dataset) + _require_label_headers(primary)
    if dataset.source.weight_column is not None:
        dataset.table.require_header(dataset.source.weight_column, "--sample-weight")
    excluded = set(map(dataset.table.find_header, [*options.dropped_columns, *label_columns]))
    return [header for header in dataset.table.frame.columns if header not in excluded]


def _exclude_column(headers: list[str], name: str | None) -> list[str]:
    return [header for header in headers if normalize_name(header) != normalize_name(name)]


def _set_text_inputs(datasets: list[Dataset], options: ReadOptions) -> None:
    """Set `X` of each dataset to the strings in its text column."""
    name = options.text_column
    if name is None:
        primary = datasets[0]
        headers = _get_input_headers(primary, primary, options)
        headers = _exclude_column(headers, primary.source.group_column)
        for dataset in datasets:
            headers = _exclude_column(headers, dataset.source.weight_column)
        if not headers:
            raise InputError(
                f"The model takes text, but {primary.table.name} has no input column. "
                "Add a column of texts."
            )
        if len(headers) > 1:
            raise InputError(
                f"The model takes one text column, but {primary.table.name} has "
                f"{format_list(headers)}. Select one with --text."
            )
        name = headers[0]
    for dataset in datasets:
        header = dataset.table.require_header(name, "--text")
        dataset.X = list(map(format_cell, dataset.table.frame[header]))


def _set_table_inputs(datasets: list[Dataset], schema: ModelSchema, options: ReadOptions) -> None:
    """Set `X` of each dataset to a DataFrame with the model's columns, order and types."""
    primary = datasets[0]
    for dataset in datasets:
        if schema.column_names and not dataset.table.has_header:
            _name_columns(dataset, primary, schema.column_names, options)
    column_names = list(schema.column_names or _infer_column_order(datasets, schema, options))
    headers_by_dataset = [dataset.table.require_headers(column_names) for dataset in datasets]
    primary_headers = headers_by_dataset[0]
    input_headers = pd.Index(_get_input_headers(primary, primary, options))
    if excluded := [header for header in primary_headers if header not in input_headers]:
        raise InputError(
            f"The model uses {format_list(excluded)} as input. Don't pass an input column to "
            "--label or --drop."
        )
    column_types = _resolve_column_types(datasets, headers_by_dataset, schema, options)
    # LightGBM stores spaces in column names as underscores, and accepts both spellings.
    frame_columns = [
        header if header.replace(" ", "_") == name else name
        for header, name in zip(primary_headers, column_names, strict=True)
    ]
    for dataset, headers in zip(datasets, headers_by_dataset, strict=True):
        types_by_header = dict(zip(headers, column_types, strict=True))
        dataset.X = convert_columns(dataset.table, types_by_header, options.dialect.decimal)
        dataset.X.columns = frame_columns
    if unused := list(input_headers[~input_headers.isin(primary_headers)]):
        primary.table.notes.append(f"The model doesn't use {format_list(unused)}; ignored.")


def _name_columns(
    dataset: Dataset, primary: Dataset, input_names: Sequence[str], options: ReadOptions
) -> None:
    """Name the input columns of a file without a header after the model's, by position."""
    headers = dataset.table.frame.columns
    if len(headers) == len(input_names) and dataset.source.label_column is None:
        input_headers = list(headers)  # a background file need not have the labels
    else:
        input_headers = _get_input_headers(dataset, primary, options)
    if len(input_headers) > len(input_names):
        input_headers = _exclude_column(input_headers, dataset.source.weight_column)
    if len(input_headers) == len(input_names) + 1:
        input_headers = _exclude_column(input_headers, primary.source.group_column)
    other_headers = set(headers).difference(input_headers)
    dataset.table = name_input_columns(dataset.table, input_names, other_headers)
    if dataset.source.group_column in input_headers:
        group_column = input_names[input_headers.index(dataset.source.group_column)]
        dataset.source = replace(dataset.source, group_column=group_column)


def _infer_column_order(
    datasets: list[Dataset], schema: ModelSchema, options: ReadOptions
) -> list[str]:
    """Return the input columns for a model that stores no column names."""
    primary = datasets[0]
    # The training set, the only other dataset with labels, is the best evidence of the order.
    reference = next((dataset for dataset in datasets[1:] if dataset.source.label_column), primary)
    names = _get_input_headers(reference, primary, options)
    if schema.column_count != len(names):
        names = _exclude_column(names, reference.source.weight_column)
    if schema.column_count == len(names) - 1:
        names = _exclude_column(names, primary.source.group_column)
    if schema.column_count not in (None, len(names)) or not names:
        raise InputError(
            f"The model takes {schema.column_count or 'its'} columns by position, but "
            f"{reference.table.name} has {len(names)}: {format_list(names, 30)}. Specify the label "
            "column with --label, and exclude other columns with --drop."
        )
    primary.table.notes.append(
        f"The model stores no column names, so it was passed {format_list(names)}, in that order."
    )
    return names


def _resolve_column_types(
    datasets: list[Dataset],
    headers_by_dataset: list[list[str]],
    schema: ModelSchema,
    options: ReadOptions,
) -> list[ColumnType]:
    """Take each type from the model's categories, `--category`, the schema or the cells."""
    primary_table = datasets[0].table
    categorical_headers = {
        primary_table.require_header(name, "--category") for name in options.categorical_columns
    }
    column_types = []
    for index, headers in enumerate(zip(*headers_by_dataset, strict=True)):
        column_type = schema.column_types.get(index, schema.default_type)
        has_categories = column_type is not None and column_type.categories is not None
        if headers[0] in categorical_headers and not has_categories:
            column_type = TEXT
        if column_type is None:
            columns = [
                dataset.table.frame[header]
                for dataset, header in zip(datasets, headers, strict=True)
            ]
            column_type = infer_column_type(columns, primary_table.is_typed)
        column_types.append(column_type)
    return column_types
