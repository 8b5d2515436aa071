"""Saved results round-trip exactly, and saving never overwrites unrelated files."""

import datetime
import pickle
from dataclasses import dataclass, fields, is_dataclass, replace
from decimal import Decimal
from io import BytesIO
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from PIL import Image
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import xaudit
from xaudit import Explanation, InputError


def assert_deep_equal(left, right):
    assert type(left) is type(right) or np.isscalar(left)
    if is_dataclass(left):
        for item in (item for item in fields(left) if item.compare):
            assert_deep_equal(getattr(left, item.name), getattr(right, item.name))
    elif isinstance(left, pd.DataFrame):
        pd.testing.assert_frame_equal(left, right, check_exact=True)
    elif isinstance(left, pd.Series):
        pd.testing.assert_series_equal(left, right, check_exact=True)
    elif hasattr(left, "keys"):
        assert list(left) == list(right)
        assert_deep_equal(list(left.values()), list(right.values()))
    elif isinstance(left, list | tuple):
        for pair in zip(left, right, strict=True):
            assert_deep_equal(*pair)
    elif sparse.issparse(left):
        assert_deep_equal(left.toarray(), right.toarray())
    else:
        np.testing.assert_array_equal(left, right, strict=isinstance(left, np.ndarray))


def save_and_load(result, directory):
    result.save(directory)
    return xaudit.load(directory)


def make_explanation(data):
    row_count = data.shape[0] if hasattr(data, "shape") else len(data)
    return Explanation(np.ones((row_count, 1)), ["a"], data=data)


def rewrite_members(directory, prefix, transform):
    with ZipFile(directory / "xaudit.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with ZipFile(directory / "xaudit.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, transform(content) if name.startswith(prefix) else content)


@pytest.fixture(scope="module")
def result():
    X, score = make_mixed_table(120)
    y = np.where(score > 0, "yes", "no")
    model = make_encoding_pipeline(LogisticRegression()).fit(X[:90], y[:90])
    return xaudit.audit(
        model,
        X[90:],
        y[90:],
        train=(X[:90], y[:90]),
        methods=["shap", xaudit.method("counterfactual", count=2, ranges={"debt": (0, np.inf)})],
        groups="colour",
        permutations=2,
        perturbations=2,
    )


def test_audit_round_trips_with_all_fields(result, tmp_path):
    loaded = save_and_load(result, tmp_path / "new" / "directory")
    assert_deep_equal(result, loaded)
    assert repr(loaded) == repr(result)


def test_frame_round_trips_with_every_column_and_index_type(tmp_path):
    times = pd.to_datetime(["2020-03-29 00:30", "2020-03-29 04:30", None])
    columns = {
        "floats": np.array([0.1, np.nan, -np.inf], np.float32),
        "large": np.array([2**63 + 1, 0, 1], np.uint64),
        "text": ["007", "None", None],
        "strings": pd.array(["", None, "é😀"], "string"),
        "mixed": pd.array([1, "1", (1.5, None)], object),
        "nullable": pd.array([1, None, 2**60], "Int64"),
        "booleans": pd.array([True, None, False], "boolean"),
        "ordered": pd.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
        "bins": pd.cut([1, 5, 9], 2),
        "times": times,
        "zoned": times.tz_localize("Europe/Paris"),
        "offset": times.tz_localize(datetime.timezone(datetime.timedelta(hours=5.5))),
        "durations": times - times[0],
        "months": times.to_period("M"),
        7: [datetime.date(2020, 1, 2), Decimal("1.10"), b"\x00\xff"],
    }
    for index in [
        pd.RangeIndex(9, 0, -3, name="n"),
        pd.Index(["a", "a", "b"]),
        pd.MultiIndex.from_arrays([[1, 1, 2], list("xyz")], names=["k", None]),
        pd.CategoricalIndex(list("uvu")),
    ]:
        table = pd.DataFrame(columns).set_axis(index)
        assert_deep_equal(table, save_and_load(make_explanation(table), tmp_path).data)
    table = table.reset_index(drop=True)
    assert_deep_equal(table[:0], save_and_load(make_explanation(table[:0]), tmp_path).data)


@pytest.mark.parametrize(
    "data",
    [
        ["a text", "", "lone surrogate \ud800"],
        np.array([["a", 1.5], [None, 2]], object),
        np.array(["ab", "c"]),
        np.arange(24, dtype=np.uint8).reshape(2, 3, 4).T,
        sparse.random(4, 50, 0.1, "csr", random_state=0),
        pd.Series(["x", "y"], [5, 6], name="review"),
        [Image.new("RGB", (3, 2), "red"), Image.new("L", (2, 5), 7)],
    ],
    ids=lambda data: type(data).__name__,
)
def test_data_round_trips_in_its_container_type(data, tmp_path):
    assert_deep_equal(data, save_and_load(make_explanation(data), tmp_path).data)


