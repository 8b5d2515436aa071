"""Views of an explanation of several inputs as explanations of one data kind each."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import to_numpy
from xaudit.results.explanation import Explanation


def split_inputs(explanations: Mapping[str, Explanation]) -> dict[str, Explanation]:
    """Replace each explanation of several inputs by one of each image or series, and one table.

    Args:
        explanations: Explanations by panel title. Those of one input are unchanged.

    Returns:
        Explanations by panel title, which also names the inputs.
    """
    views = {}
    for label, explanation in explanations.items():
        if not _is_composite(explanation):
            views[label] = explanation
            continue
        table_names = []
        for name, description in explanation.layout["inputs"].items():
            if description["data_kind"] == "table":
                table_names.append(name)
            else:
                views[f"{label}: {_format_input_names([name])}"] = _select_grid(explanation, name)
        if table_names:
            title = f"{label}: {_format_input_names(table_names)}"
            views[title] = _join_as_table(explanation, table_names)
    return views


def merge_inputs(explanation: Explanation) -> Explanation:
    """Convert several inputs to a table of their columns, and of each image or series in total."""
    if not _is_composite(explanation):
        return explanation
    return _join_as_table(explanation, list(explanation.layout["inputs"]))


def _is_composite(explanation: Explanation) -> bool:
    has_inputs = explanation.has_input_features and explanation.data is not None
    return explanation.data_kind == "composite" and has_inputs


def _format_input_names(names: list[Any]) -> str:
    return ", ".join(name if isinstance(name, str) else f"input {name}" for name in names)


def _select_grid(explanation: Explanation, name: Any) -> Explanation:
    description = explanation.layout["inputs"][name]
    data_kind = description["data_kind"]
    view = replace(explanation, data_kind=data_kind, layout=description["layout"], error=None)
    values = replace(view, data=explanation.input_values[name]).signal  # channels first
    values = values if data_kind == "series" else values.sum(axis=1)
    names = tuple(range(values[0].size))
    return replace(view, values=values, feature_names=names, data=explanation.data[name])


def _join_as_table(explanation: Explanation, names: list[Any]) -> Explanation:
    values = {}
    columns = {}
    for name in names:
        description = explanation.layout["inputs"][name]
        feature_ids = description["feature_ids"].ravel()
        if description["data_kind"] != "table":
            values[_format_input_names([name])] = explanation.flat[:, np.unique(feature_ids)].sum(1)
            continue
        table = to_numpy(explanation.data[name]).reshape(len(explanation), -1)
        for feature_id, column_index, column_count in zip(
            *np.unique(feature_ids, return_index=True, return_counts=True), strict=True
        ):
            feature_name = explanation.feature_names[feature_id]
            values[feature_name] = explanation.flat[:, feature_id]
            if column_count == 1:
                columns[feature_name] = table[:, column_index]
    return replace(
        explanation,
        values=np.column_stack(list(values.values())),
        feature_names=tuple(values),
        error=None,
        data=pd.DataFrame(columns, index=range(len(explanation))).infer_objects(),
        data_kind="table",
        layout={},
    )
