"""The `xaudit explain` command."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd

import xaudit
from xaudit.arrays import IntArray, select_rows
from xaudit.cli.inputs import build_explainer, load_inputs
from xaudit.cli.options import ExplainOptions, split_names
from xaudit.cli.results import write_csv
from xaudit.cli.terminal import print_json, print_text
from xaudit.errors import InputError
from xaudit.loaders.datasets import DataSource
from xaudit.loaders.models import infer_schema
from xaudit.results.explanation import Explanation
from xaudit.results.global_explanations import LossShares
from xaudit.serialization.archive import check_output_directory
from xaudit.serialization.atomic import open_atomic
from xaudit.validation import build_unknown_error

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_MAX_PLOTTED_ROWS = 6


def run_explain(options: ExplainOptions) -> None:
    """Load the inputs, explain the selected rows, and save, plot and print the explanation."""
    output_directory = options.out
    plot_path = options.plot
    if output_directory is not None:
        check_output_directory(output_directory, "explanation")
    if plot_path is not None and plot_path.suffix.lower() not in _PLOT_SUFFIXES:
        raise build_unknown_error("file suffix for --plot", plot_path.suffix, _PLOT_SUFFIXES)
    with redirect_stdout(sys.stderr):  # output from the model must not corrupt the JSON
        explanation, row_indices = _explain_rows(options)
    saved = explanation if options.rows else explanation.omit_training_rows()
    if output_directory is not None:
        saved.save(output_directory)
        write_csv(_build_value_table(saved, row_indices), output_directory / "values.csv")
        if saved.interaction_values is not None:
            write_csv(_build_pair_table(saved, row_indices), output_directory / "interactions.csv")
        if (summary := _build_summary_table(saved, row_indices)) is not None:
            write_csv(summary, output_directory / "summary.csv")
    if plot_path is not None:
        _save_plot(saved, row_indices[:_MAX_PLOTTED_ROWS].tolist(), plot_path)
    if saved is not explanation and (output_directory or plot_path):
        print_text("Background rows were left out of the files. --rows keeps them.", stderr=True)
    if options.json:
        print_json(
            {
                "method": explanation.method,
                "kind": explanation.kind,
                "meaning": explanation.meaning,
                "task": explanation.task,
                "output": explanation.output,
                "scale_name": explanation.scale_name,
                "reference": explanation.reference,
                "target": explanation.target,
                "prediction": explanation.prediction,
                "base_values": explanation.base_values,
                "rows": row_indices,
                "features": explanation.feature_names,
                "values": explanation.flat,
                "interaction_values": explanation.interaction_values,
                "words": explanation.words,
                "summary": _build_summary_table(explanation, row_indices),
            }
        )
    elif options.row:
        print_text(explanation.describe(range(len(row_indices)), row_indices))
    else:
        print_text(explanation)


def _explain_rows(options: ExplainOptions) -> tuple[Explanation, IntArray]:
    """Return the explanation, and the indices of its rows in the data file."""
    inputs = load_inputs(options, {"data": DataSource(options.data, options.label)})
    X = inputs.datasets["data"].X
    explainer = build_explainer(options.method, options)
    explainer = explainer.with_default_labels(X, inputs.datasets["data"].y)
    arguments = inputs.shared_arguments
    row_indices: IntArray = np.arange(len(X))
    if options.row:
        row_indices = _parse_row_indices(options.row, len(X))
        if isinstance(arguments["target"], np.ndarray):
            arguments = arguments | {"target": arguments["target"][row_indices]}
        # The background is the whole file, so that values don't depend on the selection of rows.
        needs_background = not (explainer.uses_baseline or infer_schema(inputs.model).is_generative)
        if arguments["background"] is None and needs_background:
            arguments = arguments | {"background": X}
    explanation = xaudit.explain(inputs.model, select_rows(X, row_indices), explainer, **arguments)
    return explanation, row_indices


def _parse_row_indices(values: list[str], row_count: int) -> IntArray:
    tokens = split_names(values)
    if not all(token.isdecimal() and int(token) < row_count for token in tokens):
        raise InputError(
            f"--row must be integers from 0 to {row_count - 1}, not {','.join(values)}."
        )
    return np.array(tokens, dtype=int)


def _save_plot(explanation: Explanation, row_labels: list[int], path: Path) -> None:
    """Plot any interactions, or else the first `len(row_labels)` rows."""
    from matplotlib.figure import Figure

    from xaudit.report.interaction_plot import draw_interactions
    from xaudit.report.loss_plot import plot_loss_shares
    from xaudit.report.plots import draw_panels

    if isinstance(explanation, LossShares):
        figure = plot_loss_shares(explanation)
    elif explanation.interaction_values is not None:
        figure = draw_interactions(Figure, explanation)
    else:
        panels = {explanation.method: explanation}
        figure = draw_panels(Figure(), panels, range(len(row_labels)), row_labels=row_labels)
    with open_atomic(path) as stream:
        figure.savefig(stream, format=path.suffix[1:], dpi=150)


def _build_summary_table(explanation: Explanation, row_indices: IntArray) -> pd.DataFrame | None:
    """Build a table with one row per counterfactual, concept or loss share, or else None."""
    table = getattr(explanation, "summary", None)
    if table is None:
        return None
    return _map_row_column(table, row_indices) if "row" in table else table.reset_index()


def _build_value_table(explanation: Explanation, row_indices: IntArray) -> pd.DataFrame:
    """Build a table with one row per explained row, or for text one row per word."""
    table = explanation.to_frame()
    if explanation.words is not None:
        return _map_row_column(table, row_indices)
    return table.set_axis(row_indices).reset_index(names="row", allow_duplicates=True)


def _build_pair_table(explanation: Explanation, row_indices: IntArray) -> pd.DataFrame:
    """Build a table with one row for each nonzero entry of the interaction values."""
    matrices = explanation.interaction_values
    assert matrices is not None
    rows, features, partners = np.nonzero(matrices)
    names = np.fromiter(explanation.feature_names, object)
    columns = {"row": row_indices[rows], "feature": names[features], "partner": names[partners]}
    return pd.DataFrame(columns | {"value": matrices[rows, features, partners]})


def _map_row_column(table: pd.DataFrame, row_indices: IntArray) -> pd.DataFrame:
    """Convert the `row` column from indices in the explanation to indices in the data file."""
    return table.assign(row=row_indices[table.row.to_numpy(int)])
