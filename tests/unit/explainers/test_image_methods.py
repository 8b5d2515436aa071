"""Attribution methods on images against closed forms."""

import numpy as np
import pytest
from image_fixtures import IMAGES, LINEAR_ATTRIBUTIONS, build_linear_module, predict_linear
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit
from xaudit import InputError
from xaudit.data.layouts import Images


def sum_by_region(explanation, pixel_values):
    """Sum (row_count, height, width) values per region, giving (row_count, region_count)."""
    region_count = explanation.flat.shape[1]
    return np.array(
        [
            np.bincount(region_ids.ravel(), values.ravel(), region_count)
            for region_ids, values in zip(explanation.regions, pixel_values, strict=True)
        ]
    )


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift", "gradient_x_input"])
def test_pixel_attribution_sums_over_channels(method):
    explanation = xaudit.explain(build_linear_module(), IMAGES, method)
    assert explanation.data_kind == "image"
    assert explanation.regions is None
    np.testing.assert_allclose(explanation.values, LINEAR_ATTRIBUTIONS, atol=1e-4)


@pytest.mark.parametrize("features", ["patches", Images("patches", size=5), "superpixels"])
@pytest.mark.parametrize("method", ["integrated_gradients", "shap", "kernel_shap", "occlusion"])
def test_region_attribution_sums_over_pixels(features, method):
    explanation = xaudit.explain(build_linear_module(), IMAGES[:2], method, features=features)
    expected = sum_by_region(explanation, LINEAR_ATTRIBUTIONS[:2])
    np.testing.assert_allclose(explanation.flat, expected, atol=1e-3)
    assert explanation.heat.shape == (2, 12, 12)


def test_regions_option_distributes_region_values_over_pixels():
    features = Images("superpixels", count=9)
    by_region = xaudit.explain(predict_linear, IMAGES, "shap", features=features)
    by_pixel = xaudit.explain(predict_linear, IMAGES, "shap", regions=9)
    actual = sum_by_region(by_region, by_pixel.values)
    np.testing.assert_allclose(actual, by_region.values, atol=1e-4)


def test_shap_averages_outputs_over_background_images():
    def sum_squares(images):
        return (images**2).sum(axis=(1, 2, 3))

    background = np.stack([-np.ones((3, 12, 12)), np.ones((3, 12, 12))])
    explanation = xaudit.explain(
        sum_squares, IMAGES, "shap", background=background, features="patches"
    )
    expected = sum_by_region(explanation, (IMAGES**2 - 1).sum(axis=1))
    np.testing.assert_allclose(explanation.flat, expected, atol=1e-3)


@pytest.mark.parametrize(
    "relu", [torch.relu, nn.functional.relu, torch.Tensor.relu_, lambda x: x.clamp(min=0)]
)
def test_guided_backprop_supports_functional_relu(relu):
    weights = torch.tensor([2.0, -3.0, 5.0])
    module = LambdaModule(lambda x: relu(x * 1) @ weights)
    row = np.array([[1.0, 1.0, -1.0]])
    assert xaudit.explain(module, row, "guided_backprop").values.tolist() == [[2, 0, 0]]
    assert xaudit.explain(module, row, "gradient").values.tolist() == [[2, -3, 0]]


def test_guided_backprop_rejects_module_without_relu():
    with pytest.raises(InputError, match="calls none"):
        xaudit.explain(build_linear_module(), IMAGES, "guided_backprop")


def test_smoothgrad_estimates_mean_gradient_under_noise():
    module = LambdaModule(lambda x: (x**3).sum((1, 2, 3)) / 3)
    explanation = xaudit.explain(module, IMAGES[:1], "smoothgrad", samples=200, noise=0.5)
    expected = (IMAGES[:1] ** 2 + (0.5 * np.ptp(IMAGES[0])) ** 2).sum(axis=1)
    z_scores = (explanation.values - expected) / explanation.error
    assert np.std(z_scores) == pytest.approx(1, abs=0.2)
    smoothed_deeplift = xaudit.explain(module, IMAGES, "smoothgrad", of="deeplift", samples=2)
    assert smoothed_deeplift.meaning == "contribution"


def forward_attention(x, stem, layer, head):
    return head(layer(stem(x).flatten(2).transpose(1, 2)).max(dim=1).values)


def forward_residual(x, stem, block, head):
    x = stem(x)
    x += block(x.clone())
    return head(nn.functional.max_pool2d(x.relu_(), 3, 2, 1).mean((2, 3)))


def forward_fused_attention(x, stem, _, head):
    x = stem(x).flatten(2).transpose(1, 2)[:, None]
    return head(nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).mean((1, 2)))


@pytest.mark.parametrize("forward", [forward_attention, forward_residual, forward_fused_attention])
def test_deeplift_satisfies_completeness_on_vision_architectures(forward):
    def build_module():
        block = nn.Sequential(nn.Conv2d(8, 8, 1), nn.GroupNorm(2, 8), nn.GELU(), nn.BatchNorm2d(8))
        layer = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
        body = layer if forward is forward_attention else block
        return LambdaModule(forward, nn.Conv2d(3, 8, 3, 3), body, nn.Linear(8, 2)).double()

    module = build_seeded_module(build_module)
    explanation = xaudit.explain(module, 3 * IMAGES.astype(float), "deeplift")
    expected = explanation.prediction - explanation.base_values
    np.testing.assert_allclose(explanation.flat.sum(axis=1), expected, atol=1e-7)


def test_deeplift_error_names_unsupported_operation_on_images():
    with pytest.raises(InputError, match="'cumprod'"):
        xaudit.explain(LambdaModule(lambda x: x.cumprod(1).sum((1, 2, 3))), IMAGES, "deeplift")
