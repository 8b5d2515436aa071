"""Faults that keep most of a correct attribution's order, as real bugs do."""

import zlib
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

import xaudit
from xaudit.evaluation.regions import find_effect_regions

HIDDEN_FEATURE = "a feature is hidden"
MISPLACED_CREDIT = "credit goes elsewhere"
WRONG_SIGN = "a sign is wrong"
WRONG_MAGNITUDES = "magnitudes are wrong"
WRONG_ROWS = "some rows are wrong"

_MIN_SHARE = 0.05  # of the total attribution, for a feature to count as strong
_MIN_RELATIVE_CHANGE = 0.1  # of the total attribution; a smaller distortion isn't a fault


@dataclass(frozen=True)
class FeatureRoles:
    """The features that faults are injected into, chosen once from the correct values.

    Attributes:
        ids: The column, tile or word position of each feature, shape (feature_count,).
        order: Those ids, by decreasing mean absolute value.
        shares: Their shares of the total, in that order.
    """

    ids: np.ndarray
    order: np.ndarray
    shares: np.ndarray

    @classmethod
    def from_values(cls, context, values):
        """Rank the columns of a table, or the tiles of images and series."""
        regions = find_effect_regions(context, values)
        is_shared = regions is not None and regions.names is not None
        ids = regions.region_ids[0] if is_shared else np.arange(values.shape[1])
        totals = np.abs(regions.aggregate(values) if is_shared else values).sum(axis=0)
        order = np.argsort(-totals)
        return cls(ids, order, totals[order] / totals.sum())

    def get_indices(self, rank):
        """Return the indices of the features of this rank; 0 is the strongest."""
        return np.flatnonzero(self.ids == self.order[rank])


def build_subtle_faults(context, correct_values):
    """Build the faults that apply to a scenario.

    Args:
        context: The scenario, with groups.
        correct_values: Its correct attribution, shape (row_count, feature_count).

    Returns:
        `{(family, name): distort}`, where `distort(task, values)` returns the faulty values.
    """
    roles = FeatureRoles.from_values(context, correct_values)
    distortions = _build_feature_faults(context, roles) | {
        (WRONG_SIGN, "absolute values"): lambda task, values: np.abs(values),
        (WRONG_SIGN, "shifted to be positive"): _shift_to_positive,
        (WRONG_MAGNITUDES, "cubed"): lambda task, values: values**3,
        (WRONG_MAGNITUDES, "ranks"): _replace_by_ranks,
    }
    if context.data_kind != "text":
        importances = np.abs(correct_values).mean(axis=0)
        distortions[WRONG_MAGNITUDES, "global importance × sign"] = lambda task, values: (
            importances * np.sign(task.background.standardize(task.inputs))
        )
    faults = {
        key: distort
        for key, distort in distortions.items()
        if _compute_change(correct_values, distort(context.task, correct_values))
        > _MIN_RELATIVE_CHANGE
    }
    return faults | build_row_faults(context)


def hide_features(indices):
    """Return the fault that zeroes these features."""
    return _scale_features(indices, 0)


def negate_rows(share):
    """Return the fault that negates this share of the rows."""
    return lambda task, values: np.where(_select_rows(task, share), -values, values)


def _build_feature_faults(context, roles):
    if context.data_kind == "text":
        return _build_word_faults()
    strong_count = np.count_nonzero(roles.shares > _MIN_SHARE)
    first = roles.get_indices(0)
    second = roles.get_indices(1)
    faults = {
        (HIDDEN_FEATURE, "the strongest"): hide_features(first),
        (MISPLACED_CREDIT, "top two swapped"): _swap_features(first, second),
    }
    if strong_count > 1:
        faults[HIDDEN_FEATURE, "the second"] = hide_features(second)
        faults[MISPLACED_CREDIT, "to the weakest feature"] = _move_credit(
            second, roles.get_indices(-1)
        )
        weakest_strong = roles.get_indices(min(2, strong_count - 1))
        faults[WRONG_SIGN, "of one feature"] = _scale_features(weakest_strong, -1)
    if strong_count > 2:
        rank = 2 + np.abs(roles.shares[2:strong_count] - 0.16).argmin()
        faults[HIDDEN_FEATURE, "a lesser one, such as sex"] = hide_features(roles.get_indices(rank))
    for name, description in context.task.codec.layout.get("inputs", {}).items():
        indices = np.unique(description["feature_ids"])
        faults[HIDDEN_FEATURE, f"all of the input {name!r}"] = hide_features(indices)
    if context.data_kind == "table":
        scores = context.task.background.standardized_inputs
        correlations = np.abs(scores.T @ scores[:, first[0]])
        correlations[first] = -1
        faults[MISPLACED_CREDIT, "to a correlated feature"] = _move_credit(
            first, [correlations.argmax()]
        )
    if hasattr(context.task.model.user_model, "steps") and context.task.codec.is_category.any():
        faults[MISPLACED_CREDIT, "dummies summed off by one"] = partial(
            _aggregate_dummies, lambda ids: np.r_[ids[1:], ids[-1]]
        )
        faults[MISPLACED_CREDIT, "only the first dummy"] = partial(
            _aggregate_dummies, lambda ids: np.where(np.diff(ids, prepend=-1), ids, -1)
        )
    return faults


