"""Torch datasets and loaders give the results of their rows as a tensor, also when spooled."""

import gc
import random
import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, TensorDataset

import xaudit
from xaudit import spooling
from xaudit.auditing import looks
from xaudit.auditing.checks.stability import Stability
from xaudit.auditing.verdicts import Verdict
from xaudit.data import limits
from xaudit.data.torch_datasets import read_dataset
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task

IMAGES = torch.rand(43, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(len(IMAGES)) % 2
DATASET = TensorDataset(IMAGES, LABELS)


class Items(data.Dataset):
    def __init__(self, get_item):
        self.get_item = get_item

    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return self.get_item(index)


class Stream(data.IterableDataset):
    def __init__(self, create_iterator):
        self.create_iterator = create_iterator

    def __iter__(self):
        return self.create_iterator()


def flip_randomly(index):
    is_flipped = random.random() + np.random.rand() + torch.rand(()) < 1.5
    return IMAGES[index].flip(-1) if is_flipped else IMAGES[index], LABELS[index]


def iter_shuffled_items():
    return (DATASET[index] for index in torch.randperm(len(DATASET)))


@pytest.fixture(scope="module")
def network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(3, 2, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 2)).eval()


@pytest.fixture
def spool_directory(monkeypatch, tmp_path):
    """Spool everything to a new directory, in blocks of 16 images."""
    monkeypatch.setattr(spooling, "MAX_BUFFERED_BYTES", 0)
    monkeypatch.setattr(spooling, "MAX_BLOCK_BYTES", 16 * IMAGES[0].nbytes)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    "X",
    [
        DATASET,
        TensorDataset(IMAGES),
        Items(lambda index: (IMAGES[index].numpy(), "cat")),
        Stream(lambda: iter(IMAGES)),
        DataLoader(DATASET, 8, shuffle=True, drop_last=True),
        DataLoader(DATASET, 2, sampler=data.SubsetRandomSampler(range(len(IMAGES)))),
        DataLoader(Stream(lambda: iter(DATASET)), 8, num_workers=1, drop_last=True),
    ],
)
def test_every_row_is_explained_in_dataset_order(network, X):
    actual = xaudit.explain(network, X, "gradient")
    np.testing.assert_array_equal(actual.data, IMAGES)
    np.testing.assert_array_equal(actual.values, xaudit.explain(network, IMAGES, "gradient").values)


def test_single_pass_iterator_is_read_in_full(network):
    iterator = iter(IMAGES)
    assert len(xaudit.explain(network, Stream(lambda: iterator), "gradient")) == len(IMAGES)


@pytest.mark.parametrize(
    ("model", "rows", "method"),
    [
        (lambda X: X[:, 0] * X[:, 1], list(IMAGES[:, 0, 0, :3].numpy()), "shap"),
        (lambda X: [len(text) for text in X], ["a good film", "bad"], "occlusion"),
        (
            lambda X: [np.mean(image) for image in X],
            [Image.new("RGB", (6, 6), (level, 0, 9)) for level in (3, 200)],
            "occlusion",
        ),
    ],
)
def test_table_text_and_pil_items_equal_their_list(model, rows, method):
    dataset = data.Subset(Items(lambda index: (rows[index], 0)), range(len(rows)))
    expected = xaudit.explain(model, rows, method).values
    np.testing.assert_array_equal(xaudit.explain(model, dataset, method).values, expected)


@pytest.mark.parametrize(
    ("method", "features"),
    [
        ("gradient", None),
        ("gradcam", None),
        ("integrated_gradients", "patches"),
        (xaudit.method("smoothgrad", samples=2), None),
        ("lrp", "superpixels"),
        ("occlusion", None),
    ],
)
def test_spooled_explanation_equals_that_of_a_tensor(network, spool_directory, method, features):
    actual = xaudit.explain(network, DATASET, method, background=DATASET, features=features)
    expected = xaudit.explain(network, IMAGES, method, background=IMAGES, features=features)
    assert spooling.is_spooled(actual.data)
    for name in ("values", "error", "base_values", "target", "prediction", "regions", "data"):
        if getattr(expected, name) is not None:
            np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-5)


def test_spooled_audit_equals_that_of_tensors_and_leaves_no_file(network, spool_directory):
    training_sets = []

    def fit(X, y, seed):
        training_sets.append((X, y))
        return nn.Sequential(*network)

    methods = ["gradient", "deeplift"]
    options = {"methods": methods, "fit": fit, "checks": ["stability", "data_randomization"]}
    loader = DataLoader(DATASET, 8, shuffle=True, drop_last=True)
    actual = xaudit.audit(network, loader, train=DataLoader(DATASET, 5, shuffle=True), **options)
    np.testing.assert_array_equal(training_sets[0][0], IMAGES)
    np.testing.assert_array_equal(training_sets[0][1], LABELS)
    expected = xaudit.audit(network, IMAGES, LABELS, train=(IMAGES, LABELS), **options)
    for name in ("verdicts", "scores", "rows", "disagreement", "rosenfeld", "logic"):
        pd.testing.assert_frame_equal(getattr(actual, name), getattr(expected, name), atol=1e-5)
    assert actual.metadata["performance"]["scores"] == pytest.approx(
        expected.metadata["performance"]["scores"]
    )
    assert actual.settings["fingerprints"] == expected.settings["fingerprints"]
    assert spooling.is_spooled(actual.explanations["gradient"].values)
    assert not list(spool_directory.iterdir())
    actual.save(spool_directory / "audit")
    loaded = xaudit.load(spool_directory / "audit").explanations["gradient"]
    np.testing.assert_array_equal(loaded.values, actual.explanations["gradient"].values)


