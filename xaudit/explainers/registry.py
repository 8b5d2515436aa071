"""The `Explainer` type, its registry, and the decorators that register explainers."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Number
from typing import Any
from weakref import WeakKeyDictionary

from xaudit.data.reference import Reference
from xaudit.errors import InputError, ModelChangedError
from xaudit.explainers.baselines import resolve_baseline, resolve_baseline_reference
from xaudit.explainers.blocks import explain_in_blocks
from xaudit.explainers.embeddings import explain_embeddings
from xaudit.formatting import format_list
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable, HasEmbeddings, Hookable
from xaudit.models.mutation import check_unchanged, detect_change
from xaudit.random_state import fork_global_rng
from xaudit.registry import Registry
from xaudit.results.explanation import Explanation
from xaudit.spooling import is_spooled
from xaudit.tasks.embedded import embed_task
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, get_signature

REGISTRY_KEY_SETTING = "registry_key"


@dataclass(frozen=True, eq=False)
class Explainer:
    """A function from a task to an explanation, with its options and traits.

    Attributes:
        name: The display name. An audit replaces it with the user's label.
        compute: `(task, **options) -> Explanation`. Its keyword parameters are the options.
        options: The option values that override the defaults.
        registry_key: Its name in `EXPLAINERS`; None for a user's function or a wrapped explainer.
        kinds: The data kinds that it supports; None for all.
        is_default: Whether an audit runs it by default, or a function of the model that says so.
        needs_gradients: Whether it needs a differentiable model.
        needs_torch: Whether it also needs a torch module itself, as for its layers.
        on_embeddings: Whether those gradients are taken at the embeddings of tokens and indices.
        needs_labels: Whether its `labelled` option is required. An audit or a command then passes
            its own rows and labels by default.
        uses_background: Whether its values depend on the background.
        uses_baseline: Whether its `baseline` option is the reference input. Without a background,
            `explain` then uses zeros instead of X.
        resolve_reference: `(task, **options) -> Reference | None`, for a method whose values are
            relative to something other than the background or its `baseline` option.
        is_sampled: Whether the rows of one call share random draws and thus sampling errors, or a
            function `(task, **options)` that says so.
        is_external: Whether it runs third-party code, which gets one thread and forked global
            random generators.
        calls_user_code: Whether a built-in method gets its values from the user's code.
        min_block_rows: The minimum row count of a block, if blocks of rows can be explained
            separately and concatenated, or a function `(task, **options)` that returns it.
        precomputed_result: The result that `compute` converts, if it can't explain again.
        determines_scale: Whether its own configuration, not the task, selects the output scale.
        persistent_options: Options that the first run resolves and later runs reuse.
        variants: Implementations that replace this one, by data kind.
        infer_name: Returns the display name for a task, if the name depends on the model.
    """

    name: str
    compute: Callable[..., Explanation]
    options: Mapping[str, Any] = field(default_factory=dict)
    registry_key: str | None = None
    kinds: tuple[str, ...] | None = None
    is_default: bool | Callable[[ModelAdapter], bool] = False
    needs_gradients: bool = False
    needs_torch: bool = False
    needs_labels: bool = False
    on_embeddings: bool = True
    uses_background: bool = True
    uses_baseline: bool = False
    resolve_reference: Callable[..., Reference | None] | None = None
    is_sampled: bool | Callable[..., bool] = False
    is_external: bool = False
    calls_user_code: bool = False
    min_block_rows: int | Callable[..., int] | None = None
    precomputed_result: Any = None
    determines_scale: bool = False
    persistent_options: tuple[str, ...] = ()
    variants: dict[str, Explainer] = field(default_factory=dict)
    infer_name: Callable[[ExplanationTask], str] | None = None

    @property
    def can_repeat(self) -> bool:
        return self.precomputed_result is None

    @property
    def runs_user_code(self) -> bool:
        """Whether it is or calls a user's function, a wrapped explainer or a plugin's method."""
        package_name = str(getattr(self.compute, "__module__", None)).partition(".")[0]
        if self.registry_key is None or not self.can_repeat:
            return self.is_external
        return package_name != "xaudit" or self.calls_user_code

    @property
    def default_options(self) -> dict[str, Any]:
        """The options of this implementation, not of its variants, with their default values."""
        if self.compute not in _DEFAULT_OPTIONS:
            parameters = list(get_signature(self.compute).parameters.values())[1:]
            _DEFAULT_OPTIONS[self.compute] = {
                parameter.name: None if parameter.default is parameter.empty else parameter.default
                for parameter in parameters
            }
        return _DEFAULT_OPTIONS[self.compute]

    @property
    def option_names(self) -> list[str]:
        """The option names of this implementation and of its variants."""
        implementations = [self, *self.variants.values()]
        names = (name for explainer in implementations for name in explainer.default_options)
        return list(dict.fromkeys(names))

    def __call__(self, task: ExplanationTask) -> Explanation:
        """Explain the task, and record the options and the registry key in `settings`."""
        variant = self.select_variant(task.model)
        if variant is not self:
            return variant(task)
        self.check_supported(task.model)
        if self.needs_gradients and self.on_embeddings and task.model.supports(HasEmbeddings):
            explanation = explain_embeddings(task, self)
            return replace(explanation, method=self.name)
        if self.needs_gradients and self.on_embeddings and task.model.embeds_indices:
            return self._explain_embedded_indices(task)
        with (
            self._detect_model_change(task),
            fork_global_rng(task.seed) if self.is_external else nullcontext(),
        ):
            explanation = self._compute_rows(task)
        if not isinstance(explanation, Explanation):
            raise InputError(
                f"The method {self.name!r} returned a {type(explanation).__name__}, but must "
                "return an Explanation. Return task.build_explanation(values)."
            )
        settings = {**self.default_options, **self.options, **explanation.settings}
        settings[REGISTRY_KEY_SETTING] = self.registry_key
        return replace(explanation, method=self.name, settings=settings)

    def _compute_rows(self, task: ExplanationTask) -> Explanation:
        if self.can_repeat and is_spooled(task.inputs):
            return explain_in_blocks(partial(self.compute, **self.options), task)
        return self.compute(task, **self.options)

    def _explain_embedded_indices(self, task: ExplanationTask) -> Explanation:
        """Explain the embeddings that indices look up. A baseline's indices are embedded too."""
        if not self.uses_baseline:
            return self(embed_task(task, embeds_background=self.uses_background))
        baseline = self.options.get("baseline")
        baselines, reference = resolve_baseline(task, baseline)
        if isinstance(baseline, int):  # such as the default, 0
            try:
                task.model.predict(baselines[:1])
            except InputError as error:
                raise InputError(
                    f"The model can't evaluate {reference}, whose indices may be invalid. Pass "
                    f"background=, or baseline= with valid indices. {error}"
                ) from error
        explanation = self.with_options(baseline=task.codec.decode(baselines))(embed_task(task))
        settings = {**explanation.settings, "baseline": baseline}
        return replace(explanation, reference=reference, settings=settings)

    def _detect_model_change(self, task: ExplanationTask) -> AbstractContextManager[None]:
        if not self.runs_user_code:
            check_unchanged(task.model)
            return nullcontext()
        remedy = "Nothing is evaluated on the changed model. Make the method work on a copy."
        return detect_change(task.model, task.inputs, f"The method {self.name!r}", remedy)

    def select_variant(self, model: ModelAdapter) -> Explainer:
        """Return the implementation for the model's data kind, with this name and these options."""
        variant = self.variants.get(model.codec.kind)
        if variant is None:
            return self
        return replace(variant, name=self.name).with_options(**self.options)

    def shares_samples(self, task: ExplanationTask) -> bool:
        """Return the `is_sampled` trait for this task."""
        trait = self.select_variant(task.model).is_sampled
        return trait(task, **self.options) if callable(trait) else trait

    def get_reference(self, task: ExplanationTask) -> Reference | None:
        """Return the reference that the method declares for this task; None if it declares none."""
        explainer = self.select_variant(task.model)
        if explainer.resolve_reference is not None:
            return explainer.resolve_reference(task, **self.options)
        if explainer.uses_baseline and task.codec.kind != "text":
            return resolve_baseline_reference(task, self.options.get("baseline"))
        return None

    def get_min_block_rows(self, task: ExplanationTask) -> int | None:
        """Return the `min_block_rows` trait for this task."""
        trait = self.select_variant(task.model).min_block_rows
        return trait(task, **self.options) if callable(trait) else trait

    def with_options(self, /, **options: Any) -> Explainer:
        """Return a copy with these options set. An unknown name raises an `InputError`."""
        if unknown_names := options.keys() - set(self.option_names):
            raise build_unknown_error(
                f"option for {self.name}:", min(unknown_names), self.option_names
            )
        copies = {name: _copy_if_array(value) for name, value in options.items()}
        return replace(self, options={**self.options, **copies})

    def with_default_labels(self, X: Any, y: Any) -> Explainer:
        """Return the explainer with `labelled=(X, y)`, if it needs labels and has none."""
        if not self.needs_labels or y is None or self.options.get("labelled") is not None:
            return self
        return self.with_options(labelled=(X, y))

    def with_removal_scheme(self, scheme: str | None) -> Explainer:
        """Return a copy that declares `scheme` as its reference; for None, this explainer."""
        if scheme is None:
            return self
        return replace(self, resolve_reference=partial(_resolve_scheme_reference, scheme))

    def with_inferred_name(self, task: ExplanationTask) -> Explainer:
        """Return the explainer under the display name that it has for this task."""
        if self.infer_name is None:
            return self
        name = self.name
        with suppress(ModelChangedError), self._detect_model_change(task):  # it is recorded
            name = self.infer_name(task)
        return replace(self, name=name, infer_name=None)

    def check_supported(self, model: ModelAdapter) -> None:
        """Raise an `InputError` unless the traits and options fit the model and its data kind."""
        explainer = self.select_variant(model)
        data_kind = model.codec.kind
        if unknown_names := explainer.options.keys() - explainer.default_options.keys():
            raise InputError(
                f"{self.name!r} has no option {min(unknown_names)!r} for {data_kind} data. "
                f"Choose from {format_list(explainer.default_options, 60)}."
            )
        if explainer.kinds is not None and data_kind not in explainer.kinds:
            raise InputError(
                f"{self.name!r} explains {' or '.join(explainer.kinds)} data, not {data_kind}. "
                "Choose another method."
            )
        if explainer.needs_gradients and not model.supports(Differentiable):
            raise InputError(
                f"{self.name!r} needs gradients, but model is a {type(model.user_model).__name__}. "
                "Pass a torch module whose inputs are floating-point, fixed, or used only as the "
                "indices of an Embedding; or use 'shap' or 'lime'."
            )
        if explainer.needs_torch and not model.supports(Hookable):
            raise InputError(
                f"{self.name!r} needs a torch module, but model is a "
                f"{type(model.user_model).__name__}. Use 'integrated_gradients' or 'shap'."
            )


