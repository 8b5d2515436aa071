"""A resumed audit equals a fresh one after a change to state that no hash of the code shows."""

import functools
import itertools
import os
import sys

import numpy as np
import pytest
from execution_helpers import FAST_OPTIONS, INPUTS, assert_audits_equal
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app

OPTIONS = {**FAST_OPTIONS, "checks": ["fidelity", "stability"]}
VARIABLE_NAME = "XAUDIT_TEST_WEIGHT"


def make_store(kind, directory, monkeypatch):
    """Return functions that write and read one number. Only probes see a `sys` attribute."""
    path = directory / "weight.npy"

    return {
        "file": (lambda value: np.save(path, value), lambda: float(np.load(path))),
        "environment": (
            lambda value: monkeypatch.setenv(VARIABLE_NAME, str(value)),
            lambda: float(os.environ[VARIABLE_NAME]),
        ),
        "interpreter": (
            lambda value: monkeypatch.setattr(sys, "test_weight", value, raising=False),
            lambda: sys.test_weight,
        ),
    }[kind]


def is_resumed(result):
    return any(note.startswith("Resumed: reused") for note in result.notes)


def assert_change_is_detected(write_weight, output_directory, model, **options):
    options = OPTIONS | options
    write_weight(1)
    original = xaudit.audit(model, INPUTS, out=output_directory, **options)
    resumed = xaudit.audit(model, INPUTS, out=output_directory, **options)
    assert not is_resumed(original)
    assert is_resumed(resumed)
    assert_audits_equal(resumed, original)
    write_weight(-9)
    expected = xaudit.audit(model, INPUTS, **options)
    assert not expected.scores.equals(original.scores)
    assert_audits_equal(xaudit.audit(model, INPUTS, out=output_directory, **options), expected)


REGIONS = {
    "all rows": lambda x: np.ones(len(x)),
    "one row": lambda x: (x == INPUTS[13]).all(axis=1),
    "mixed rows": lambda x: np.isin(x, INPUTS).all(axis=1) & ~is_audited_row(x),
    "neighbors": lambda x: ~np.isin(x, INPUTS).any(axis=1),
}


def is_audited_row(inputs):
    return (inputs[:, None] == INPUTS).all(axis=2).any(axis=1)


@pytest.mark.parametrize(
    ("kind", "region"),
    [
        ("file", "all rows"),
        ("environment", "all rows"),
        *itertools.product(["interpreter"], REGIONS),
    ],
)
def test_resumed_audit_detects_changed_model(kind, region, tmp_path, monkeypatch):
    write_weight, read_weight = make_store(kind, tmp_path, monkeypatch)

    def predict(inputs):
        return inputs[:, 0] + read_weight() * inputs[:, 1] * REGIONS[region](inputs)

    methods = {"scaled": lambda model, inputs, target: inputs * model(inputs)[:, None]}
    assert_change_is_detected(write_weight, tmp_path / "audit", predict, methods=methods)


@pytest.mark.parametrize(
    ("kind", "region"),
    [("interpreter", "all rows"), ("file", "one row"), ("environment", "neighbors")],
)
def test_resumed_audit_detects_changed_method(kind, region, tmp_path, monkeypatch):
    write_weight, read_weight = make_store(kind, tmp_path, monkeypatch)

    def explain_inputs(model, inputs, target):
        return inputs + read_weight() * REGIONS[region](inputs)[:, None] * [1, 0, 0, 0]

    assert_change_is_detected(
        write_weight, tmp_path / "audit", lambda x: x.sum(axis=1), methods=[explain_inputs]
    )


def test_resumed_audit_detects_method_that_reads_another_file(tmp_path):
    def write_weight(value):  # the earlier file stays unchanged
        np.save(tmp_path / f"weight{abs(value)}.npy", value)

    def explain_inputs(model, inputs, target):
        weight = np.load(max(tmp_path.glob("*.npy")))
        return inputs + weight * REGIONS["one row"](inputs)[:, None] * [1, 0, 0, 0]

    assert_change_is_detected(
        write_weight, tmp_path / "audit", lambda x: x.sum(axis=1), methods=[explain_inputs]
    )


def test_resumed_audit_detects_change_in_models_from_fit(tmp_path, monkeypatch):
    write_weight, read_weight = make_store("interpreter", tmp_path, monkeypatch)

    def fit_model(inputs, labels, seed):
        weights = np.linalg.lstsq(inputs, labels)[0]
        # Zero for the true labels, so the refit reproduces the model for any stored weight.
        residual_std = np.std(labels - inputs @ weights)
        return lambda x: x @ weights + read_weight() * residual_std * x[:, 3]

    options = {"train": (INPUTS, INPUTS[:, 0]), "fit": fit_model, "checks": "data_randomization"}
    assert_change_is_detected(
        write_weight, tmp_path / "audit", lambda x: x[:, 0], methods=["shap"], **options
    )


def test_resumed_audit_detects_file_that_is_loaded_once_per_process(tmp_path):
    load_weight = functools.cache(lambda: float(np.load(tmp_path / "weight.npy")))

    def predict(inputs):  # the change shows only at inputs that no probe reaches
        return inputs[:, 0] + 100 * load_weight() * (inputs[:, 1] > 100)

    def explain_far_inputs(model, inputs, target):
        return inputs * model(inputs + 200 * REGIONS["one row"](inputs)[:, None])[:, None]

    def write_weight(value):
        np.save(tmp_path / "weight.npy", value)
        load_weight.cache_clear()

    assert_change_is_detected(write_weight, tmp_path / "a", predict, methods=[explain_far_inputs])


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (lambda texts: [text.count("a") for text in texts], ["a bad day", "an old cat"] * 3),
        (
            lambda images: images[:, :4].sum(axis=(1, 2, 3)),
            np.random.default_rng(0).random((6, 8, 8, 3)),
        ),
    ],
    ids=["text", "image"],
)
def test_cache_does_not_change_audit_of_other_data(model, inputs, tmp_path):
    options = OPTIONS | {"methods": ["occlusion"]}
    expected = xaudit.audit(model, inputs, **options)
    for is_reused in (False, True):
        result = xaudit.audit(model, inputs, out=tmp_path, **options)
        assert_audits_equal(result, expected)
        assert is_resumed(result) == is_reused


def test_command_fails_requirement_after_weights_file_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lazy_weights.py").write_text(
        "import numpy as np\n"
        "def predict(x): return x @ np.load('weights.npy')\n"
        "def explain(model, x, target): return (x - x.mean(axis=0)) * [4, 3, 2, 1]\n"
    )
    np.save("data.npy", INPUTS)
    command = (
        "audit lazy_weights:predict data.npy --methods lazy_weights:explain --checks fidelity "
        "--no-rosenfeld --require all --out audit"
    )
    for weights, exit_code, is_reused in [(1, 0, False), (1, 0, True), (-1, 1, False)]:
        np.save("weights.npy", np.multiply(weights, [4, 3, 2, 1]))
        result = CliRunner().invoke(app, command.split())
        assert result.exit_code == exit_code, result.output
        assert ("Resumed: reused" in result.output) == is_reused
