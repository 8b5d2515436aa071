"""Test data for the loaders."""

import numpy as np
import pandas as pd


def make_categorical_table():
    """Return a table whose categories look like numbers or missing values, and its labels."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"net pay": rng.normal(size=200).round(3), "code": rng.choice(["007", "None", "12"], 200)}
    )
    return table, ((table.code == "None") + table["net pay"] / 2 > 0.5).astype(int)
