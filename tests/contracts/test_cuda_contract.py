"""Every method and whole audits give their CPU results on a CUDA device."""

from copy import deepcopy

import numpy as np
import pytest
from contract_helpers import CLASS_INDICES, TABLE
from test_explainer_contract import ALIBI_METHODS, OPTIONS, get_data_kind, get_options
from text_fixtures import TEXTS, build_tiny_bert
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit
from xaudit.explainers.registry import EXPLAINERS
from xaudit.tasks.builder import build_task

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA is not available")

IMAGES = np.random.default_rng(0).random((len(TABLE), 3, 16, 16), dtype=np.float32)
SERIES = np.random.default_rng(0).normal(size=(len(TABLE), 2, 40)).astype(np.float32)
ROW_COUNT = 20
GRID_METHODS = [
    *("shap", "lime", "occlusion", "gradient", "gradient_x_input", "integrated_gradients"),
    *("expected_gradients", "smoothgrad", "deeplift"),
]
TEXT_METHODS = [name for name in GRID_METHODS if name != "expected_gradients"]
LIBRARIES = {"kernel_shap": "shap", "dice": "dice_ml", "conductance": "captum"}


class SelfExplainingSequential(nn.Sequential):
    def explain_predictions(self, X):
        return {"values": (X * self(X)[:, :1]).abs(), "meaning": "importance", "scale": "logit"}


def build_problem(data_kind):
    """Return a float32 model on the CPU and its data. The layers are wide enough for TF32."""
    if data_kind == "text":
        return build_tiny_bert(), TEXTS * 5
    builders = {
        "table": lambda: nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2)),
        "image": lambda: nn.Sequential(
            *(nn.Conv2d(3, 32, 3), nn.Tanh(), nn.BatchNorm2d(32), nn.Conv2d(32, 32, 3, 2)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(1152, 2)),
        ),
        "series": lambda: nn.Sequential(
            nn.Conv1d(2, 32, 3),
            LambdaModule(
                lambda x, lstm: lstm(x.transpose(1, 2))[0].mean(dim=1),
                nn.LSTM(32, 32, batch_first=True),
            ),
            nn.Linear(32, 2),
        ),
    }
    network = build_seeded_module(builders[data_kind])
    data = {"table": TABLE, "image": IMAGES, "series": SERIES}[data_kind]
    outputs = network(torch.tensor(np.asarray(data), dtype=torch.float32)).detach()
    network[-1].bias.data -= outputs.mean(dim=0)  # so that both classes occur
    return network, data


def copy_to_cuda(model):
    return (copy_to_cuda(model[0]), model[1]) if type(model) is tuple else deepcopy(model).cuda()


def get_backend_settings():
    cudnn = torch.backends.cudnn
    precisions = [
        backend.fp32_precision for backend in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    ]
    return *precisions, cudnn.enabled, cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32


@pytest.fixture(autouse=True)
def assert_global_state_unchanged():
    settings = get_backend_settings()
    yield
    assert get_backend_settings() == settings


def assert_cuda_matches_cpu(data_kind, method, **options):
    model, data = build_problem(data_kind)
    if method == "intrinsic":
        model = SelfExplainingSequential(*model)
    X = data[: ROW_COUNT if method == "ace" else 6]  # it clusters the rows' segments
    options = {"background": data[6:22], "progress": False, **options}
    expected = xaudit.explain(model, X, method, **options)
    rng_state = torch.cuda.get_rng_state()
    actual = xaudit.explain(copy_to_cuda(model), X, method, **options)
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
    # TF32 rounds each factor by up to 5e-4.
    scale = np.linalg.norm(expected.values)
    assert np.linalg.norm(actual.values - expected.values) <= 2e-4 * scale
    np.testing.assert_allclose(actual.prediction, expected.prediction, atol=5e-6)
    if expected.error is not None:
        np.testing.assert_allclose(actual.error, expected.error, atol=2e-4 * scale)


