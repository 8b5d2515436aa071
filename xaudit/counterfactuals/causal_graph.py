"""A structural causal model over a table's columns, with additive noise."""

from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray, is_different, to_numpy
from xaudit.data.background import Background
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.validation import build_unknown_error

type Equation = Callable[[FloatArray], Any]  # (row_count, column_count) -> (row_count,)


class StructuralCausalModel:
    """Models each effect as a function of its causes, plus noise.

    Args:
        background: The table that equations are fitted on.
        is_integer: Whether each column holds integers, of shape (column_count,).
        graph: Maps each effect's column name to the names of its causes.
        equations: Maps effects to a dict with a coefficient per cause, a function of a frame of
            the causes, or a regressor to fit. An omitted equation is fitted as linear.
    """

    def __init__(
        self, background: Background, is_integer: BoolArray, graph: Any, equations: Any = None
    ) -> None:
        if not isinstance(background.codec, TableCodec):
            raise InputError(
                f"graph names table columns, but X is {background.codec.kind} data. Omit graph=."
            )
        if not isinstance(graph, Mapping):
            raise InputError(f"graph is {graph!r}, not a dict. Pass graph={{effect: [causes]}}.")
        if not isinstance(equations or {}, Mapping):
            raise InputError(
                f"equations is {equations!r}, not a dict. Pass equations={{effect: equation}}."
            )
        self._codec = background.codec
        self._training_inputs = background.inputs
        self._is_integer = is_integer
        self._causes = self._parse_graph(graph)
        user_equations = {
            self.get_column_index(effect): equation
            for effect, equation in (equations or {}).items()
        }
        if root_indices := user_equations.keys() - self._causes.keys():
            names = format_list([self._codec.column_names[index] for index in root_indices])
            raise InputError(
                f"equations has an entry for {names}, which has no causes in graph. Add them to "
                "graph=."
            )
        self._equations = {
            effect: self._build_equation(effect, user_equations.get(effect))
            for effect in self._causes
        }

    def get_column_index(self, name: Any) -> int:
        """Return the index of the column `name`, or raise an `InputError`."""
        if name not in self._codec.column_names:
            raise build_unknown_error("column", name, self._codec.user_element_names)
        return self._codec.column_names.index(name)

    def intervene(
        self, inputs: FloatArray, interventions: FloatArray, is_intervened: BoolArray
    ) -> FloatArray:
        """Apply interventions and propagate them to their effects.

        Args:
            inputs: Factual rows, of shape (row_count, column_count).
            interventions: The values to set, of the same shape.
            is_intervened: Which elements to set, of the same shape.

        Returns:
            Counterfactual rows, of the same shape.
        """
        results = np.where(is_intervened, interventions, inputs)
        for effect in self._causes:
            is_included = ~is_intervened[:, effect]
            row_indices, values = self._predict_effect(effect, inputs, results, is_included)
            results[row_indices, effect] = values
        return results

    def compute_residuals(self, inputs: FloatArray, candidates: FloatArray) -> FloatArray:
        """Measure how far each effect is from the value that its changed causes imply.

        Args:
            inputs: Factual rows, of shape (row_count, column_count).
            candidates: One counterfactual per row, of the same shape.

        Returns:
            Absolute residuals of the same shape; zero where no cause changed.
        """
        residuals = np.zeros(candidates.shape)
        for effect in self._causes:
            row_indices, expected = self._predict_effect(effect, inputs, candidates)
            errors = np.abs(candidates[row_indices, effect] - expected)
            residuals[row_indices, effect] = np.nan_to_num(errors, nan=np.inf)
        return residuals

    def _parse_graph(self, graph: Mapping[Any, Any]) -> dict[int, list[int]]:
        """Map each effect's column index to those of its causes, in topological order."""
        causes = {
            self.get_column_index(effect): [
                self.get_column_index(name)
                for name in ([names] if isinstance(names, str) else names)
            ]
            for effect, names in graph.items()
        }
        try:
            order = list(TopologicalSorter(causes).static_order())
        except CycleError as error:
            cycle = " → ".join(str(self._codec.column_names[index]) for index in error.args[1])
            raise InputError(
                f"graph must be acyclic, but has a cycle: {cycle}. Remove one of its edges."
            ) from None
        return {effect: causes[effect] for effect in order if causes.get(effect)}

    def _predict_effect(
        self,
        effect: int,
        inputs: FloatArray,
        candidates: FloatArray,
        is_included: BoolArray | bool = True,
    ) -> tuple[IntArray, FloatArray]:
        """Return the indices of the rows whose causes changed, and the effect with their noise."""
        causes = self._causes[effect]
        is_changed = is_different(inputs[:, causes], candidates[:, causes]).any(axis=1)
        row_indices = np.flatnonzero(is_included & is_changed & np.isfinite(inputs[:, effect]))
        if not len(row_indices):
            return row_indices, np.empty(0)
        batch = np.concatenate([candidates[row_indices], inputs[row_indices]])
        predictions = to_numpy(self._equations[effect](batch))
        is_numeric = predictions.dtype.kind in "iufb"
        if predictions.size != len(batch) or not is_numeric or not np.isfinite(predictions).all():
            raise InputError(
                f"The equation of {self._codec.column_names[effect]!r} returned "
                f"{np.array2string(predictions.ravel(), threshold=6)}, of shape "
                f"{predictions.shape}, for {len(batch)} rows. Return one finite number per row."
            )
        after, before = predictions.astype(float).reshape(2, -1)
        values = inputs[row_indices, effect] + (after - before)
        return row_indices, values.round() if self._is_integer[effect] else values

    def _build_equation(self, effect: int, equation: Any) -> Equation:
        """Convert an entry of `equations`, or None, to a function of encoded rows."""
        from sklearn.base import clone
        from sklearn.linear_model import LinearRegression

        column = self._codec.columns[effect]
        causes = self._causes[effect]
        if column.kind != "number":
            raise InputError(
                f"graph has the {column.kind} column {column.name!r} as an effect, but an effect "
                "must be a number column. Remove its causes from graph."
            )
        if isinstance(equation, Mapping):
            indices = [self.get_column_index(name) for name in equation]
            coefficients = list(equation.values())
            is_numeric = all(isinstance(coefficient, Real) for coefficient in coefficients)
            has_category = self._codec.is_category[indices].any()
            if set(indices) != set(causes) or has_category or not is_numeric:
                cause_names = format_list(self._codec.column_names[index] for index in causes)
                raise InputError(
                    f"The equation of {column.name!r} is {equation!r}, but must have a numeric "
                    f"coefficient for each of its causes ({cause_names}), none of them a category "
                    "column. Otherwise pass a function."
                )
            return lambda inputs: np.nan_to_num(inputs[:, indices]) @ coefficients
        if equation is None or hasattr(equation, "fit"):
            regressor = LinearRegression() if equation is None else clone(equation)
            return self._fit_equation(effect, regressor)
        if not callable(equation):
            raise InputError(
                f"The equation of {column.name!r} must be a dict of coefficients, a function of "
                f"its causes or a regressor, not {equation!r}."
            )
        columns = {index: self._codec.columns[index] for index in causes}

        def call_equation(inputs: FloatArray) -> Any:
            data = {cause.name: cause.decode(inputs[:, index]) for index, cause in columns.items()}
            return equation(pd.DataFrame(data))

        return call_equation

    def _fit_equation(self, effect: int, regressor: Any) -> Equation:
        """Fit `regressor` on the background rows that have the effect and all its causes."""
        causes = self._causes[effect]
        is_complete = np.isfinite(self._training_inputs[:, [effect, *causes]]).all(axis=1)
        complete_inputs = self._training_inputs[is_complete]
        levels = {
            cause: np.unique(complete_inputs[:, cause])
            for cause in causes
            if self._codec.is_category[cause]
        }
        min_rows = len(causes) + 2
        if len(complete_inputs) < min_rows:
            raise InputError(
                f"background has {len(complete_inputs)} complete rows, but fitting the equation "
                f"of {self._codec.column_names[effect]!r} needs at least {min_rows}. Pass more "
                "rows, or equations=."
            )
        mean = complete_inputs.mean(axis=0)

        def build_design_matrix(inputs: FloatArray) -> FloatArray:
            imputed = np.where(np.isfinite(inputs), inputs, mean)
            blocks = [
                inputs[:, [cause]] == levels[cause] if cause in levels else imputed[:, cause]
                for cause in causes
            ]
            return np.column_stack(blocks).astype(float)

        if regressor.get_params().get("random_state", 0) is None:
            regressor.set_params(random_state=0)
        regressor.fit(build_design_matrix(complete_inputs), complete_inputs[:, effect])
        return lambda inputs: regressor.predict(build_design_matrix(inputs))
