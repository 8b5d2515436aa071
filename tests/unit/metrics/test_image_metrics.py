"""Fidelity, localization and similarity metrics on images."""

import numpy as np
import pytest
from image_fixtures import (
    IMAGES,
    LINEAR_ATTRIBUTIONS,
    build_cnn,
    build_linear_module,
    predict_linear,
)
from sklearn.metrics import roc_auc_score
from torch_fixtures import LambdaModule

import xaudit
from xaudit import metrics
from xaudit.data.grid.images import mosaics


def test_deletion_curve_removes_all_channels_of_pixel():
    received_images = []

    def record_images(images):
        received_images.extend(images)
        return images.sum(axis=(1, 2, 3))

    values = np.array([[[[4.0, 3], [2, 1]]]])
    curve = metrics.deletion_curve(
        values, record_images, X=np.ones((1, 3, 2, 2)), background=np.zeros((1, 3, 2, 2))
    )
    assert curve.tolist() == [[12, 9, 6, 3, 0]]
    assert all((image == image[0]).all() for image in received_images)


@pytest.mark.parametrize("features", ["pixels", "patches", "superpixels"])
@pytest.mark.parametrize(
    "model", [predict_linear, build_linear_module()], ids=["function", "module"]
)
def test_deletion_share_of_exact_values_reaches_best_order(features, model):
    explanation = xaudit.explain(
        build_linear_module(), IMAGES, "deeplift", background=IMAGES, features=features
    )
    score = metrics.deletion_share(explanation, model, background=IMAGES, scheme="mean").mean()
    assert score == pytest.approx(1, abs=1e-3)


def test_region_perturbation_equals_area_over_patch_deletion_curve():
    explanation = xaudit.explain(build_linear_module(), IMAGES, "deeplift")
    patch_values = LINEAR_ATTRIBUTIONS.reshape(6, 2, 6, 2, 6).sum(axis=(2, 4)).reshape(6, 4)
    descending = -np.sort(-patch_values)
    expected = (descending.cumsum(axis=1) - descending / 2).mean(axis=1)
    background = np.zeros((1, 3, 12, 12))
    actual = metrics.region_perturbation(explanation, predict_linear, background=background, size=6)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_irof_scores_shapley_values_above_their_negation():
    cnn = build_cnn()
    options = {"background": IMAGES, "fill": IMAGES.mean(0), "output": "probability"}
    values = xaudit.explain(cnn, IMAGES, "shap", **options).values
    scores = metrics.irof(values, cnn, X=IMAGES, background=IMAGES)
    negated_scores = metrics.irof(-values, cnn, X=IMAGES, background=IMAGES)
    assert (scores > negated_scores).all()


def test_localization_metrics_match_definitions():
    values = np.array([[[4.0, -3], [2, 1]]])
    mask = np.array([[[0, 1], [1, 1]]])
    assert metrics.pointing_game(values, mask) == 0
    assert metrics.top_k_intersection(values, mask, k=2) == 0.5
    assert metrics.relevance_rank(values, mask) == pytest.approx(2 / 3)
    assert metrics.relevance_mass(values, mask) == 0.6
    assert metrics.focus(values, mask) == 3 / 7
    assert metrics.pointing_game(0 * values, mask) == 0.75
    assert np.isnan(metrics.relevance_mass(values, 0 * mask))


def test_localization_auc_matches_sklearn():
    masks = IMAGES[:, 0] > 0.5
    expected = [
        roc_auc_score(mask.ravel(), values.ravel())
        for mask, values in zip(masks, LINEAR_ATTRIBUTIONS, strict=True)
    ]
    np.testing.assert_allclose(metrics.localisation_auc(LINEAR_ATTRIBUTIONS, masks), expected)


def test_focus_is_one_if_only_target_tiles_of_mosaic_are_positive():
    images = np.repeat([1.0, -1.0], 3)[:, None, None, None] * np.ones((6, 1, 5, 5))
    mosaic_images, masks = mosaics(images, [1, 1, 1, 0, 0, 0], target=1, count=4)
    module = LambdaModule(lambda x: x.sum((1, 2, 3)))
    explanation = xaudit.explain(module, mosaic_images, "deeplift")
    assert masks.mean() == 0.5
    assert metrics.focus(explanation, masks).tolist() == [1] * 4


def test_map_similarities_are_scale_invariant_and_low_for_independent_maps():
    for metric in (metrics.ssim, metrics.hog_similarity):
        np.testing.assert_allclose(metric(LINEAR_ATTRIBUTIONS, 3 * LINEAR_ATTRIBUTIONS), 1)
        assert metric(IMAGES[:, 0] - 0.5, IMAGES[:, 1] - 0.5).mean() < 0.5


def test_pairwise_rank_agreement_matches_brute_force_with_ties():
    def compute_pair_signs(values):
        return np.sign(values[:, :, None] - values[:, None])[:, *np.triu_indices(30, 1)]

    left, right = np.random.default_rng(0).integers(4, size=(2, 5, 30))
    expected = (compute_pair_signs(left) == compute_pair_signs(right)).mean(axis=1)
    np.testing.assert_allclose(metrics.pairwise_rank_agreement(left, right), expected)
