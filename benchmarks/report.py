"""Measure the file size and write time of a large report: `python -m benchmarks.report`."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

import xaudit
from benchmarks.harness import time_call

ROW_COUNT = 10_000


def main():
    values, y = make_classification(ROW_COUNT, 30, n_informative=20, random_state=0)
    X = pd.DataFrame(values).add_prefix("measurement ")
    model = LogisticRegression().fit(X, y)
    methods = ["shap", "lime", lambda model, inputs, target: inputs.abs()]
    result = xaudit.audit(
        model, X, background=X[:100], methods=methods, checks=["sparsity"], rosenfeld=False
    )
    with TemporaryDirectory() as directory:
        path = Path(directory, "report.html")
        _, seconds, cpu_seconds = time_call(partial(result.to_html, path))
        print(
            f"{ROW_COUNT:,} rows, 30 columns, 3 methods: {path.stat().st_size / 1e6:.1f} MB in "
            f"{seconds:.1f} s ({cpu_seconds:.1f} s of CPU)"
        )


if __name__ == "__main__":
    main()
