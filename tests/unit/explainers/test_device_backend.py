"""The code paths of CUDA devices, run on the CPU against those of the host."""

import numpy as np
import pytest
from image_fixtures import IMAGES, WEIGHTS, build_cnn, build_linear_module
from torch_fixtures import torch

import xaudit
from xaudit.explainers.gradients import backends, smoothgrad
from xaudit.models.pytorch.cuda import use_exact_arithmetic

MANY_IMAGES = np.random.default_rng(1).random((130, *IMAGES.shape[1:]))


@pytest.mark.parametrize(
    "options",
    [
        {"features": "pixels", "memory_mb": 0.01},
        {"features": xaudit.Images("patches", size=5), "background": MANY_IMAGES},
        {"features": "superpixels"},
    ],
    ids=["small batches", "uneven patches and large background", "superpixels"],
)
@pytest.mark.parametrize("method", ["integrated_gradients", "expected_gradients", "smoothgrad"])
def test_device_backend_matches_host(method, options, monkeypatch):
    network = build_cnn().double()
    X = MANY_IMAGES[:6]
    options = {"background": MANY_IMAGES[6:10], "workers": 1, **options}
    expected = xaudit.explain(network, X, method, **options)
    for module in (backends, smoothgrad):
        monkeypatch.setattr(module, "is_cuda_adapter", lambda _: True)
    monkeypatch.setattr(torch.Tensor, "__array__", None)  # a CUDA tensor doesn't convert either
    actual = xaudit.explain(network, X, method, **options)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-12)
    np.testing.assert_allclose(actual.error, expected.error, atol=1e-12)


@pytest.mark.parametrize("background_size", [4, 130])
def test_expected_gradients_of_superpixels_match_closed_form(background_size):
    background = MANY_IMAGES[:background_size]
    explanation = xaudit.explain(
        build_linear_module(),
        IMAGES[:2],
        "expected_gradients",
        background=background,
        features="superpixels",
    )
    pixel_values = ((IMAGES[:2] - background.mean(axis=0)) * WEIGHTS).sum(axis=1)
    for row_index, regions in enumerate(explanation.regions):
        expected = np.bincount(regions.ravel(), pixel_values[row_index].ravel())
        row = np.s_[row_index, : len(expected)]
        differences = np.abs(explanation.values[row] - expected)
        assert (differences <= 4 * explanation.error[row] + 1e-4).all()


def test_exact_arithmetic_restores_settings_after_outermost_exit():
    convolutions = torch.backends.cudnn.conv
    original = convolutions.fp32_precision
    with pytest.raises(KeyError), use_exact_arithmetic(torch.device("cuda")):
        with use_exact_arithmetic(torch.device("cuda")):
            pass
        assert convolutions.fp32_precision == "ieee"
        raise KeyError
    assert convolutions.fp32_precision == original
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("precision", ["medium", "high", "highest"])
def test_exact_arithmetic_keeps_older_settings_readable(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with use_exact_arithmetic(torch.device("cuda")):
            assert not torch.backends.cuda.matmul.allow_tf32
            assert not torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision("highest")
