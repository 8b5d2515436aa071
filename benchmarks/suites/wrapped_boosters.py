"""Default audits of calibrated, thresholded and Poisson boosters, against the plain booster's.

The target is at most three times the plain booster's time, which is a speed-up of a third.
"""

from functools import partial

from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import FixedThresholdClassifier

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison

ROW_COUNT = 100
TRAIN_COUNT = 1000
TARGET_SPEEDUP = 0.33
SETTINGS = [
    ("german", "lightgbm", "calibrated"),
    ("adult", "xgboost", "thresholded"),
    ("wine", "lightgbm", "Poisson"),
]


def build_comparison(name, family, variant):
    dataset = tables.load_dataset(name).to_numeric()
    X_train, y_train, X, y = dataset.split_rows(ROW_COUNT, TRAIN_COUNT, seed=1)
    if dataset.is_regression:  # a Poisson loss needs positive labels
        y_train = y_train - dataset.y.min() + 1
        y = y - dataset.y.min() + 1
    build_booster = partial(tables.build_estimator, family, dataset.is_regression)
    if variant == "Poisson":
        model = build_booster(objective="poisson" if family == "lightgbm" else "count:poisson")
    elif variant == "calibrated":
        model = CalibratedClassifierCV(build_booster())
    else:
        model = FixedThresholdClassifier(build_booster(), threshold=0.3)
    run_audit = partial(xaudit.audit, X=X, y=y, train=(X_train, y_train), progress=False)
    run_plain = partial(run_audit, build_booster().fit(X_train, y_train))
    return Comparison(
        f"Default audit of a {variant} booster, {ROW_COUNT} rows",
        f"{name}, {family}",
        partial(run_audit, model.fit(X_train, y_train)),
        {"the plain booster": (run_plain, TARGET_SPEEDUP)},
    )


def iter_comparisons():
    for setting in SETTINGS:
        yield build_comparison(*setting)
