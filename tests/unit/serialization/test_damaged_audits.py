"""An audit that was edited inside a valid zip archive is reported as damaged."""

from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import xaudit
from xaudit import InputError
from xaudit.cli.main import app
from xaudit.serialization.schema import REQUIRED_COLUMNS

SAMPLE_DIRECTORY = Path(__file__).parents[2] / "saved/0.1.0/audit"
AUDIT = xaudit.load(SAMPLE_DIRECTORY)
# The other columns of these tables depend on the audit's methods, classes and groups.
FIXED_COLUMNS = {"disagreement": [], "challenger_rules": ["rule"], "rows": ["row", "far"]}


def assert_is_damaged(directory, cause, **changes):
    replace(AUDIT, **changes).save(directory)
    with pytest.raises(InputError, match=f"damaged.*{cause}"):
        xaudit.load(directory)


@pytest.mark.parametrize("name", REQUIRED_COLUMNS)
def test_load_rejects_renamed_column(name, tmp_path):
    table = getattr(AUDIT, name)
    columns = FIXED_COLUMNS.get(name, list(table.columns))
    assert sorted(" ".join(REQUIRED_COLUMNS[name]).split()) == sorted(columns)
    for column in columns[-1:]:
        renamed = table.rename(columns={column: "renamed"})
        assert_is_damaged(tmp_path, f"{name} has 0 columns named '{column}'", **{name: renamed})
    assert_is_damaged(tmp_path, f"{name} is a NoneType", **{name: None})


@pytest.mark.parametrize(
    ("cause", "changes"),
    [
        ("'mean' of the table scores holds text", {"scores": AUDIT.scores.assign(mean="x")}),
        ("the verdict 'ok'", {"verdicts": AUDIT.verdicts.assign(verdict="ok")}),
        ("lacks the method", {"verdicts": AUDIT.verdicts[:0]}),
        (
            "0 columns named 'absolute_floor'",
            {"randomization_curves": AUDIT.randomization_curves.assign(floor=0.0, absolute=0.0)},
        ),
        ("'limits'", {"settings": {}}),
        ("a note", {"notes": (1,)}),
        ("the explanation 'shap'", {"explanations": {"shap": 1}}),
        (
            "prediction has 1 rows",
            {"explanations": {"shap": replace(AUDIT.explanations["shap"], prediction=[0.0])}},
        ),
    ],
)
def test_load_rejects_invalid_content(cause, changes, tmp_path):
    assert_is_damaged(tmp_path, cause, **changes)


def test_commands_report_damage_without_traceback(tmp_path):
    replace(AUDIT, verdicts=AUDIT.verdicts.rename(columns={"verdict": "result"})).save(tmp_path)
    for arguments in (["report", tmp_path], ["diff", SAMPLE_DIRECTORY, tmp_path]):
        result = CliRunner().invoke(app, list(map(str, arguments)))
        assert result.exit_code == 2
        assert "damaged" in result.stderr
