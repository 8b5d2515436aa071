"""The adapter module of each supported library, by the package that defines its classes."""

from types import ModuleType
from typing import Any

from xaudit.arrays import find_base_package
from xaudit.explainers.adapters import (
    captum_adapter,
    grad_cam_adapter,
    lime_adapter,
    shap_adapter,
    shapiq_adapter,
    zennit_adapter,
)
from xaudit.explainers.counterfactuals import alibi_adapter, dice_adapter

# Each module has `run_explainer(explainer, task, options)` and `convert_result(result, task)`.
ADAPTERS = {
    "shap": shap_adapter,
    "shapiq": shapiq_adapter,
    "lime": lime_adapter,
    "captum": captum_adapter,
    "alibi": alibi_adapter,
    "dice_ml": dice_adapter,
    "pytorch_grad_cam": grad_cam_adapter,
    "zennit": zennit_adapter,
}


def find_adapter(instance: Any) -> ModuleType | None:
    """Return the adapter for a library's explainer or result; None for any other object."""
    package = find_base_package(instance, ADAPTERS)
    return None if package is None else ADAPTERS[package]
