"""Construction of a task from the user's arguments."""

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background_factory import build_background
from xaudit.data.codec import InputCodec
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.containers import check_materialized, check_row_order
from xaudit.data.grid.images import ImageCodec, is_raw_image_input
from xaudit.data.grid.series import SeriesCodec
from xaudit.data.grid.volumes import VolumeCodec
from xaudit.data.layouts import (
    COMPOSITE,
    WORDS,
    Images,
    Series,
    Volumes,
    infer_layout,
    is_pil_image,
)
from xaudit.data.library_tables import expand_weighted_rows
from xaudit.data.limits import check_input_size
from xaudit.data.table.codec import ExpectedColumns, TableCodec
from xaudit.data.text.aligned_codec import AlignedTextCodec
from xaudit.data.text.codec import TextCodec, read_texts
from xaudit.data.text.tokens import is_text_pair, is_tokenizer_output
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models import pretrained
from xaudit.models.base import DEFAULT_MEMORY_MB, InferenceConfig
from xaudit.models.decision_threshold import check_threshold_applies, read_decision_threshold
from xaudit.models.output_spec import CLASS_LABELS_SETTING
from xaudit.models.probing import predict_and_probe
from xaudit.models.resolution import append_target_function, resolve_adapter
from xaudit.models.target import OutputIndexTarget
from xaudit.models.target_function import check_target_options
from xaudit.models.target_probing import check_target_function
from xaudit.models.task_inference import TaskHints
from xaudit.results.explanation import Explanation, OutputScale, PredictionTask
from xaudit.tasks.categories import check_table_categories
from xaudit.tasks.composite import has_several_inputs
from xaudit.tasks.labels import apply_labels, predicts_label_values, resolve_target, split_training
from xaudit.tasks.prompts import build_prompt_task, check_no_chat_template, check_prompt_arguments
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

MIN_DEFAULT_BACKGROUND_ROWS = 20
MAX_TABLE_PROBE_ROWS = 32
MAX_OTHER_PROBE_ROWS = 4


