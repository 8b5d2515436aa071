"""The adapter of captum's TCAV: its concept vectors, with each row's sensitivity to them."""

from collections.abc import Mapping
from copy import copy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from xaudit.arrays import to_numpy
from xaudit.errors import InputError
from xaudit.explainers.concepts.summary import (
    ConceptVector,
    build_concept_explanation,
    iter_summary_records,
)
from xaudit.games.layer import build_layer_accessor
from xaudit.models.capabilities import Differentiable
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


def run_tcav(explainer: Any, task: ExplanationTask, options: Mapping[str, Any]) -> Explanation:
    """Train the concept vectors of a captum `TCAV`, and convert them with `convert_cavs`.

    Args:
        explainer: The user's `TCAV`, which is not modified.
        task: The rows to explain.
        options: Keyword arguments of `compute_cavs`.
    """
    method = explainer.layer_attr_method
    method_name = type(method).__name__
    is_gradient = method_name == "LayerGradientXActivation" and not method.multiplies_by_inputs
    if explainer.attribute_to_layer_input or not is_gradient:
        raise InputError(
            f"The TCAV has layer_attr_method={method_name} and attribute_to_layer_input="
            f"{explainer.attribute_to_layer_input}, but xaudit needs plain gradients at a layer's "
            "output. Leave out layer_attr_method and attribute_to_layer_input."
        )
    if "experimental_sets" not in options:
        raise InputError("experimental_sets is missing. Pass captum's experimental_sets= to wrap.")
    # In the user's save_path, captum would load another model's vectors or overwrite them.
    explainer = copy(explainer)
    with TemporaryDirectory() as explainer.save_path:
        Path(explainer.save_path, explainer.model_id).mkdir()
        cavs = explainer.compute_cavs(**{**options, "force_train": True})
    keys = [
        "-".join(str(concept.id) for concept in concepts)
        for concepts in options["experimental_sets"]
    ]
    return convert_cavs([cavs[key][layer] for key in keys for layer in explainer.layers], task)


def convert_cavs(result: Any, task: ExplanationTask) -> Explanation:
    """Compute the sensitivities to captum's concept vectors.

    Args:
        result: A list of `CAV` objects. Of a pair of concepts only the first is used, because the
            second's direction is its negative.
        task: The rows to explain.

    Returns:
        Sensitivities, without a significance test.
    """
    if not task.model.supports(Differentiable) or not all(hasattr(cav, "stats") for cav in result):
        item_types = ", ".join(sorted({type(cav).__name__ for cav in result}))
        raise InputError(
            f"The result holds {item_types} objects, and model is a "
            f"{type(task.model.user_model).__name__}. Pass a list of captum's CAV objects, with "
            "the module they were made for."
        )
    layers = build_layer_accessor(task.model, [cav.layer for cav in result], flatten=True)
    gradients = layers.compute_gradients(task.inputs, task.target)
    vectors = []
    for cav in result:
        weights = to_numpy(cav.stats["weights"]).astype(float)
        unit_count = layers.get_unit_count(cav.layer)
        if weights.shape[1] != unit_count:
            raise InputError(
                f"The vectors have {weights.shape[1]} elements, but layer {cav.layer!r} has "
                f"{unit_count}. Pass the module that they were made for."
            )
        for concept in cav.concepts if len(cav.concepts) > 2 else cav.concepts[:1]:
            other_names = ", ".join(other.name for other in cav.concepts if other is not concept)
            direction = weights[list(cav.stats["classes"]).index(concept.id)]
            name = f"{concept.name} vs {other_names}"
            vectors.append(ConceptVector(name, cav.layer, direction, gradients[cav.layer]))
    records = [record for vector in vectors for record in iter_summary_records(task, vector)]
    return build_concept_explanation(task, vectors, records, is_flat=True)
