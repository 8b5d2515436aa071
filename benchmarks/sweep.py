"""Time every method and metric on a small and a large input of each data kind.

`python -m benchmarks.sweep [table|pipeline|image|series|text]` prints elapsed seconds, slowest
first, in Python and through the CLI. The CLI time includes file I/O and, for a metric, its
controls; interpreter startup is timed separately. Inapplicable combinations are blank.
"""

import argparse
import json
import subprocess
import sys
import warnings
from contextlib import chdir
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import joblib
import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.tree import DecisionTreeRegressor
from typer.testing import CliRunner

import xaudit
from benchmarks import signals, tables
from benchmarks.harness import time_call
from xaudit.cli.main import app
from xaudit.explainers.registry import EXPLAINERS
from xaudit.metrics import METRICS

ROW_COUNTS = {"small": (10, 150), "large": (100, 2000)}  # (test_count, train_count)
# These methods and metrics run on a tenth of the test rows.
SLOW_NAMES = {"kernel_shap", "mace", "dice", "alibi", "anchors", "optimality_gap"}
# A metric is timed on the first applicable method of its explanation kind.
METHODS_BY_KIND = {
    "counterfactual": ["counterfactual", "nearest_row"],
    "concept": ["tcav"],
    "proxy": ["tree_proxy"],
    "summary": ["permutation_importance"],
    "rule": ["anchors"],
    "attribution": ["deeplift", "shap"],
}
MAX_REPEATED_SECONDS = 2
INPUT_ERROR_EXIT_CODE = 2


@dataclass
class Setting:
    """A model, its data, and the options for any method or metric that accepts them."""

    model: object
    X_train: object
    y_train: np.ndarray
    X: object
    y: np.ndarray
    options: dict = field(default_factory=dict)

    @property
    def file_suffix(self):
        return "csv" if self.X.ndim < 3 else "npz"

    @property
    def background_argument(self):
        return "train.csv" if self.file_suffix == "csv" else "train.npz#X"

    def get_row_count(self, name):
        """Return the number of test rows on which a method or metric runs."""
        return len(self.y) // 10 if name in SLOW_NAMES else len(self.y)

    def format_input_arguments(self, name=None):
        """Format the CLI arguments that load the model and the rows for a method or metric."""
        stem = "subset" if name in SLOW_NAMES else "test"
        return f"model.pkl {stem}.{self.file_suffix} --allow-pickle --label y"

    def select_options(self, option_names):
        options = {"seconds": 1, **self.options}  # the solver's timeout per row
        return {name: value for name, value in options.items() if name in option_names}


def fit_generator_options(X_train):
    """Fit a PCA decoder, and return the options that use it as a generative model."""
    pca = PCA(4, whiten=True, random_state=0).fit(X_train.reshape(len(X_train), -1))
    return {
        "generator": lambda codes: pca.inverse_transform(codes).reshape(-1, *X_train.shape[1:]),
        "latent_size": 4,
    }


def build_table_setting(test_count, train_count):
    dataset = tables.load_dataset("penguins" if test_count < 100 else "taiwan").to_numeric()
    X_train, y_train, X, y = dataset.split_rows(test_count, train_count, seed=7)
    options = {
        "layer": "1",
        "concepts": {"high": "x0 > 0"},
        "graph": {"x1": ["x0"]},
        "estimator": DecisionTreeRegressor(max_depth=4),
        **fit_generator_options(X_train),
    }
    model = tables.train_mlp(X_train, y_train, hidden_size=32)
    return Setting(model, X_train, y_train, X, y, options)


def build_pipeline_setting(test_count, train_count):
    name, family = ("german", "forest") if test_count < 100 else ("adult", "lightgbm")
    X_train, y_train, X, y = tables.load_dataset(name).split_rows(test_count, train_count, seed=7)
    model = tables.build_one_hot_pipeline(tables.build_estimator(family, tree_count=50))
    return Setting(model.fit(X_train, y_train), X_train, y_train, X, y)


def build_signal_setting(load_dataset, fit_model, test_count, train_count):
    X_train, y_train, X, y = load_dataset().split_rows(test_count, train_count, seed=7)
    options = {}
    if X.dtype != object:
        concepts = {"first": X_train[y_train == 0][:40]}
        options = {"layer": "3", "concepts": concepts, **fit_generator_options(X_train)}
    return Setting(fit_model(X_train, y_train), X_train, y_train, X, y, options)


SETTING_BUILDERS = {
    "table": build_table_setting,
    "pipeline": build_pipeline_setting,
    "image": partial(build_signal_setting, signals.load_mnist, signals.train_image_cnn),
    "series": partial(build_signal_setting, signals.load_gunpoint, signals.train_series_cnn),
    "text": partial(build_signal_setting, signals.load_sentences, signals.fit_text_pipeline),
}


def time_if_applicable(function):
    """Return (result, seconds), or (None, NaN) if `function` raises `InputError`."""
    try:
        result, seconds, _ = time_call(function)
        if seconds < MAX_REPEATED_SECONDS:  # the first call includes imports
            result, seconds, _ = time_call(function)
    except xaudit.InputError:
        return None, np.nan
    return result, seconds


