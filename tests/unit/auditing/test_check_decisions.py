"""Each check's `decide`, on constructed evidence."""

from dataclasses import replace

import numpy as np
import pytest

from xaudit.auditing.checks import CHECKS, get_check
from xaudit.auditing.checks.best_order import BestOrderEvidence
from xaudit.auditing.checks.data_randomization import DataRandomizationEvidence
from xaudit.auditing.checks.fidelity.attributions import AttributionEvidence, EffectEvidence
from xaudit.auditing.checks.fidelity.counterfactuals import (
    CounterfactualEvidence,
    CounterfactualScores,
)
from xaudit.auditing.checks.fidelity.deletion_order import DeletionEvidence
from xaudit.auditing.checks.fidelity.features import FeatureEvidence
from xaudit.auditing.checks.fidelity.global_methods import ProxyEvidence, SummaryEvidence
from xaudit.auditing.checks.fidelity.layers import LayerEvidence
from xaudit.auditing.checks.fidelity.magnitudes import RealRowEvidence, SumEvidence
from xaudit.auditing.checks.fidelity.rows import RowEvidence
from xaudit.auditing.checks.fidelity.rules import RuleEvidence
from xaudit.auditing.checks.fidelity.tolerances import get_tolerances
from xaudit.auditing.checks.limits import LimitCheck, LimitEvidence
from xaudit.auditing.checks.model_randomization import ModelRandomizationEvidence
from xaudit.auditing.checks.randomization import SimilarityRange, VariantEvidence
from xaudit.auditing.checks.sparsity import SparsityEvidence
from xaudit.auditing.checks.stability import (
    ConceptStabilityEvidence,
    StabilityEvidence,
    SummaryStabilityEvidence,
)
from xaudit.auditing.checks.summary_randomization import SummaryRandomizationEvidence
from xaudit.auditing.scoring import Measurement
from xaudit.auditing.statistics import ScoreSample
from xaudit.errors import NotApplicableError
from xaudit.metrics import METRICS

ROW_COUNT = 40
ALPHA = 0.05
ONES = np.ones(ROW_COUNT)
ZEROS = np.zeros(ROW_COUNT)
ROW_DEPENDENT_ORDER = BestOrderEvidence(ONES, ZEROS)
CONSTANT_ORDER = BestOrderEvidence(ONES, ONES)


def make_scores(mean, spread=0.02, count=ROW_COUNT):
    """Return scores that alternate between `mean - spread` and `mean + spread`."""
    return mean + spread * np.resize([-1, 1], count)


def make_sample(mean):
    return ScoreSample(make_scores(mean))


def make_deletion(gap, spread=0.02, **changes):
    controls = {"the input": ZEROS}
    evidence = DeletionEvidence(make_scores(gap, spread), ROW_DEPENDENT_ORDER, controls, ZEROS)
    return replace(evidence, **changes)


def make_effects(errors=ZEROS, slopes=(1, 1), mixed_sign=ONES, sum_errors=ZEROS, groups=ZEROS):
    """Build evidence on two features of equal effect, whose values have these slopes."""
    effects = np.column_stack([make_scores(1, 0.1)] * 2)
    values = effects * slopes
    names = np.broadcast_to(np.array(["age", "race"], dtype=object), effects.shape)
    features = FeatureEvidence(names, values, effects[:, None], np.abs(values), effects, ONES)
    rows = RowEvidence(errors, np.arange(ROW_COUNT), {"in group": groups.astype(int)})
    real_rows = RealRowEvidence(effects, effects * mixed_sign[:, None])
    tolerances = get_tolerances("contribution", "table", {})
    sums = SumEvidence(sum_errors, ONES)
    return EffectEvidence(rows, features, real_rows, sums, tolerances, "against zeros")


def make_attribution(gap, spread=0.02, **changes):
    return AttributionEvidence(make_deletion(gap, spread, **changes), make_effects())


def make_values(**changes):
    return AttributionEvidence(make_deletion(0.9), make_effects(**changes))


def flag_first_rows(count):
    return (np.arange(ROW_COUNT) < count) * 1.0


def make_layers(gap, spread=0.02):
    return LayerEvidence({"first": make_deletion(0.9), "second": make_deletion(gap, spread)})


