"""A default report has no row and no directory, and no default output file has a training row."""

import base64
import json
import re
import zlib
from dataclasses import replace
from html import unescape
from pathlib import Path
from zipfile import ZipFile

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app

AUDITED_COUNT = 24
FAST_OPTIONS = {"perturbations": 1, "permutations": 2, "progress": False}


def read_all_text(path):
    """Return a report with its base64 parts, decompressed where they are zlib streams."""
    page = Path(path).read_text("utf-8")
    parts = []
    for encoded in re.findall(r'(?:base64,|data-rows=")([\w+/=]+)', page):
        content = base64.b64decode(encoded)
        is_compressed = not content.startswith((b"\x89PNG", b"\xff\xd8"))
        parts.append((zlib.decompress(content) if is_compressed else content).decode("latin-1"))
    return "\n".join([unescape(page), *parts])


def read_cache_bytes(output_directory):
    contents = []
    for path in (output_directory / "work").glob("*.zip"):
        with ZipFile(path) as archive:
            contents += map(archive.read, archive.namelist())
    return b"".join(contents)


def find_rows_in_files(directory, rows):
    """Return the planted values of `rows` in any file or zip member, as text or as doubles."""
    contents = []
    for path in filter(Path.is_file, directory.rglob("*")):
        if path.suffix == ".zip":
            with ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
        else:
            is_page = path.suffix == ".html"
            contents.append(read_all_text(path).encode() if is_page else path.read_bytes())
    content = b"".join(contents)
    doubles = {income for income in rows.income.to_numpy() if income.tobytes() in content}
    return doubles | find_planted_values(content.decode("latin-1"), rows)


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(scope="module")
def planted_data():
    """A table with a unique seven-digit income and a unique name in each row."""
    rng = np.random.default_rng(0)
    incomes = rng.choice(np.arange(1_000_001, 1_999_999, 2), 80, replace=False).astype(float)
    X = pd.DataFrame(
        {"income": incomes, "debt": rng.normal(size=80), "name": [f"Qz{i}x" for i in range(80)]}
    )
    y = np.where((incomes - 1.5e6) / 3e5 > X.debt, "repaid", "default")
    model = make_encoding_pipeline(LogisticRegression()).fit(X, y)
    return model, X, y


def find_planted_values(text, rows):
    values = [*rows.name, *map("{:.0f}".format, rows.income), *map("{:,.0f}".format, rows.income)]
    return {value for value in values if value in text}


@pytest.fixture(scope="module")
def planted_audit(planted_data, tmp_path_factory):
    model, X, y = planted_data

    def raise_with_row(model, inputs, target):
        raise KeyError(f"no entry for {inputs.iloc[0].tolist()} in /home/someone/lookup.csv")

    output_directory = tmp_path_factory.mktemp("planted")
    result = xaudit.audit(
        model,
        X[:AUDITED_COUNT],
        y[:AUDITED_COUNT],
        train=(X[AUDITED_COUNT:], y[AUDITED_COUNT:]),
        methods=["shap", "nearest_row", "tree_proxy", raise_with_row],
        checks=["fidelity", "sparsity"],
        groups=[X.name[0], *["north", "south"] * 11, "north"],
        rosenfeld={"challengers": ["tree"], "bootstraps": 2},
        out=output_directory,
        **FAST_OPTIONS,
    )
    return result, output_directory


def test_report_contains_planted_values_only_on_request(planted_data, planted_audit, tmp_path):
    X = planted_data[1]
    result, _ = planted_audit
    result.to_html(tmp_path / "default.html")
    text = read_all_text(tmp_path / "default.html")
    assert find_planted_values(text, X) == set()
    assert "/home" not in text
    assert "KeyError" in text
    assert "small group 1" in text
    assert not re.search(r"\b[Rr]ow\s\d", unescape((tmp_path / "default.html").read_text("utf-8")))

    result.to_html(tmp_path / "rows.html", rows=True)
    text = read_all_text(tmp_path / "rows.html")
    assert find_planted_values(text, X[:AUDITED_COUNT]) >= set(X.name[:AUDITED_COUNT])
    assert find_planted_values(text, X[AUDITED_COUNT:])


def test_report_omits_values_that_an_input_error_quotes(planted_audit, tmp_path):
    reason = "Column 'name' has 'Qz0x', but must hold numbers."
    not_scored = pd.DataFrame({"method": ["shap"], "metric": "gini", "reason": reason})
    replace(planted_audit[0], not_scored=not_scored).to_html(tmp_path / "report.html")
    assert "Column 'name' has …, but" in read_all_text(tmp_path / "report.html")


@pytest.mark.parametrize(
    "reason",
    [
        "bad_row: income 7654321",
        "The method gave no explanation. _Rejected: income 7654321",
        "The model failed on the rows: CheckViolation: income 7654321",
        "The explainer failed on the whole Pipeline (NotFound: income 7654321). Use another.",
    ],
)
def test_report_omits_message_of_any_exception_type(planted_audit, tmp_path, reason):
    not_scored = pd.DataFrame({"method": ["shap"], "metric": "gini", "reason": reason})
    replace(planted_audit[0], not_scored=not_scored).to_html(tmp_path / "report.html")
    text = read_all_text(tmp_path / "report.html")
    assert reason.partition(": income")[0].rpartition(" ")[2] in text
    assert "7654321" not in text


