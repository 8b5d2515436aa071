"""The contribution of each neuron or channel of a layer to the output."""

from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.arrays import FloatArray, iter_slices, to_numpy
from xaudit.errors import InputError
from xaudit.explainers.baselines import get_torch_adapter, resolve_baseline
from xaudit.explainers.concepts.summary import get_task_fields
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import DEFAULT_TOLERANCE
from xaudit.explainers.shapley.game_solvers import compute_exact_values, estimate_values
from xaudit.games.layer import build_layer_accessor, build_layer_game
from xaudit.optional import import_optional
from xaudit.results.concepts import NeuronExplanation
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

if TYPE_CHECKING:
    from xaudit.models.pytorch.layers import LayerAccessor

_MAX_EXACT_UNITS = 10
_MAX_UNITS = 4096


@register_explainer(
    "conductance",
    needs_gradients=True,
    on_embeddings=False,
    uses_baseline=True,
    kinds=("table", "image", "series"),
)
def compute_conductance(
    task: ExplanationTask, layer: Any = None, baseline: Any = None, steps: int = 64
) -> NeuronExplanation:
    """Compute each unit's share of the integrated gradients (Dhamdhere et al. 2019).

    Args:
        task: The rows to explain.
        layer: One layer name.
        baseline: The input at which the path starts, as for integrated gradients.
        steps: The number of points on the path.

    Returns:
        Contributions of shape (row_count, unit_count).
    """
    check_integer("steps", steps, minimum=2)
    get_torch_adapter(task)
    layers, layer_name = _resolve_single_layer(task, layer)
    model = layers.model
    baselines, reference = resolve_baseline(task, baseline)
    # captum hooks this module, whose output is one tensor of shape (rows, positions, units).
    identity = import_optional("torch", "torch").nn.Identity()
    explainer = import_optional("captum.attr", "torch").LayerConductance(model.forward, identity)
    batch_size = model.get_batch_size(task.inputs[0].nbytes)
    values = []
    for batch in iter_slices(len(task.inputs), batch_size // (steps + 1)):
        with layers.apply_edits({layer_name: identity}):
            conductances = explainer.attribute(
                model.to_tensor(task.inputs[batch]),
                model.to_tensor(np.broadcast_to(baselines, task.inputs.shape)[batch]),
                target=task.output_indices[batch].tolist(),
                n_steps=steps,
                internal_batch_size=max(batch_size, 2) if batch_size <= steps else None,
            )
        values.append(to_numpy(conductances.sum(dim=1)))
    return _build_explanation(task, layer_name, np.concatenate(values), reference=reference)


@register_explainer("neuron_shapley", needs_gradients=True, on_embeddings=False, is_sampled=True)
def compute_neuron_shapley(
    task: ExplanationTask,
    layer: Any = None,
    tolerance: float = DEFAULT_TOLERANCE,
    samples: int = 256,
) -> NeuronExplanation:
    """Compute Shapley values of a layer's units under mean ablation (Ghorbani and Zou 2020).

    Args:
        task: The rows to explain.
        layer: One layer name.
        tolerance: The relative standard error at which a row's sampling stops.
        samples: The maximum number of permutations for each row.

    Returns:
        Contributions of shape (row_count, unit_count), which are exact for up to 10 units.
    """
    layers, layer_name = _resolve_single_layer(task, layer)
    unit_count = layers.get_unit_count(layer_name)
    if unit_count > _MAX_UNITS:
        raise InputError(
            f"Layer {layer_name!r} has {unit_count:,} units, but the limit is {_MAX_UNITS:,}. "
            "Use 'conductance', or a narrower layer."
        )
    game = build_layer_game(layers, layer_name, task.inputs, task.target, task.background.inputs)
    empty_scores = game.evaluate_coalitions(np.zeros((1, unit_count), dtype=bool))[:, :, 0]
    full_scores = task.prediction

    def estimate_row(row: slice) -> FloatArray:
        return estimate_values(
            game.select_rows(row),
            full_scores[row],
            empty_scores[row],
            tolerance,
            samples,
            task.seed,
        )

    if unit_count <= _MAX_EXACT_UNITS:
        values = compute_exact_values(game)
        errors = np.broadcast_to(0, values.shape)
    else:
        estimates = task.model.map_batches(estimate_row, iter_slices(len(task.inputs), 1))
        values, errors = np.concatenate(estimates, axis=1)
    return _build_explanation(
        task,
        layer_name,
        values,
        base_values=empty_scores[:, 0],
        error=errors,
        reference=f"the mean activations of {task.background}",
    )


def _resolve_single_layer(task: ExplanationTask, layer: Any) -> tuple[LayerAccessor, str]:
    layers = build_layer_accessor(task.model, layer)
    if len(layers.names) > 1:
        raise InputError(
            f"layer has {len(layers.names)} names, but one was expected: the units of each layer "
            "account for the whole output. Pass one layer at a time."
        )
    return layers, layers.names[0]


def _build_explanation(
    task: ExplanationTask, layer_name: str, values: FloatArray, **fields: Any
) -> NeuronExplanation:
    names = tuple(f"{layer_name}[{unit_index}]" for unit_index in range(values.shape[1]))
    layer_names = (layer_name,) * len(names)
    return NeuronExplanation(values, names, layers=layer_names, **get_task_fields(task), **fields)
