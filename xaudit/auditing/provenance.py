"""Versions and fingerprints, which show whether two audits had the same software and inputs."""

import hashlib
import json
import platform
import sys
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import to_numpy
from xaudit.data.codec import InputCodec
from xaudit.evaluation.context import EvaluationContext
from xaudit.spooling import iter_blocks
from xaudit.tasks.task import ExplanationTask
from xaudit.version import __version__

_LIBRARIES = (
    *("numpy", "scipy", "pandas", "sklearn", "shap", "numba", "torch", "captum", "transformers"),
    *("timm", "xgboost", "lightgbm", "catboost", "onnxruntime", "alibi"),
)


def collect_provenance(context: EvaluationContext) -> dict[str, Any]:
    """Return the `model`, `versions` and `fingerprints` entries of an audit's settings."""
    task = context.task
    fingerprints = {
        "model": _hash_model(task),
        "rows": _hash_inputs(task.codec, task.inputs),
        "background": _hash_inputs(task.codec, task.background.inputs),
    }
    if context.retrainer is not None:
        labels = json.dumps(context.retrainer.labels.tolist(), default=str)
        inputs_hash = _hash_inputs(task.codec, context.retrainer.inputs)
        weights = context.retrainer.sample_weight
        fingerprints["training"] = _hash_values(
            inputs_hash, labels, "" if weights is None else weights
        )
    return {
        "model": getattr(task.model.user_model, "__name__", type(task.model.user_model).__name__),
        "versions": _get_versions(),
        "fingerprints": fingerprints,
    }


def _get_versions() -> dict[str, str]:
    """Return the versions of xaudit, Python and the libraries that are imported."""
    versions = {"xaudit": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        version = getattr(sys.modules.get(name), "__version__", None)
        if version is not None:
            versions[name] = str(version)
    return versions


def _hash_model(task: ExplanationTask) -> str:
    """Hash a module's weights. Other models have no stable serialization, so hash their outputs."""
    state: dict[str, Any] = getattr(task.model.user_model, "state_dict", dict)()
    if tensors := [tensor for tensor in state.values() if hasattr(tensor, "detach")]:
        return _hash_values(*map(to_numpy, tensors))
    return _hash_values(task.outputs.astype(np.float32))


def _hash_inputs(codec: InputCodec, inputs: np.ndarray) -> str:
    if codec.kind not in ("table", "text"):
        return _hash_values(inputs)
    # Codes of categories and words depend on the order of appearance, so hash the decoded values.
    data = codec.decode(inputs)
    if codec.kind == "text":
        return _hash_values(json.dumps(list(map(str, data))))
    if not hasattr(data, "columns"):
        data = pd.DataFrame(to_numpy(data))
    contents: list[np.ndarray | str] = []
    for name in sorted(data.columns, key=str):
        contents += [str(name), _normalize_column(data[name])]
    return _hash_values(*contents)


def _normalize_column(column: Any) -> np.ndarray | str:
    values = np.asarray(column)
    if values.dtype.kind in "iufb":
        return np.where(pd.isna(values), np.nan, values.astype(float))
    return json.dumps(np.where(pd.isna(values), None, values.astype(str)).tolist())  # type: ignore[call-overload]


def _hash_values(*values: np.ndarray | str) -> str:
    digest = hashlib.sha256()
    for value in values:
        if isinstance(value, str):
            digest.update(value.encode())
        else:
            for block in iter_blocks(value):
                digest.update(block.tobytes())
    return digest.hexdigest()[:16]
