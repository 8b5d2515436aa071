"""Gradient methods on tables: closed forms, completeness, and unsupported models."""

import numpy as np
import pandas as pd
import pytest
from helpers import compute_brute_force_shapley, train_mlp
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch

import xaudit

F = nn.functional
X, Y = load_wine(return_X_y=True)
X = scale(X).astype(np.float32)
METHODS = ["integrated_gradients", "expected_gradients", "deeplift", "gradient", "gradient_x_input"]


@pytest.fixture(scope="module", params=[nn.ReLU, nn.Tanh])
def mlp(request):
    return train_mlp(X, Y, 3, activation=request.param)


def test_shap_matches_brute_force_for_torch_module():
    table = pd.DataFrame(X[:, :5], columns=list("abcde"))
    module = train_mlp(table, Y, 3, steps=30)

    def predict_target(batch):
        return module(torch.tensor(batch.to_numpy()))[:, 1].detach().numpy()

    explanation = xaudit.explain(module, table[:1], "shap", background=table[50:70], target=1)
    expected = compute_brute_force_shapley(predict_target, table[:1], table[50:70])
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-5)


def test_integrated_gradients_follow_custom_path():
    module = LambdaModule(lambda x: x[:, 0] * x[:, 1])
    for path, expected in [
        (None, [3, 3]),
        ([[2, 0]], [0, 6]),
        (lambda start, end, t: start + (end - start) * [t, t**2], [2, 4]),
    ]:
        explanation = xaudit.explain(module, [[2.0, 3.0]], "integrated_gradients", path=path)
        np.testing.assert_allclose(explanation.values[0], expected, atol=1e-3)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (LambdaModule(F.relu), 1),
        (LambdaModule(lambda x: x.relu_()), 1),
        (nn.ReLU(inplace=True), 1),
        (nn.GELU(), 0.845),
        (nn.SiLU(), 0.873),
        (LambdaModule(lambda x: x * torch.sigmoid(x)), 0.873),
    ],
)
def test_deeplift_supports_functional_and_module_activations(activation, expected):
    explanation = xaudit.explain(activation, [[1.0]], "deeplift", baseline=-3)
    assert explanation.values[0, 0] == pytest.approx(expected, abs=1e-3)


def test_deeplift_propagates_through_adjacent_nonlinearities():
    module = LambdaModule(
        lambda x, pool, relu: relu(pool(x[:, None]))[:, 0], nn.MaxPool1d(2), nn.ReLU()
    )
    explanation = xaudit.explain(module, [[1.0, -5.0]], "deeplift", baseline=[[-3, -4]])
    np.testing.assert_allclose(explanation.values, [[1, 0]], atol=1e-6)


def test_deeplift_is_unchanged_when_activation_module_is_reused(mlp):
    with_shared_activation = nn.Sequential(mlp[0], mlp[1], mlp[2], mlp[1], mlp[4])
    np.testing.assert_array_equal(
        xaudit.explain(with_shared_activation, X[:9], "deeplift").values,
        xaudit.explain(mlp, X[:9], "deeplift").values,
    )


@pytest.mark.parametrize("inputs", [[[2.0, 1.0]], [[2.0, 1.0], [0.1, 5.0]]])
def test_deeplift_of_softmax_is_independent_of_batch(inputs):
    explanation = xaudit.explain(nn.Softmax(dim=1), inputs, "deeplift", baseline=0, target=0)
    np.testing.assert_allclose(explanation.values[0], [0.4621, -0.2311], atol=1e-4)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, stem, head, norm: head(F.gelu(norm(stem(x))) + torch.tanh(stem(x))),
        lambda x, stem, head, norm: head(stem(x) / (1 + stem(x) ** 2)).log_softmax(dim=1),
        lambda x, stem, head, norm: head(stem(x).reshape(-1, 4).relu().reshape(len(x), -1)),
        lambda x, stem, head, norm: head(stem(x) * stem.bias.sigmoid() - 1 / (2 + stem(x).abs())),
    ],
)
@pytest.mark.parametrize("output", [None, "probability"])
def test_deeplift_satisfies_completeness(forward, output):
    module = build_seeded_module(
        lambda: LambdaModule(forward, nn.Linear(13, 8), nn.Linear(8, 3), nn.LayerNorm(8))
    )
    explanation = xaudit.explain(module.train(), X, "deeplift", background=X, output=output)
    totals = explanation.values.sum(axis=1) + explanation.base_values
    assert np.abs(totals - explanation.prediction).max() < 1e-4


def test_deeplift_error_names_unsupported_operation():
    with pytest.raises(xaudit.InputError, match="'cumprod'"):
        xaudit.explain(LambdaModule(lambda x: x.cumprod(dim=1)), [[1.0, 2.0]], "deeplift")


@pytest.mark.parametrize("method", METHODS)
def test_gradient_method_does_not_mutate_module_in_training_mode(method):
    module = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.5))
    module[0].weight.grad = torch.tensor([7.0])
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    explanation = xaudit.explain(module, [[4.0]], method, background=[[0.0]])
    assert explanation.values[0, 0] == pytest.approx(1 if method == "gradient" else 4, abs=1e-3)
    assert all(submodule.training for submodule in module.modules())
    assert not any(submodule._forward_hooks for submodule in module.modules())
    assert all(torch.equal(state[name], tensor) for name, tensor in module.state_dict().items())
    assert module[0].weight.grad.item() == 7
    assert module[0].bias.grad is None


@pytest.mark.parametrize("midpoint", [500, 137, 40_000])
def test_integrated_gradients_refine_until_complete_on_steep_sigmoid(midpoint):
    module = LambdaModule(lambda x: torch.sigmoid(x - midpoint))
    row = [[max(1000.0, 2.3 * midpoint)]]
    explanation = xaudit.explain(module, row, "integrated_gradients", baseline=0)
    assert explanation.values[0, 0] == pytest.approx(1, abs=5e-3)


def test_integrated_gradients_reject_discontinuous_model():
    with pytest.raises(xaudit.InputError, match="jumps"):
        xaudit.explain(LambdaModule(lambda x: x.round()), [[3.0]], "integrated_gradients")


@pytest.mark.parametrize("seed", range(3))
def test_expected_gradients_weight_background_rows_equally(seed):
    explanation = xaudit.explain(
        nn.Identity(), [[6.0]], "expected_gradients", background=[[0], [10]], seed=seed
    )
    assert explanation.values[0, 0] == pytest.approx(1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_gradient_method_is_independent_of_batch_and_grad_mode(mlp, method, grad_mode):
    batched = xaudit.explain(mlp, X, method, background=X)
    with grad_mode():
        single_row = xaudit.explain(mlp, X[77:78], method, background=X)
    np.testing.assert_allclose(single_row.values[0], batched.values[77], atol=1e-5)
