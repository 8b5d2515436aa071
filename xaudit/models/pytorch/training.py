"""The built-in recipe that retrains a torch module, or only its last layer."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from xaudit.arrays import FloatArray, IntArray
from xaudit.errors import NotApplicableError
from xaudit.models.pytorch.cuda import use_exact_arithmetic
from xaudit.models.pytorch.losses import Loss
from xaudit.models.pytorch.optimizer import FusedAdam
from xaudit.models.pytorch.parameters import redraw_parameter
from xaudit.models.pytorch.state import copy_sharing_parameters
from xaudit.random_state import create_rng, derive_seed, fork_global_rng

STEP_COUNT = 300
LEARNING_RATE = 0.003
TABLE_BATCH_SIZE = 128
DEFAULT_BATCH_SIZE = 32


def describe_training(batch_size: int) -> str:
    """Describe `train_clone` for an audit's notes."""
    return (
        f"the built-in recipe: fresh parameters, then {STEP_COUNT} steps of Adam at rate "
        f"{LEARNING_RATE} on batches of {batch_size}, with cross-entropy or squared error"
    )


def train_clone(
    module: Module,
    forward_rows: Callable[[Module, IntArray], Tensor],
    labels: Tensor,
    seed: int,
    sample_weight: FloatArray | None,
    compute_loss: Loss,
    batch_size: int = TABLE_BATCH_SIZE,
) -> Module:
    """Train a copy of a module from reinitialized parameters.

    Args:
        module: The module to copy.
        forward_rows: Calls the copy on the training rows with the given indices.
        labels: What `compute_loss` takes, with rows on the first axis.
        seed: Seed of the initialization and the batches.
        sample_weight: Rows are drawn in proportion to these, of shape (row_count,), if given.
        compute_loss: Maps a batch's outputs and labels to the loss.
        batch_size: Rows per step.

    Returns:
        The trained copy, in eval mode.
    """
    clone = copy_sharing_parameters(module, unshared_names=dict(module.named_parameters()))
    rng = create_rng(seed, "batches")
    probabilities = None if sample_weight is None else sample_weight / sample_weight.sum()
    batch_size = min(batch_size, len(labels))
    with (
        fork_global_rng(seed),
        torch.inference_mode(False),
        torch.enable_grad(),
        use_exact_arithmetic(labels.device),
    ):
        clone.cpu()  # each device type has its own random stream
        for name, parameter in clone.named_parameters():
            redraw_parameter(parameter, derive_seed(seed, name))  # covers those no layer resets
            parameter.requires_grad_()
        for layer in clone.modules():
            getattr(layer, "reset_parameters", lambda: None)()
        clone.to(labels.device).train()
        optimizer = FusedAdam(clone.parameters(), LEARNING_RATE)
        for _ in range(STEP_COUNT):
            row_indices = rng.choice(
                len(labels), batch_size, replace=probabilities is not None, p=probabilities
            )
            compute_loss(forward_rows(clone, row_indices), labels[row_indices]).backward()
            optimizer.apply_gradients()
    return clone.eval()


def check_linear_head(module: Module, head_name: str) -> None:
    """Raise `NotApplicableError` unless `head_name` names a `Linear` layer of `module`."""
    if not isinstance(dict(module.named_modules()).get(head_name), torch.nn.Linear):
        raise NotApplicableError(
            f"The model's last layer, {head_name!r}, isn't linear, so it can't be retrained alone. "
            "Pass fit='all', a function, or models trained on permuted labels."
        )


def train_head(
    module: Module,
    head_name: str,
    parameter_names: list[str],
    head_inputs: Tensor,
    labels: Tensor,
    seed: int,
    sample_weight: FloatArray | None,
    compute_loss: Loss,
) -> Module:
    """Retrain a module's last layer on precomputed activations.

    Args:
        module: The module to copy.
        head_name: The name of its last layer, a `Linear`.
        parameter_names: The qualified names of that layer's parameters.
        head_inputs: The layer's float32 inputs, of shape (row_count, unit_count).
        labels: What `compute_loss` takes, with rows on the first axis.
        seed: Seed of the initialization and the batches.
        sample_weight: As for `train_clone`.
        compute_loss: Maps the layer's outputs and the labels to the loss.

    Returns:
        A copy of `module` that shares all other parameters with it.
    """
    head = module.get_submodule(head_name)
    if head_inputs.shape[1] != head.in_features:
        raise NotApplicableError(
            f"The model's last layer, {head_name!r}, takes {head.in_features} inputs but receives "
            f"{head_inputs.shape[1]} per row, so it is applied per position and can't be retrained "
            "alone. Pass fit='all'."
        )
    trained_head = train_clone(
        copy_sharing_parameters(head, unshared_names=("weight", "bias")).float(),
        lambda clone, row_indices: clone(head_inputs[row_indices]),
        labels,
        seed,
        sample_weight,
        compute_loss,
    )
    clone = copy_sharing_parameters(module, unshared_names=parameter_names)
    clone.get_submodule(head_name).load_state_dict(trained_head.state_dict())
    return clone
