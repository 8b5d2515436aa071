"""The commands, from input files to output files and exit codes."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import load_real_data, make_encoding_pipeline, make_mixed_table
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from typer.testing import CliRunner

import xaudit
from xaudit.cli.main import app
from xaudit.cli.terminal import replace_keywords_with_options

FAST_OPTIONS = "--perturbations 2 --permutations 2 --no-rosenfeld"
AUDIT_COMMAND = f"audit model.pkl rows.csv --allow-pickle --label class {FAST_OPTIONS}"


def run_command(command, *extra_arguments, exit_code=0):
    result = CliRunner().invoke(app, [*command.split(), *extra_arguments])
    assert result.exit_code == exit_code, result.output
    return result


@pytest.fixture(autouse=True)
def model_and_data(tmp_path, monkeypatch):
    """Write model.pkl, train.csv and rows.csv to a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    X, score = make_mixed_table(160)
    y = np.where(score > 0, "good", "bad")
    model = make_encoding_pipeline(LogisticRegression()).fit(X[:100], y[:100])
    joblib.dump(model, "model.pkl")
    table = X.assign(**{"class": y, "ID": range(160)})
    table[:100].to_csv("train.csv", index=False)
    table[100:].iloc[:, ::-1].to_csv("rows.csv", index=False, sep=";", decimal=",")
    return model, X, y


def test_explain_command_writes_interactions_that_audit_command_reads():
    arguments = "model.pkl rows.csv --allow-pickle --label class --output probability"
    options = "--method shap_interactions --out out --plot pairs.png --json"
    printed = json.loads(run_command(f"explain {arguments} {options}").stdout)
    table = pd.read_csv("out/interactions.csv")
    sums = table.groupby(["row", "feature"]).value.sum().unstack(fill_value=0)
    np.testing.assert_allclose(sums[printed["features"]], printed["values"], atol=1e-12)
    assert Path("pairs.png").exists()
    np.save("pairs.npy", printed["interaction_values"])
    options = f"{FAST_OPTIONS} --attributions pairs.npy --checks fidelity --json"
    [record] = json.loads(run_command(f"audit {arguments} {options}").stdout)["verdicts"]
    assert record["verdict"] == "pass"
    assert "Its pairs' squared error" in record["reason"]


def test_audit_command_matches_library_audit(model_and_data):
    model, X, y = model_and_data
    result = run_command(
        AUDIT_COMMAND,
        *["--train", "train.csv", "--groups", "colour", "--seed", "3", "--out", "out", "--json"],
    )
    expected = xaudit.audit(
        model, X[100:], y[100:], train=(X[:100], y[:100]), groups="colour", seed=3,
        perturbations=2, permutations=2, rosenfeld=False,
    )  # fmt: skip
    saved = xaudit.load("out")
    printed = json.loads(result.stdout)
    for table in ("verdicts", "scores", "subgroups"):
        pd.testing.assert_frame_equal(getattr(saved, table), getattr(expected, table))
    assert saved.settings["fingerprints"] == expected.settings["fingerprints"]
    assert printed["verdicts"] == expected.verdicts.to_dict("records")
    assert "doesn't use 'ID'" in result.stderr
    assert expected.verdicts.equals(pd.read_csv("out/tables/verdicts.csv"))
    assert saved.settings["files"]["data"] in Path("out/report.html").read_text("utf-8")


def test_require_sets_exit_code_for_precomputed_attributions(model_and_data):
    model, X, _ = model_and_data
    attributions = xaudit.explain(model, X[100:]).to_frame().assign(ID=range(100, 160), BIAS=1)
    attributions.iloc[:, ::-1].to_csv("good.csv", index=False)
    (-attributions).to_csv("bad.csv", index=False)
    command = f"{AUDIT_COMMAND} --attributions good.csv --attributions bad.csv --out out"
    assert "Don't use bad.csv" in run_command(command).stdout
    assert (
        "bad.csv, fidelity: fail"
        in run_command(command, "--require", "fidelity", exit_code=1).stderr
    )
    run_command("report out --require good.csv:fidelity")
    assert "not_run" in run_command("report out --require good.csv:stability", exit_code=1).stderr
    attributions[::-1].to_csv("good.csv", index=False)
    assert "By 'ID'" in run_command(command, exit_code=2).stderr


def test_sparsity_is_required_only_with_a_limit():
    command = f"{AUDIT_COMMAND} --methods shap --checks fidelity,sparsity"
    run_command(command, "--require", "all")
    assert (
        "--limit features_needed=5"
        in run_command(command, "--require", "sparsity", exit_code=2).stderr
    )
    run_command(command, *["--require", "sparsity", "--limit", "features_needed=5"])
    run_command(command, *["--require", "all", "--limit", "features_needed=1"], exit_code=1)


