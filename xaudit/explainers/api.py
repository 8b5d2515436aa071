"""`xaudit.explain`, and `xaudit.method`, which resolves a user's argument to an explainer."""

from dataclasses import replace
from typing import Any

from xaudit.execution.progress import track_progress
from xaudit.explainers.adapters.registry import find_adapter
from xaudit.explainers.adapters.user_function import wrap_function
from xaudit.explainers.adapters.wrapping import get_library_class_name, wrap
from xaudit.explainers.provenance import attach_explainer
from xaudit.explainers.registry import EXPLAINERS, Explainer
from xaudit.models.base import DEFAULT_MEMORY_MB
from xaudit.results.explanation import Explanation, OutputScale, PredictionTask
from xaudit.tasks.builder import MIN_DEFAULT_BACKGROUND_ROWS, build_task
from xaudit.tasks.datasets import read_dataset_arguments
from xaudit.tasks.finalize import finalize_explanation


def resolve_explainer(source: Any, /, **options: Any) -> Explainer:
    """Do the work of `method`, for callers in which a parameter shadows that name."""
    if isinstance(source, str):
        source = EXPLAINERS.resolve(source)
    if isinstance(source, Explainer):
        return source.with_options(**options)
    is_function = callable(source) and find_adapter(source) is None
    return wrap_function(source, **options) if is_function else wrap(source, **options)


def method(source: Any, **options: Any) -> Explainer:
    """Return a method with its options set, to pass to `explain` or `audit`.

    Args:
        source: A registered method's name, a function `(model, X, target) -> values`, or a
            precomputed result.
        options: The method's options. A function or a precomputed result also takes `meaning`
            and `removal_scheme`, as for `wrap`.

    Returns:
        The configured explainer.
    """
    return resolve_explainer(source, **options)


def explain(
    model: Any,
    X: Any,
    method: Any = "shap",
    *,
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
    progress: bool = True,
    **options: Any,
) -> Explanation:
    """Explain the model's output for each row of X.

    Args:
        model: A fitted estimator or pipeline, a torch module, or a function of a batch of inputs;
            or a timm or Hugging Face model, alone or as (model, tokenizer or image transform).
        X: A table, images, volumes, series of shape (row_count, channel_count, step_count), or
            texts. A Hugging Face model also takes a list of text pairs, or its tokenizer's output.
            A torch `Dataset` or `DataLoader` is read once, in the dataset's order.
            Several inputs are a dict, passed to the model by keyword, or a tuple, by position.
        method: A name, a function `(model, X, target)`, or the result of `method` or `wrap`.
        background: The reference inputs, usually the training data or a `shap.kmeans` summary.
            Without it, X is used if it has at least 20 rows, and a baseline is all zeros.
        target: A class, a multi-label model's label or a regression's output index, or one per
            row. By default, each row's predicted class, its highest label, or output 0. Or a
            function that maps what the model returns for a batch to one score per row. For a
            generative language model, continuations; by default the greedy ones.
        task: "binary", "multiclass", "multilabel", "regression", "anomaly" or "clustering". By
            default it is inferred from the model.
        output: "raw", "probability", or "margin" for the output before any link function. By
            default, raw if the model has it.
        decision_threshold: The probability from which a binary classifier's second class is the
            predicted one, on any `output`. By default, the model's own rule decides.
        features: Groups of columns that count as one feature, as `{name: [columns]}`. For
            images, "pixels", "patches", "superpixels" or an `Images`; for series, "steps",
            "windows" or a `Series`; for volumes, "voxels", "blocks" or a `Volumes`; for prompts,
            "words", "sentences", "documents" or a `Prompts`; for several inputs, a dict by input.
        fixed_inputs: The keys or indices of the inputs that are never removed or perturbed.
        seed: The seed of all random draws.
        memory_mb: The memory limit of one batch of model input, in megabytes.
        workers: The thread count. By default all cores, or 1 for code that may not be thread-safe.
        progress: Whether to print the estimated duration of slow work to standard error.
        options: The method's options.

    Returns:
        An explanation with values of shape (row_count, *feature_shape).
    """
    explainer = resolve_explainer(method, **options)
    X, _, _, background = read_dataset_arguments(X, background=background)
    request = build_task(
        model,
        X,
        background=background,
        target=target,
        task=task,
        output=output,
        decision_threshold=decision_threshold,
        features=features,
        fixed_inputs=fixed_inputs,
        seed=seed,
        memory_mb=memory_mb,
        workers=workers,
        min_background_rows=None if explainer.uses_baseline else MIN_DEFAULT_BACKGROUND_ROWS,
    )
    if explainer.uses_baseline and background is None and explainer.options.get("baseline") is None:
        # Recorded in `settings`, so that a metric explains again with the same baseline.
        explainer = explainer.with_options(baseline=0)
    with track_progress(0, progress, explainer.name):
        explanation = explainer(request)
    if explainer.infer_name is not None:
        explanation = replace(explanation, method=get_library_class_name(explanation))
    if output is not None:
        explanation.check_output_scale(request.output_spec.scale)
    return attach_explainer(finalize_explanation(request, explanation, X), explainer)
