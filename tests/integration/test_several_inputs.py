"""Dicts and tuples of inputs, with and without `fixed_inputs=`."""

import numpy as np
import pandas as pd
import pytest
import torch
from captum.attr import DeepLift, IntegratedGradients, Saliency
from helpers import compute_brute_force_shapley, compute_relative_error
from torch import nn

import xaudit

RNG = np.random.default_rng(0)
IMAGES = torch.tensor(RNG.standard_normal((60, 2, 4, 6)))
TABLE = torch.tensor(RNG.standard_normal((60, 3)))
INPUTS = {"metadata": TABLE, "image": IMAGES}  # not in the order of `forward`
ROWS = {name: values[:4] for name, values in INPUTS.items()}
BACKGROUND = {name: values[50:] for name, values in INPUTS.items()}


class TwoInputNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(2, 2, 2, 2)
        self.head = nn.Sequential(nn.Linear(15, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, image, metadata):
        return self.head(torch.cat([self.convolution(image).flatten(1), metadata], dim=1))


class Wrapper(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return TwoInputNet().double().eval()


@pytest.mark.parametrize(
    ("method", "captum_class", "options"),
    [
        ("integrated_gradients", IntegratedGradients, {}),
        ("deeplift", DeepLift, {}),
        ("gradient", Saliency, {"abs": False}),
    ],
)
@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_input_values_match_captum(network, method, captum_class, options, is_fixed):
    arguments = {"target": 1, "fixed_inputs": ["metadata"] if is_fixed else None}
    tensors = (ROWS["image"].clone(), ROWS["metadata"].clone())
    expected = captum_class(network).attribute(
        tensors[:1] if is_fixed else tensors,
        target=1,
        additional_forward_args=tensors[1:] if is_fixed else None,
        **options,
    )
    for source in (method, xaudit.wrap(captum_class, **options)):
        input_values = xaudit.explain(network, ROWS, source, **arguments).input_values
        assert len(input_values) == len(expected)
        for name, values in zip(["image", "metadata"], expected, strict=False):
            np.testing.assert_allclose(input_values[name], values.detach(), atol=1e-8)


def test_tuple_is_passed_by_position_and_keeps_channels_last_axes(network):
    class ChannelsLast(Wrapper):
        def forward(self, image, metadata):
            return self.network(image.movedim(-1, 1), metadata)

    expected = xaudit.explain(network, ROWS, "gradient").input_values
    X = (ROWS["image"].movedim(1, -1).numpy(), ROWS["metadata"].numpy())
    explanation = xaudit.explain(
        ChannelsLast(network), X, "gradient", features={0: xaudit.Images(channels="last")}
    )
    pixel_means = np.repeat(expected["image"].mean(axis=1)[..., None], 2, axis=-1)
    np.testing.assert_allclose(explanation.input_values[0], pixel_means)
    np.testing.assert_allclose(explanation.input_values[1], expected["metadata"])
    np.testing.assert_array_equal(explanation[2].data[0], X[0][2:3])


@pytest.mark.parametrize("fixed_inputs", [[], ["scale"]])
def test_shap_equals_brute_force_for_series_frame_and_scalar(fixed_inputs):
    def predict(series, frame, scale):
        scores = np.tanh(series[:, 0, 0] * frame.age.to_numpy() + series[:, 0, 1])
        return scores * scale + (frame.sex == "f").to_numpy()

    def predict_columns(table):
        return predict(table[["s0", "s1"]].to_numpy()[:, None], table, table.scale.to_numpy())

    def to_inputs(table):
        series = table[["s0", "s1"]].to_numpy()[:, None]
        return {"series": series, "frame": table[["age", "sex"]], "scale": table.scale.to_numpy()}

    table = pd.DataFrame(RNG.standard_normal((8, 4)), columns=["s0", "s1", "age", "scale"])
    table["sex"] = list("fmmffmfm")
    explanation = xaudit.explain(
        predict, to_inputs(table[:2]), background=to_inputs(table[2:]), fixed_inputs=fixed_inputs
    )
    names = ("series[0, 0]", "series[0, 1]", "frame[age]", "frame[sex]", "scale")
    assert explanation.feature_names == names[: 5 - len(fixed_inputs)]
    groups = [["s0"], ["s1"], ["age"], ["sex"], ["scale"]][: 5 - len(fixed_inputs)]
    for index in range(2):
        background = table[2:].assign(**{name: table[name][index] for name in fixed_inputs})
        expected = compute_brute_force_shapley(predict_columns, table[index:], background, groups)
        np.testing.assert_allclose(explanation.values[index], expected, atol=1e-10)
        assert explanation.base_values[index] == pytest.approx(predict_columns(background).mean())


@pytest.mark.parametrize("method", ["shap", "kernel_shap", "expected_gradients", "deeplift"])
def test_values_add_up_from_background_with_each_rows_fixed_input(network, method):
    explanation = xaudit.explain(
        network, ROWS, method, background=BACKGROUND, fixed_inputs="metadata", target=0
    )
    images = BACKGROUND["image"]
    images = images if method in ("shap", "expected_gradients") else images.mean(0, keepdim=True)
    expected = [
        network(images, row.expand(len(images), -1))[:, 0].mean().item() for row in TABLE[:4]
    ]
    np.testing.assert_allclose(explanation.base_values, expected)
    totals = explanation.input_values["image"].sum(axis=(1, 2, 3))
    np.testing.assert_allclose(totals, explanation.prediction - expected, atol=1e-8)


def test_occlusion_removes_image_tiles_and_single_columns():
    def predict(image, metadata):
        return image[:, :, 0, :2].sum(axis=(1, 2)) + 2 * metadata[:, 1]

    X = {name: values.numpy() for name, values in ROWS.items()}
    values = xaudit.explain(predict, X, "occlusion", fill=0).input_values
    expected = np.zeros(X["image"].shape)
    expected[:, :, 0, :2] = X["image"][:, :, 0, :2].mean(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(values["image"], expected, atol=1e-12)
    np.testing.assert_allclose(values["metadata"], X["metadata"] * [0, 2, 0], atol=1e-12)


def test_checks_and_metrics_never_change_fixed_input(network):
    class CheckedNet(Wrapper):
        def forward(self, image, metadata):
            assert (metadata[:, None] == TABLE).all(dim=2).any(dim=1).all()
            return self.network(image, metadata)

    result = xaudit.audit(
        CheckedNet(network),
        INPUTS,
        fixed_inputs=["metadata"],
        methods=["deeplift", "smoothgrad"],
        checks=["fidelity", "stability"],
        perturbations=2,
        sample=8,
        progress=False,
    )
    assert "not_run" not in set(result.verdicts.verdict)


def test_audit_fails_zeroed_input_and_survives_saving(network, tmp_path):
    def explain_without_table(model, X, target):
        values = xaudit.explain(model, X, "deeplift", target=target).input_values
        return values[0], 0 * values[1]

    X = (IMAGES, TABLE)
    methods = {"sound": "deeplift", "zeroed": explain_without_table}
    labels = network(*X).argmax(dim=1)
    result = xaudit.audit(
        network, X, train=(X, labels), methods=methods, permutations=5, perturbations=2
    )
    verdicts = result.verdicts.set_index(["method", "check"])
    assert not verdicts.verdict.isin(["not_run"]).any()
    assert verdicts.verdict["sound", "fidelity"] == "pass"
    assert verdicts.verdict["zeroed", "fidelity"] == "fail"
    assert "input 1[" in verdicts.reason["zeroed", "fidelity"]

    result.save(tmp_path / "audit")
    loaded = xaudit.load(tmp_path / "audit")
    explanation = loaded.explanations["sound"]
    np.testing.assert_array_equal(
        explanation.input_values[0], result.explanations["sound"].input_values[0]
    )
    loaded.to_html(tmp_path / "report.html")
    assert "input 1[0]" in (tmp_path / "report.html").read_text(encoding="utf-8")
    titles = [axes.get_title(loc="left") for axes in xaudit.plot(explanation).axes]
    assert [title.partition(",")[0] for title in titles] == ["sound: input 0", "sound: input 1"]
    assert xaudit.measure("deletion_gap", explanation[:2], network, background=X).mean() > 0


def test_measure_restores_fixed_inputs_and_features(network):
    options = {"fixed_inputs": ["metadata"], "features": {"image": xaudit.Images("patches", 2)}}
    explanation = xaudit.explain(network, INPUTS, "integrated_gradients", **options)
    assert explanation.values.shape == (60, 6)
    assert xaudit.measure("max_sensitivity", explanation[:2], network, background=INPUTS).max() < 1
    other = xaudit.explain(network, INPUTS, "deeplift", **options)
    assert compute_relative_error(other.values, explanation.values) < 0.1
    assert xaudit.measure("rank_correlation", explanation, other).mean() > 0.9


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        ({**ROWS, "image": IMAGES[:3]}, {}, r"X\['image'\] has 3 rows, but X\['metadata'\] has 4"),
        ((IMAGES[:3], TABLE[:4]), {}, r"X\[1\] has 4 rows, but X\[0\] has 3"),
        (ROWS, {"fixed_inputs": ["metdata"]}, "fixed_inputs 'metdata'. Did you mean 'metadata'"),
        (ROWS, {"fixed_inputs": list(ROWS)}, "All inputs of X .* are fixed"),
        (IMAGES, {"fixed_inputs": [0]}, "X is a Tensor, which is one input"),
        (ROWS, {"background": {"image": IMAGES}}, "background has the inputs 'image', but X has"),
        (ROWS, {"background": (IMAGES, TABLE)}, "background is a tuple, but X is a dict"),
        (ROWS, {"background": {**INPUTS, "metadata": TABLE[:, :2]}}, r"'metadata'.*shape \(2,\)"),
        (ROWS, {"features": "patches"}, "Pass a dict by input"),
        (ROWS, {"features": {"image": "superpixels"}}, "Pass 'patches'"),
        ({**ROWS, "metadata": 0.5}, {}, r"X\['metadata'\] is a single float"),
        (
            {"image": pd.DataFrame(np.eye(2)), "metadata": pd.DataFrame(np.eye(2))[::-1]},
            {},
            r"X\['metadata'\] has its rows in another order",
        ),
        ({"image": IMAGES, "table": TABLE}, {}, "unexpected keyword argument 'table'"),
    ],
)
def test_invalid_inputs_are_rejected_with_their_cause(network, X, options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(network, X, "gradient", **options)


@pytest.mark.parametrize("method", ["shap", "integrated_gradients", "deeplift", "lrp"])
@pytest.mark.parametrize(
    ("model_dtype", "time_dtype", "start"),
    [(torch.float32, torch.float64, 1.7e9), (torch.bfloat16, torch.float32, 1000)],
)
def test_tensor_is_not_rounded_to_precision_of_model(method, model_dtype, time_dtype, start):
    class TimedNet(Wrapper):
        def forward(self, values, times):
            return self.network(values) * (times[:, None] - start).to(model_dtype)

    layer = nn.Linear(1, 1, bias=False, dtype=model_dtype)
    nn.init.ones_(layer.weight)
    values = torch.ones((3, 1), dtype=model_dtype)
    times = start + torch.tensor([1, 2, 3], dtype=time_dtype)
    explanation = xaudit.explain(
        TimedNet(layer), (values, times), method, fixed_inputs=[1], background=(0 * values, times)
    )
    np.testing.assert_allclose(explanation.input_values[0].ravel(), [1, 2, 3], rtol=0.02)


def test_tensors_take_precision_of_model_that_rejects_theirs(network):
    rows = {name: values.float() for name, values in ROWS.items()}
    actual, expected = (xaudit.explain(network, X, "gradient") for X in (rows, ROWS))
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)


def test_gradient_method_names_infinite_fixed_input():
    class MaskedNet(nn.Module):
        def forward(self, scores, mask):
            return (scores + mask).logsumexp(1)

    X = (torch.ones(1, 2), torch.tensor([[0, -torch.inf]]))
    with pytest.raises(xaudit.InputError, match="fixed_inputs has infinite values"):
        xaudit.explain(MaskedNet(), X, "integrated_gradients", fixed_inputs=[1])
