"""Loading of tables, arrays and image directories."""

import bz2
import gzip
import lzma
import os
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from helpers import load_real_data, make_encoding_pipeline
from loader_helpers import make_categorical_table
from PIL import Image
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from xaudit import InputError
from xaudit.loaders.datasets import DataSource, ReadOptions, read_datasets
from xaudit.loaders.models import infer_schema
from xaudit.loaders.schema import ModelSchema
from xaudit.loaders.table_files import Dialect

CLEAN_CSV = "net pay,code,kids,y\n1200.5,007,1,yes\n-3.25,None,0,no\n,12,2,yes\n"
CLEAN_INPUTS = pd.DataFrame(
    {"net pay": [1200.5, -3.25, np.nan], "code": ["007", "None", "12"], "kids": [1, 0, 2]}
)
SCHEMA = infer_schema(
    make_encoding_pipeline(LogisticRegression()).fit(CLEAN_INPUTS, ["yes", "no", "yes"])
)


@pytest.fixture
def read_dataset(tmp_path):
    def read_dataset(content, name="t.csv", schema=SCHEMA, label="y", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        sources = {"data": DataSource(str(tmp_path / name), label)}
        return read_datasets(sources, schema, ReadOptions(**options))["data"]

    return read_dataset


def assert_matches_clean_csv(dataset):
    pd.testing.assert_frame_equal(dataset.X, CLEAN_INPUTS, check_exact=True)
    assert dataset.y.tolist() == ["yes", "no", "yes"]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV,
        CLEAN_CSV.replace(",", ";").replace(".", ","),
        CLEAN_CSV.replace(",", ";").replace("1200.5", "1.200,5").replace("-3.25", "−3,25"),
        CLEAN_CSV.replace("1200.5", '"1,200.5"'),
        CLEAN_CSV.replace(",", "\t"),
        CLEAN_CSV.replace(",", ", "),
        CLEAN_CSV.replace(",", ", ").replace("None", '"None"'),
        "\ufeff" + CLEAN_CSV.replace("\n", "\r\n"),
        "sep=;\n" + CLEAN_CSV.replace(",", ";"),
        "Pay, by code\n\nExported today,,,\n" + CLEAN_CSV,
        CLEAN_CSV.replace("\n", "\n,,,\n\n"),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace("net pay,code,kids,y", " NET  Pay ,Code,KIDS\u00a0,Y").replace(
            "yes", "YES "
        ),
        CLEAN_CSV.replace("\n,12", "\nN/A,12"),
        ",y,kids,ID,code,net_pay\n0,yes,1.0,a,007,1200.5\n1,no,0,b,None,-3.25\n2,yes,2,c,12,\n",
    ],
)
def test_csv_variants_parse_like_clean_csv(text, read_dataset):
    assert_matches_clean_csv(read_dataset(text))