def make_counterfactuals(closeness, coverage=ONES, **changes):
    scores = CounterfactualScores(coverage, make_scores(closeness), ONES)
    control_scores = CounterfactualScores(ONES, 0.5 * ONES, ONES)
    counts = np.ones(ROW_COUNT, dtype=int)
    evidence = CounterfactualEvidence(
        counts, 0 * counts, 0 * counts, ONES > 0, scores, control_scores
    )
    return replace(evidence, **changes)


def make_rules(precision, baseline_precision=0.5):
    return RuleEvidence(make_scores(precision), 0.95 * ONES, baseline_precision * ONES, ONES)


def make_stability(seed_change=0.1, **changes):
    evidence = StabilityEvidence(make_sample(seed_change), make_sample(0.1), ONES, make_sample(0.1))
    return replace(evidence, **changes)


def make_concept_stability(example_change, seed_change=0.1):
    example_changes = None if example_change is None else make_sample(example_change)
    return ConceptStabilityEvidence(make_stability(seed_change), example_changes)


def make_summary_stability(background_change, seed_change=0.1):
    return SummaryStabilityEvidence(seed_change * ONES, make_sample(background_change))


def make_range(self_similarity=1, chance=0, has_nonzero_values=True):
    self_similarities = self_similarity * ONES
    return SimilarityRange(
        self_similarities, self_similarities, chance * ONES, np.full(ROW_COUNT, has_nonzero_values)
    )


def make_variants(signed, model_signed=0, **changes):
    fields = {"absolute": np.abs(signed), "chance": 0, "magnitude": 0.4}
    fields |= {"model_signed": model_signed, "model_absolute": np.abs(model_signed), **changes}
    arrays = {name: np.broadcast_to(value, signed.shape) for name, value in fields.items()}
    return VariantEvidence(signed, **arrays)


def make_retraining(
    similarity, permutation_spread=0.02, is_head_only=False, changes=None, **range_options
):
    similarities = make_scores(similarity)[:, None] + make_scores(0, permutation_spread, 10)
    variants = make_variants(similarities, **changes or {})
    return DataRandomizationEvidence(variants, make_range(**range_options), is_head_only)


def make_stages(top_similarity, top_model_similarity=0, bottom_model_similarity=0, **top_changes):
    stages = {
        "top": make_variants(make_scores(top_similarity), top_model_similarity, **top_changes),
        "bottom": make_variants(make_scores(0), bottom_model_similarity),
    }
    return ModelRandomizationEvidence(stages, make_range())


def make_summary_similarities(similarity, model_similarity=0):
    similarities = tuple(make_scores(similarity, count=10))
    return SummaryRandomizationEvidence(ONES, similarities, (model_similarity,) * 10)


