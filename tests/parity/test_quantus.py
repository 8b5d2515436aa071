"""Sparsity, fidelity and localization metrics against Quantus, where the definitions coincide."""

import numpy as np
import pytest

import xaudit
from xaudit import metrics

quantus = pytest.importorskip("quantus")
torch = pytest.importorskip("torch")
nn = torch.nn

TOLERANCE = 6e-6
ROW_COUNT = 24
# Up to 16 features, xaudit's curves have one step per feature, as those of Quantus do.
TABLE_SHAPE = (ROW_COUNT, 16)
IMAGE_SHAPE = (ROW_COUNT, 1, 12, 12)
TARGETS = np.arange(ROW_COUNT) % 3


def assert_scores_match(actual, expected):
    expected = np.asarray(expected, dtype=float)
    assert np.ptp(expected) > 1000 * TOLERANCE, "The reference scores are nearly constant."
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False)


def build_problem(shape):
    """Return a nonlinear three-class network, inputs, and signed attributions without ties."""
    rng = np.random.default_rng(0)
    feature_count = np.prod(shape[1:])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = nn.Sequential(
            nn.Flatten(), nn.Linear(feature_count, 8), nn.Tanh(), nn.Linear(8, 3)
        )
    inputs = rng.normal(0, 2, shape).astype("float32")
    return network.eval(), inputs, rng.standard_t(3, shape)


def run_quantus(metric_name, problem, *, masks=None, tile_labels=None, **options):
    network, inputs, attributions = problem
    metric = getattr(quantus, metric_name)(disable_warnings=True, **options)
    arguments = {} if tile_labels is None else {"custom_batch": tile_labels}
    # Some Quantus metrics modify the arrays that they receive.
    scores = metric(
        model=network,
        x_batch=inputs.copy(),
        y_batch=TARGETS,
        a_batch=attributions.copy(),
        s_batch=masks,
        channel_first=True,
        softmax=True,
        device="cpu",
        **arguments,
    )
    return np.asarray(scores, dtype=float)


def run_removal_metric(name, problem, **options):
    """Measure the target probability with a baseline of zero, like `perturb_baseline=0.0`."""
    network, inputs, attributions = problem
    background = np.zeros_like(inputs[:1])
    explanation = xaudit.explain(
        network,
        inputs,
        attributions,
        background=background,
        target=TARGETS,
        output="probability",
        meaning="contribution",
    )
    return xaudit.measure(name, explanation, network, background=background, **options)


def predict_target_probabilities(problem):
    network, inputs, _ = problem
    with torch.no_grad():
        return network(torch.tensor(inputs)).softmax(dim=1).numpy()[np.arange(ROW_COUNT), TARGETS]


def run_pixel_flipping(problem):
    """Return the PixelFlipping curve, preceded by the unperturbed output that Quantus omits."""
    curves = run_quantus("PixelFlipping", problem, perturb_baseline=0.0)
    return np.column_stack([predict_target_probabilities(problem), curves])


@pytest.fixture(scope="module")
def table_problem():
    return build_problem(TABLE_SHAPE)


@pytest.fixture(scope="module")
def image_problem():
    return build_problem(IMAGE_SHAPE)


@pytest.fixture(scope="module")
def image_explanation(image_problem):
    network, inputs, attributions = image_problem
    return xaudit.explain(network, inputs, attributions[:, 0], meaning="contribution")


@pytest.fixture(scope="module")
def masks():
    """Return one random mask per image, with 20% to 70% of the pixels inside."""
    inside_shares = np.linspace(0.2, 0.7, ROW_COUNT)[:, None, None, None]
    return np.random.default_rng(1).random(IMAGE_SHAPE) < inside_shares


