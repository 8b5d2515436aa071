"""The `xaudit list` command."""

from rich.console import Console
from rich.table import Table

from xaudit.auditing.checks import CHECKS
from xaudit.cli.terminal import print_json, print_text
from xaudit.explainers.registry import EXPLAINERS, Explainer
from xaudit.metrics import METRICS
from xaudit.report.summary import CHECK_QUESTIONS

type Entry = dict[str, object]

_MAX_LINE_WIDTH = 10_000  # prevents wrapping, so that each entry is one line for grep


def print_catalog(*, as_json: bool) -> None:
    """Print the registered methods, checks and metrics."""
    catalog: dict[str, list[Entry]] = {
        "methods": [_describe_explainer(name, explainer) for name, explainer in EXPLAINERS.items()],
        "checks": [{"name": name, "question": CHECK_QUESTIONS.get(name, "")} for name in CHECKS],
        "metrics": [
            {
                "name": name,
                "default": metric.is_default,
                "family": metric.family,
                "better": metric.better,
                "cost": metric.cost,
            }
            for name, metric in METRICS.items()
        ],
    }
    if as_json:
        print_json(catalog)
        return
    for title, entries in catalog.items():
        print_text(_format_table(title, entries) + "\n")


def _describe_explainer(name: str, explainer: Explainer) -> Entry:
    data_kinds = ["any"] if explainer.kinds is None else [*explainer.kinds, *explainer.variants]
    return {
        "name": name,
        "default": "by model" if callable(explainer.is_default) else explainer.is_default,
        "models": "torch" if explainer.needs_gradients else "any",
        "data": list(dict.fromkeys(data_kinds)),
        "options": explainer.option_names,
    }


def _format_table(title: str, entries: list[Entry]) -> str:
    """Format one line per entry, with `title` as the header of the name column."""
    headers = [title if key == "name" else key for key in entries[0]]
    table = Table(*map(str.upper, headers), box=None, pad_edge=False)
    for entry in entries:
        table.add_row(*map(_format_value, entry.values()))
    console = Console(width=_MAX_LINE_WIDTH, color_system=None, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())


def _format_value(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else ""
    return ", ".join(value) if isinstance(value, list) else str(value)