def test_compressed_and_binary_formats_parse_like_clean_csv(read_dataset, tmp_path):
    for suffix, codec in {"gz": gzip, "bz2": bz2, "xz": lzma}.items():
        assert_matches_clean_csv(
            read_dataset(codec.compress(CLEAN_CSV.encode()), f"t.csv.{suffix}")
        )
    with ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN_CSV)
    table = CLEAN_INPUTS.assign(y=["yes", "no", "yes"])
    table.to_parquet(tmp_path / "t.parquet")
    with pd.ExcelWriter(tmp_path / "t.xlsx") as workbook:
        pd.DataFrame({"About": ["pay"]}).to_excel(workbook, sheet_name="notes")
        table.to_excel(workbook, sheet_name="data", startrow=2, startcol=1, index=False)
    for name in ("t.zip", "t.parquet", "t.xlsx", "t.xlsx#data"):
        assert_matches_clean_csv(read_dataset(None, name))
    assert_matches_clean_csv(read_dataset(CLEAN_CSV.encode("utf-16"), dialect=Dialect("utf-16")))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            CLEAN_CSV.replace("1200.5", '"1,200"').replace("-3.25", "3"),
            "line 2.*'1,200'.*--decimal",
        ),
        ("net pay;code;kids;y\n1.200;007;1;yes\n", "line 2.*'1.200'.*--decimal"),
        (CLEAN_CSV.replace("1200.5", '"1200,5"'), "line 3.*'-3.25'.*line 2.*one decimal mark"),
        (CLEAN_CSV.replace("1200.5", "1200,5"), "line 2 has 5 cells"),
        (CLEAN_CSV.replace("-3.25", "3%"), "line 3, column 'net pay' contains '3%'"),
        (CLEAN_CSV.replace("-3.25", "10²"), "contains '10²'"),
        (CLEAN_CSV + "1,007", "line 5 has 2 cells"),
        (CLEAN_CSV.replace("None", '"None'), "line 3 has a stray quote"),
        (CLEAN_CSV + CLEAN_CSV, "line 5 repeats the header"),
        (CLEAN_CSV + "Total,,3,\n", "line 5 is a line of totals"),
        (CLEAN_CSV.replace("no\n", "maybe\n"), "line 3.*'maybe'.*classes are 'no', 'yes'"),
        (CLEAN_CSV.replace("kids", "age"), "lacks the columns 'kids'"),
        ("net pay,Code,CODE,kids,y\n1,a,b,1,no\n", "several columns for 'code'"),
        ("1,2,3,4\n5,6,7,8\n", "Add a line of column names"),
        (CLEAN_CSV.replace("None", "é").encode("cp1252"), "isn't utf-8 text.*--encoding"),
        (CLEAN_CSV.splitlines()[0], "no rows"),
        ("\n", "is empty"),
    ],
)
def test_malformed_or_ambiguous_csv_is_rejected_with_cause(content, cause, read_dataset):
    with pytest.raises(InputError, match=cause):
        read_dataset(content)


def test_file_is_rejected_when_decompressed_size_exceeds_limit(read_dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("xaudit.data.limits.MAX_FILE_BYTES", 50_000)
    table = pd.DataFrame({"a": np.zeros(30_000)})
    np.savez_compressed(tmp_path / "t.npz", a=table)
    table.to_parquet(tmp_path / "t.parquet")
    names = ["t.csv", "t.csv.gz", "t.csv.xz", "t.csv.bz2", "t.zip"]
    for name in names:
        table.to_csv(tmp_path / name, index=False)
    for name in [*names, "t.npz", "t.parquet"]:
        assert name == "t.csv" or (tmp_path / name).stat().st_size < 50_000
        with pytest.raises(InputError, match=r"limit (is|of) 50,000"):
            read_dataset(None, name, ModelSchema(), None)


@pytest.mark.parametrize("encoding", ["utf-8", "UTF8", "utf_8", "U8"])
def test_byte_order_mark_is_skipped_for_any_utf8_alias(encoding, read_dataset):
    options = {"schema": ModelSchema(), "label": None, "dialect": Dialect(encoding)}
    assert list(read_dataset("\ufeffa,b\n1,2\n", **options).X) == ["a", "b"]


def test_decimal_option_resolves_ambiguous_numbers(read_dataset):
    text = "net pay;code;kids;y\n1.200;007;1;yes\n"
    values = [read_dataset(text, dialect=Dialect(decimal=mark)).X["net pay"][0] for mark in ".,"]
    assert values == [1.2, 1200]


def test_workbook_is_rejected_with_uncached_formula_merged_cells_or_tied_sheets(
    read_dataset, tmp_path
):
    openpyxl = pytest.importorskip("openpyxl")
    for corrupt, cause in [
        (lambda sheet: sheet.cell(2, 3, "=1+1"), "formula in C2"),
        (lambda sheet: sheet.merge_cells("B2:B3"), "merged cells at B2:B3"),
        (lambda sheet: sheet.parent.copy_worksheet(sheet), "Choose one"),
    ]:
        CLEAN_INPUTS.assign(y="no").to_excel(tmp_path / "t.xlsx", index=False)
        workbook = openpyxl.load_workbook(tmp_path / "t.xlsx")
        corrupt(workbook.active)
        workbook.save(tmp_path / "t.xlsx")
        with pytest.raises(InputError, match=cause):
            read_dataset(None, "t.xlsx")


def test_floats_round_trip_exactly(read_dataset):
    values = np.random.default_rng(0).normal(size=200) * 10.0 ** np.arange(-100, 100)
    text = pd.DataFrame({"a": values, "b": 1}).to_csv(index=False)
    assert read_dataset(text, schema=ModelSchema(), label=None).X.a.tolist() == values.tolist()


def test_categories_are_converted_to_training_values(read_dataset):
    trained = pd.DataFrame(
        {"zip": ["12", "34"], "size": [7, 8], "ok": [True, False], "m": ["a", np.nan]}
    )
    model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), LinearRegression()).fit(
        trained, [0, 1]
    )
    dataset = read_dataset(
        "zip,size,ok,m\n12,007,TRUE,A\n34,8.0,false,None\n", schema=infer_schema(model), label=None
    )
    pd.testing.assert_frame_equal(dataset.X, trained, check_exact=True)


