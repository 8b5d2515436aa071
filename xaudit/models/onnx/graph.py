"""Reading from an ONNX graph which outputs are its scores and its label, and what they mean."""

from dataclasses import dataclass
from typing import Any, Literal

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.optional import import_optional
from xaudit.results.explanation import PredictionTask

_SCORE_NAMES = ("logits", "probabilities", "output_probability", "scores")  # by precedence
_VALUE_PRESERVING_OPERATORS = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"}
_LOOKUP_OPERATORS = {"ArrayFeatureExtractor", "Gather"}
_REGRESSION_OPERATORS = {"LinearRegressor", "SVMRegressor", "TreeEnsembleRegressor"}
_REGRESSION_NAME = "variable"  # what skl2onnx and onnxmltools call a regressor's output
_LABEL_NAMES = ("label", "output_label")
_CLASS_ATTRIBUTES = ("classlabels_ints", "classlabels_int64s", "classlabels_strings")


@dataclass(frozen=True)
class GraphOutputs:
    """The outputs of a graph that xaudit reads.

    Attributes:
        score_name: The output to explain.
        label_name: The output that holds the predicted class, if there is one.
        classes: The label of each score column; empty if the columns have only indices.
        binary_layout: "reversed" if a binary classifier's two columns are in the opposite order
            of `classes`; "margin" if a single column is the margin of the second class.
        task: "regression" or "anomaly" if the graph says so; otherwise None.
    """

    score_name: str
    label_name: str | None
    classes: list[Any]
    binary_layout: Literal["reversed", "margin"] | None
    task: PredictionTask | None


def find_graph_outputs(graph: Any, output_specs: list[Any]) -> GraphOutputs:
    """Select the outputs, and trace them to the nodes that determine their classes.

    An ensemble's members declare classes of their own, so only the final nodes count.

    Args:
        graph: An `onnx.GraphProto`.
        output_specs: The outputs that onnxruntime reports for it.
    """
    tracer = _Tracer(graph)
    score_spec = _select_score_output(output_specs)
    score_node = tracer.find_source(score_spec.name)
    classes = _get_declared_classes(score_node)
    if classes and score_node.op_type == "ZipMap":
        score_node = tracer.find_source(score_node.input[0])
    label_name = label_node = None
    for spec in output_specs:
        node = tracer.find_source(spec.name)
        if node is None or _is_floating_point(spec):
            continue
        if (label_classes := tracer.find_label_classes(node)) is not None:
            label_name = spec.name
            label_node = node
            classes = classes or label_classes
            break
        # A single score, such as an anomaly detector's, needs no classes.
        is_label = spec.name in _LABEL_NAMES or node.op_type == "ArgMin"
        if is_label and score_spec.shape[1:] not in ([], [1]):
            raise InputError(
                f"The ONNX output {spec.name!r} comes from the operator {node.op_type}, so it "
                f"isn't one class that the highest of {score_spec.name!r} selects. Pass the "
                "original model, as a .skops file."
            )
    layout = _find_binary_layout(score_node, label_node, len(classes))
    task = None if label_name or classes else _find_task(score_spec, score_node, output_specs)
    return GraphOutputs(score_spec.name, label_name, classes, layout, task)


class _Tracer:
    """Follows values backward through a graph."""

    def __init__(self, graph: Any) -> None:
        self._producers = {name: node for node in graph.node for name in node.output}
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}

    def find_source(self, name: str) -> Any:
        """Return the last node that computes the value `name`; None for an input or constant."""
        node = self._producers.get(name)
        if node is not None and node.op_type in _VALUE_PRESERVING_OPERATORS:
            return self.find_source(node.input[0])
        return node

    def find_label_classes(self, node: Any) -> list[Any] | None:
        """Return the classes that `node` selects from: empty for indices, None if unknown."""
        if node.op_type == "ArgMax":
            return []
        if node.op_type not in _LOOKUP_OPERATORS:
            return _get_declared_classes(node) or None
        index_node = self.find_source(node.input[1])
        is_argmax = index_node is not None and index_node.op_type == "ArgMax"
        return self._read_constant(node.input[0]) if is_argmax else None

    def _read_constant(self, name: str) -> list[Any] | None:
        node = self._producers.get(name)
        if node is not None and node.op_type == "Identity":
            return self._read_constant(node.input[0])
        if node is not None and node.op_type == "Constant":
            tensor = _get_attributes(node).get("value")
        else:
            tensor = self._initializers.get(name)
        if tensor is None:
            return None
        return import_optional("onnx.numpy_helper", "files").to_array(tensor).ravel().tolist()


def _select_score_output(output_specs: list[Any]) -> Any:
    """Return the only floating-point output, or else the one with a conventional name."""
    specs = {spec.name: spec for spec in output_specs if _is_floating_point(spec)}
    if not specs:
        raise InputError(
            f"The ONNX model has outputs of type {format_list(spec.type for spec in output_specs)}"
            ", but a floating-point output is required. Export it with its scores or probabilities."
        )
    names = list(specs) if len(specs) == 1 else [name for name in _SCORE_NAMES if name in specs]
    if not names:
        raise InputError(
            f"The ONNX model has the floating-point outputs {format_list(specs)}, but one is "
            "expected. Export only the one to explain, or name it 'logits' or 'probabilities'."
        )
    spec = specs[names[0]]
    if spec.type.startswith("seq(tensor"):
        raise InputError(
            f"The ONNX output {spec.name!r} is a sequence of tensors, but one tensor is expected. "
            "Export one graph per label."
        )
    return spec


def _find_task(score_spec: Any, score_node: Any, output_specs: list[Any]) -> PredictionTask | None:
    """Return the task of a graph without classes, if its outputs or its last operator state one."""
    if any(spec.name in _LABEL_NAMES for spec in output_specs):
        return "anomaly" if score_spec.name == "scores" else None
    is_regressor = any(_returns_margins(score_node, name) for name in _REGRESSION_OPERATORS)
    return "regression" if is_regressor or score_spec.name == _REGRESSION_NAME else None


def _find_binary_layout(
    score_node: Any, label_node: Any, class_count: int
) -> Literal["reversed", "margin"] | None:
    if _returns_margins(score_node, "SVMClassifier"):
        if class_count > 2:
            raise InputError(
                f"The ONNX model gives one score per pair of its {class_count} classes, but one "
                "per class is required. Convert it with decision_function_shape='ovr'."
            )
        return "reversed"  # as in libsvm, a positive margin selects the first class
    if class_count == 2 and _returns_margins(label_node, "LinearClassifier"):
        return "margin"
    return None


def _returns_margins(node: Any, operator: str) -> bool:
    if node is None or node.op_type != operator:
        return False
    attributes = _get_attributes(node)
    return not attributes.get("prob_a") and attributes.get("post_transform", b"NONE") == b"NONE"


def _get_declared_classes(node: Any) -> list[Any]:
    attributes = {} if node is None else _get_attributes(node)
    labels = [label for name in _CLASS_ATTRIBUTES for label in attributes.get(name, ())]
    return [label.decode() if isinstance(label, bytes) else label for label in labels]


def _get_attributes(node: Any) -> dict[str, Any]:
    helper = import_optional("onnx.helper", "files")
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _is_floating_point(output_spec: Any) -> bool:
    return "float" in output_spec.type or "double" in output_spec.type
