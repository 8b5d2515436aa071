"""Wrapped pytorch-grad-cam, zennit and captum layer methods, and coarse maps."""

import numpy as np
import pytest
from image_fixtures import IMAGES, build_cnn
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit

attr = pytest.importorskip("captum.attr")
grad_cam = pytest.importorskip("pytorch_grad_cam")
attribution = pytest.importorskip("zennit.attribution")
composites = pytest.importorskip("zennit.composites")

TARGETS = np.arange(len(IMAGES)) % 3


def explain_wrapped(model, factory, target=TARGETS, **options):
    return xaudit.explain(model, IMAGES, xaudit.wrap(factory, **options), target=target)


def build_channels_last_network():
    convert = LambdaModule(lambda x: x.movedim(1, -1))
    return build_seeded_module(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3, 3), convert, nn.Flatten(), nn.Linear(64, 3))
    )


@pytest.mark.parametrize("class_name", ["GradCAM", "HiResCAM", "EigenCAM"])
def test_wrapped_cam_equals_direct_call_and_restores_module(class_name):
    def build_cam(model):
        return getattr(grad_cam, class_name)(model, [model[4]])

    targets = [lambda outputs, index=index: outputs[index] for index in TARGETS]
    expected = build_cam(build_cnn())(torch.tensor(IMAGES), targets)
    cnn = build_cnn()
    cnn[0].weight.grad = torch.ones_like(cnn[0].weight)
    actual = explain_wrapped(cnn, build_cam)
    assert actual.method == class_name
    assert actual.meaning == "importance"
    np.testing.assert_allclose(actual.values, expected, atol=1e-5)
    assert not cnn[4]._forward_hooks
    assert (cnn[0].weight.grad == 1).all()
    assert cnn[3].weight.grad is None


def test_wrapped_cam_negates_one_logit_for_class_zero():
    one_logit = nn.Sequential(*build_cnn(), LambdaModule(lambda x: x[:, :1])).eval()
    two_logits = nn.Sequential(*one_logit, LambdaModule(lambda x: torch.cat([-x, x], 1))).eval()
    method = xaudit.wrap(lambda model: grad_cam.GradCAM(model, [model[4]]))
    actual = xaudit.explain(one_logit, IMAGES, method, target=TARGETS % 2, task="binary")
    expected = xaudit.explain(two_logits, IMAGES, method, target=TARGETS % 2)
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-5)


@pytest.mark.parametrize(
    ("composite", "method"),
    [
        (composites.EpsilonPlusFlat, xaudit.method("lrp", composite="epsilon_plus_flat")),
        (composites.GuidedBackprop, "guided_backprop"),
        (lambda: None, "gradient"),
    ],
)
def test_wrapped_zennit_equals_built_in_method(composite, method):
    actual = explain_wrapped(build_cnn(), lambda model: attribution.Gradient(model, composite()))
    expected = xaudit.explain(build_cnn(), IMAGES, method, target=TARGETS)
    assert actual.meaning == expected.meaning
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)


@pytest.mark.parametrize("class_name", ["LayerIntegratedGradients", "LayerGradientXActivation"])
def test_captum_layer_method_is_upsampled_in_any_layout_and_keeps_sum(class_name):
    network = build_channels_last_network()
    method = getattr(attr, class_name)
    raw_values = method(network, network[1]).attribute(
        torch.tensor(IMAGES), target=TARGETS.tolist()
    )
    expected = explain_wrapped(network, lambda model: method(model, model[0]))
    actual = explain_wrapped(network, lambda model: method(model, model[1]))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-7)
    np.testing.assert_allclose(actual.flat.sum(1), raw_values.detach().sum((1, 2, 3)), atol=1e-5)


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (lambda model: attr.LayerGradCam(model, model[1]), {}, "reads axis 1 as channels"),
        (lambda model: attr.LayerConductance(model, model[2]), {}, "does not output a feature map"),
        (lambda model: attr.LayerActivation(model, model[0]), {}, "explains no target"),
        (lambda model: grad_cam.GradCAM(model, [model[0]]), {"targets": None}, "target itself"),
        (lambda model: attribution.Gradient(model, attr_output=torch.ones_like), {}, "itself"),
        (attribution.Occlusion, {}, "needs zennit's Gradient"),
    ],
)
def test_wrap_rejects_explainer_that_it_cannot_align(factory, options, message):
    network = build_channels_last_network()
    with pytest.raises(xaudit.InputError, match=message):
        explain_wrapped(network, factory, **options)
    assert not network[0]._forward_hooks


def test_coarse_map_is_upsampled_unless_aspect_ratio_differs():
    maps = np.random.default_rng(0).random((len(IMAGES), 1, 3, 3))
    expected = nn.functional.interpolate(torch.tensor(maps), (12, 12), mode="bilinear")[:, 0]
    cnn = build_seeded_module(lambda: nn.Sequential(*build_cnn(), nn.Linear(3, 2)))
    importances = xaudit.explain(cnn, IMAGES, xaudit.wrap(maps, meaning="importance"))
    np.testing.assert_allclose(importances.values, expected)
    contributions = xaudit.explain(cnn, IMAGES, lambda model, X, target: maps[:, 0])
    np.testing.assert_allclose(contributions.values, expected / 16)
    with pytest.raises(xaudit.InputError, match=r"shape \(6, 3, 6\)"):
        xaudit.explain(cnn, IMAGES, np.ones((6, 3, 6)))


def test_audit_runs_wrapped_and_new_methods_on_randomized_models():
    methods = {
        "cam": xaudit.wrap(lambda model: grad_cam.GradCAM(model, [model[4]])),
        "zennit": xaudit.wrap(lambda model: attribution.Gradient(model, composites.EpsilonPlus())),
        "lrp": "lrp",
    }
    result = xaudit.audit(
        build_cnn(),
        IMAGES,
        methods=methods,
        checks=["model_randomization"],
        progress=False,
    )
    assert "not_run" not in set(result.verdicts.verdict), result.verdicts.reason.tolist()
