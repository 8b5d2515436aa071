"""Image attributions against captum and the lime package."""

import numpy as np
import pytest
from image_fixtures import IMAGES, LINEAR_ATTRIBUTIONS, build_cnn, predict_linear
from lime.lime_image import LimeImageExplainer
from torch_fixtures import torch

import xaudit
from xaudit.data.layouts import Images


def test_image_lime_matches_lime_package():
    def predict_scores(images):
        top_mean = images[:, :6].mean(axis=(1, 2, 3))
        left_mean = images[:, :, :4].mean(axis=(1, 2, 3))
        return np.tanh(top_mean * 4) * left_mean

    images = IMAGES[:1].transpose(0, 2, 3, 1)
    features = Images("patches", size=4)
    explanation = xaudit.explain(predict_scores, images, "lime", features=features, samples=8000)
    reference = LimeImageExplainer(feature_selection="none", random_state=0).explain_instance(
        images[0],
        lambda x: predict_scores(x)[:, None],
        hide_color=0,
        num_samples=4000,
        batch_size=4000,
        segmentation_fn=lambda _: explanation.regions[0],
    )
    expected = [weight for _, weight in sorted(reference.local_exp[0])]
    np.testing.assert_allclose(explanation.flat[0], expected, atol=3e-3)


def test_wrapped_lime_image_explainer_recovers_linear_attributions():
    quadrant_ids = np.kron(np.arange(4).reshape(2, 2), np.ones((6, 6), int))
    options = {"segmentation_fn": lambda image: quadrant_ids, "hide_color": 0, "num_samples": 2000}
    method = xaudit.wrap(lambda model: LimeImageExplainer(random_state=0), **options)
    values = xaudit.explain(predict_linear, IMAGES[:1], method).values
    actual = values.reshape(2, 6, 2, 6).sum(axis=(1, 3))
    expected = LINEAR_ATTRIBUTIONS[0].reshape(2, 6, 2, 6).sum(axis=(1, 3))
    np.testing.assert_allclose(actual, expected, rtol=0.03)


def test_attribution_maps_match_captum():
    attr = pytest.importorskip("captum.attr")
    cnn = build_cnn()
    cnn[6].weight.data += 0.05  # Otherwise Grad-CAM is zero everywhere after its ReLU.
    inputs = torch.tensor(IMAGES)
    gradcam = attr.LayerGradCam(cnn, cnn[4]).attribute(inputs, target=1, relu_attributions=True)
    gradcam = attr.LayerAttribution.interpolate(gradcam, (12, 12), "bilinear")
    guided_backprop = attr.GuidedBackprop(cnn).attribute(inputs.requires_grad_(), target=1)
    occlusion = attr.Occlusion(cnn).attribute(inputs, (3, 4, 4), (3, 4, 4), target=1) / 48
    integrated_gradients = attr.IntegratedGradients(cnn).attribute(inputs, target=1)
    for method, expected in [
        ("gradcam", gradcam),
        ("guided_backprop", guided_backprop),
        ("guided_gradcam", gradcam * guided_backprop),
        (xaudit.method("occlusion", size=4), occlusion),
        (xaudit.method("integrated_gradients", tolerance=1), integrated_gradients),
    ]:
        assert expected.any()
        actual = xaudit.explain(cnn, IMAGES, method, target=1).values
        np.testing.assert_allclose(actual, expected.detach().sum(1), atol=1e-6)