def test_cache_of_finished_audit_contains_no_training_row(planted_data, planted_audit):
    result, output_directory = planted_audit
    nearest_income = result.explanations["nearest_row"].counterfactuals[0].income.iloc[0]
    training_rows = planted_data[1][AUDITED_COUNT:]
    assert nearest_income in set(training_rows.income)
    cached = read_cache_bytes(output_directory)
    assert b'"shap"' in cached
    assert find_planted_values(cached.decode("latin-1"), training_rows) == set()
    assert not any(income.tobytes() in cached for income in training_rows.income.to_numpy())


def test_saved_audit_omits_training_rows_and_says_so(planted_data, planted_audit, tmp_path):
    model, X, _ = planted_data
    result, output_directory = planted_audit
    training_rows = X[AUDITED_COUNT:]
    assert find_rows_in_files(output_directory, training_rows) == set()
    loaded = xaudit.load(output_directory)
    assert loaded.verdicts.verdict.equals(result.verdicts.verdict)
    assert "left out" in repr(loaded.explanations["nearest_row"])
    loaded.to_html(tmp_path / "report.html", rows=True)
    assert "left out of the saved results of 'nearest_row'." in read_all_text(
        tmp_path / "report.html"
    )
    assert find_rows_in_files(tmp_path, training_rows) == set()
    with pytest.raises(xaudit.InputError, match="rows=True"):
        xaudit.measure("validity", loaded.explanations["nearest_row"], model, background=X)


def test_saved_audit_omits_training_rows_of_every_source_unless_requested(planted_data, tmp_path):
    model, X, y = planted_data
    training_rows = X[AUDITED_COUNT:]

    def raise_with_training_row(model, inputs, target):
        raise KeyError(training_rows.iloc[0].tolist())

    methods = {
        "search": "counterfactual",
        "proxy": xaudit.method("sparse_linear_proxy", size=40),
        "error": raise_with_training_row,
    }
    for include_rows in (False, True):
        xaudit.audit(
            model,
            X[:10],
            y[:10],
            train=(training_rows, y[AUDITED_COUNT:]),
            methods=methods,
            checks="sparsity",
            rosenfeld=False,
            out=tmp_path / str(include_rows),
            rows=include_rows,
            **FAST_OPTIONS,
        )
    assert find_rows_in_files(tmp_path / "False", training_rows) == set()
    assert {training_rows.name.iloc[0]} < find_rows_in_files(tmp_path / "True", training_rows)
    loaded = xaudit.load(tmp_path / "False").explanations
    assert len(loaded["proxy"].rules) > 1


def test_counterfactuals_that_copy_no_training_row_are_kept():
    X = np.random.default_rng(0).normal(size=(40, 2))
    model = LogisticRegression().fit(X, X[:, 0] > 0)
    for method, background in [("mace", X[5:]), ("nearest_row", None)]:
        inputs = X if background is None else X[:5]
        explanation = xaudit.explain(model, inputs, method, background=background)
        assert explanation.omit_training_rows() is explanation


def test_options_and_concept_examples_that_hold_rows_are_omitted(planted_data, tmp_path):
    model, X, _ = planted_data
    explanation = xaudit.load(Path(__file__).parents[2] / "saved" / "0.1.0" / "concepts")
    options = {"concepts": {"rich": X[:10]}, "baseline": X.iloc[10].tolist(), "layer": ["1"]}
    explanation = replace(
        explanation, examples=(X[11:13],), settings={**explanation.settings, **options}
    )
    explanation.save(tmp_path / "whole")
    assert find_rows_in_files(tmp_path / "whole", X) >= set(X.name[:13])
    omitted = explanation.omit_training_rows()
    omitted.save(tmp_path / "omitted")
    assert find_rows_in_files(tmp_path / "omitted", X) == set()
    assert omitted.settings["layer"] == ["1"]
    with pytest.raises(xaudit.InputError, match="option 'concepts'"):
        xaudit.measure("infidelity", omitted, model)


