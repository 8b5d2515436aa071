"""`xaudit.plot(kind=...)`, `to_shap` and the exported score table."""

import re
from dataclasses import replace
from html import unescape
from io import StringIO

import matplotlib
import numpy as np
import pandas as pd
import pytest
import shap
from matplotlib import pyplot
from report_helpers import FEATURE_NAMES
from sklearn.linear_model import LogisticRegression

import xaudit

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
BINARY_MODEL = LogisticRegression().fit(X, np.where(X.a > X.b, "yes", "no"))
MIXED = X.assign(
    a=X.a.mask(X.index % 7 == 0),
    text=["$x$", None, "y"] * 20,
    count=pd.array([1, 2, None] * 20, dtype="Int64"),
)


def predict_mixed(table):
    return (table.a.fillna(3) + 2 * (table.text == "y") - table.b).to_numpy(float)


def get_rendered_text(figure):
    svg = StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return unescape(" ".join(re.findall(r">([^<]*)</text>", svg.getvalue())))


@pytest.mark.parametrize("output", ["raw", "probability"])
@pytest.mark.parametrize(("target", "expected_target"), [(None, "yes"), ("no", "no")])
def test_to_shap_equals_explanation_of_one_class(output, target, expected_target):
    converted = xaudit.explain(BINARY_MODEL, X, output=output).to_shap(target)
    expected = xaudit.explain(BINARY_MODEL, X, output=output, target=expected_target)
    np.testing.assert_allclose(converted.values, expected.values, atol=1e-9)
    np.testing.assert_allclose(converted.base_values, expected.base_values, atol=1e-9)


def test_to_shap_of_logistic_model_is_linear_in_its_feature():
    converted = xaudit.explain(BINARY_MODEL, X).to_shap()[:, "a"]
    assert np.corrcoef(converted.values, converted.data)[0, 1] == pytest.approx(1)


def test_to_shap_selects_rows_of_one_of_three_classes():
    explanation = xaudit.explain(LogisticRegression().fit(X, X.idxmax(axis=1)), X)
    expected = explanation.values[explanation.target == "b"]
    np.testing.assert_array_equal(explanation.to_shap("b").values, expected)
    for target, message in [(None, "different targets"), ("z", "target is 'z'")]:
        with pytest.raises(xaudit.InputError, match=message):
            explanation.to_shap(target)


def test_shap_plots_accept_missing_text_and_user_function():
    explanation = xaudit.explain(
        predict_mixed, MIXED, lambda model, inputs, target: inputs.isna() * 1.0
    )
    converted = explanation.to_shap()
    shap.plots.scatter(converted[:, "text"], color=converted, show=False)
    assert {label.get_text() for label in pyplot.gca().get_xticklabels()} == {"$x$", "missing", "y"}
    pyplot.figure()
    shap.plots.waterfall(converted[1], show=False)
    totals = converted.base_values + converted.values.sum(axis=1)
    np.testing.assert_allclose(totals, predict_mixed(MIXED))


def test_dependence_plot_has_one_point_per_row_toward_one_class():
    figure = xaudit.plot(xaudit.explain(BINARY_MODEL, X), kind="dependence", feature="b")
    inputs, values = figure.axes[0].collections[0].get_offsets().T
    np.testing.assert_allclose(np.sort(inputs), np.sort(X.b))
    np.testing.assert_allclose(values, BINARY_MODEL.coef_[0, 1] * (inputs - X.b.mean()), atol=1e-6)
    assert figure.axes[0].get_ylabel() == "Contribution to the log-odds of class yes"


def test_importance_plot_shows_mean_magnitudes_of_selected_rows():
    explanation = xaudit.explain(BINARY_MODEL, X)
    [axes] = xaudit.plot(explanation, range(10), kind="importance", top=2).axes
    expected = explanation.to_frame()[:10].abs().mean().nlargest(2)
    assert [bar.get_width() for bar in axes.patches] == pytest.approx(expected.tolist())
    assert [label.get_text() for label in axes.get_yticklabels()] == expected.index.tolist()


