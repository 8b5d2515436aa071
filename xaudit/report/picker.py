"""The row picker's data: every method's panel for each row, compressed for embedding."""

import base64
import json
import zlib
from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image

from xaudit.report.composite import split_inputs
from xaudit.report.panels import iter_panels
from xaudit.report.summary import summarize_methods
from xaudit.results.audit import AuditResult

# These bound the report's file size and write time. Rows beyond a limit are omitted.
_MAX_BYTES = 6_000_000
_MAX_PANELS = 40_000
_MAX_IMAGE_PANELS = 400


@dataclass(frozen=True)
class PickerPayload:
    """One line of JSON per row, zlib-compressed and base64-encoded."""

    data: str
    row_count: int


def build_picker_payload(result: AuditResult) -> PickerPayload:
    """Encode the panels of as many rows as the limits allow, each method's worst rows first."""
    explanations = result.explanations
    views = split_inputs({label: explanation[:1] for label, explanation in explanations.items()})
    has_images = any(view.data_kind in ("image", "volume") for view in views.values())
    max_row_count = (_MAX_IMAGE_PANELS if has_images else _MAX_PANELS) // len(views)
    is_worst = result.rows.row.isin(result.worst_rows.row).to_numpy()
    row_indices = np.argsort(~is_worst, kind="stable")[:max_row_count]
    row_labels = result.rows.row.iloc[row_indices].tolist()
    notes = _build_row_notes(result)
    methods = [*(summary.method for summary in summarize_methods(result)), *explanations]
    best_first = {method: explanations[method] for method in methods if method in explanations}

    encoder = json.JSONEncoder(default=_encode_json_value, separators=(",", ":"))
    compressor = zlib.compressobj(3)
    compressed = bytearray()
    row_count = 0
    for row_label, panels in zip(row_labels, iter_panels(best_first, row_indices), strict=True):
        record = {"row": row_label, "note": " ".join(notes[row_label]), "panels": panels}
        compressed += compressor.compress(f"{encoder.encode(record)}\n".encode())
        row_count += 1
        if len(compressed) > _MAX_BYTES:
            break
    return PickerPayload(base64.b64encode(compressed + compressor.flush()).decode(), row_count)


def _build_row_notes(result: AuditResult) -> dict[int, list[str]]:
    """Build the sentences shown above each row's panels, keyed by the row's index in X."""
    notes: dict[int, list[str]] = {row_label: [] for row_label in result.rows.row.tolist()}
    for record in result.rows.itertuples():
        if "group" in result.rows:
            notes[record.row].append(f"Group: {record.group}.")
        if record.far:
            notes[record.row].append("An outlier relative to the background; interpret with care.")
    for row_label, worst in result.worst_rows.groupby("row"):
        notes[row_label].append(f"Among the worst explained by {', '.join(worst.method)}.")
    return notes


def _encode_json_value(value: object) -> object:
    """Convert an image, an array or a panel dataclass to a JSON-serializable value."""
    if isinstance(value, Image.Image):
        stream = BytesIO()
        value.save(stream, "JPEG", quality=80)
        return f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}"
    if isinstance(value, np.ndarray):
        # Strings are shorter than the 17 digits of a double, and can represent NaN.
        return [f"{x:.3g}" for x in value.tolist()] if value.ndim == 1 else list(value)
    return {"type": type(value).__name__, **vars(value)}
