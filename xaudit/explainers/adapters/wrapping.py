"""`xaudit.wrap`: a library's explainer, run exactly as the user configured it."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from xaudit.arrays import find_base_package
from xaudit.data.reference import Reference
from xaudit.errors import InputError
from xaudit.explainers.adapters.last_step import (
    explain_last_step,
    split_last_step,
    suggest_final_estimator,
)
from xaudit.explainers.adapters.precomputed import convert_precomputed, is_precomputed
from xaudit.explainers.adapters.registry import ADAPTERS, find_adapter
from xaudit.explainers.baselines import resolve_baseline_reference
from xaudit.explainers.provenance import LIBRARY_CLASS_SETTING, find_explainer, find_registry_key
from xaudit.explainers.registry import Explainer
from xaudit.random_state import fork_global_rng
from xaudit.results.explanation import Explanation, Meaning
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import get_signature

# These read one estimator's parameters, so they fail on the inputs of a pipeline.
_STRUCTURAL_CLASS_NAMES = ("TreeExplainer", "LinearExplainer")


def wrap(
    source: Any,
    *,
    meaning: Meaning | None = None,
    final_estimator: bool = False,
    removal_scheme: str | None = None,
    **options: Any,
) -> Explainer:
    """Make a method of a library's explainer, or of a precomputed result.

    Args:
        source: A function `model -> explainer`, which is called again for retrained and randomized
            models; or a precomputed result, on which no check can explain again. A function
            `(model, background)` also receives the background, in the form that `model` takes.
        meaning: Overrides the meaning that the adapter infers for the values.
        final_estimator: Whether `source` receives a pipeline's last step. The values of each
            column of X are then summed over the columns that the earlier steps derive from it.
        removal_scheme: How the method removes features, as one of the values of `audit`'s `scheme`,
            such as "conditional". Its fidelity is judged under that scheme.
        options: Passed to the explainer's call, such as `nsamples` or `baselines`.

    Returns:
        A method for `explain` or `audit`. Its default label is the explainer's class name.
    """
    if not isinstance(final_estimator, bool):
        raise InputError(f"final_estimator must be True or False, not {final_estimator!r}.")
    if is_precomputed(source):
        options |= {"final_estimator": True} if final_estimator else {}
        return _wrap_precomputed(source, meaning, options).with_removal_scheme(removal_scheme)
    if find_adapter(source) or not callable(source):
        raise InputError(
            f"source is a {type(source).__name__}, but wrap takes a function that builds the "
            "explainer, so that it can be built again on retrained models. "
            "Call xaudit.wrap(lambda model: Explainer(model, ...))."
        )
    explainer = _wrap_factory(source, meaning, final_estimator, options)
    return explainer.with_removal_scheme(removal_scheme)


def get_library_class_name(explanation: Explanation) -> str:
    """Return the class name of the wrapped explainer that made `explanation`.

    Args:
        explanation: A result of a method that `wrap` built from a function.

    Returns:
        The name without its package, such as "KernelExplainer".
    """
    return explanation.settings[LIBRARY_CLASS_SETTING].rpartition(".")[2]


def _wrap_precomputed(result: Any, meaning: Meaning | None, options: dict[str, Any]) -> Explainer:
    if options:
        raise InputError(
            f"A precomputed result takes no options, but got {min(options)!r}. Remove it, or pass "
            "a function that builds the explainer."
        )
    is_explanation = isinstance(result, Explanation)
    source = find_explainer(result) if is_explanation else None
    return Explainer(
        result.method if is_explanation else "given",
        lambda task: convert_precomputed(result, task, meaning, in_users_order=True),
        registry_key=find_registry_key(result) if is_explanation else None,
        uses_background=False,
        resolve_reference=None if source is None else source.get_reference,
        precomputed_result=result,
        determines_scale=True,
    )


def _wrap_factory(
    factory: Callable[..., Any],
    meaning: Meaning | None,
    uses_last_step: bool,
    options: dict[str, Any],
) -> Explainer:
    is_class = isinstance(factory, type)
    default_name = factory.__name__ if is_class else "wrapped"
    takes_background = _requires_background(factory)

    def build_library_explainer(task: ExplanationTask) -> Any:
        model = task.model
        final = split_last_step(model) if uses_last_step else None
        arguments = {}
        if takes_background:
            convert_inputs = final.transform_inputs if final else task.codec.decode_for_model
            arguments["background"] = convert_inputs(task.background.inputs)
        if final is not None:
            return factory(final.estimator, **arguments)
        with suggest_final_estimator(model):
            return factory(model.user_model, **arguments)

    def compute_explanation(task: ExplanationTask) -> Explanation:
        library_explainer = build_library_explainer(task)
        class_name = type(library_explainer).__name__
        package = find_base_package(library_explainer, ADAPTERS)
        if package is None:
            raise InputError(
                f"source returned a {class_name}, but wrap needs an explainer from "
                f"{', '.join(ADAPTERS)}. Pass other code as a function (model, X, target)."
            )
        if task.codec.kind == "composite" and package != "captum":
            raise InputError(
                f"X has several inputs, which wrap passes only to captum, but source returned a "
                f"{class_name} from {package}. Call it in a function (model, X, target)."
            )
        if uses_last_step:
            final = split_last_step(task.model)
            explanation = explain_last_step(library_explainer, package, final, task, options)
        else:
            is_structural = class_name in _STRUCTURAL_CLASS_NAMES
            with suggest_final_estimator(task.model) if is_structural else nullcontext():
                explanation = ADAPTERS[package].run_explainer(library_explainer, task, options)
        settings = {**explanation.settings, **options}
        if uses_last_step:
            settings["final_estimator"] = True
        settings[LIBRARY_CLASS_SETTING] = f"{package}.{class_name}"
        return replace(explanation, meaning=meaning or explanation.meaning, settings=settings)

    def infer_name(task: ExplanationTask) -> str:
        # A factory that fails here fails again when it explains, and is reported there.
        with suppress(Exception), fork_global_rng(task.seed):
            return type(build_library_explainer(task)).__name__
        return default_name

    return Explainer(
        default_name,
        compute_explanation,
        uses_background=takes_background,
        resolve_reference=partial(_resolve_captum_reference, options.get("baselines")),
        is_external=True,
        determines_scale=True,
        infer_name=None if is_class else infer_name,
    )


def _requires_background(factory: Callable[..., Any]) -> bool:
    """Return whether `factory` has a parameter named `background` without a default value."""
    try:
        parameter = get_signature(factory).parameters.get("background")
    except ValueError:  # a built-in without a signature
        return False
    return parameter is not None and parameter.default is parameter.empty


def _resolve_captum_reference(baselines: Any, task: ExplanationTask) -> Reference | None:
    """Return the reference of captum's `baselines`; None if they are absent or a distribution."""
    if baselines is not None:
        with suppress(InputError):
            return resolve_baseline_reference(task, baselines)
    return None
