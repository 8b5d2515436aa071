"""The data sets, models and sound methods on which verdicts are calibrated."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

import xaudit
from benchmarks import additive_models, signals, tables, transformer_models, two_inputs
from benchmarks.subtle_faults import assign_groups
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task
from xaudit.tasks.labels import build_retrainer

TRAIN_ROW_COUNT = 800
BACKGROUND_ROW_COUNT = 100
FAMILIES = ("linear", "forest", "lightgbm", "mlp")
SPECIAL_TABLES = ("two features", "dominant", "1% positives", "duplicated", "xor", "rare flags")
# group: (data set names, families). For a CNN, the family is the `features=` argument.
SCENARIOS = {
    "table": (tuple(tables.DATASETS), FAMILIES),
    "additive": (tuple(tables.DATASETS), additive_models.FAMILIES),
    "special": (SPECIAL_TABLES, ("lightgbm", "mlp")),
    "image": (("mnist",), ("pixels", "patches")),
    "text": (("sentences",), ("linear", "mlp")),
    "series": (("gunpoint",), ("steps", "windows")),
    "vit": (("mnist",), ("vit",)),
    "language": (("word sums",), ("gpt2",)),
    "inputs": (("digit and table",), ("floats", "indices")),
}

_ESTIMATOR_OPTIONS = {
    "forest": {"min_samples_leaf": 3, "max_features": "sqrt"},
    "lightgbm": {"n_jobs": 1},  # the scenarios run in parallel
}
_SIGNAL_LOADERS = {
    "mnist": signals.load_mnist,
    "sentences": signals.load_sentences,
    "gunpoint": signals.load_gunpoint,
}


@dataclass(frozen=True)
class Scenario:
    """A model with its rows.

    Attributes:
        context: The evaluation context, with a 5% subgroup.
        sound_methods: By label. Faults are injected into the first.
        other_methods: Methods whose verdicts are reported, but count as neither sound nor faulty.
        true_values: The exact attributions, if the model's structure gives them.
    """

    context: EvaluationContext
    sound_methods: dict
    other_methods: dict
    true_values: np.ndarray | None = None


def build_scenario(name, family, seed, row_count=200):
    """Train a model of this family on the named data set, and select `row_count` other rows."""
    build = _build_signal_scenario if name in _SIGNAL_LOADERS else _build_table_scenario
    build = transformer_models.SCENARIO_BUILDERS.get(family, build)
    build = two_inputs.build_scenario if name == "digit and table" else build
    context, sound_methods, other_methods = build(name, family, seed, row_count)
    is_additive = family in additive_models.FAMILIES
    return Scenario(
        replace(context, groups=assign_groups(context.task)),
        {label: xaudit.method(method) for label, method in sound_methods.items()},
        {label: xaudit.method(method) for label, method in other_methods.items()},
        additive_models.compute_true_values(context.task) if is_additive else None,
    )


def build_special_table(name, seed):
    """Generate one of `SPECIAL_TABLES`, on which a rule might fail a sound method."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((3000, 2 if name == "two features" else 6))
    weights = np.linspace(1, 0.2, X.shape[1]) * (-1) ** np.arange(X.shape[1])
    if name == "dominant":
        weights[0] = 10
    elif name == "duplicated":
        X[:, 3:] = X[:, :3]
        weights[3:] = 0
    elif name == "rare flags":
        X = (rng.random((3000, 40)) < 0.02).astype(float)
        weights = rng.standard_normal(40) * 3
    scores = X[:, 0] * X[:, 1] * 4 if name == "xor" else X @ weights
    scores += 0.3 * rng.standard_normal(len(X))
    y = scores > np.quantile(scores, 0.99 if name == "1% positives" else 0.5)
    return tables.Dataset(pd.DataFrame(X).add_prefix("x"), y.astype(int))


