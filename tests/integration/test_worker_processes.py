"""Audits give the same results on local processes and on Dask as in one process."""

import os
import signal
import time

import joblib
import numpy as np
import pytest
from execution_helpers import FAST_OPTIONS, INPUTS, assert_audits_equal
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.ensemble import RandomForestClassifier
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app

X, SCORE = make_mixed_table(200)
LABELS = SCORE > 0
MODEL = make_encoding_pipeline(RandomForestClassifier(5, random_state=0)).fit(X, LABELS)


def run_audit(marker_directory=None, **options):
    """Audit three methods. With `marker_directory`, one of them kills a worker process once."""
    parent_pid = os.getpid()

    def explain_with_noise(model, inputs, target):
        if marker_directory is not None:
            if os.getpid() != parent_pid and (marker_directory / "called").exists():
                try:
                    (marker_directory / "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    pass
            (marker_directory / "called").touch()
        return np.random.normal(size=inputs.shape) * model.predict_proba(inputs)[:, :1]

    methods = ["shap", xaudit.method("lime", samples=300), explain_with_noise]
    return xaudit.audit(
        MODEL, X[:20], train=(X, LABELS), methods=methods, **FAST_OPTIONS, **options
    )


@pytest.fixture(scope="module")
def serial_result():
    return run_audit(workers=1)


def test_two_processes_match_serial_audit_when_worker_is_killed(serial_result, tmp_path):
    assert_audits_equal(run_audit(tmp_path, processes=2), serial_result)
    assert (tmp_path / "killed").exists()


def test_dask_cluster_matches_serial_audit_when_worker_is_killed(serial_result, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        address = cluster.scheduler_address
        assert_audits_equal(run_audit(tmp_path, client=address), serial_result)
        assert (tmp_path / "killed").exists()
        with distributed.Client(cluster) as client:
            assert_audits_equal(run_audit(client=client), serial_result)
        assert_next_method_finishes_after_timeout(address)
        assert_command_matches_local_run(tmp_path, f"--scheduler {address}")


def assert_next_method_finishes_after_timeout(client):
    methods = {
        "hangs": lambda model, x, target: x if np.array_equal(x, INPUTS) else time.sleep(5),
        "shap": "shap",
    }
    options = {"methods": methods, "checks": "stability", "time_limit": 2, **FAST_OPTIONS}
    result = xaudit.audit(lambda x: x.sum(axis=1), INPUTS, client=client, **options)
    assert result.verdicts.verdict.tolist() == ["not_run", "pass"]


def assert_command_matches_local_run(directory, remote_option):
    joblib.dump(MODEL, directory / "model.pkl")
    data_path = directory / "data.csv"
    X.assign(y=LABELS).to_csv(data_path, index=False)
    command = (
        f"audit {directory}/model.pkl {data_path} --allow-pickle --label y --train {data_path} "
        "--sample 10 --permutations 2 --perturbations 2 --no-rosenfeld"
    )
    for name, option in {"local": "", "remote": remote_option}.items():
        result = CliRunner().invoke(app, f"{command} --out {directory / name} {option}".split())
        assert result.exit_code == 0, result.output
    assert_audits_equal(xaudit.load(directory / "local"), xaudit.load(directory / "remote"))


def test_user_fit_function_runs_in_worker_processes(tmp_path):
    def fit_model(inputs, labels, seed):
        (tmp_path / str(os.getpid())).touch()
        forest = RandomForestClassifier(3, random_state=seed)
        return make_encoding_pipeline(forest).fit(inputs, labels)

    options = {"train": (X, LABELS), "fit": fit_model, "checks": "data_randomization"}
    result = xaudit.audit(MODEL, X[:20], processes=2, **options, **FAST_OPTIONS)
    assert not (tmp_path / str(os.getpid())).exists()
    assert_audits_equal(result, xaudit.audit(MODEL, X[:20], **options, **FAST_OPTIONS))


def test_audit_in_row_blocks_matches_single_explain_call():
    table, _ = make_mixed_table(700, seed=1)
    result = xaudit.audit(MODEL, table, background=X, checks=[], **FAST_OPTIONS)
    for name, explanation in result.explanations.items():
        expected = xaudit.explain(MODEL, table, name, background=X)
        np.testing.assert_allclose(explanation.values, expected.values, atol=1e-12)
