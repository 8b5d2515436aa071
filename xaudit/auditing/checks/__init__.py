"""The checks, and the table of which one serves each check name and explanation kind."""

from typing import Any

from xaudit.auditing.checks.base import Check
from xaudit.auditing.checks.data_randomization import DataRandomization, SummaryDataRandomization
from xaudit.auditing.checks.fidelity.attributions import AttributionFidelity
from xaudit.auditing.checks.fidelity.counterfactuals import CounterfactualFidelity
from xaudit.auditing.checks.fidelity.global_methods import ProxyFidelity, SummaryFidelity
from xaudit.auditing.checks.fidelity.layers import LayerFidelity
from xaudit.auditing.checks.fidelity.loss_shares import LossFidelity
from xaudit.auditing.checks.fidelity.rules import RuleFidelity
from xaudit.auditing.checks.model_randomization import (
    ModelRandomization,
    SummaryModelRandomization,
)
from xaudit.auditing.checks.sparsity import CounterfactualSparsity, RuleSparsity, Sparsity
from xaudit.auditing.checks.stability import ConceptStability, Stability, SummaryStability
from xaudit.errors import NotApplicableError

# Each check with its explanation kind. None stands for every kind that has no entry of that name.
_CHECKS_AND_KINDS: list[tuple[Check[Any], str | None]] = [
    (AttributionFidelity(), "attribution"),
    (LayerFidelity(), "concept"),
    (LayerFidelity(), "neuron"),
    (CounterfactualFidelity(), "counterfactual"),
    (RuleFidelity(), "rule"),
    (ProxyFidelity(), "proxy"),
    (SummaryFidelity(), "summary"),
    (LossFidelity(), "loss_share"),
    (Sparsity(), None),
    (CounterfactualSparsity(), "counterfactual"),
    (RuleSparsity(), "rule"),
    (Stability(), None),
    (ConceptStability(), "concept"),
    (SummaryStability(), "summary"),
    (SummaryStability(), "loss_share"),
    (DataRandomization(), None),
    (SummaryDataRandomization(), "summary"),
    (SummaryDataRandomization(), "loss_share"),
    (ModelRandomization(), None),
    (SummaryModelRandomization(), "summary"),
    (SummaryModelRandomization(), "loss_share"),
]
_CHECK_TABLE = {(check.name, kind): check for check, kind in _CHECKS_AND_KINDS}

CHECKS = tuple(dict.fromkeys(name for name, _ in _CHECK_TABLE))  # the names, in the default order


def get_check(name: str, kind: str = "attribution") -> Check[Any]:
    """Return the check that serves a check name for an explanation kind.

    Args:
        name: One of `CHECKS`.
        kind: The explanation's `kind`. The default suffices to read `has_pass_threshold`,
            `ranks_methods` and `uses_removal_scheme`, which all checks of one name share.

    Raises:
        NotApplicableError: If no check of that name serves `kind`.
    """
    check = _CHECK_TABLE.get((name, kind)) or _CHECK_TABLE.get((name, None))
    if check is None:
        raise NotApplicableError(f"The {name} check has no rule for {kind} results.")
    return check
