"""DiCE: as a named method on any model, as a wrapped explainer, and as precomputed results."""

import io
from collections.abc import Callable, Mapping
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.explainers.counterfactuals.dice_estimator import FrameEstimator
from xaudit.explainers.counterfactuals.problem import (
    CounterfactualProblem,
    register_counterfactual_method,
    with_desired_indices,
)
from xaudit.formatting import format_list
from xaudit.optional import import_optional
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import build_unknown_error, check_integer

ALGORITHMS = ("random", "genetic", "kdtree")
DEFAULT_COUNT = 4


@register_counterfactual_method("dice", kinds=("table",), is_external=True)
def explain_dice(
    task: ExplanationTask,
    count: int = DEFAULT_COUNT,
    algorithm: str = "random",
    **problem_options: Any,
) -> Counterfactuals:
    """Run one of DiCE's model-agnostic searches.

    Args:
        task: The rows to explain.
        count: The number of counterfactuals to request per row.
        algorithm: "random", "genetic" or "kdtree".
        **problem_options: The goal and constraints; see `CounterfactualProblem.from_task`.

    Returns:
        DiCE's counterfactuals, with invalid ones marked.
    """
    check_integer("count", count)
    if algorithm not in ALGORITHMS:
        raise build_unknown_error("algorithm", algorithm, ALGORITHMS)
    dice_ml = import_optional("dice_ml", "dice")
    problem = CounterfactualProblem.from_task(task, **problem_options)
    estimator = FrameEstimator(problem)
    complete_inputs = _select_complete_rows(task.background.inputs)
    if not len(complete_inputs):
        raise InputError(
            f"All {len(task.background)} rows of background have missing values, but DiCE needs a "
            "complete row. Use 'counterfactual'."
        )
    # DiCE rejects a category that its data lacks, and requires an outcome column that it ignores.
    known_inputs = np.concatenate([complete_inputs, _select_complete_rows(problem.inputs)])
    data = dice_ml.Data(
        dataframe=estimator.build_frame(known_inputs).assign(outcome=0),
        continuous_features=estimator.column_names[~estimator.is_category].tolist(),
        outcome_name="outcome",
    )
    model_type = "regressor" if task.output_spec.is_regression else "classifier"
    model = dice_ml.Model(estimator, backend="sklearn", model_type=model_type)
    explainer = dice_ml.Dice(data, model, algorithm)

    def explain_row(row_index: int) -> FloatArray | None:
        row = problem.inputs[row_index]
        ranges = estimator.build_ranges(row)
        if not ranges:
            return None
        options = {"total_CFs": count, "features_to_vary": list(ranges), "permitted_range": ranges}
        if (probability := problem.goal.probability) is not None:
            # DiCE's threshold applies to the probability of the second class.
            is_first_class = problem.desired_indices[row_index] == 0
            options["stopping_threshold"] = 1 - probability if is_first_class else probability
        query = estimator.build_frame(row[None])
        frame = _generate_counterfactuals(explainer, query, problem, row_index, options)
        return None if frame is None else estimator.read_frame(frame)

    return _explain_complete_rows(problem, explain_row)


def run_explainer(
    explainer: Any, task: ExplanationTask, options: Mapping[str, Any]
) -> Counterfactuals:
    """Run a user's DiCE explainer.

    Args:
        explainer: A `dice_ml.Dice`.
        task: The rows to explain.
        options: Arguments of `generate_counterfactuals`, which also give the goal and constraints.

    Returns:
        DiCE's counterfactuals, with invalid ones marked.
    """
    codec = _require_table_codec(task)
    desired_index = options.get("desired_class")
    if isinstance(desired_index, int):
        task = with_desired_indices(task, np.full(len(task.inputs), desired_index))
    mutable = options.get("features_to_vary", "all")
    immutable = [name for name in codec.column_names if mutable != "all" and name not in mutable]
    permitted = {
        name: values
        for name, values in (options.get("permitted_range") or {}).items()
        if name not in immutable
    }
    dice_categories = explainer.data_interface.categorical_feature_names
    category_names = {column.name for column in codec.columns if column.kind == "category"}
    problem = CounterfactualProblem.from_task(
        task,
        between=options.get("desired_range"),
        immutable=immutable,
        ranges={name: bounds for name, bounds in permitted.items() if name not in dice_categories},
        categories={name: levels for name, levels in permitted.items() if name in category_names},
    )
    queries = _build_queries(task, codec, explainer.data_interface.feature_names)
    options = {"total_CFs": DEFAULT_COUNT, **options}

    def explain_row(row_index: int) -> FloatArray | None:
        query = queries.iloc[[row_index]]
        frame = _generate_counterfactuals(explainer, query, problem, row_index, options)
        return _encode_counterfactuals(frame, codec)

    return _explain_complete_rows(problem, explain_row)


