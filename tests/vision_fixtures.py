"""Tiny ResNets, ViTs and Swin transformers of timm, torchvision and Hugging Face."""

from functools import cache

import numpy as np
import pytest
from torch_fixtures import build_seeded_module, nn

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")
transformers = pytest.importorskip("transformers")

IMAGES = np.random.default_rng(0).normal(size=(3, 3, 64, 64)).astype(np.float32)


def build_timm_model(architecture):
    if architecture == "resnet":
        block = timm.models.resnet.BasicBlock
        return timm.models.ResNet(block, (1, 1, 1, 1), 3, channels=(8,) * 4, zero_init_last=False)
    arguments = {"img_size": 64, "patch_size": 8, "num_classes": 3}
    if architecture == "vit":
        return timm.models.VisionTransformer(embed_dim=16, depth=2, num_heads=2, **arguments)
    return timm.models.SwinTransformer(
        embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4, **arguments
    )


def build_torchvision_model(architecture):
    models = torchvision.models
    if architecture == "resnet":
        return models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], 3)
    if architecture == "vit":
        model = models.VisionTransformer(64, 8, 2, 2, 16, 16, num_classes=3)
        nn.init.normal_(model.heads.head.weight)  # it is initialized to zero
        return model
    return models.SwinTransformer([8, 8], 8, [2, 2], [2, 2], [4, 4], num_classes=3)


def build_hugging_face_model(architecture):
    arguments = {"image_size": 64, "patch_size": 8}
    if architecture == "resnet":
        arguments = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    elif architecture == "vit":
        arguments |= {"hidden_size": 16, "intermediate_size": 16}
        arguments |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    else:
        arguments |= {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}
    config = transformers.AutoConfig.for_model(architecture, num_labels=3, **arguments)
    return transformers.AutoModelForImageClassification.from_config(config)


BUILDERS = {
    "timm": build_timm_model,
    "torchvision": build_torchvision_model,
    "hugging_face": build_hugging_face_model,
}


@cache
def build_vision_model(library, architecture):
    """Return a shared, seeded, untrained classifier of `IMAGES` with 3 outputs."""
    return build_seeded_module(lambda: BUILDERS[library](architecture))
