"""A threshold model, with constructed counterfactuals and rules whose scores are known."""

import numpy as np
import pandas as pd

from xaudit.explainers.counterfactuals import anchor_adapter
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem
from xaudit.tasks.builder import build_task
from xaudit.tasks.finalize import finalize_explanation

# Both numeric columns have a median absolute deviation of 25.
GRID = pd.DataFrame({"a": np.arange(101.0), "b": np.arange(101) * 37 % 101.0, "c": "x"})
GRID.loc[::2, "c"] = "y"


def predict_threshold(X):
    return np.eye(2)[np.asarray(X.a > 50, dtype=int)]


def build_counterfactuals(inputs, candidates_by_row, **constraints):
    """Return the candidates as an adapter would report them."""
    task = build_task(predict_threshold, inputs, background=GRID, target=1)
    encoded = [task.codec.encode(table) if len(table) else None for table in candidates_by_row]
    problem = CounterfactualProblem.from_task(task, **constraints)
    return finalize_explanation(task, problem.build_unfiltered_explanation(encoded), inputs)


def build_rules(inputs, *conditions):
    """Return the same rule for every row, with a claimed precision of 0.95."""
    task = build_task(predict_threshold, inputs, background=GRID)
    rules = anchor_adapter.build_rules(task, [conditions] * len(inputs), [0.95] * len(inputs))
    return finalize_explanation(task, rules, inputs)
