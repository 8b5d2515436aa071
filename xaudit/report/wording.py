"""The report's terms for stored identifiers, and its rewording of an audit's sentences."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from xaudit.auditing.checks import CHECKS
from xaudit.auditing.rosenfeld.tables import METRIC_TERMS
from xaudit.metrics import METRICS
from xaudit.results.audit import AuditResult

# Identifiers that need more than spaces for their underscores.
_TERMS = METRIC_TERMS | {
    # Metrics
    "deletion_share": "deletion score",
    "removal_share": "deletion score in the layer",
    "summary_gap": "deletion gap of the overall ranking",
    "gini": "Gini index",
    "seed_change": "change for another seed",
    "nearby_change": "change for nearby rows",
    "resample_change": "change for a resampled background",
    "example_change": "change for resampled examples",
    "sensitivity_n": "faithfulness over subset sizes",
    "local_lipschitz": "local Lipschitz constant",
    "top_k_jaccard": "Jaccard index of the top features",
    "top_k_intersection": "top values inside the mask",
    "tanimoto": "Tanimoto similarity",
    "nogueira": "Nogueira's stability index",
    "ssim": "structural similarity",
    "hog_similarity": "similarity of oriented gradients",
    "irof": "iterative removal of features",
    "localisation_auc": "localization, as area under the curve",
    # Scorers
    "r2": "R²",
    "f1": "F1 score",
    "roc_auc": "area under the ROC curve",
    "roc_auc_ovr": "mean area under the ROC curve",
    "neg_log_loss": "negative log loss",
    "neg_brier_score": "negative Brier score",
    "neg_mean_absolute_error": "negative mean absolute error",
    "neg_mean_squared_error": "negative mean squared error",
    "neg_root_mean_squared_error": "negative root mean squared error",
    # Columns
    "n": "rows",
    "low": "lower 95% bound",
    "high": "upper 95% bound",
    "gap": "difference",
    "highest": "highest group",
    "lowest": "lowest group",
    "failed": "failed checks",
    "holds": "same order",
    "disagree": "share that disagree",
    "p_corrected": "adjusted p-value",
    "composite": "penalized score",
    # Settings
    "sample": "sample size",
    "radius": "neighborhood radius",
    "perturbations": "neighbors per row",
    "permutations": "label permutations",
    "rosenfeld": "comparison with interpretable models",
    "free": "unpenalized counts",
    "registry_key": "registered method",
    "files": "file checksums",
}
_PROSE_COLUMNS = {
    "verdicts": "reason",
    "not_scored": "reason",
    "black_box": "reason",
    "rosenfeld_details": "note",
    "robustness": "variant",
}
# An imperative sentence that names a parameter or an attribute. Only a programmer can act on it.
_REMEDY = re.compile(
    r"(?:^|(?<=\.) )(?:Pass|Raise|Set|Change|Group|Use|Omit|See|Leave out|Audit it|[\w ]+, pass) "
    r"(?:(?!\. ).)*?(?:\w=|result\.\w|labels y\b).*?\.(?= |$)"
)
_SYMBOL_TERMS = ("r2", "f1", "gini", "ssim", "irof")  # can't be ordinary words in a sentence


def format_term(identifier: object) -> str:
    """Return the report's term for the name of a metric, check, scorer, column or setting."""
    return _TERMS.get(str(identifier), str(identifier).replace("_", " "))


def format_heading(identifier: object) -> str:
    """Return `format_term` with its first letter in upper case."""
    term = format_term(identifier)
    return term[:1].upper() + term[1:]


def replace_table_identifiers(table: pd.DataFrame, term_columns: Sequence[str]) -> pd.DataFrame:
    """Replace the headers of a result table, and the values of `term_columns`, by their terms."""
    terms = {name: table[name].map(format_term) for name in term_columns}
    return table.assign(**terms).rename(columns=format_heading)


def map_prose(result: AuditResult, transform: Callable[[str], str]) -> AuditResult:
    """Return `result` with `transform` applied to every reason and note."""
    tables: dict[str, Any] = {}
    for name, column in _PROSE_COLUMNS.items():
        table: pd.DataFrame = getattr(result, name)
        tables[name] = table.assign(
            **{column: table[column].map(transform).astype(table[column].dtype)}
        )
    return replace(result, **tables, notes=tuple(map(transform, result.notes)))


def list_user_names(result: AuditResult) -> set[str]:
    """List the labels of the methods, features and classes, which are shown verbatim."""
    names = [*result.verdicts.method, *(result.metadata.get("classes") or ())]
    for explanation in result.explanations.values():
        names += explanation.feature_names
    return set(map(str, names))


def reword_result(result: AuditResult) -> AuditResult:
    """Remove remedies that name parameters from the sentences, and replace identifiers by terms."""
    identifiers = {*METRICS, *CHECKS, *result.challengers.challenger, *result.black_box.scorer}
    identifiers = {name for name in identifiers if "_" in name or name in _SYMBOL_TERMS}
    identifiers -= list_user_names(result)

    def replace_identifier(match: re.Match[str]) -> str:
        if match[0] not in identifiers:
            return match[0]
        return format_term(match[0]) if match.start() else format_heading(match[0])

    return map_prose(
        result, lambda text: re.sub(r"\w+", replace_identifier, _REMEDY.sub("", text)).strip()
    )