ONE_FAULT = np.eye(ROW_COUNT, dtype=int)[0]
UNDEFINED = np.full(ROW_COUNT, np.nan)
LAYER_CASES = [
    (make_layers(0.9), "pass", "In layer 'first'"),
    (make_layers(0), "fail", "In layer 'second'"),
    (make_layers(0.2, spread=2), "inconclusive", "In layer 'second'"),
]
SUMMARY_RANDOMIZATION_CASES = [
    (make_summary_similarities(0), "pass", "Changes when"),
    (make_summary_similarities(0.7, model_similarity=0.7), "pass", "Changes when"),
    (make_summary_similarities(0.9), "fail", "Stays similar"),
    (make_summary_similarities(0.5), "inconclusive", "Partly changes"),
    (make_summary_similarities(0, model_similarity=0.9), "inconclusive", "same features"),
]
# For each check name and explanation kind: evidence, its outcome, and a substring of the reason.
CASES = {
    ("fidelity", "attribution"): [
        (make_attribution(0.9), "pass", "score is 0.90"),
        (make_attribution(0.1), "fail", "a random order"),
        (make_attribution(0.5, control_gaps={"the input": ONES / 2}), "fail", "the input alone"),
        (make_attribution(0.5, partner_gaps=ONES / 2), "fail", "other rows"),
        (make_attribution(0.2, spread=2), "inconclusive", "isn't statistically significant"),
        (make_attribution(1, control_gaps={"the input": ONES}), "inconclusive", "no headroom"),
        (make_attribution(0.9, partner_gaps=None), "inconclusive", "wasn't compared"),
        (
            make_attribution(0.9, partner_gaps=None, best_order=CONSTANT_ORDER),
            "pass",
            "score is 0.90",
        ),
        (make_attribution(0, best_order=BestOrderEvidence(ZEROS, ZEROS)), "inconclusive", "noise"),
        (
            make_attribution(
                0, 1, output_indices=np.arange(ROW_COUNT) % 2, class_labels=("a", "b")
            ),
            "inconclusive",
            "for class b in every row",
        ),
        (make_values(slopes=(1, 0)), "fail", "race has 50% of the measured effect and 0% of the"),
        (make_values(slopes=(1, -1)), "fail", "its slope on that effect is -1.00"),
        (make_values(slopes=(3, 1)), "fail", "credit beyond 2 times its effect"),
        (make_values(slopes=(1.2, 0.8)), "pass", "against zeros"),
        (make_values(errors=flag_first_rows(6) / 3), "fail", "of the 40 rows are badly explained"),
        (make_values(errors=flag_first_rows(1) / 3), "inconclusive", "a pass needs under 10%"),
        (
            make_values(errors=flag_first_rows(2) / 3, groups=flag_first_rows(2)),
            "fail",
            "2 rows in group 1",
        ),
        (make_values(errors=make_scores(0.2)), "fail", "by 20% (19% to 21%); the limit is 5%"),
        (make_values(sum_errors=make_scores(0.5)), "fail", "miss the prediction by 50%"),
        (make_values(mixed_sign=make_scores(0, 1)), "fail", "differently on real rows"),
    ],
    ("fidelity", "concept"): LAYER_CASES,
    ("fidelity", "neuron"): LAYER_CASES,
    ("fidelity", "counterfactual"): [
        (make_counterfactuals(0.8), "pass", "beats"),
        (make_counterfactuals(0.2), "fail", "worse than"),
        (make_counterfactuals(0.8, coverage=make_scores(0.5, 0.5)), "fail", "fewer than"),
        (make_counterfactuals(0.8, miss_counts=ONE_FAULT), "fail", "1 miss the goal"),
        (make_counterfactuals(0.8, violation_counts=ONE_FAULT), "fail", "1 break a constraint"),
        (make_counterfactuals(0.5), "inconclusive", "isn't statistically significant"),
        (make_counterfactuals(0.8, needs_counterfactual=ONE_FAULT > 0), "inconclusive", "Too few"),
    ],
    ("fidelity", "rule"): [
        (make_rules(0.95), "pass", "Precision is 95%"),
        (make_rules(0.6), "fail", "under the claim"),
        (make_rules(0.85), "inconclusive", "More rows"),
        (make_rules(0.95, baseline_precision=0.95), "inconclusive", "More rows"),
    ],
    ("fidelity", "proxy"): [
        (ProxyEvidence(make_scores(0.9)), "pass", "R² 0.90"),
        (ProxyEvidence(make_scores(0.5)), "fail", "under 0.75"),
        (ProxyEvidence(make_scores(0.75)), "inconclusive", "More rows"),
        (ProxyEvidence(np.append(ONES[:4], UNDEFINED[4:])), "inconclusive", "4 held-out"),
        (ProxyEvidence(UNDEFINED, is_output_constant=True), "inconclusive", "same output"),
    ],
    ("fidelity", "summary"): [
        (SummaryEvidence(make_scores(0.9), ONES), "pass", "score is 0.90"),
        (SummaryEvidence(make_scores(0.1), ONES), "fail", "the threshold is 0.5"),
        (SummaryEvidence(make_scores(0.5), ONES), "inconclusive", "More rows"),
        (SummaryEvidence(ONES, make_scores(0)), "inconclusive", "No single order"),
    ],
    ("sparsity", "attribution"): [
        (
            SparsityEvidence(2 * ONES, 9 * ONES),
            "inconclusive",
            "2.0 (2.0 to 2.0) of 9 features hold",
        ),
    ],
    ("sparsity", "counterfactual"): [
        (SparsityEvidence(2 * ONES, 9 * ONES), "inconclusive", "changes 2.0 (2.0 to 2.0) of 9"),
        (SparsityEvidence(UNDEFINED, 9 * ONES), "inconclusive", "no valid result"),
    ],
    ("sparsity", "rule"): [
        (SparsityEvidence(2 * ONES, 9 * ONES), "inconclusive", "names 2.0 (2.0 to 2.0) of 9"),
    ],
    ("stability", "attribution"): [
        (make_stability(), "pass", "0.10 (0.09 to 0.11) for a resampled background"),
        (
            make_stability(background_changes=None),
            "pass",
            "0.10 (0.09 to 0.11) for nearby rows; the limit is 0.5",
        ),
        (make_stability(0.9), "fail", "another seed"),
        (make_stability(neighbor_changes=make_sample(0.9)), "fail", "nearby rows"),
        (make_stability(background_changes=make_sample(0.9)), "fail", "resampled background"),
        (make_stability(0.5), "inconclusive", "More rows"),
        (make_stability(neighbor_changes=ScoreSample(UNDEFINED)), "inconclusive", "radius="),
        (make_stability(partner_changes=ZEROS), "inconclusive", "same values"),
        (
            make_stability(partner_changes=ZEROS, best_order=ROW_DEPENDENT_ORDER),
            "inconclusive",
            "same values",
        ),
        (
            make_stability(partner_changes=ZEROS, best_order=CONSTANT_ORDER),
            "pass",
            "relative change",
        ),
        (
            make_stability(partner_changes=ZEROS, has_input_features=False),
            "pass",
            "relative change",
        ),
    ],
    ("stability", "concept"): [
        (make_concept_stability(0.1), "pass", "concept examples"),
        (make_concept_stability(0.9), "fail", "give more examples"),
        (make_concept_stability(0.1, seed_change=0.9), "fail", "another seed"),
        (make_concept_stability(0.5), "inconclusive", "give more examples"),
        (make_concept_stability(None), "inconclusive", "Use 'tcav'"),
    ],
    ("stability", "summary"): [
        (make_summary_stability(0.1), "pass", "relative change"),
        (make_summary_stability(0.9), "fail", "unrelated values"),
        (make_summary_stability(0.5), "inconclusive", "rows="),
        (make_summary_stability(0.1, seed_change=0.9), "inconclusive", "rows="),
    ],
    ("data_randomization", "attribution"): [
        (make_retraining(0), "pass", "Changes when"),
        (make_retraining(0.6, chance=0.6), "pass", "Changes when"),
        (make_retraining(0.9), "fail", "Stays similar"),
        (make_retraining(0.2, permutation_spread=0.7), "inconclusive", "permutations="),
        (make_retraining(0.9, is_head_only=True), "inconclusive", "fit='all'"),
        (make_retraining(0, self_similarity=0.1), "inconclusive", "more samples"),
        (make_retraining(0, has_nonzero_values=False), "inconclusive", "only zeros"),
        (make_retraining(0, changes={"absolute": 1}), "fail", "absolute similarity 1.00"),
        (make_retraining(0.6, changes={"model_signed": 0.6}), "pass", "floor 0.60, threshold 0.80"),
        (make_retraining(0.9, changes={"model_signed": 0.9}), "inconclusive", "floor 0.90"),
        (
            make_retraining(0.5, 0.5, changes={"model_signed": make_scores(0.5, 0.5, 10)}),
            "pass",
            "similarity 0.00",
        ),
    ],
    ("data_randomization", "summary"): SUMMARY_RANDOMIZATION_CASES,
    ("model_randomization", "attribution"): [
        (make_stages(0.1), "pass", "0.10 (0.09 to 0.11), floor 0.00, threshold 0.50"),
        (make_stages(0.7, top_model_similarity=0.7), "pass", "similarity 0.70"),
        (make_stages(0.9), "fail", "down to 'top'"),
        (make_stages(0.302), "inconclusive", "down to 'top'"),
        (make_stages(0, 0.9, 0.9), "inconclusive", "too much like"),
        (make_stages(0, absolute=1), "fail", "1.00 (1.00 to 1.00), floor 0.00, threshold 0.75"),
        (make_stages(0, absolute=0.9, chance=0.7), "pass", "floor 0.70"),
        (make_stages(0, absolute=1, model_absolute=0.84), "pass", "at 'bottom'"),
        (make_stages(0, 0, 0.9, model_absolute=0.84), "inconclusive", "too much like"),
        (make_stages(0.98, model_absolute=0.84), "fail", "down to 'top'"),
    ],
    ("model_randomization", "summary"): SUMMARY_RANDOMIZATION_CASES,
}
parametrize_cases = pytest.mark.parametrize(
    ("name", "kind", "evidence", "expected", "reason"),
    [(*key, *case) for key, cases in CASES.items() for case in cases],
)


