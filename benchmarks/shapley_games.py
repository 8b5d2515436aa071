"""Games of one row against one baseline, on trees, MLPs, texts and image patches.

A game maps boolean coalitions of shape (coalition_count, player_count) to scores. Features that
equal the baseline aren't players, so no estimator gains from knowing that they are null.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

import xaudit
from benchmarks import signals, tables

ROW_COUNT = 4
_MAX_ENUMERATED_PLAYERS = 17
_REFERENCE_CALL_COUNT = 200_000


@dataclass(frozen=True)
class BenchmarkGame:
    """A game, with its Shapley values if a tree route gives them."""

    evaluate: Callable
    player_count: int
    exact_values: np.ndarray | None = None

    def explain(self, **options):
        """Explain the full coalition against the empty one with xaudit's `shap`."""
        full = np.ones((1, self.player_count))
        return xaudit.explain(
            lambda masks: self.evaluate(masks > 0.5), full, "shap", background=0 * full, **options
        )

    def compute_reference(self):
        """Return the Shapley values, and the norm of their standard errors.

        Games too large to enumerate use antithetic permutations, which are unbiased.
        """
        player_count = self.player_count
        if self.exact_values is not None:
            return self.exact_values, 0
        if player_count <= _MAX_ENUMERATED_PLAYERS:
            return self.explain(exact=True).values[0], 0
        rng = np.random.default_rng(0)
        draws = []
        for _ in range(_REFERENCE_CALL_COUNT // (100 * player_count)):
            ranks = rng.random((50, player_count)).argsort(axis=1)
            ranks = np.concatenate([ranks, player_count - 1 - ranks])
            coalitions = ranks[:, None] < np.arange(player_count + 1)[:, None]
            scores = self.evaluate(coalitions.reshape(-1, player_count)).reshape(100, -1)
            draws.append(np.take_along_axis(np.diff(scores), ranks, axis=1).mean(axis=0))
        return np.mean(draws, axis=0), np.sqrt(np.var(draws, axis=0, ddof=1).sum() / len(draws))


def _predict_mixed(predict, row, baseline, player_ids, coalitions):
    is_present = np.column_stack([coalitions, np.ones(len(coalitions), bool)])[:, player_ids]
    return np.asarray(predict(np.where(is_present, row, baseline)), float)


def _build_game(predict, row, baseline, feature_ids, exact_values=None):
    players = np.unique(feature_ids[row != baseline])
    player_ids = np.where(np.isin(feature_ids, players), np.searchsorted(players, feature_ids), -1)
    evaluate = partial(_predict_mixed, predict, row, baseline, player_ids)
    player_values = None if exact_values is None else exact_values[players]
    return BenchmarkGame(evaluate, len(players), player_values)


def build_table_games(name, family, **options):
    """Build games against the mean row. Boosters give margins, other classifiers probabilities."""
    if family != "mlp":
        options["n_jobs"] = 1
    fitted = tables.fit_model(name, family, ROW_COUNT, 3000, **options)
    baseline = fitted.X_train.mean(axis=0)
    predict = fitted.predict_target
    if family == "xgboost":
        predict = partial(fitted.model.predict, output_margin=True)
    exact_values = [None] * ROW_COUNT
    if family != "mlp":
        exact_values = xaudit.explain(
            fitted.model, fitted.X, background=baseline[None], target=fitted.target, exact=True
        ).values
    return [
        _build_game(predict, row, baseline, np.arange(len(row)), values)
        for row, values in zip(fitted.X, exact_values, strict=True)
    ]


def _predict_words(pipeline, words, output, coalitions):
    vectorizer = pipeline[0]
    # Adding the words' counts equals vectorizing the joined words, and is 20 times faster.
    counts = super(type(vectorizer), vectorizer).transform(words)
    columns = np.unique(counts.indices)
    weights = coalitions @ (counts[:, columns].toarray() * vectorizer.idf_[columns])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True).clip(min=1e-12)
    classifier = pipeline[-1]
    if hasattr(classifier, "coef_"):
        margins = weights @ classifier.coef_[0, columns] + classifier.intercept_[0]
    else:
        hidden = weights @ classifier.coefs_[0][columns] + classifier.intercepts_[0]
        margins = hidden.clip(min=0) @ classifier.coefs_[1][:, 0] + classifier.intercepts_[1][0]
    return margins if output == "margin" else 1 / (1 + np.exp(-margins))


def build_text_games(family, word_count, output="probability"):
    """Build games that delete the words of held-out sentences of `word_count` words."""
    X_train, y_train, X, _ = signals.load_sentences().split_rows(300, 700, seed=1)
    pipeline = signals.fit_text_pipeline(X_train, y_train, family)
    sentences = sorted(map(str.split, X), key=lambda words: abs(len(words) - word_count))
    return [
        BenchmarkGame(partial(_predict_words, pipeline, words, output), len(words))
        for words in sentences[:ROW_COUNT]
    ]


@cache
def _train_cnn(seed):
    X_train, y_train, X, y = signals.load_mnist().split_rows(100, 4000, seed)
    return signals.train_image_cnn(X_train, y_train, seed), X_train.mean(axis=0), X, y


def _predict_class(network, class_index, output, images):
    with torch.no_grad():
        logits = torch.cat([network(batch) for batch in torch.as_tensor(images).split(512)])
    return (logits if output == "margin" else logits.softmax(1))[:, class_index].numpy()


def build_patch_games(patch_size, fill, output, seed=0):
    """Build games that replace square patches of digits by "black" or by the "mean" image."""
    network, mean_image, X, y = _train_cnn(seed)
    patch_rows, patch_columns = np.indices((1, 28, 28))[1:] // patch_size
    baseline = mean_image * np.float32(fill == "mean")
    patch_ids = 28 * patch_rows + patch_columns
    return [
        _build_game(partial(_predict_class, network, label, output), image, baseline, patch_ids)
        for image, label in zip(X[:ROW_COUNT], y, strict=False)
    ]


# The estimator's constants were tuned on these games.
TUNING_INPUTS = {
    "german, forest": partial(build_table_games, "german", "forest", tree_count=50),
    "taiwan, XGBoost of depth 3": partial(build_table_games, "taiwan", "xgboost", max_depth=3),
    "ames, LightGBM": partial(build_table_games, "ames", "lightgbm"),
    "adult, MLP": partial(build_table_games, "adult", "mlp"),
    "taiwan, MLP": partial(build_table_games, "taiwan", "mlp"),
    "16 words, linear": partial(build_text_games, "linear", 16),
    "29 words, MLP": partial(build_text_games, "mlp", 29),
    "4 × 4 patches, black, probability": partial(build_patch_games, 4, "black", "probability"),
    "4 × 4 patches, mean, logit": partial(build_patch_games, 4, "mean", "margin"),
}
# These were first run after the tuning ended.
HELD_OUT_INPUTS = {
    "adult, XGBoost": partial(build_table_games, "adult", "xgboost"),
    "german, MLP": partial(build_table_games, "german", "mlp"),
    "20 words, MLP, logit": partial(build_text_games, "mlp", 20, "margin"),
    "7 × 7 patches, mean, probability": partial(build_patch_games, 7, "mean", "probability", 1),
}
