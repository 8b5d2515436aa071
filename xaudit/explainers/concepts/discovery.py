"""Unsupervised concept discovery, after ACE (Ghorbani et al. 2019)."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.errors import InputError
from xaudit.explainers.concepts.examples import MIN_EXAMPLES, resolve_concepts
from xaudit.explainers.concepts.segments import extract_segments
from xaudit.explainers.concepts.tcav import probe_concepts
from xaudit.explainers.registry import register_explainer
from xaudit.games.layer import build_layer_accessor
from xaudit.random_state import create_rng, derive_seed
from xaudit.results.concepts import ConceptExplanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

if TYPE_CHECKING:
    from xaudit.models.pytorch.layers import LayerAccessor

_MAX_EXAMPLES = 40
_MAX_DISPLAYED_EXAMPLES = 6


@register_explainer(
    "ace", needs_gradients=True, on_embeddings=False, persistent_options=("concepts",)
)
def discover_concepts(
    task: ExplanationTask,
    layer: Any = None,
    count: int = 6,
    concepts: Any = None,
    random_sets: int | None = None,
    bootstrap: bool = False,
) -> ConceptExplanation:
    """Cluster segments of the rows by their activations, and run TCAV on each cluster.

    The counterexamples are segments of the background, so that no probe learns to detect the
    segmentation itself.

    Args:
        task: The rows to explain.
        layer: One layer name or several. Segments are clustered in the first.
        count: The maximum number of concepts.
        concepts: The concepts in an earlier result's settings, to use instead of a new search.
        random_sets: The number of random sets in the significance test.
        bootstrap: Whether to resample each concept's examples, as the stability check does.

    Returns:
        Sensitivities, with each concept's most typical examples.
    """
    check_integer("count", count)
    layers = build_layer_accessor(task.model, layer)
    if concepts is None:
        concepts = _cluster_segments(task, layers, count)
    resolved_concepts = resolve_concepts(task, concepts)
    gradients = layers.compute_gradients(task.inputs, task.target)
    rng = create_rng(0, "reference pieces")
    counterexamples = extract_segments(task.background, task.background.inputs, rng)
    explanation = probe_concepts(
        task, layers, resolved_concepts, gradients, random_sets, bootstrap, counterexamples
    )
    examples = tuple(
        task.codec.decode(concept.examples[:_MAX_DISPLAYED_EXAMPLES])
        for concept in resolved_concepts.values()
    )
    settings = {**explanation.settings, "concepts": concepts}
    return replace(explanation, examples=examples, settings=settings)


def _cluster_segments(task: ExplanationTask, layers: LayerAccessor, count: int) -> dict[str, Any]:
    """Return clusters by decreasing member count, each sorted by distance to its centroid."""
    from sklearn.cluster import KMeans

    segments = extract_segments(task.background, task.inputs, create_rng(task.seed, "pieces"))
    activations = layers.compute_activations(segments)[layers.names[0]]
    distinct_count = len(np.unique(activations, axis=0))
    if distinct_count < count * MIN_EXAMPLES:
        raise InputError(
            f"X gives {distinct_count} distinct segments, but count={count} concepts need "
            f"{MIN_EXAMPLES} each. Pass more rows, or a lower count=."
        )
    kmeans = KMeans(count, n_init=4, random_state=derive_seed(task.seed, "clusters"))
    order = np.argsort(kmeans.fit_transform(activations).min(axis=1))
    member_counts = np.bincount(kmeans.labels_)
    labels = [label for label in np.argsort(-member_counts) if member_counts[label] >= MIN_EXAMPLES]
    return {
        f"concept {number}": task.codec.decode(
            segments[order[kmeans.labels_[order] == label][:_MAX_EXAMPLES]]
        )
        for number, label in enumerate(labels, start=1)
    }
