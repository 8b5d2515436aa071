"""The summary table of concept scores, intervals and significance tests."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.explainers.concepts.probe import LinearProbe
from xaudit.random_state import create_rng
from xaudit.results.concepts import ConceptExplanation
from xaudit.tasks.task import ExplanationTask

type SummaryRecord = dict[str, Any]

ALPHA = 0.05

_Z_SCORE = 1.96


@dataclass(frozen=True)
class ConceptVector:
    """One concept in one layer.

    Attributes:
        concept_name: The user's name for the concept.
        layer_name: The layer.
        direction: Shape (unit_count,).
        gradients: The target's gradients in the layer, of shape (row_count, unit_count).
    """

    concept_name: Any
    layer_name: str
    direction: FloatArray
    gradients: FloatArray

    @property
    def sensitivities(self) -> FloatArray:
        """The directional derivatives, of shape (row_count,)."""
        return self.gradients @ self.direction


def iter_summary_records(
    task: ExplanationTask,
    vector: ConceptVector,
    probe: LinearProbe | None = None,
    random_sets: int = 0,
) -> Iterator[SummaryRecord]:
    """Yield one record for each target class, since a concept that raises one lowers another.

    Args:
        task: The explained rows.
        vector: The concept.
        probe: The probe that gave its direction. Without one, nothing is tested.
        random_sets: The number of random sets in the significance test.
    """
    output_spec = task.output_spec
    output_indices = np.unique(task.output_indices)
    row_masks = [task.output_indices == index for index in output_indices]
    sensitivities = vector.sensitivities
    if probe is None:
        p_values = np.full(len(row_masks), np.nan)
        bootstrap_sensitivities = sensitivities[:, None]
    else:
        rng = create_rng(task.seed, "random sets", vector.concept_name)
        mean_gradients = np.array([vector.gradients[mask].mean(axis=0) for mask in row_masks])
        p_values = probe.compute_p_values(mean_gradients, random_sets, rng)
        bootstrap_sensitivities = probe.bootstrap_sensitivities(vector.gradients, rng)
    for output_index, mask, p_value in zip(output_indices, row_masks, p_values, strict=True):
        yield {
            "concept": vector.concept_name,
            "layer": vector.layer_name,
            "target": np.nan if output_spec.is_regression else output_spec.get_labels(output_index),
            "rows": mask.sum(),
            **_compute_score(sensitivities[mask], bootstrap_sensitivities[mask]),
            "sensitivity": sensitivities[mask].mean(),
            "accuracy": np.nan if probe is None else probe.accuracy,
            "separable": probe is not None and probe.is_above_chance,
            "p_value": p_value,
        }


def build_concept_explanation(
    task: ExplanationTask,
    vectors: Sequence[ConceptVector],
    records: Sequence[SummaryRecord],
    **fields: Any,
) -> ConceptExplanation:
    """Build the sensitivities to `vectors`, with `records` corrected for multiple testing."""
    summary = pd.DataFrame(records).set_index("concept")
    summary["p_corrected"] = apply_holm_correction(summary.p_value.to_numpy())
    summary["significant"] = summary.separable & (summary.p_corrected <= ALPHA)
    summary["finding"] = [_format_finding(record) for record in summary.itertuples()]
    layer_names = tuple(vector.layer_name for vector in vectors)
    names = tuple(vector.concept_name for vector in vectors)
    if len(set(layer_names)) > 1:
        names = tuple(f"{vector.concept_name} @ {vector.layer_name}" for vector in vectors)
    return ConceptExplanation(
        np.transpose([vector.sensitivities for vector in vectors]),
        names,
        meaning="sensitivity",
        layers=layer_names,
        summary=summary,
        directions=tuple(vector.direction for vector in vectors),
        **get_task_fields(task),
        **fields,
    )


def get_task_fields(task: ExplanationTask) -> dict[str, Any]:
    """Return the fields of a `LayerExplanation` that depend only on the task."""
    return {
        "target": task.target_labels,
        "output": task.output_spec.scale,
        "seed": task.seed,
        "data_kind": task.codec.kind,
        "layout": task.codec.layout,
    }


def apply_holm_correction(p_values: FloatArray) -> FloatArray:
    """Return Holm's step-down adjusted p-values, in the order of `p_values`."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)[np.argsort(order)]


def _compute_score(
    sensitivities: FloatArray, bootstrap_sensitivities: FloatArray
) -> dict[str, float]:
    """Return the fraction of positive sensitivities, with its interval.

    Wilson's interval over the rows and the bootstrap's over the examples add in quadrature.
    """
    score = (sensitivities > 0).mean()
    row_count = len(sensitivities)
    denominator = row_count + _Z_SCORE**2
    center = (score * row_count + _Z_SCORE**2 / 2) / denominator
    half_width = _Z_SCORE * np.sqrt(score * (1 - score) * row_count + _Z_SCORE**2 / 4) / denominator
    bootstrap_scores = (bootstrap_sensitivities > 0).mean(axis=0)
    bootstrap_low, bootstrap_high = np.quantile(bootstrap_scores, [ALPHA / 2, 1 - ALPHA / 2])
    low = score - np.hypot(score - center + half_width, max(score - bootstrap_low, 0))
    high = score + np.hypot(center + half_width - score, max(bootstrap_high - score, 0))
    return {"score": score, "low": max(low, 0), "high": min(high, 1)}


def _format_finding(record: Any) -> str:
    if np.isnan(record.p_value):
        return "Not tested: the direction came without its examples."
    if not record.separable:
        return (
            "The probe can't tell the examples from the background "
            f"(accuracy {record.accuracy:.2f}), so the score means nothing. "
            "Try more examples or another layer."
        )
    p_value_text = f"(corrected p = {record.p_corrected:.2g})"
    if not record.significant:
        return f"No more effect than a random set {p_value_text}."
    return f"{'Raises' if record.sensitivity > 0 else 'Lowers'} the output {p_value_text}."
