"""Conversion of the shared options of the commands that load a model to library arguments."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import xaudit
from xaudit.cli.options import InputOptions, RetrainingOptions, split_names
from xaudit.cli.terminal import print_text
from xaudit.errors import InputError
from xaudit.explainers.registry import Explainer
from xaudit.loaders.datasets import Dataset, DataSource, ReadOptions, read_datasets, resolve_path
from xaudit.loaders.models import infer_schema, is_attribute_reference, load_attribute, load_model
from xaudit.loaders.schema import ModelSchema
from xaudit.loaders.table_files import Dialect
from xaudit.loaders.values import CategoryMatcher
from xaudit.validation import build_unknown_error


@dataclass(frozen=True)
class LoadedInputs:
    """The model and the data that the options name.

    Attributes:
        model: The loaded model.
        datasets: The datasets by role: "data", and optionally "train" and "background".
        dialect: The format of delimited text files.
        shared_arguments: Keyword arguments that both `xaudit.audit` and `xaudit.explain` take.
        notes: Messages to save with an audit. They contain no cell values.
    """

    model: Any
    datasets: dict[str, Dataset]
    dialect: Dialect
    shared_arguments: dict[str, Any]
    notes: list[str]


def load_inputs(options: InputOptions, sources: Mapping[str, DataSource]) -> LoadedInputs:
    """Load the model, `sources` and the background, and print the loaders' notes to stderr."""
    dialect = _build_dialect(options)
    if options.background is not None:
        sources = {**sources, "background": DataSource(options.background)}
    for source in sources.values():
        resolve_path(source.name)  # reject an invalid path before the slow loading of the model
    model = load_model(options.model, options.allow_pickle, split_names(options.trust))
    schema = infer_schema(model)
    class_names = split_names(options.classes)
    read_options = ReadOptions(
        dialect=dialect,
        text_column=options.text,
        dropped_columns=options.drop or (),
        categorical_columns=options.category or (),
        class_names=class_names,
    )
    datasets = read_datasets(sources, schema, read_options)
    for note in _collect_notes(datasets.values(), include_values=True):
        print_text(note, stderr=True)
    notes = _collect_notes(datasets.values(), include_values=False)
    if class_names:
        notes.append(f"The model's classes correspond to {', '.join(class_names)}, in that order.")
    if schema.is_generative:
        target = _take_continuations(options.target, datasets["data"])
    else:
        target = _parse_target(options.target, schema, class_names, datasets["data"].y)
    shared_arguments = {
        "background": datasets["background"].X if "background" in datasets else None,
        "target": target,
        "task": options.task,
        "output": options.output,
        "decision_threshold": options.decision_threshold,
        "features": options.features or options.get_config_table("features") or None,
        "seed": options.seed,
        "workers": options.workers,
    }
    return LoadedInputs(model, datasets, dialect, shared_arguments, notes)


def build_training_sources(options: RetrainingOptions) -> dict[str, DataSource]:
    """Return the source of `--train` by its role, or an empty dict."""
    sources = {}
    if options.train is not None:
        label_column = options.train_label or options.label
        if label_column is None:
            raise InputError(f"--train needs --label, to identify the labels in {options.train}.")
        sources["train"] = DataSource(
            options.train, label_column, weight_column=options.sample_weight
        )
    elif options.sample_weight is not None:
        raise InputError(
            f"--sample-weight {options.sample_weight} names a column of the training set, but "
            "--train is missing. Pass --train."
        )
    return sources


def parse_class(text: str | None, options: InputOptions, inputs: LoadedInputs) -> Any:
    """Convert an option that names a class, as `--target` does."""
    y = inputs.datasets["data"].y
    return _parse_target(text, infer_schema(inputs.model), split_names(options.classes), y)


def build_explainer(name: str, options: InputOptions) -> Explainer:
    """Resolve a method name or `module:function`, with its options from the `--config` file."""
    method_options = options.get_config_table("options").get(name, {})
    if not isinstance(method_options, dict):
        raise InputError(
            f"options.{name} must be a TOML table, not {method_options!r}. "
            f"List the method's options under [options.{name}]."
        )
    method = load_attribute(name) if is_attribute_reference(name) else name
    return xaudit.method(method, **method_options)


def _collect_notes(datasets: Iterable[Dataset], *, include_values: bool) -> list[str]:
    """Return the distinct notes of all datasets, in order."""
    notes = []
    for dataset in datasets:
        notes += dataset.table.format_notes(include_values=include_values)
    return list(dict.fromkeys(notes))


def _build_dialect(options: InputOptions) -> Dialect:
    delimiter = "\t" if options.delimiter in ("tab", r"\t") else options.delimiter
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(
            "--delimiter must be the word tab, or one character other than a double quote or a "
            f"line break, not {delimiter!r}."
        )
    if options.decimal not in (None, ".", ","):
        raise build_unknown_error("decimal mark", options.decimal, ".,")
    return Dialect(options.encoding, delimiter, options.decimal, options.header)


def _take_continuations(text: str | None, dataset: Dataset) -> Any:
    """Return `--target`, or the cells of `--label`, which a language model doesn't get as y."""
    if dataset.y is None:
        return text
    if text is not None:
        raise InputError(
            "--target and --label both give the continuations to explain. Pass only one."
        )
    continuations = dataset.y
    dataset.y = None
    return continuations


def _parse_target(text: str | None, schema: ModelSchema, class_names: list[str], y: Any) -> Any:
    """Convert `--target` to a class label or an output index."""
    if text is None:
        return None
    if text in (target_names := list(getattr(y, "columns", ()))):
        return target_names.index(text)
    labels = list(class_names or schema.classes or schema.class_names or ())
    label = CategoryMatcher(labels).find_category(text)
    if label is None:
        return int(text) if text.isdecimal() else text
    class_index = labels.index(label)
    return class_index if schema.classes is None else schema.classes[class_index]