@pytest.mark.parametrize("method", [name for name in EXPLAINERS if name not in ALIBI_METHODS])
def test_registered_method_matches_cpu(method):
    if method in LIBRARIES:
        pytest.importorskip(LIBRARIES[method])
    data_kind = "text" if method == "attention_rollout" else get_data_kind(method)
    background = build_problem(data_kind)[1][6:]
    assert_cuda_matches_cpu(data_kind, method, background=background, **get_options(method))


@pytest.mark.parametrize("features", ["pixels", "patches", "superpixels"])
@pytest.mark.parametrize("method", [*GRID_METHODS, "gradcam"])
def test_image_method_matches_cpu(method, features):
    assert_cuda_matches_cpu("image", method, features=features, **OPTIONS.get(method, {}))


@pytest.mark.parametrize("method", [name for name in GRID_METHODS if name != "deeplift"])
def test_recurrent_series_method_matches_cpu(method):
    assert_cuda_matches_cpu("series", method, **OPTIONS.get(method, {}))


@pytest.mark.parametrize("method", TEXT_METHODS)
def test_text_method_matches_cpu(method):
    assert_cuda_matches_cpu("text", method, **OPTIONS.get(method, {}))


@pytest.mark.parametrize(
    "options",
    [
        {"memory_mb": 0.002},
        {"output": "probability"},
        {"workers": 3},
        {"background": np.concatenate([IMAGES, IMAGES**2])},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("method", ["expected_gradients", "smoothgrad", "occlusion"])
def test_image_method_matches_cpu_with_other_arguments(method, options):
    assert_cuda_matches_cpu("image", method, **options)


@pytest.mark.parametrize(
    ("data_kind", "fit"), [("table", None), ("image", "all"), ("series", "head"), ("text", "head")]
)
def test_audit_matches_cpu(data_kind, fit):
    model, data = build_problem(data_kind)
    options = {
        "train": (data[:24], CLASS_INDICES[:24]),
        "methods": ["integrated_gradients", "gradient", "shap"],
        "fit": fit,
        "perturbations": 2,
        "permutations": 2,
        "rosenfeld": False,
        "progress": False,
    }
    if data_kind in ("image", "series"):
        options["methods"][-1] = "occlusion"
    expected = xaudit.audit(model, data[:ROW_COUNT], **options)
    actual = xaudit.audit(copy_to_cuda(model), data[:ROW_COUNT], **options)
    assert "error" not in set(expected.verdicts.verdict)
    assert actual.verdicts.verdict.tolist() == expected.verdicts.verdict.tolist()
    # Training amplifies rounding, and a dropout layer draws from the device's generator.
    tolerances = np.where(expected.scores.metric.str.contains("data_rand"), 0.05, 2e-3)
    differences = np.abs(actual.scores["mean"] - expected.scores["mean"]).fillna(0)
    is_close = differences <= tolerances * np.fmax(1, expected.scores["mean"].abs())
    assert is_close.all(), expected.scores.assign(difference=differences)[~is_close].to_string()


def test_matmul_tf32_setting_does_not_change_values():
    torch.set_float32_matmul_precision("high")
    try:
        assert_cuda_matches_cpu("table", "integrated_gradients")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = "none"


def test_batch_size_shrinks_to_fit_free_memory():
    network = nn.Sequential(
        nn.Conv2d(3, 2048, 1), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 2)
    ).cuda()
    unlimited_size = build_task(network, IMAGES).model.get_batch_size(IMAGES[0].nbytes)
    torch.cuda.empty_cache()
    limit_bytes = torch.cuda.memory_reserved() + 2**29
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        assert build_task(network, IMAGES).model.get_batch_size(IMAGES[0].nbytes) < unlimited_size
        for method in ("integrated_gradients", "deeplift", "occlusion"):
            xaudit.explain(network, IMAGES, method)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_random_module_is_refused_without_advancing_device_generator():
    module = LambdaModule(lambda x, layer: nn.functional.dropout(layer(x)), nn.Linear(4, 8)).cuda()
    rng_state = torch.cuda.get_rng_state()
    with pytest.raises(xaudit.InputError, match="random outputs"):
        xaudit.explain(module, TABLE, "gradient")
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
