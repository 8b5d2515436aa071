"""Fidelity of global explanations."""

from functools import partial
from math import inf

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.errors import NotApplicableError
from xaudit.evaluation import deletion_curves
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.classification import predict_row_classes
from xaudit.metrics.registry import metric
from xaudit.results.global_explanations import Proxy
from xaudit.surrogates.performance import compute_r2_per_row

global_metric = partial(metric, "fidelity", "higher", is_default=True, is_row_separable=False)


@global_metric(name="proxy_fit", bounds=(-inf, 1), explains=("proxy",))
def proxy_fit(case: EvaluationCase) -> FloatArray:
    """The R² of the proxy for the model's outputs, on held-out rows."""
    proxy = _require_proxy(case)
    outputs = case.context.task.outputs
    scores = compute_r2_per_row(proxy.outputs, outputs, outputs[proxy.is_held_out])
    return np.where(proxy.is_held_out, scores, np.nan)


@global_metric(name="proxy_agreement", bounds=(0, 1), explains=("proxy",))
def proxy_agreement(case: EvaluationCase) -> FloatArray:
    """The indicator that the proxy and the model predict the same class, on held-out rows."""
    proxy = _require_proxy(case)
    model_classes = predict_row_classes(case.context.task)
    proxy_classes = case.context.task.model.classify_outputs(proxy.outputs)
    return np.where(proxy.is_held_out, proxy_classes == model_classes, np.nan)


@global_metric(name="summary_gap", explains=("summary",))
def summary_gap(case: EvaluationCase) -> FloatArray:
    """The deletion gap of the global feature ranking, applied to every row; 0 by chance."""
    return deletion_curves.compute_gap(case.context, case.values, "importance")


def _require_proxy(case: EvaluationCase) -> Proxy:
    if not isinstance(case.explanation, Proxy) or not case.explanation.is_held_out.any():
        raise NotApplicableError(
            "This metric needs a proxy with held-out rows, but X has none. Pass rows that the "
            "proxy wasn't fitted to."
        )
    return case.explanation