EXPLAINERS: Registry[Explainer] = Registry("method")
# Reading a signature is slow. The keys are weak, since a closure may hold a user's model.
_DEFAULT_OPTIONS: WeakKeyDictionary[Callable[..., Any], dict[str, Any]] = WeakKeyDictionary()
_TRAIT_NAMES = [
    item.name for item in fields(Explainer) if item.name not in ("name", "compute", "registry_key")
]


def register_explainer[Compute: Callable[..., Explanation]](
    name: str, **traits: Any
) -> Callable[[Compute], Compute]:
    """Return a decorator that registers `function(task, **options) -> Explanation` as a method.

    Args:
        name: The registry key and default display name.
        traits: Other attributes of `Explainer`.

    Returns:
        A decorator that returns the function unchanged.

    Raises:
        InputError: If a trait is unknown, or the name is already registered.
    """
    if unknown_names := traits.keys() - set(_TRAIT_NAMES):
        raise build_unknown_error("method trait", min(unknown_names), _TRAIT_NAMES)

    def register_function(compute: Compute) -> Compute:
        EXPLAINERS.register(name, Explainer(name, compute, registry_key=name, **traits), compute)
        return compute

    return register_function


def register_variant[Compute: Callable[..., Explanation]](
    name: str, kinds: tuple[str, ...], **traits: Any
) -> Callable[[Compute], Compute]:
    """Return a decorator that adds an implementation of the built-in `name` for these kinds."""

    def register_function(compute: Compute) -> Compute:
        variant = Explainer(name, compute, registry_key=name, kinds=kinds, **traits)
        EXPLAINERS[name].variants.update(dict.fromkeys(kinds, variant))
        return compute

    return register_function


def is_small_model(model: ModelAdapter) -> bool:
    return not model.is_large


def get_default_explainers(model: ModelAdapter) -> list[Explainer]:
    """Return the explainers that an audit of `model` runs by default, in order of registration."""
    variants = (explainer.select_variant(model) for explainer in EXPLAINERS.values())
    return [
        explainer
        for explainer in variants
        if (explainer.is_default(model) if callable(explainer.is_default) else explainer.is_default)
        and (model.supports(Differentiable) or not explainer.needs_gradients)
        and (model.supports(Hookable) or not explainer.needs_torch)
        and (explainer.kinds is None or model.codec.kind in explainer.kinds)
    ]


def _resolve_scheme_reference(scheme: str, task: ExplanationTask) -> Reference:
    return Reference.from_scheme(task.background, scheme)


def _copy_if_array(value: Any) -> Any:
    """Copy an array or tensor, so that a result's settings don't change with the user's."""
    if isinstance(value, Number | str):
        return value
    if type(value) is tuple:
        return tuple(map(_copy_if_array, value))
    if hasattr(value, "detach"):
        return value.detach().clone()
    return value.copy() if hasattr(value, "shape") and hasattr(value, "copy") else value