def test_unknown_category_is_reported_without_value_in_saved_notes(read_dataset):
    dataset = read_dataset(CLEAN_CSV.replace("007", "7"))
    assert dataset.X.code[0] == "7"
    assert (
        "'code' has 1 of 3 cells unknown to the model: '7'."
        in dataset.table.format_notes(include_values=True)[0]
    )
    assert "'7'" not in dataset.table.format_notes(include_values=False)[0]


def test_column_type_is_inferred_across_files_without_schema(tmp_path):
    (tmp_path / "a.csv").write_text("code,word,n\n12,None,1\n")
    (tmp_path / "b.csv").write_text("n,word,code\n2,NA,007\n")
    sources = {name: DataSource(str(tmp_path / f"{name}.csv")) for name in "ab"}
    datasets = read_datasets(sources, ModelSchema(), ReadOptions())
    assert [dataset.X.iloc[0].tolist() for dataset in datasets.values()] == [
        ["12", "None", 1],
        ["007", "NA", 2],
    ]


def test_spaces_and_stored_types_are_preserved_without_schema(read_dataset, tmp_path):
    dataset = read_dataset("n, job\n1, Private\n", schema=ModelSchema(), label=None)
    assert dataset.X.iloc[0].tolist() == [1, " Private"]
    assert "leading or trailing spaces" in dataset.table.format_notes(include_values=True)[-1]
    pd.DataFrame({"zip": ["12", "34"]}).to_parquet(tmp_path / "t.parquet")
    assert read_dataset(None, "t.parquet", ModelSchema(), None).X.zip.tolist() == ["12", "34"]


def test_category_dtype_is_preserved_when_model_selects_columns_by_dtype(read_dataset):
    table, y = make_categorical_table()
    text = table.to_csv(index=False)
    table = table.astype({"code": "category"})
    dtype_branch = (OneHotEncoder(), make_column_selector(dtype_include="category"))
    pipeline = make_pipeline(make_column_transformer(dtype_branch), LogisticRegression())
    for model in (pipeline, HistGradientBoostingClassifier(max_iter=3)):
        X = read_dataset(text, schema=infer_schema(model.fit(table, y)), label=None).X
        np.testing.assert_allclose(
            clone(model).fit(X, y).predict_proba(X), model.predict_proba(table)
        )


@pytest.mark.parametrize(
    ("name", "label"), [("ames_housing.csv", "SalePrice"), ("adult.csv.gz", "income")]
)
def test_real_file_gives_same_predictions_as_pandas(name, label):
    table = load_real_data(name).drop(columns=label)
    model = make_encoding_pipeline(LinearRegression()).fit(
        table[:1500], np.arange(len(table[:1500])) % 7
    )
    source = DataSource(str(Path(os.environ["XAUDIT_DATA"], name)))
    X = read_datasets({"data": source}, infer_schema(model), ReadOptions())["data"].X
    np.testing.assert_array_equal(model.predict(X), model.predict(table))


