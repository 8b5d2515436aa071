"""Measure how an audit's time and memory scale: `python -m benchmarks.scale [SUITE ...]`."""

import argparse
import resource
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import scipy.sparse
from joblib.externals.loky import ProcessPoolExecutor
from PIL import Image

import xaudit
from benchmarks import tables
from benchmarks.harness import time_call


def measure_audit(model, X, **options):
    """Audit lime and shap, and format the time, the peak memory and the number of verdicts."""
    result, seconds, cpu_seconds = time_call(
        lambda: xaudit.audit(model, X, methods=["lime", "shap"], progress=False, **options)
    )
    decided_count = result.verdicts.verdict.isin(["pass", "fail"]).sum()
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return (
        f"{seconds:.1f} s ({cpu_seconds:.0f} s of CPU here), peak {peak_gib:.2f} GB, "
        f"{decided_count} checks decided"
    )


def measure_rows(row_count):
    """Audit rows of adult, drawn with replacement, on a booster with native categories."""
    dataset = tables.load_dataset("adult")
    X = dataset.X.astype(dict.fromkeys(dataset.X.select_dtypes(exclude="number"), "category"))
    train = X[:5000], dataset.y[:5000]
    model = tables.build_estimator("xgboost", tree_count=50, max_depth=4, enable_categorical=True)
    X_test = X[5000:].sample(row_count, replace=True, random_state=0)
    xaudit.explain(model.fit(*train), X_test[:30])  # loads the compiled kernels
    return measure_audit(model, X_test, y=dataset.y[X_test.index], train=train)


def measure_features(feature_count):
    """Audit 100 rows of a synthetic table in which 12 features determine the label."""
    X = np.random.default_rng(0).normal(size=(2100, feature_count))
    y = X[:, :10].sum(axis=1) + X[:, 10] * X[:, 11] > 0
    model = tables.build_estimator("xgboost", tree_count=30, max_depth=4).fit(X[100:], y[100:])
    return measure_audit(model, X[:100], train=(X[100:], y[100:]))


def predict_in_python(X):
    """Predict while holding the GIL, so that threads give no speed-up."""
    return [
        sum(max(a, b) * c for a, b, c in zip(row, row[1:], row[2:], strict=False))
        for row in X.tolist()
    ]


def measure_processes(process_count):
    """Audit a pure Python model with `process_count` worker processes, or None for no workers."""
    X = np.random.default_rng(0).normal(size=(200, 12))
    return measure_audit(predict_in_python, X, background=X[:80], processes=process_count)


def build_oversized_inputs():
    """Build one input over each limit. None of them uses much memory until it is copied."""
    shapes = (10**7 + 1, 2), (300, 10**5 + 1), (10**6, 501), (2, 3, 5000, 5000)
    arrays = [np.broadcast_to(0.0, shape) for shape in shapes]
    return [*arrays, scipy.sparse.csr_matrix((10**5, 10**4)), ["word " * 50_000]]


def write_oversized_files(directory):
    """Write one file over each limit, and return the command-line arguments that read each."""
    Path(directory, "long.csv").write_text("a,b\n" + "0,1\n" * (10**7 + 1))
    Path(directory, "wide.csv").write_text((",".join(map(str, range(10**5 + 1))) + "\n") * 20)
    Path(directory, "text.csv").write_text("a\n" + "word " * 50_000)
    Path(directory, "images").mkdir()
    Image.new("1", (8000, 8000)).save(Path(directory, "images", "large.png"))
    with Path(directory, "huge.csv").open("wb") as file:
        file.truncate(5 * 2**30)
    return ["long.csv", "wide.csv", "text.csv --text a", "images", "huge.csv"]


def limit_memory(headroom_bytes):
    """Limit the address space of this process to its current size plus `headroom_bytes`."""
    page_count = int(Path("/proc/self/statm").read_text().split()[0])
    max_bytes = page_count * resource.getpagesize() + headroom_bytes
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


def measure_rejections(headroom_bytes):
    """Time the rejection of oversized inputs, including imports and the command's startup."""
    durations = []
    with TemporaryDirectory() as directory:
        file_arguments = write_oversized_files(directory)
        limit_memory(headroom_bytes)  # subprocesses inherit the limit
        for X in build_oversized_inputs():
            start = time.perf_counter()
            with suppress(xaudit.InputError):
                xaudit.audit(len, X)
                raise AssertionError("xaudit.audit accepted an oversized X; expected InputError.")
            durations.append(time.perf_counter() - start)
        for arguments in file_arguments:
            command = [sys.executable, "-m", "xaudit", "audit", "builtins:len", *arguments.split()]
            start = time.perf_counter()
            process = subprocess.run(command, cwd=directory, stderr=subprocess.PIPE)
            durations.append(time.perf_counter() - start)
            assert b"the limit is" in process.stderr, process.stderr
    return ", ".join(f"{seconds:.2f} s" for seconds in durations)


# suite: [(title, function, argument)]
SUITES = {
    "rows": [(f"{count:,} rows", measure_rows, count) for count in (1000, 10_000, 100_000)],
    "wide": [("1,000 features", measure_features, 1000)],
    "workers": [("one process", measure_processes, None), ("two processes", measure_processes, 2)],
    "limits": [("refusals", measure_rejections, 2**29)],
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    for suite in parser.parse_args().suites or SUITES:
        for title, function, argument in SUITES[suite]:
            with ProcessPoolExecutor(1) as executor:  # a new process resets the peak memory
                print(f"{title}: {executor.submit(function, argument).result()}", flush=True)


if __name__ == "__main__":
    main()
