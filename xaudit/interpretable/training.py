"""The training loop of all networks: Adam, a proximal step and early stopping."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from xaudit.errors import InputError
from xaudit.interpretable.network import Criterion, Network
from xaudit.validation import check_integer, check_non_negative, check_positive

VALIDATION_INTERVAL = 10  # in steps
MIN_VALIDATION_ROWS = 10
MAX_VALIDATION_ROWS = 1000


@dataclass(kw_only=True, repr=False, eq=False)
class TrainingParameters:
    """The parameters that all network estimators have.

    Args:
        max_iter: Maximum number of Adam steps, over which the learning rate decays to zero.
        learning_rate: The initial learning rate.
        weight_decay: AdamW's decoupled weight decay.
        batch_size: Rows per step.
        validation_fraction: Fraction of the rows, up to 1,000, held out for early stopping. If
            that is under 10 rows, all `max_iter` steps run on all rows.
        n_iter_no_change: Training stops after this many steps without a lower validation loss,
            and the parameters with the lowest one are kept.
    """

    max_iter: int = 1000
    learning_rate: float = 0.01
    weight_decay: float = 0.01
    batch_size: int = 128
    validation_fraction: float = 0.15
    n_iter_no_change: int = 150

    def _check_parameters(self) -> None:
        """Raise `InputError` for an invalid parameter. A subclass adds its own parameters."""
        for name in ("max_iter", "batch_size", "n_iter_no_change"):
            check_integer(name, getattr(self, name))
        check_positive("learning_rate", self.learning_rate)
        check_non_negative("weight_decay", self.weight_decay)
        check_non_negative("validation_fraction", self.validation_fraction, upper_bound=1)


def train_network(
    network: Network,
    criterion: Criterion,
    arrays: Sequence[Tensor],
    parameters: TrainingParameters,
    generator: Generator,
) -> int:
    """Train a network in place.

    Args:
        network: The network, which is left in eval mode.
        criterion: The prediction task's loss for each row.
        arrays: What `network.compute_loss` takes, with rows on the first axis.
        parameters: The optimizer's and early stopping's parameters.
        generator: Source of the validation split and the batches.

    Returns:
        The number of steps that ran.
    """
    validation_indices, training_indices = _split_rows(len(arrays[0]), parameters, generator)
    validation_arrays = [array[validation_indices] for array in arrays]
    optimizer = torch.optim.AdamW(
        network.parameters(), weight_decay=parameters.weight_decay, fused=True
    )
    group = optimizer.param_groups[0]

    def get_step_sizes(parameter: Tensor) -> Tensor:
        state = optimizer.state[parameter]
        second_moment = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"])
        return group["lr"] / (second_moment.sqrt() + group["eps"])

    best_loss = math.inf
    best_step = 0
    best_state = None
    batches: list[Tensor] = []
    batch_count = max(len(training_indices) // parameters.batch_size, 1)
    network.train()
    for step in range(1, parameters.max_iter + 1):
        if not batches:
            order = torch.randperm(len(training_indices), generator=generator)
            batches = list(training_indices[order].tensor_split(batch_count))
        row_indices = batches.pop()
        decay = (1 + math.cos(math.pi * (step - 1) / parameters.max_iter)) / 2
        group["lr"] = parameters.learning_rate * decay
        network.compute_loss(criterion, *(array[row_indices] for array in arrays)).backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            network.apply_proximal_step(get_step_sizes)
        if len(validation_indices) and step % VALIDATION_INTERVAL == 0:
            loss = network.eval().compute_loss(criterion, *validation_arrays).item()
            network.train()
            if loss < best_loss:
                best_loss = loss
                best_step = step
                best_state = {name: value.clone() for name, value in network.state_dict().items()}
            elif step - best_step >= parameters.n_iter_no_change:
                break
    if best_state is not None:
        network.load_state_dict(best_state)
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise InputError(
            f"Training diverged with learning_rate={parameters.learning_rate}. Pass a lower one."
        )
    network.eval()
    return step


def _split_rows(
    row_count: int, parameters: TrainingParameters, generator: Generator
) -> tuple[Tensor, Tensor]:
    """Return the indices of the validation rows, which may be none, and of the training rows."""
    validation_count = min(int(row_count * parameters.validation_fraction), MAX_VALIDATION_ROWS)
    if validation_count < MIN_VALIDATION_ROWS:
        validation_count = 0
    order = torch.randperm(row_count, generator=generator)
    return order[:validation_count], order[validation_count:]
