"""The report's first screen, drivers, evidence, subgroups and wording."""

import re
from dataclasses import replace
from datetime import date
from html import unescape
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from report_helpers import FAILING_METHOD, FEATURE_NAMES

import xaudit
from xaudit.auditing.subgroup_gaps import describe_subgroup_gaps
from xaudit.report.drivers import build_drivers
from xaudit.report.evidence import build_feature_charts, build_row_histograms
from xaudit.report.facts import list_facts
from xaudit.report.summary import summarize_methods
from xaudit.report.wording import reword_result

FIRST_RELEASE_AUDIT = Path(__file__).parents[2] / "saved/0.1.0/audit"


def render_visible_text(result, directory):
    result.to_html(directory / "report.html")
    body = (directory / "report.html").read_text("utf-8").partition("<header>")[2]
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", body)).split())


def test_facts_describe_model_and_data_of_loaded_audit(table_audit, tmp_path):
    table_audit.save(tmp_path)
    facts = list_facts(xaudit.load(tmp_path))
    assert abs((date.today() - date.fromisoformat(facts.pop("Date"))).days) <= 1
    assert re.fullmatch(
        r"Area under the ROC curve [\d.]+, accuracy [\d.]+, on 80 held-out rows",
        facts.pop("Performance"),
    )
    assert facts == {
        "Model": "LogisticRegression",
        "Classes": "$down$, <u>up</u>",
        "Scale": "log-odds",
        "Data": "50 of 80 rows, 5 features; 120 background and 120 training rows",
        "Additivity": "The model is additive on this scale: interactions are under 1% of its "
        "variation.",
    }


def test_facts_of_first_release_omit_what_it_did_not_record():
    assert list(list_facts(xaudit.load(FIRST_RELEASE_AUDIT))) == ["Model", "Scale", "Data"]


def test_drivers_give_shares_and_directions_toward_one_class(table_audit):
    drivers = build_drivers(table_audit, summarize_methods(table_audit))
    magnitudes = np.abs(table_audit.explanations["shap"].values).sum(axis=0)
    expected_shares = dict(zip(FEATURE_NAMES, magnitudes / magnitudes.sum(), strict=True))
    assert {record.feature: record.share for record in drivers.records} == pytest.approx(
        expected_shares
    )
    assert drivers.quantity == "the log-odds of class <u>up</u>"
    assert [record.direction[0] for record in drivers.records[:3]] == ["▲", "▼", "▲"]


def test_drivers_never_come_from_failing_method(table_audit):
    failing = [item for item in summarize_methods(table_audit) if item.method == FAILING_METHOD]
    drivers = build_drivers(table_audit, failing)
    assert drivers.source is None
    assert [record.feature for record in drivers.records[:3]] == FEATURE_NAMES[:3]


@pytest.mark.parametrize("data_kind", ["image", "series"])
def test_drivers_show_mean_map_only_for_20_rows_or_more(audits_by_kind, data_kind):
    result = audits_by_kind[data_kind]
    assert build_drivers(result, summarize_methods(result)) is None
    result = replace(result, explanations={"shap": result.explanations["shap"][np.arange(20) % 6]})
    assert build_drivers(result, summarize_methods(result)).image.startswith("data:image/png")


def test_evidence_charts_agree_with_feature_and_row_scores(table_audit):
    summaries = summarize_methods(table_audit)
    charts = build_feature_charts(table_audit, summaries, include_rows=False)
    histograms = build_row_histograms(table_audit, summaries)
    assert [chart.method for chart in charts] == ["shap", FAILING_METHOD]
    for chart, histogram in zip(charts, histograms, strict=True):
        features = table_audit.feature_scores[table_audit.feature_scores.method == chart.method]
        assert {record["feature"]: record["verdict"] for record in chart.records} == dict(
            zip(features.feature, features.verdict, strict=True)
        )
        rows = table_audit.row_scores.dropna(subset="error")
        rows = rows[rows.method == chart.method]
        assert sum(histogram.counts) == len(rows)
        assert histogram.untrusted_count == (~rows.trusted).sum()
    assert histograms[0].untrusted_count == 0 < histograms[1].untrusted_count


def test_report_text_has_no_identifiers_and_uses_terminal_verdicts(table_audit, tmp_path):
    untrained = xaudit.audit(
        lambda x: x[:, 0] * x[:, 1],
        np.random.default_rng(0).normal(size=(10, 3)),
        methods="shap",
        limits={"features_needed": 2},
        perturbations=1,
    )
    for result in (table_audit, untrained):
        text = render_visible_text(result, tmp_path)
        for name in [*FEATURE_NAMES, FAILING_METHOD]:
            text = text.replace(name, "")
        assert re.findall(r"\w+_\w+|\w+=|best order|\b[DRFSXn]\b(?!²)", text) == []
        badges = re.findall(
            r'<td title=.*?badge-label">([^<]*)', (tmp_path / "report.html").read_text("utf-8")
        )
        assert sorted(badges) == sorted(result.verdicts.verdict.str.replace("_", " "))


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        ("No data. Pass train=(X_train, y_train).", "No data."),
        ("It is 0.5. Raise permutations=. It is 0.7.", "It is 0.5. It is 0.7."),
        ("color=red has 5% of the effect. Use it.", "color=red has 5% of the effect. Use it."),
        ("features_needed is 2.", "Features needed is 2."),
    ],
)
def test_rewording_removes_remedies_but_keeps_findings(table_audit, reason, expected):
    assert reword_result(replace(table_audit, notes=(reason,))).notes == (expected,)


@pytest.mark.parametrize(
    ("lows", "expected"),
    [
        ([-0.1, -0.1], "No score has a statistically significant difference between groups."),
        ([-0.1, 0.1], "Scores with a statistically significant difference between groups: Gini"),
        ([0.1, -0.1], "shap is less faithful for b than for a: its deletion score is lower by 0.2"),
    ],
)
def test_report_makes_one_statement_on_subgroups(table_audit, tmp_path, lows, expected):
    gaps = pd.DataFrame(
        {"method": "shap", "metric": ["deletion_share", "gini"], "highest": "a", "lowest": "b"}
    ).assign(gap=0.2, low=lows, high=0.3)
    first_release_note = "No method is surely less faithful for one group; see the subgroups table."
    notes = (table_audit.notes[0], describe_subgroup_gaps(gaps), first_release_note)
    text = render_visible_text(replace(table_audit, gaps=gaps, notes=notes), tmp_path)
    assert expected in text
    assert len(re.findall("less faithful|difference between groups", text)) == 1
    assert ("Highest group" in text) == (max(lows) > 0)
