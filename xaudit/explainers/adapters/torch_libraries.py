"""What the adapters of captum, pytorch-grad-cam and zennit share."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.explainers.adapters.captum_inputs import to_positional_inputs
from xaudit.explainers.baselines import is_torch_adapter
from xaudit.models.capabilities import HasEmbeddings
from xaudit.results.explanation import Explanation, OutputScale
from xaudit.tasks.task import ExplanationTask

if TYPE_CHECKING:
    import torch

    from xaudit.models.pytorch.adapter import TorchAdapter

_PROBE_ROW_COUNT = 8


def get_numeric_module(task: ExplanationTask, library_name: str) -> TorchAdapter:
    """Return the task's model, or raise an `InputError` unless it is a torch module on numbers."""
    model = task.model
    if not is_torch_adapter(model) or model.supports(HasEmbeddings):
        raise InputError(
            f"{library_name} explains torch modules on numbers, but model is a "
            f"{type(model.user_model).__name__} read by {type(model).__name__}. Use a built-in "
            "method, such as 'integrated_gradients' or 'shap'."
        )
    return model


def reject_target_option(options: Mapping[str, Any], option_name: str, library_name: str) -> None:
    """Raise an `InputError` if `options` has the library's own argument for the target."""
    if option_name in options:
        raise InputError(
            f"wrap got {option_name}={options[option_name]!r}, but sets {library_name}'s target "
            "itself. Pass target= to explain or audit, not to wrap."
        )


def to_module_inputs(model: TorchAdapter, inputs: FloatArray) -> torch.Tensor:
    """Convert encoded rows to a differentiable tensor in the layout that the module takes."""
    return model.format_input(model.to_tensor(inputs)).contiguous().requires_grad_()


def infer_output_scale(
    forward: Callable[..., Any], model: TorchAdapter, task: ExplanationTask
) -> OutputScale:
    """Return the scale of an explainer's `forward`, which may add a softmax or a sigmoid."""
    import torch

    inputs = task.inputs[:_PROBE_ROW_COUNT]
    with torch.no_grad():
        if task.codec.kind == "composite":
            outputs = forward(*to_positional_inputs(model, inputs).values())
        else:
            outputs = forward(to_module_inputs(model, inputs).clone())
    logits = model.call_native(inputs)
    output_spec = task.output_spec
    if not output_spec.is_regression and outputs.shape == logits.shape:
        probabilities = logits.sigmoid() if output_spec.uses_sigmoid else logits.softmax(dim=-1)
        if not outputs.allclose(logits, atol=1e-4) and outputs.allclose(probabilities, atol=1e-4):
            return "probability"
    return output_spec.available_scales[0]


def reject_result(result: Any, _task: ExplanationTask) -> Explanation:
    """Stand for `convert_result` in a library whose results are plain arrays."""
    raise InputError(
        f"The method returned a {type(result).__name__}, but values were expected. Pass the "
        "function that builds it to xaudit.wrap."
    )
