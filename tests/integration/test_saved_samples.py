"""Results saved by earlier releases load completely. On failure, fix the decoder, not a sample."""

from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import xaudit
from xaudit.serialization.schema import SCHEMAS_BY_CLASS

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
SAMPLES = sorted(path.parent for path in SAVED_DIRECTORY.glob("*/*/xaudit.zip"))
FIRST_RELEASE = SAVED_DIRECTORY / "0.1.0"


def read_array_members(directory):
    with ZipFile(directory / "xaudit.zip") as archive:
        return {archive.read(name) for name in archive.namelist() if name.startswith("arrays/")}


@pytest.mark.parametrize("directory", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_sample_loads_renders_and_saves_again_with_all_arrays(directory, tmp_path):
    sample = xaudit.load(directory)
    assert "<img" in sample._repr_html_() or "<table" in sample._repr_html_()
    sample.save(tmp_path)
    assert read_array_members(directory) <= read_array_members(tmp_path)
    assert repr(xaudit.load(tmp_path)) == repr(sample)


def test_every_class_in_the_schema_has_a_sample():
    samples = [xaudit.load(directory) for directory in SAMPLES]
    samples += [
        explanation
        for sample in samples
        for explanation in getattr(sample, "explanations", {}).values()
    ]
    covered = {base for sample in samples for base in type(sample).__mro__}
    assert set(SCHEMAS_BY_CLASS) - covered == set()


def test_first_release_samples_load_with_their_original_values(tmp_path):
    table, text, image = (xaudit.load(FIRST_RELEASE / name) for name in ("table", "text", "image"))
    np.testing.assert_allclose(table.values, [[-1.5, 0, 0], [1.5, 0, 0]], atol=1e-12)
    assert table.data.code.cat.categories.tolist() == ["007", "None"]
    assert table.data.t.isna().tolist() == [False, True]
    assert text.words == (("a", "good", "day"),)
    assert text.values.round(9).tolist() == [[0, 2, 0]]
    np.testing.assert_allclose(image.heat[0], np.kron([[1, 0], [0, 0]], np.ones((2, 2))), atol=1e-9)

    audit = xaudit.load(FIRST_RELEASE / "audit")
    xaudit.assert_passes(audit, "shap:fidelity", "counterfactual:fidelity")
    assert audit.rows.group.tolist() == ["p", "q"] * 10
    audit.to_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for section in ("rows", "overall", "rosenfeld", "subgroups"):
        assert f'id="{section}"' in page
