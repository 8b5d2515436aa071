"""Grad-CAM reads one feature map in every layout, and rejects what has no input positions."""

import numpy as np
import pytest
from image_fixtures import IMAGES, build_cnn
from torch_fixtures import LambdaModule, NamedLambdaModule, build_seeded_module, nn, torch

import xaudit
from xaudit.data.grid.upsampling import upsample_maps


def add_special_tokens(maps, leading_count, trailing_count):
    tokens = maps.flatten(2).transpose(1, 2)
    special = tokens.mean(1, keepdim=True)
    return torch.cat([special] * leading_count + [tokens] + [special] * trailing_count, dim=1)


# Each converts (row_count, channel_count, *grid_shape) maps to a layout, and flattens them back.
LAYOUTS = {
    "channels_last": (lambda x: x.movedim(1, -1), lambda x: x.movedim(-1, 1)),
    "tokens": (lambda x: add_special_tokens(x, 0, 0), lambda x: x.mT),
    "class_token": (lambda x: add_special_tokens(x, 1, 0), lambda x: x[:, 1:].mT),
    "registers": (lambda x: add_special_tokens(x, 5, 0), lambda x: x[:, 5:].mT),
    "trailing_token": (lambda x: add_special_tokens(x, 0, 1), lambda x: x[:, :-1].mT),
    "both_ends": (lambda x: add_special_tokens(x, 1, 2), lambda x: x[:, 1:-2].mT),
    "tokens_last": (lambda x: x.flatten(2), lambda x: x),
    "tokens_first": (lambda x: x.flatten(2).permute(2, 0, 1), lambda x: x.permute(1, 2, 0)),
}


def build_network(spatial_shape, convert, restore):
    convolution = nn.Conv2d if len(spatial_shape) == 2 else nn.Conv1d
    return build_seeded_module(
        lambda: NamedLambdaModule(
            lambda net, x: net.head(restore(net.converted(net.patches(x))).flatten(1)),
            patches=convolution(3, 4, 2, 2),
            converted=LambdaModule(convert),
            head=nn.Linear(4 * np.prod(np.array(spatial_shape) // 2), 3),
        )
    )


def explain_gradcam(model, inputs=IMAGES, **options):
    return xaudit.explain(model, inputs, "gradcam", **options)


# (8, 8) gives as many channels as rows and columns, so that no shape tells the layouts apart.
@pytest.mark.parametrize("spatial_shape", [(8, 8), (6, 14), (8,), (18,)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcam_is_equal_in_every_layout(layout, spatial_shape):
    inputs = np.random.default_rng(0).normal(size=(2, 3, *spatial_shape))
    network = build_network(spatial_shape, *LAYOUTS[layout])
    actual = explain_gradcam(network, inputs)
    expected = explain_gradcam(network, inputs, layer="patches").values
    assert actual.settings["layer"] == "converted"
    assert expected.any()
    np.testing.assert_allclose(actual.values, expected, atol=1e-7)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.mT,
        lambda x: x.flip(-1),
        lambda x: x.roll(3, -2),
        lambda x: x.mT.flatten(2).mT,
        lambda x: x.unfold(2, 3, 3).unfold(3, 3, 3).flatten(2).mT,
    ],
    ids=["transposed", "flipped", "rolled", "column_major", "windows"],
)
def test_gradcam_rejects_reordered_positions(convert):
    network = build_network((12, 12), convert, lambda x: x)
    with pytest.raises(xaudit.InputError, match="Try layer='patches'"):
        explain_gradcam(network, layer="converted")


def test_gradcam_rejects_convolution_after_dense_layer():
    def build_layers():
        dense = nn.Flatten(), nn.Linear(432, 128), nn.Unflatten(1, (2, 8, 8))
        return nn.Sequential(*dense, nn.Conv2d(2, 4, 3), nn.Flatten(), nn.Linear(144, 3))

    with pytest.raises(xaudit.InputError, match="model has none"):
        explain_gradcam(build_seeded_module(build_layers))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("layer_index", [3, 4])
def test_gradcam_is_unchanged_by_backbone_without_gradients(context, layer_index):
    def forward(x, *layers):
        with context():
            features = nn.Sequential(*layers[:-1])(x)
        return layers[-1](features.clone())

    cnn = build_cnn()
    cnn[4].inplace = True
    expected = explain_gradcam(cnn, layer=str(layer_index)).values
    layer = None if layer_index == 4 else f"submodules.{layer_index}"
    assert expected.any()
    actual = explain_gradcam(LambdaModule(forward, *cnn), layer=layer)
    np.testing.assert_allclose(actual.values, expected)


def test_gradcam_rejects_detached_backbone():
    cnn = build_cnn()
    network = LambdaModule(lambda x, backbone, head: head(backbone(x).detach()), cnn[:5], cnn[5:])
    with pytest.raises(xaudit.InputError, match="with a gradient from the output"):
        explain_gradcam(network)
    with pytest.raises(xaudit.InputError, match="detached"):
        explain_gradcam(network, layer="submodules.0")


def test_gradcam_is_unchanged_by_compilation():
    cnn = build_cnn()
    expected = explain_gradcam(cnn).values
    compiled = torch.compile(cnn, backend="eager")
    nested = nn.Sequential(torch.compile(cnn[:5], backend="eager"), cnn[5:])
    compiled_in_place = build_cnn()
    compiled_in_place.compile(backend="eager")
    cases = [(compiled, None), (compiled, "_orig_mod.4"), (nested, None), (compiled_in_place, None)]
    for model, layer in cases:
        np.testing.assert_allclose(explain_gradcam(model, layer=layer).values, expected, atol=1e-7)


def test_upsampling_matches_torch_or_conserves_sum():
    maps = np.random.default_rng(0).normal(size=(2, 3, 5))
    expected = nn.functional.interpolate(torch.tensor(maps)[:, None], (7, 12), mode="bilinear")
    np.testing.assert_allclose(upsample_maps(maps, (7, 12)), expected, atol=1e-12)
    conserved = upsample_maps(maps, (7, 12), conserves_sum=True)
    np.testing.assert_allclose(conserved.sum(axis=(1, 2, 3)), maps.sum(axis=(1, 2)))
