"""LRP against zennit."""

from copy import deepcopy

import numpy as np
import pytest
from image_fixtures import IMAGES
from torch_fixtures import build_seeded_module, nn, torch

import xaudit

pytest.importorskip("zennit")
from torchvision.models.resnet import BasicBlock
from zennit import attribution, composites, rules
from zennit.canonizers import SequentialMergeBatchNorm
from zennit.torchvision import ResNetCanonizer

INPUTS = np.where(IMAGES < 0.1, 0, IMAGES - 0.5).astype(float)  # with both signs, and zeros


def build_layer_map(convolution_rule, dense_rule):
    layer_map = [(nn.Conv2d, convolution_rule), (nn.Linear, dense_rule)]
    return lambda **kwargs: composites.LayerMapComposite(
        composites.layer_map_base() + layer_map, **kwargs
    )


PEER_COMPOSITES = {
    "epsilon": build_layer_map(rules.Epsilon(), rules.Epsilon()),
    "gamma": build_layer_map(rules.Gamma(), rules.Gamma()),
    "epsilon_gamma": build_layer_map(rules.Gamma(), rules.Epsilon()),
    "epsilon_gamma_box": lambda **kwargs: composites.EpsilonGammaBox(-0.5, 0.5, **kwargs),
    "epsilon_plus": composites.EpsilonPlus,
    "epsilon_plus_flat": composites.EpsilonPlusFlat,
    "epsilon_alpha2_beta1": composites.EpsilonAlpha2Beta1,
    "epsilon_alpha2_beta1_flat": composites.EpsilonAlpha2Beta1Flat,
}


def build_network(is_residual):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        BasicBlock(4, 4) if is_residual else nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU()),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 8),
        nn.ReLU(),
        nn.Linear(8, 3),
    )
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.1)
            layer.running_var.uniform_(0.5, 2)
            nn.init.normal_(layer.weight)
            nn.init.normal_(layer.bias, std=0.1)
    return network.double()


@pytest.mark.parametrize("is_residual", [False, True])
@pytest.mark.parametrize("composite", PEER_COMPOSITES)
def test_lrp_matches_zennit(composite, is_residual):
    network = build_seeded_module(lambda: build_network(is_residual))
    canonizer = ResNetCanonizer() if is_residual else SequentialMergeBatchNorm()
    peer = attribution.Gradient(
        deepcopy(network), PEER_COMPOSITES[composite](canonizers=[canonizer])
    )
    _, expected = peer(torch.tensor(INPUTS), lambda outputs: outputs * torch.eye(3)[1])
    expected = expected.detach().sum(dim=1).numpy()
    bounds = (-0.5, 0.5) if "box" in composite else None
    actual = xaudit.explain(network, INPUTS, "lrp", target=1, composite=composite, bounds=bounds)
    assert expected.any()
    np.testing.assert_allclose(actual.values, expected, atol=1e-3 * np.abs(expected).max())
