"""Input that exceeds a documented limit is refused."""

import subprocess
import sys
import textwrap

import pytest
from typer.testing import CliRunner

from xaudit.cli.main import app


def parse_limit_units(messages):
    return [message.partition("; the limit is")[0].split()[-1] for message in messages]


@pytest.mark.skipif(sys.platform != "linux", reason="The memory limit needs Linux")
def test_oversized_input_is_refused_without_being_copied():
    """A copy would exceed the memory limit."""
    script = """
        import numpy as np, xaudit
        from benchmarks.scale import build_oversized_inputs, limit_memory

        xaudit.audit(lambda x: x[:, 0], np.eye(30), methods="lime", checks=[])
        limit_memory(2**26)
        for X in build_oversized_inputs():
            try:
                xaudit.audit(lambda x: x, X)
            except xaudit.InputError as error:
                print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    messages = subprocess.check_output(command, text=True).splitlines()
    units = parse_limit_units(messages)
    assert units == ["rows", "columns", "elements", "elements", "elements", "characters"]


def test_oversized_file_is_refused(tmp_path, monkeypatch):
    scale = pytest.importorskip("benchmarks.scale")
    monkeypatch.chdir(tmp_path)
    commands = [f"audit builtins:len {file}" for file in scale.write_oversized_files(tmp_path)]
    messages = [CliRunner().invoke(app, command.split()).output for command in commands]
    assert parse_limit_units(messages) == ["rows", "columns", "characters", "elements", "bytes"]
