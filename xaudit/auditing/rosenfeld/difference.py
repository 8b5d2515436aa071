"""The difference in score between the model and another predictor, with a paired interval."""

from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.auditing.rosenfeld_scoring import AucScorer
from xaudit.auditing.statistics import ALPHA, Interval, ScoreSample
from xaudit.errors import NotApplicableError
from xaudit.random_state import create_rng
from xaudit.surrogates.performance import Predictions, Scorer, normalize_labels
from xaudit.tasks.task import ExplanationTask

_RESAMPLE_COUNT = 500
_MIN_VALID_RESAMPLES = _RESAMPLE_COUNT // 4


@dataclass(frozen=True, eq=False)
class TestSet:
    """Labeled rows on which other predictors are compared with the model.

    Attributes:
        scorer: The score to compare.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        labels: True labels from `normalize_labels`, of shape (row_count,).
        model_predictions: The model's predictions for `inputs`.
        seed: The seed of the bootstrap.
    """

    scorer: Scorer
    inputs: FloatArray
    labels: np.ndarray
    model_predictions: Predictions
    seed: int

    def select_rows(self, row_indices: IntArray | BoolArray) -> TestSet:
        """Return the test set of the rows at these indices, or under this mask."""
        return replace(
            self,
            inputs=self.inputs[row_indices],
            labels=self.labels[row_indices],
            model_predictions=self.model_predictions.select_rows(row_indices),
        )

    def compute_score(self, predictions: Predictions) -> float:
        """Score predictions for `inputs`."""
        return self.scorer(predictions, self.inputs, self.labels)

    def compute_gap(self, predictions: Predictions) -> float:
        """Return the model's score minus the score of `predictions`."""
        return self.compute_score(self.model_predictions) - self.compute_score(predictions)

    def compute_gap_interval(self, predictions: Predictions) -> Interval:
        """Return the gap and its interval. The default scorers need no bootstrap."""
        gap = self.compute_gap(predictions)
        labels = self.labels
        model_labels = self.model_predictions.labels
        if self.scorer.scoring == "accuracy":
            differences = (model_labels == labels).astype(float) - (predictions.labels == labels)
            # One pseudo-observation in favor of each side keeps a few tied rows from giving an
            # interval of zero width.
            interval = ScoreSample(np.r_[differences, 1, -1]).compute_interval()
            low = max(interval.low, -1)
            high = min(interval.high, 1)
        elif self.scorer.scoring == "r2":
            differences = (predictions.labels - labels) ** 2 - (model_labels - labels) ** 2
            squared_deviations = (labels - labels.mean()) ** 2
            interval = ScoreSample(differences, denominator=squared_deviations).compute_interval()
            low, high = interval.low, interval.high
        elif isinstance(self.scorer, AucScorer):
            margin = self.scorer.compute_gap_margin(self.model_predictions, predictions, labels)
            low = max(gap - margin, -1)
            high = min(gap + margin, 1)
        else:
            low, high = self._bootstrap_gap(predictions)
        return Interval(gap, min(low, gap), max(high, gap), len(self.inputs))

    def _bootstrap_gap(self, predictions: Predictions) -> tuple[float, float]:
        """Return the bounds of a paired percentile bootstrap interval of the gap."""
        rng = create_rng(self.seed, "paired bootstrap")
        row_count = len(self.inputs)
        is_regression = self.model_predictions.classes is None
        class_count = len(set(self.labels))
        gaps = []
        for _ in range(_RESAMPLE_COUNT):
            row_indices = rng.integers(row_count, size=row_count)
            # Many scores are undefined for a resample that lacks a class.
            if is_regression or len(set(self.labels[row_indices])) == class_count:
                resample = self.select_rows(row_indices)
                gaps.append(resample.compute_gap(predictions.select_rows(row_indices)))
        finite_gaps = [gap for gap in gaps if np.isfinite(gap)]
        if len(finite_gaps) < _MIN_VALID_RESAMPLES:
            return -np.inf, np.inf
        low, high = np.quantile(finite_gaps, [ALPHA / 2, 1 - ALPHA / 2])
        # Rule of three: predictors that tie on all rows may differ at a rate of 3 / row_count.
        margin = 3 / row_count if low == high else 0
        return float(low - margin), float(high + margin)


def build_test_set(task: ExplanationTask, labels: np.ndarray, scorer: Scorer) -> TestSet:
    """Build the test set of a task's rows.

    Args:
        task: The model and the rows.
        labels: The user's labels, of shape (row_count,).
        scorer: The score to compare.

    Returns:
        The rows and labels, with the model's predictions.

    Raises:
        NotApplicableError: If the model can't be scored on these labels.
    """
    labels = normalize_labels(task.model, labels)
    predictions = Predictions.from_model(task.model, task.inputs)
    if task.output_spec.is_regression:
        unique_count = len(np.unique(labels))
        if not np.ptp(labels):
            raise NotApplicableError(
                f"y is {labels[0]:g} in every row, but a regression score needs labels that vary."
            )
        if unique_count == 2 and np.mean((predictions.labels - labels) ** 2) > labels.var():
            raise NotApplicableError(
                "y has two values, but the model's single output isn't on their scale; it may be "
                "a logit. Pass task='binary'."
            )
    return TestSet(scorer, task.inputs, labels, predictions, task.seed)
