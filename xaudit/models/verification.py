"""Comparison of a fast path with the model, on the rows that the fast path is used for."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from xaudit.arrays import FloatArray, IntArray, iter_slices
from xaudit.models.base import ModelAdapter, PreprocessingSplit
from xaudit.models.capabilities import find_linked_trees
from xaudit.models.outputs import call_checked, is_representable
from xaudit.models.trees.ensemble import TreeEnsemble
from xaudit.models.trees.linked import LinkedTrees
from xaudit.random_state import create_rng

MIN_MIXTURE_COUNT = 128
MAX_BATCH_SIZE = 4096


class LinkedRows(NamedTuple):
    """Rows on which linked trees reproduce the model.

    Attributes:
        bins: For each leaf table, the rows' bins, of shape (row_count, column_count).
        sums: Each table's sum of leaves, of shape (table_count, row_count).
        outputs: The model's own outputs, of shape (row_count, output_count).
    """

    bins: list[IntArray]
    sums: FloatArray
    outputs: FloatArray


class VerificationSet:
    """Rows, baselines and mixtures of a row with a baseline, with the model's outputs for them.

    A mixture can reach a branch of the model that neither its row nor its baseline reaches.

    Args:
        model: The model's adapter.
        rows: Encoded rows, of shape (row_count, *input_shape).
        baselines: Encoded baselines, of shape (baseline_count, *input_shape).
        predict_all: Maps the mixtures to the outputs for `rows`, `baselines` and the mixtures, for
            a caller that already has some of those.
        has_mixtures: Whether to mix each row at least once, which takes one model call.

    Attributes:
        inputs: `rows` followed by `baselines`.
    """

    def __init__(
        self,
        model: ModelAdapter,
        rows: FloatArray,
        baselines: FloatArray,
        predict_all: Callable[[FloatArray], FloatArray] | None = None,
        has_mixtures: bool = True,
    ) -> None:
        self._model = model
        self.inputs = np.concatenate([rows, baselines])
        mixture_count = max(MIN_MIXTURE_COUNT, len(rows)) if has_mixtures else 0
        feature_mask = model.codec.feature_mask
        rng = create_rng(0, "verification")
        self._row_indices = np.arange(mixture_count) % len(rows)
        self._baseline_indices = len(rows) + rng.integers(len(baselines), size=mixture_count)
        self._coalitions = rng.random((mixture_count, feature_mask.feature_count)) < 0.5
        mixtures = self._mix_inputs(self.inputs, feature_mask.feature_ids)
        if predict_all is None:
            self._expected = model.predict(np.concatenate([self.inputs, mixtures]))
        else:
            self._expected = predict_all(mixtures)

    def transform_by_split(self, split: PreprocessingSplit) -> FloatArray | None:
        """Return the transformed `inputs`, or None if `split` doesn't reproduce the model."""
        try:
            transformed = split.transform(self.inputs)
            predict = partial(self._model.predict_batch, split.predict)
            is_verified = self._compare_outputs(predict, transformed, split)
        except TypeError, ValueError:  # the transformed inputs are not numeric, or are rejected
            return None
        return transformed if is_verified else None

    def matches_weights(self, weights: FloatArray, transformed: FloatArray) -> bool:
        """Verify (column_count, output_count) weights, given the transformed `inputs`."""
        split = self._model.preprocessing_split
        return len(weights) == transformed.shape[1] and self._compare_outputs(
            lambda batch: batch @ weights, transformed, split, len(weights)
        )

    def matches_trees(self, ensemble: TreeEnsemble, matrix: FloatArray) -> bool:
        """Verify trees, given `inputs` as the (input_count, column_count) matrix that they read."""
        split = self._model.preprocessing_split
        return self._compare_outputs(ensemble.predict_matrix, matrix, split, len(ensemble.roots))

    def encode_for_linked_trees(self, trees: LinkedTrees) -> LinkedRows | None:
        """Return the encoded `inputs`, or None if `trees` don't reproduce the model."""
        try:
            bins = trees.compute_bins(self.inputs)
            pairs = zip(bins, trees.feature_ids, strict=True)
            sums = trees.sum_leaves([self._append_mixtures(*pair) for pair in pairs])
            with np.errstate(all="ignore"):
                actual = trees.compute_outputs(sums)
                rounding_errors = trees.estimate_rounding_error(sums)
        except TypeError, ValueError:  # the model takes values that the reader can't encode
            return None
        if not self._matches_outputs(actual, rounding_errors=rounding_errors):
            return None
        return LinkedRows(bins, sums[:, : len(self.inputs)], self._expected[: len(self.inputs)])

    def _compare_outputs(
        self,
        predict: Callable[[FloatArray], FloatArray],
        transformed: FloatArray,
        split: PreprocessingSplit,
        term_count: int | None = None,
    ) -> bool:
        """Return whether a fast path gives the model's outputs, up to their precision.

        Args:
            predict: Maps transformed inputs to outputs of shape (row_count, output_count).
            transformed: The transformed `inputs`. They are mixed after the transformation, as
                the fast path mixes them.
            split: Gives the feature of each transformed column.
            term_count: If `predict` is a sum without the model's intercept, its number of terms.
        """
        feature_ids = split.get_feature_ids(self._model.codec.feature_mask)
        inputs = self._append_mixtures(transformed, feature_ids)
        batch_size = min(MAX_BATCH_SIZE, self._model.get_batch_size(inputs[0].nbytes))
        batches = [inputs[batch] for batch in iter_slices(len(inputs), batch_size)]
        actual = np.concatenate(self._model.map_batches(predict, batches))
        return self._matches_outputs(actual, term_count)

    def _matches_outputs(
        self,
        actual: FloatArray,
        term_count: int | None = None,
        rounding_errors: FloatArray | float = 0,
    ) -> bool:
        """Compare outputs for `inputs` and the mixtures, allowing further `rounding_errors`."""
        expected = self._expected
        if actual.shape != expected.shape:
            return False
        errors = actual - expected
        # A single-precision tolerance on float64 outputs with a large offset would accept anything.
        relative_tolerance = 2e-6 if is_representable(expected, np.float32) else 1e-10
        if term_count is not None:
            errors -= np.median(errors, axis=0)
            relative_tolerance *= max(1, np.sqrt(term_count) / 8)  # rounding errors accumulate
        # Each output has its own tolerance, since the outputs of a regression can differ in unit.
        magnitudes = np.abs(expected).max(axis=0)
        tolerances = 1e-5 * np.ptp(expected, axis=0) + relative_tolerance * magnitudes
        tolerances += 1e-12 * magnitudes.max()
        return bool((np.abs(errors) <= tolerances + rounding_errors).all())

    def _append_mixtures(self, inputs: np.ndarray, feature_ids: IntArray) -> np.ndarray:
        return np.concatenate([inputs, self._mix_inputs(inputs, feature_ids)])

    def _mix_inputs(self, inputs: FloatArray, feature_ids: IntArray) -> FloatArray:
        is_from_row = self._coalitions[:, feature_ids]
        return np.where(is_from_row, inputs[self._row_indices], inputs[self._baseline_indices])


def predict_samples(model: ModelAdapter, rows: FloatArray, samples: FloatArray) -> FloatArray:
    """Predict synthetic samples, by linked trees if the model has them and they are verified.

    Args:
        model: The model's adapter.
        rows: The explained rows. All of them are verified, with some samples and mixtures.
        samples: Encoded inputs in random order, of shape (sample_count, *input_shape).

    Returns:
        Outputs of shape (sample_count, output_count).
    """
    is_worth_verifying = len(samples) > 4 * max(len(rows), MIN_MIXTURE_COUNT)
    if is_worth_verifying and (trees := find_linked_trees(model)) is not None:
        verification_set = VerificationSet(model, rows, samples[:MIN_MIXTURE_COUNT])
        if verification_set.encode_for_linked_trees(trees) is not None:
            return call_checked(trees.predict, samples)
    return model.predict(samples)
