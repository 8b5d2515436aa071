"""`time_limit` stops a slow method, and excludes the work that methods share."""

import time

import numpy as np
import pytest
from execution_helpers import FAST_OPTIONS, INPUTS

import xaudit
from xaudit.data.table.background import TableBackground

TIME_LIMIT = 1.5


def predict_sum(inputs):
    return inputs.sum(axis=1)


def explain_sum(model, inputs, target):
    return inputs - INPUTS.mean(axis=0)


@pytest.fixture(scope="module", autouse=True)
def load_lazy_imports():
    xaudit.audit(predict_sum, INPUTS, methods=[explain_sum])


def test_other_methods_finish_when_one_hangs_or_returns_nan():
    methods = {
        "hangs": lambda model, x, target: time.sleep(600),
        "hangs later": lambda model, x, target: x if np.array_equal(x, INPUTS) else time.sleep(600),
        "nan": lambda model, x, target: x * np.nan,
        "correct": explain_sum,
    }
    result = xaudit.audit(predict_sum, INPUTS, methods=methods, time_limit=TIME_LIMIT)
    verdicts = result.verdicts.set_index(["method", "check"])
    checks = ["fidelity", "stability"]
    assert "time limit" in verdicts.reason["hangs", "fidelity"]
    assert "NaN" in verdicts.reason["nan", "fidelity"]
    assert verdicts.verdict["hangs later"][checks].tolist() == ["pass", "not_run"]
    assert verdicts.verdict["correct"][checks].tolist() == ["pass", "pass"]


def test_slow_retraining_runs_once_and_times_out_no_method():
    fit_seeds = []

    def fit_model(inputs, labels, seed):
        fit_seeds.append(seed)
        time.sleep(1.25 if fit_seeds[1:] else 0)  # 2.5 s for both permutations
        weights = np.linalg.lstsq(inputs, labels)[0]
        return lambda x: x @ weights

    def hang_on_retrained_model(model, inputs, target):
        return explain_sum(model, inputs, target) if model is predict_sum else time.sleep(600)

    result = xaudit.audit(
        predict_sum,
        INPUTS,
        methods={"first": explain_sum, "hangs": hang_on_retrained_model, "last": explain_sum},
        checks="data_randomization",
        train=(INPUTS, predict_sum(INPUTS)),
        fit=fit_model,
        time_limit=TIME_LIMIT,
        **FAST_OPTIONS,
    )
    verdicts = result.verdicts.set_index("method")
    assert len(fit_seeds) == 1 + FAST_OPTIONS["permutations"]  # the first has the true labels
    assert verdicts.verdict["first"] != "not_run"
    assert verdicts.verdict["last"] != "not_run"
    assert "time limit" in verdicts.reason["hangs"]


def test_slow_control_times_out_no_method(monkeypatch):
    compute_control_values = TableBackground.compute_control_values
    delays = [2.0]

    def delay_on_neighbors(background, inputs):
        is_original = np.isin(inputs, INPUTS).all()
        if delays and not is_original:
            time.sleep(delays.pop())
        return compute_control_values(background, inputs)

    monkeypatch.setattr(TableBackground, "compute_control_values", delay_on_neighbors)
    options = {"checks": "stability", "time_limit": TIME_LIMIT, **FAST_OPTIONS}
    result = xaudit.audit(predict_sum, INPUTS, methods=[explain_sum], **options)
    assert not delays
    assert result.verdicts.verdict.tolist() == ["pass"]
    assert not result.scores.empty