@parametrize_cases
def test_decide_gives_expected_verdict(name, kind, evidence, expected, reason):
    verdict = get_check(name, kind).decide(evidence, ALPHA)
    assert verdict.outcome == expected
    assert reason in verdict.reason
    if verdict.outcome == "pass":
        assert verdict.interval is not None
    if verdict.outcome != "inconclusive" and verdict.interval is not None:
        assert not verdict.interval.low <= verdict.threshold <= verdict.interval.high


@parametrize_cases
def test_concatenated_evidence_has_rows_of_all_blocks(name, kind, evidence, expected, reason):
    doubled = type(evidence).concatenate([evidence, evidence])
    assert doubled.row_count == 2 * ROW_COUNT
    if expected != "inconclusive":
        assert get_check(name, kind).decide(doubled, ALPHA).outcome == expected


def test_field_that_one_block_lacks_is_none_after_concatenation():
    blocks = [make_attribution(0.9), make_attribution(0.9, partner_gaps=None)]
    evidence = AttributionEvidence.concatenate(blocks)
    assert evidence.order.partner_gaps is None
    assert get_check("fidelity").decide(evidence, ALPHA).outcome == "inconclusive"


def test_inconclusive_verdict_has_interval_around_threshold():
    verdict = get_check("stability").decide(make_stability(0.5), ALPHA)
    assert verdict.interval.low < verdict.threshold < verdict.interval.high


