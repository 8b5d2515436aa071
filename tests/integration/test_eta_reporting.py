"""Slow work reports its estimated remaining time on standard error."""

import itertools
import time
from types import SimpleNamespace

from execution_helpers import INPUTS

import xaudit
from xaudit.execution import progress


def test_audit_reports_eta_after_slow_first_explanation(capsys):
    delays = iter([0.3])

    def explain_slowly(model, inputs, target):
        time.sleep(next(delays, 0))
        return inputs

    methods = {"slow": explain_slowly}
    options = {"checks": "stability", "perturbations": 100, "early_stopping": False}
    xaudit.audit(lambda x: x[:, 0], INPUTS, methods=methods, **options)
    assert "slow: explaining again needs about" in capsys.readouterr().err


def test_explain_reports_eta_from_first_rows_unless_disabled(capsys, monkeypatch):
    clock = itertools.count(step=60)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    xaudit.explain(lambda x: x[:, 0], INPUTS, "kernel_shap")
    assert capsys.readouterr().err == "xaudit: kernel_shap needs about 28 min more.\n"
    xaudit.explain(lambda x: x[:, 0], INPUTS, "kernel_shap", progress=False)
    assert not capsys.readouterr().err
