"""Any model as the estimator of a data frame that DiCE's searches require."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.errors import InputError
from xaudit.explainers.counterfactuals.problem import CounterfactualProblem


class FrameEstimator:
    """Presents a model as an estimator of a frame whose categories are codes as strings.

    A set of dummy columns is one categorical column, at the position of its first dummy.

    Attributes:
        column_names: The frame's column names.
        is_category: Whether each of the frame's columns is categorical.
    """

    def __init__(self, problem: CounterfactualProblem) -> None:
        problem.task.output_spec.check_single_target("DiCE")
        self._goal = problem.goal
        self._constraints = problem.constraints
        self._blocks = {block.column_indices[0]: block for block in self._constraints.dummy_blocks}
        is_category = problem.distance.is_category.copy()
        self._is_in_frame = np.ones(len(is_category), dtype=bool)
        for index, block in self._blocks.items():
            is_category[index] = True
            self._is_in_frame[block.column_indices[1:]] = False
        self._column_indices = np.flatnonzero(self._is_in_frame).tolist()
        self._is_integer = problem.constraints.is_integer[self._is_in_frame]
        self.is_category = is_category[self._is_in_frame]
        self.column_names = np.array([f"c{index}" for index in self._column_indices], dtype=object)
        if problem.goal.between is None:
            model = problem.goal.model
            if "probability" not in model.output_spec.available_scales:
                raise InputError(
                    "DiCE needs probabilities, but the model returns only raw scores. Use "
                    "'counterfactual'."
                )
            self._goal = replace(problem.goal, model=model.with_scale("probability"))

    def build_frame(self, inputs: FloatArray) -> pd.DataFrame:
        """Convert encoded (row_count, column_count) rows to the frame that DiCE receives."""
        values = inputs.copy()
        for index, block in self._blocks.items():
            values[:, index] = block.compute_levels(inputs)
        values = values[:, self._is_in_frame]
        is_integer = self.is_category | (self._is_integer & ~(values % 1).any(axis=0))
        category_names = self.column_names[self.is_category]
        return (
            pd.DataFrame(values, columns=self.column_names)
            .astype(dict.fromkeys(self.column_names[is_integer], "int64"))
            .astype(dict.fromkeys(category_names, str))
            .astype(dict.fromkeys(category_names, object))
        )

    def read_frame(self, frame: pd.DataFrame) -> FloatArray:
        """Convert DiCE's frame to encoded rows of shape (row_count, column_count)."""
        inputs = np.zeros((len(frame), len(self._is_in_frame)))
        inputs[:, self._is_in_frame] = frame[self.column_names].to_numpy().astype(float)
        for index, block in self._blocks.items():
            levels = inputs[:, [index]]
            inputs[:, block.column_indices] = levels == np.arange(len(block.column_indices))
        return inputs

    def build_ranges(self, row: FloatArray) -> dict[str, list[Any]]:
        """Return DiCE's `permitted_range` for a (column_count,) row; empty if none exists."""
        constraints = self._constraints
        low, high = constraints.compute_bounds(row)
        ranges = {}
        for index, name in zip(self._column_indices, self.column_names, strict=True):
            if index in self._blocks:
                indices = self._blocks[index].column_indices
                patterns = self._blocks[index].patterns
                is_allowed = ((patterns >= low[indices]) & (patterns <= high[indices])).all(axis=1)
                if not is_allowed.any():
                    return {}
                if not constraints.is_immutable[indices].all():
                    ranges[name] = np.flatnonzero(is_allowed).astype(str).tolist()
            elif constraints.is_immutable[index]:
                continue
            elif index in constraints.levels:
                ranges[name] = constraints.levels[index].astype(int).astype(str).tolist()
            elif low[index] > high[index]:
                return {}
            else:
                ranges[name] = [low[index], high[index]]
        return ranges

    def predict_proba(self, frame: pd.DataFrame) -> FloatArray:
        """Return outputs of shape (row_count, output_count)."""
        return self._goal.center_outputs(self._goal.predict(self.read_frame(frame)))

    def predict(self, frame: pd.DataFrame) -> np.ndarray:
        """Return each row's class index, or a regression's output."""
        outputs = self.predict_proba(frame)
        return outputs.argmax(axis=1) if self._goal.between is None else outputs[:, 0]
