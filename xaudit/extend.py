"""The plugin API: what a method, a metric or a model type defined outside xaudit needs.

`docs/extending.md` has an example of each.
"""

from xaudit.data.background import Baselines
from xaudit.data.reference import Reference
from xaudit.errors import InputError, NotApplicableError
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.context import EvaluationContext
from xaudit.explainers.registry import Explainer, register_explainer
from xaudit.games.base import Game
from xaudit.metrics.registry import Metric, metric
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import (
    Differentiable,
    HasActivations,
    HasLinearWeights,
    HasTrees,
    Randomizable,
    Trainable,
)
from xaudit.models.output_spec import OutputSpec
from xaudit.models.resolution import register_model_adapter
from xaudit.models.target import Target
from xaudit.models.trees.ensemble import TreeEnsemble
from xaudit.random_state import create_rng
from xaudit.registry import isolate_registrations
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

__all__ = [
    "Baselines",
    "Differentiable",
    "EvaluationCase",
    "EvaluationContext",
    "Explainer",
    "Explanation",
    "ExplanationTask",
    "Game",
    "HasActivations",
    "HasLinearWeights",
    "HasTrees",
    "InputError",
    "Metric",
    "ModelAdapter",
    "NotApplicableError",
    "OutputSpec",
    "Randomizable",
    "Reference",
    "Target",
    "Trainable",
    "TreeEnsemble",
    "create_rng",
    "isolate_registrations",
    "metric",
    "register_explainer",
    "register_model_adapter",
]
