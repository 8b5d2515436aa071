"""A user's function `(model, X, target) -> values` as an explainer."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xaudit.arrays import is_tensor
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.text.prompt_codec import PromptCodec
from xaudit.errors import InputError
from xaudit.explainers.adapters.precomputed import convert_precomputed
from xaudit.explainers.adapters.single_column import explain_native_output
from xaudit.explainers.registry import Explainer
from xaudit.results.explanation import MEANINGS, Explanation, Meaning
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, get_signature


def wrap_function(
    function: Callable[..., Any],
    meaning: Meaning | None = None,
    removal_scheme: str | None = None,
    **options: Any,
) -> Explainer:
    """Make an explainer of a user's function.

    Args:
        function: `(model, X, target) -> values` or `-> (values, base_values)`. It also receives
            `seed` and `background` if it has parameters of those names.
        meaning: The meaning of the values; by default the function's `meaning` attribute.
        removal_scheme: As for `wrap`; by default the function's attribute of that name.
        options: Further keyword arguments for `function`.

    Returns:
        An explainer with the function's name as its display name, and no registry key.
    """
    meaning = meaning or getattr(function, "meaning", None)
    if meaning is not None and meaning not in MEANINGS:
        raise build_unknown_error("meaning", meaning, MEANINGS)
    name = getattr(function, "__name__", type(function).__name__).strip("<>")
    signature = get_signature(partial(function, **options))
    injected_names = {"seed", "background"} & (signature.parameters.keys() - options.keys())
    try:
        signature.bind("model", "X", "target", **dict.fromkeys(injected_names))
    except TypeError as error:
        raise InputError(
            f"A method must take (model, X, target), but {name} doesn't: {error}. "
            "Pass a function that builds a library's explainer to xaudit.wrap."
        ) from None

    def compute_explanation(task: ExplanationTask) -> Explanation:
        arguments = dict(options)
        if "seed" in injected_names:
            arguments["seed"] = task.seed
        if "background" in injected_names:
            arguments["background"] = task.codec.decode(task.background.inputs)
        target = task.output_indices.copy()
        if isinstance(task.codec, PromptCodec):
            target = np.asarray(task.target_labels)
        elif task.output_spec.has_single_column:
            target[:] = 0  # the index of the model's only column
        elif not task.output_spec.is_regression:  # the model's own classes, since it gets the model
            target = task.output_spec.model_classes[target]
        X = task.codec.decode(task.inputs)
        codec = task.codec
        first_input = X[next(iter(codec.parts))] if isinstance(codec, CompositeCodec) else X
        if is_tensor(first_input) and target.dtype.kind == "i":
            target = sys.modules["torch"].tensor(target, device=first_input.device)
        result = function(task.model.user_model, X, target, **arguments)
        return explain_native_output(task, partial(convert_precomputed, result, meaning=meaning))

    uses_background = "background" in injected_names
    explainer = Explainer(
        name, compute_explanation, uses_background=uses_background, is_external=True
    )
    return explainer.with_removal_scheme(
        removal_scheme or getattr(function, "removal_scheme", None)
    )
