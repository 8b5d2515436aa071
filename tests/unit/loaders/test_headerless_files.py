"""A table without a header is read in full with --no-header, and refused without that option."""

import json

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline
from loader_helpers import make_categorical_table
from sklearn.linear_model import LogisticRegression
from typer.testing import CliRunner

from xaudit import InputError
from xaudit.cli.main import app
from xaudit.loaders.table_files import Dialect, read_raw_table


@pytest.mark.parametrize(
    "text",
    [
        "1,?,3\n4,5,6\n",
        "?,NA\n4,5\n",
        "1.5,,3\n4,5,6\n",
        "39,State-gov,77516\n50,Private,83311\n",
        "unknown;2,5\n3;4,5\n",
        "red,small\nblue,large\nred,large\n",
        "2024-01-05,Oslo\n2024-01-06,Rome\n",
        "unknown,red\n3,red\n",
        "true,x\nfalse,y\n",
        "0,1\n1,0\n0,0\n1,1\n",
        "I loved this film\nA dull plot\n",
    ],
)
def test_first_row_of_data_is_not_taken_for_header(text, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(text)
    delimiter = ";" if ";" in text else None
    with pytest.raises(InputError, match=r"no header: line 1.*--no-header"):
        read_raw_table(path, None, ["age", "1"], Dialect(delimiter=delimiter))
    table = read_raw_table(path, None, [], Dialect(delimiter=delimiter, has_header=False))
    expected = [line.split(delimiter or ",") for line in text.splitlines()]
    assert table.frame.to_numpy().tolist() == expected


@pytest.mark.parametrize(
    ("header", "expected_names", "has_header"),
    [
        ("a,b,c", [], None),
        ("x1,x2,x3", [], None),
        ("RI,Na,Mg", [], None),
        ("0,1,2", [], None),
        ("0,1,target", [], None),
        ("2019,2020,y", ["y"], None),
        ("2019,2020,2021", ["2019", "2020", "2021"], None),
        ("id,2019,2020", [], True),
    ],
)
def test_header_is_recognized(header, expected_names, has_header, tmp_path):
    (tmp_path / "table.csv").write_text(f"{header}\n4,5,6\n7,8,9\n")
    dialect = Dialect(has_header=has_header)
    table = read_raw_table(tmp_path / "table.csv", None, expected_names, dialect)
    assert list(table.frame.columns) == header.split(",")
    assert len(table.frame) == 2


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
def test_command_explains_same_row_without_header(suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, y = make_categorical_table()
    table.loc[0, "net pay"] = np.nan
    joblib.dump(make_encoding_pipeline(LogisticRegression()).fit(table, y), "model.pkl")
    table.insert(1, "y", y)
    table.to_csv("named.csv", index=False)
    if suffix == ".xlsx":
        pytest.importorskip("openpyxl")
    write_table = pd.DataFrame.to_csv if suffix == ".csv" else pd.DataFrame.to_excel
    write_table(table, f"bare{suffix}", index=False, header=False, na_rep="?")

    def run_command(arguments):
        command = f"explain model.pkl {arguments} --allow-pickle --row 0 --json"
        return CliRunner().invoke(app, command.split())

    expected = json.loads(run_command("named.csv --label y").stdout)
    assert json.loads(run_command(f"bare{suffix} --no-header --label 1").stdout) == expected
    assert "no header: line 1" in run_command(f"bare{suffix}").stderr
    assert "3 input columns" in run_command(f"bare{suffix} --no-header").stderr
