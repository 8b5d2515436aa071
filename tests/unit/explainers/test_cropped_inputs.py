"""Layer maps cover the part of the input that a module's forward pass reads."""

import numpy as np
import pytest
from image_fixtures import IMAGES, build_cnn
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit


def build_transformer():
    return build_seeded_module(
        lambda: nn.Sequential(
            nn.Conv2d(3, 8, 3, 3),
            LambdaModule(lambda x: x.flatten(2).mT),
            nn.TransformerEncoderLayer(8, 2, 8, batch_first=True),
            nn.Flatten(),
            nn.Linear(128, 3),
        )
    )


def build_sparse_cnn():
    """Return a CNN whose gradient reaches 4 pixels at most."""
    return build_seeded_module(
        lambda: nn.Sequential(
            nn.Conv2d(3, 1, 1), nn.MaxPool2d(6), nn.Conv2d(1, 4, 1), nn.Flatten(), nn.Linear(16, 3)
        )
    )


def pad_images(images, row_margin, column_margin):
    return np.pad(images, [(0, 0)] * (images.ndim - 2) + [(row_margin,) * 2, (column_margin,) * 2])


@pytest.mark.parametrize("margins", [(6, 6), (0, 4)])
@pytest.mark.parametrize(
    ("build_model", "method"),
    [
        (build_cnn, "gradcam"),
        (build_sparse_cnn, "gradcam"),
        (build_transformer, "gradcam"),
        (build_transformer, "attention_rollout"),
    ],
)
def test_map_of_cropping_module_is_zero_outside_crop(build_model, method, margins):
    model = build_model()
    top, left = margins
    cropping = LambdaModule(lambda x, net: net(x[..., top : top + 12, left : left + 12]), model)
    expected = pad_images(xaudit.explain(model, IMAGES, method).values, *margins)
    actual = xaudit.explain(cropping, pad_images(IMAGES, *margins), method)
    assert expected.any()
    np.testing.assert_allclose(actual.values, expected, atol=1e-6)


def test_map_covers_remainder_of_stride():
    images = pad_images(IMAGES, 1, 1)
    assert xaudit.explain(build_transformer(), images, "attention_rollout").values.all()


def test_map_of_masking_module_is_unchanged():
    model = build_transformer()
    mask = pad_images(np.ones((6, 6), dtype=np.float32), 3, 3)
    masking = LambdaModule(lambda x, net: net(x * torch.tensor(mask)), model)
    expected = xaudit.explain(model, IMAGES * mask, "attention_rollout").values
    actual = xaudit.explain(masking, IMAGES, "attention_rollout").values
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("method", ["gradcam", "attention_rollout"])
@pytest.mark.parametrize(
    ("width", "padding", "message"),
    [(6, (3, 3), "pads or shifts"), (12, (3, -3), "model has none|follow the input")],
)
def test_module_that_pads_or_shifts_input_is_refused(method, width, padding, message):
    model = LambdaModule(lambda x, net: net(nn.functional.pad(x, padding)), build_transformer())
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(model, IMAGES[..., :width], method)


def test_gradcam_names_channel_axis_that_contradicts_convolution():
    model = build_seeded_module(
        lambda: nn.Sequential(nn.Conv3d(5, 4, 2, 2), nn.ReLU(), nn.Flatten(), nn.Linear(128, 2))
    )
    volumes = np.random.default_rng(0).normal(size=(3, 5, 8, 8, 4))
    with pytest.raises(xaudit.InputError, match=r"channels last.*Volumes\(channels='first'\)"):
        xaudit.explain(model, volumes, "gradcam")
    features = xaudit.Volumes(channels="first")
    assert xaudit.explain(model, volumes, "gradcam", features=features).heat.shape == (3, 8, 8, 4)