def test_tensors_and_polars_frames_load_as_numpy_and_pandas(tmp_path):
    torch = pytest.importorskip("torch")
    polars = pytest.importorskip("polars")
    assert_deep_equal(
        np.eye(2, dtype=np.float32), save_and_load(make_explanation(torch.eye(2)), tmp_path).data
    )
    columns = {"a": [1.5, 2.5], "b": ["x", "y"]}
    assert_deep_equal(
        pd.DataFrame(columns),
        save_and_load(make_explanation(polars.DataFrame(columns)), tmp_path).data,
    )


def test_unsupported_objects_are_named_in_settings_and_rejected_elsewhere(tmp_path):
    explanation = replace(make_explanation([1]), settings={"kernel": np.exp, "more": [object()]})
    assert dict(save_and_load(explanation, tmp_path).settings) == {
        "kernel": "<exp>",
        "more": ["<object>"],
    }

    @dataclass(frozen=True, eq=False)
    class CustomExplanation(Explanation):
        extra: int = 1

    for unsupported in (make_explanation([object()]), CustomExplanation(np.ones((1, 1)), ["a"])):
        with pytest.raises(InputError, match="can't be saved"):
            unsupported.save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_save_never_overwrites_unrelated_files(result, tmp_path):
    (tmp_path / "notes.txt").write_text("user notes")
    for path, message in [(tmp_path, "has other files"), (tmp_path / "notes.txt", "is a file")]:
        with pytest.raises(InputError, match=message):
            result.save(path)
    directory = tmp_path / "audit"
    result.save(directory)
    (tmp_path / "notes.txt").rename(directory / "notes.txt")
    with pytest.raises(InputError, match="holds a saved audit"):
        make_explanation([1]).save(directory)
    assert save_and_load(replace(result, notes=("newer",)), directory).notes == ("newer",)
    assert (directory / "notes.txt").read_text() == "user notes"


def test_failed_save_preserves_the_previous_archive(tmp_path, monkeypatch):
    make_explanation(["old"]).save(tmp_path)

    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        make_explanation(["new"]).save(tmp_path)
    assert xaudit.load(tmp_path).data == ["old"]
    assert [path.name for path in tmp_path.iterdir()] == ["xaudit.zip"]


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("format.json", b'"version": 1', b'"version": 2'),
        ("content.json", b'"class":"Explanation"', b'"class":"os.system"'),
        ("content.json", b'"seed"', b'"later_field"'),
        ("content.json", b'"tuple"', b'"later type"'),
    ],
)
def test_load_rejects_newer_format_instead_of_reading_partially(member, old, new, tmp_path):
    make_explanation([1]).save(tmp_path)
    rewrite_members(tmp_path, member, lambda content: content.replace(old, new))
    with pytest.raises(InputError, match=r"newer xaudit.*Upgrade"):
        xaudit.load(tmp_path)


def test_load_rejects_corruption_unless_the_content_is_intact(tmp_path):
    original = make_explanation(pd.DataFrame({"a": np.linspace(0, 1, 30), "b": "x"}))
    original.save(tmp_path)
    content = (tmp_path / "xaudit.zip").read_bytes()
    rejected_count = 0
    for offset in np.random.default_rng(0).integers(len(content), size=150):
        truncated = content[:offset]
        bit_flipped = truncated + bytes([content[offset] ^ 4]) + content[offset + 1 :]
        for corrupted in (truncated, bit_flipped):
            (tmp_path / "xaudit.zip").write_bytes(corrupted)
            try:
                assert_deep_equal(original, xaudit.load(tmp_path))
            except InputError as error:
                assert "is corrupt" in str(error)
                rejected_count += 1
    assert rejected_count > 200


def test_load_rejects_pickled_arrays(tmp_path):
    make_explanation([1]).save(tmp_path)
    stream = BytesIO()
    np.save(stream, np.array([[1.0]], object))
    for content in (stream.getvalue(), pickle.dumps(np.ones((1, 1)))):
        rewrite_members(tmp_path, "arrays/", lambda _, content=content: content)
        with pytest.raises(InputError, match="is corrupt"):
            xaudit.load(tmp_path)


def test_load_names_the_cause_when_there_is_no_archive(tmp_path):
    for directory, message in [
        (tmp_path, "has no xaudit.zip"),
        (tmp_path / "x", "no such directory"),
    ]:
        with pytest.raises(InputError, match=message):
            xaudit.load(directory)
