"""The evidence and rules that data randomization and model randomization share.

A similarity to the values of a model variant is placed in the range from a floor, which a sound
method may retain, to the method's similarity to itself. That is done twice. The signed similarity
detects values that partly ignore the model. The absolute similarity detects a fixed pattern whose
sign follows the model, for which the signed similarities cancel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.controls import get_model_similarity, get_noise_times_input
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import Outcome, Verdict, select_worst
from xaudit.evaluation.case import EvaluationCase
from xaudit.evaluation.memoization import memoize
from xaudit.metrics.randomization import VariantSimilarities, compare_up_to_sign, compare_values
from xaudit.models.base import ModelAdapter

MIN_SIMILARITY_RANGE = 0.2  # from the floor to the self-similarity, for a change to be measurable
OUTCOME_PHRASES = {"pass": "Changes", "fail": "Stays similar", "inconclusive": "Partly changes"}

# The positions for a failure and for a pass: 0 is the floor and 1 is the self-similarity.
_SIGNED_POSITIONS = (0.3, 0.5)
# The absolute test's positions are 1 minus these fractions of the range. They rise with the floor,
# because similar models have values that are more similar than their outputs.
_ABSOLUTE_MARGINS = (0.25, 0.125)


@dataclass(frozen=True, eq=False)
class SimilarityRange(Evidence):
    """The reference points of a similarity. Arrays have shape (row_count,).

    Attributes:
        self_similarities: To the method's values under another seed.
        absolute_self_similarities: The same, up to sign.
        chance_similarities: To values that don't depend on the model.
        has_nonzero_values: Whether the row has any nonzero value.
        pool_ids: Each row's pool, if rows share random samples.
    """

    self_similarities: FloatArray
    absolute_self_similarities: FloatArray
    chance_similarities: FloatArray
    has_nonzero_values: BoolArray
    pool_ids: IntArray | None = None


@dataclass(frozen=True, eq=False)
class VariantEvidence(Evidence):
    """The fields of `VariantSimilarities`, and the similarities between the models themselves.

    Arrays have shape (row_count, permutation_count), or (row_count,) for the mean of a stage.

    Attributes:
        model_signed: The similarity of the models' outputs that corresponds to `signed`.
        model_absolute: The one that corresponds to `absolute`.
    """

    signed: FloatArray
    absolute: FloatArray
    chance: FloatArray
    magnitude: FloatArray
    model_signed: FloatArray
    model_absolute: FloatArray

    def average_models(self) -> VariantEvidence:
        """Return the evidence with each row's mean over the models."""
        return VariantEvidence(**{name: array.mean(axis=1) for name, array in vars(self).items()})


@dataclass(frozen=True, eq=False)
class SimilarityTest:
    """Similarities with their range. The arrays share a shape that `ScoreSample` accepts."""

    similarities: FloatArray
    floors: FloatArray
    self_similarities: FloatArray
    pool_ids: IntArray | None = None
    name: str = "similarity"

    @property
    def ranges(self) -> FloatArray:
        return self.self_similarities - self.floors

    def select_decidable(self) -> SimilarityTest | None:
        """Drop the permutations whose floor leaves no range; None if nothing is left."""
        has_range = self.ranges.mean(axis=0) >= MIN_SIMILARITY_RANGE
        if not has_range.any():
            return None
        if has_range.all():
            return self
        return replace(
            self,
            similarities=self.similarities[:, has_range],
            floors=self.floors[:, has_range],
            self_similarities=self.self_similarities[:, has_range],
        )

    def decide(
        self, fail_position: float, pass_position: float, pass_alpha: float, fail_alpha: float
    ) -> Verdict:
        """Compare the mean similarity with thresholds in its range.

        Args:
            fail_position: It fails significantly above this position, and can pass only below it.
            pass_position: It passes significantly below this position.
            pass_alpha: The error rate for a pass.
            fail_alpha: The error rate for a failure.

        Returns:
            A verdict whose reason has only the figures.
        """
        interval, threshold = self._compare_with_position(fail_position, fail_alpha)
        outcome: Outcome = "fail" if interval.low > threshold else "inconclusive"
        if interval.mean < threshold:
            interval, threshold = self._compare_with_position(pass_position, pass_alpha)
            outcome = "pass" if interval.high < threshold else "inconclusive"
        figures = f"{self._format_figures(interval)}, threshold {threshold:z.2f}"
        return Verdict(outcome, figures, interval, threshold)

    def describe_range(self, alpha: float) -> str:
        """Format the figures of a test whose floor leaves no range."""
        interval = ScoreSample(self.similarities, self.pool_ids).compute_interval(alpha)
        max_floor = self.self_similarities.mean() - MIN_SIMILARITY_RANGE
        return f"{self._format_figures(interval)}, which must be under {max_floor:z.2f}"

    def _compare_with_position(self, position: float, alpha: float) -> tuple[Interval, float]:
        """Return the similarity's interval, paired with each row's threshold, and their mean."""
        thresholds = self.floors + position * self.ranges
        threshold = float(thresholds.mean())
        sample = ScoreSample(self.similarities - thresholds + threshold, self.pool_ids)
        return sample.compute_interval(alpha), threshold

    def _format_figures(self, interval: Interval) -> str:
        clipped = replace(interval, low=max(interval.low, -1), high=min(interval.high, 1))
        return f"{self.name} {clipped.format('.2f')}, floor {self.floors.mean():z.2f}"


