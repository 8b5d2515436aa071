"""Explanation methods and library adapters. Importing a module registers its methods."""

# The order of registration is the order of an audit's default methods.
# ruff: noqa: F401, I001
from xaudit.explainers.shapley import values
from xaudit.explainers.perturbation import lime
from xaudit.explainers.gradients import integrated_gradients, expected_gradients
from xaudit.explainers.concepts import tcav, discovery, neurons
from xaudit.explainers.counterfactuals import (
    search,
    anchor_adapter,
    alibi_adapter,
    dice_adapter,
    generative,
    mace,
    nearest_row,
    recourse,
    wachter,
)
from xaudit.explainers.shapley import kernel_shap, tree_shap, interactions
from xaudit.explainers.perturbation import region_methods
from xaudit.explainers.gradients import deeplift
from xaudit.explainers.perturbation import fido
from xaudit.explainers.gradients import gradcam, gradient
from xaudit.explainers.shapley import least_core, conditional
from xaudit.explainers.global_methods import feature_analysis, proxies, sage, submodular_pick
from xaudit.explainers.gradients import smoothgrad, attention_rollout, lrp
from xaudit.explainers.intrinsic import method
