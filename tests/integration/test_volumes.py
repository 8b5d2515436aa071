"""Volumes of shape (rows, channels, depth, height, width)."""

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients, LayerGradCam
from torch import nn

import xaudit
from xaudit.data.grid.imputation import impute_from_neighbors

RNG = np.random.default_rng(0)
VOLUMES = RNG.standard_normal((40, 2, 6, 8, 8))
WEIGHTS = RNG.standard_normal((2, 6, 8, 8))


def predict_linear(volumes):
    return (volumes * WEIGHTS).sum(axis=(1, 2, 3, 4))


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Conv3d(2, 4, 2, 2), nn.Tanh(), nn.Flatten(), nn.Linear(192, 3)]
        return nn.Sequential(*layers).double().eval()


def test_integrated_gradients_match_captum(network):
    explanation = xaudit.explain(network, VOLUMES[:2], "integrated_gradients", target=1)
    expected = IntegratedGradients(network).attribute(torch.tensor(VOLUMES[:2]), target=1)
    assert explanation.data_kind == "volume"
    np.testing.assert_allclose(explanation.values, expected.sum(1), atol=1e-8)


def test_gradcam_matches_captum_with_trilinear_upsampling(network):
    explanation = xaudit.explain(network, VOLUMES[:2], "gradcam", target=1, layer="1")
    maps = LayerGradCam(network, network[1]).attribute(
        torch.tensor(VOLUMES[:2]), target=1, relu_attributions=True
    )
    expected = nn.functional.interpolate(maps.detach(), VOLUMES.shape[2:], mode="trilinear")
    np.testing.assert_allclose(explanation.values, expected[:, 0], atol=1e-10)


@pytest.mark.parametrize(("method", "tolerance"), [("occlusion", 0), ("shap", 0), ("lime", 0.1)])
def test_block_values_of_linear_model_equal_block_sums(method, tolerance):
    features = xaudit.Volumes(size=4)
    explanation = xaudit.explain(predict_linear, VOLUMES[:2], method, features=features, fill=0)
    terms = np.pad((VOLUMES[:2] * WEIGHTS).sum(axis=1), [(0, 0), (0, 2), (0, 0), (0, 0)])
    expected = terms.reshape(2, 2, 4, 2, 4, 2, 4).sum(axis=(2, 4, 6))
    np.testing.assert_allclose(explanation.values, expected, rtol=tolerance, atol=tolerance + 1e-8)
    assert explanation.heat.shape == (2, 6, 8, 8)


def test_voxels_are_removed_in_blocks_by_default():
    explanation = xaudit.explain(predict_linear, VOLUMES[:1], "shap", background=VOLUMES[1:4])
    assert len(np.unique(explanation.values)) == 18
    expected = predict_linear(VOLUMES[:1]) - predict_linear(VOLUMES[1:4]).mean()
    np.testing.assert_allclose(explanation.flat.sum(axis=1), expected)


def test_values_do_not_depend_on_channel_position(network):
    expected = xaudit.explain(network, VOLUMES[:2], "gradient")
    actual = xaudit.explain(network, np.moveaxis(VOLUMES[:2], 1, -1), "gradient")
    np.testing.assert_allclose(actual.values, expected.values)
    np.testing.assert_array_equal(actual.signal, VOLUMES[:2])


def test_removed_voxel_is_imputed_by_mean_of_six_neighbors():
    volume = VOLUMES[0, :1, :3, :4, :5].copy()
    neighbors = [volume[0, ::2, 1, 1], volume[0, 1, 0:3:2, 1], volume[0, 1, 1, 0:3:2]]
    volume[0, 1, 1, 1] = np.nan
    imputed = impute_from_neighbors(volume, np.zeros(1))
    assert imputed[0, 1, 1, 1] == pytest.approx(np.mean(neighbors))


def test_plot_shows_slice_with_largest_values():
    explanation = xaudit.explain(
        lambda volumes: volumes[:, 0, 4].sum(axis=(1, 2)), VOLUMES[:1], "occlusion", size=1
    )
    assert "Slice 4" in xaudit.plot(explanation).axes[0].get_title(loc="left")


def test_audit_passes_sound_method_and_fails_flipped_depth_axis(network, tmp_path):
    def explain_flipped(model, X, target):
        return xaudit.explain(model, X, "deeplift", target=target).values[:, ::-1]

    methods = {"sound": "deeplift", "flipped": explain_flipped}
    result = xaudit.audit(
        network, VOLUMES, methods=methods, checks=["fidelity"], features=xaudit.Volumes(size=4)
    )
    result.save(tmp_path / "audit")
    assert list(result.verdicts.verdict) == ["pass", "fail"]
    loaded = xaudit.load(tmp_path / "audit")
    loaded.to_html(tmp_path / "report.html")
    assert "40 volumes" in (tmp_path / "report.html").read_text(encoding="utf-8")
    gaps = xaudit.measure("deletion_gap", loaded.explanations["sound"], network)
    assert gaps.mean() > 0


def test_volume_features_reject_images():
    with pytest.raises(xaudit.InputError, match=r"shape \(40, 8, 8\), but volumes must"):
        xaudit.explain(predict_linear, VOLUMES[:, 0, 0], "occlusion", features="blocks")
