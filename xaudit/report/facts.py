"""The description of the model and the data at the top of the report, and the notes below it."""

import re

from xaudit.auditing.additivity import describe_interaction_share
from xaudit.formatting import format_count
from xaudit.report.formatting import describe_output
from xaudit.report.wording import format_heading, format_term
from xaudit.results.audit import AuditResult
from xaudit.results.explanation import TARGET_NOUNS

_MAX_LISTED_CLASSES = 8
_ROW_NOUNS = {
    "table": "rows",
    "image": "images",
    "text": "texts",
    "series": "series",
    "volume": "volumes",
}
# Notes that the report states elsewhere from the tables, in the wording of every release.
_RESTATED_NOTE = re.compile(r"^Far from the background| less faithful for | between groups[.:;]")


def list_facts(result: AuditResult) -> dict[str, str]:
    """Describe the audit by heading. An audit saved by 0.1.0 lacks most of the entries."""
    metadata = result.metadata
    explanations = list(result.explanations.values())
    facts = {"Model": " → ".join(metadata.get("steps") or [result.settings.get("model", "")])}
    if metadata:
        heading, description = _describe_classes(result)
        facts[heading] = description
        facts["Performance"] = _describe_performance(result)
        facts["Scale"] = metadata["scale"]
        if share := metadata.get("interaction_share"):
            facts["Additivity"] = describe_interaction_share(share)
    elif explanations:
        facts["Scale"] = describe_output(explanations[0])
    facts["Data"] = _describe_data(result)
    facts["Date"] = metadata.get("date", "")
    return {heading: text for heading, text in facts.items() if text}


def list_notes(result: AuditResult) -> list[str]:
    """List the audit's notes, without row indices and what other sections state."""
    restated = {*result.black_box.reason, *list_facts(result).values()}
    notes = [
        note
        for note in result.notes[1:]
        if note not in restated and not _RESTATED_NOTE.search(note)
    ]
    if far_count := result.rows.far.sum():
        notes.append(
            f"Far from the background, so read with care: {far_count} of {len(result.rows)} rows."
        )
    return notes


def _describe_classes(result: AuditResult) -> tuple[str, str]:
    task = result.settings["task"]
    classes = result.metadata["classes"]
    if any(item.target_token_ids is not None for item in result.explanations.values()):
        return "Task", "text generation"
    if classes is None or task == "anomaly":
        return "Task", "anomaly detection" if task == "anomaly" else task
    text = ", ".join(map(str, classes[:_MAX_LISTED_CLASSES]))
    if len(classes) > _MAX_LISTED_CLASSES:
        text += f" and {len(classes) - _MAX_LISTED_CLASSES:,} more"
    if (threshold := result.settings.get("decision_threshold")) is not None:
        text += f"; decision threshold {threshold:g}"
    return f"{TARGET_NOUNS[task].capitalize()}s" if task in TARGET_NOUNS else "Classes", text


def _describe_performance(result: AuditResult) -> str:
    performance = result.metadata["performance"]
    if performance is None or not performance["scores"]:
        return "Not measured: it needs labels of one target"
    (first_name, first_score), *other_scores = performance["scores"].items()
    scores = [f"{format_heading(first_name)} {first_score:.3g}"]
    scores += [f"{format_term(name)} {score:.3g}" for name, score in other_scores]
    if result.settings.get("decision_threshold") is not None:
        scores[-1] += " at the decision threshold"  # the challengers' section ignores it
    return f"{', '.join(scores)}, on {performance['row_count']:,} {performance['row_kind']} rows"


def _describe_data(result: AuditResult) -> str:
    metadata = result.metadata
    audited_count = len(result.rows)
    text = f"{audited_count:,}"
    if metadata.get("row_count", audited_count) > audited_count:
        text += f" of {metadata['row_count']:,}"
    text += f" {_ROW_NOUNS.get(metadata.get('data_kind', ''), 'rows')}"
    if metadata.get("feature_count"):
        text += f", {format_count(metadata['feature_count'], 'feature')}"
    if file_path := result.settings.get("command", {}).get("data"):
        text = f"{file_path}: {text}"
    other_counts = {
        "background": result.settings.get("background_rows"),
        "training": metadata.get("training_row_count"),
    }
    others = " and ".join(f"{count:,} {role}" for role, count in other_counts.items() if count)
    return f"{text}; {others} rows" if others else text