@memoize
def get_similarity_range(case: EvaluationCase) -> SimilarityRange:
    """Collect the reference points for one row block.

    Args:
        case: The explanation of that block.

    Returns:
        Each row's similarity to itself under another seed, and its similarity by chance.
    """
    chance_similarities = np.zeros(len(case.values))
    if case.meaning == "importance" and case.has_input_features:
        chance_similarities = compare_values(case, get_noise_times_input(case.context)).mean(axis=0)
    repeated_values = case.explain_with_new_seed()
    return SimilarityRange(
        compare_values(case, repeated_values),
        compare_up_to_sign(case, repeated_values),
        chance_similarities,
        case.values.any(axis=1),
        case.pool_ids,
    )


def collect_variant_evidence(
    case: EvaluationCase, similarities: VariantSimilarities, models: Sequence[ModelAdapter]
) -> VariantEvidence:
    """Add the models' own similarities to those of their values.

    Args:
        case: The explanation of one row block.
        similarities: To the values of `models`; shape (len(models), row_count).
        models: Variants of the audited model.

    Returns:
        Evidence of shape (row_count, len(models)).
    """
    signed, absolute = np.transpose([get_model_similarity(case.context, model) for model in models])
    if case.meaning == "importance":  # a negated model has the same importances
        signed = absolute
    return VariantEvidence(
        *np.broadcast_arrays(*(array.T for array in similarities), signed, absolute)
    )


def find_unmet_precondition(reference: SimilarityRange, alpha: float) -> Verdict | None:
    """Test whether a drop in similarity would be informative.

    Args:
        reference: The reference points of all rows.
        alpha: The error rate of the interval in the reason.

    Returns:
        None if it would, and otherwise an inconclusive verdict with the reason.
    """
    if (zero_share := 1 - reference.has_nonzero_values.mean()) > 0.5:
        reason = f"{zero_share:.0%} of the rows get only zeros, over the limit of 50%."
        return Verdict("inconclusive", f"{reason} There is no pattern to compare.")
    threshold = reference.chance_similarities.mean() + MIN_SIMILARITY_RANGE
    interval = ScoreSample(reference.self_similarities, reference.pool_ids).compute_interval(alpha)
    if interval.mean >= threshold:
        return None
    return Verdict(
        "inconclusive",
        f"Its similarity to itself under another seed is {interval.format('.2f')}, under "
        f"{threshold:.2f}, so a change proves nothing. Give the method more samples.",
    )


def build_similarity_tests(
    evidence: VariantEvidence, reference: SimilarityRange
) -> tuple[SimilarityTest, SimilarityTest]:
    """Build the signed and the absolute test of a stage, or of all permutations.

    Args:
        evidence: The similarities to the variants.
        reference: The reference points of the same rows.

    Returns:
        The two tests. Each floor is the highest of chance and the models' own similarity.
    """

    def broadcast_rows(row_values: FloatArray) -> FloatArray:
        return np.broadcast_to(row_values, evidence.signed.T.shape).T

    chance = broadcast_rows(reference.chance_similarities)
    signed_self = broadcast_rows(reference.self_similarities)
    absolute_self = broadcast_rows(reference.absolute_self_similarities)
    signed_floors = _select_highest(chance, evidence.model_signed * signed_self)
    absolute_floors = _select_highest(
        chance, evidence.chance, evidence.model_absolute * absolute_self
    )
    pool_ids = reference.pool_ids
    return (
        SimilarityTest(evidence.signed, signed_floors, signed_self, pool_ids),
        SimilarityTest(
            evidence.absolute, absolute_floors, absolute_self, pool_ids, "absolute similarity"
        ),
    )


def decide_dependence(
    evidence: VariantEvidence, reference: SimilarityRange, pass_alpha: float, fail_alpha: float
) -> Verdict | None:
    """Decide whether the values depend on what was randomized. A pass needs both tests.

    Args:
        evidence: The similarities to the variants.
        reference: The reference points of the same rows.
        pass_alpha: The error rate for a pass.
        fail_alpha: The error rate for a failure.

    Returns:
        A verdict whose reason has only the figures. None if one test has no range, unless the
        other fails or is inconclusive.
    """
    signed, absolute = (
        test.select_decidable() for test in build_similarity_tests(evidence, reference)
    )
    verdicts = []
    if signed is not None:
        verdicts.append(signed.decide(*_SIGNED_POSITIONS, pass_alpha, fail_alpha))
    if absolute is not None:
        fail_position, pass_position = 1 - np.multiply(_ABSOLUTE_MARGINS, absolute.ranges.mean())
        verdicts.append(absolute.decide(fail_position, pass_position, pass_alpha, fail_alpha))
    if None in (signed, absolute) and all(verdict.outcome == "pass" for verdict in verdicts):
        return None
    worst = select_worst(verdicts)
    figures = [verdict.reason for verdict in (verdicts if worst.outcome == "pass" else [worst])]
    figures.append(f"similarity of magnitudes {evidence.magnitude.mean():z.2f}")
    return replace(worst, reason="; ".join(figures))


def describe_missing_range(
    evidence: VariantEvidence, reference: SimilarityRange, alpha: float
) -> str:
    """Format the figures of the test for which `decide_dependence` returned None."""
    signed, absolute = build_similarity_tests(evidence, reference)
    return (signed if absolute.select_decidable() else absolute).describe_range(alpha)


def _select_highest(*candidates: FloatArray) -> FloatArray:
    """Select, for each permutation, the candidate with the highest mean over the rows."""
    stacked = np.stack(candidates)
    return np.choose(stacked.mean(axis=1).argmax(axis=0), stacked)