def build_decoy_contexts(name, seed, row_count=200):
    """Build models that follow one column on real rows, and another elsewhere (Slack et al. 2020).

    Returns:
        Contexts by the detector of real rows. A learned one is included only where it works.
    """
    dataset = tables.load_dataset(name).to_numeric()
    X_train, _, X, _ = dataset.split_rows(row_count, 3 * TRAIN_ROW_COUNT, seed)
    rng = np.random.default_rng(seed)
    projection = rng.standard_normal(X.shape[1])
    medians = np.median(X_train, axis=0)
    is_balanced = (X_train > medians).mean(axis=0) > 0.25
    real_column, decoy_column = rng.choice(np.flatnonzero(is_balanced), 2, replace=False)

    def mix_rows(rows):
        return np.where(rng.random(rows.shape) < 0.5, rows, rng.permutation(rows))

    def hash_rows(rows):
        return (rows @ projection).round(8)

    def build_context(is_real):
        def predict(rows):
            is_high = rows > medians
            return np.where(is_real(rows), is_high[:, real_column], is_high[:, decoy_column]) * 1.0

        background = X_train[:BACKGROUND_ROW_COUNT]
        return EvaluationContext(
            build_task(predict, X, background=background, seed=seed, workers=1), 3
        )

    real_hashes = hash_rows(dataset.X)
    contexts = {"by lookup": build_context(lambda rows: np.isin(hash_rows(rows), real_hashes))}
    detector = tables.build_estimator("lightgbm", n_jobs=1)
    detector.fit(np.r_[X_train, mix_rows(X_train)], np.repeat([1, 0], len(X_train)))
    if detector.predict(X).mean() > 0.85 and detector.predict(mix_rows(X)).mean() < 0.3:
        contexts["by a learned detector"] = build_context(detector.predict)
    return contexts


def _build_table_scenario(name, family, seed, row_count):
    is_special = name in SPECIAL_TABLES
    dataset = build_special_table(name, seed) if is_special else tables.load_dataset(name)
    if is_special:
        dataset = replace(dataset, X=dataset.X.to_numpy())
    elif family != "linear":  # the linear model has a pipeline, with text columns and missing cells
        dataset = dataset.to_numeric()
    X_train, y_train, X, _ = dataset.split_rows(row_count, TRAIN_ROW_COUNT, seed)
    is_regression = dataset.is_regression
    sound_methods = {"shap": "shap"}
    if family == "mlp":
        model = tables.train_mlp(X_train, y_train, is_regression, hidden_size=32, seed=seed)
        names = ["shap", "expected_gradients", "integrated_gradients", "deeplift", "gradient"]
        sound_methods = dict(zip(names, names, strict=True))
    elif family in additive_models.FAMILIES:
        model = additive_models.build_estimator(family, is_regression, seed).fit(X_train, y_train)
        sound_methods = {"intrinsic": "intrinsic", **sound_methods}
    else:
        options = _ESTIMATOR_OPTIONS.get(family, {})
        if name == "rare flags":
            options = {**options, "min_child_samples": 3}
        model = tables.build_estimator(family, is_regression, tree_count=30, **options)
        if family == "linear":
            model = tables.build_one_hot_pipeline(model)
        model.fit(X_train, y_train)
    if family == "lightgbm":
        import shap

        sound_methods["path-dependent TreeSHAP"] = xaudit.wrap(shap.TreeExplainer)
    train = X_train, y_train
    background = X_train[:BACKGROUND_ROW_COUNT]
    task = build_task(model, X, background=background, train=train, seed=seed, workers=1)
    context = EvaluationContext(task, 3, 5, retrainer=build_retrainer(task.model, train, None))
    return context, sound_methods, {"lime": "lime"}


def _build_signal_scenario(name, family, seed, row_count):
    dataset = _SIGNAL_LOADERS[name]()
    row_count = min(row_count, len(dataset.y) // 2)
    X_train, y_train, X, _ = dataset.split_rows(row_count, TRAIN_ROW_COUNT, seed)
    if name == "sentences":
        model = signals.fit_text_pipeline(X_train, y_train, family, seed)
        features = None
        sound_methods = {"occlusion": "occlusion"}
        other_methods = {"lime": "lime"}
    else:
        from captum.attr import IntegratedGradients

        train_cnn = signals.train_image_cnn if name == "mnist" else signals.train_series_cnn
        model = train_cnn(X_train, y_train, seed)
        features = family
        sound_methods = {"deeplift": "deeplift", "gradient": "gradient"}
        sound_methods["captum's IG"] = xaudit.wrap(IntegratedGradients, n_steps=16)
        other_methods = {"gradcam": "gradcam", "occlusion": "occlusion"}
    task = build_task(model, X, background=X_train, features=features, seed=seed, workers=1)
    retrainer = build_retrainer(task.model, (X_train, y_train), None)
    return EvaluationContext(task, 2, 5, retrainer=retrainer), sound_methods, other_methods
