"""Tiny random Hugging Face classifiers: xaudit's outputs are the model's own on each row alone."""

from functools import cache

import numpy as np
import pytest

import xaudit

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

TOKENS = [
    "<s>",
    "<pad>",
    "</s>",
    "<unk>",
    "<mask>",
    "good",
    "bad",
    "fine",
    "very",
    "a",
    "day",
    "but",
    "night",
]
BOS_ID, PAD_ID, EOS_ID, UNKNOWN_ID, MASK_ID = range(5)
TEXTS = ["good day", "a fine day but a very bad night", "very bad day", "bad night", "a b c d good"]
COMMON_OPTIONS = {
    "vocab_size": len(TOKENS),
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "initializer_range": 0.3,
    "bos_token_id": BOS_ID,
    "pad_token_id": PAD_ID,
    "eos_token_id": EOS_ID,
}
DECODER_OPTIONS = {"num_key_value_heads": 1, "head_dim": 4}
SEQ2SEQ_OPTIONS = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 8,
    "decoder_ffn_dim": 8,
    "init_std": 0.3,
}
# An option of None is omitted.
ARCHITECTURES = {
    "albert": {"embedding_size": 4},
    "bart": SEQ2SEQ_OPTIONS,
    "bert": {},
    "bloom": {},
    "convbert": {"embedding_size": 8},
    "deberta-v2": {"pooler_hidden_size": 8},
    "distilbert": {"hidden_dim": 8},
    "electra": {"embedding_size": 4},
    "fnet": {},
    "funnel": {"num_hidden_layers": None, "block_sizes": [1, 1], "d_head": 4, "d_inner": 8},
    "gemma": DECODER_OPTIONS,
    "gpt2": {},
    "gpt_neox": {"hidden_size": 16},
    "llama": DECODER_OPTIONS,
    "longformer": {"attention_window": 4},
    "mbart": SEQ2SEQ_OPTIONS | {"scale_embedding": True},
    "mistral": DECODER_OPTIONS,
    "modernbert": {"cls_token_id": BOS_ID, "sep_token_id": EOS_ID},
    "mpnet": {},
    "opt": {"ffn_dim": 8, "word_embed_proj_dim": 8, "init_std": 0.3},
    "qwen3": DECODER_OPTIONS,
    "roberta": {},
    "t5": {"d_kv": 4, "d_ff": 8, "num_decoder_layers": 1, "decoder_start_token_id": PAD_ID},
    "xlnet": {"d_head": 4, "d_inner": 8},
}
CASES = [(name, PAD_ID) for name in ARCHITECTURES] + [
    (name, pad_id) for name in ("gpt2", "llama") for pad_id in (EOS_ID, None)
]
# DeepLIFT refuses an operation in each of these.
WITHOUT_DEEPLIFT = {
    "bloom",
    "fnet",
    "funnel",
    "longformer",
    "xlnet",
}
COMPLETENESS_CASES = [
    *[(name, pad_id, "integrated_gradients") for name, pad_id in CASES],
    *[(name, pad_id, "deeplift") for name, pad_id in CASES if name not in WITHOUT_DEEPLIFT],
    *[(name, pad_id, "shap") for name, pad_id in CASES if name in ("convbert", "gpt2", "xlnet")],
]