def invoke_cli(command):
    result = CliRunner().invoke(app, command.split())
    if result.exit_code == INPUT_ERROR_EXIT_CODE:
        raise xaudit.InputError(result.output)
    assert result.exit_code == 0, result.output


def write_input_files(setting):
    """Write the model and the datasets to the working directory, for the CLI."""
    joblib.dump(setting.model, "model.pkl")
    subset_count = len(setting.y) // 10
    datasets = {
        "train": (setting.X_train, setting.y_train),
        "test": (setting.X, setting.y),
        "subset": (setting.X[:subset_count], setting.y[:subset_count]),
    }
    for stem, (X, y) in datasets.items():
        if setting.file_suffix == "npz":
            np.savez(stem, X=X, y=y)
        else:
            frame = X if isinstance(X, pd.DataFrame) else pd.DataFrame(X).add_prefix("x")
            frame.assign(y=y).to_csv(f"{stem}.csv", index=False)


def format_toml(value):
    if isinstance(value, dict):
        items = (f"{name} = {format_toml(item)}" for name, item in value.items())
        return "{" + ", ".join(items) + "}"
    return json.dumps(value)


def time_cli(setting, method_name, command):
    """Time `command` with the options of a method; NaN if TOML can't represent them."""
    options = setting.select_options(EXPLAINERS[method_name].option_names)
    try:
        Path("options.toml").write_text(f"options = {format_toml({method_name: options})}")
    except TypeError:
        return np.nan
    return time_if_applicable(partial(invoke_cli, f"{command} --config options.toml"))[1]


def time_methods(setting):
    """Return the explanation and the (Python, CLI) seconds of each applicable method."""
    explanations = {}
    timings = {}
    for name, explainer in EXPLAINERS.items():
        X = setting.X[: setting.get_row_count(name)]
        method = explainer.with_default_labels(setting.X, setting.y)
        options = setting.select_options(explainer.option_names)
        explain = partial(xaudit.explain, background=setting.X_train, progress=False, **options)
        explanation, seconds = time_if_applicable(partial(explain, setting.model, X, method))
        if explanation is not None:
            command = (
                f"explain {setting.format_input_arguments(name)} --method {name} "
                f"--background {setting.background_argument}"
            )
            explanations[name] = explanation
            timings[name] = seconds, time_cli(setting, name, command)
    return explanations, timings


def time_metrics(setting, explanations):
    """Return the (Python, CLI) seconds of each applicable metric."""
    timings = {}
    for name, metric in METRICS.items():
        candidates = METHODS_BY_KIND[(metric.explains or ["attribution"])[0]]
        method_name = next((method for method in candidates if method in explanations), None)
        if method_name is None:
            continue
        explanation = explanations[method_name][: setting.get_row_count(name)]
        options = {"train": (setting.X_train, setting.y_train), "y": setting.y[: len(explanation)]}
        if "other" in metric.option_names:
            options["other"] = explanation
        options |= setting.select_options(set(metric.option_names) - {"layer"})
        measure = partial(xaudit.measure, name, explanation, setting.model, **options)
        _, seconds = time_if_applicable(measure)
        if not np.isnan(seconds):
            command = (
                f"audit {setting.format_input_arguments(name)} --methods {method_name} "
                f"--metrics {name} --checks sparsity --no-rosenfeld "
                f"--train train.{setting.file_suffix}"
            )
            timings[name] = seconds, time_cli(setting, method_name, command)
    return timings


def time_subprocesses(setting):
    """Return (NaN, CLI seconds) for each command in a new interpreter."""
    input_arguments = setting.format_input_arguments()
    timings = {}
    for command in [
        f"explain {input_arguments} --row 0 --background {setting.background_argument}",
        "list",
        "--help",
        f"audit {input_arguments} --train train.{setting.file_suffix} --out out",
        "report out",
        "diff out out",
    ]:
        arguments = [sys.executable, "-m", "xaudit", *command.split()]
        run_command = partial(subprocess.run, arguments, check=True, capture_output=True)
        timings[f"xaudit {command.split()[0]}, from its start"] = np.nan, time_call(run_command)[1]
    return timings


def run_sweep(setting):
    """Return a frame of seconds, with one row per method, metric and command."""
    with TemporaryDirectory() as directory, chdir(directory):
        write_input_files(setting)
        explanations, timings = time_methods(setting)
        timings |= time_metrics(setting, explanations)
        timings |= time_subprocesses(setting)
    return pd.DataFrame(timings, index=["Python", "command"]).T


def main():
    warnings.simplefilter("ignore")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    for kind in parser.parse_args().kinds or SETTING_BUILDERS:
        build_setting = SETTING_BUILDERS[kind]
        frames = {label: run_sweep(build_setting(*counts)) for label, counts in ROW_COUNTS.items()}
        table = pd.concat(frames, axis=1)
        table = table.loc[table["large"].max(axis=1).sort_values(ascending=False).index]
        print(kind, table.to_string(float_format="{:.2f}".format, na_rep=""), sep="\n", flush=True)


if __name__ == "__main__":
    main()
