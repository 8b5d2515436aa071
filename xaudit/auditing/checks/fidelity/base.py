"""The traits that the fidelity checks of all explanation kinds share."""

from typing import ClassVar

from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.scoring import Measurement
from xaudit.auditing.statistics import ScoreSample
from xaudit.evaluation.case import EvaluationCase
from xaudit.metrics.registry import Metric


class Fidelity[E: Evidence](Check[E]):
    """Test whether an explanation describes the model's behavior.

    Attributes:
        ranking_metric: Orders the methods of this kind; higher is better.
    """

    name = "fidelity"
    ranks_methods = True
    uses_removal_scheme = True
    ranking_metric: ClassVar[Metric]

    def collect_ranking_scores(self, case: EvaluationCase, scheme: str | None) -> ScoreSample:
        has_scheme = scheme is not None and "scheme" in self.ranking_metric.option_names
        options = {"scheme": scheme} if has_scheme else {}
        return Measurement(self.ranking_metric, options).collect_sample(case)