def test_extra_column_is_rejected_when_model_has_no_column_names(read_dataset):
    schema = infer_schema(LinearRegression().fit(np.eye(2), [0, 1]))
    with pytest.raises(InputError, match=r"takes 2 columns by position.*--drop"):
        read_dataset("id,a,b,y\n1,2,3,4\n", schema=schema)
    assert read_dataset(None, schema=schema, dropped_columns=["ID"]).X.to_numpy().tolist() == [
        [2, 3]
    ]


def test_text_inputs_are_read_verbatim(read_dataset):
    texts = ["NA", "007", "two, with a comma", 'a "quote"\nand a line']
    dataset = read_dataset(
        pd.DataFrame({"review": texts}).to_csv(index=False),
        schema=ModelSchema(is_text_model=True),
        label=None,
    )
    assert texts == dataset.X


def test_array_files_are_read_with_labels(read_dataset, tmp_path):
    inputs = np.arange(6.0).reshape(3, 2)
    labels = np.array([2, 1, 2])
    np.savez(tmp_path / "a.npz", X=inputs, y=labels)
    np.save(tmp_path / "X.npy", inputs)
    np.save(tmp_path / "y.npy", labels)
    for name, label in [("a.npz", "y"), ("a.npz#X", "y"), ("X.npy", str(tmp_path / "y.npy"))]:
        dataset = read_dataset(None, name, ModelSchema(), label, class_names=["1", "2"])
        assert dataset.X.tolist() == inputs.tolist()
        assert dataset.y.tolist() == [1, 0, 1]
    with pytest.raises(InputError, match="Select an array"):
        read_dataset(None, "a.npz", ModelSchema(), None)
    np.save(tmp_path / "objects.npy", inputs.astype(object))
    with pytest.raises(InputError, match="Can't read"):
        read_dataset(None, "objects.npy", ModelSchema(), None)


def test_image_directory_is_labeled_by_subdirectory(read_dataset, tmp_path):
    for name, color in [("dog/a.PNG", "red"), ("cat/b.png", "blue"), (".cache/c.png", "red")]:
        path = tmp_path / "pets" / name
        path.parent.mkdir(parents=True)
        Image.new("RGB", (2, 2), color).save(path)
    dataset = read_dataset(None, "pets", ModelSchema(class_names=["dog", "cat"]), "folder")
    assert [image.getpixel((0, 0)) for image in dataset.X] == [(0, 0, 255), (255, 0, 0)]
    assert dataset.y.tolist() == [1, 0]
    (tmp_path / "pets" / "broken.jpg").write_text("no image")
    with pytest.raises(InputError, match=r"broken\.jpg"):
        read_dataset(None, "pets", ModelSchema(), None)


def test_empty_cell_is_converted_to_training_missing_value(read_dataset):
    table = pd.DataFrame(
        {
            "flag": pd.Series([True, None, False], dtype=object),
            "job": ["cook", " ?", "clerk"],
            "note": ["late again", "", "paid"],
        }
    )
    steps = make_column_transformer(
        (OneHotEncoder(), ["flag"]),
        (
            make_pipeline(SimpleImputer(missing_values=" ?", strategy="constant"), OneHotEncoder()),
            ["job"],
        ),
        (CountVectorizer(), "note"),
    )
    model = make_pipeline(steps, LinearRegression()).fit(table, [1, 5, 9])
    dataset = read_dataset(table.to_csv(index=False), schema=infer_schema(model), label=None)
    np.testing.assert_allclose(model.predict(dataset.X), [1, 5, 9], atol=1e-4)


def test_column_names_match_when_r_replaced_spaces_with_dots(read_dataset):
    assert_matches_clean_csv(read_dataset(CLEAN_CSV.replace("net pay", "net.pay")))
