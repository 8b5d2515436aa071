"""Grad-CAM against pytorch-grad-cam, which is told each layer's layout."""

from copy import deepcopy

import numpy as np
import pytest
from torch_fixtures import LambdaModule, torch
from vision_fixtures import IMAGES, build_vision_model

import xaudit

grad_cam = pytest.importorskip("pytorch_grad_cam")


def convert_vit_tokens(tokens):
    return tokens[:, 1:].unflatten(1, (8, 8)).permute(0, 3, 1, 2)


def convert_swin_tokens(tokens):
    return tokens.reshape(len(tokens), 4, 4, -1).permute(0, 3, 1, 2)


def scale_to_unit_range(maps):
    maps = maps - maps.min(axis=(1, 2), keepdims=True)
    return maps / maps.max(axis=(1, 2), keepdims=True).clip(min=1e-30)


def compute_peer_maps(model, layer_name, reshape_transform, target):
    model = deepcopy(model)
    classifier = LambdaModule(lambda x, net: getattr(output := net(x), "logits", output), model)
    cam = grad_cam.GradCAM(classifier, [model.get_submodule(layer_name)], reshape_transform)
    # The factor makes the peer's stabilizer of 1e-7 negligible.
    targets = [lambda output: 1e6 * output[target]] * len(IMAGES)
    return scale_to_unit_range(cam(torch.tensor(IMAGES), targets))


@pytest.mark.parametrize(
    ("library", "architecture", "layer_name", "reshape_transform", "is_default"),
    [
        ("timm", "resnet", "layer4", None, True),
        ("timm", "vit", "blocks.1.norm1", convert_vit_tokens, True),
        ("timm", "vit", "blocks.0", convert_vit_tokens, False),
        ("timm", "swin", "norm", convert_swin_tokens, True),
        ("timm", "swin", "layers.1.blocks.1.norm1", convert_swin_tokens, False),
        ("timm", "swin", "layers.1.blocks.1.norm2", convert_swin_tokens, False),
        ("torchvision", "resnet", "layer4", None, True),
        ("torchvision", "vit", "encoder.layers.encoder_layer_1.ln_1", convert_vit_tokens, True),
        ("torchvision", "swin", "norm", convert_swin_tokens, True),
        ("hugging_face", "resnet", "resnet.encoder.stages.1", None, True),
        ("hugging_face", "vit", "vit.layers.1.layernorm_before", convert_vit_tokens, True),
        ("hugging_face", "swin", "swin.layernorm", convert_swin_tokens, True),
    ],
)
def test_gradcam_matches_pytorch_grad_cam(
    library, architecture, layer_name, reshape_transform, is_default
):
    model = build_vision_model(library, architecture)
    targets = np.arange(3)
    expected = [compute_peer_maps(model, layer_name, reshape_transform, t) for t in targets]
    best_target = np.mean(expected, axis=(1, 2, 3)).argmax()  # a map may be zero after its ReLU
    layer = None if is_default else layer_name
    actual = xaudit.explain(model, IMAGES, "gradcam", target=best_target, layer=layer)
    assert expected[best_target].any()
    np.testing.assert_allclose(
        scale_to_unit_range(actual.values),
        expected[best_target],
        atol=1e-3,
        err_msg=actual.settings["layer"],
    )


@pytest.mark.parametrize(
    ("layer_name", "message"),
    [
        ("blocks.1.attn.k_norm", "does not output a feature map"),
        ("blocks.1", "only special tokens"),
        ("head", "does not output a feature map"),
    ],
)
def test_gradcam_rejects_vit_layer_without_usable_positions(layer_name, message):
    with pytest.raises(xaudit.InputError, match=f"{message}.*Try layer='blocks.1.norm1'"):
        xaudit.explain(build_vision_model("timm", "vit"), IMAGES, "gradcam", layer=layer_name)