def convert_result(result: Any, task: ExplanationTask) -> Counterfactuals:
    """Convert precomputed DiCE results.

    Args:
        result: A `CounterfactualExplanations`, or a list of them, for the task's rows in order.
        task: The rows that were explained.

    Returns:
        DiCE's counterfactuals, with invalid ones marked.
    """
    batches = result if isinstance(result, list | tuple) else [result]
    examples = [example for batch in batches for example in batch.cf_examples_list]
    codec = _require_table_codec(task)
    if len(examples) != len(task.inputs):
        raise InputError(
            f"There are {len(examples)} DiCE results, but X has {len(task.inputs)} rows. Pass one "
            "result per row of X."
        )
    if not task.output_spec.is_regression:
        # DiCE reports a class as its label or as its index, depending on the algorithm.
        labels = task.output_spec.model_classes.tolist()
        outcomes = [example.new_outcome for example in examples]
        indices = [labels.index(value) if value in labels else int(value) for value in outcomes]
        task = with_desired_indices(task, np.array(indices))
    query_frame = pd.concat([example.test_instance_df for example in examples])
    queries = codec.encode(query_frame, "DiCE's query")
    if queries.shape != task.inputs.shape or not np.allclose(queries, task.inputs):
        raise InputError(
            "DiCE's results are for other rows than X. Pass its query instances as X, in order."
        )
    problem = CounterfactualProblem.from_task(task, between=examples[0].desired_range)
    return problem.build_unfiltered_explanation(
        [_encode_counterfactuals(_get_counterfactual_frame(example), codec) for example in examples]
    )


def _select_complete_rows(inputs: FloatArray) -> FloatArray:
    """Return the rows whose values are all finite."""
    return inputs[np.isfinite(inputs).all(axis=1)]


def _explain_complete_rows(
    problem: CounterfactualProblem, explain_row: Callable[[int], FloatArray | None]
) -> Counterfactuals:
    """Explain each row, but give no result for one with missing values, which DiCE rejects."""
    has_missing = np.isnan(problem.inputs).any(axis=1)
    return problem.explain_each_row(
        lambda row_index: None if has_missing[row_index] else explain_row(row_index)
    )


def _generate_counterfactuals(
    explainer: Any,
    query: pd.DataFrame,
    problem: CounterfactualProblem,
    row_index: int,
    options: Mapping[str, Any],
) -> pd.DataFrame | None:
    """Call DiCE on one row, and return its counterfactuals, or None if it finds none."""
    from raiutils.exceptions import UserConfigValidationException

    goal_options: dict[str, Any] = {"desired_class": int(problem.desired_indices[row_index])}
    if problem.goal.between is not None:
        goal_options = {"desired_range": list(problem.goal.between)}
    try:
        # DiCE prints a progress bar for each call.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            result = explainer.generate_counterfactuals(query, **{**options, **goal_options})
    except UserConfigValidationException as error:
        if str(error).startswith("No counterfactuals found"):
            return None
        raise InputError(f"DiCE rejected its options: {error}") from error
    return _get_counterfactual_frame(result.cf_examples_list[0])


def _get_counterfactual_frame(example: Any) -> pd.DataFrame | None:
    """Return the counterfactuals that DiCE displays for one row, or None if there are none."""
    sparse_frame = example.final_cfs_df_sparse
    frame = example.final_cfs_df if sparse_frame is None else sparse_frame
    return frame if frame is not None and len(frame) else None


def _require_table_codec(task: ExplanationTask) -> TableCodec:
    """Return the task's codec, or raise an `InputError` if the data isn't a table."""
    if not isinstance(task.codec, TableCodec):
        raise InputError(f"DiCE explains tables, but X is {task.codec.kind} data. Pass a table.")
    return task.codec


def _build_queries(task: ExplanationTask, codec: TableCodec, names: list[Any]) -> pd.DataFrame:
    """Return the task's rows as a frame with DiCE's columns, `names`, in that order."""
    data = codec.decode(task.inputs)
    if not isinstance(data, pd.DataFrame) or set(names) != set(codec.column_names):
        raise InputError(
            f"X is a {type(data).__name__} with columns {format_list(codec.column_names)}. Pass a "
            f"pandas frame with the columns of DiCE's data: {format_list(names)}."
        )
    return data[names]


def _encode_counterfactuals(frame: pd.DataFrame | None, codec: TableCodec) -> FloatArray | None:
    """Encode DiCE's counterfactuals, if any, to shape (count, column_count)."""
    return None if frame is None else codec.encode(frame, "DiCE's result")