def test_spool_is_unmapped_with_its_last_result(network, spool_directory):
    gc.collect()
    mapping_count = len(spooling._mapped_addresses)
    explanation = xaudit.explain(network, DATASET, "gradient")
    assert len(spooling._mapped_addresses) > mapping_count
    del explanation
    gc.collect()
    assert len(spooling._mapped_addresses) == mapping_count


def test_undecided_check_of_spooled_rows_stops_at_the_memory_limit(
    network, spool_directory, monkeypatch
):
    class Undecided(Stability):
        def decide(self, evidence, alpha):
            return Verdict("inconclusive", f"Undecided on {evidence.row_count} rows.")

    monkeypatch.setattr(looks, "_MAX_SPOOLED_LOOK_BYTES", 20 * IMAGES[0].nbytes)
    reasons = []
    for X in (read_dataset(DATASET, "X").inputs, IMAGES):
        context = EvaluationContext(build_task(network, X), 2)
        explainer = xaudit.method("gradient")
        case = EvaluationCase(explainer(context.task), context, explainer)
        *_, last = looks.iter_looks(Undecided(), case, 0.05)
        reasons.append(last.verdict.reason)
    assert reasons[0].startswith("Undecided on 16 rows. To bound memory")
    assert reasons[1] == "Undecided on 43 rows."


def test_reading_is_repeatable_and_leaves_random_state_unchanged(network):
    def get_state():
        numpy_state = np.random.get_state()
        torch_states = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return random.getstate(), numpy_state[1].tolist(), numpy_state[2], torch_states

    generator = torch.Generator()
    background = DataLoader(Items(flip_randomly), 8, shuffle=True, generator=generator)
    expected_state = get_state()
    first = xaudit.explain(network, DATASET, "deeplift", background=background)
    assert get_state() == expected_state
    with torch.random.fork_rng():
        torch.manual_seed(1)
        second = xaudit.explain(network, DATASET, "deeplift", background=background)
    np.testing.assert_array_equal(first.values, second.values)


def test_metric_takes_a_loader_as_background(network):
    explanation = xaudit.explain(network, IMAGES[:2], "deeplift", background=IMAGES)
    scores = [
        xaudit.measure("deletion_gap", explanation, network, background=background)
        for background in (DataLoader(DATASET, 8, shuffle=True), IMAGES)
    ]
    np.testing.assert_array_equal(*scores)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (Items(flip_randomly), "differs when it is read again"),
        (Stream(iter_shuffled_items), "differs when it is read again"),
        (
            DataLoader(IMAGES, 8, collate_fn=lambda items: torch.stack(items[::-1])),
            "Row 0 of X differs",
        ),
        (
            DataLoader(IMAGES, 8, collate_fn=lambda items: torch.stack(items[1:])),
            "has 43 items, but its collate_fn returned 37",
        ),
        (DataLoader(DATASET, sampler=data.RandomSampler(DATASET, True)), "omit or repeat rows"),
        (DataLoader(DATASET, sampler=data.WeightedRandomSampler([1, 2], 2)), "WeightedRandom"),
        (DataLoader(DATASET, batch_sampler=[[0, 1]]), "a batch_sampler"),
        (Items(lambda index: {"image": IMAGES[index]}), "inputs of X is a dict"),
        (TensorDataset(IMAGES, LABELS, LABELS), r"must be x or \(x, y\)"),
        (Items(lambda index: [0.5, 1.5]), "is a single number"),
        (Items(lambda index: IMAGES[index, :, int(index > 3) :]), "must have one shape"),
        (DataLoader(Items(lambda index: IMAGES[index, :, int(index > 3) :])), "From row 4 on"),
        (Stream(lambda: iter(())), "yields no rows"),
        (DataLoader([("a question", "its context")]), "is two texts"),
        (Stream(lambda: iter(IMAGES[0].clone, None)), "bytes; the limit is 100,000"),
    ],
)
def test_dataset_without_well_defined_rows_is_refused(network, monkeypatch, X, message):
    monkeypatch.setattr(limits, "MAX_STREAMED_BYTES", 100_000)
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(network, X, "gradient")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": TensorDataset(IMAGES)}, "items of train have no labels"),
        ({"train": (Stream(iter_shuffled_items), LABELS)}, "of X_train differs"),
        ({"train": Stream(iter_shuffled_items), "sample_weight": LABELS}, "of train differs"),
    ],
)
def test_training_rows_that_cannot_be_paired_are_refused(network, options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.audit(network, IMAGES, **options)


def test_unwritable_temporary_directory_is_named(network, spool_directory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(spool_directory / "missing"))
    with pytest.raises(xaudit.InputError, match=r"missing: No such file.*Set TMPDIR"):
        xaudit.explain(network, DATASET, "gradient")
