"""Attention rollout against the attention weights that Hugging Face models return."""

from copy import deepcopy

import numpy as np
import pytest
from image_fixtures import IMAGES as SMALL_IMAGES
from image_fixtures import build_cnn
from text_fixtures import build_tiny_bert
from torch_fixtures import torch
from vision_fixtures import IMAGES, build_vision_model

import xaudit
from xaudit.data.grid.upsampling import upsample_maps


def compute_expected_rollout(attentions, reduce_heads=np.mean):
    """Return (row_count, token_count, token_count) products of the layers' matrices."""
    rollout = np.eye(attentions[0].shape[-1])
    for weights in attentions:
        matrices = reduce_heads(weights.detach().numpy(), axis=1) + np.eye(weights.shape[-1])
        rollout = matrices / matrices.sum(axis=-1, keepdims=True) @ rollout
    return rollout


def copy_with_eager_attention(model):
    model = deepcopy(model)
    model.set_attn_implementation("eager")
    return model


def upsample_patch_shares(shares):
    return upsample_maps(shares.reshape(-1, 8, 8), (64, 64))[:, 0] / 64


@pytest.mark.parametrize("head_fusion", ["mean", "max", "min"])
def test_rollout_of_vit_is_class_token_row_for_fused_and_eager_attention(head_fusion):
    fused = deepcopy(build_vision_model("hugging_face", "vit"))
    for name, parameter in fused.named_parameters():
        parameter.data *= 10 if "attention" in name else 1  # otherwise attention is nearly uniform
    eager = copy_with_eager_attention(fused)
    attentions = eager(torch.tensor(IMAGES), output_attentions=True).attentions
    shares = compute_expected_rollout(attentions, getattr(np, head_fusion))[:, 0, 1:]
    for model in (fused, eager):
        actual = xaudit.explain(model, IMAGES, "attention_rollout", head_fusion=head_fusion)
        np.testing.assert_allclose(actual.values, upsample_patch_shares(shares), rtol=1e-4)


def test_rollout_of_pooled_vit_averages_patch_rows():
    model = deepcopy(build_vision_model("timm", "vit"))
    model.global_pool = "avg"
    reference = deepcopy(model)
    attentions = []
    for block in reference.blocks:
        block.attn.fused_attn = False
        block.attn.attn_drop.register_forward_hook(lambda *args: attentions.append(args[-1]))
    reference(torch.tensor(IMAGES))
    shares = compute_expected_rollout(attentions)[:, 1:, 1:].mean(axis=1)
    actual = xaudit.explain(model, IMAGES, "attention_rollout")
    np.testing.assert_allclose(actual.values, upsample_patch_shares(shares), rtol=1e-5)


def test_rollout_of_multihead_attention_layers_uses_their_weights():
    model = build_vision_model("torchvision", "vit")
    reference = deepcopy(model)
    attentions = []

    def record_weights(layer, args):
        attentions.append(layer.forward(*args, average_attn_weights=False)[1])

    for block in reference.encoder.layers:
        block.self_attention.register_forward_pre_hook(record_weights)
    reference(torch.tensor(IMAGES))
    expected = upsample_patch_shares(compute_expected_rollout(attentions)[:, 0, 1:])
    actual = xaudit.explain(model, IMAGES, "attention_rollout")
    np.testing.assert_allclose(actual.values, expected, rtol=1e-4)


def test_rollout_of_text_sums_tokens_into_words():
    model, tokenizer = build_tiny_bert()
    tokens = tokenizer("very good day", return_tensors="pt")
    attentions = copy_with_eager_attention(model)(**tokens, output_attentions=True).attentions
    _, very, go, od, day, _ = compute_expected_rollout(attentions)[0, 0]
    actual = xaudit.explain((model, tokenizer), ["very good day", "bad"], "attention_rollout")
    assert actual.meaning == "importance"
    np.testing.assert_allclose(actual.values[0], [very, go + od, day], rtol=1e-4)


def test_rollout_rejects_windows_missing_attention_and_unknown_fusion():
    with pytest.raises(xaudit.InputError, match="as with windows"):
        xaudit.explain(build_vision_model("timm", "swin"), IMAGES, "attention_rollout")
    with pytest.raises(xaudit.InputError, match="calls no attention"):
        xaudit.explain(build_cnn(), SMALL_IMAGES, "attention_rollout")
    with pytest.raises(xaudit.InputError, match="head_fusion"):
        xaudit.explain(build_cnn(), SMALL_IMAGES, "attention_rollout", head_fusion="sum")


def test_rollout_rejects_ensemble_of_transformers():
    class Ensemble(torch.nn.ModuleList):
        def forward(self, images):
            return sum(member(images) for member in self)

    ensemble = Ensemble(deepcopy(build_vision_model("timm", "vit")) for _ in range(2))
    with pytest.raises(xaudit.InputError, match="as in an ensemble"):
        xaudit.explain(ensemble, IMAGES, "attention_rollout")


@pytest.mark.parametrize("is_text", [False, True])
def test_rollout_ignores_softmax_in_target_function(is_text):
    model = build_tiny_bert() if is_text else build_vision_model("hugging_face", "vit")
    X = ["very good day"] if is_text else IMAGES
    actual, expected = (
        xaudit.explain(model, X, "attention_rollout", target=target)
        for target in (lambda outputs: outputs.logits[:, None].softmax(-1)[:, 0, 0], None)
    )
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-5)
