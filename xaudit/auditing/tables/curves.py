"""The tables of the curves and fits behind the verdicts."""

from collections.abc import Mapping
from dataclasses import astuple

import pandas as pd

from xaudit.auditing.diagnostics import CurvePoint, RandomizationStage, RetrainingFit
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.tables.methods import INTERVAL_COLUMNS


def build_deletion_curve_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (label, *point)
        for label, result in results.items()
        for point in result.diagnostics.deletion_curve
    ]
    return pd.DataFrame(records, columns=["method", *CurvePoint._fields])


def build_randomization_curve_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    records = [
        (label, layer, *astuple(similarities.compute_interval()), *means)
        for label, result in results.items()
        for layer, similarities, *means in result.diagnostics.randomization_stages
    ]
    mean_columns = RandomizationStage._fields[2:]
    return pd.DataFrame(records, columns=["method", "layer", *INTERVAL_COLUMNS, *mean_columns])


def build_retraining_table(results: Mapping[str, MethodResult]) -> pd.DataFrame:
    """Return the fits of the retrained models, of which a method may use only the first few."""
    fits = max((result.diagnostics.retraining_fits for result in results.values()), key=len)
    return pd.DataFrame(list(fits), columns=list(RetrainingFit._fields))
