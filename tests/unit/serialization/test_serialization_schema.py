"""The schema is the only source of stored names, and it matches the saved samples."""

import json
from collections import defaultdict
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from xaudit import Explanation, InputError
from xaudit.serialization.archive import read_archive, write_archive
from xaudit.serialization.schema import (
    RECORD_SCHEMAS,
    SCHEMAS_BY_CLASS,
    SCHEMAS_BY_STORED_NAME,
    TRANSIENT_ATTRIBUTES,
    RecordSchema,
)

SAVED_DIRECTORY = Path(__file__).parents[2] / "saved"

for_each_schema = pytest.mark.parametrize(
    "schema", RECORD_SCHEMAS, ids=lambda schema: schema.stored_name
)


def read_stored_names(pattern):
    """Return the stored field names by stored class name, over the archives that match."""
    field_names = defaultdict(set)

    def collect_record(node):
        if node.get("type") == "record":
            field_names[node["class"]].update(node["fields"])
        return node

    for path in SAVED_DIRECTORY.glob(pattern):
        with ZipFile(path) as archive:
            json.loads(archive.read("content.json"), object_hook=collect_record)
    return field_names


def register_schema(monkeypatch, schema):
    monkeypatch.setitem(SCHEMAS_BY_CLASS, schema.result_class, schema)
    monkeypatch.setitem(SCHEMAS_BY_STORED_NAME, schema.stored_name, schema)


@for_each_schema
def test_every_field_is_either_stored_or_transient(schema):
    bases = schema.result_class.__mro__
    transient = {name for base in bases for name in TRANSIENT_ATTRIBUTES.get(base, ())}
    expected = sorted(field.name for field in fields(schema.result_class))
    assert sorted([*schema.attributes.values(), *transient]) == expected
    for field in fields(schema.result_class):
        if field.name in transient:
            assert (field.default, field.default_factory) != (MISSING, MISSING)


def test_classes_and_stored_names_are_unique():
    assert len(SCHEMAS_BY_CLASS) == len(RECORD_SCHEMAS)
    assert len(SCHEMAS_BY_STORED_NAME) == len(RECORD_SCHEMAS)


def test_schema_contains_every_name_that_the_first_release_stored():
    stored_names = read_stored_names("0.1.0/*/xaudit.zip")
    assert len(stored_names) == 13
    for class_name, field_names in stored_names.items():
        assert field_names <= SCHEMAS_BY_STORED_NAME[class_name].attributes.keys()


@for_each_schema
def test_every_field_in_the_schema_occurs_in_a_sample(schema):
    sampled_names = set()
    for class_name, field_names in read_stored_names("*/*/xaudit.zip").items():
        if issubclass(SCHEMAS_BY_STORED_NAME[class_name].result_class, schema.result_class):
            sampled_names |= field_names
    assert schema.attributes.keys() <= sampled_names


def test_file_is_unchanged_when_class_and_field_are_renamed(monkeypatch, tmp_path):
    @dataclass
    class Original:
        total: int

    @dataclass
    class Renamed:
        row_count: int
        in_memory_only: object = None

    register_schema(monkeypatch, RecordSchema("Stored", Original, {"n": "total"}))
    write_archive(tmp_path / "original.zip", Original(3), "work")
    register_schema(monkeypatch, RecordSchema("Stored", Renamed, {"n": "row_count"}))
    write_archive(tmp_path / "renamed.zip", Renamed(3, object()), "work")

    for name in ("original.zip", "renamed.zip"):
        assert read_archive(tmp_path / name) == Renamed(3)
        with ZipFile(tmp_path / name) as archive:
            content = json.loads(archive.read("content.json"))
        assert content == {"type": "record", "class": "Stored", "fields": {"n": 3}}


def test_subclass_is_rejected_even_if_its_name_is_a_stored_name(tmp_path):
    subclass = type("Explanation", (Explanation,), {})
    with pytest.raises(InputError, match="can't be saved"):
        subclass(np.ones((1, 1)), ["a"]).save(tmp_path)
