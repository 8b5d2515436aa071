"""Metrics: functions of an explanation that return one score per row.

Call a metric directly, as `gini(explanation)` or `infidelity(explanation, model, background=X)`, or
name it in an audit's `metrics=`.
"""

# The order of registration is the order of an audit's default metrics.
# ruff: noqa: F401, I001
from types import ModuleType
from typing import Any

from xaudit.metrics import (
    deletion,
    faithfulness,
    sparsity,
    stability,
    resampling,
    agreement,
    axioms,
    bootstraps,
    counterfactuals,
    causal,
    concepts,
    localization,
    necessity,
    optimality,
    global_methods,
    randomization,
    region_removal,
    retraining,
    rules,
)
from xaudit.metrics.registry import CURVES, METRICS, METRICS_AND_CURVES, Metric, metric

# Without these attributes `__getattr__` resolves the names, so a metric shadows a submodule.
_SUBMODULES = {
    name: globals().pop(name)
    for name, value in list(globals().items())
    if isinstance(value, ModuleType) and value.__name__ == f"{__name__}.{name}"
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if not name.startswith("__") and name in METRICS_AND_CURVES:
        return METRICS_AND_CURVES[name]
    if name in _SUBMODULES:
        return _SUBMODULES[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return ["CURVES", "METRICS", "Metric", "metric", *METRICS_AND_CURVES]