def test_assert_passes_applies_the_same_requirements(model_and_data):
    model, X, _ = model_and_data
    methods = {"shap": "shap", "a:b": lambda model, inputs, target: np.ones(inputs.shape)}
    result = xaudit.audit(model, X[:60], methods=methods, checks=["fidelity", "sparsity"])
    xaudit.assert_passes(result, "shap:all")
    for requirements in [(), ("fidelity",), ("shap:fidelity", "a:b:fidelity")]:
        with pytest.raises(AssertionError, match="1 required check didn't pass:\n  a:b, fidelity"):
            xaudit.assert_passes(result, *requirements)
    for requirement in ("sparsity", "stability", "lime:fidelity", "fidelty", ""):
        with pytest.raises(xaudit.InputError):
            xaudit.assert_passes(result, requirement)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("audit model.pkl rows.csv", "runs any code"),
        ("audit other.skops rows.csv", "other.skops doesn't exist"),
        ("audit rows.csv model.pkl", "isn't a model file"),
        ("audit nowhere:model rows.csv", "No module named 'nowhere'"),
        ("audit model.pkl other.csv", "other.csv doesn't exist"),
        ("audit model.pkl rows.csv --allow-pickle --train train.csv", "--train needs --label"),
        (f"{AUDIT_COMMAND} --label clas", "Did you mean 'class'"),
        (f"{AUDIT_COMMAND} --label debt", "The model uses 'debt'"),
        (f"{AUDIT_COMMAND} --methods shape", "Did you mean 'shap'"),
        (f"{AUDIT_COMMAND} --methods gradient", "needs gradients"),
        (f"{AUDIT_COMMAND} --target fine", "Unknown class 'fine'"),
        (f"{AUDIT_COMMAND} --limit 5", "METRIC=NUMBER"),
        (f"{AUDIT_COMMAND} --sample 0", "at least 1"),
        (f"{AUDIT_COMMAND} --checks fidelity --require stability", "stability is required"),
        (f"{AUDIT_COMMAND} --attributions train.csv", "line 2, column 'colour'"),
        (f"{AUDIT_COMMAND} --out .", "has other files"),
        (f"{AUDIT_COMMAND} --config rows.csv", "as TOML"),
        ("explain model.pkl rows.csv --allow-pickle --row 60", "from 0 to 59"),
        ("report .", "isn't a saved audit"),
        ("diff a b", "no such directory"),
    ],
)
def test_invalid_input_exits_2_with_one_message(command, cause):
    result = run_command(command, exit_code=2)
    assert cause in result.stderr.splitlines()[-1]
    assert result.stderr.count("xaudit: ") == 1
    assert result.stdout == ""
    assert "Traceback" not in result.stderr


def test_command_line_overrides_config_file():
    Path("ci").mkdir()
    Path("ci/x.toml").write_text(
        'label = "class"\nallow-pickle = true\nout = "saved"\nseed = 4\nsample = 20\n'
        'methods = ["lime"]\nchecks = ["sparsity"]\nrequire = ["all"]\nrosenfeld = false\n'
        "[limits]\nfeatures_needed = 1\n[options.lime]\nsamples = 500\n"
        '[features]\nlocation = ["colour", "town"]\n'
    )
    command = "audit model.pkl rows.csv --config ci/x.toml"
    run_command(command, exit_code=1)
    run_command(command, *["--limit", "features_needed=4", "--seed", "5"])
    saved = xaudit.load("ci/saved")
    lime = saved.explanations["lime"]
    assert lime.seed == 5
    assert len(lime) == 20
    assert lime.settings["samples"] == 500
    assert "location" in lime.feature_names
    for text, cause in {"sed = 1": "Did you mean 'seed'", "seed = 1.5": "'--seed'"}.items():
        Path("ci/x.toml").write_text(text)
        assert cause in run_command(command, exit_code=2).stderr


def test_explain_gives_same_values_for_selected_rows_as_for_all_rows(model_and_data):
    model, X, _ = model_and_data
    command = "explain model.pkl rows.csv --allow-pickle --target good --json"
    expected = xaudit.explain(model, X[100:], target="good")
    printed = json.loads(
        run_command(command, *["--row", "7,2", "--out", "out", "--plot", "bars.png"]).stdout
    )
    assert printed["rows"] == [7, 2]
    assert printed["features"] == list(X)
    np.testing.assert_allclose(printed["values"], expected.values[[7, 2]])
    np.testing.assert_allclose(
        pd.read_csv("out/values.csv", index_col="row"), xaudit.load("out").values
    )
    assert Image.open("bars.png").width > 500