def build_task(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    train: Any = None,
    background: Any = None,
    target: Any = None,
    task: PredictionTask | None = None,
    output: OutputScale | None = None,
    decision_threshold: float | None = None,
    features: Any = None,
    fixed_inputs: Any = None,
    seed: int = 0,
    memory_mb: float = DEFAULT_MEMORY_MB,
    workers: int | None = None,
    min_background_rows: int | None = MIN_DEFAULT_BACKGROUND_ROWS,
    is_preprocessed: bool = False,
) -> ExplanationTask:
    """Validate and encode the arguments, adapt the model, and resolve its outputs and targets.

    `model`, `X`, `task`, `output`, `decision_threshold`, `features`, `fixed_inputs`, `seed`,
    `memory_mb` and `workers` are as for `explain`.

    Args:
        y: Labels of X. With those in `train`, they name the outputs of a model without classes.
        train: `(X_train, y_train)`.
        background: Reference rows; by default the training rows, and otherwise X.
        target: A class label, one per row, a function of the outputs, or an `Explanation` whose
            targets to take. By default, the predicted classes.
        min_background_rows: The rows that X needs to be the default background; texts need one.
            With None, X is never the background.
        is_preprocessed: Whether X has been through the model's image transform.

    Returns:
        The task, with its outputs computed.
    """
    check_integer("seed", seed, minimum=0)
    check_positive("memory_mb", memory_mb)
    if workers is not None:
        check_integer("workers", workers)
    decision_threshold = read_decision_threshold(decision_threshold)
    X_train, y_train = split_training(train)
    check_row_order(y, X, "y")
    target_function = target if callable(target) else None
    if target_function is not None:
        check_target_options(task, output)
        target = y = y_train = None
    background = X_train if background is None else expand_weighted_rows(background)
    optional_datasets = {"the training rows": X_train, "background": background}
    datasets = {name: data for name, data in optional_datasets.items() if data is not None}
    datasets["X"] = X
    is_composite = has_several_inputs(model, X, fixed_inputs)
    for name, data in datasets.items():
        check_materialized(data, name)
        if not is_composite:  # its codec checks each input
            check_input_size(data, name)

    bare_model, preprocessing = pretrained.unpack_model(model)
    if pretrained.is_language_model(bare_model) and target_function is None:
        check_prompt_arguments(
            task, output, y=y, train=train, decision_threshold=decision_threshold
        )
        return build_prompt_task(
            model,
            X,
            background=background,
            target=target,
            features=features,
            seed=seed,
            memory_mb=memory_mb,
        )
    expects_images = pretrained.has_convolution(bare_model, 2)
    if features is None and pretrained.reads_token_ids(bare_model) and _is_tokenizer_data(X):
        features = None if is_composite else WORDS
    layout = COMPOSITE if is_composite else infer_layout(X, features, expects_images)
    adapter_class = resolve_adapter(bare_model, layout == WORDS, is_composite)
    expected_columns = adapter_class.get_expected_columns(bare_model)
    if preprocessing is not None and not isinstance(layout, str | Images):
        raise InputError(
            "A model with a tokenizer or an image transform takes a list of texts or of images, "
            f"but X is a {'table' if layout is None else 'set of series or volumes'}."
        )
    if layout is None:
        codec: InputCodec = TableCodec(datasets, expected_columns, features)
    elif is_composite:
        codec = CompositeCodec(datasets, features, fixed_inputs, expects_images)
    elif layout == WORDS:
        tokenizer = pretrained.resolve_tokenizer(bare_model, preprocessing)
        check_no_chat_template(bare_model, tokenizer)
        codec = _build_text_codec(X, tokenizer, target_function is not None)
    else:
        codec = _build_signal_codec(layout, datasets, bare_model, preprocessing, is_preprocessed)
    inputs = codec.encode(X)
    background_inputs = None if background is None else codec.encode(background, "background")

    probe_inputs = _select_probe_inputs(inputs)
    if layout is not None:
        probe_inputs = probe_inputs[:MAX_OTHER_PROBE_ROWS]
    elif background_inputs is not None:
        probe_inputs = np.concatenate([probe_inputs, _select_probe_inputs(background_inputs)])
    task_hints = TaskHints.from_arguments(task, target is not None, output, y_train, y)
    config = InferenceConfig(
        codec,
        probe_inputs,
        memory_mb,
        workers,
        task_hints=task_hints,
        decision_threshold=decision_threshold,
        target_function=target_function,
    )
    scored_model = append_target_function(bare_model, target_function)
    # Images are already preprocessed by the codec; a text adapter tokenizes for itself.
    adapted_model = scored_model
    if layout == WORDS:
        adapted_model = (
            model if target_function is None else pretrained.repack_model(model, scored_model)
        )
    adapter = adapter_class(adapted_model, config, output)
    if task is None and predicts_label_values(adapter, (X_train, y_train), (X, y)):
        config = replace(config, task_hints=replace(task_hints, task="regression"))
        adapter = adapter_class(adapted_model, config, output)
    check_table_categories(bare_model, codec, inputs, "X")
    if background_inputs is not None:
        check_table_categories(bare_model, codec, background_inputs, "background")
    adapter.output_spec.check_task(task)
    check_threshold_applies(decision_threshold, adapter.output_spec)
    if isinstance(target, Explanation):
        adapter = apply_labels(adapter, y_train, target.settings.get(CLASS_LABELS_SETTING), y)
        output_indices = adapter.output_spec.get_explained_indices(target)
        target_count = len(inputs) if output_indices is None else len(output_indices)
        if target_count != len(inputs):
            raise InputError(
                f"explanation has {target_count} rows, but X has {len(inputs)}. "
                "Pass one row per row of X."
            )
    else:
        adapter = apply_labels(adapter, y_train, y)
        output_indices = resolve_target(target, adapter.output_spec, len(inputs))

    may_use_inputs = min_background_rows is not None and (
        len(inputs) >= min_background_rows or layout == WORDS
    )
    if background_inputs is None and may_use_inputs:
        background_inputs = inputs
    request = ExplanationTask(
        adapter,
        inputs,
        OutputIndexTarget(np.zeros(len(inputs), dtype=int)),
        codec.build_feature_mask(inputs),
        None if background_inputs is None else build_background(codec, background_inputs),
        seed,
        origin=(np.arange(len(inputs)), len(inputs)),
    )
    request = request.with_inputs(inputs, predict_and_probe(adapter, inputs, background_inputs))
    if target_function is not None:
        check_target_function(adapter, inputs, background_inputs)
    if layout is None and expected_columns.names is None and X_train is None:
        _check_column_order(request, X, scored_model, expected_columns)
    return request.with_target(output_indices)


