"""An ONNX graph as a callable model."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray
from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.models.onnx.graph import find_graph_outputs
from xaudit.optional import import_optional

_NUMPY_DTYPES = {"float": np.float32, "double": np.float64, "string": object}
_MIN_MULTICLASS_MISMATCHES = 10


def load_onnx(path: Path) -> OnnxModel:
    """Load an ONNX file, with any weights that are stored beside it."""
    return OnnxModel(import_optional("onnx", "files").load(path).SerializeToString())


class OnnxModel:
    """A callable for a graph that has either one input tensor or one input per named column."""

    def __init__(self, serialized_model: bytes) -> None:
        self._serialized_model = serialized_model
        runtime = import_optional("onnxruntime", "files")
        options = runtime.SessionOptions()
        options.log_severity_level = 3  # errors only
        providers = ["CPUExecutionProvider"]
        self._session = runtime.InferenceSession(serialized_model, options, providers)
        graph = import_optional("onnx", "files").load_from_string(serialized_model).graph
        self._outputs = find_graph_outputs(graph, self._session.get_outputs())
        self.classes_ = self._outputs.classes
        self.declared_task = self._outputs.task
        self.has_label_output = self._outputs.label_name is not None
        self._input_specs = specs = self._session.get_inputs()
        self.text_column_indices = [j for j, spec in enumerate(specs) if "string" in spec.type]
        shape = specs[0].shape
        if len(specs) > 1:
            self.feature_names_in_ = [spec.name for spec in specs]
            self.n_features_in_ = len(specs)
        elif len(shape) == 2 and isinstance(shape[1], int):
            self.n_features_in_ = shape[1]
            self.text_column_indices = list(range(shape[1])) if self.text_column_indices else []

    def __reduce__(self) -> tuple[Any, ...]:
        """Rebuild the model on unpickling, because an InferenceSession can't be pickled."""
        return type(self), (self._serialized_model,)

    def __call__(self, X: Any) -> FloatArray:
        """Return scores of shape (row_count, ...), in the order of `classes_`."""
        scores, *labels = self._run_session(X, [self._outputs.score_name, self._outputs.label_name])
        if isinstance(scores[0], dict):
            scores = [[row[label] for label in self.classes_] for row in scores]
        scores = np.asarray(scores)
        if self._outputs.binary_layout == "reversed":
            scores = scores[:, ::-1]
        elif self._outputs.binary_layout == "margin" and scores.size == len(scores):
            scores = np.column_stack([-scores, scores])
        if labels:
            self._check_scores(scores, self._to_class_indices(labels[0]))
        return scores

    def predict_class_indices(self, X: Any) -> IntArray:
        """Return the score column of the class in the label output, of shape (row_count,)."""
        return self._to_class_indices(self._run_session(X, [self._outputs.label_name])[0])

    def _to_class_indices(self, labels: Any) -> IntArray:
        labels = np.ravel(labels)
        return pd.Index(self.classes_).get_indexer(labels) if self.classes_ else labels

    def _check_scores(self, scores: FloatArray, class_indices: IntArray) -> None:
        """Refuse scores that aren't one per class, or that contradict the label of every row.

        Some rows may differ, as with an SVM's calibrated probabilities.
        """
        subject = f"The ONNX outputs {self._outputs.score_name!r} and {self._outputs.label_name!r}"
        expected_shape = (len(class_indices), len(self.classes_) or scores.shape[-1])
        if scores.shape != expected_shape or class_indices.min() < 0:
            raise InputError(
                f"{subject} have shapes {scores.shape} and {class_indices.shape}, for the classes "
                f"{format_list(self.classes_)}. Export one score per class and one label per row."
            )
        is_contradicted = scores[np.arange(len(scores)), class_indices] < scores.max(axis=1)
        has_enough_rows = scores.shape[1] == 2 or len(scores) >= _MIN_MULTICLASS_MISMATCHES
        if has_enough_rows and is_contradicted.all() and np.ptp(class_indices):
            raise InputError(
                f"{subject} disagree: the label has the highest score in none of {len(scores)} "
                "rows. Export the scores in the order of the classes."
            )

    def _run_session(self, X: Any, optional_names: list[str | None]) -> list[Any]:
        """Return the values of the named outputs, skipping each name that is None."""
        output_names = list(filter(None, optional_names))
        if len(self._input_specs) > 1:
            arrays = [column.to_numpy() for _, column in pd.DataFrame(X).items()]
        else:
            arrays = [np.asarray(X)]
        feed = {
            spec.name: _cast_input(array, spec)
            for spec, array in zip(self._input_specs, arrays, strict=True)
        }
        row_count = len(X)
        batch_size = self._input_specs[0].shape[0]
        if not isinstance(batch_size, int) or batch_size == row_count:
            return self._session.run(output_names, feed)
        # The batch size is fixed, so the last batch is padded with the first rows.
        batch_count = math.ceil(row_count / batch_size)
        outputs: list[list[Any]] = [[] for _ in output_names]
        for row_indices in np.resize(np.arange(row_count), (batch_count, batch_size)):
            batch = {name: array[row_indices] for name, array in feed.items()}
            for rows, values in zip(outputs, self._session.run(output_names, batch), strict=True):
                rows.extend(values)
        return [rows[:row_count] for rows in outputs]


def _cast_input(values: np.ndarray, input_spec: Any) -> np.ndarray:
    """Cast an array to the dtype and rank that a graph input declares."""
    type_name = input_spec.type.removeprefix("tensor(").removesuffix(")")
    if type_name == "string":
        values = np.where(pd.isna(values), "", values).astype(str)
    values = values.astype(_NUMPY_DTYPES.get(type_name, type_name))
    return values[:, None] if values.ndim == len(input_spec.shape) - 1 else values
