"""The methods × metrics table with confidence intervals, as Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from xaudit.metrics import METRICS
from xaudit.report.formatting import format_result_value
from xaudit.results.audit import AuditResult
from xaudit.validation import build_unknown_error

# An underscore between alphanumeric characters is literal in Markdown.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$:@]|(?<![^\W_])_|_(?![^\W_])")
# pdfLaTeX rejects these characters, and has a math command for each.
_MATH_SYMBOLS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≠≈∞∈"
_MATH_COMMANDS = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega "
    "leq geq neq approx infty in"
)
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[*"}  # arguments of a preceding \\
    | {
        symbol: f"$\\{command}$"
        for symbol, command in zip(_MATH_SYMBOLS, _MATH_COMMANDS.split(), strict=True)
    }
    | {
        "−": "$-$",
        "`": r"\textasciigrave{}",
        '"': r'\texttt{"}',
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def format_markdown_table(result: AuditResult, metrics: Iterable[str] | None) -> str:
    """Implement `AuditResult.to_markdown`."""
    header, *rows = _build_cells(
        result, metrics, lambda text: _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text), ("↑", "↓"), "−"
    )
    alignments = ["---", *["---:"] * (len(header) - 1)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [header, alignments, *rows])


def format_latex_table(result: AuditResult, metrics: Iterable[str] | None) -> str:
    """Implement `AuditResult.to_latex`."""
    arrows = r"$\uparrow$", r"$\downarrow$"
    table = _build_cells(result, metrics, _escape_latex, arrows, "$-$")
    header, *rows = (rf"{' & '.join(cells)} \\" for cells in table)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table[0]) - 1)}}}"
    lines = [begin, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _escape_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))  # two hyphens form a dash


def _build_cells(
    result: AuditResult,
    metrics: Iterable[str] | None,
    escape_text: Callable[[str], str],
    arrows: tuple[str, str],
    minus_sign: str,
) -> list[list[str]]:
    """Build the header and one row per method. `arrows` mark higher and lower as better."""
    scored = list(dict.fromkeys(result.scores.metric))
    names = [metrics] if isinstance(metrics, str) else list(scored if metrics is None else metrics)
    for name in names:
        if name not in scored:
            raise build_unknown_error("scored metric", name, scored)

    def format_name(name: str) -> str:
        return escape_text(" ".join(str(name).split()))

    suffixes = {"higher": f" {arrows[0]}", "lower": f" {arrows[1]}"}
    header = [
        format_name(name) + (suffixes.get(METRICS[name].better, "") if name in METRICS else "")
        for name in names
    ]
    cells = {
        (score.method, score.metric): _format_score(score).replace("-", minus_sign)
        for score in result.scores.itertuples()
    }
    rows = [
        [format_name(method), *(cells.get((method, name), "n/a") for name in names)]
        for method in dict.fromkeys([*result.ranking.method, *result.scores.method])
    ]
    return [["Method", *header], *rows]


def _format_score(score: Any) -> str:
    mean, low, high = map(format_result_value, (score.mean, score.low, score.high))
    return f"{mean} ({low} to {high})" if np.isfinite([score.low, score.high]).all() else mean
