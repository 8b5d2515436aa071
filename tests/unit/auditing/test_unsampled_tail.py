"""The interval of a score whose extreme rows are in the background but not in the sample."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import xaudit
from xaudit.auditing.statistics import ScoreSample
from xaudit.auditing.unsampled_tail import estimate_unsampled_tail
from xaudit.evaluation.context import EvaluationContext
from xaudit.tasks.builder import build_task

OPTIONS = {"checks": [], "rosenfeld": False, "progress": False}


def sum_features(inputs):
    return inputs.sum(axis=1)


def make_context(inputs, background):
    return EvaluationContext(build_task(sum_features, inputs, background=background))


def sample_rows(row_count, rng):
    inputs = rng.normal(size=(row_count, 2))
    inputs[:, 0] += 30 * (rng.random(row_count) < 0.005)
    return inputs


@pytest.mark.parametrize("slope", [2, -2])
def test_tail_is_extrapolated_score_times_its_frequency(slope):
    inputs = np.array([[1.0, 0], [-2, 0], [3, 0]] * 2)
    background = np.vstack([np.zeros((98, 2)), [[52, 0], [-52, 0]]])
    tail = estimate_unsampled_tail(make_context(inputs, background), slope * np.abs(inputs[:, 0]))
    assert tail == pytest.approx(slope * (52 - 2) * 2 / 100)
    plain = ScoreSample(inputs[:, 0]).compute_interval()
    extended = ScoreSample(inputs[:, 0], unsampled_tail=tail).compute_interval()
    assert extended.mean == plain.mean
    assert extended.low == plain.low + min(tail, 0)
    assert extended.high == plain.high + max(tail, 0)


@pytest.mark.parametrize("row_count", [1, 50])
def test_tail_is_zero_for_one_row_or_for_all_background_rows(row_count):
    background = np.random.default_rng(0).normal(size=(50, 2))
    context = make_context(background[:row_count], background)
    assert estimate_unsampled_tail(context, np.abs(context.predictions)) == 0


def test_interval_covers_mean_when_most_samples_lack_extreme_rows():
    rng = np.random.default_rng(0)
    true_mean = np.abs(sum_features(sample_rows(1_000_000, rng))).mean()
    is_covered = []
    for _ in range(400):
        context = make_context(sample_rows(100, rng), sample_rows(1000, rng))
        scores = np.abs(context.predictions)
        tails = [0, estimate_unsampled_tail(context, scores)]
        intervals = [ScoreSample(scores, unsampled_tail=tail).compute_interval() for tail in tails]
        is_covered.append([interval.low <= true_mean <= interval.high for interval in intervals])
    plain_coverage, coverage = np.mean(is_covered, axis=0)
    assert plain_coverage < 0.88
    assert 0.92 <= coverage <= 0.99


def test_audit_extends_upper_bound_of_deletion_gap_for_extreme_background_rows():
    inputs = np.random.default_rng(0).normal(size=(100, 2)) * [1, 0.1]
    background = np.vstack([inputs, [[500, 0], [-500, 0]]])
    options = {"methods": {"exact": inputs}, "metrics": {"deletion_gap": {"scheme": "typical"}}}
    result = xaudit.audit(sum_features, inputs, background=background, **options, **OPTIONS)
    mean, low, high = result.scores.loc[0, ["mean", "low", "high"]]
    assert high - mean > 3 * (mean - low) > 0


def test_model_randomization_of_sampled_method_has_no_shared_sampling_error():
    inputs = np.random.default_rng(0).normal(size=(40, 6))
    model = Ridge().fit(inputs, inputs @ np.arange(6))
    methods = {"lime": xaudit.method("lime", samples=100)}
    result = xaudit.audit(model, inputs, methods=methods, metrics="model_randomization", **OPTIONS)
    np.testing.assert_allclose(result.scores[["mean", "low", "high"]], 0, atol=1e-9)


def test_model_randomization_interval_includes_sampling_error_that_does_not_cancel():
    inputs = np.random.default_rng(0).normal(size=(200, 6))
    model = Ridge().fit(inputs, inputs @ np.arange(6))
    methods = {"shap": xaudit.method("shap", exact=False, samples=2)}
    options = {"methods": methods, "metrics": "model_randomization", **OPTIONS}
    results = [xaudit.audit(model, inputs, sample=60, seed=seed, **options) for seed in range(10)]
    assert sum(result.scores.low[0] <= 0 <= result.scores.high[0] for result in results) >= 8
