"""alibi's `AnchorTabular`, with its anchors converted to rules."""

import re
from collections.abc import Collection, Mapping
from copy import copy
from itertools import pairwise
from typing import Any, cast

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.table.codec import TableCodec
from xaudit.data.table.formatting import format_condition
from xaudit.errors import InputError
from xaudit.explainers.registry import register_explainer
from xaudit.optional import import_optional
from xaudit.random_state import fork_global_rng
from xaudit.results.rules import Condition, Rules
from xaudit.tasks.task import ExplanationTask

NUMBER_PATTERN = r"(-?\d+\.\d+)"
INTERVAL_PATTERN = re.compile(
    rf"(?:{NUMBER_PATTERN} < )?.* <= {NUMBER_PATTERN}|.* > {NUMBER_PATTERN}", re.DOTALL
)


@register_explainer("anchors", kinds=("table",), is_external=True)
def explain_anchors(task: ExplanationTask, precision: float = 0.95) -> Rules:
    """Find a rule for each row under which the predicted class rarely changes.

    Args:
        task: The rows to explain, with a classifier.
        precision: The minimum share of perturbed rows within a rule that keep the class.

    Returns:
        One rule per row.
    """
    explainers = import_optional("alibi.explainers", "alibi")
    model = task.model
    is_category = cast(TableCodec, task.codec).is_category
    model.output_spec.check_single_target("An anchor")
    if model.output_spec.is_regression:
        raise InputError(
            "Anchors explain a predicted class, but the model is a regression. Use another method."
        )
    if not 0 < precision <= 1:
        raise InputError(f"precision must be above 0 and at most 1, not {precision!r}.")
    # alibi doesn't support missing values. They are replaced by a sentinel below all numbers, or
    # by code 0 in a category column, whose other codes are shifted by one.
    all_inputs = np.concatenate([task.background.inputs, task.inputs])
    minimums = np.nan_to_num(np.fmin.reduce(all_inputs, axis=0))
    has_missing = np.isnan(all_inputs).any(axis=0)
    is_shifted = is_category & has_missing
    numeric_sentinels = np.where(has_missing, minimums - np.abs(minimums) - 1, np.nan)
    sentinels = np.where(is_shifted, 0, numeric_sentinels)

    def replace_missing(inputs: FloatArray) -> FloatArray:
        return np.where(np.isnan(inputs), sentinels, inputs + is_shifted)

    def predict_class_indices(values: FloatArray) -> IntArray:
        inputs = np.where(values <= sentinels, np.nan, values - is_shifted)
        return model.predict_class_indices(inputs, model.predict(inputs))

    max_values = replace_missing(all_inputs).max(axis=0)
    levels = {
        index: [str(code) for code in range(int(max_values[index]) + 1)]
        for index in np.flatnonzero(is_category).tolist()
    }
    names = [f"c{index}" for index in range(len(is_category))]
    explainer = explainers.AnchorTabular(
        predict_class_indices, names, levels, dtype=float, seed=task.seed
    )
    explainer.fit(replace_missing(task.background.inputs))
    results = _explain_rows(
        explainer, replace_missing(task.inputs), {"threshold": precision}, task.seed
    )
    return convert_anchors(results, task, levels)


def run_anchor_explainer(
    explainer: Any, task: ExplanationTask, options: Mapping[str, Any]
) -> Rules:
    """Run a user's fitted `AnchorTabular`, with `options` as the arguments of its `explain`."""
    if explainer.ohe:
        raise InputError(
            "AnchorTabular has ohe=True, but only category codes are supported. Build it with "
            "ohe=False."
        )
    results = _explain_rows(explainer, task.inputs, options, task.seed)
    return convert_anchors(results, task, explainer.categorical_features)


def convert_anchors(
    results: list[Any], task: ExplanationTask, category_indices: Collection[int] = ()
) -> Rules:
    """Parse alibi's anchors.

    Args:
        results: One alibi `Explanation` per row.
        task: The rows that were explained.
        category_indices: The columns whose conditions are equalities.

    Returns:
        One rule per row.
    """
    if len(results) != len(task.inputs):
        raise InputError(
            f"There are {len(results)} anchors, but X has {len(task.inputs)} rows. Pass one anchor "
            "per row of X."
        )
    column_names = cast(TableCodec, task.codec).column_names
    rules = []
    for row, result in zip(task.inputs, results, strict=True):
        conditions: list[Condition] = []
        for index, text in zip(result.data["raw"]["feature"], result.data["anchor"], strict=True):
            match = INTERVAL_PATTERN.fullmatch(text)
            if index in category_indices or np.isnan(row[index]) or not match:
                conditions.append((column_names[index], None, None))
            else:
                low = float(match[1] or match[3] or "-inf")
                high = float(match[2] or "inf")
                conditions.append((column_names[index], low, high))
        rules.append(tuple(conditions))
    return build_rules(task, rules, [float(result.data["precision"]) for result in results])


def build_rules(
    task: ExplanationTask, rules: list[tuple[Condition, ...]], claimed_precisions: list[float]
) -> Rules:
    """Build the explanation of a table's predicted classes from one rule per row.

    Args:
        task: The rows that were explained.
        rules: Each row's conditions.
        claimed_precisions: Each rule's precision, as its method reports it.

    Returns:
        The rules. A feature's value is 1 where it has a condition, else 0.
    """
    codec = cast(TableCodec, task.codec)
    values = np.zeros((len(rules), task.feature_count))
    descriptions = []
    for row_index, rule in enumerate(rules):
        indices = [codec.column_names.index(name) for name, _, _ in rule]
        values[row_index, codec.feature_mask.feature_ids[indices]] = 1
        clauses = [
            format_condition(codec.columns[index], task.inputs[row_index, index], low, high)
            for index, (_, low, high) in zip(indices, rule, strict=True)
        ]
        descriptions.append(" and ".join(clauses) or "always")
    is_other_class = task.with_target(None).output_indices != task.output_indices
    if task.has_explicit_target and is_other_class.any():
        raise InputError(
            f"target differs from the predicted class in row {is_other_class.argmax()}, but a rule "
            "explains the predicted class. Omit target=."
        )
    return Rules(
        **vars(task.build_explanation(values, "importance")),
        conditions=tuple(rules),
        rules=tuple(descriptions),
        claimed_precision=np.array(claimed_precisions),
    )


def _explain_rows(
    explainer: Any, inputs: FloatArray, options: Mapping[str, Any], seed: int
) -> list[Any]:
    """Explain with a clone that prints exact thresholds; alibi's text has only two decimals."""
    clone = copy(explainer)
    clone.feature_values = dict(explainer.feature_values)
    for index, discretize in explainer.samplers[0].disc.lambdas.items():
        edges = [np.format_float_positional(edge, trim="0") for edge in discretize.keywords["qts"]]
        inner_bins = [f"{low} < x <= {high}" for low, high in pairwise(edges)]
        clone.feature_values[index] = [f"x <= {edges[0]}", *inner_bins, f"x > {edges[-1]}"]
    results = []
    for row in inputs:
        with fork_global_rng(seed):  # a row's draws don't depend on earlier rows
            results.append(clone.explain(row.copy(), **options))
    return results
