"""Selection of the adapter for a user's model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from xaudit.arrays import find_base_package
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models import pretrained
from xaudit.models.base import ModelAdapter
from xaudit.models.function import FunctionAdapter, is_predictor
from xaudit.models.onnx.adapter import OnnxAdapter
from xaudit.models.onnx.model import OnnxModel
from xaudit.models.target_function import ScoredFunction, TargetFunction
from xaudit.models.task_inference import TaskHints
from xaudit.registry import Registry

ESTIMATOR_ATTRIBUTES = (
    *("get_params", "classes_", "feature_names_in_", "n_features_in_"),
    *("__sklearn_tags__", "_estimator_type"),
)


@dataclass(frozen=True)
class ModelType:
    """A registered adapter class, and the predicate that recognizes its models."""

    adapter_class: type[ModelAdapter]
    accepts: Callable[[Any], bool]


MODEL_TYPES: Registry[ModelType] = Registry("model type")


def register_model_adapter[Adapter: ModelAdapter](
    name: str, accepts: Callable[[Any], bool]
) -> Callable[[type[Adapter]], type[Adapter]]:
    """Register an adapter class for a model type. It takes precedence over the built-in adapters.

    Args:
        name: A unique name of the model type.
        accepts: Returns whether an object is a model of this type.

    Returns:
        A class decorator.
    """

    def register_class(adapter_class: type[Adapter]) -> type[Adapter]:
        MODEL_TYPES.register(name, ModelType(adapter_class, accepts), adapter_class)
        return adapter_class

    return register_class


def resolve_adapter(
    model: Any, is_text: bool = False, is_composite: bool = False
) -> type[ModelAdapter]:
    """Select the adapter class for a model.

    Args:
        model: The user's model, alone or with its preprocessing.
        is_text: Whether the inputs are texts.
        is_composite: Whether the model is called with several inputs.

    Returns:
        The registered class that accepts the model, or else a built-in class.
    """
    model = pretrained.unpack_model(model)[0]
    matches = [name for name, model_type in MODEL_TYPES.items() if model_type.accepts(model)]
    if len(matches) > 1:
        raise InputError(
            f"The model types {format_list(matches)} all accept a {type(model).__name__}, but at "
            "most one may. Narrow their accepts= predicates."
        )
    if matches:
        return MODEL_TYPES[matches[0]].adapter_class
    if is_text and pretrained.is_hugging_face(model):
        from xaudit.models.pytorch.text import TextAdapter

        return TextAdapter
    if pretrained.reads_token_ids(model) and not is_composite:
        from xaudit.models.pytorch.token_ids import TokenIdAdapter

        return TokenIdAdapter
    if pretrained.is_torch_module(model):
        from xaudit.models.pytorch.adapter import TorchAdapter

        return TorchAdapter
    if isinstance(model, OnnxModel):
        return OnnxAdapter
    if type(model).__name__ == "ExportedProgram":
        raise InputError("model is an ExportedProgram, not a module. Pass its module().")
    if isinstance(model, type):
        raise InputError(f"The model is the class {model.__name__}. Pass a fitted instance.")
    has_metadata = hasattr(model, "classes_") or hasattr(model, "get_params")
    if hasattr(model, "predict_proba") and not has_metadata:
        return FunctionAdapter
    if is_predictor(model):
        is_booster = find_base_package(model, ("xgboost", "lightgbm")) is not None
        if not is_booster and not any(hasattr(model, name) for name in ESTIMATOR_ATTRIBUTES):
            return FunctionAdapter  # it states no task, so its outputs and the labels decide
        from xaudit.models.estimators.adapter import EstimatorAdapter

        return EstimatorAdapter
    if not callable(model) and hasattr(model, "fit_predict"):
        raise InputError(
            f"model is a {type(model).__name__}, which has no predict method, so it can't score "
            "new rows. Fit a classifier on its labels, or a LocalOutlierFactor with novelty=True."
        )
    if not callable(model):
        raise InputError(
            f"A {type(model).__name__} isn't a model. Pass a fitted estimator or pipeline, "
            "a torch module, or a function of rows."
        )
    return FunctionAdapter


def append_target_function(model: Any, target_function: TargetFunction | None) -> Any:
    """Return a model that gives the function's scores, or `model` itself if there is no function.

    Args:
        model: The user's model, without its preprocessing.
        target_function: Maps what the model returns for a batch to one score per row.

    Returns:
        A torch module for a torch module, and otherwise a function.
    """
    if target_function is None:
        return model
    scored_model: Any = ScoredFunction(model, target_function)
    if pretrained.is_torch_module(model):
        from xaudit.models.pytorch.scored_module import ScoredModule

        scored_model = ScoredModule(model, target_function)
    if resolve_adapter(scored_model) is not resolve_adapter(model):
        raise InputError(
            f"target is a function, which requires a torch module or a function as the model, but "
            f"model is a {type(model).__name__}. Pass the method whose outputs target reads, such "
            "as model.predict_proba."
        )
    return scored_model


def adapt_replacement(model: ModelAdapter, replacement: Any) -> ModelAdapter:
    """Adapt a model that the user trained in place of the audited one.

    Args:
        model: The audited model's adapter.
        replacement: A model of any type with the same inputs and classes.

    Returns:
        Its adapter, with the same codec and scale.
    """
    replacement = pretrained.unpack_model(replacement)[0]
    replacement = append_target_function(replacement, model.config.target_function)
    data_kind = model.codec.kind
    adapter_class = resolve_adapter(replacement, data_kind == "text", data_kind == "composite")
    if isinstance(model, adapter_class):
        return model.adapt_clone(replacement)
    config = replace(model.config, task_hints=TaskHints(model.output_spec.task))
    adapter = adapter_class(replacement, config, model.output_spec.scale)
    if adapter.output_spec.output_count != model.output_spec.output_count:
        raise InputError(
            f"fit gave a {adapter.output_spec.task} model with {adapter.output_spec.output_count} "
            f"outputs, but the audited {model.output_spec.task} model has "
            f"{model.output_spec.output_count}. Train the same kind of model, or pass task=."
        )
    labels = model.output_spec.class_labels
    return adapter if labels is None else adapter.with_labels(labels)
