"""Work isn't reused if it read state that no hash covers, even where no probe shows a change."""

import functools
import http.client
import http.server
import os
import sqlite3
import subprocess
import threading
import time
from contextlib import closing
from datetime import date
from os import listdir

import numpy as np
import pytest
from execution_helpers import FAST_OPTIONS, INPUTS, assert_audits_equal

import xaudit


def explain_far_inputs(model, inputs, target):
    """Call the model far from the data, for one row that the cache's probe doesn't explain."""
    is_shifted = (inputs == INPUTS[13]).all(axis=1, keepdims=True)
    return inputs * model(inputs + 200 * is_shifted)[:, None]


def build_model(read_weight):
    def predict(inputs):
        is_far = inputs[:, 1] > 100
        return inputs[:, 0] + (1000 * read_weight() * is_far if is_far.any() else 0)

    return predict


def run_audit(model, **options):
    return xaudit.audit(
        model, INPUTS, methods=[explain_far_inputs], checks=["stability"], **FAST_OPTIONS, **options
    )


def assert_result_is_current(write_weight, model, directory, **options):
    write_weight(1)
    original = run_audit(model, out=directory / "audit", **options)
    write_weight(-9)
    expected = run_audit(model)
    [original_values, expected_values] = (
        result.explanations["explain_far_inputs"].values for result in (original, expected)
    )
    assert not np.allclose(original_values, expected_values)
    resumed = run_audit(model, out=directory / "audit", **options)
    assert_audits_equal(resumed, expected)
    return " ".join(resumed.notes)


@pytest.fixture
def weight_path(tmp_path):
    return tmp_path / "weight.txt"


@pytest.fixture
def write_weight(weight_path):
    return lambda value: weight_path.write_text(str(value))


@pytest.mark.parametrize("processes", [None, 2])
def test_output_of_subprocess_is_not_reused(processes, weight_path, write_weight, tmp_path):
    model = build_model(lambda: float(subprocess.check_output(["cat", weight_path])))
    notes = assert_result_is_current(write_weight, model, tmp_path, processes=processes)
    assert "the audit used a subprocess" in notes


def test_file_that_only_a_worker_process_reads_is_compared(weight_path, write_weight, tmp_path):
    model = build_model(lambda: float(weight_path.read_text()))
    notes = assert_result_is_current(write_weight, model, tmp_path, processes=2)
    assert "wasn't kept" not in notes


def test_response_of_local_service_is_not_reused(tmp_path):
    weights = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(str(weights[-1]).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        port = server.server_port
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def request_weight():
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                connection.request("GET", "/")
                return float(connection.getresponse().read())

        try:
            notes = assert_result_is_current(weights.append, build_model(request_weight), tmp_path)
        finally:
            server.shutdown()
    assert "a network connection" in notes


def test_result_of_database_query_is_not_reused(tmp_path):
    def run_query(statement):
        with closing(sqlite3.connect(tmp_path / "weight.db")) as connection:
            return connection.execute(statement).fetchone()

    model = build_model(lambda: run_query("PRAGMA user_version")[0])
    notes = assert_result_is_current(
        lambda value: run_query(f"PRAGMA user_version = {value}"), model, tmp_path
    )
    assert "an SQLite database" in notes


def test_file_that_a_known_library_reads_natively_is_not_reused(tmp_path):
    polars = pytest.importorskip("polars")
    path = str(tmp_path / "weight.parquet")
    model = build_model(lambda: polars.read_parquet(path).item())
    notes = assert_result_is_current(
        lambda value: polars.DataFrame({"weight": [value]}).write_parquet(path), model, tmp_path
    )
    assert "polars's read_parquet" in notes


@pytest.mark.parametrize(
    "build_reader",
    [
        lambda directory: lambda: len(os.listdir(directory)),
        lambda directory: lambda: len(listdir(directory)),
        lambda directory: lambda: (directory / "-9").exists(),
    ],
)
def test_directory_listing_is_not_reused(build_reader, tmp_path):
    directory = tmp_path / "flags"
    directory.mkdir()
    model = build_model(build_reader(directory))
    notes = assert_result_is_current(
        lambda value: (directory / str(value)).touch(), model, tmp_path
    )
    assert "wasn't kept" in notes


@pytest.mark.parametrize("read_clock", [lambda: date.today().day, lambda: time.time()])
def test_work_that_reads_the_clock_is_not_cached(read_clock, tmp_path):
    run_audit(build_model(read_clock), out=tmp_path)
    notes = " ".join(run_audit(build_model(read_clock), out=tmp_path).notes)
    assert "wasn't kept" in notes
    assert "reused" not in notes.lower()


def test_file_that_an_unknown_native_package_reads_is_not_reused(tmp_path):
    safetensors_numpy = pytest.importorskip("safetensors.numpy")
    path = str(tmp_path / "weight.safetensors")

    def load_weight():
        from safetensors.numpy import load_file

        return load_file(path)["weight"][0]

    notes = assert_result_is_current(
        lambda value: safetensors_numpy.save_file({"weight": np.array([value])}, path),
        build_model(load_weight),
        tmp_path,
    )
    assert "the package safetensors" in notes


@pytest.mark.parametrize("max_size", [None, 4])
def test_value_memoized_before_the_audit_is_compared(max_size, weight_path, tmp_path):
    load_weight = functools.lru_cache(max_size)(lambda: float(weight_path.read_text()))

    def write_and_load_weight(value):
        weight_path.write_text(str(value))
        load_weight.cache_clear()
        load_weight()

    model = build_model(load_weight)
    assert_result_is_current(write_and_load_weight, model, tmp_path)
    assert run_audit(model, out=tmp_path / "audit").notes[-1].startswith("Resumed: reused")


@pytest.mark.parametrize("change", ["created", "deleted"])
def test_created_or_deleted_file_empties_the_cache(change, weight_path, tmp_path):
    def write_weight(value):
        if (value < 0) == (change == "created"):
            weight_path.write_text("5")
        else:
            weight_path.unlink(missing_ok=True)

    def predict(inputs):
        weight = float(weight_path.read_text()) if weight_path.exists() else 1
        return inputs[:, 0] + 1000 * weight * (inputs[:, 1] > 100)

    assert_result_is_current(write_weight, predict, tmp_path)
