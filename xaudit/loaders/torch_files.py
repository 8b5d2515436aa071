"""Loading of torch modules and exported programs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import ZipFile, is_zipfile

from xaudit.errors import InputError
from xaudit.formatting import format_list
from xaudit.optional import import_optional


def load_torch(path: Path) -> Any:
    """Load a `.pt2` program or a pickled module, with half-precision weights as float32."""
    torch = import_optional("torch", "torch")
    module = (
        _load_program(path, torch) if path.suffix.lower() == ".pt2" else _load_module(path, torch)
    )
    if isinstance(module, torch.nn.Module):
        _upcast_half_precision(module, torch)
    return module


def _load_program(path: Path, torch: Any) -> Any:
    """Copy an exported graph into a GraphModule, which supports pickling and `eval()`."""
    program = torch.export.load(path)
    input_names = program.graph_signature.user_inputs
    input_node = next(node for node in program.graph.nodes if node.name in input_names)
    batch_size = input_node.meta["val"].shape[0]
    if isinstance(batch_size, int):
        raise InputError(
            f"{path} has a fixed batch size of {batch_size}, but a dynamic one is required. "
            "Export it again with dynamic_shapes=({0: torch.export.Dim('batch')},)."
        )
    exported_module = program.module()
    graph = torch.fx.Graph()
    node_copies: dict[Any, Any] = {}
    for node in exported_module.graph.nodes:
        if node.op == "output":
            score_index = _find_score_index(path, program.call_spec.out_spec)
            graph.output(node_copies[node.args[0][score_index]])
        elif node.target != "_guards_fn":
            node_copies[node] = graph.node_copy(node, node_copies.get)
            node_copies[node].meta = {}
    return torch.fx.GraphModule(exported_module, graph).eval()


def _find_score_index(path: Path, output_spec: Any) -> int:
    """Return the index of the only output, or of `logits`, among the flattened outputs."""
    if output_spec.num_leaves == 1:
        return 0
    outputs = output_spec.unflatten(list(range(output_spec.num_leaves)))
    is_mapping = isinstance(outputs, Mapping)
    index = outputs.get("logits") if is_mapping else getattr(outputs, "logits", None)
    if not isinstance(index, int):
        description = format_list(outputs) if is_mapping else f"{output_spec.num_leaves} values"
        raise InputError(
            f"{path} returns {description}, but one tensor or an output named 'logits' is "
            "expected. Export a module that returns the single tensor to explain."
        )
    return index


def _load_module(path: Path, torch: Any) -> Any:
    if is_zipfile(path):
        with ZipFile(path) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise InputError(
                    f"{path} is a TorchScript archive, which torch no longer loads. Export the "
                    "module with torch.export.export, and save it as .pt2 with torch.export.save."
                )
    module = torch.load(path, map_location="cpu", weights_only=False)
    if isinstance(module, dict):
        raise InputError(
            f"{path} contains a state dict, but a module is expected. Build the module and load "
            "its weights in a Python file, and pass it as module:attribute."
        )
    return module


def _upcast_half_precision(module: Any, torch: Any) -> None:
    """Convert in place, since half precision would round the differences that methods measure."""
    half_dtypes = (torch.bfloat16, torch.float16)
    if not any(tensor.dtype in half_dtypes for tensor in module.parameters()):
        return
    module.float()
    if not isinstance(module, torch.fx.GraphModule):
        return

    def upcast_argument(argument: Any) -> Any:
        is_half = isinstance(argument, torch.dtype) and argument in half_dtypes
        return torch.float32 if is_half else argument

    for node in module.graph.nodes:  # a graph records the dtypes that it was traced with
        node.args = torch.fx.node.map_aggregate(node.args, upcast_argument)
        node.kwargs = torch.fx.node.map_aggregate(node.kwargs, upcast_argument)
    module.recompile()
