"""Audits of torch modules on tables: copying, head retraining, grad modes and baselines."""

import numpy as np
import pytest
from helpers import compute_relative_error, train_mlp
from torch_fixtures import NamedLambdaModule, nn, seed_torch_rng, torch

import xaudit

X = np.random.default_rng(0).normal(size=(60, 4)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(int)
AUDIT_OPTIONS = {"permutations": 4, "perturbations": 2, "rosenfeld": False, "progress": False}


@pytest.fixture(autouse=True)
def use_fixed_seed():
    with seed_torch_rng():
        yield


def compute_verdicts(module, methods="deeplift", **options):
    """Audit `module` and return its verdicts, indexed by check."""
    result = xaudit.audit(module, X[:20], train=(X, Y), methods=methods, **AUDIT_OPTIONS, **options)
    return result.verdicts.set_index("check").verdict


def test_audit_copies_module_with_non_leaf_tensor_attributes():
    def forward(module, x):
        module.last_output = module.body(x)
        return module.last_output

    module = NamedLambdaModule(forward, body=train_mlp(X, Y, 2))
    pytest.importorskip("torch.nn.utils.prune").l1_unstructured(module.body[0], "weight", 0.2)
    module(torch.tensor(X))
    assert "not_run" not in set(compute_verdicts(module))


def test_results_are_unchanged_in_inference_mode():
    module = train_mlp(X, Y, 2)
    expected = compute_verdicts(module)
    with torch.inference_mode():
        assert compute_verdicts(module).equals(expected)
        assert "not_run" not in set(compute_verdicts(module, fit="head"))
        inference_module = nn.Linear(4, 1, bias=False).eval()
    gradients = xaudit.explain(inference_module, X[:1], "gradient").values
    np.testing.assert_allclose(gradients, inference_module.weight.detach().numpy())


def test_head_retraining_selects_layer_that_computes_output():
    module = NamedLambdaModule(
        lambda self, x: [self.body(x), self.auxiliary(x)][0].log_softmax(1),
        body=train_mlp(X, Y, 2),
        auxiliary=nn.Linear(4, 3),
    )
    options = {"methods": "gradient", "fit": "head", **AUDIT_OPTIONS}
    result = xaudit.audit(module, X[:9], train=(X, Y), **options)
    assert "'body.4'" in result.settings["retraining"]


def test_data_randomization_is_inconclusive_if_magnitudes_persist_after_head_retraining():
    def compute_saliency(module, inputs, target):
        gradients = xaudit.explain(module, inputs, "gradient", target=target).values
        return gradients**2 * [9, 9, 1, 0.01]

    method = xaudit.method(compute_saliency, meaning="importance")
    verdicts = compute_verdicts(
        train_mlp(X, Y, 2), methods=[method], checks="data_randomization", fit="head"
    )
    assert verdicts.tolist() == ["inconclusive"]


def test_integer_inputs_are_passed_to_embedding_as_indices():
    module = NamedLambdaModule(
        lambda self, x: self.embedding(x).sum(dim=1), embedding=nn.Embedding(5, 1)
    )
    ids = torch.randint(5, (30, 3))
    terms = module.embedding(ids)[..., 0].detach().numpy()
    np.testing.assert_allclose(xaudit.explain(module, ids).values, terms - terms.mean(0), atol=1e-5)
    gradient_methods = {"gradient", "integrated_gradients", "expected_gradients", "deeplift"}
    explanations = xaudit.audit(module, ids, **AUDIT_OPTIONS).explanations
    assert set(explanations) == {"shap", "lime", *gradient_methods}


def test_audit_keeps_per_row_baselines_aligned_with_sampled_rows():
    module = train_mlp(X, Y, 2)
    method = xaudit.method("integrated_gradients", baseline=X[::-1].copy())
    result = xaudit.audit(module, X, methods=[method], sample=20, **AUDIT_OPTIONS)
    assert result.verdicts.set_index("check").verdict["stability"] == "pass"
    actual = result.explanations["integrated_gradients"].values
    expected = xaudit.explain(module, X, method).values[result.rows.row]
    assert compute_relative_error(actual, expected) < 1e-5
