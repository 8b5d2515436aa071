"""The result of an audit: data frames, and the audited explanations."""

import os
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Self

import pandas as pd

from xaudit.results.advice import build_advice
from xaudit.results.explanation import Explanation

FEATURE_SCORE_COLUMNS = [
    "method",
    "feature",
    "measured_share",
    "explained_share",
    "slope",
    "low",
    "high",
    "verdict",
]
ROW_SCORE_COLUMNS = ["method", "row", "error", "trusted"]  # followed by one column for each metric
REFIT_NOISE_COLUMNS = ["method", "feature", "scale", "shape", "output"]

_LINE_WIDTH = 100


@dataclass(frozen=True, eq=False, repr=False)
class AuditResult:
    """The result of `xaudit.audit`. docs/results.md lists the columns of each table.

    Attributes:
        verdicts: Verdict and reason for each method and check.
        scores: Mean of each metric for each method, with a 95% interval and control scores.
        ranking: Methods in rank order; statistically indistinguishable ones share a tier.
        explanations: The audited explanation of each method, by label.
        robustness: The ranking under a second removal scheme, and without each check.
        disagreement: One minus the mean rank correlation of each pair of methods.
        costs: Run time of each method.
        rows: The audited rows, with their subgroup and an outlier flag.
        worst_rows: The rows with each method's lowest fidelity.
        deletion_curves: Mean output drop by fraction of features removed.
        randomization_curves: Similarity to the original explanation by randomized layer.
        retraining: Fit of each model that was retrained on permuted labels.
        subgroups: Scores for each subgroup.
        gaps: The largest difference between subgroups, for each method and metric.
        not_scored: Metrics that did not apply or that raised an error, with the reason.
        rosenfeld: Rosenfeld's D, R, F and S for each method.
        rosenfeld_details: Those metrics and their composite, with intervals and notes.
        black_box: One row: whether the model outperforms the interpretable challengers.
        challengers: Complexity and scores of each challenger.
        challenger_rules: The rules of the best challenger.
        logic: Agreement between the predictions of each explanation and of the model.
        logic_rows: The rows on which they disagree.
        notes: Remarks on the inputs and the run.
        settings: The audit's options, library versions and input fingerprints.
        feature_scores: Each feature's attribution against its measured effect, for each method.
        row_scores: Each row's distance from its measured effects, and its score on each metric.
        refit_noise: How much each feature's effect varies between bootstrap refits.
        metadata: The date, the model's steps, classes and performance, the size of the data, and
            the fidelity tolerances. It is empty for an audit saved by 0.1.0.
    """

    verdicts: pd.DataFrame
    scores: pd.DataFrame
    ranking: pd.DataFrame
    explanations: Mapping[str, Explanation]
    robustness: pd.DataFrame
    disagreement: pd.DataFrame
    costs: pd.DataFrame
    rows: pd.DataFrame
    worst_rows: pd.DataFrame
    deletion_curves: pd.DataFrame
    randomization_curves: pd.DataFrame
    retraining: pd.DataFrame
    subgroups: pd.DataFrame
    gaps: pd.DataFrame
    not_scored: pd.DataFrame
    rosenfeld: pd.DataFrame
    rosenfeld_details: pd.DataFrame
    black_box: pd.DataFrame
    challengers: pd.DataFrame
    challenger_rules: pd.DataFrame
    logic: pd.DataFrame
    logic_rows: pd.DataFrame
    notes: tuple[str, ...]
    settings: Mapping[str, Any]
    feature_scores: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=FEATURE_SCORE_COLUMNS)
    )
    row_scores: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=ROW_SCORE_COLUMNS)
    )
    metadata: Mapping[str, Any] = field(default_factory=dict)
    refit_noise: pd.DataFrame = field(
        default_factory=lambda: pd.DataFrame(columns=REFIT_NOISE_COLUMNS)
    )

    @property
    def recommended(self) -> pd.DataFrame:
        """The top tier for each meaning, among the methods that pass fidelity and fail no check."""
        verdicts = self.verdicts
        passed = verdicts.method[(verdicts.check == "fidelity") & (verdicts.verdict == "pass")]
        eligible = self.ranking[(self.ranking.failed == 0) & self.ranking.method.isin(passed)]
        return eligible[eligible.tier == eligible.groupby("meaning").tier.transform("min")]

    @property
    def advice(self) -> str:
        """Which methods to use and to avoid and, if only some checks ran, what those found."""
        return build_advice(self.verdicts, self.recommended, self.settings)

    def omit_training_rows(self) -> Self:
        """Return the audit without training and background rows, as `audit(out=...)` saves it."""
        return import_module("xaudit.report.training_rows").omit_from_audit(self)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Save the audit for `xaudit.load`.

        Args:
            directory: A new or empty directory, or one with a saved audit to replace.
        """
        import_module("xaudit.serialization").save(self, directory)

    def to_html(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the report as one self-contained HTML file.

        Args:
            path: Destination file.
            **options: Report options; see docs/report.md.
        """
        import_module("xaudit.report.html").write_report(self, path, **options)

    def to_markdown(self, metrics: Iterable[str] | None = None) -> str:
        """Format the scores as a table of methods by metrics, with 95% confidence intervals.

        Args:
            metrics: The metrics to include, in order. By default, all that were scored.

        Returns:
            A Markdown table, with the best method first.
        """
        return import_module("xaudit.report.score_table").format_markdown_table(self, metrics)

    def to_latex(self, metrics: Iterable[str] | None = None) -> str:
        """Format the table of `to_markdown` as a LaTeX `tabular`, which needs no package.

        Args:
            metrics: The metrics to include, in order. By default, all that were scored.

        Returns:
            The environment's source, with users' text escaped.
        """
        return import_module("xaudit.report.score_table").format_latex_table(self, metrics)

    def _repr_html_(self) -> str:
        return import_module("xaudit.report.notebook").render_notebook_html(self)

    def __repr__(self) -> str:
        tiers = dict(zip(self.ranking.method, self.ranking.tier, strict=True))
        lines = [_wrap_text(self.advice)]
        for method in dict.fromkeys([*tiers, *self.verdicts.method]):
            lines += ["", f"{method} (tier {tiers[method]})" if method in tiers else method]
            for record in self.verdicts[self.verdicts.method == method].itertuples():
                prefix = f"  {record.check:<20} {record.verdict:<13}"
                lines.append(_wrap_text(record.reason, prefix))
        return "\n".join([*lines, "", *map(_wrap_text, self.notes)])


def _wrap_text(text: str, prefix: str = "") -> str:
    """Wrap `text` with `prefix` on the first line and a hanging indent of its width."""
    indent = " " * len(prefix)
    return textwrap.fill(text, _LINE_WIDTH, initial_indent=prefix, subsequent_indent=indent)
