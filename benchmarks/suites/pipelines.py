"""One-hot pipelines. The peers get categories as codes, and a function that decodes them."""

from functools import partial

import pandas as pd

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison, RowCounter, compute_relative_error
from benchmarks.suites.black_box import match_peer_error, run_kernel_shap
from benchmarks.suites.lime import run_lime_package

ROW_COUNT = 200
SHAP_PEER_ROW_COUNT = 6
LIME_PEER_ROW_COUNT = 20


def encode_frame(X):
    """Return `X` as a float array, a function that decodes it, and the categorical indices."""
    codes = {}
    levels = {}
    for name in X.select_dtypes(exclude="number"):
        codes[name], levels[name] = pd.factorize(X[name], use_na_sentinel=False)

    def decode_frame(values):
        columns = dict(zip(X.columns, values.T, strict=True))
        columns |= {name: levels[name].take(columns[name].astype(int)) for name in levels}
        return pd.DataFrame(columns)

    categorical_indices = [X.columns.get_loc(name) for name in levels]
    return X.assign(**codes).to_numpy(float), decode_frame, categorical_indices


def iter_pipeline_comparisons(name, family):
    X_train, y_train, X, _ = tables.load_dataset(name).split_rows(ROW_COUNT, 2000, seed=1)
    model = tables.build_one_hot_pipeline(tables.build_estimator(family)).fit(X_train, y_train)
    encoded, decode_frame, categorical_indices = encode_frame(pd.concat([X, X_train]))
    encoded_train = encoded[ROW_COUNT:]
    row_counter = RowCounter(model[-1], "predict_proba")
    setting = f"{name}, {family}"

    def predict(values):
        return model.predict_proba(decode_frame(values))

    def explain_rows(method="shap", background=X_train[:100], X=X, **options):
        return xaudit.explain(
            model, X, method, background=background, output="probability", target=1, **options
        ).values

    run_peer = partial(
        run_kernel_shap,
        lambda values: predict(values)[:, 1],
        encoded_train[:100],
        encoded[:SHAP_PEER_ROW_COUNT],
    )
    explain_subset = partial(explain_rows, X=X[:SHAP_PEER_ROW_COUNT])
    expected = explain_subset(tolerance=0.001, samples=20_000, seed=1)
    yield Comparison(
        f"SHAP through a pipeline, {ROW_COUNT} rows",
        setting,
        partial(match_peer_error(explain_subset, run_peer, expected), X=X),
        {"shap Kernel": (run_peer, 20)},
        partial(compute_relative_error, expected=expected),
        row_counter,
        SHAP_PEER_ROW_COUNT / ROW_COUNT,
    )
    run_peer = partial(
        run_lime_package,
        predict,
        encoded_train,
        is_regression=False,
        categorical_features=categorical_indices,
    )
    expected = run_peer(encoded[:4], sample_count=100_000, seed=1)
    yield Comparison(
        f"LIME through a pipeline, {ROW_COUNT} rows",
        setting,
        partial(explain_rows, "lime", X_train),
        {"lime": (partial(run_peer, encoded[:LIME_PEER_ROW_COUNT]), 20)},
        partial(compute_relative_error, expected=expected),
        row_counter,
        LIME_PEER_ROW_COUNT / ROW_COUNT,
    )


def iter_comparisons():
    yield from iter_pipeline_comparisons("german", "forest")
    yield from iter_pipeline_comparisons("adult", "linear")
