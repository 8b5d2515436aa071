"""Decompositions of torch's fused operations into operations that have DeepLIFT and LRP rules.

Each public function has the name and the arguments of the torch function that it replaces.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MASKED_SCORE = -1e4  # added to a masked score; unlike infinity, it keeps differences finite


def layer_norm(
    inputs: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize over the last `len(normalized_shape)` axes."""
    return _apply_affine(_standardize_axes(inputs, len(normalized_shape), eps), weight, bias, 0)


def rms_norm(
    inputs: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divide by the root mean square over the last `len(normalized_shape)` axes."""
    eps = torch.finfo(inputs.dtype).eps if eps is None else eps
    mean_squares = inputs.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return _apply_affine(inputs * (mean_squares + eps).rsqrt(), weight, None, 0)


def group_norm(
    inputs: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize (row_count, channel_count, *spatial_shape) inputs within channel groups."""
    groups = _standardize_axes(inputs.reshape(len(inputs), num_groups, -1), 1, eps)
    return _apply_affine(groups.reshape(inputs.shape), weight, bias, inputs.ndim - 2)


def addmm(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """Add a scaled bias to a scaled matrix product."""
    return beta * bias + alpha * (left @ right)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute attention over inputs of shape (..., position_count, head_dim)."""
    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], dim=-3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], dim=-3)
    if is_causal:
        attn_mask = query.new_ones((query.shape[-2], key.shape[-2]), dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = ~attn_mask
    return _compute_attention_weights(query, key, [attn_mask], scale) @ value


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Compute attention over inputs of shape (position_count, row_count, embed_dim)."""
    in_weight, in_bias, bias_k, _, add_zero_attn, _, out_weight, out_bias = args
    if bias_k is not None or add_zero_attn or query.ndim != 3:
        raise NotImplementedError(
            "'MultiheadAttention' with add_bias_kv, add_zero_attn or unbatched inputs"
        )
    if in_weight is None:
        weights = [kwargs[f"{prefix}_proj_weight"] for prefix in "qkv"]
    else:
        weights = in_weight.chunk(3)
    biases = [None] * 3 if in_bias is None else in_bias.chunk(3)
    query, key, value = (
        functional.linear(inputs, weight, bias).unflatten(-1, (num_heads, -1)).permute(1, 2, 0, 3)
        for inputs, weight, bias in zip((query, key, value), weights, biases, strict=True)
    )
    attn_mask = kwargs.get("attn_mask")
    if attn_mask is not None and attn_mask.ndim == 3:
        attn_mask = attn_mask.unflatten(0, (-1, num_heads))
    padding_mask = kwargs.get("key_padding_mask")
    if padding_mask is not None:
        padding_mask = padding_mask[:, None, None]
    attention = _compute_attention_weights(query, key, [attn_mask, padding_mask], None)
    context = (attention @ value).permute(2, 0, 1, 3).flatten(2)
    if kwargs.get("average_attn_weights", True):
        attention = attention.mean(1)
    return functional.linear(context, out_weight, out_bias), attention


def _compute_attention_weights(
    query: Tensor, key: Tensor, masks: list[Tensor | None], scale: float | None
) -> Tensor:
    """Compute softmax weights. A float mask is added, and a boolean mask is True where masked."""
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    for mask in masks:
        if mask is not None:
            bias = mask * MASKED_SCORE if mask.dtype == torch.bool else mask.clamp(min=MASKED_SCORE)
            scores = scores + bias.to(scores.dtype)
    return scores.softmax(-1)


def _standardize_axes(inputs: Tensor, axis_count: int, eps: float) -> Tensor:
    """Scale the last `axis_count` axes to zero mean and unit variance."""
    axes = tuple(range(-axis_count, 0))
    centered = inputs - inputs.mean(axes, keepdim=True)
    return centered * (centered.square().mean(axes, keepdim=True) + eps).rsqrt()


def _apply_affine(
    inputs: Tensor, weight: Tensor | None, bias: Tensor | None, spatial_ndim: int
) -> Tensor:
    """Apply `weight` and `bias`, broadcast over the last `spatial_ndim` axes."""
    broadcast_index = (..., *[None] * spatial_ndim)
    inputs = inputs if weight is None else inputs * weight[broadcast_index]
    return inputs if bias is None else inputs + bias[broadcast_index]


COMPOSITES: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        layer_norm,
        rms_norm,
        group_norm,
        addmm,
        scaled_dot_product_attention,
        multi_head_attention_forward,
    )
}
