"""The mutual information gap of a representation (Chen et al. 2018)."""

from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import IntArray
from xaudit.data.containers import read_table
from xaudit.errors import InputError
from xaudit.validation import check_integer


def compute_mutual_information_gap(codes: Any, factors: Any, bin_count: int = 10) -> pd.Series:
    """Score how far each known factor is encoded by one latent dimension alone.

    Args:
        codes: A table of latent codes, of shape (row_count, latent_dim).
        factors: A table of the true factors of the same rows, of shape (row_count, factor_count);
            or one factor, of shape (row_count,).
        bin_count: A column of numbers or dates with more distinct values is cut into this many
            quantile bins.

    Returns:
        For each factor, its highest mutual information with a dimension less its second highest,
        over its entropy. Each gap is from 0 to 1, and their mean is the usual score.
    """
    from sklearn.metrics import mutual_info_score

    check_integer("bin_count", bin_count, minimum=2)
    code_bins = _discretize_columns(codes, "codes", bin_count)
    factor_bins = _discretize_columns(factors, "factors", bin_count)
    if len(code_bins) != len(factor_bins):
        raise InputError(
            f"codes has {len(code_bins)} rows, but factors has {len(factor_bins)}. Pass the "
            "factors of the encoded rows."
        )
    gaps = {}
    for name, factor in factor_bins.items():
        if factor.nunique() < 2:
            raise InputError(f"Factor {name!r} has one value, but needs two or more. Leave it out.")
        information_scores = [mutual_info_score(factor, code) for _, code in code_bins.items()]
        second, first = sorted([0, *information_scores])[-2:]
        gaps[name] = (first - second) / mutual_info_score(factor, factor)
    return pd.Series(gaps, name="mutual_information_gap")


def _discretize_columns(data: Any, name: str, bin_count: int) -> pd.DataFrame:
    """Replace each value of a table by the index of its bin or category."""

    def discretize_column(column: pd.Series) -> IntArray:
        if column.dtype.kind not in "iufmM" or column.nunique() <= bin_count:
            return pd.factorize(column)[0]
        # Tied values share a bin, and their mean rank keeps a frequent value apart from the rest.
        return np.asarray((column.rank() - 1) * bin_count // len(column), dtype=int)

    if np.ndim(data) == 1:  # `read_table` would read a vector as one row
        data = pd.DataFrame(data)
    table = pd.DataFrame(read_table(data, name))
    if table.isna().any(axis=None):
        raise InputError(f"{name} has missing values, but none are allowed. Drop those rows.")
    return table.apply(discretize_column)