def _check_column_order(
    task: ExplanationTask, X: Any, model: Any, expected_columns: ExpectedColumns
) -> None:
    """Refuse a positional model whose outputs differ between X's and the background's order."""
    background_order = task.codec.element_names
    user_order = task.codec.user_element_names
    if user_order == background_order or not hasattr(X, "columns"):
        return
    codec = TableCodec({"X": X[list(user_order or ())]}, expected_columns)
    inputs = codec.encode(X)
    config = replace(task.model.config, codec=codec, probe_inputs=_select_probe_inputs(inputs))
    try:
        outputs = type(task.model)(model, config, task.output_spec.scale).predict(inputs)
    except InputError:
        return
    if not np.allclose(outputs, task.outputs):
        raise InputError(
            f"X has its columns as {format_list(codec.column_names)}, and the background as "
            f"{format_list(background_order)}. The model reads them by position, so give both in "
            "the order that it was trained on."
        )


def _is_tokenizer_data(X: Any) -> bool:
    """Return whether `X` is a tokenizer's output or pairs, which other models read as a table."""
    return is_tokenizer_output(X) or (isinstance(X, list) and bool(X) and is_text_pair(X[0]))


def _build_text_codec(X: Any, tokenizer: Any, has_target_function: bool) -> TextCodec:
    """Build a codec that keeps tokens in position if the segments or the target depend on that."""
    rows = read_texts(X, "X", tokenizer)
    if tokenizer is not None and (has_target_function or is_text_pair(rows[0])):
        return AlignedTextCodec(rows, tokenizer)
    return TextCodec(rows, tokenizer)


def _build_signal_codec(
    layout: Any, datasets: dict[str, Any], model: Any, preprocessing: Any, is_preprocessed: bool
) -> InputCodec:
    """Build the codec of series, volumes or images."""
    X = datasets["X"]
    if isinstance(layout, Series):
        return SeriesCodec(X, layout)
    if isinstance(layout, Volumes):
        return VolumeCodec(X, layout)
    if preprocessing is None and not any(map(is_raw_image_input, datasets.values())):
        return ImageCodec(X, layout)
    first = X[0] if isinstance(X, list | tuple) else X
    if preprocessing is not None and not is_preprocessed and not is_raw_image_input(X):
        raise InputError(
            "A transform is applied to PIL images or uint8 arrays, but X holds other numbers "
            f"({getattr(first, 'dtype', type(first).__name__)}). If they are already prepared, "
            "pass the model alone."
        )
    transform = pretrained.resolve_image_transform(model, preprocessing)
    if transform is None and is_pil_image(first) and pretrained.is_torch_module(model):
        transform = pretrained.to_unit_range
    return ImageCodec(X, layout, transform)


def _select_probe_inputs(inputs: FloatArray) -> FloatArray:
    return inputs[:: ceil(len(inputs) / MAX_TABLE_PROBE_ROWS)]
