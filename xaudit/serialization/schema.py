"""The stored name of every class and field in the saved format.

Stored names never change. When a class or field is renamed in Python, only the class or the
attribute name changes in this table. The encoder and the decoder have no other source of names.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from xaudit.results.audit import AuditResult
from xaudit.results.concepts import ConceptExplanation, LayerExplanation, NeuronExplanation
from xaudit.results.counterfactuals import Counterfactuals
from xaudit.results.explanation import Explanation
from xaudit.results.global_explanations import LossShares, Metamodel, Picks, Proxy, Summary
from xaudit.results.guarantees import LeastCore, ProvenCounterfactuals, Recourse
from xaudit.results.rules import Rules


@dataclass(frozen=True)
class RecordSchema:
    """The saved form of one result class.

    Attributes:
        stored_name: Name of the class in a file.
        result_class: The Python class. Its subclasses are not covered.
        attributes: Maps each stored field name to its Python attribute, which is also the
            constructor's keyword. Other fields are not stored.
    """

    stored_name: str
    result_class: type
    attributes: Mapping[str, str]


# In-memory fields, by the class that declares them. A loaded result has their default values.
TRANSIENT_ATTRIBUTES: Mapping[type, frozenset[str]] = {
    Explanation: frozenset({"explainer", "target_function"})
}

_EXPLANATION_FIELDS = {
    "values": "values",
    "feature_names": "feature_names",
    "method": "method",
    "meaning": "meaning",
    "target": "target",
    "output": "output",
    "prediction": "prediction",
    "base_values": "base_values",
    "error": "error",
    "reference": "reference",
    "seed": "seed",
    "settings": "settings",
    "data": "data",
    "data_kind": "data_kind",
    "lengths": "lengths",
    "words": "words",
    "regions": "regions",
    "layout": "layout",
    "task": "task",
    "scale_name": "scale_name",
    "target_token_ids": "target_token_ids",
    "interaction_values": "interaction_values",
    "interaction_error": "interaction_error",
}
_AUDIT_FIELDS = {
    "verdicts": "verdicts",
    "scores": "scores",
    "ranking": "ranking",
    "explanations": "explanations",
    "robustness": "robustness",
    "disagreement": "disagreement",
    "costs": "costs",
    "rows": "rows",
    "worst_rows": "worst_rows",
    "deletion_curves": "deletion_curves",
    "randomization_curves": "randomization_curves",
    "retraining": "retraining",
    "subgroups": "subgroups",
    "gaps": "gaps",
    "not_scored": "not_scored",
    "rosenfeld": "rosenfeld",
    "rosenfeld_details": "rosenfeld_details",
    "black_box": "black_box",
    "challengers": "challengers",
    "challenger_rules": "challenger_rules",
    "logic": "logic",
    "logic_rows": "logic_rows",
    "notes": "notes",
    "settings": "settings",
    "feature_scores": "feature_scores",
    "row_scores": "row_scores",
    "metadata": "metadata",
    "refit_noise": "refit_noise",
}
# By attribute, the columns that an audit's table has in every release: (other, numeric).
REQUIRED_COLUMNS = {
    "verdicts": ("method check verdict reason", ""),
    "scores": ("method metric", "mean low high n noise blind"),
    "ranking": ("method meaning", "tier failed"),
    "robustness": ("variant order", "holds"),
    "disagreement": ("", ""),
    "costs": ("method", "seconds seconds_per_row"),
    "rows": ("", "row far"),
    "worst_rows": ("method", "row deletion_gap best"),
    "deletion_curves": ("method", "removed most_first least_first"),
    "randomization_curves": ("method layer", "mean low high n"),
    "retraining": ("", "permutation fit constant"),
    "subgroups": ("method metric group", "mean low high n"),
    "gaps": ("method metric highest lowest", "gap low high"),
    "not_scored": ("method metric reason", ""),
    "rosenfeld": ("", "D R F S"),
    "rosenfeld_details": ("method metric note", "value low high penalty"),
    "black_box": (
        "verdict reason scorer challenger",
        "score challenger_score D low high n tolerance",
    ),
    "challengers": ("challenger note", "rules features validation score best"),
    "challenger_rules": ("rule", ""),
    "logic": ("method group", "n disagree gap low high"),
    "logic_rows": ("method group model logic", "row"),
    "feature_scores": ("method feature verdict", "measured_share explained_share slope low high"),
    "row_scores": ("method", "row error trusted"),
    "refit_noise": ("method feature", "scale shape output"),
}
# Numeric columns that 0.1.0 didn't store. A table has all of them or none.
NEWER_COLUMNS = {"randomization_curves": "floor absolute absolute_floor magnitude"}
REQUIRED_SETTINGS: Mapping[str, type] = {"limits": Mapping}
_LAYER_FIELDS = {**_EXPLANATION_FIELDS, "layers": "layers", "is_flat": "is_flat"}
_COUNTERFACTUAL_FIELDS = {
    **_EXPLANATION_FIELDS,
    "counterfactuals": "counterfactuals",
    "valid": "valid",
    "problems": "problems",
    "changes": "changes",
    "distances": "distances",
    "probability": "probability",
    "between": "between",
    "constraints": "constraints",
    "copies_background": "copies_background",
}
_PROXY_FIELDS = {
    **_EXPLANATION_FIELDS,
    "rules": "rules",
    "reading": "reading",
    "rule_count": "rule_count",
    "feature_count": "feature_count",
    "r2": "r2",
    "agreement": "agreement",
    "outputs": "outputs",
    "is_held_out": "is_held_out",
}

RECORD_SCHEMAS = (
    RecordSchema("AuditResult", AuditResult, _AUDIT_FIELDS),
    RecordSchema("Explanation", Explanation, _EXPLANATION_FIELDS),
    RecordSchema("LayerExplanation", LayerExplanation, _LAYER_FIELDS),
    RecordSchema("NeuronExplanation", NeuronExplanation, _LAYER_FIELDS),
    RecordSchema(
        "ConceptExplanation",
        ConceptExplanation,
        {**_LAYER_FIELDS, "summary": "summary", "directions": "directions", "examples": "examples"},
    ),
    RecordSchema("Counterfactuals", Counterfactuals, _COUNTERFACTUAL_FIELDS),
    RecordSchema(
        "ProvenCounterfactuals",
        ProvenCounterfactuals,
        {**_COUNTERFACTUAL_FIELDS, "bounds": "bounds", "proofs": "proofs"},
    ),
    RecordSchema(
        "Recourse", Recourse, {**_COUNTERFACTUAL_FIELDS, "actions": "actions", "costs": "costs"}
    ),
    RecordSchema("LeastCore", LeastCore, {**_EXPLANATION_FIELDS, "deficits": "deficits"}),
    RecordSchema("Proxy", Proxy, _PROXY_FIELDS),
    RecordSchema("Metamodel", Metamodel, {**_PROXY_FIELDS, "factors": "factors"}),
    RecordSchema("Summary", Summary, _EXPLANATION_FIELDS),
    RecordSchema(
        "LossShares",
        LossShares,
        {
            **_EXPLANATION_FIELDS,
            "loss_name": "loss_name",
            "base_loss": "base_loss",
            "model_loss": "model_loss",
        },
    ),
    RecordSchema("Picks", Picks, {**_EXPLANATION_FIELDS, "pick": "pick", "coverage": "coverage"}),
    RecordSchema(
        "Rules",
        Rules,
        {
            **_EXPLANATION_FIELDS,
            "conditions": "conditions",
            "rules": "rules",
            "claimed_precision": "claimed_precision",
        },
    ),
)
SCHEMAS_BY_STORED_NAME = {schema.stored_name: schema for schema in RECORD_SCHEMAS}
SCHEMAS_BY_CLASS = {schema.result_class: schema for schema in RECORD_SCHEMAS}
