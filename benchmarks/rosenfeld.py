"""Measure the time that D, R, F and S add to an audit: `python -m benchmarks.rosenfeld`."""

from functools import partial

import xaudit
from benchmarks import tables
from benchmarks.harness import time_call
from benchmarks.markdown import EMPTY_CELL, print_header, print_row

SETTINGS = [("german", "forest", 250), ("california", "lightgbm", 2000)]
TARGET_SECONDS = {"german": 15}
COLUMN_NAMES = (
    *("Data", "Model", "Audit alone, s", "Added, s", "Added, CPU s"),
    *("Target", "Best challenger", "D"),
)


def measure_overhead(name, family, test_count, train_count=10_000, sample_count=50):
    """Time an audit without and with Rosenfeld's metrics, and return the table row."""
    dataset = tables.load_dataset(name)
    X_train, y_train, X, y = dataset.split_rows(test_count, train_count, seed=0)
    model = tables.build_one_hot_pipeline(tables.build_estimator(family, dataset.is_regression))
    model.fit(X_train, y_train)
    run_audit = partial(xaudit.audit, model, X, y, train=(X_train, y_train), progress=False)
    run_audit(sample=5, checks="fidelity", rosenfeld=False)  # compiles the kernels
    _, base_seconds, base_cpu_seconds = time_call(
        partial(run_audit, sample=sample_count, rosenfeld=False)
    )
    result, seconds, cpu_seconds = time_call(partial(run_audit, sample=sample_count))
    best = result.black_box.iloc[0]
    return [
        name,
        family,
        f"{base_seconds:.1f}",
        f"{seconds - base_seconds:.1f}",
        f"{cpu_seconds - base_cpu_seconds:.1f}",
        str(TARGET_SECONDS.get(name, EMPTY_CELL)),
        best.challenger,
        f"{best.D:.3f} ({best.low:.3f} to {best.high:.3f})",
    ]


def main():
    print_header(COLUMN_NAMES)
    for setting in SETTINGS:
        print_row(measure_overhead(*setting))


if __name__ == "__main__":
    main()
