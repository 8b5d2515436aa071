"""Concept and neuron methods on images, time series and text."""

import numpy as np
import pytest
from concept_helpers import (
    DIGITS,
    IMAGE_BACKGROUND,
    IMAGE_CONCEPTS,
    IMAGE_INPUTS,
    IS_RED,
    train_image_network,
)
from PIL import Image

import xaudit
from xaudit.report.concept_plot import plot_neurons

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture(scope="module")
def cnn():
    return train_image_network()


def explain(model, method="tcav", inputs=IMAGE_INPUTS, background=IMAGE_BACKGROUND, **options):
    return xaudit.explain(model, inputs, method, background=background, target=1, **options)


def to_pil_images(images):
    return [Image.fromarray((image * 255).astype("uint8").transpose(1, 2, 0)) for image in images]


@pytest.mark.parametrize("seed", range(3))
def test_color_concept_is_significant_only_for_model_that_uses_color(seed):
    options = {"layer": ["1", "3"], "concepts": IMAGE_CONCEPTS}
    summary = explain(train_image_network(IS_RED, seed), **options).summary
    assert summary.significant["red"].all()
    assert (summary.score["red"] > 0.9).all()
    assert not summary.significant["any"].any()
    summary = explain(train_image_network(DIGITS.target % 2, seed), **options).summary
    assert summary.separable["red"].all()
    assert not summary.significant.any()


def test_concept_directory_matches_list_of_images(cnn, tmp_path):
    examples = to_pil_images(IMAGE_CONCEPTS["red"])
    for index, image in enumerate(examples):
        image.save(tmp_path / f"{index:02}.png")
    explanation = explain(
        cnn,
        inputs=to_pil_images(IMAGE_INPUTS),
        background=to_pil_images(IMAGE_BACKGROUND),
        layer="1",
        concepts={"directory": tmp_path, "list": examples},
    )
    np.testing.assert_allclose(explanation.values[:, 0], explanation.values[:, 1])
    assert explanation.summary.significant.all()


@pytest.mark.parametrize("method", ["conductance", "neuron_shapley"])
def test_channel_attributions_sum_to_output_change(cnn, method):
    explanation = explain(cnn, method, IMAGE_INPUTS[:6], layer="1", features="superpixels")
    background = torch.tensor(IMAGE_BACKGROUND)
    with torch.no_grad():
        if method == "conductance":
            baseline_logits = cnn(background.mean(dim=0, keepdim=True))
        else:
            channel_means = cnn[:2](background).mean(dim=(0, 2, 3), keepdim=True)
            baseline_logits = cnn[2:](channel_means.expand(1, 8, 8, 8))
    assert explanation.values.shape == (6, 8)
    output_changes = explanation.prediction - baseline_logits[0, 1].item()
    np.testing.assert_allclose(explanation.values.sum(axis=1), output_changes, rtol=0.03)
    assert len(plot_neurons(explanation).axes[0].collections) == 8


def test_ace_rejects_too_few_distinct_segments(cnn):
    with pytest.raises(xaudit.InputError, match="distinct segments"):
        explain(cnn, "ace", IMAGE_INPUTS[:1], layer="1")


def test_convolution_channels_are_units_for_time_series():
    series = np.random.default_rng(0).normal(size=(60, 2, 24)).astype("float32")
    network = nn.Sequential(nn.Conv1d(2, 5, 3), nn.Tanh(), nn.Flatten(), nn.Linear(110, 2))
    options = {"layer": "1", "background": series}
    assert explain(network, "neuron_shapley", series[:2], **options).values.shape == (2, 5)
    assert explain(network, "ace", series, count=2, **options).examples[0].shape == (6, 2, 24)


class RecurrentNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 6, batch_first=True)
        self.gru = nn.GRU(6, 2, batch_first=True)

    def forward(self, series):
        return self.gru(self.lstm(series.transpose(1, 2))[0])[0][:, -1]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("method", ["tcav", "ics", "conductance", "neuron_shapley"])
def test_recurrent_layer_values_are_independent_of_batch_size_and_device(method, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("CUDA is not available")
    if method == "conductance":
        pytest.importorskip("captum")
    series = np.random.default_rng(0).normal(size=(60, 2, 9))
    network = RecurrentNetwork().double()
    options = {"layer": "lstm", "background": series}
    if method in ("tcav", "ics"):
        options["concepts"] = {"high": lambda batch: batch[:, 0].mean(axis=1) > 0}
    expected = explain(network, method, series[:3], **options).values
    actual = explain(network.to(device), method, series[:3], memory_mb=0.002, **options).values
    assert expected.shape == (3, 1 if "concepts" in options else 6)
    np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())


@pytest.fixture(scope="module")
def bert_and_texts(tmp_path_factory):
    """Return a small BERT trained to detect the word "good", and texts of varying length."""
    transformers = pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    words = ["good", "blue", *(f"w{index}" for index in range(20))]
    vocabulary_path = tmp_path_factory.mktemp("bert") / "vocab.txt"
    vocabulary_path.write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(vocabulary_path.parent)
    texts = [" ".join(rng.choice(words, rng.integers(3, 10))) for _ in range(600)]
    dimensions = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=27, num_hidden_layers=2, **dimensions)
        model = transformers.BertForSequenceClassification(config).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(60):
        batch = rng.choice(texts, 32).tolist()
        labels = torch.tensor(["good" in text for text in batch]).long()
        model(**tokenizer(batch, padding=True, return_tensors="pt"), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return (model, tokenizer), texts


def test_text_concepts_accept_string_lists_and_ignore_padding(bert_and_texts):
    model, texts = bert_and_texts
    concepts = {word: [text for text in texts[300:] if word in text] for word in ("good", "blue")}
    options = {"layer": "bert.encoder.layer.0", "concepts": concepts, "background": texts[:300]}
    summary = explain(model, inputs=texts[:20], **options).summary
    assert summary.separable["good"]
    assert summary.sensitivity.idxmax() == "good"
    # The shortest text is padded in a batch, but not as a single input.
    shortest_index = min(range(20), key=lambda index: len(texts[index]))
    for method in ("tcav", "ics"):
        batched = explain(model, method, texts[:20], **options).values[shortest_index]
        single = explain(model, method, [texts[shortest_index]], **options).values[0]
        np.testing.assert_allclose(single, batched, atol=1e-3 * np.abs(batched).max())


def test_text_model_supports_ace_neuron_shapley_and_ics_audit(bert_and_texts):
    model, texts = bert_and_texts
    options = {"layer": "bert.encoder.layer.0", "background": texts[:100]}
    discovered = explain(model, "ace", texts[100:300], count=3, **options)
    assert any(all("good" in phrase for phrase in phrases) for phrases in discovered.examples)
    neurons = explain(model, "neuron_shapley", texts[:2], samples=2, **options)
    output_changes = neurons.prediction - neurons.base_values
    np.testing.assert_allclose(neurons.values.sum(1), output_changes, atol=1e-4)
    concepts = {
        word: lambda batch, word=word: [word in text for text in batch]
        for word in ("good", "blue", "w3")
    }
    method = xaudit.method("ics", layer=options["layer"], concepts=concepts, steps=4)
    result = xaudit.audit(
        model, texts[:30], background=texts[:100], methods=[method], perturbations=1, progress=False
    )
    assert list(result.verdicts.query("verdict == 'not_run'").check) == ["data_randomization"]
    assert result.scores.set_index("metric").low["removal_share"] > 0
