"""Image inputs: channel order, PIL images, preprocessing, imputation and validation."""

import numpy as np
import pytest
from image_fixtures import IMAGES, WEIGHTS, build_cnn, build_linear_module
from PIL import Image
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit
from xaudit import InputError, metrics
from xaudit.data.grid.imputation import impute_from_neighbors
from xaudit.data.layouts import Images


def test_channel_axis_may_be_first_last_or_absent():
    cnn = build_cnn()
    expected = xaudit.explain(cnn, IMAGES, "deeplift").values
    channels_last = IMAGES.transpose(0, 2, 3, 1)
    channels_last_cnn = LambdaModule(lambda x, body: body(x.permute(0, 3, 1, 2)), cnn)
    for model, images in [
        (cnn, channels_last),
        (channels_last_cnn, torch.tensor(channels_last)),
        (cnn, list(IMAGES)),
    ]:
        explanation = xaudit.explain(model, images, "deeplift")
        np.testing.assert_allclose(explanation.values, expected, atol=1e-6)
        np.testing.assert_allclose(explanation.signal, IMAGES)
    grayscale_cnn = build_seeded_module(lambda: nn.Sequential(nn.Conv2d(1, 2, 12), nn.Flatten()))
    assert xaudit.explain(grayscale_cnn, IMAGES[:, 0], "gradient").values.shape == (6, 12, 12)


def test_module_may_call_view_on_feature_maps():
    cnn = build_cnn()
    cnn_with_view = LambdaModule(lambda x, body: body[6](body[:5](x).view(len(x), -1)), cnn)
    expected = xaudit.explain(cnn, IMAGES, "gradient").values
    actual = xaudit.explain(cnn_with_view, IMAGES, "gradient").values
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_transform_is_applied_once_to_pil_images(tmp_path):
    rng = np.random.default_rng(0)
    pil_images = [
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8))
        for shape in [(20, 16, 3), (12, 30, 3)]
    ]

    def transform_image(image):
        return torch.tensor(np.asarray(image.resize((12, 12))) / 128 - 1).permute(2, 0, 1).float()

    module = build_linear_module()
    model = module, transform_image
    explanation = xaudit.explain(model, pil_images, "deeplift")
    transformed = np.array([transform_image(image).numpy() for image in pil_images])
    np.testing.assert_allclose(explanation.values, (transformed * WEIGHTS).sum(axis=1), atol=1e-4)
    assert metrics.completeness(explanation, model).all()
    for index, image in enumerate(pil_images):
        image.save(tmp_path / f"{index}.png")
    assert not xaudit.explain(model, pil_images, "deeplift", baseline=tmp_path).values.any()
    with pytest.raises(InputError, match="differ in shape"):
        xaudit.explain(module, pil_images, "deeplift")
    with pytest.raises(InputError, match="PIL images or uint8"):
        xaudit.explain(model, IMAGES, "deeplift")


def test_pil_and_uint8_backgrounds_are_converted_to_input_scale_or_rejected():
    cnn = build_cnn()
    uint8_images = (IMAGES * 255).astype(np.uint8)
    pil_images = [Image.fromarray(np.moveaxis(image, 0, -1)) for image in uint8_images]
    expected = xaudit.explain(cnn, IMAGES, "deeplift", background=uint8_images / 255).values
    for background in (uint8_images, pil_images):
        actual = xaudit.explain(cnn, IMAGES, "deeplift", background=background).values
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    explanation = xaudit.explain(cnn, pil_images, "deeplift")
    np.testing.assert_allclose(
        metrics.irof(explanation, cnn, background=pil_images),
        metrics.irof(explanation, cnn, background=explanation.data),
    )
    with pytest.raises(InputError, match="from 0 to 255"):
        xaudit.explain(cnn, IMAGES - 0.5, "deeplift", background=pil_images)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"X": [IMAGES[0], IMAGES[1, :, :8]]}, "differ in shape"),
        ({"background": IMAGES[:, :, :8]}, "same shape and channel order"),
        ({"background": IMAGES.transpose(0, 2, 3, 1)}, "same shape and channel order"),
        ({"features": Images(channels="last")}, "would have 12 channels"),
        ({"X": np.ones((2, 8, 8, 8))}, "channel axis .* can.t be inferred"),
        ({"X": IMAGES[:, :1]}, "The model failed"),
        ({"X": np.where(IMAGES > 0.999, np.nan, IMAGES)}, "missing or infinite"),
        ({"layer": "conv9"}, "Unknown layer"),
        ({"layer": "6"}, "Try layer='4'"),
        ({"features": "superpixel"}, "Did you mean 'superpixels'"),
    ],
)
def test_invalid_image_argument_error_names_cause(overrides, message):
    with pytest.raises(InputError, match=message):
        xaudit.explain(**{"model": build_cnn(), "X": IMAGES, "method": "gradcam", **overrides})


def test_neighbor_imputation_restores_linear_ramp():
    ramp = np.add.outer(np.arange(9.0), 2 * np.arange(7.0))[None]
    masked = ramp.copy()
    masked[:, 2:7, 1:5] = np.nan
    np.testing.assert_allclose(impute_from_neighbors(masked, [0]), ramp, atol=1e-5)
    np.testing.assert_allclose(impute_from_neighbors(ramp * np.nan, [4.0]), 4)
