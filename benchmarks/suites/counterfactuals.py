"""Counterfactuals against DiCE and alibi. The error is the mean distance of the valid results.

A peer that isn't installed is skipped; the environment of `make test-alibi` has both.
`python -m benchmarks.suites.counterfactuals` prints the quality metrics of each method.
"""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
from sklearn.neural_network import MLPClassifier

import xaudit
from benchmarks import tables
from benchmarks.harness import Comparison
from benchmarks.markdown import print_header, print_row

ROW_COUNT = 200
DICE_ROW_COUNT = 20
ALIBI_ROW_COUNT = 2
METRICS = ["coverage", "validity", "features_changed", "proximity", "diversity", "implausibility"]


def build_classifier(family):
    if family == "mlp":
        return MLPClassifier(64, early_stopping=True, random_state=0)
    return tables.build_estimator(family)


def iter_settings():
    """Yield (setting, model, X_train, X). Rows with missing values are last: DiCE rejects them."""
    for name in ("german", "adult"):
        X_train, y_train, X, _ = tables.load_dataset(name).split_rows(ROW_COUNT, 5000, seed=1)
        X = X.iloc[np.argsort(X.isna().any(axis=1).to_numpy(), kind="stable")]
        for family in ("forest", "mlp"):
            model = tables.build_one_hot_pipeline(build_classifier(family)).fit(X_train, y_train)
            yield f"{name}, {family}", model, X_train, X


def build_dice_explainer(background, model):
    import dice_ml

    numeric_names = background.select_dtypes("number").columns.tolist()
    frame = background.dropna().assign(outcome=0)
    data = dice_ml.Data(dataframe=frame, continuous_features=numeric_names, outcome_name="outcome")
    return dice_ml.Dice(data, dice_ml.Model(model, backend="sklearn"), "random")


def compute_mean_distance(result, model, background, X):
    """Compute the mean `proximity` of xaudit's or a peer's `result` on the peer's rows `X`."""
    result = result[: len(X)] if isinstance(result, xaudit.Explanation) else result
    explanation = xaudit.explain(model, X, result, background=background)
    return np.nanmean(xaudit.measure("proximity", explanation, model, background=background))


def iter_dice_comparisons():
    for setting, model, X_train, X in iter_settings():
        explainer = build_dice_explainer(X_train, model)
        X_peer = X[:DICE_ROW_COUNT]
        run_peer = partial(explainer.generate_counterfactuals, X_peer, total_CFs=4, random_seed=0)
        yield Comparison(
            f"Counterfactuals, {ROW_COUNT} rows",
            setting,
            partial(xaudit.explain, model, X, "counterfactual", background=X_train),
            {"DiCE, random": (run_peer, 10)},
            partial(compute_mean_distance, model=model, background=X_train, X=X_peer),
            peer_fraction=DICE_ROW_COUNT / ROW_COUNT,
        )


def iter_alibi_comparisons():
    """Use a smooth model of numeric inputs, because alibi's gradient search fails on a forest."""
    import tensorflow as tf
    from alibi.explainers import Counterfactual

    tf.compat.v1.disable_v2_behavior()
    dataset = tables.load_dataset("german").to_numeric()
    X_train, y_train, X, _ = dataset.split_rows(ROW_COUNT, 5000, seed=1)
    model = build_classifier("mlp").fit(X_train, y_train)
    explainer = Counterfactual(model.predict_proba, (1, X.shape[1]), target_proba=0.6, tol=0.09)
    X_peer = X[:ALIBI_ROW_COUNT]
    yield Comparison(
        f"Counterfactuals, {ROW_COUNT} rows",
        "german as numbers, mlp",
        partial(xaudit.explain, model, X, "counterfactual", background=X_train),
        {"alibi": (lambda: [explainer.explain(row[None]) for row in X_peer], 20)},
        partial(compute_mean_distance, model=model, background=X_train, X=X_peer),
        peer_fraction=ALIBI_ROW_COUNT / ROW_COUNT,
    )


def iter_comparisons():
    if find_spec("dice_ml"):
        yield from iter_dice_comparisons()
    if find_spec("alibi"):
        yield from iter_alibi_comparisons()


def print_quality(row_count=50):
    """Print the mean of each of `METRICS` for each setting and method."""
    warnings.simplefilter("ignore")
    print_header(["Setting", "Method", *(f"`{name}`" for name in METRICS)])
    for setting, model, X_train, X in iter_settings():
        methods = {f"`{name}`": name for name in ("counterfactual", "nearest_row")}
        methods["DiCE, random"] = xaudit.wrap(partial(build_dice_explainer, X_train))
        for label, method in methods.items():
            explanation = xaudit.explain(model, X[:row_count], method, background=X_train)
            means = [
                np.nanmean(xaudit.measure(name, explanation, model, background=X_train))
                for name in METRICS
            ]
            print_row([setting, label, *(f"{mean:.2f}" for mean in means)])


if __name__ == "__main__":
    print_quality()
