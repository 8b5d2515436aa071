"""TCAV (Kim et al. 2018) and integrated conceptual sensitivity (Schrouff et al. 2021)."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.arrays import FloatArray, subsample_rows
from xaudit.errors import InputError
from xaudit.explainers.baselines import resolve_baseline
from xaudit.explainers.concepts.examples import Concept, resolve_concepts
from xaudit.explainers.concepts.probe import LinearProbe
from xaudit.explainers.concepts.summary import (
    ALPHA,
    ConceptVector,
    SummaryRecord,
    build_concept_explanation,
    iter_summary_records,
)
from xaudit.explainers.registry import register_explainer
from xaudit.games.layer import build_layer_accessor
from xaudit.random_state import create_rng
from xaudit.results.concepts import ConceptExplanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

if TYPE_CHECKING:
    from xaudit.models.pytorch.layers import LayerAccessor

_DEFAULT_RANDOM_SET_COUNT = 1000
_MAX_ACTIVATIONS = 2**28  # counterexamples times a layer's units


@register_explainer("tcav", needs_gradients=True, on_embeddings=False)
def compute_tcav(
    task: ExplanationTask,
    layer: Any = None,
    concepts: Any = None,
    random_sets: int | None = None,
    flatten: bool | None = None,
    bootstrap: bool = False,
) -> ConceptExplanation:
    """Compute the output's derivative along each concept's direction in a layer.

    Args:
        task: The rows to explain.
        layer: One layer name or several.
        concepts: Examples, or a condition on the background rows, by concept name.
        random_sets: The number of random sets in the significance test.
        flatten: Whether each element of a layer's output is a unit; None for small layers only.
        bootstrap: Whether to resample each concept's examples, as the stability check does.

    Returns:
        Sensitivities, with a summary of scores and p-values.
    """
    layers = build_layer_accessor(task.model, layer, flatten)
    gradients = layers.compute_gradients(task.inputs, task.target)
    resolved_concepts = resolve_concepts(task, concepts)
    return probe_concepts(task, layers, resolved_concepts, gradients, random_sets, bootstrap)


@register_explainer("ics", needs_gradients=True, on_embeddings=False)
def compute_integrated_sensitivity(
    task: ExplanationTask,
    layer: Any = None,
    concepts: Any = None,
    start: Any = None,
    steps: int = 32,
    random_sets: int | None = None,
    flatten: bool | None = None,
    bootstrap: bool = False,
) -> ConceptExplanation:
    """Multiply each row's offset along a concept's direction by the mean derivative on its path.

    Args:
        task: The rows to explain.
        layer: One layer name or several.
        concepts: Examples, or a condition on the background rows, by concept name.
        start: The input whose activations start the path; None for the background's mean ones.
        steps: The number of quadrature nodes.
        random_sets: The number of random sets in the significance test.
        flatten: Whether each element of a layer's output is a unit; None for small layers only.
        bootstrap: Whether to resample each concept's examples, as the stability check does.

    Returns:
        Contributions, with a summary of scores and p-values.
    """
    check_integer("steps", steps)
    layers = build_layer_accessor(task.model, layer, flatten)
    resolved_concepts = resolve_concepts(task, concepts)
    activations = layers.compute_activations(task.inputs)
    if start is None:
        background_activations = layers.compute_activations(subsample_rows(task.background.inputs))
        origins = {name: values.mean(axis=0) for name, values in background_activations.items()}
        reference = f"the mean activations of {task.background}"
    else:
        start_inputs, reference = resolve_baseline(task, start)
        origins = layers.compute_activations(start_inputs)
    offsets = {name: activations[name] - origins[name] for name in layers.names}
    nodes, weights = np.polynomial.legendre.leggauss(steps)

    def integrate_gradients(name: str) -> Any:
        shifts = ({name: offsets[name] * (node - 1) / 2} for node in nodes)
        return sum(
            weight / 2 * layers.compute_gradients(task.inputs, task.target, shift)[name]
            for weight, shift in zip(weights, shifts, strict=True)
        )

    gradients = {name: integrate_gradients(name) for name in layers.names}
    explanation = probe_concepts(task, layers, resolved_concepts, gradients, random_sets, bootstrap)
    projections = [
        offsets[name] @ direction
        for name, direction in zip(explanation.layers, explanation.directions, strict=True)
    ]
    values = explanation.values * np.transpose(projections)
    return replace(explanation, values=values, meaning="contribution", reference=reference)


def probe_concepts(
    task: ExplanationTask,
    layers: LayerAccessor,
    concepts: Mapping[Any, Concept],
    gradients: Mapping[str, FloatArray],
    random_sets: int | None,
    bootstrap: bool,
    counterexamples: FloatArray | None = None,
) -> ConceptExplanation:
    """Fit and test a linear probe for each concept and layer.

    Args:
        task: The rows to explain.
        layers: The layers to probe.
        concepts: The concepts, by name.
        gradients: The target's gradients by layer name, each of shape (row_count, unit_count).
        random_sets: The number of random sets; None for enough to reach significance.
        bootstrap: Whether to resample each concept's examples.
        counterexamples: Encoded rows for the concepts that have none; None for the background.

    Returns:
        The projections of `gradients` on the concepts' directions.
    """
    test_count = len(concepts) * len(layers.names) * len(np.unique(task.output_indices))
    random_sets = _resolve_random_sets(random_sets, test_count)
    shared_inputs = subsample_rows(
        task.background.inputs if counterexamples is None else counterexamples
    )
    _check_unit_counts(layers, len(shared_inputs))
    get_shared_activations = cache(lambda: layers.compute_activations(shared_inputs))
    vectors: list[ConceptVector] = []
    records: list[SummaryRecord] = []
    for concept_name, concept in concepts.items():
        examples = concept.examples
        if bootstrap:
            rng = create_rng(task.seed, "examples", concept_name)
            examples = rng.choice(examples, len(examples))
        positives = layers.compute_activations(examples)
        if concept.counterexamples is None:
            negatives = get_shared_activations()
        else:
            negatives = layers.compute_activations(concept.counterexamples)
        for name in layers.names:
            probe = LinearProbe(positives[name], negatives[name])
            vector = ConceptVector(concept_name, name, probe.direction, gradients[name])
            vectors.append(vector)
            records += iter_summary_records(task, vector, probe, random_sets)
    return build_concept_explanation(
        task,
        vectors,
        records,
        is_flat=layers.is_flat,
        reference=str(task.background),
        settings={"random_sets": random_sets},
    )


def _check_unit_counts(layers: LayerAccessor, row_count: int) -> None:
    for name in layers.names:
        unit_count = layers.get_unit_count(name)
        if unit_count * row_count > _MAX_ACTIVATIONS:
            raise InputError(
                f"Layer {name!r} has {unit_count:,} units, but the limit for {row_count} "
                f"background rows is {_MAX_ACTIVATIONS // row_count:,}. Leave out flatten=True, "
                "or use a later layer or fewer background rows."
            )


def _resolve_random_sets(random_sets: int | None, test_count: int) -> int:
    """Require that the smallest p-value, 1 / (random_sets + 1), can survive the correction."""
    minimum = round(test_count / ALPHA) - 1
    if random_sets is None:
        return max(_DEFAULT_RANDOM_SET_COUNT, 2 * minimum)
    check_integer("random_sets", random_sets)
    if random_sets < minimum:
        raise InputError(
            f"With random_sets={random_sets}, none of {test_count} tests could be statistically "
            f"significant. Pass random_sets={minimum} or more, or leave it out."
        )
    return random_sets
