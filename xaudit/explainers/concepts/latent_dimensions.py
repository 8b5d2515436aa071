"""`xaudit.fit_autoencoder`, whose latent dimensions serve as concepts."""

from typing import TYPE_CHECKING, Any

import numpy as np

from xaudit.errors import InputError
from xaudit.optional import import_optional
from xaudit.random_state import fork_global_rng
from xaudit.tasks.builder import build_task

if TYPE_CHECKING:
    from xaudit.counterfactuals.autoencoder import Autoencoder


def fit_autoencoder(
    X: Any, *, beta: float = 1.0, features: Any = None, seed: int = 0
) -> Autoencoder:
    """Train a small β-VAE (Higgins et al. 2017).

    Args:
        X: A table, images or series, of at most 4,096 elements per row.
        beta: The weight of the KL divergence from the prior. Above 1, fewer latent dimensions are
            used, and the reconstruction is less exact.
        features: As for `explain`, where the shape of X leaves its data kind open.
        seed: The seed of the initial weights and of training.

    Returns:
        The autoencoder, with the methods `encode`, `decode` and `build_concepts`.
    """
    import_optional("torch", "torch")
    from xaudit.counterfactuals.autoencoder import Autoencoder

    # The task only encodes X, so its model is a constant.
    task = build_task(
        lambda rows: np.zeros(len(rows)),
        X,
        task="regression",
        features=features,
        seed=seed,
        min_background_rows=1,
    )
    if task.codec.kind not in ("table", "image", "series"):
        raise InputError(f"X is {task.codec.kind} data, but must be a table, images or series.")
    with fork_global_rng(seed):
        return Autoencoder(task.background, beta)