def test_special_names_are_escaped_and_model_prints_do_not_corrupt_json():
    names = ["=1+1", "<b>x</b>", "$a$ [red]", "\x1b[2Jz"]
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 4)), columns=names)
    table.assign(g=["@one", "-two"] * 15).to_csv("special.csv", index=False)
    Path("verbose_model.py").write_text(
        "def f(X):\n    print('hello')\n    return X.iloc[:, :4].sum(axis=1)"
    )
    output = run_command("explain verbose_model:f special.csv --drop g --out e").stdout
    assert all(name in output for name in [*names[:3], r"\x1b[2Jz"])
    assert "\x1b" not in output
    assert next(csv.reader(Path("e/values.csv").read_text("utf-8-sig").splitlines()))[1] == "'=1+1"
    result = run_command(
        f"audit verbose_model.py:f special.csv --drop g --groups g --out a --json {FAST_OPTIONS}"
    )
    assert {row["group"] for row in json.loads(result.stdout)["rows"]} == {"@one", "-two"}
    assert set(pd.read_csv("a/tables/rows.csv").group) == {"'@one", "'-two"}


def test_unencodable_output_is_escaped():
    Path("greek.csv").write_text(
        "β,b\n" + "".join(f"{i},{i % 7}\n" for i in range(30)), encoding="utf-8"
    )
    Path("row_sum.py").write_text("def f(X):\n    return X.sum(axis=1)")
    command = "explain row_sum:f greek.csv --background greek.csv"
    result = CliRunner(charset="ascii").invoke(app, command.split())
    assert result.exit_code == 0, result.output
    assert r"\u03b2" in result.stdout


def test_early_stopping_and_time_budget_options_reach_audit():
    command = f"{AUDIT_COMMAND} --methods shap --checks stability"
    assert "--no-early-stopping" in run_command(command).stdout
    scores = json.loads(run_command(command, "--no-early-stopping", "--json").stdout)["scores"]
    assert max(score["n"] for score in scores) == 60
    output = run_command(command, "--time-budget", "1e-9", "--require", "all", exit_code=1).output
    assert "time budget" in output
    run_command(command, "--time-budget", "0", exit_code=2)


def test_library_keywords_in_messages_become_options():
    message = "Pass train=(X_train, y_train), or raise time_limit=. Keep layer= and radius=0.5."
    expected = "Pass --train, or raise --time-limit. Keep layer= and radius=0.5."
    assert replace_keywords_with_options(message) == expected


def test_interrupted_audit_resumes_with_same_scores():
    Path("interrupts.py").write_text(
        "import os\n"
        "def values(model, inputs, target):\n"
        "    if os.path.exists('stop'):\n"
        "        raise KeyboardInterrupt\n"
        "    return inputs.isna() * 1.0\n"
    )
    command = f"{AUDIT_COMMAND} --methods lime,interrupts:values --checks stability --json"
    Path("stop").touch()
    assert "same command resumes" in run_command(command, "--out", "out", exit_code=130).stderr
    assert list(Path("out/work").glob("*.zip"))
    Path("stop").unlink()
    resumed = run_command(command, "--out", "out")
    uninterrupted = run_command(command)
    assert json.loads(resumed.stdout)["scores"] == json.loads(uninterrupted.stdout)["scores"]


def test_diff_reports_model_change_but_not_sampling_noise():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(1600, 5)), columns=list("abcde"))

    def audit_ridge(weights, inputs, seed):
        model = Ridge().fit(X, X @ weights)
        checks = ["fidelity", "sparsity"]
        return xaudit.audit(
            model, inputs, background=X[:200], checks=checks, seed=seed, rosenfeld=False
        )

    replicates = [
        audit_ridge([3, 2, 1, 1, 1], X[80 * seed : 80 * seed + 80], seed) for seed in range(20)
    ]
    comparisons = map(xaudit.compare_audits, replicates[::2], replicates[1::2], strict=True)
    has_changes = [
        not (item.scores.empty and item.shares.empty and item.features.empty)
        for item in comparisons
    ]
    assert sum(has_changes) <= 2  # of 10 comparisons with a false positive rate of 5%
    replicates[0].save("old")
    audit_ridge([0, 0, 0, 0.2, 5], X[:80], 0).save("new")
    changes = json.loads(run_command("diff old new --json").stdout)
    assert changes["features"][0]["feature"] == "e"
    assert {row["change"] for row in changes["scores"] if row["metric"] == "gini"} == {"better"}
    assert [row["setting"] for row in changes["settings"]] == ["fingerprints.model"]
    assert run_command("diff old old").stdout.count("none") == 4


