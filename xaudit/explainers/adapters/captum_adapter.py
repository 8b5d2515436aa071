"""captum's attribution classes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from xaudit.arrays import to_numpy
from xaudit.data.grid.upsampling import upsample_to_box
from xaudit.errors import InputError
from xaudit.explainers.adapters import torch_libraries
from xaudit.explainers.adapters.arrays import to_feature_values
from xaudit.explainers.adapters.captum_inputs import attribute_inputs
from xaudit.explainers.adapters.single_column import explain_native_output
from xaudit.explainers.concepts import from_captum
from xaudit.results.explanation import Explanation, Meaning
from xaudit.tasks.task import ExplanationTask

if TYPE_CHECKING:
    from xaudit.models.pytorch.adapter import TorchAdapter

_GRADIENT_CLASS_NAMES = ("Saliency", "GuidedBackprop", "GuidedGradCam", "Deconvolution")
_PER_ROW_OPTION_NAMES = ("baselines", "feature_mask")
_DISTRIBUTION_CLASS_NAMES = ("GradientShap", "DeepLiftShap")  # their baselines aren't per row

convert_result = from_captum.convert_cavs  # captum's results other than TCAV's are plain tensors


def run_explainer(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Explain the task with a captum attribution class or TCAV, passing `options` to its call."""
    if hasattr(explainer, "compute_cavs"):
        return from_captum.run_tcav(explainer, task, options)
    return explain_native_output(task, lambda native: _run_attribution(explainer, native, options))


def _run_attribution(
    explainer: Any, task: ExplanationTask, options: Mapping[str, Any]
) -> Explanation:
    import torch
    from captum.attr import LayerAttribution

    model = torch_libraries.get_numeric_module(task, "captum")
    torch_libraries.reject_target_option(options, "target", "captum")
    is_layer_method = isinstance(explainer, LayerAttribution) and task.inputs.ndim > 2
    if type(explainer).__name__ == "LayerActivation":
        raise InputError(
            "source returned a LayerActivation, which explains no target. Return a "
            "LayerGradientXActivation."
        )
    target = None
    if task.output_spec.output_count > 1 and not task.output_spec.has_single_column:
        target = torch.tensor(task.output_indices, device=model.device)
    arguments = {"target": target, **_select_options(explainer, task, options)}
    with model.enable_gradients():
        if task.codec.kind == "composite":
            result: Any = attribute_inputs(explainer, model, task, arguments)
        else:
            inputs = torch_libraries.to_module_inputs(model, task.inputs)
            result = explainer.attribute(inputs, **arguments)
    if isinstance(result, tuple):
        result = result[0]
    meaning = _infer_meaning(explainer, options)
    if is_layer_method:
        result = _map_layer_to_inputs(result, explainer, model, options)
    values = to_feature_values(result, task, meaning)
    explanation = task.build_explanation(values, meaning, reference="captum's baselines")
    scale = torch_libraries.infer_output_scale(explainer.forward_func, model, task)
    return replace(explanation, output=scale)


def _map_layer_to_inputs(
    result: Any, explainer: Any, model: TorchAdapter, options: Mapping[str, Any]
) -> Any:
    """Sum a layer method's values over the layer's channels, and upsample them to the input."""
    from xaudit.models.pytorch.feature_maps import COMPILED_PREFIX, FeatureMapProbe
    from xaudit.models.pytorch.input_box import find_input_box

    input_shape = model.config.probe_inputs.shape[1:]
    is_layer_input = options.get("attribute_to_layer_input", False)
    if is_layer_input and getattr(result, "shape", ())[1:] == input_shape:
        return result
    class_name = type(explainer).__name__
    names = [name for name, layer in model.module.named_modules() if layer is explainer.layer]
    if is_layer_input or not names:
        raise InputError(
            f"wrap upsamples a {class_name} only at the output of one layer of the model that "
            "source receives. Pass one such layer, without attribute_to_layer_input."
        )
    probe = FeatureMapProbe(model)
    layout = probe.find_layout(names[0])
    if layout is None:
        raise InputError(
            f"The layer {names[0]!r} of the {class_name} does not output a feature map or a grid "
            "of tokens that follows the input. Pass another layer."
        )
    is_gradcam = class_name == "LayerGradCam"
    if is_gradcam and (layout.row_axis, layout.channel_axis) != (0, 1):
        raise InputError(
            f"LayerGradCam reads axis 1 as channels, but the layer {names[0]!r} has them on axis "
            f"{layout.channel_axis}. Use method 'gradcam'."
        )
    maps = to_numpy(layout.to_feature_maps(result).sum(dim=1))
    box = find_input_box(probe, names[0].replace(COMPILED_PREFIX, ""), layout)
    return upsample_to_box(maps, input_shape[1:], box, conserves_sum=not is_gradcam)


def _select_options(
    explainer: Any, task: ExplanationTask, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `options`, with tensors that have one row per row of X reduced to the task's rows."""
    if task.origin is None:
        return dict(options)
    row_indices, row_count = task.origin

    def select_rows(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(select_rows, value))
        ndim = getattr(value, "ndim", 0)
        has_rows = ndim > 0 if task.codec.kind == "composite" else ndim == task.inputs.ndim
        is_per_row = has_rows and len(value) == row_count
        return value[row_indices.tolist()] if is_per_row else value

    per_row_names = set(_PER_ROW_OPTION_NAMES)
    if type(_get_attribution(explainer)).__name__ in _DISTRIBUTION_CLASS_NAMES:
        per_row_names.remove("baselines")
    return {
        name: select_rows(value) if name in per_row_names else value
        for name, value in options.items()
    }


def _get_attribution(explainer: Any) -> Any:
    """Return the method inside a `NoiseTunnel`, or else `explainer`."""
    return getattr(explainer, "attribution_method", explainer)


def _infer_meaning(explainer: Any, options: Mapping[str, Any]) -> Meaning:
    attribution = _get_attribution(explainer)
    class_name = type(attribution).__name__
    if (
        (class_name == "Saliency" and options.get("abs", True))
        or (class_name == "LayerGradCam" and options.get("relu_attributions", False))
        or options.get("nt_type") in ("smoothgrad_sq", "vargrad")
    ):
        return "importance"
    returns_multipliers = getattr(attribution, "_multiply_by_inputs", True) is False
    is_gradient = class_name in _GRADIENT_CLASS_NAMES or returns_multipliers
    return "sensitivity" if is_gradient else "contribution"
