"""LRP's conservation, the AttnLRP rules, and its refusals."""

from copy import deepcopy

import numpy as np
import pytest
from image_fixtures import IMAGES
from text_fixtures import build_tiny_bert
from torch_fixtures import LambdaModule, build_seeded_module, nn, torch
from vision_fixtures import IMAGES as LARGE_IMAGES
from vision_fixtures import build_vision_model, transformers

import xaudit

functional = nn.functional
ROWS = np.random.default_rng(0).normal(size=(5, 12))


def explain_lrp(model, inputs, **options):
    return xaudit.explain(model, inputs, "lrp", **{"target": 0, "epsilon": 0, **options})


def build_dense_network(function):
    """Return `function` between two layers without biases, with 12 inputs and 2 outputs."""
    return build_seeded_module(
        lambda: nn.Sequential(
            nn.Linear(12, 12, bias=False), LambdaModule(function), nn.Linear(12, 2, bias=False)
        ).double()
    )


@pytest.mark.parametrize(
    "composite",
    ["epsilon", "gamma", "epsilon_gamma", "epsilon_gamma_box", "epsilon_plus", "epsilon_plus_flat"],
)
def test_lrp_conserves_score_of_cnn_without_biases(composite):
    def forward(x, first, second, head):
        features = functional.max_pool2d(first(x * 2).relu_(), 2)
        features = features + second(features).relu()
        return head(features.mean(dim=(2, 3)))

    def build_layers():
        first = nn.Conv2d(3, 4, 3, bias=False)
        second = nn.Conv2d(4, 4, 3, padding=1, bias=False)
        return LambdaModule(forward, first, second, nn.Linear(4, 2, bias=False)).double()

    bounds = (0, 2) if "box" in composite else None
    network = build_seeded_module(build_layers)
    actual = explain_lrp(network, IMAGES, composite=composite, bounds=bounds)
    np.testing.assert_allclose(actual.flat.sum(axis=1), actual.prediction, rtol=1e-3)


@pytest.mark.parametrize(
    "function",
    [
        functional.gelu,
        lambda x: functional.silu(x, inplace=True),
        lambda x: functional.layer_norm(x, (12,)),
        lambda x: functional.rms_norm(x, (12,)),
        lambda x: x / (x.square().mean(1, keepdim=True) + 1).sqrt(),
        lambda x: x * (x.square().mean(1, keepdim=True) + 1).pow(-0.5),
        lambda x: x * x.flip(1),
        lambda x: x.clone().mul_(x.flip(1)),
        lambda x: x * x.flip(1).sigmoid().view(-1, 12),
        lambda x: (x.view(-1, 3, 4) @ x.view(-1, 3, 4).mT @ x.view(-1, 3, 4)).flatten(1),
        lambda x: torch.einsum("ri,rj->ri", x, x),
    ],
)
def test_lrp_conserves_score_through_activations_normalizations_and_products(function):
    actual = explain_lrp(build_dense_network(function), ROWS)
    np.testing.assert_allclose(actual.values.sum(axis=1), actual.prediction, rtol=1e-9)


@pytest.mark.parametrize(
    ("fused", "decomposed"),
    [
        (functional.silu, lambda x: x * x.sigmoid()),
        (
            lambda x: functional.gelu(x, approximate="tanh"),
            transformers.activations.NewGELUActivation().forward,
        ),
    ],
)
def test_lrp_is_equal_for_fused_and_decomposed_activations(fused, decomposed):
    expected = explain_lrp(build_dense_network(fused), ROWS).values
    np.testing.assert_allclose(explain_lrp(build_dense_network(decomposed), ROWS).values, expected)


def test_lrp_of_attention_equals_attnlrp_formulas():
    def attend(x):
        return functional.scaled_dot_product_attention(*x.view(-1, 3, 2, 2).unbind(1))[:, 0, :1]

    actual = explain_lrp(LambdaModule(attend), ROWS).values
    for row, values in zip(ROWS, actual, strict=True):
        queries, keys, value_vectors = row.reshape(3, 2, 2)
        score_terms = queries[0] * keys / np.sqrt(2)
        scores = score_terms.sum(axis=1)
        weights = np.exp(scores) / np.exp(scores).sum()
        weight_relevance = weights * value_vectors[:, 0] / 2
        score_relevance = scores * (weight_relevance - weights * weight_relevance.sum())
        key_relevance = score_terms / scores[:, None] * score_relevance[:, None] / 2
        expected = np.zeros((3, 2, 2))
        expected[0, 0] = key_relevance.sum(axis=0)
        expected[1] = key_relevance
        expected[2, :, 0] = weight_relevance
        np.testing.assert_allclose(values, expected.ravel(), atol=1e-6)


