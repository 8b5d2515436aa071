"""Loading of a model from a file, a Hugging Face repository or `module:attribute`."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from xaudit.arrays import get_package_name
from xaudit.data.table.column_type import NUMERIC
from xaudit.errors import InputError
from xaudit.loaders.files import guard_read
from xaudit.loaders.schema import ModelSchema
from xaudit.loaders.skops_model import load_skops
from xaudit.loaders.torch_files import load_torch
from xaudit.models.onnx.model import OnnxModel, load_onnx
from xaudit.models.pretrained import is_language_model
from xaudit.optional import import_optional

_FORMATS_HINT = (
    "Pass a .skops, .onnx, .json or .ubj (XGBoost), .txt (LightGBM), .cbm (CatBoost), .pt2, .pt, "
    ".pkl or .joblib file, a Hugging Face name or directory, or module:attribute."
)
_NO_CONVERSION_VARIABLE = "DISABLE_SAFETENSORS_CONVERSION"
_PICKLE_SUFFIXES = {".pkl", ".pickle", ".joblib", ".sav"}
_TORCH_SUFFIXES = {".pt2", ".pt", ".pth"}
_MODEL_SUFFIXES = (
    {".skops", ".onnx", ".json", ".ubj", ".txt", ".cbm"} | _PICKLE_SUFFIXES | _TORCH_SUFFIXES
)


def load_model(name: str, allow_pickle: bool = False, trusted_types: Sequence[str] = ()) -> Any:
    """Load a model.

    Args:
        name: A file path, a Hugging Face name or directory, or `module:attribute`.
        allow_pickle: Whether to load formats that can execute arbitrary code.
        trusted_types: Qualified names of additional types that a skops file may contain.

    Returns:
        The model; for transformers, a tuple of the model and its tokenizer or image processor.
    """
    path = Path(name)
    if path.is_file():
        return _load_file(path, allow_pickle, trusted_types)
    if is_attribute_reference(name):
        return load_attribute(name)
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists()
    if (path / "config.json").is_file() or (is_repository and path.suffix not in _MODEL_SUFFIXES):
        return _load_hugging_face(name, allow_pickle)
    cause = "is a directory without config.json" if path.is_dir() else "doesn't exist"
    raise InputError(f"The model {name} {cause}. {_FORMATS_HINT}")


def infer_schema(model: Any) -> ModelSchema:
    """Infer the input columns and the classes of a model.

    Args:
        model: A result of `load_model`.

    Returns:
        The schema, which is empty for a plain function.
    """
    if isinstance(model, tuple) or get_package_name(model) == "transformers":
        network = model[0] if isinstance(model, tuple) else getattr(model, "model", model)
        if is_language_model(network):
            return ModelSchema(is_text_model=True, is_generative=True)
        id2label = getattr(getattr(network, "config", None), "id2label", None) or {}
        return ModelSchema(
            class_names=[id2label[index] for index in sorted(id2label)] or None,
            is_text_model=getattr(network, "main_input_name", None) == "input_ids",
        )
    if hasattr(model, "state_dict"):
        return ModelSchema(default_type=NUMERIC)
    if not hasattr(model, "predict") and not isinstance(model, OnnxModel):
        return ModelSchema()
    from xaudit.loaders.estimator_schema import infer_estimator_schema  # imports scikit-learn

    return infer_estimator_schema(model)


def is_attribute_reference(name: str) -> bool:
    """Return whether `name` has the form `module:attribute` or `file.py:attribute`."""
    return re.fullmatch(r"([\w.]+|.+\.py):[^\W\d][\w.]*", name) is not None


def load_attribute(reference: str) -> Any:
    """Import an object.

    Args:
        reference: `file.py:attribute`, or `module:attribute` with the working directory first
            on the import path.

    Returns:
        The value of the attribute.
    """
    if not is_attribute_reference(reference):
        raise InputError(f"{reference!r} must have the form module:attribute.")
    module_name, _, attribute = reference.rpartition(":")
    directory = Path.cwd()
    if module_name.endswith(".py"):
        directory = Path(module_name).resolve().parent
        module_name = Path(module_name).stem
    sys.path.insert(0, str(directory))
    with guard_read(reference, "module:attribute"):
        return reduce(getattr, attribute.split("."), importlib.import_module(module_name))


def _load_file(path: Path, allow_pickle: bool, trusted_types: Sequence[str]) -> Any:
    """Detect the format from the suffix and the magic bytes, and load the model."""
    suffix = path.suffix.lower()
    with guard_read(path, "a model"):
        with path.open("rb") as stream:
            magic = stream.read(5)
        if suffix == ".skops":
            return load_skops(path, trusted_types)
        if suffix == ".onnx":
            return load_onnx(path)
        if magic in (b"tree\n", b"tree\r"):
            return _load_lightgbm(path)
        if magic.startswith(b"CBM1"):
            return _load_catboost(path)
        if magic.startswith(b"{"):
            return _load_xgboost(path)
        has_pickle_suffix = not _PICKLE_SUFFIXES.isdisjoint(map(str.lower, path.suffixes))
        if not (has_pickle_suffix or suffix in _TORCH_SUFFIXES or magic.startswith(b"\x80")):
            raise InputError(f"{path} isn't a model file in a supported format. {_FORMATS_HINT}")
        if not allow_pickle:
            raise InputError(
                f"Loading {path} uses pickle, which runs any code that the file contains. If you "
                "trust the file, add --allow-pickle. A skops or ONNX file doesn't need that option."
            )
        sys.path.insert(0, str(Path.cwd()))  # the pickle may reference user-defined classes
        if suffix in _TORCH_SUFFIXES:
            return load_torch(path)
        import joblib

        return joblib.load(path)


def _load_lightgbm(path: Path) -> Any:
    text = path.read_text(encoding="utf-8")
    if "end of trees" not in text:  # LightGBM aborts the process on a truncated file
        raise InputError(
            f"{path} is truncated: it has no 'end of trees' line. Save the LightGBM model again."
        )
    return import_optional("lightgbm", "boosters").Booster(model_str=text)


def _load_xgboost(path: Path) -> Any:
    content = path.read_bytes()
    if b'"tree_info"' in content and b'"learner"' not in content:
        raise InputError(
            f"{path} is the output of LightGBM's dump_model(). Use save_model() instead."
        )
    booster = import_optional("xgboost", "boosters").Booster(model_file=bytearray(content))
    # After early stopping, an estimator predicts up to best_iteration, but a Booster uses all.
    best_iteration = booster.attr("best_iteration") if booster.attr("scikit_learn") else None
    return booster if best_iteration is None else booster[: int(best_iteration) + 1]


def _load_catboost(path: Path) -> Any:
    catboost = import_optional("catboost", "boosters")
    is_classifier = len(catboost.CatBoost().load_model(str(path)).classes_) > 0
    model = catboost.CatBoostClassifier() if is_classifier else catboost.CatBoostRegressor()
    return model.load_model(str(path))


def _load_hugging_face(name: str, allow_pickle: bool) -> Any:
    """Load a timm or transformers model from a directory or the Hugging Face Hub."""
    config_path = Path(name, "config.json")
    is_local = config_path.is_file()
    with guard_read(name, "a Hugging Face model"):
        hub = import_optional("huggingface_hub", "text")
        if not is_local:
            config_path = Path(hub.hf_hub_download(name, "config.json"))
        if "architecture" not in json.loads(config_path.read_text(encoding="utf-8")):  # timm's key
            return _load_transformers(name, allow_pickle)
        source = "local-dir" if is_local else "hf-hub"
        timm = import_optional("timm", "vision")
        return timm.create_model(f"{source}:{name}", pretrained=True).eval()


def _load_transformers(name: str, allow_pickle: bool) -> tuple[Any, Any]:
    """Load a classifier or a language model, together with its tokenizer or image processor."""
    transformers = import_optional("transformers", "text")
    options = {"trust_remote_code": False}  # the default prompts to run the repository's code
    config = transformers.AutoConfig.from_pretrained(name, **options)
    architecture = "".join(config.architectures or [])
    if architecture.endswith("ForSequenceClassification"):
        model_class = transformers.AutoModelForSequenceClassification
        processor_class = transformers.AutoTokenizer
    elif "ForImageClassification" in architecture:
        model_class = transformers.AutoModelForImageClassification
        processor_class = transformers.AutoImageProcessor
    elif architecture.endswith(("ForCausalLM", "LMHeadModel")):
        model_class = transformers.AutoModelForCausalLM
        processor_class = transformers.AutoTokenizer
    elif type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING and (
        architecture.endswith("ForConditionalGeneration")
    ):
        model_class = transformers.AutoModelForSeq2SeqLM
        processor_class = transformers.AutoTokenizer
    else:
        # Loading it as a classifier would add a head with random weights.
        raise InputError(
            f"{name} is a {architecture or 'base model'}, not a classifier of texts or images. "
            "Pass a ForSequenceClassification, ForImageClassification or ForCausalLM model."
        )
    use_safetensors = None if allow_pickle else True
    try:
        with _disable_conversion_service():
            model = model_class.from_pretrained(
                name, use_safetensors=use_safetensors, dtype="float32", **options
            )
    except OSError as error:
        if allow_pickle or "file named model.safetensors" not in str(error):
            raise
        raise InputError(
            f"{name} has no model.safetensors. Its .bin weights, if any, use pickle. If you trust "
            "them, add --allow-pickle."
        ) from error
    return model.eval(), processor_class.from_pretrained(name, **options)


@contextmanager
def _disable_conversion_service() -> Iterator[None]:
    """Keep transformers from asking a web service to convert a repository's .bin weights."""
    previous_value = os.environ.get(_NO_CONVERSION_VARIABLE)
    os.environ[_NO_CONVERSION_VARIABLE] = "1"
    try:
        yield
    finally:
        if previous_value is None:
            del os.environ[_NO_CONVERSION_VARIABLE]
        else:
            os.environ[_NO_CONVERSION_VARIABLE] = previous_value
