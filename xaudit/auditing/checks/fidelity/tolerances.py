"""How far values may be from the measured effects. `benchmarks.calibration` set these limits."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from xaudit.data.grid.codec import GRID_KINDS
from xaudit.results.explanation import Meaning


@dataclass(frozen=True)
class Tolerances:
    """The limits for one meaning and data kind.

    Attributes:
        min_slope: A feature needs this fraction of its smallest estimate.
        max_slope: It may have this multiple of its largest estimate.
        max_row_error: A row with a larger error is badly explained.
        max_mean_error: The limit on the mean error of the rows.
    """

    min_slope: float
    max_slope: float
    max_row_error: float
    max_mean_error: float


def get_tolerances(meaning: Meaning, data_kind: str, layout: Mapping[str, Any]) -> Tolerances:
    """Return the limits for values of this meaning, on data of this kind and `layout`."""
    if data_kind == "composite":
        has_only_tables = all(item["data_kind"] == "table" for item in layout["inputs"].values())
        data_kind = "table" if has_only_tables else data_kind
    if meaning == "importance":  # it claims no proportionality, and a map may spread to neighbors
        return Tolerances(0.15, float("inf") if data_kind in GRID_KINDS else 4, 0.65, 0.4)
    if data_kind == "table" and meaning == "contribution":
        return Tolerances(0.55, 2, 0.3, 0.05)
    # A sum over a region only approximates the effect of the whole region, and a slope depends on
    # the radius.
    return Tolerances(0.5, 2, 0.4, 0.15)
