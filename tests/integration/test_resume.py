"""An interrupted audit resumes from the disk cache, and never reads a stale result."""

import itertools
import os
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from execution_helpers import FAST_OPTIONS, INPUTS, assert_audits_equal

import xaudit
from xaudit.execution.cache import lock_output_directory

SCRIPT = """
import itertools, os, signal, sys
import numpy as np
import xaudit

output_directory = sys.argv[1]
fatal_write_number = int(sys.argv[2])
original_fsync = os.fsync
write_numbers = itertools.count(1)

def sync_or_kill(file):
    if next(write_numbers) == fatal_write_number:  # during a write, which is the worst case
        os.kill(os.getpid(), signal.SIGKILL)
    original_fsync(file)

os.fsync = sync_or_kill
X = np.random.default_rng(0).normal(size=(30, 4))
methods = {"lime": xaudit.method("lime", samples=200), "shap": "shap"}
xaudit.audit(lambda x: x[:, 0] * x[:, 1] + x[:, 2], X, methods=methods, out=output_directory)
"""


def test_audit_killed_ten_times_matches_uninterrupted_audit(tmp_path):
    def run_script(name, fatal_write_number):
        command = [sys.executable, "-c", SCRIPT, tmp_path / name, str(fatal_write_number)]
        return subprocess.run(command).returncode

    cached_counts = []
    for fatal_write_number in np.random.default_rng(0).integers(3, 9, size=10):
        assert run_script("killed", fatal_write_number) == -signal.SIGKILL
        cached_counts.append(len(list(tmp_path.glob("killed/work/*.zip"))))
    assert all(np.diff(cached_counts) > 0)
    assert run_script("killed", 0) == 0
    assert run_script("uninterrupted", 0) == 0
    assert_audits_equal(xaudit.load(tmp_path / "killed"), xaudit.load(tmp_path / "uninterrupted"))


def get_repeated_lines(capsys):
    """Return the lines printed more than once. A method's first call only verifies the cache."""
    counts = Counter(capsys.readouterr().out.split())
    return {line for line, count in counts.items() if count > 1}


def test_cache_is_read_only_for_same_model_inputs_and_settings(tmp_path, capsys):
    def make_method(name):
        return lambda model, inputs, target: print(name) or inputs * model(inputs)[:, None]

    def get_called_methods(model=lambda x: x[:, 0], inputs=INPUTS, names="a", **options):
        methods = {name: make_method(name) for name in names}
        xaudit.audit(model, inputs, methods=methods, out=tmp_path, **FAST_OPTIONS, **options)
        return get_repeated_lines(capsys)

    assert get_called_methods() == {"a"}
    assert get_called_methods() == set()
    assert get_called_methods(names="ab") == {"b"}
    assert list(xaudit.load(tmp_path).explanations) == ["a", "b"]
    assert get_called_methods(seed=1) == {"a"}
    assert get_called_methods(radius=0.2) == {"a"}
    assert get_called_methods(inputs=INPUTS + 1e-9) == {"a"}
    assert get_called_methods(model=lambda x: np.where(x[:, 1] > 99, 0, x[:, 0])) == {"a"}
    for path in tmp_path.glob("work/*.zip"):
        path.write_bytes(path.read_bytes()[:-40])
    assert get_called_methods() == {"a"}


def test_cache_is_read_for_annotated_model_class(tmp_path, capsys):
    class Model:
        weight: float = 2.0

        def __call__(self, inputs: np.ndarray) -> np.ndarray:
            return self.weight * inputs[:, 0]

    def explain_inputs(model: Model, inputs: np.ndarray, target: object) -> np.ndarray:
        print("called")
        return inputs

    for expected_output in ({"called"}, set()):
        xaudit.audit(Model(), INPUTS, methods=[explain_inputs], out=tmp_path, **FAST_OPTIONS)
        assert get_repeated_lines(capsys) == expected_output


def test_audit_stops_and_resumes_when_disk_is_full(tmp_path, monkeypatch):
    def run_audit(**options):
        return xaudit.audit(lambda x: x.prod(axis=1), INPUTS, **FAST_OPTIONS, **options)

    original_fsync = os.fsync
    write_indices = itertools.count()

    def sync_or_fail(file):
        if next(write_indices) > 4:
            raise OSError(28, "No space left on device")
        original_fsync(file)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_or_fail)
        with pytest.raises(xaudit.InputError, match=r"No space.*resume"):
            run_audit(out=tmp_path)
    assert len(list(tmp_path.glob("work/*.zip"))) == 5
    assert_audits_equal(run_audit(out=tmp_path), run_audit())


def audit_into(output_directory):
    return xaudit.audit(lambda x: x[:, 0], INPUTS, out=output_directory, **FAST_OPTIONS)


def test_audit_refuses_locked_output_directory(tmp_path):
    with lock_output_directory(tmp_path), ThreadPoolExecutor() as pool:
        assert "Another audit" in str(pool.submit(audit_into, tmp_path).exception())


def test_audit_refuses_output_directory_with_unrelated_files(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/notes.txt").touch()
    with pytest.raises(xaudit.InputError, match="other files"):
        audit_into(tmp_path)
