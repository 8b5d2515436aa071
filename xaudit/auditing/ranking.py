"""Ordering the methods into tiers, and testing whether that order is robust."""

from collections.abc import Mapping, Sequence
from math import comb

import numpy as np
import pandas as pd

from xaudit.auditing.checks import CHECKS, get_check
from xaudit.auditing.scheduler import MethodResult
from xaudit.auditing.statistics import ALPHA, ScoreSample
from xaudit.results.explanation import MEANINGS

_MIN_RELATIVE_LEAD = 0.01  # of the tier leader's score


def rank_methods(
    results: Mapping[str, MethodResult], checks: Sequence[str], scheme: str | None = None
) -> pd.DataFrame:
    """Order the methods by their number of failed checks, then by their ranking scores.

    Meanings and kinds are tested differently, so each has its own tiers and none outranks another.

    Args:
        results: The result of each method, by label. A method with no explanation is omitted.
        checks: The names of the checks to count.
        scheme: The removal scheme of the ranking scores; None for the default.

    Returns:
        The ranking table, sorted by tier.
    """
    failure_counts = {}
    meanings = {}
    samples = {}
    for label, result in results.items():
        if result.explanation is None:
            continue
        kind = result.explanation.kind
        failure_counts[label] = sum(result.verdicts[name].outcome == "fail" for name in checks)
        meanings[label] = result.explanation.meaning if kind == "attribution" else kind
        samples[label] = _get_ranking_scores(result, checks, scheme)
    alpha = ALPHA / max(comb(len(samples), 2), 1)
    records: list[tuple[str, int, str, int]] = []
    for failure_count in sorted(set(failure_counts.values())):
        tier_offset = max((record[1] for record in records), default=0)
        for meaning in dict.fromkeys([*MEANINGS, *meanings.values()]):
            group = {
                label: sample
                for label, sample in samples.items()
                if failure_counts[label] == failure_count and meanings[label] == meaning
            }
            for label, tier in _assign_tiers(group, alpha).items():
                records.append((label, tier_offset + tier, meaning, failure_count))
    records.sort(key=lambda record: record[1])
    return pd.DataFrame(records, columns=["method", "tier", "meaning", "failed"])


def build_robustness_table(
    results: Mapping[str, MethodResult], checks: Sequence[str], second_scheme: str
) -> pd.DataFrame:
    """Rank again under the second removal scheme, and with each check left out.

    Returns:
        Each variant's order, and whether it reverses no pair of methods of one meaning.
    """
    ranking = rank_methods(results, checks).set_index("method")
    variants = {}
    scheme_checks = [name for name in checks if get_check(name).uses_removal_scheme]
    # Scores under two schemes can't be compared, and the time budget may end before the second.
    if scheme_checks and all(
        (name, second_scheme) in result.ranking_scores
        for name in scheme_checks
        for result in results.values()
        if result.error is None and (name, None) in result.ranking_scores
    ):
        variants[f"removal by {second_scheme}"] = rank_methods(results, checks, second_scheme)
    if len(checks) > 1:
        for omitted in checks:
            remaining_checks = [name for name in checks if name != omitted]
            variants[f"without {omitted}"] = rank_methods(results, remaining_checks)
    tiers = ranking.tier.to_numpy()
    meanings = ranking.meaning.to_numpy()
    records = []
    for name, variant in variants.items():
        variant_tiers = variant.set_index("method").tier[ranking.index].to_numpy()
        is_reversed = (tiers[:, None] - tiers) * (variant_tiers[:, None] - variant_tiers) < 0
        order = " > ".join(" = ".join(tier.method) for _, tier in variant.groupby("tier"))
        records.append((name, order, not (is_reversed & (meanings[:, None] == meanings)).any()))
    return pd.DataFrame(records, columns=["variant", "order", "holds"])


def _get_ranking_scores(
    result: MethodResult, checks: Sequence[str], scheme: str | None
) -> ScoreSample | None:
    """Return the scores of the first check, in the order of `CHECKS`, that ranks methods."""
    name = next((name for name in CHECKS if name in checks and get_check(name).ranks_methods), None)
    if name is None or result.verdicts[name].outcome == "not_run":
        return None
    scores = result.ranking_scores
    # A method that ran out of time may lack the second scheme. That shows no other order.
    return scores.get((name, scheme), scores.get((name, None)))


def _assign_tiers(scores: Mapping[str, ScoreSample | None], alpha: float) -> dict[str, int]:
    """Start a new tier at the first method that is significantly below the current leader."""
    zeros = ScoreSample(
        np.zeros(max((len(sample or ()) for sample in scores.values()), default=0) or 1)
    )
    samples = {label: sample or zeros for label, sample in scores.items()}
    means = {label: np.nan_to_num(samples[label].compute_interval().mean) for label in samples}
    labels = sorted(samples, key=lambda label: -means[label])
    if not labels:
        return {}
    leader = labels[0]
    tiers = {leader: 1}
    for label in labels[1:]:
        lead = (samples[leader] - samples[label]).compute_interval(alpha)
        tiers[label] = tiers[leader]
        if lead.low > 0 and lead.mean > _MIN_RELATIVE_LEAD * abs(means[leader]):
            tiers[label] += 1
            leader = label
    return tiers
