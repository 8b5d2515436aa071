"""`xaudit.plot` on the results of audits."""

import re
from html import unescape
from io import StringIO

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from report_helpers import FAILING_METHOD, FEATURE_NAMES

import xaudit
from xaudit.report.panels import NEGATIVE_RGB, POSITIVE_RGB, iter_panels


def get_bar_labels(axes):
    return [text.get_text() for text in axes.get_yticklabels()]


def test_bars_are_aligned_across_methods_and_preserve_sum(table_audit):
    shap_axes, other_axes, _ = xaudit.plot(table_audit, table_audit.rows.row[4], top=3).axes
    widths = [bar.get_width() for bar in shap_axes.patches]
    assert sum(widths) == pytest.approx(table_audit.explanations["shap"].values[4].sum())
    assert get_bar_labels(shap_axes) == get_bar_labels(other_axes)
    assert get_bar_labels(shap_axes)[-1] == "2 others"


def test_plot_renders_user_text_literally(table_audit, audits_by_kind):
    for result, expected_texts in [
        (table_audit, [*FEATURE_NAMES, FAILING_METHOD]),
        (audits_by_kind["text"], ["$", "<"]),
    ]:
        svg = StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            xaudit.plot(result).savefig(svg, format="svg")
        rendered = unescape(" ".join(re.findall(r">([^<]*)</text>", svg.getvalue())))
        for text in expected_texts:
            assert text in rendered


def test_colored_regions_match_signs_of_values(audits_by_kind):
    image = xaudit.plot(audits_by_kind["image"]).axes[0].images[0].get_array().astype(float)
    red_minus_blue = (image[..., 0] - image[..., 2]).reshape(2, 128, 2, 128).mean(axis=(1, 3))
    expected_signs = [
        [np.sign(POSITIVE_RGB[0] - POSITIVE_RGB[2]), 0],
        [0, np.sign(NEGATIVE_RGB[0] - NEGATIVE_RGB[2])],
    ]
    assert np.sign(red_minus_blue.round()).tolist() == expected_signs

    [[series_panel]] = iter_panels(audits_by_kind["series"].explanations, [0])
    assert np.sign(series_panel.body.values.round(6))[:, ::4].tolist() == [[1, 0, 0], [0, 0, -1]]
    assert len(xaudit.plot(audits_by_kind["series"], [0, 1]).axes) == 2

    [[text_panel]] = iter_panels(audits_by_kind["text"].explanations, [0])
    segments = zip(text_panel.body.segments, text_panel.body.values.round(6), strict=True)
    assert {word: value for word, value in segments if value} == {"good": 1, "bad": -1}


def test_plot_rejects_invalid_arguments_without_creating_figure(table_audit):
    shap = table_audit.explanations["shap"]
    for arguments, message in [
        ((shap, 50), "rows contains 50, but"),
        ((shap, []), "rows selects no row"),
        (([shap, shap[:3]],), "same rows"),
        ((shap.values,), "type ndarray, but plot takes"),
        (([],), "no explanation, but plot takes"),
        ((table_audit, table_audit.rows.row), "150 panels, but .* 100 panels"),
    ]:
        with pytest.raises(xaudit.InputError, match=message):
            xaudit.plot(*arguments)
    assert pyplot.get_fignums() == []
