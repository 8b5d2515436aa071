"""Installed plugins and lazy imports, each in a new interpreter."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import xaudit

PLUGIN = """
from xaudit.extend import metric, register_explainer

@register_explainer("identity")
def explain_with_inputs(task):
    return task.build_explanation(task.inputs)

@metric("sparsity", "lower", name="first_value", cost="values only")
def get_first_value(case):
    return case.values[:, 0]
"""

# It fails after registering a method, and after importing the working plugin.
BROKEN_PLUGIN = """
import working
from xaudit.extend import metric, register_explainer

register_explainer("incomplete")(lambda task: None)
{failing_statement}
"""

BROKEN_PLUGIN_SCRIPT = """
import json, warnings
import numpy as np
import xaudit

errors = []
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    inputs = np.arange(60.0).reshape(30, 2)
    explanation = xaudit.explain(lambda batch: batch.sum(axis=1), inputs, "identity")
    for call in (
        lambda: xaudit.method("incomplete"),
        lambda: xaudit.measure("missing", explanation),
        lambda: xaudit.audit(lambda batch: batch.sum(axis=1), inputs, metrics="missing"),
    ):
        try:
            call()
        except xaudit.InputError as error:
            errors.append(str(error))
print(json.dumps({
    "warnings": [str(item.message) for item in caught if "plugin" in str(item.message)],
    "errors": errors,
    "gini": xaudit.metrics.gini(np.array([[1.0, 1.0]])).item(),
    "first_value": xaudit.metrics.first_value(explanation)[1],
}))
"""

WORKER_SCRIPT = """
import numpy as np
import xaudit

if __name__ == "__main__":
    result = xaudit.audit(
        lambda batch: batch.sum(axis=1), np.arange(12.0).reshape(6, 2), methods="identity",
        metrics="first_value", checks="stability", rosenfeld=False, processes=2,
    )
    print(result.scores.set_index("metric")["mean"]["first_value"])
"""


def install_plugin(directory, name, source):
    (directory / f"{name}.py").write_text(source)
    metadata_directory = directory / f"{name}-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"
    )
    (metadata_directory / "entry_points.txt").write_text(f"[xaudit.plugins]\n{name} = {name}\n")


def run_python(directory, *arguments):
    search_path = os.pathsep.join([str(directory), os.environ["PYTHONPATH"]])
    environment = {**os.environ, "PYTHONPATH": search_path}
    command = [sys.executable, "-W", "error:The plugin", *arguments]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


@pytest.fixture
def plugin_directory(tmp_path):
    install_plugin(tmp_path, "working", PLUGIN)
    return tmp_path


def test_plugin_adds_method_and_metric_to_command_line(plugin_directory):
    (plugin_directory / "plain.py").write_text("model = lambda batch: batch.sum(axis=1)")
    np.save(plugin_directory / "inputs.npy", np.arange(12.0).reshape(6, 2))
    command = "audit plain:model inputs.npy --methods identity --metrics first_value --json"
    output = run_python(plugin_directory, "-m", "xaudit", *command.split())
    scores = {row["metric"]: row["mean"] for row in json.loads(output)["scores"]}
    assert scores["first_value"] == 5


@pytest.mark.parametrize(
    "first_module",
    ["working", "xaudit.extend", "xaudit.metrics.sparsity", "xaudit.explainers", "xaudit.cli.main"],
)
def test_plugin_loads_whichever_module_is_imported_first(plugin_directory, first_module):
    script = (
        f"import {first_module}, xaudit;"
        "print(xaudit.metrics.first_value.name, xaudit.method('identity').name)"
    )
    assert run_python(plugin_directory, "-c", script).split() == ["first_value", "identity"]


def test_plugin_runs_in_worker_processes(plugin_directory):
    assert float(run_python(plugin_directory, "-c", WORKER_SCRIPT)) == 5


@pytest.mark.parametrize(
    ("failing_statement", "reason"),
    [
        ("import missing_dependency", "No module named 'missing_dependency'"),
        ("metric('sparsity', 'higher', name='gini')(len)", "'gini' is already registered"),
    ],
)
def test_broken_plugin_is_rolled_back_and_reported(plugin_directory, failing_statement, reason):
    install_plugin(
        plugin_directory, "broken", BROKEN_PLUGIN.format(failing_statement=failing_statement)
    )
    report = json.loads(run_python(plugin_directory, "-c", BROKEN_PLUGIN_SCRIPT))
    (warning,) = report["warnings"]
    assert "'broken'" in warning
    assert reason in warning
    assert [warning in error for error in report["errors"]] == [True, True, True]
    assert report["gini"] == 0
    assert report["first_value"] == 2


def test_imports_load_no_plugin_and_no_heavy_library(plugin_directory):
    script = (
        "import sys, xaudit; print('numpy' in sys.modules); xaudit.extend, xaudit.metrics;"
        "print(any(name in sys.modules for name in ('working', 'numba', 'torch', 'sklearn')))"
    )
    assert run_python(plugin_directory, "-c", script).split() == ["False", "False"]


@pytest.mark.parametrize("module", [xaudit, xaudit.extend, xaudit.metrics])
def test_every_exported_name_resolves(module):
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
