"""Gradient methods on models whose autograd graph misses a dependence, and on look-alikes."""

import numpy as np
import pytest
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit
from xaudit.models.pytorch.graph_breaks import may_block_gradients
from xaudit.tasks.builder import build_task

METHODS = ["gradient", "gradient_x_input", "smoothgrad", "guided_backprop"]
METHODS += ["integrated_gradients", "expected_gradients", "deeplift"]
BACKGROUND = np.random.default_rng(0).uniform(0, 3, (30, 2))
INPUTS = np.array([[2.5, 1.0], [1.5, 2.0]])


def square_without_gradient(x):
    with torch.no_grad():
        return x**2


def make_embedding_model(weight=10.0):
    embedding = nn.Embedding.from_pretrained(torch.tensor([[0.0], [weight]]))
    return LambdaModule(lambda x, lookup: lookup(x[:, 0].long())[:, 0] + x[:, 1].relu(), embedding)


def make_tensor_index_model():
    return LambdaModule(lambda x: torch.tensor([0.0, 10.0])[x[:, 0].long()] + x[:, 1].relu())


BLOCKED_TERMS = {
    "integer cast": lambda x: x.long(),
    "detach": lambda x: x.detach(),
    "data": lambda x: x.data,
    "no_grad": square_without_gradient,
    "numpy": lambda x: torch.from_numpy(np.exp(x.detach().numpy())),
    "floor": lambda x: x.floor(),
    "threshold": lambda x: (x > 1.2).float(),
    "one detached factor": lambda x: x * x.detach(),
    "cast beside a linear term": lambda x: x + x.int(),
    "straight-through estimator": lambda x: x + (x.round() - x).detach(),
    "small effect": lambda x: 0.01 * x.long(),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("term", BLOCKED_TERMS.values(), ids=BLOCKED_TERMS)
def test_gradient_method_names_column_with_blocked_gradient(term, method):
    module = LambdaModule(lambda x: term(x[:, 0]) + x[:, 1].relu())
    options = {"baseline": 0} if method in ("integrated_gradients", "deeplift") else {}
    with pytest.raises(xaudit.InputError, match="changes with 'x0', but"):
        xaudit.explain(module, INPUTS, method, background=BACKGROUND, **options)


@pytest.mark.parametrize("method", ["gradient", "gradient_x_input", "guided_backprop"])
@pytest.mark.parametrize("row", [[1.0, 1.0], [0.0, 1.0]])
def test_tensor_index_column_is_rejected_for_single_row_without_background(method, row):
    with pytest.raises(xaudit.InputError, match="changes with 'x0', but"):
        xaudit.explain(make_tensor_index_model(), [row], method)


def test_rarely_nonzero_index_column_is_rejected_unless_it_indexes_an_embedding():
    inputs = np.column_stack([np.arange(500) == 321, np.linspace(0, 1, 500)])
    with pytest.raises(xaudit.InputError, match="changes with 'x0', but"):
        xaudit.explain(make_tensor_index_model(), inputs, "integrated_gradients")
    explanation = xaudit.explain(make_embedding_model(), inputs, "integrated_gradients")
    np.testing.assert_allclose(explanation.values[:, 0], 10 * inputs[:, 0], atol=1e-4)


def test_integrated_gradients_accept_embedding_column_that_baseline_holds_fixed():
    explanation = xaudit.explain(
        make_embedding_model(), [[1.0, 3.0]], "integrated_gradients", baseline=[[1.0, 1.0]]
    )
    np.testing.assert_allclose(explanation.values, [[0, 2]], atol=1e-5)


def test_wachter_accepts_embedding_column_only_if_immutable():
    options = {"background": np.column_stack([np.arange(30) % 2, BACKGROUND[:, 1]])}
    options |= {"between": (12, None)}
    with pytest.raises(xaudit.InputError, match="immutable="):
        xaudit.explain(make_embedding_model(), [[1.0, 1.0]], "wachter", **options)
    result = xaudit.explain(make_embedding_model(), [[1.0, 1.0]], "wachter", immutable=0, **options)
    np.testing.assert_allclose(result.counterfactuals[0], [[1, 2]], atol=0.02)


HARMLESS_TERMS = {
    "ignored": (lambda x: 0 * x, lambda x: 0 * x),
    "ignored after a cast": (lambda x: 0 * x.long(), lambda x: 0 * x),
    "dead ReLU": (lambda x: (x - 2.7).relu(), lambda x: 0 * x),
    "ReLU by a mask": (lambda x: (x - 2) * (x > 2), lambda x: 1.0 * (x > 2)),
    "cancelled detach": (lambda x: (x - x.detach()).exp() * x.detach().exp(), np.exp),
    "steep sigmoid": (lambda x: (500 * (x - 0.7)).sigmoid() + 0 * x.detach(), lambda x: 0 * x),
    "oscillation": (lambda x: (40 * x).sin() + 0 * x.detach(), lambda x: 40 * np.cos(40 * x)),
    "logarithm": (lambda x: x.log() + 0 * x.detach(), lambda x: 1 / x),
}


@pytest.mark.parametrize(("term", "derivative"), HARMLESS_TERMS.values(), ids=HARMLESS_TERMS)
def test_correct_gradient_is_accepted(term, derivative):
    module = LambdaModule(lambda x: term(x[:, 0]) + x[:, 1])
    expected = np.column_stack([derivative(INPUTS[:, 0]), np.ones(2)]) * INPUTS
    explanation = xaudit.explain(module, INPUTS, "gradient_x_input", background=BACKGROUND)
    np.testing.assert_allclose(explanation.values, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_deep_network_with_masked_activations_is_accepted(dtype):
    def forward(x, *layers):
        for layer in layers:
            x = 2.5 * layer(x * (x > 0))
        return x

    module = build_seeded_module(
        lambda: LambdaModule(forward, *(nn.Linear(32, 32) for _ in range(12)))
    ).to(dtype)
    inputs = np.random.default_rng(0).normal(size=(40, 32))
    assert xaudit.explain(module, inputs, "gradient").values.any()


@pytest.mark.parametrize("method", ["gradient", "guided_gradcam", "integrated_gradients", "fido"])
def test_image_model_with_detached_branch_is_rejected(method):
    def forward(x, first, second):
        return (first(x).relu() + second(x).relu().detach()).mean(dim=(2, 3))

    module = build_seeded_module(
        lambda: LambdaModule(forward, nn.Conv2d(1, 2, 3), nn.Conv2d(1, 2, 3))
    )
    images = np.random.default_rng(0).normal(size=(4, 1, 8, 8)).astype("float32")
    with pytest.raises(xaudit.InputError, match="no gradient"):
        xaudit.explain(module, images, method, background=images)


def test_standard_layers_need_no_numerical_check():
    module = build_seeded_module(
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 3),
            nn.BatchNorm1d(4),
            nn.ReLU(inplace=True),
            nn.MaxPool1d(2),
            nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
            nn.Flatten(),
            nn.Linear(16, 2),
        )
    )
    task = build_task(module, np.ones((2, 2, 10), dtype="float32"))
    assert not may_block_gradients(task.model, task.inputs)


@pytest.mark.parametrize("change", ["none", "hook", "pre-hook", "forward"])
def test_standard_layers_may_block_gradients_only_when_modified(change):
    module = build_seeded_module(lambda: nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1)))
    if change == "hook":
        module[1].register_forward_hook(lambda layer, args, output: output.round())
    elif change == "pre-hook":
        module[1].register_forward_pre_hook(lambda layer, args: args[0].round())
    elif change == "forward":
        module[1].forward = torch.round
    task = build_task(module, INPUTS, task="regression")
    assert may_block_gradients(task.model, task.inputs) == (change != "none")