def test_audit_writes_report_for_unmodified_wine_file():
    table = load_real_data("winequality-red.csv", sep=";")
    skops = pytest.importorskip("skops.io")
    model = make_pipeline(StandardScaler(), RandomForestClassifier(10, max_depth=5, random_state=0))
    skops.dump(model.fit(table.drop(columns="quality"), table.quality), "wine.skops")
    path = Path(os.environ["XAUDIT_DATA"], "winequality-red.csv")
    run_command(
        f"audit wine.skops --label quality --out out --sample 40 {FAST_OPTIONS}",
        str(path),
        "--require",
        "shap:fidelity",
    )
    assert Path("out/report.html").stat().st_size > 10_000


def test_audit_accepts_image_directory():
    torch = pytest.importorskip("torch")
    digits = load_digits()
    for index in range(8):
        directory = Path("digits", str(digits.target[index]))
        directory.mkdir(parents=True)
        Image.fromarray((digits.images[index] * 15).astype(np.uint8)).save(directory / "a.png")
    nn = torch.nn
    torch.save(
        nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 10)), "net.pt"
    )
    command = "audit net.pt digits --allow-pickle --label folder --methods gradient --out out"
    run_command(f"{command} {FAST_OPTIONS}")
    assert xaudit.load("out").explanations["gradient"].values.shape == (8, 8, 8)


def test_audit_accepts_texts_with_pipeline_and_hugging_face_directory():
    texts = [f"a {word} {noun}" for word in ("good", "bad") for noun in ("film", "day", "dog")]
    pd.DataFrame({"review": texts, "y": ["up"] * 3 + ["down"] * 3}).to_csv("t.csv", index=False)
    pipeline = make_pipeline(CountVectorizer(), LogisticRegression())
    joblib.dump(pipeline.fit(texts, ["up"] * 3 + ["down"] * 3), "text.pkl")
    arguments = f"t.csv --label y --methods shap --checks fidelity --out out {FAST_OPTIONS}"
    run_command(f"audit text.pkl {arguments} --allow-pickle")
    assert np.abs(xaudit.load("out").explanations["shap"].values).argmax(axis=1).tolist() == [1] * 6

    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(texts).split()))]
    dimensions = {
        "hidden_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "intermediate_size": 8,
    }
    config = transformers.BertConfig(
        vocab_size=len(words), id2label={0: "up", 1: "down"}, **dimensions
    )
    transformers.BertForSequenceClassification(config).save_pretrained("bert")
    Path("bert/vocab.txt").write_text("\n".join(words))
    run_command(f"audit bert {arguments} --target down")
    saved = xaudit.load("out").explanations["shap"]
    assert saved.words[0] == ("a", "good", "film")
    assert saved.data == texts
    transformers.BertModel(config).save_pretrained("bert")
    assert "not a classifier" in run_command(f"audit bert {arguments}", exit_code=2).stderr


def test_list_includes_all_methods_checks_and_metrics():
    catalog = json.loads(run_command("list --json").stdout)
    assert [entry["name"] for entry in catalog["metrics"]] == list(xaudit.metrics.METRICS)
    output = run_command("list").stdout
    assert all(entry["name"] in output for entry in catalog["methods"] + catalog["checks"])


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from xaudit.cli.main import app;"
        "app(['audit', '--help'], standalone_mode=False);"
        "print({'numpy', 'pandas', 'matplotlib', 'sklearn', 'jinja2'} & set(sys.modules))"
    )
    root = Path(xaudit.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert "--require" in result.stdout
    assert result.stdout.endswith("set()\n")


def test_sage_takes_labels_from_the_label_column():
    command = "explain model.pkl rows.csv --allow-pickle --label class --method sage"
    Path("options.toml").write_text("[options.sage]\nsamples = 64\n")
    run_command(f"{command} --config options.toml --out sage --plot sage.png")
    assert pd.read_csv("sage/summary.csv").columns.tolist() == ["feature", "value", "low", "high"]


def test_conditional_shap_explains_row_of_mixed_table():
    command = "explain model.pkl rows.csv --allow-pickle --method conditional_shap --row 3"
    assert "60 background rows, given the kept" in run_command(command).stdout
