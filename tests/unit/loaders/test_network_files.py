"""Exported programs and Hugging Face checkpoints load with the right output and precision."""

import hashlib
from copy import deepcopy

import pytest
from text_fixtures import build_tiny_bert

from xaudit import InputError
from xaudit.loaders.models import load_model

torch = pytest.importorskip("torch")

INPUTS = torch.linspace(-1, 1, 18).reshape(6, 3)


class TwoOutputNet(torch.nn.Module):
    def __init__(self, pack_outputs):
        super().__init__()
        self.encoder = torch.nn.Linear(3, 4)
        self.head = torch.nn.Linear(4, 2)
        self.pack_outputs = pack_outputs

    def forward(self, inputs):
        embedding = self.encoder(inputs.to(self.encoder.weight.dtype))
        return self.pack_outputs(embedding, self.head(embedding))


def export_and_load(module, directory, inputs=INPUTS):
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(module, (inputs,), dynamic_shapes=shapes)
    torch.export.save(program, directory / "model.pt2")
    return load_model(str(directory / "model.pt2"), allow_pickle=True)


@pytest.mark.parametrize(
    "pack_outputs",
    [
        lambda embedding, logits: {"embedding": embedding, "logits": logits},
        lambda embedding, logits: {"hidden": [embedding, embedding + 1], "logits": logits},
        lambda embedding, logits: {"score": logits},
    ],
)
def test_exported_dict_gives_logits(pack_outputs, tmp_path):
    net = TwoOutputNet(pack_outputs)
    torch.testing.assert_close(
        export_and_load(net, tmp_path)(INPUTS), net.head(net.encoder(INPUTS))
    )


@pytest.mark.parametrize("pack_outputs", [lambda a, b: (a, b), lambda a, b: {"a": a, "b": b}])
def test_exported_outputs_without_logits_are_refused(pack_outputs, tmp_path):
    with pytest.raises(InputError, match="named 'logits'"):
        export_and_load(TwoOutputNet(pack_outputs), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_torch_file_runs_in_float32(dtype, tmp_path):
    net = TwoOutputNet(lambda embedding, logits: logits).to(dtype)
    torch.save(torch.nn.Sequential(net.encoder, net.head), tmp_path / "model.pt")
    models = [
        export_and_load(net, tmp_path, INPUTS.to(dtype)),
        load_model(str(tmp_path / "model.pt"), allow_pickle=True),
    ]
    for model in models:
        torch.testing.assert_close(model(INPUTS), net.float()(INPUTS))


def test_bfloat16_checkpoint_runs_in_float32(tmp_path):
    original, tokenizer = build_tiny_bert()
    rounded = deepcopy(original).bfloat16().eval()
    rounded.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model, _ = load_model(str(tmp_path))
    tokens = tokenizer(["a good day"], return_tensors="pt")
    torch.testing.assert_close(model(**tokens).logits, rounded.float()(**tokens).logits)


@pytest.fixture
def hub_repository(tmp_path, monkeypatch):
    """Answer the hub client in memory, from a repository with only .bin weights."""
    http = pytest.importorskip("huggingface_hub.utils._http")
    constants = pytest.importorskip("huggingface_hub.constants")
    httpx = pytest.importorskip("httpx2")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    model, tokenizer = build_tiny_bert()
    repository = tmp_path / "repository"
    deepcopy(model).save_pretrained(repository)
    tokenizer.save_pretrained(repository)
    (repository / "model.safetensors").unlink()
    torch.save(model.state_dict(), repository / "pytorch_model.bin")

    def handle_request(request):
        headers = {"X-Repo-Commit": "0" * 40}
        path = repository / request.url.path.rpartition("/")[2]
        if "/resolve/" not in request.url.path or not path.is_file():
            return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        content = path.read_bytes()
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        return httpx.Response(200, headers=headers, content=content)

    http.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(handle_request)))
    yield "owner/tiny"
    http.set_client_factory(http.default_client_factory)


def test_hub_repository_with_pickled_weights_is_not_sent_for_conversion(
    hub_repository, monkeypatch
):
    requested_names = []

    def record_conversion(name, **options):
        requested_names.append(name)
        return None, None, None

    monkeypatch.setattr("transformers.modeling_utils.auto_conversion", record_conversion)
    original = build_tiny_bert()[0]
    with pytest.raises(InputError, match=r"no model\.safetensors.*--allow-pickle"):
        load_model(hub_repository)
    model, _ = load_model(hub_repository, allow_pickle=True)
    torch.testing.assert_close(model.classifier.weight, original.classifier.weight)
    assert requested_names == []
    # The control: outside load_model, transformers still asks for a conversion.
    with pytest.raises(OSError):
        type(original).from_pretrained(hub_repository, use_safetensors=True)
    assert requested_names == [hub_repository]
