"""Explanations whose features are internal to a network: concepts and neurons."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.results.explanation import Explanation

MAX_DISPLAYED_CONCEPTS = 20


@dataclass(frozen=True, eq=False, repr=False)
class LayerExplanation(Explanation):
    """An explanation in terms of layer activations.

    Attributes:
        layers: Layer name of each feature.
        is_flat: Whether each element of a layer's activation is a unit, rather than each channel.
    """

    has_input_features: ClassVar[bool] = False

    layers: tuple[str, ...] = ()
    is_flat: bool = False

    def reorder_features(self, names: Sequence[Any]) -> Self:
        """Return `self`: the order of the input features does not affect internal features."""
        return self


@dataclass(frozen=True, eq=False, repr=False)
class NeuronExplanation(LayerExplanation):
    """A value for each row and each neuron or channel of one layer."""

    kind: ClassVar[str] = "neuron"


@dataclass(frozen=True, eq=False, repr=False)
class ConceptExplanation(LayerExplanation):
    """A value for each row and concept.

    Attributes:
        summary: One record per concept, layer and class. It covers all rows of the original
            explanation, also after indexing.
        directions: Each feature's vector in its layer's activations, of shape (unit_count,).
        examples: The most typical examples of each discovered concept, in the order of `concepts`.
    """

    kind: ClassVar[str] = "concept"

    summary: pd.DataFrame = field(default_factory=pd.DataFrame)
    directions: tuple[FloatArray, ...] = ()
    examples: tuple[Any, ...] = ()

    @property
    def concepts(self) -> tuple[Any, ...]:
        """The concept names."""
        return tuple(self.summary.index.unique())

    def __repr__(self) -> str:
        records = self.summary.head(MAX_DISPLAYED_CONCEPTS).itertuples()
        return "\n".join([self.heading, *map(_format_summary_record, records)])


def _format_summary_record(record: Any) -> str:
    label = "" if pd.isna(record.target) else f", class {record.target}"
    return (
        f"  {record.Index} at {record.layer}{label}: score {record.score:.2f} ({record.low:.2f} to "
        f"{record.high:.2f}, {record.rows} rows). {record.finding}"
    )
