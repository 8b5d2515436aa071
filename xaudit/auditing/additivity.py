"""How much of the model no additive explanation can show."""

from collections.abc import Mapping
from dataclasses import asdict

import numpy as np

from xaudit.auditing.config import AuditConfig
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import MIN_ROWS
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.interaction_share import measure_interaction_squares
from xaudit.models.mutation import check_unchanged

_MIN_DISPLAYED_SHARE = 0.005


def measure_interaction_share(
    context: EvaluationContext, config: AuditConfig
) -> dict[str, float] | None:
    """Return the share's `mean`, `low`, `high` and `n`, if a table's fidelity was checked."""
    is_applicable = context.data_kind == "table" and context.shape[0] >= MIN_ROWS
    if not is_applicable or "fidelity" not in config.checks or not config.has_time():
        return None
    try:
        check_unchanged(context.task.model)
        squares, total_squares = measure_interaction_squares(context)
    except Exception:  # the model rejects mixed rows, which each fidelity verdict reports
        return None
    share = ScoreSample(squares, None, total_squares).compute_interval()
    is_constant = np.ptp(context.predictions) == 0 or np.isnan(share.mean)
    return None if is_constant else asdict(share.clip(0, 1))


def describe_interaction_share(share: Mapping[str, float]) -> str:
    """Format the result of `measure_interaction_share` as a sentence."""
    if share["high"] < _MIN_DISPLAYED_SHARE:
        return "The model is additive on this scale: interactions are under 1% of its variation."
    interval = Interval(share["mean"], share["low"], share["high"], int(share["n"]))
    return (
        f"Interactions are {interval.format('.0%')} of the model's variation. No additive "
        "explanation can show that part, only divide it among the features."
    )
