"""Several inputs as captum takes them: by position, with the fixed ones last."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from xaudit.arrays import FloatArray
from xaudit.data.composite.codec import CompositeCodec
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.target_function import get_original_model
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import get_signature

if TYPE_CHECKING:
    from xaudit.models.pytorch.adapter import TorchAdapter


def to_positional_inputs(model: TorchAdapter, inputs: FloatArray) -> dict[Any, Any]:
    """Convert encoded rows to one tensor per input by name, in the order of `forward`."""
    tensors = model.format_input(model.to_tensor(inputs))
    if not isinstance(tensors, Mapping):
        return dict(enumerate(tensors))
    names = list(get_signature(get_original_model(model.module).forward).parameters)
    if set(names[: len(tensors)]) != tensors.keys():
        raise InputError(
            f"captum passes inputs by position, but X's keys {format_list(tensors)} aren't the "
            f"first of forward's parameters {format_list(names)}. Pass X as a tuple."
        )
    return {name: tensors[name] for name in names[: len(tensors)]}


def attribute_inputs(
    explainer: Any, model: TorchAdapter, task: ExplanationTask, options: Mapping[str, Any]
) -> FloatArray:
    """Call `explainer.attribute`, and return values of shape (row_count, element_count)."""
    codec = task.codec
    assert isinstance(codec, CompositeCodec)
    tensors = to_positional_inputs(model, task.inputs)
    names = list(tensors)[: len(codec.varied_parts)]
    if set(names) != codec.varied_parts.keys():
        raise InputError(
            f"captum takes fixed inputs last, but the inputs' order is {format_list(tensors)} "
            f"and fixed_inputs is {format_list(codec.layout['fixed_inputs'])}. Reorder them, or "
            "pass a function (model, X, target) as the method."
        )
    varied = tuple(tensors.pop(name) for name in names)
    varied = tuple(tensor.requires_grad_(tensor.is_floating_point()) for tensor in varied)
    if tensors:
        options = {**options, "additional_forward_args": tuple(tensors.values())}
    result = explainer.attribute(varied, **options)
    results = result if isinstance(result, tuple) else (result,)
    if results and isinstance(results[0], tuple):  # the second item is the convergence delta
        results = results[0]
    return codec.join_values(dict(zip(names, results, strict=False)))
