"""Models that come with preprocessing: Hugging Face, timm, and (model, preprocessor) tuples."""

import sys
from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from xaudit.arrays import get_package_name
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.optional import import_optional
from xaudit.results.explanation import PredictionTask

SUPPORTED_PIPELINE_TASKS = (
    "text-classification",
    "sentiment-analysis",
    "text-generation",
    "image-classification",
)
TASKS_BY_PROBLEM_TYPE: dict[str, PredictionTask] = {
    "regression": "regression",
    "multi_label_classification": "multilabel",
}


def unpack_model(user_model: Any) -> tuple[Any, Any]:
    """Separate a model from its preprocessing.

    Args:
        user_model: A model, a (model, preprocessor) tuple, or a Hugging Face pipeline.

    Returns:
        The model, and its tokenizer or image transform, or None if it came without one.
    """
    if isinstance(user_model, tuple):
        if len(user_model) != 2 or not callable(user_model[1]):
            type_names = ", ".join(type(item).__name__ for item in user_model)
            raise InputError(
                f"model is a tuple of ({type_names}), but a tuple must be (model, tokenizer) or "
                "(model, image transform)."
            )
        return user_model[0], user_model[1]
    if get_package_name(user_model) == "transformers" and hasattr(user_model, "task"):
        if not _is_supported_pipeline(user_model):
            raise InputError(
                f"model is a {type(user_model).__name__} for the task {user_model.task!r}, but the "
                f"supported tasks are {format_list(SUPPORTED_PIPELINE_TASKS)}. Pass (model, "
                "tokenizer or image processor), with target= as a function of its outputs."
            )
        return user_model.model, user_model.tokenizer or user_model.image_processor
    return user_model, None


def _is_supported_pipeline(pipeline: Any) -> bool:
    """Test a pipeline's class if it was constructed directly, which leaves its `task` empty."""
    class_names = (
        "TextClassificationPipeline",
        "TextGenerationPipeline",
        "ImageClassificationPipeline",
    )
    return pipeline.task in SUPPORTED_PIPELINE_TASKS or type(pipeline).__name__ in class_names


def get_configured_task(module: Any) -> PredictionTask | None:
    """Return the task that a Hugging Face `problem_type` states, unless it is single-label."""
    problem_type = getattr(getattr(module, "config", None), "problem_type", None)
    return TASKS_BY_PROBLEM_TYPE.get(problem_type or "")


def repack_model(user_model: Any, module: Any) -> Any:
    """Return `module` in the form of `user_model`, with the same preprocessing."""
    if isinstance(user_model, tuple):
        return module, user_model[1]
    if unpack_model(user_model)[0] is user_model:
        return module
    pipeline = copy(user_model)
    pipeline.model = module
    return pipeline


def is_torch_module(model: Any) -> bool:
    """Return whether `model` is a torch module, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def is_hugging_face(model: Any) -> bool:
    """Return whether `model` is a Hugging Face torch model, without importing transformers."""
    return is_torch_module(model) and hasattr(model, "name_or_path") and hasattr(model, "config")


def reads_token_ids(model: Any) -> bool:
    """Return whether `model` is a Hugging Face model of text."""
    return is_hugging_face(model) and getattr(model, "main_input_name", None) == "input_ids"


def is_language_model(model: Any) -> bool:
    """Return whether `model` is a Hugging Face model that generates text from tokens."""
    return reads_token_ids(model) and hasattr(model, "generate") and model.can_generate()


def has_convolution(model: Any, spatial_ndim: int) -> bool:
    """Return whether `model` is a torch module with a convolution over this many axes."""
    layers = model.modules() if is_torch_module(model) else ()
    return any(type(layer).__name__ == f"Conv{spatial_ndim}d" for layer in layers)


def resolve_tokenizer(model: Any, tokenizer: Any) -> Any:
    """Select a text model's tokenizer.

    Args:
        model: The unpacked model.
        tokenizer: The tokenizer that the user passed with it, or None.

    Returns:
        `tokenizer`, or else the one saved with a Hugging Face model, or else None.
    """
    if tokenizer is not None and not is_hugging_face(model):
        raise InputError(
            f"model is a {type(model).__name__}, but a tokenizer requires a Hugging Face model. "
            "Pass any other model as a function of a list of strings."
        )
    if tokenizer is None and is_hugging_face(model):
        return _load_preprocessor(model, "AutoTokenizer", "tokenizer")
    return tokenizer


def resolve_image_transform(model: Any, preprocessor: Any) -> Callable[[Any], Any] | None:
    """Select an image model's preprocessing.

    Args:
        model: The unpacked model.
        preprocessor: The transform or image processor that the user passed with it, or None.

    Returns:
        A function from a PIL image to the model's input, or None if it is unknown.
    """
    if preprocessor is None and is_hugging_face(model):
        preprocessor = _load_preprocessor(model, "AutoImageProcessor", "image_processor")
    if get_package_name(preprocessor) == "transformers":
        return lambda image: preprocessor(image.convert("RGB"), return_tensors="pt").pixel_values[0]
    if preprocessor is None and is_torch_module(model) and hasattr(model, "pretrained_cfg"):
        timm_data = import_optional("timm.data", "vision")
        config = timm_data.resolve_model_data_config(model)
        transform = timm_data.create_transform(**config)
        color_mode = "L" if len(config["mean"]) < 3 else "RGB"
        return lambda image: transform(image.convert(color_mode))
    return preprocessor


def to_unit_range(image: Any) -> Any:
    """Convert a PIL image to a (channel_count, height, width) tensor; 8-bit values to [0, 1]."""
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    return sys.modules["torch"].tensor(np.moveaxis(pixels, -1, 0))


def _load_preprocessor(model: Any, class_name: str, description: str) -> Any:
    """Load the preprocessor saved with a Hugging Face model, by its auto class."""
    remedy = f"Pass it with the model, as (model, {description})."
    if not model.name_or_path:
        raise InputError(f"model.name_or_path is empty, so its {description} is unknown. {remedy}")
    try:
        auto_class = getattr(import_optional("transformers", "text"), class_name)
        return auto_class.from_pretrained(model.name_or_path)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(
            f"The {description} of {model.name_or_path} can't be loaded. {remedy} "
            f"The cause: {error}"
        ) from error
