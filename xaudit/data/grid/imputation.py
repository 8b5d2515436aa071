"""Linear imputation of removed positions from adjacent ones, as in ROAD (Rong et al. 2022)."""

from functools import lru_cache
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray

_RIDGE_PENALTY = 1e-9  # toward the channel mean; it matters only if all positions are removed


def impute_from_neighbors(row: FloatArray, channel_means: FloatArray) -> FloatArray:
    """Solve for the values at which each NaN equals the weighted mean of its neighbors.

    Args:
        row: One encoded input of shape (channel_count, *spatial_shape).
        channel_means: The value of each channel if it is entirely NaN, of shape (channel_count,).

    Returns:
        An imputed copy of `row`.
    """
    from scipy import sparse
    from scipy.sparse.linalg import splu

    channels = row.reshape(len(row), -1).copy()
    laplacian = _build_laplacian(row.shape[1:])
    factorized_mask = None
    for channel, mean in zip(channels, channel_means, strict=True):
        is_removed = np.isnan(channel)
        if not is_removed.any():
            continue
        if factorized_mask is None or not np.array_equal(is_removed, factorized_mask):
            factorized_mask = is_removed
            equations = laplacian[is_removed]
            penalty = _RIDGE_PENALTY * sparse.identity(is_removed.sum())
            solver = splu((equations[:, is_removed] + penalty).tocsc())
        deviations = np.where(is_removed, 0.0, channel - mean)
        channel[is_removed] = mean + solver.solve(-equations @ deviations)
    return channels.reshape(row.shape)


@lru_cache(maxsize=4)
def _build_laplacian(spatial_shape: tuple[int, ...]) -> Any:
    """Build the sparse graph Laplacian of a grid, in which diagonal edges have half the weight."""
    from scipy import sparse

    path_graphs = [sparse.eye(length, k=1) + sparse.eye(length, k=-1) for length in spatial_shape]
    adjacency = path_graphs[0]
    if len(spatial_shape) == 2:
        adjacency = sparse.kronsum(path_graphs[1], path_graphs[0]) + sparse.kron(*path_graphs) / 2
    elif len(spatial_shape) == 3:  # the six neighbors that share a face
        adjacency = sparse.kronsum(sparse.kronsum(path_graphs[2], path_graphs[1]), path_graphs[0])
    return sparse.csr_matrix(sparse.diags(np.ravel(adjacency.sum(axis=1))) - adjacency)