def _aggregate_dummies(corrupt_ids, task, values):
    """Explain a one-hot pipeline's last step, and sum its columns by corrupted column ids."""
    pipeline = task.model.user_model
    encoder = pipeline[:-1]
    X, background = (
        encoder.transform(task.codec.decode(inputs))
        for inputs in (task.inputs, task.background.inputs)
    )
    dummy_values = xaudit.explain(
        pipeline[-1], X, "shap", background=background, target=task.target_labels
    ).flat
    column_ids = np.zeros(X.shape[1], dtype=int)
    for index, output_name in enumerate(encoder.get_feature_names_out()):
        matches = [
            name for name in task.feature_names if output_name.split("__")[1].startswith(name)
        ]
        column_ids[index] = task.feature_names.index(max(matches, key=len))
    return dummy_values @ (corrupt_ids(column_ids)[:, None] == np.arange(task.feature_count))


def _build_word_faults():
    """Texts share no features, so these faults go by the rank of a word in its own row."""

    def find_word(values, rank):
        ranks = np.argsort(np.argsort(-np.abs(values), axis=1), axis=1)
        return ranks == rank

    def shift_by_one(task, values):
        return np.array(
            [
                np.r_[np.roll(row[:n], 1), row[n:]]
                for row, n in zip(values, task.lengths, strict=True)
            ]
        )

    return {
        (HIDDEN_FEATURE, "the strongest"): lambda task, values: values * ~find_word(values, 0),
        (HIDDEN_FEATURE, "the second"): lambda task, values: values * ~find_word(values, 1),
        (MISPLACED_CREDIT, "to the next word"): shift_by_one,
        (WRONG_SIGN, "of one feature"): lambda task, values: (
            values * (1 - 2 * find_word(values, 1))
        ),
    }


def build_row_faults(context):
    """Return `{(family, name): distort}` for the faults that change only some rows."""

    def use_other_rows(task, values):
        return np.where(_select_rows(task, 0.1), np.roll(values, 1, axis=0), values)

    def corrupt_subgroup(task, values):
        noise = np.random.default_rng(0).standard_normal(values.shape) * values.std()
        return np.where(assign_groups(task)[:, None] == "minority", noise, values)

    faults = {
        (WRONG_ROWS, "10% get other rows' values"): use_other_rows,
        (WRONG_ROWS, "10% negated"): negate_rows(0.1),
        (WRONG_ROWS, "a 5% subgroup gets noise"): corrupt_subgroup,
    }
    if not context.task.output_spec.is_regression:
        classes, counts = np.unique(context.task.output_indices, return_counts=True)
        rarest = classes[counts.argmin()]
        if len(classes) > 1 and counts.min() > 2:
            faults[WRONG_ROWS, "the rarest class negated"] = lambda task, values: np.where(
                task.output_indices[:, None] == rarest, -values, values
            )
    return faults


def assign_groups(task):
    """Label about 5% of the rows "minority", by their content. No other fault selects these."""
    return np.where(~_select_rows(task, 0.95)[:, 0], "minority", "majority")


def _select_rows(task, share):
    """Select the rows with the lowest checksums, as a mask of shape (row_count, 1)."""
    checksums = [zlib.crc32(row.tobytes()) for row in task.inputs]
    return (np.argsort(np.argsort(checksums)) < round(share * len(checksums)))[:, None]


def _scale_features(indices, factor):
    def distort(task, values):
        values = values.copy()
        values[:, indices] *= factor
        return values

    return distort


def _swap_features(left, right):
    def distort(task, values):
        swapped = values.copy()
        for source, destination in ((left, right), (right, left)):
            swapped[:, destination] = _spread(values, source, destination)
        return swapped

    return distort


def _move_credit(source, destination):
    def distort(task, values):
        moved = values.copy()
        moved[:, destination] += _spread(values, source, destination)
        moved[:, source] = 0
        return moved

    return distort


def _spread(values, source, destination):
    """Return the values of `source` for `destination`; evenly divided if their sizes differ."""
    if len(source) == len(destination):
        return values[:, source]
    return values[:, source].sum(axis=1, keepdims=True) / len(destination)


def _shift_to_positive(task, values):
    return values - values.min(axis=1, keepdims=True)


def _replace_by_ranks(task, values):
    return np.sign(values) * scipy.stats.rankdata(np.abs(values), axis=1)


def _compute_change(correct_values, values):
    """Return the absolute difference at equal totals, as a fraction of the total."""
    correct_shares, shares = (array / np.abs(array).sum() for array in (correct_values, values))
    return np.abs(shares - correct_shares).sum()
