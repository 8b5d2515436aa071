"""The training loss of each prediction task."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from xaudit.models.output_spec import OutputSpec

type Loss = Callable[[Tensor, Tensor], Tensor]

MIN_PROBABILITY = 1e-12


def select_loss(output_spec: OutputSpec, returns_probabilities: bool) -> Loss:
    """Select squared error, binary cross-entropy or cross-entropy.

    Args:
        output_spec: The meaning of the module's outputs.
        returns_probabilities: Whether the trained layers end in a sigmoid or a softmax.

    Returns:
        A function of the module's outputs and the labels, which are class indices of shape
        (row_count,), or floats with one value per output.
    """

    def compute_loss(outputs: Tensor, labels: Tensor) -> Tensor:
        if output_spec.is_regression:
            return functional.mse_loss(outputs.reshape(labels.shape), labels)
        if output_spec.uses_sigmoid:
            outputs = outputs.reshape(labels.shape)
            if returns_probabilities:
                return functional.binary_cross_entropy(outputs.clamp(0, 1), labels.to(outputs))
            return functional.binary_cross_entropy_with_logits(outputs, labels.to(outputs))
        logits = outputs.clamp_min(MIN_PROBABILITY).log() if returns_probabilities else outputs
        return functional.cross_entropy(logits, labels)

    return compute_loss