@pytest.mark.parametrize(
    ("name", "quantus_name", "quantus_options"),
    [
        ("gini", "Sparseness", {}),
        ("entropy", "Complexity", {}),
        # The default normalization of Quantus divides by the maximum of the batch, not of the row.
        (
            "effective_complexity",
            "EffectiveComplexity",
            {"eps": 0.01, "normalise_func_kwargs": {"normalise_axes": (1, 2, 3)}},
        ),
    ],
)
def test_sparsity_metric_matches_quantus(image_problem, name, quantus_name, quantus_options):
    expected = run_quantus(quantus_name, image_problem, **quantus_options)
    assert_scores_match(xaudit.measure(name, image_problem[2].reshape(ROW_COUNT, -1)), expected)


@pytest.mark.parametrize(
    ("name", "quantus_name", "quantus_options"),
    [
        ("faithfulness_estimate", "FaithfulnessEstimate", {}),
        # With a constant baseline, one sample per feature is exact.
        ("monotonicity", "MonotonicityCorrelation", {"nr_samples": 1}),
    ],
)
def test_correlation_metric_matches_quantus(table_problem, name, quantus_name, quantus_options):
    expected = run_quantus(quantus_name, table_problem, perturb_baseline=0.0, **quantus_options)
    assert_scores_match(run_removal_metric(name, table_problem), expected)


def test_deletion_curve_and_area_match_pixel_flipping(table_problem):
    expected = run_pixel_flipping(table_problem)
    assert_scores_match(run_removal_metric("deletion_curve", table_problem), expected)
    expected_area = np.trapezoid(expected, dx=1 / TABLE_SHAPE[1])
    assert_scores_match(run_removal_metric("deletion_area", table_problem), expected_area)


def test_insertion_curve_and_area_match_reversed_pixel_flipping_of_negated_values(table_problem):
    network, inputs, attributions = table_problem
    expected = run_pixel_flipping((network, inputs, -attributions))[:, ::-1]
    assert_scores_match(run_removal_metric("insertion_curve", table_problem), expected)
    expected_area = np.trapezoid(expected, dx=1 / TABLE_SHAPE[1])
    assert_scores_match(run_removal_metric("insertion_area", table_problem), expected_area)


def test_region_perturbation_matches_area_under_quantus_curve(image_problem):
    drops = run_quantus("RegionPerturbation", image_problem, patch_size=3, perturb_baseline=0.0)
    assert drops.shape == (ROW_COUNT, 16)
    expected = np.trapezoid(np.pad(drops, [(0, 0), (1, 0)]), dx=1 / 16)
    network, inputs, attributions = image_problem
    actual = run_removal_metric(
        "region_perturbation", (network, inputs, attributions[:, 0]), size=3
    )
    assert_scores_match(actual, expected)


@pytest.mark.parametrize(
    ("name", "options", "quantus_name", "quantus_options"),
    [
        ("pointing_game", {}, "PointingGame", {}),
        ("top_k_intersection", {"k": 20}, "TopKIntersection", {"k": 20}),
        ("relevance_rank", {}, "RelevanceRankAccuracy", {}),
        ("relevance_mass", {}, "RelevanceMassAccuracy", {"abs": True}),
        ("relevance_mass", {}, "AttributionLocalisation", {}),
        ("focus", {}, "AttributionLocalisation", {"positive_attributions": True, "abs": False}),
        ("localisation_auc", {}, "AUC", {}),
    ],
)
def test_localization_metric_matches_quantus(
    image_problem, image_explanation, masks, name, options, quantus_name, quantus_options
):
    expected = run_quantus(quantus_name, image_problem, masks=masks, **quantus_options)
    assert_scores_match(xaudit.measure(name, image_explanation, masks[:, 0], **options), expected)


def test_focus_matches_quantus_on_mosaic_tiles(image_problem, image_explanation):
    # Tile order: top left, top right, bottom left, bottom right.
    tile_labels = np.random.default_rng(2).permuted(np.tile([1, 1, 0, 0], (ROW_COUNT, 1)), axis=1)
    tile_masks = np.kron(tile_labels.reshape(-1, 2, 2), np.ones((6, 6))) > 0
    expected = run_quantus("Focus", image_problem, tile_labels=tile_labels)
    assert_scores_match(metrics.focus(image_explanation, tile_masks), expected)