def test_smaller_alpha_turns_marginal_pass_inconclusive():
    check = get_check("fidelity", "proxy")
    evidence = ProxyEvidence(make_scores(0.76))
    assert check.decide(evidence, 0.05).outcome == "pass"
    assert check.decide(evidence, 1e-6).outcome == "inconclusive"


def test_decide_is_inconclusive_below_minimum_row_count():
    verdict = get_check("fidelity", "summary").decide(SummaryEvidence(ONES[:4], ONES[:4]), ALPHA)
    assert verdict.outcome == "inconclusive"
    assert "at least 5" in verdict.reason


@pytest.mark.parametrize(
    ("metric_name", "mean", "expected"),
    [
        ("gini", 0.6, "pass"),
        ("gini", 0.4, "fail"),
        ("gini", 0.5, "inconclusive"),
        ("entropy", 0.4, "pass"),
        ("entropy", 0.6, "fail"),
    ],
)
def test_limit_follows_direction_of_metric(metric_name, mean, expected):
    check = LimitCheck(Measurement(METRICS[metric_name]), 0.5)
    verdict = check.decide(LimitEvidence(make_sample(mean)), ALPHA)
    assert check.name == "sparsity"
    assert verdict.outcome == expected
    assert verdict.threshold == 0.5
    assert f"{metric_name} is {verdict.interval.format('.3g')}" in verdict.reason
    assert f"{'lower' if metric_name == 'gini' else 'upper'} limit of 0.5" in verdict.reason


@pytest.mark.parametrize(
    ("kind", "spec"), [("counterfactual", ".2g"), ("rule", ".0%"), ("proxy", ".2f")]
)
def test_fidelity_reason_states_deciding_interval_and_threshold(kind, spec):
    for evidence, *_ in CASES["fidelity", kind]:
        verdict = get_check("fidelity", kind).decide(evidence, ALPHA)
        if verdict.interval is not None:
            reason_spec = ".0%" if "gain in coverage" in verdict.reason else spec
            _, interval, remainder = verdict.reason.partition(verdict.interval.format(reason_spec))
            assert interval, verdict.reason
            assert f" {verdict.threshold:{reason_spec}}" in remainder


def test_summary_reason_states_interval_as_fraction_of_best_gap():
    gaps = make_scores(0.9)
    verdict = get_check("fidelity", "summary").decide(SummaryEvidence(4 * gaps, 4 * ONES), ALPHA)
    assert f"score is {ScoreSample(gaps).compute_interval().format('.2f')} on" in verdict.reason
    assert "the threshold is 0.5" in verdict.reason


def test_every_check_name_has_decision_cases():
    assert tuple(dict.fromkeys(name for name, _ in CASES)) == CHECKS


def test_get_check_rejects_kind_without_fidelity_rule():
    assert get_check("stability", "unknown") is get_check("stability")
    with pytest.raises(NotApplicableError, match="no rule for unknown results"):
        get_check("fidelity", "unknown")
