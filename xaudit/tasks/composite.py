"""Whether a dict or a tuple holds several inputs, or the columns or rows of one."""

from collections.abc import Mapping
from typing import Any

from xaudit.data.text.tokens import is_tokenizer_output
from xaudit.errors import InputError
from xaudit.models import pretrained
from xaudit.models.function import get_prediction_function
from xaudit.validation import get_signature


def has_several_inputs(model: Any, X: Any, fixed_inputs: Any) -> bool:
    """Return whether the items of `X` are separate arguments of the model.

    They are if `fixed_inputs` is given, if the model can't take one argument, or if it can take
    these and they can't be the columns of a table or the rows of an array.

    Args:
        model: The user's model, alone or with its preprocessing.
        X: User input.
        fixed_inputs: The user's `fixed_inputs=` argument.
    """
    is_container = isinstance(X, Mapping | tuple | list) and len(X) > 0
    if fixed_inputs is not None and not is_container:
        raise InputError(
            f"fixed_inputs is {fixed_inputs!r}, but X is a {type(X).__name__}, which is one input. "
            "Pass X as a dict or a tuple of inputs, or omit fixed_inputs."
        )
    if not is_container:
        return False
    bare_model, preprocessing = pretrained.unpack_model(model)
    is_tokenized = is_tokenizer_output(X)
    if fixed_inputs is not None:
        if preprocessing is not None and not is_tokenized:
            raise InputError(
                "fixed_inputs is given, but a model with a tokenizer or an image transform takes "
                "one input. Preprocess the inputs, and pass the model alone."
            )
        return True
    if preprocessing is not None:
        return False
    if is_tokenized and pretrained.reads_token_ids(bare_model):
        return not bare_model.name_or_path  # with a saved tokenizer, the features are words
    return _matches_signature(bare_model, X)


def _matches_signature(model: Any, X: Any) -> bool:
    is_mapping = isinstance(X, Mapping)
    if is_mapping:
        has_rows = any(isinstance(item, list) or getattr(item, "shape", ()) for item in X.values())
    else:
        has_rows = bool(getattr(X[0], "shape", ()))
    if not has_rows:
        return False
    is_module = pretrained.is_torch_module(model)
    function = model.forward if is_module else get_prediction_function(model)
    if not _accepts_arguments(function, None):
        return callable(function)
    if is_mapping:
        has_matrix = is_tokenizer_output(X) or any(
            getattr(item, "ndim", 0) > 1 for item in X.values()
        )
        return has_matrix and _accepts_arguments(function, **{str(key): None for key in X})
    shapes = {getattr(item, "shape", None) for item in X} if isinstance(X, tuple) else ()
    return len(shapes) > 1 and _accepts_arguments(function, *X)


def _accepts_arguments(function: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        get_signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # a built-in without a signature
        return len(args) == 1
    return True