@pytest.mark.parametrize("output", ["raw", "probability"])
def test_lrp_of_one_logit_has_signs_of_linear_terms(output):
    network = build_seeded_module(lambda: nn.Linear(12, 1))
    terms = ROWS * network.weight.detach().numpy()
    for target, sign in ((1, 1), (0, -1)):
        actual = explain_lrp(network, ROWS, task="binary", output=output, target=target)
        np.testing.assert_array_equal(np.sign(actual.values), sign * np.sign(terms))


@pytest.mark.parametrize("library", ["timm", "torchvision", "hugging_face"])
@pytest.mark.parametrize("architecture", ["vit", "swin"])
def test_lrp_of_vision_transformer_is_equal_for_single_row_and_batch(library, architecture):
    model = deepcopy(build_vision_model(library, architecture)).double()
    batch = xaudit.explain(model, LARGE_IMAGES[:2], "lrp")
    single = xaudit.explain(model, LARGE_IMAGES[1:2], "lrp")
    assert single.values.any()
    np.testing.assert_allclose(single.values[0], batch.values[1], rtol=1e-4, atol=1e-9)


def test_lrp_of_text_is_modified_gradient_times_embedding():
    """The reference applies the AttnLRP rules to a Llama by hooks on its layers."""
    _, tokenizer = build_tiny_bert()
    config = transformers.LlamaConfig(
        vocab_size=21,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        pad_token_id=0,
        initializer_range=0.3,
    )
    model = build_seeded_module(lambda: transformers.LlamaForSequenceClassification(config))
    reference = deepcopy(model)

    def scale_gradient(factor):
        return lambda _layer, _args, output: factor * output + (1 - factor) * output.detach()

    def apply_identity_rule(_layer, args, output):
        return args[0] * (output / args[0]).detach()

    block = reference.model.layers[0]
    for layer in (block.input_layernorm, block.post_attention_layernorm, reference.model.norm):
        layer.register_forward_hook(apply_identity_rule)
    block.mlp.act_fn.register_forward_hook(apply_identity_rule)
    block.mlp.down_proj.register_forward_hook(scale_gradient(1 / 2))
    block.self_attn.o_proj.register_forward_hook(scale_gradient(1 / 2))
    block.self_attn.q_proj.register_forward_hook(scale_gradient(1 / 2))
    block.self_attn.k_proj.register_forward_hook(scale_gradient(1 / 2))
    token_ids = tokenizer("very good day", return_tensors="pt").input_ids
    embeddings = reference.get_input_embeddings()(token_ids)
    gradients = torch.autograd.grad(reference(inputs_embeds=embeddings).logits[0, 0], embeddings)[0]
    _, very, go, od, day, _ = (gradients * embeddings).sum(dim=-1)[0].tolist()
    actual = explain_lrp((model, tokenizer), ["very good day"])
    np.testing.assert_allclose(actual.values[0], [very, go + od, day], rtol=1e-3)


def test_deeplift_is_complete_with_rms_norm_and_grouped_query_attention():
    def attend(x):
        heads = functional.rms_norm(x, (12,)).view(-1, 6, 2, 1)
        query, key, value = heads.split([4, 1, 1], dim=1)
        outputs = functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        return outputs.flatten(1)[:, -1:]

    actual = xaudit.explain(LambdaModule(attend), ROWS, "deeplift", baseline=1)
    expected = actual.prediction - actual.base_values
    np.testing.assert_allclose(actual.values.sum(axis=1), expected, atol=1e-5)


def test_lrp_explains_bert():
    assert xaudit.explain(build_tiny_bert(), ["very good day", "bad"], "lrp").values[0].all()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs):
        ctx.save_for_backward(inputs)
        return inputs * inputs

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.cumprod(1), "LRP has no rule for the operation 'cumprod'"),
        (lambda x: x + Square.apply(x), "hidden operation 'SquareBackward'"),
        (lambda x: x + x.detach().flip(1), "no gradient"),
    ],
)
def test_lrp_rejects_operation_without_rule(function, message):
    with pytest.raises(xaudit.InputError, match=message):
        explain_lrp(build_dense_network(function), ROWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"composite": "epsilon_minus"}, "Unknown composite"),
        ({"composite": "epsilon_gamma_box"}, "needs bounds"),
        ({"bounds": (0, 1)}, "applies only"),
        ({"epsilon": -1}, "epsilon must be"),
        ({"gamma": "high"}, "gamma must be"),
        ({"composite": "epsilon_plus_flat"}, "reads each input element once"),
    ],
)
def test_lrp_rejects_invalid_option(options, message):
    network = nn.Sequential(nn.ConstantPad1d(1, 0), nn.Linear(14, 2))
    with pytest.raises(xaudit.InputError, match=message):
        explain_lrp(network, ROWS, **options)
