"""The examples and the docs' snippets run, and the reference lists every registered name."""

import io
import os
import re
import runpy
import shlex
from contextlib import chdir, redirect_stdout
from importlib.util import find_spec
from inspect import signature
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import load_real_data
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app
from xaudit.explainers.registry import EXPLAINERS
from xaudit.metrics import CURVES, METRICS
from xaudit.registry import isolate_registrations

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# This example reads real data, and its page quotes it. Both have tests of their own.
SIGN_OFF_EXAMPLE = ROOT / "examples/sign_off_credit_model.py"
SIGN_OFF_PAGE = ROOT / "docs/sign-off.md"
LANGUAGE_MODEL_EXAMPLE = ROOT / "examples/planted_answers.py"  # slow; tested on a tiny model
HOUSING_EXAMPLE = ROOT / "examples/housing_interactions.py"  # reads real data
GENERATIVE_EXAMPLE = ROOT / "examples/generative_counterfactuals.py"  # slow; run once, by a fixture
EXAMPLES = sorted(
    set(ROOT.glob("examples/*.py"))
    - {SIGN_OFF_EXAMPLE, LANGUAGE_MODEL_EXAMPLE, HOUSING_EXAMPLE, GENERATIVE_EXAMPLE}
)


def read_snippets(page, language="python"):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def can_run_snippet(snippet):
    """Return False if the first line marks a model download that is disabled or unavailable."""
    library = re.match(r"import (\w+)  # downloads", snippet)
    return not library or ("XAUDIT_PRETRAINED" in os.environ and find_spec(library[1]))


@pytest.fixture
def isolated_environment(tmp_path, monkeypatch):
    """Run in a temporary directory, and undo the registrations that a snippet makes."""
    monkeypatch.chdir(tmp_path)
    with isolate_registrations():
        yield


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_runs_and_prints(path, isolated_environment, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [str(path)])
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.fixture(scope="module")
def generative_example_run(tmp_path_factory):
    """Return the table and the printed text of one run of `GENERATIVE_EXAMPLE`."""
    with (
        chdir(tmp_path_factory.mktemp("generative")),
        pytest.importorskip("torch").random.fork_rng(),
        redirect_stdout(io.StringIO()) as stdout,
    ):
        namespace = runpy.run_path(str(GENERATIVE_EXAMPLE), run_name="__main__")
    return namespace["table"], stdout.getvalue()


def test_generative_example_runs_and_prints(generative_example_run):
    _, printed_text = generative_example_run
    assert printed_text


def test_vae_and_gan_are_valid_and_more_plausible_than_wachter_on_mnist(generative_example_run):
    load_real_data("mnist_5k.npz")
    table, _ = generative_example_run
    assert (table[["coverage", "validity"]] == 1).all(axis=None)
    assert table.implausibility[["VAE", "GAN"]].max() < table.implausibility["Wachter"]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_snippets(page) and page != SIGN_OFF_PAGE],
    ids=lambda page: page.stem,
)
def test_page_snippets_run_in_order(page, isolated_environment):
    namespace = {"__name__": "snippet"}
    for snippet in filter(can_run_snippet, read_snippets(page)):
        exec(compile(snippet, str(page), "exec"), namespace)
    assert "xaudit" in namespace


def test_sign_off_example_finds_what_its_page_says(isolated_environment, capsys, monkeypatch):
    load_real_data("german_credit.csv").to_csv("credit.csv", index=False)
    monkeypatch.setattr("sys.argv", [str(SIGN_OFF_EXAMPLE), "credit.csv"])
    namespace = runpy.run_path(str(SIGN_OFF_EXAMPLE), run_name="__main__")
    xaudit.assert_passes(namespace["result"])
    summary = xaudit.summarize_reason_codes(namespace["codes"])
    assert summary.share["certified"] == 1
    assert 0.05 < summary.share["deployed_mismatch"] < 0.25
    assert "retrained pass []" in capsys.readouterr().out
    changes = namespace["comparison"].features.set_index("feature").change
    assert changes["checking_status"] == "vanished"
    assert "Credit model sign-off" in Path("sign-off/report.html").read_text(encoding="utf-8")


def test_housing_example_finds_location_pair(isolated_environment, monkeypatch):
    load_real_data("california_housing.csv").to_csv("housing.csv", index=False)
    monkeypatch.setattr("sys.argv", [str(HOUSING_EXAMPLE), "housing.csv"])
    namespace = runpy.run_path(str(HOUSING_EXAMPLE), run_name="__main__")
    xaudit.assert_passes(namespace["result"])
    assert namespace["strengths"].index[0] == ("longitude", "latitude")


def test_sign_off_page_quotes_its_example():
    source = SIGN_OFF_EXAMPLE.read_text(encoding="utf-8")
    assert [snippet for snippet in read_snippets(SIGN_OFF_PAGE) if snippet not in source] == []


def test_documented_commands_and_config_file_run(isolated_environment):
    skops = pytest.importorskip("skops.io")
    skl2onnx = pytest.importorskip("skl2onnx")
    names = ["density", "free sulfur dioxide", "total sulfur dioxide", "acid", "sugar", "alcohol"]
    weights = np.array([3, 2, 1, 0, 0.2, -2])
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 6)), columns=names)
    table = X.assign(quality=np.where(X @ weights > 0, "yes", "no"))
    table[:200].to_csv("train.csv", index=False)
    table[200:].to_csv("test.csv", index=False)
    (X[200:] * weights).to_csv("from_r.csv", index=False)
    steps = make_column_transformer(("passthrough", list(range(6)))), LogisticRegression()
    model = make_pipeline(*steps).fit(X, table.quality)
    skops.dump(model, "model.skops")
    Path("model.onnx").write_bytes(skl2onnx.to_onnx(model, X[:1].astype("f4")).SerializeToString())
    (options,) = read_snippets(ROOT / "docs/command-line.md", "toml")
    Path("xaudit.toml").write_text(options)
    saved_audit = xaudit.audit(model, X[200:], methods="shap", checks="sparsity", rosenfeld=False)
    for name in ("old", "new"):
        saved_audit.save(name)
    lines = [
        line for page in PAGES for block in read_snippets(page, "sh") for line in block.split("\n")
    ]
    commands = dict.fromkeys(line for line in lines if line.startswith("xaudit "))
    for line in [*commands, "xaudit audit model.skops test.csv --config xaudit.toml"]:
        result = CliRunner().invoke(app, shlex.split(line, comments=True)[1:])
        assert result.exit_code == 0, (line, result.output)
    assert len(commands) > 3


def test_docs_list_every_method_and_metric():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in [*EXPLAINERS, *METRICS, *CURVES] if f"`{name}`" not in text] == []


def test_reference_lists_public_names_and_arguments():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    listed_names = set(re.findall(r"\w+", " ".join(re.findall(r"`(.+?)`", text))))
    arguments = {*signature(xaudit.audit).parameters, *signature(xaudit.explain).parameters}
    assert {*xaudit.__all__, *arguments} - listed_names <= {"__version__", "options"}


def test_relative_links_point_to_existing_files():
    for page in PAGES:
        links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
        assert [link for link in links if not (page.parent / link).exists()] == []
