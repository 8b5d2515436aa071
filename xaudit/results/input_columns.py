"""The explained rows of a table, as one column per feature."""

import pandas as pd

from xaudit.arrays import to_numpy, to_pandas
from xaudit.results.explanation import Explanation


def get_input_table(explanation: Explanation) -> pd.DataFrame:
    """Get the explained rows as a frame; it has no columns unless they are a table.

    An array's columns are named after the features if there is one for each, else numbered.
    """
    data = explanation.data
    if data is None or explanation.data_kind != "table" or not explanation.has_input_features:
        return pd.DataFrame(index=range(len(explanation)))
    if isinstance(data, pd.DataFrame):
        return data.reset_index(drop=True)
    if hasattr(data, "columns"):
        return to_pandas(data)
    table = pd.DataFrame(to_numpy(data))
    if table.shape[1] == len(explanation.feature_names):
        table.columns = list(explanation.feature_names)
    return table


def get_feature_columns(explanation: Explanation) -> dict[int, pd.Series]:
    """Get the input values by feature index, for each feature that is a single table column."""
    table = get_input_table(explanation)
    column_names = set(table.columns)
    names = explanation.feature_names
    return {index: table[name] for index, name in enumerate(names) if name in column_names}
