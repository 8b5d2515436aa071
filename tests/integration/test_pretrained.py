"""timm and Hugging Face models, pretrained weights, devices and floating-point precisions."""

import os

import numpy as np
import pytest
from helpers import load_real_data
from torch_fixtures import build_seeded_module, nn, torch

import xaudit
from benchmarks.pretrained import sample_crops

requires_downloads = pytest.mark.skipif(
    "XAUDIT_PRETRAINED" not in os.environ, reason="Set XAUDIT_PRETRAINED to allow model downloads."
)
DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
AUDIT_OPTIONS = {"perturbations": 1, "permutations": 2, "progress": False}


def assert_completeness(explanation, relative_tolerance=1e-3):
    """Assert that each row's values sum to its prediction minus its base value."""
    residuals = explanation.flat.sum(axis=1) - (explanation.prediction - explanation.base_values)
    assert (np.abs(residuals) <= relative_tolerance * np.abs(explanation.flat).sum(axis=1)).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16])
def test_audit_uses_device_and_dtype_of_module(device, dtype):
    module = build_seeded_module(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(400, 2))
    ).to(device, dtype)
    input_formats = set()
    module.register_forward_pre_hook(
        lambda _, args: input_formats.add((args[0].device.type, args[0].dtype))
    )
    X = np.random.default_rng(0).random((6, 3, 12, 12))
    result = xaudit.audit(module, X, train=(X, np.arange(6) % 2), fit="head", **AUDIT_OPTIONS)
    assert "not_run" not in set(result.verdicts.verdict), repr(result)
    assert input_formats == {(device, dtype)}


@pytest.mark.parametrize("device", DEVICES)
def test_deeplift_is_complete_for_vision_transformer_with_processor(device):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = build_seeded_module(lambda: transformers.ViTForImageClassification(config)).to(device)
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    images = sample_crops(2)
    explanation = xaudit.explain((model, processor), images, "deeplift", target="LABEL_1")
    logits = model(**processor(images, return_tensors="pt").to(device)).logits
    np.testing.assert_allclose(explanation.prediction, logits[:, 1].tolist(), atol=1e-3)
    assert_completeness(explanation)


@requires_downloads
@pytest.mark.parametrize("device", DEVICES)
def test_resnet_explanation_uses_timm_preprocessing(device):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval().to(device)
    explanation = xaudit.explain(model, sample_crops(2), "deeplift")
    assert explanation.values.shape == (2, 224, 224)
    assert 281 <= explanation.target[0] <= 285  # ImageNet's domestic cat classes.
    assert_completeness(explanation)
    assert xaudit.explain(model, sample_crops(1), "gradcam").settings["layer"] == "layer4"


@requires_downloads
def test_resnet_audit_retrains_only_head_by_default():
    model = pytest.importorskip("timm").create_model("resnet18.a1_in1k", pretrained=True)
    images = sample_crops(6)
    result = xaudit.audit(
        model,
        images[:2],
        train=(images[2:], [0, 1, 2, 3]),
        methods="gradcam",
        checks=["stability", "data_randomization"],
        **AUDIT_OPTIONS,
    )
    assert "not_run" not in set(result.verdicts.verdict), repr(result)
    assert "only the head, 'fc'" in result.settings["retraining"]


@requires_downloads
def test_distilbert_is_explained_and_audited_without_explicit_tokenizer():
    transformers = pytest.importorskip("transformers")
    table = load_real_data("sentiment_sentences.csv")
    model_name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_name)
    review = "An unwatchably dreadful film."
    explanation = xaudit.explain(model, [review], "integrated_gradients", steps=16)
    assert explanation.words[0][explanation.values[0].argmax()] in ("unwatchably", "dreadful")
    assert_completeness(explanation, 0.01)

    table = table[table.iloc[:, 0].str.len() < 30]
    texts = table.iloc[:, 0].tolist()
    labels = table.label.tolist()
    result = xaudit.audit(
        model,
        texts[:5],
        train=(texts[5:25], labels[5:25]),
        methods="deeplift",
        checks=["fidelity", "data_randomization"],
        **AUDIT_OPTIONS,
    )
    assert "not_run" not in set(result.verdicts.verdict), repr(result)