def test_waterfall_says_when_values_do_not_add_up():
    explanation = xaudit.explain(BINARY_MODEL, X)
    assert "add up" not in xaudit.plot(explanation, kind="waterfall").get_suptitle()
    halved = replace(explanation, values=explanation.values / 2)
    assert "add up" in xaudit.plot(halved, kind="waterfall").get_suptitle()


@pytest.mark.parametrize("kind", ["beeswarm", "waterfall", "dependence"])
def test_shap_plot_renders_text_literally_and_keeps_global_state(kind, table_audit):
    random_state = np.random.get_state()[1:3]
    with matplotlib.rc_context({"interactive": True}):
        figure = xaudit.plot(table_audit.explanations["shap"], kind=kind)
        assert matplotlib.is_interactive()
    np.testing.assert_equal(np.random.get_state()[1:3], random_state)
    rendered = get_rendered_text(figure)
    assert all(name in rendered for name in FEATURE_NAMES[: 1 if kind == "dependence" else None])


def test_curves_show_audit_tables(table_audit):
    for kind, column, first_index in [("deletion", "most_first", 0), ("randomization", "mean", 1)]:
        table = getattr(table_audit, f"{kind}_curves")
        axes = xaudit.plot(table_audit, kind=kind).axes[0]
        expected = table[table.method == axes.get_title("left")][column]
        np.testing.assert_array_equal(axes.lines[1].get_ydata()[first_index:], expected)


def test_heat_map_has_color_bar_with_range_of_values(audits_by_kind):
    result = audits_by_kind["image"]
    [color_axes] = xaudit.plot(result).axes[0].child_axes
    limit = np.abs(result.explanations["shap"].values[0]).max()
    assert color_axes.get_ylim() == pytest.approx((-limit, limit))


def test_plot_rejects_kind_that_does_not_apply(table_audit, audits_by_kind):
    explanation = table_audit.explanations["shap"]
    for subject, options, message in [
        (explanation, {"kind": "swarm"}, "beeswarm"),
        (explanation, {"kind": "deletion"}, "needs an audit"),
        (explanation, {"feature": "a"}, "feature doesn't apply"),
        (explanation, {"kind": "dependence", "feature": "z"}, "'z'"),
        (explanation, {"kind": "waterfall", "rows": [0, 1]}, "one row"),
        (replace(explanation, meaning="sensitivity"), {"kind": "waterfall"}, "contributions"),
        (table_audit, {"kind": "beeswarm"}, "one explanation"),
        (audits_by_kind["text"], {"kind": "importance"}, "own words"),
        (audits_by_kind["image"], {"kind": "dependence"}, "column of a table"),
        (audits_by_kind["image"], {"kind": "randomization"}, "has none"),
    ]:
        with pytest.raises(xaudit.InputError, match=message):
            xaudit.plot(subject, **options)
    assert pyplot.get_fignums() == []


def test_score_table_has_intervals_and_escapes_names(table_audit):
    scores = pd.DataFrame(
        [
            ("[a|b]\n_5%_", "deletion_gap", 0.5, -0.25, 0.75),
            ("\\x <i>&", "my_metric", 2.0, np.nan, np.nan),
        ],
        columns=["method", "metric", "mean", "low", "high"],
    )
    result = replace(table_audit, scores=scores, ranking=table_audit.ranking[:0])
    assert result.to_markdown().splitlines() == [
        "| Method | deletion_gap ↑ | my_metric |",
        "| --- | ---: | ---: |",
        r"| \[a\|b\] \_5%\_ | 0.5 (−0.25 to 0.75) | n/a |",
        r"| \\x \<i\>\& | n/a | 2 |",
    ]
    assert result.to_latex("deletion_gap").splitlines()[2:6] == [
        r"Method & deletion\_gap $\uparrow$ \\",
        r"\hline",
        r"{[}a\textbar{}b] \_5\%\_ & 0.5 ($-$0.25 to 0.75) \\",
        r"\textbackslash{}x \textless{}i\textgreater{}\& & n/a \\",
    ]
    renamed = replace(result, scores=result.scores.assign(method="λ ≤ −1 --a"))
    assert r"$\lambda$ $\leq$ $-$1 -{}-a & " in renamed.to_latex("deletion_gap")
    with pytest.raises(xaudit.InputError, match="gini"):
        result.to_markdown(["gini"])