def test_commands_write_training_rows_only_on_request(planted_data, tmp_path, monkeypatch):
    model, X, y = planted_data
    monkeypatch.chdir(tmp_path)
    joblib.dump(model, "model.pkl")
    X.assign(label=y)[:AUDITED_COUNT].to_csv("test.csv", index=False)
    X.assign(label=y)[AUDITED_COUNT:].to_csv("train.csv", index=False)
    inputs = "model.pkl test.csv --label label --allow-pickle"
    audit = f"audit {inputs} --train train.csv --methods shap,nearest_row --checks sparsity"
    explain = f"explain {inputs} --background train.csv --method nearest_row --row 0,1"
    run_command(*f"{audit} --challengers tree,sparse_linear --out default/audit".split())
    run_command(*["report", "default/audit", "--rows", "--to", "default/rows.html"])
    run_command(*["diff", "default/audit", "default/audit", "--out", "default/diff"])
    run_command(*f"reasons {inputs} --train train.csv --refits 2 --out default/reasons".split())
    result = run_command(*f"{explain} --out default/explain --plot default/plot.svg".split())
    assert "--rows keeps them" in result.stderr
    assert "Pass --rows to the audit" in run_command("report", "default/audit").stdout.replace(
        "\n", " "
    )
    assert find_rows_in_files(Path("default"), X[AUDITED_COUNT:]) == set()
    for name, command in {"audit": f"{audit} --no-rosenfeld", "explain": explain}.items():
        run_command(*f"{command} --rows --out {name}".split())
        saved = xaudit.load(name)
        explanation = saved.explanations["nearest_row"] if name == "audit" else saved
        assert explanation.counterfactuals[0].name[0] in set(X.name[AUDITED_COUNT:])


def test_interrupted_audit_keeps_counterfactuals_until_it_finishes(tmp_path):
    X = np.random.default_rng(0).normal(size=(30, 2))
    model = LogisticRegression().fit(X, X[:, 0] > 0)

    def interrupt(model, inputs, target):
        raise KeyboardInterrupt

    options = {"background": X[10:], "checks": "sparsity", "out": tmp_path, **FAST_OPTIONS}
    with pytest.raises(KeyboardInterrupt):
        xaudit.audit(model, X[:10], methods=["nearest_row", interrupt], **options)
    assert b"Counterfactuals" in read_cache_bytes(tmp_path)
    resumed = xaudit.audit(model, X[:10], methods=["nearest_row"], **options)
    assert any(note.startswith("Resumed") for note in resumed.notes)
    assert b"Counterfactuals" not in read_cache_bytes(tmp_path)


def test_report_names_only_words_of_five_distinct_texts(tmp_path):
    texts = [f"good qz{index}x" for index in range(6)] + ["secret day"] * 6

    def predict(inputs):
        return np.array([text.count("good") + 3 * text.count("secret") for text in inputs], float)

    def credit_one_word(model, inputs, target):
        return [[float(word == "good") for word in text.split()] for text in inputs]

    methods = ["shap", credit_one_word]
    result = xaudit.audit(predict, texts, methods=methods, checks="fidelity", **FAST_OPTIONS)
    assert result.verdicts.verdict.iloc[1] in ("fail", "inconclusive")
    assert set(result.feature_scores.feature) == {"'good'"}
    result.to_html(tmp_path / "report.html")
    text = read_all_text(tmp_path / "report.html")
    assert "good" in text
    assert not re.search(r"secret|qz\dx", text)


@pytest.mark.parametrize(
    "path", ["/srv/ml/w.npy", "~/ml/w.npy", r"C:\Users\ml\w.npy", r"\\host\ml\w.npy"]
)
def test_report_reduces_absolute_paths_to_file_names(audits_by_kind, tmp_path, path):
    result = audits_by_kind["series"]
    shap = replace(result.explanations["shap"], settings={"weights": Path(path)})
    notes = (*result.notes, f"Read {path} in km/h and m/s/s.")
    replace(result, explanations={"shap": shap}, notes=notes).to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "Read w.npy in km/h and m/s/s." in page
    assert "weights</span> w.npy" in page


def test_report_command_keeps_choice_of_rows_and_omits_directories(planted_data, tmp_path):
    model, X, _ = planted_data
    directory = tmp_path / "private directory"
    directory.mkdir()
    joblib.dump(model, directory / "model.pkl")
    X[AUDITED_COUNT:].to_csv(directory / "applicants.csv", index=False)
    with (directory / "applicants.csv").open("a") as stream:
        stream.write("1500000,0.5,Unknown\n")  # a note on an unknown category names the file
    output_directory = tmp_path / "out"

    def run_and_find_rows(*arguments, report_name="report.html"):
        run_command(*arguments)
        text = read_all_text(output_directory / report_name)
        has_rows = bool(find_planted_values(text, X))
        assert "applicants.csv" in text
        assert ("private" in text) == (str(tmp_path) in text) == has_rows
        return has_rows

    audit_command = ["audit", directory / "model.pkl", directory / "applicants.csv"]
    audit_command += ["--allow-pickle", "--methods", "shap", "--checks", "sparsity"]
    audit_command += ["--out", output_directory]
    assert not run_and_find_rows(*audit_command)
    assert not run_and_find_rows("report", output_directory)
    assert run_and_find_rows(*audit_command, "--rows")
    copy_options = ["--no-rows", "--to", output_directory / "copy.html"]
    assert not run_and_find_rows("report", output_directory, *copy_options, report_name="copy.html")
    assert run_and_find_rows("report", output_directory)
    assert not run_and_find_rows("report", output_directory, "--no-rows")
    assert not run_and_find_rows("report", output_directory)
    assert json.loads((output_directory / "report.json").read_text()) == {"rows": False}
