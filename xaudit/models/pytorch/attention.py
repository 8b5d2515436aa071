"""Attention rollout (Abnar and Zuidema 2020), on attention weights read from torch's operations."""

from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xaudit.arrays import FloatArray, to_numpy
from xaudit.data.grid.upsampling import upsample_to_box
from xaudit.errors import InputError
from xaudit.models.pytorch.adapter import TorchAdapter
from xaudit.models.pytorch.composites import COMPOSITES
from xaudit.models.pytorch.feature_maps import (
    FeatureMapProbe,
    ForcedGradientMode,
    differentiate_outputs,
)
from xaudit.models.pytorch.input_box import find_input_box
from xaudit.models.pytorch.scored_module import ScoredModule
from xaudit.models.pytorch.state import copy_uncompiled
from xaudit.validation import build_unknown_error

HEAD_FUSIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
}


class _AttentionRecorder(TorchFunctionMode):
    """Records every softmax of three or more axes, including those within fused attention."""

    def __init__(self) -> None:
        super().__init__()
        self.weights: list[Tensor] = []
        self._is_stopped = False

    def stop_recording(self, *_hook_arguments: Any) -> None:
        """Ignore all later operations."""
        self._is_stopped = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = "" if self._is_stopped else getattr(func, "__name__", "")
        if "attention" in name:
            try:
                with self:
                    return COMPOSITES[name](*args, **kwargs)
            except (KeyError, NotImplementedError) as error:
                raise _build_error(f"the weights of {error.args[0]} can't be read") from error
        result = func(*args, **kwargs)
        if name == "softmax" and result.ndim > 2:
            axis = kwargs.get("dim", args[1] if len(args) > 1 else None)
            if axis not in (-1, result.ndim - 1):
                raise _build_error(f"model has a softmax with dim={axis}, and not over the keys")
            self.weights.append(result)
        return result


def compute_attention_rollout(
    model: TorchAdapter, inputs: FloatArray, head_fusion: str
) -> FloatArray:
    """Multiply the layers' attention matrices, from the tokens that the output reads to the input.

    Args:
        model: The adapter of a transformer of images, series or token embeddings.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        head_fusion: A key of `HEAD_FUSIONS`.

    Returns:
        Shares of shape (row_count, token_count) for embeddings, and otherwise of shape
        (row_count, 1, *spatial_shape). A row's sum is 1, less the share of any special tokens.
    """
    if head_fusion not in HEAD_FUSIONS:
        raise build_unknown_error("head_fusion", head_fusion, HEAD_FUSIONS)
    module = copy_uncompiled(model.module)
    dtype = torch.promote_types(model.dtype, torch.float32)

    def compute_batch_shares(batch: slice) -> FloatArray:
        with model.enable_gradients():
            tensor = model.to_tensor(inputs[batch]).requires_grad_().clone()
            with ForcedGradientMode(), _AttentionRecorder() as recorder, ExitStack() as stack:
                # A softmax in the target function isn't attention.
                for layer in (module, *module.children()):
                    if isinstance(layer, ScoredModule):
                        hook = layer.original_model.register_forward_hook(recorder.stop_recording)
                        stack.enter_context(hook)
                outputs = model.call_module(module, tensor)
            layers = _validate_weights(recorder.weights, len(tensor))
            gradients = differentiate_outputs(outputs, recorder.weights[-1])
        if gradients is None:
            raise _build_error("the output of model has no gradient to its last attention layer")
        # The output reads a class token, the last token, or all tokens through pooling.
        is_read = gradients.reshape(layers[-1].shape).ne(0).any(dim=(1, 3))
        shares = _normalize_rows(is_read[:, None].to(dtype))
        for weights in reversed(layers):
            fused = HEAD_FUSIONS[head_fusion](weights.to(dtype), 1)
            identity = torch.eye(fused.shape[-1]).to(fused)  # the residual connection
            shares = shares @ _normalize_rows(fused + identity)
        return to_numpy(shares[:, 0])

    shares = np.concatenate([compute_batch_shares(batch) for batch in model.get_batches(inputs)])
    token_count = shares.shape[1]
    if model.codec.kind == "text":
        if token_count != inputs.shape[1]:
            raise _build_error(f"model attends to {token_count} tokens, not {inputs.shape[1]}")
        return shares
    probe = FeatureMapProbe(model)
    token_layer = probe.find_token_layer(token_count)
    if token_layer is None:
        raise _build_error(f"no layer of model has {token_count} tokens that follow the input")
    layer_name, layout = token_layer
    box = find_input_box(probe, layer_name, layout)
    return upsample_to_box(layout.select_grid(shares), inputs.shape[2:], box, conserves_sum=True)


def _validate_weights(layers: list[Tensor], row_count: int) -> list[Tensor]:
    """Return detached weights of shape (row_count, head_count, token_count, token_count)."""
    if not layers:
        raise _build_error("model calls no attention")
    token_count = layers[0].shape[-1]
    for weights in layers:
        has_merged_heads = weights.ndim == 3 and len(weights) % row_count == 0
        has_rows = has_merged_heads or (weights.ndim == 4 and len(weights) == row_count)
        if not has_rows or weights.shape[-2:] != (token_count, token_count):
            raise _build_error(
                f"model has attention weights of shape {tuple(weights.shape)}, not "
                f"({row_count}, head_count, {token_count}, {token_count}), as with windows"
            )
    for index, (earlier, later) in enumerate(pairwise(layers)):
        if differentiate_outputs(later, earlier) is None:
            raise _build_error(
                f"attention layer {index + 1} of model doesn't read layer {index}, as in an "
                "ensemble or with parallel branches"
            )
    return [weights.detach().reshape(row_count, -1, token_count, token_count) for weights in layers]


def _normalize_rows(matrices: Tensor) -> Tensor:
    return torch.nn.functional.normalize(matrices, p=1, dim=-1)


def _build_error(cause: str) -> InputError:
    return InputError(
        f"Attention rollout needs self-attention among the same tokens in every layer, but "
        f"{cause}. Use method 'lrp' or 'occlusion'."
    )
