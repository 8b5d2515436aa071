"""The rule for each feature: its values must follow its measured effects over the rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from xaudit.arrays import BoolArray, FloatArray, IntArray, safe_divide
from xaudit.auditing.checks.evidence import Evidence
from xaudit.auditing.checks.fidelity.rows import RowEvidence
from xaudit.auditing.checks.fidelity.tolerances import Tolerances
from xaudit.auditing.statistics import Interval, ScoreSample
from xaudit.auditing.verdicts import MIN_ROWS, MORE_ROWS_HINT, Outcome, Verdict
from xaudit.evaluation.effect_comparison import EffectComparison
from xaudit.evaluation.effects import get_row_keys
from xaudit.evaluation.regions import MAX_REGIONS
from xaudit.evaluation.similarity import compute_norm, compute_ranks
from xaudit.formatting import format_count

# What one feature may lack or exceed beyond its limits, as fractions of the total effect.
_DEFICIT_SHARE = 0.005
_EXCESS_SHARE = 0.02
_MAX_NAMED_FEATURES = 3


@dataclass(frozen=True, eq=False)
class FeatureEvidence(Evidence):
    """Values and effects of shape (row_count, feature_count), in the same units.

    An aligned quantity is multiplied by the sign of the central estimate. That sign comes from the
    other half of the draws, so sampling noise doesn't bias a mean of aligned effects.

    Attributes:
        names: The column, region or word. Equal names are pooled over rows and positions.
        aligned_values: The values, aligned.
        aligned_effects: Each estimate, aligned; shape (row_count, estimate_count, feature_count).
        value_magnitudes: The absolute values.
        effect_magnitudes: The largest absolute estimate.
        row_weights: Shape (row_count,). Lower for rows with large effects, which would dominate,
            and for duplicates, which share their draws.
        pool_ids: Each row's pool, if rows share random samples.
        row_keys: Shape (row_count,); equal for duplicate rows. None if all rows are distinct.
        rank_names: If `names` are words, the names by the rank of each word's effect in its row.
    """

    names: np.ndarray
    aligned_values: FloatArray
    aligned_effects: FloatArray
    value_magnitudes: FloatArray
    effect_magnitudes: FloatArray
    row_weights: FloatArray
    pool_ids: np.ndarray | None = None
    row_keys: IntArray | None = None
    rank_names: np.ndarray | None = None

    def select_rows(self, row_mask: BoolArray) -> FeatureEvidence:
        """Return the rows where `row_mask`, of shape (row_count,), is true."""
        arrays = {name: array[row_mask] for name, array in vars(self).items() if array is not None}
        return FeatureEvidence(**arrays)


class FeatureScore(NamedTuple):
    """One row of `result.feature_scores`, and the finding behind its outcome.

    Attributes:
        feature: The column, region or word.
        measured_share: Its fraction of the total measured effect.
        explained_share: Its fraction of the total absolute attribution.
        slope: Of its values on its central estimate; 1 if they agree.
        outcome: Its verdict.
        finding: The test that it doesn't pass, in words; empty for a pass.
        margin: The interval that decided the outcome, which must be above zero.
    """

    feature: object
    measured_share: float
    explained_share: float
    slope: Interval
    outcome: Outcome
    finding: str
    margin: Interval


def collect_feature_evidence(
    comparison: EffectComparison, pool_ids: np.ndarray | None
) -> FeatureEvidence:
    """Collect the evidence of one row block."""
    effects = comparison.effects
    values = comparison.scale * comparison.values
    signs = np.sign(effects.halves[:, :, 0])
    norms = compute_norm(effects.estimates[:, 0])
    arrays = [
        name_features(comparison),
        values * signs.mean(axis=1),
        (effects.halves * signs[:, ::-1, None]).mean(axis=1),
        np.abs(values),
        np.abs(effects.estimates).max(axis=1),
    ]
    if comparison.regions is not None and comparison.regions.names is None:
        # Row blocks differ in their number of regions, but must concatenate.
        padding = (0, 2 * MAX_REGIONS - values.shape[1])
        arrays = [np.pad(array, [(0, 0)] * (array.ndim - 1) + [padding]) for array in arrays]
    names, aligned_values, aligned_effects, value_magnitudes, effect_magnitudes = arrays
    row_keys = get_row_keys(comparison.context)
    _, key_ids, copy_counts = np.unique(row_keys, return_inverse=True, return_counts=True)
    row_weights = safe_divide(1 / copy_counts[key_ids], norms + norms.mean(), 1)
    return FeatureEvidence(
        names,
        aligned_values,
        aligned_effects,
        value_magnitudes,
        effect_magnitudes,
        row_weights,
        pool_ids,
        row_keys,
        _name_ranks(comparison, "word") if _has_words(comparison) else None,
    )


def score_features(
    evidence: FeatureEvidence, tolerances: Tolerances, alpha: float
) -> list[FeatureScore]:
    """Test each feature; for words, the `MAX_REGIONS` with the most effect or attribution.

    Returns:
        The scores, by decreasing share of the measured effect.
    """
    name_ids, names = pd.factorize(evidence.names.ravel(), use_na_sentinel=False)
    name_ids = name_ids.reshape(evidence.names.shape)
    measured_shares, explained_shares = (
        _normalize(np.bincount(name_ids.ravel(), array.ravel()).clip(min=0))
        for array in (evidence.aligned_effects[:, 0], evidence.value_magnitudes)
    )
    tested_ids = np.arange(len(names))
    if (name_ids != name_ids[0]).any():
        # A rare word gives no slope, and could identify its row in a report without rows.
        distinct_rows = name_ids
        if evidence.row_keys is not None:
            distinct_rows = name_ids[np.unique(evidence.row_keys, return_index=True)[1]]
        present_ids = np.concatenate([np.unique(row_ids) for row_ids in distinct_rows])
        row_counts = np.bincount(present_ids, minlength=len(names))
        is_eligible = (row_counts >= MIN_ROWS) & (names != 0)
        shares = is_eligible * np.maximum(measured_shares, explained_shares)
        tested_ids = np.flatnonzero(is_eligible & (compute_ranks(shares) < MAX_REGIONS))
    total_effects = evidence.aligned_effects[:, 0].sum(axis=1)
    scores = []
    for name_id in sorted(tested_ids, key=lambda name_id: -measured_shares[name_id]):
        selection = name_ids == name_id
        test = _test_feature(evidence, selection, total_effects, tolerances, alpha, len(tested_ids))
        scores.append(
            FeatureScore(names[name_id], measured_shares[name_id], explained_shares[name_id], *test)
        )
    return scores


def decide_features(scores: list[FeatureScore]) -> Verdict:
    """Return the verdict of the worst features, which the reason names."""
    outcome: Outcome
    for outcome in ("fail", "inconclusive"):
        flagged = [score for score in scores if score.outcome == outcome]
        if not flagged:
            continue
        flagged.sort(key=lambda score: score.margin.mean)
        sentences = [
            f"{score.feature} has {score.measured_share:.0%} of the measured effect and "
            f"{score.explained_share:.0%} of the attribution; {score.finding}."
            for score in flagged[:_MAX_NAMED_FEATURES]
        ]
        if len(flagged) > _MAX_NAMED_FEATURES:
            sentences.append(f"The feature scores list {len(flagged) - _MAX_NAMED_FEATURES} more.")
        if outcome == "inconclusive":
            sentences.append(MORE_ROWS_HINT)
        return Verdict(outcome, " ".join(sentences), flagged[0].margin, 0)
    return Verdict("pass", "")


def decide_features_by_stratum(
    evidence: FeatureEvidence, rows: RowEvidence, tolerances: Tolerances, alpha: float
) -> Verdict:
    """Fail a feature that is wrong within one stratum. There it needs half the slope."""
    tolerances = replace(tolerances, min_slope=tolerances.min_slope / 2, max_slope=np.inf)
    masks = rows.get_stratum_masks()
    is_distinct = ~pd.Series(rows.row_keys).duplicated().to_numpy()
    for name, stratum_mask in masks.items():
        mask = stratum_mask & is_distinct
        if mask.sum() >= MIN_ROWS:
            scores = score_features(evidence.select_rows(mask), tolerances, alpha / len(masks))
            verdict = decide_features(scores)
            if verdict.outcome == "fail":
                return replace(verdict, reason=f"In the {name}, {verdict.reason}")
    return Verdict("pass", "")


def decide_words_by_rank(
    evidence: FeatureEvidence, tolerances: Tolerances, alpha: float
) -> Verdict:
    """Test the word of each rank, which differs by row. An estimate within the limits passes."""
    if evidence.rank_names is None:
        return Verdict("pass", "")
    by_rank = replace(evidence, names=evidence.rank_names)
    scores = score_features(by_rank, tolerances, alpha)
    return decide_features([score for score in scores if score.margin.mean < 0])


def _test_feature(
    evidence: FeatureEvidence,
    selection: BoolArray,
    total_effects: FloatArray,
    tolerances: Tolerances,
    alpha: float,
    test_count: int,
) -> tuple[Interval, Outcome, str, Interval]:
    """Return the slope, outcome, finding and margin of the elements in `selection`."""
    columns = np.flatnonzero(selection.any(axis=0))

    def sum_rows(array: FloatArray) -> FloatArray:
        return evidence.row_weights * (array[:, columns] * selection[:, columns]).sum(axis=1)

    def compute_interval(
        scores: FloatArray, alpha: float, denominator: FloatArray | None = None
    ) -> Interval:
        return ScoreSample(scores, evidence.pool_ids, denominator).compute_interval(alpha)

    values = sum_rows(evidence.aligned_values)
    estimates = [sum_rows(effects) for effects in evidence.aligned_effects.swapaxes(0, 1)]
    required = tolerances.min_slope * min(estimates, key=np.mean)
    totals = evidence.row_weights * total_effects
    slope = compute_interval(values, alpha, estimates[0])
    if np.count_nonzero(estimates[0]) < 2:  # one row gives no variance
        slope = replace(slope, low=np.nan, high=np.nan)
    deficit = compute_interval(values - required + _DEFICIT_SHARE * totals, alpha / test_count)
    # A pass must exclude half of the required slope. Capping the margins can only lower their mean,
    # and keeps a few large ones from widening the interval.
    margins = values - required / 2 + 2 * _DEFICIT_SHARE * totals
    is_undecided = (
        required.mean() > 4 * _DEFICIT_SHARE * totals.mean()
        and margins.min() < 0
        and compute_interval(margins, alpha).low < 0
        and compute_interval(margins.clip(max=np.quantile(margins, 0.9)), alpha).low < 0
    )
    if deficit.mean >= 0:
        unweighted = np.array([values, estimates[0], required]) / evidence.row_weights
        result = _test_dominated_rows(unweighted, total_effects, tolerances, alpha / test_count)
        if result is not None:
            return slope, *result
    if deficit.mean < 0 or is_undecided:
        limit = required.mean() / (estimates[0].mean() or np.nan)
        finding = f"its slope on that effect is {slope.format('.2f')}, and needs {limit:z.2f}"
        return slope, "fail" if deficit.high < 0 else "inconclusive", finding, deficit
    excesses = sum_rows(evidence.value_magnitudes) / tolerances.max_slope
    excesses -= sum_rows(evidence.effect_magnitudes)
    if excesses.mean() > _EXCESS_SHARE / tolerances.max_slope * totals.mean():
        excesses *= tolerances.max_slope
        margin = compute_interval(_EXCESS_SHARE * totals - excesses, alpha / test_count)
        finding = (
            f"{compute_interval(excesses, alpha, totals).format('.0%')} of the total is credit "
            f"beyond {tolerances.max_slope:g} times its effect, and the limit is "
            f"{_EXCESS_SHARE:.0%}"
        )
        return slope, "fail" if margin.high < 0 else "inconclusive", finding, margin
    return slope, "pass", "", deficit


def _test_dominated_rows(
    row_sums: FloatArray,
    total_effects: FloatArray,
    tolerances: Tolerances,
    alpha: float,
) -> tuple[Outcome, str, Interval] | None:
    """Test a feature on the rows where it has most of the effect, which the row weights hide.

    `row_sums` stacks its aligned values, effects and required values to shape (3, row_count).

    Returns:
        The outcome, finding and margin; None if it passes.
    """
    values, effects, required = row_sums
    is_dominant = effects > total_effects.clip(min=0) / 2
    row_margins = (values - required / 2)[is_dominant]
    if row_margins.sum() >= -_DEFICIT_SHARE * total_effects.sum():
        return None
    margin = ScoreSample(row_margins).compute_interval(alpha)
    finding = (
        f"on the {format_count(margin.n, 'row')} that it dominates, its slope is "
        f"{values[is_dominant].sum() / effects[is_dominant].sum():z.2f}, and needs "
        f"{tolerances.min_slope / 2:.2f}"
    )
    return "fail" if margin.high < 0 and margin.n >= MIN_ROWS else "inconclusive", finding, margin


def name_features(comparison: EffectComparison) -> np.ndarray:
    """Return an object array of shape (row_count, feature_count), with 0 for padding."""
    context = comparison.context
    task = context.task
    regions = comparison.regions
    if _has_words(comparison):
        words = task.codec.decode_words(task.inputs)  # type: ignore[attr-defined]
        names = np.vectorize(lambda word: repr(word.lower()), otypes=[object])(words)
        return np.where(context.get_padding_mask(), 0, names)
    if task.feature_mask.is_per_row and (regions is None or regions.names is None):
        return _name_ranks(comparison, "region")  # such regions have no other correspondence
    return np.broadcast_to(np.fromiter(task.feature_names, object), context.shape)


def _has_words(comparison: EffectComparison) -> bool:
    return comparison.context.data_kind == "text" and comparison.regions is None


def _name_ranks(comparison: EffectComparison, noun: str) -> np.ndarray:
    """Name each feature by the rank of its effect in its row, with 0 for padding."""
    # Ranking by the single and last effects is nearly independent of the central estimate.
    ranks = compute_ranks(np.abs(comparison.effects.estimates[:, 1:]).sum(axis=1))
    names = np.vectorize(lambda rank: f"The {noun} of rank {rank + 1}", otypes=[object])(ranks)
    return np.where(comparison.context.get_padding_mask(), 0, names)


def _normalize(totals: FloatArray) -> FloatArray:
    return safe_divide(totals, np.array(totals.sum()), 0)
