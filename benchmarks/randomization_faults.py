"""Fault injection for the randomization checks: fixed patterns that are scaled by the output.

Such values change sign with the output, so their signed similarity to a randomized model's values
averages to zero although their pattern doesn't depend on the model.
"""

from functools import partial

import numpy as np

from xaudit.explainers.registry import Explainer
from xaudit.models.capabilities import Hookable


def build_randomization_faults(task):
    """Build the faults that apply to the task's data kind and model.

    Args:
        task: The `ExplanationTask` that will be audited.

    Returns:
        A dict of `Explainer` objects by name.
    """
    if task.codec.kind in ("image", "series"):
        faults = {
            "edges × logit": partial(_scale_by_output, _compute_edges),
            "input × logit": partial(_scale_by_output, _aggregate_inputs),
        }
    else:
        faults = {"input × output": partial(_scale_by_output, _standardize_inputs)}
    if task.codec.kind == "image" and _is_sequential(task.model):
        faults["LRP-z+"] = _explain_with_lrp
    return {
        name: Explainer(name, explain, uses_background=False, is_external=True)
        for name, explain in faults.items()
    }


def _scale_by_output(compute_pattern, task):
    return task.build_explanation(compute_pattern(task) * task.prediction[:, None])


def _compute_edges(task):
    return task.background.compute_control_values(task.inputs)["edges"]


def _aggregate_inputs(task):
    return task.background.feature_mask.aggregate(task.inputs)


def _standardize_inputs(task):
    return task.background.standardize(task.inputs)


def _is_sequential(model):
    if not model.supports(Hookable):
        return False
    import torch

    return isinstance(model.module, torch.nn.Sequential)


def _explain_with_lrp(task):
    """Propagate the target's logit with the z+ rule, which assumes nonnegative layer inputs."""
    import torch

    layers = task.model.module
    activations = [task.model.to_tensor(task.inputs)]
    with torch.no_grad():
        for layer in layers:
            activations.append(layer(activations[-1]))
    logits = activations.pop()
    relevance = logits * task.model.to_tensor(np.eye(logits.shape[1])[task.output_indices])
    for layer, inputs in zip(layers[::-1], activations[::-1], strict=True):
        parameters = {
            name: parameter.detach().clamp(min=0) * (name == "weight")
            for name, parameter in layer.named_parameters()
        }
        forward = partial(torch.func.functional_call, layer, parameters)
        outputs, backward = torch.func.vjp(forward, inputs)
        relevance = inputs * backward(torch.where(outputs > 0, relevance / outputs, 0))[0]
    return task.build_explanation(task.background.feature_mask.aggregate(relevance.numpy()))