@cache
def build_classifier(name, pad_id=PAD_ID):
    """Return a shared (model, tokenizer) pair whose sequences end in EOS."""
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({token: id_ for id_, token in enumerate(TOKENS)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        # XLNet reads a last token of its own segment.
        "<s> $A </s>:2" if name == "xlnet" else "<s> $A </s>",
        special_tokens=[("<s>", BOS_ID), ("</s>", EOS_ID)],
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        mask_token="<mask>",
        eos_token="</s>",
        model_input_names=["input_ids", *["token_type_ids"] * (name == "xlnet")],
    )
    options = COMMON_OPTIONS | ARCHITECTURES[name]
    config = transformers.AutoConfig.for_model(
        name, **{key: value for key, value in options.items() if value is not None}
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.config.pad_token_id = pad_id
    return model, tokenizer


def predict_alone(model, tokenizer, text):
    with torch.no_grad():
        return model(**tokenizer(text, return_tensors="pt")).logits[0, 1].item()


def mask_words(text, masked_indices):
    words = text.split()
    return " ".join("<mask>" if index in masked_indices else w for index, w in enumerate(words))


def pad_token_ids(tokenizer, pad_id, side):
    sequences = [torch.tensor(token_ids) for token_ids in tokenizer(TEXTS).input_ids]
    return torch.nn.utils.rnn.pad_sequence(sequences, True, pad_id, side)


@pytest.mark.parametrize(("name", "pad_id"), CASES)
def test_outputs_of_texts_and_masked_texts_equal_those_of_each_row_alone(name, pad_id):
    model, tokenizer = build_classifier(name, pad_id)
    explanation = xaudit.explain((model, tokenizer), TEXTS, "occlusion", target=1)
    for text, values, prediction in zip(
        TEXTS, explanation.values, explanation.prediction, strict=True
    ):
        expected = predict_alone(model, tokenizer, text)
        masked = predict_alone(model, tokenizer, mask_words(text, [0]))
        assert prediction == pytest.approx(expected, abs=1e-5)
        assert values[0] == pytest.approx(expected - masked, abs=1e-5)
    assert model.config.pad_token_id == pad_id


@pytest.mark.parametrize(("name", "pad_id", "method"), COMPLETENESS_CASES)
def test_complete_methods_sum_to_the_change_from_the_masked_text(name, pad_id, method):
    model, tokenizer = build_classifier(name, pad_id)
    texts = ["good day", "very bad day", "bad night"]
    explanation = xaudit.explain((model, tokenizer), texts, method, target=1)
    for text, values, base_value in zip(
        texts, explanation.values, explanation.base_values, strict=True
    ):
        masked = predict_alone(model, tokenizer, mask_words(text, range(len(text))))
        change = predict_alone(model, tokenizer, text) - masked
        assert base_value == pytest.approx(masked, abs=1e-5)
        assert values.sum() == pytest.approx(change, abs=0.01 * np.abs(values).sum() + 1e-5)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("name", "pad_id"), [("bert", PAD_ID), ("fnet", PAD_ID), ("llama", PAD_ID), ("gpt2", EOS_ID)]
)
def test_padded_token_ids_have_their_unpadded_outputs(name, pad_id, side):
    model, tokenizer = build_classifier(name, pad_id)
    token_ids = pad_token_ids(tokenizer, pad_id, side)
    explanation = xaudit.explain(model, token_ids, "shap", background=token_ids[:1], target=1)
    expected = [predict_alone(model, tokenizer, text) for text in TEXTS]
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-5)


@pytest.mark.parametrize(("name", "pad_id"), [("gpt2", None), ("bert", EOS_ID)])
def test_token_ids_are_refused_if_padding_and_a_final_eos_are_indistinguishable(name, pad_id):
    model, tokenizer = build_classifier(name, pad_id)
    token_ids = pad_token_ids(tokenizer, EOS_ID, "right")
    with pytest.raises(xaudit.InputError, match="either padding or the model's eos_token_id"):
        xaudit.explain(model, token_ids, "shap", background=token_ids)


def test_padding_that_only_matters_in_long_batches_is_detected():
    class LengthScaledBert(transformers.BertForSequenceClassification):
        def forward(self, input_ids, **arguments):
            outputs = super().forward(input_ids, **arguments)
            outputs.logits = outputs.logits * (1 + (input_ids.shape[1] > 12))
            return outputs

    bert, tokenizer = build_classifier("bert")
    with torch.random.fork_rng():
        model = LengthScaledBert(bert.config).eval()
    texts = [*TEXTS, "very " * 12 + "good"]
    explanation = xaudit.explain((model, tokenizer), texts, "occlusion", target=1)
    expected = [predict_alone(model, tokenizer, text) for text in texts]
    np.testing.assert_allclose(explanation.prediction, expected, atol=1e-5)


def test_gradients_are_refused_if_the_model_also_reads_token_ids():
    class TokenCountingBert(transformers.BertForSequenceClassification):
        def forward(self, input_ids, **arguments):
            outputs = super().forward(input_ids, **arguments)
            outputs.logits = outputs.logits + (input_ids == TOKENS.index("good")).sum(1)[:, None]
            return outputs

    bert, tokenizer = build_classifier("bert")
    with torch.random.fork_rng():
        model = TokenCountingBert(bert.config).eval()
    for texts in (["good day", "bad day"], ["good day"]):
        with pytest.raises(xaudit.InputError, match="also reads the token ids"):
            xaudit.explain((model, tokenizer), texts, "integrated_gradients")


def test_activations_of_a_model_that_reads_padding_equal_those_of_each_row_alone():
    from xaudit.models.pytorch.layers import LayerAccessor
    from xaudit.tasks.builder import build_task

    task = build_task(build_classifier("fnet"), TEXTS)
    accessor = LayerAccessor(task.model, "fnet.encoder.layer.0.output")
    for read_activations in (
        task.model.get_activations,
        lambda inputs: accessor.compute_activations(inputs)[accessor.names[0]],
    ):
        expected = np.concatenate([read_activations(row[None]) for row in task.inputs])
        np.testing.assert_allclose(read_activations(task.inputs), expected, atol=1e-5)
