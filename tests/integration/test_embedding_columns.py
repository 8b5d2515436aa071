"""Inputs that index an `nn.Embedding`: in a table, among several inputs, or from a tokenizer."""

import numpy as np
import pytest
import torch
from captum.attr import LayerIntegratedGradients
from torch import nn

import xaudit

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.normal(size=60), RNG.integers(5, size=(60, 2)), RNG.integers(40, size=60)])
TOKEN_IDS = RNG.integers(1, 9, (30, 5))
ATTENTION_MASK = (np.arange(5) < RNG.integers(2, 6, (30, 1))).astype(int)


class TabularNet(nn.Module):
    """Columns 1 and 2 share one embedding table, at different offsets. Column 3 is a number."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 3)
        self.numbers = nn.Identity()
        self.head = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))

    def forward(self, x):
        indices = x[:, 1:3]
        assert ((indices == indices.long()) & (indices >= 0) & (indices < 5)).all()
        embeddings = self.embedding(indices.long() + torch.tensor([0, 5])).flatten(1)
        numbers = self.numbers(x[:, ::3] / torch.tensor([1, 20]))
        return self.head(torch.cat([embeddings, numbers], dim=1))


class TokenNet(nn.Module):
    """Looks its tokens up with the sequence axis first."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(9, 3)
        self.head = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, input_ids, attention_mask=None):
        mask = input_ids != 0 if attention_mask is None else attention_mask
        return self.head((self.embedding(input_ids.T) * mask.T[..., None]).sum(dim=0))


def build_network(network_class):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return network_class().double().eval()


@pytest.fixture(scope="module")
def network():
    return build_network(TabularNet)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_integrated_gradients_match_layer_integrated_gradients(network):
    explanation = xaudit.explain(network, X[:5], "integrated_gradients", target=1)
    embeddings, numbers = LayerIntegratedGradients(
        network, [network.embedding, network.numbers]
    ).attribute(torch.tensor(X[:5]), target=1)
    np.testing.assert_allclose(explanation.values[:, 1:3], embeddings.sum(-1).detach(), atol=1e-6)
    np.testing.assert_allclose(explanation.values[:, ::3], numbers.detach(), atol=1e-6)


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift", "expected_gradients"])
def test_complete_method_adds_up_from_valid_rows(network, method):
    explanation = xaudit.explain(network, X[:5], method, background=X, target=0)
    references = X
    if method != "expected_gradients":
        modes = [np.bincount(X[:, index].astype(int)).argmax() for index in (1, 2)]
        references = np.array([[X[:, 0].mean(), *modes, X[:, 3].mean()]])
    base_value = network(torch.tensor(references))[:, 0].mean().item()
    np.testing.assert_allclose(explanation.base_values, base_value)
    np.testing.assert_allclose(explanation.flat.sum(axis=1), explanation.prediction - base_value)


@pytest.mark.parametrize("method", ["gradient_x_input", "lrp", "gradient", "smoothgrad"])
def test_linear_bag_of_integer_inputs_has_closed_form(method):
    bag = nn.EmbeddingBag.from_pretrained(torch.tensor(RNG.normal(size=(9, 1))), mode="sum")
    terms = bag.weight[TOKEN_IDS, 0].numpy()
    expected = terms[0]
    if method in ("gradient", "smoothgrad"):
        expected = terms[0] - terms.mean(axis=0, where=TOKEN_IDS[0] != TOKEN_IDS)
    explanation = xaudit.explain(bag, TOKEN_IDS[:1], method, background=TOKEN_IDS)
    np.testing.assert_allclose(explanation.values[0], expected, atol=1e-4)


def test_audit_passes_only_valid_indices_and_fails_zeroed_index_columns(network):
    def explain_without_indices(model, X, target):
        return xaudit.explain(model, X, "deeplift", target=target).values * [1, 0, 0, 1]

    methods = {name: name for name in ("integrated_gradients", "gradient")}
    methods["zeroed"] = explain_without_indices
    checks = ["fidelity", "stability", "model_randomization"]
    result = xaudit.audit(network, X, methods=methods, checks=checks, perturbations=2)
    assert "not_run" not in set(result.verdicts.verdict)
    assert result.verdicts.query("check == 'fidelity'").verdict.tolist() == ["pass", "pass", "fail"]


def test_tokenizer_output_holds_attention_mask_fixed():
    network = build_network(TokenNet)
    encoding = {"input_ids": TOKEN_IDS.tolist(), "attention_mask": ATTENTION_MASK.tolist()}
    explanation = xaudit.explain(network, encoding, "integrated_gradients", target=1, baseline=0)
    assert list(explanation.input_values) == ["input_ids"]
    values = explanation.input_values["input_ids"]
    assert not values[ATTENTION_MASK == 0].any()
    scores = network(torch.zeros(30, 5, dtype=int), torch.tensor(ATTENTION_MASK))[:, 1].detach()
    np.testing.assert_allclose(
        values.sum(axis=1), explanation.prediction - scores.numpy(), atol=1e-4
    )


def test_hugging_face_model_without_tokenizer_matches_layer_integrated_gradients():
    from transformers import BatchEncoding, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = BertConfig(vocab_size=9, num_hidden_layers=1, initializer_range=0.5, **sizes)
    model = build_network(lambda: BertForSequenceClassification(config))
    token_ids, mask = torch.tensor(TOKEN_IDS[:3]), torch.tensor(ATTENTION_MASK[:3])
    encoding = BatchEncoding({"input_ids": token_ids, "attention_mask": mask})
    explanation = xaudit.explain(model, encoding, "integrated_gradients", target=1)
    expected = LayerIntegratedGradients(
        lambda *inputs: model(*inputs).logits, model.get_input_embeddings()
    ).attribute(token_ids, target=1, additional_forward_args=mask)
    np.testing.assert_allclose(explanation.input_values["input_ids"], expected.sum(-1), atol=1e-4)


def test_large_index_beside_half_precision_input_is_not_rounded():
    class HalfNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding.from_pretrained((torch.arange(5000)[:, None] % 7).half())

        def forward(self, user, weight):
            return self.embedding(user)[:, 0] * weight

    inputs = {"user": np.array([4099, 4101]), "weight": np.array([2.0, 3.0])}
    explanation = xaudit.explain(HalfNet(), inputs, "deeplift", fixed_inputs=["weight"])
    np.testing.assert_allclose(explanation.input_values["user"], [4 * 2, 6 * 3])


def test_gradient_method_is_refused_if_indices_also_form_a_mask():
    with pytest.raises(xaudit.InputError, match="used only as the indices of an Embedding"):
        xaudit.explain(build_network(TokenNet), TOKEN_IDS * ATTENTION_MASK, "deeplift")
    with pytest.raises(xaudit.InputError, match="such as a padding mask"):  # only in the baseline
        xaudit.explain(build_network(TokenNet), TOKEN_IDS, "deeplift", baseline=0)


def test_fractional_baseline_of_index_is_rejected(network):
    with pytest.raises(xaudit.InputError, match=r"holds 0\.5.*must hold integers"):
        xaudit.explain(network, X[:1], "deeplift", baseline=0.5)


def test_default_baseline_outside_embedding_is_named_as_cause():
    class OneBasedNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding.from_pretrained(torch.eye(3))

        def forward(self, X):
            return self.embedding(X[:, 0].long() - 1)

    with pytest.raises(xaudit.InputError, match="a baseline of 0, whose indices may be invalid"):
        xaudit.explain(OneBasedNet(), np.array([[2.0], [3.0]]), "deeplift")
