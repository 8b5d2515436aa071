"""Record seeded audits of every kind of data and explanation, or compare against a recording.

Run `python -m benchmarks.snapshot record DIRECTORY` before a refactoring, and
`python -m benchmarks.snapshot compare DIRECTORY` after it. Further arguments select audits by name.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import xaudit
from xaudit.metrics import METRICS

AUDIT_OPTIONS = {"perturbations": 2, "permutations": 3, "progress": False}
TRUTH_METRICS = [name for name, metric in METRICS.items() if "other" in metric.option_names]
SLOW_METRICS = ["optimality_gap", "remove_and_retrain"]
OPTIONAL_METRICS = [name for name in METRICS if name not in TRUTH_METRICS + SLOW_METRICS]
# Text columns whose wording may change; the remaining columns are compared.
PROSE_COLUMNS = ["reason", "note", "variant"]
TABLES = [
    *("verdicts", "scores", "ranking", "robustness", "disagreement", "rows", "worst_rows"),
    *("deletion_curves", "randomization_curves", "retraining", "subgroups", "gaps", "not_scored"),
    *("rosenfeld", "black_box", "challengers", "logic"),
]
WORDS = ["good", "fine", "great", "bad", "poor", "awful", "the", "a", "film", "plot", "was", "is"]


def make_table(row_count=240):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(row_count, 5)).round(2), columns=list("abcde"))
    return table, (2 * table.a - table.b + table.c * table.d).to_numpy()


def make_texts():
    rng = np.random.default_rng(0)
    return [" ".join(rng.choice(WORDS, rng.integers(4, 9))) for _ in range(30)]


def make_network(build_layers):
    import torch

    with torch.random.fork_rng():
        torch.manual_seed(0)
        return torch.nn.Sequential(*build_layers(torch.nn)).eval()


def make_mlp():
    return make_network(lambda nn: [nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 2)])


def make_cnn():
    return make_network(
        lambda nn: [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(100, 3)]
    )


def audit_table(model, table, labels, methods, **options):
    train = table[20:], labels[20:]
    return xaudit.audit(
        model, table[:20], labels[:20], train=train, methods=methods, **AUDIT_OPTIONS, **options
    )


def audit_pipeline():
    table, scores = make_table()
    table["color"] = np.where(table.e > 0, "red", "blue")
    labels = np.where(scores > 0, "yes", "no")
    encoder = make_column_transformer((OneHotEncoder(), ["color"]), remainder=StandardScaler())
    model = make_pipeline(encoder, RandomForestClassifier(8, random_state=0)).fit(table, labels)
    options = {"groups": "color", "features": {"cd": ["c", "d"]}, "limits": {"gini": 0.2}}
    return audit_table(model, table, labels, ["shap", "lime"], **options)


def audit_regression():
    table, scores = make_table()
    model = GradientBoostingRegressor(n_estimators=15, random_state=0).fit(table, scores)
    methods = {
        "sampled": xaudit.method("shap", exact=False, samples=64),
        "slopes": xaudit.method("lime", binned=False, samples=200),
        "magnitudes": lambda model, X, target: X.abs(),
        "precomputed": table[:20].to_numpy(),
    }
    return audit_table(model, table, scores, methods, truth=[2, -1, 0, 0, 0], rosenfeld=False)


def audit_mlp():
    table, scores = make_table()
    methods = ["integrated_gradients", "expected_gradients", "deeplift", "gradient"]
    options = {"metrics": OPTIONAL_METRICS, "rosenfeld": False}
    return audit_table(make_mlp(), table.to_numpy(), (scores > 0) * 1, methods, **options)


def audit_counterfactuals():
    table, scores = make_table()
    model = LogisticRegression().fit(table, scores > 0)
    recourse = xaudit.method("recourse", graph={"b": ["a"]})
    methods = ["counterfactual", "nearest_row", "mace", recourse]
    options = {"checks": ["fidelity", "sparsity"], "metrics": ["validity_after_retraining"]}
    return audit_table(model, table, scores > 0, methods, rosenfeld=False, **options)


def audit_global_methods():
    table, scores = make_table()
    model = LogisticRegression().fit(table, scores > 0)
    methods = ["tree_proxy", "mean_attribution", "submodular_pick", "least_core"]
    return audit_table(model, table, scores > 0, methods, rosenfeld=False)


def audit_concepts():
    table, _ = make_table()
    concepts = {"high a": table.nlargest(20, "a"), "low b": table.nsmallest(20, "b")}
    methods = [
        xaudit.method("tcav", layer="1", concepts=concepts),
        xaudit.method("neuron_shapley", layer="1"),
    ]
    options = {"background": table[20:], "methods": methods, "rosenfeld": False}
    return xaudit.audit(make_mlp(), table[:20], **options, **AUDIT_OPTIONS)


def audit_images(methods, **options):
    images = np.random.default_rng(0).random((30, 3, 12, 12), dtype=np.float32)
    options |= {"background": images[8:], "methods": methods}
    return xaudit.audit(make_cnn(), images[:8], **options, **AUDIT_OPTIONS)


def audit_pixels():
    methods = ["gradcam", "gradient", "occlusion", xaudit.method("fido", steps=3)]
    return audit_images(methods, metrics=["irof", "region_perturbation"])


def audit_superpixels():
    methods = ["lime", "deeplift", "gradient", xaudit.method("shap", samples=2)]
    return audit_images(methods, features="superpixels")


def audit_series():
    def model(series):
        return series[:, 0, :8].sum(axis=1) * series[:, 1, 20]

    series = np.random.default_rng(0).normal(size=(24, 2, 24))
    return xaudit.audit(model, series[:8], background=series[8:], **AUDIT_OPTIONS)


def audit_text_function():
    def model(texts):
        return [text.count("good") - text.count("bad") * text.count("film") for text in texts]

    return xaudit.audit(model, make_texts()[:12], background=make_texts(), **AUDIT_OPTIONS)


def audit_transformer():
    import torch
    import transformers

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    tokenizer = transformers.BertTokenizer(vocab={token: i for i, token in enumerate(tokens)})
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.BertForSequenceClassification(config).eval()
    methods = ["integrated_gradients", "gradient", "occlusion"]
    return xaudit.audit((model, tokenizer), make_texts()[:8], methods=methods, **AUDIT_OPTIONS)


AUDITS = {
    "pipeline": audit_pipeline,
    "regression": audit_regression,
    "mlp": audit_mlp,
    "counterfactuals": audit_counterfactuals,
    "global_methods": audit_global_methods,
    "concepts": audit_concepts,
    "pixels": audit_pixels,
    "superpixels": audit_superpixels,
    "series": audit_series,
    "text_function": audit_text_function,
    "transformer": audit_transformer,
}


def iter_columns(result):
    """Yield the name and values of every compared column and explanation array."""
    for table_name in TABLES:
        table = getattr(result, table_name).drop(columns=PROSE_COLUMNS, errors="ignore")
        for column_name, column in table.items():
            yield f"{table_name}.{column_name}", column.to_numpy()
    for label, explanation in result.explanations.items():
        for field_name in ("values", "base_values", "error", "prediction", "target"):
            yield f"{label}.{field_name}", np.asarray(getattr(explanation, field_name))


def compute_difference(expected, actual):
    """Return the largest absolute difference; infinity for other shapes, text or missing values."""
    if actual is None or expected.shape != actual.shape:
        return np.inf
    if expected.dtype.kind != "f" or actual.dtype.kind != "f":
        return 0.0 if str(expected.tolist()) == str(actual.tolist()) else np.inf
    is_equal = (expected == actual) | (np.isnan(expected) & np.isnan(actual))
    differences = np.abs(expected[~is_equal] - actual[~is_equal])
    return np.nan_to_num(differences, nan=np.inf).max(initial=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", help=", ".join(AUDITS))
    parser.add_argument("--tolerance", type=float, default=0.0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    mismatch_count = 0
    for name in arguments.names or AUDITS:
        result = AUDITS[name]()
        if arguments.action == "record":
            result.save(arguments.directory / name)
            print(name, result.verdicts.verdict.value_counts().to_dict())
            continue
        actual = dict(iter_columns(result))
        differences = {
            column: compute_difference(expected, actual.get(column))
            for column, expected in iter_columns(xaudit.load(arguments.directory / name))
        }
        mismatches = [key for key, value in differences.items() if value > arguments.tolerance]
        print(f"{name}: largest difference {max(differences.values()):.3g}", *mismatches)
        mismatch_count += len(mismatches)
    sys.exit(mismatch_count > 0)


if __name__ == "__main__":
    main()
