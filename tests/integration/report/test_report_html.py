"""The content of the HTML report and of the notebook views."""

import base64
import json
import re
import zlib
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
from matplotlib import pyplot
from report_helpers import FAILING_METHOD

import xaudit
from xaudit.report.summary import summarize_methods


def decode_picker_records(page):
    compressed = base64.b64decode(re.search(r'data-rows="([^"]*)"', page)[1])
    return [json.loads(line) for line in zlib.decompress(compressed).splitlines()]


def test_method_summaries_agree_with_advice(table_audit):
    summaries = {summary.method: summary for summary in summarize_methods(table_audit)}
    assert summaries["shap"].headline == "Use"
    assert summaries[FAILING_METHOD].headline == "Don't use"
    assert "Use shap" in table_audit.advice
    assert f"Don't use {FAILING_METHOD}" in table_audit.advice
    assert summaries["shap"].checks["sparsity"].outcome == "inconclusive"
    assert not summaries["shap"].checks["sparsity"].has_threshold
    assert "sparsity" not in summaries["shap"].reason
    with_limit = replace(table_audit, settings={**table_audit.settings, "limits": {"gini": 0.5}})
    assert summarize_methods(with_limit)[0].checks["sparsity"].has_threshold


def test_report_omits_input_data_by_default(audits_by_kind, tmp_path):
    result = audits_by_kind["text"]
    shap = replace(result.explanations["shap"], settings={"baseline": ["a private text"]})
    result = replace(result, explanations={"shap": shap})
    path = tmp_path / "report.html"
    result.to_html(path, rows=True)
    page = path.read_text("utf-8")
    assert "sum" in str(decode_picker_records(page))
    assert "private" in page
    result.to_html(path)
    page = unescape(path.read_text("utf-8"))
    for text in ("data-rows", "<script", "=sum", "private"):
        assert text not in page


def test_report_contains_10000_rows_in_under_10_mb(table_audit, tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(10_000, 30))).add_prefix("a long column name ")
    explanations = {
        label: xaudit.Explanation(rng.normal(size=data.shape), data.columns, data=data)
        for label in table_audit.explanations
    }
    row_table = pd.DataFrame({"row": range(10_000), "far": False})
    path = tmp_path / "report.html"
    replace(table_audit, explanations=explanations, rows=row_table).to_html(path, rows=True)
    assert path.stat().st_size < 10_000_000
    assert len(decode_picker_records(path.read_text("utf-8"))) == 10_000


def test_notebook_views_render_without_pyplot_figures(table_audit, audits_by_kind):
    audit_html = table_audit._repr_html_()
    assert FAILING_METHOD not in audit_html
    assert FAILING_METHOD in unescape(audit_html)
    for result in [table_audit, *audits_by_kind.values()]:
        for explanation in result.explanations.values():
            assert "data:image/png" in explanation._repr_html_()
    assert "0 rows" in table_audit.explanations["shap"][:0]._repr_html_()
    assert pyplot.get_fignums() == []
