"""Declarations of the command-line options. `--help` imports this module, so it must be fast.

A field name is also the option name, the TOML key and the key in `settings["command"]`.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from xaudit.cli.config import load_config

DEFAULT_TITLE = "Explanation audit"


def build_option(help_text: str, metavar: str | None = None, *flags: str) -> Any:
    """Build a typer option that doesn't show its default value in the help."""
    return typer.Option(*flags, help=help_text, metavar=metavar, show_default=False)


def split_names(values: list[str] | None) -> list[str]:
    """Flatten the values of an option that may be both repeated and comma-separated."""
    return [name.strip() for value in values or () for name in value.split(",") if name.strip()]


# typer doesn't resolve `type` statements, so these aliases are assignments.
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        help="A TOML file of options.", metavar="FILE", is_eager=True, callback=load_config
    ),
]
JsonOption = Annotated[bool, build_option("Print JSON.", None, "--json")]
LabelOption = Annotated[
    str | None, build_option("The column of true labels, or several, as A,B.", "COLUMN")
]
MethodOption = Annotated[
    str, build_option("A method name, or module:function. Default: shap.", "NAME")
]
RequireOption = Annotated[
    list[str] | None,
    build_option("Exit 1 unless these pass: CHECK, METHOD:CHECK or all.", "CHECKS"),
]
TitleOption = Annotated[str, build_option("The title of the report.", "TEXT")]


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """The arguments and options of every command that loads a model."""

    context: typer.Context
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A model file, a Hugging Face name or directory, or module:attribute.",
        ),
    ]
    data: Annotated[
        str,
        typer.Argument(
            metavar="DATA",
            help="A CSV, TSV, xlsx, Parquet, npy or npz file, or a directory of images.",
        ),
    ]
    label: LabelOption = None
    config: ConfigOption = None
    json: JsonOption = False
    seed: Annotated[int, build_option("The random seed. Default: 0.", "N")] = 0
    background: Annotated[str | None, build_option("The background dataset.", "FILE")] = None
    target: Annotated[
        str | None,
        build_option(
            "The class, label, output or continuation to explain. Default: the predicted one.",
            "CLASS",
        ),
    ] = None
    task: Annotated[
        str | None,
        build_option(
            "binary, multiclass, multilabel, regression, anomaly or clustering. Default: inferred.",
            "TASK",
        ),
    ] = None
    output: Annotated[
        str | None, build_option("raw, probability or margin. Default: raw, if available.", "SCALE")
    ] = None
    decision_threshold: Annotated[
        float | None,
        build_option("Predict the second of two classes from this probability.", "NUMBER"),
    ] = None
    features: Annotated[
        str | None,
        build_option(
            "pixels, patches, superpixels, steps, windows, sentences or documents.", "KIND"
        ),
    ] = None
    workers: Annotated[int | None, build_option("The number of threads.", "N")] = None
    allow_pickle: Annotated[
        bool,
        build_option(
            "Load a pickle, joblib or torch file, which runs its code.", None, "--allow-pickle"
        ),
    ] = False
    trust: Annotated[
        list[str] | None, build_option("Additional types that a skops file may contain.", "TYPES")
    ] = None
    text: Annotated[str | None, build_option("The input column of a text model.", "COLUMN")] = None
    drop: Annotated[
        list[str] | None, build_option("A column to ignore. May be repeated.", "COLUMN")
    ] = None
    category: Annotated[
        list[str] | None, build_option("A column to read as text. May be repeated.", "COLUMN")
    ] = None
    classes: Annotated[
        list[str] | None, build_option("The labels, in the order of the model's classes.", "NAMES")
    ] = None
    encoding: Annotated[str, build_option("The encoding of CSV files. Default: UTF-8.", "NAME")] = (
        "utf-8-sig"
    )
    delimiter: Annotated[
        str | None, build_option("The CSV delimiter. Default: inferred.", "CHARACTER")
    ] = None
    decimal: Annotated[
        str | None, build_option("The decimal mark. Default: inferred.", "CHARACTER")
    ] = None
    header: Annotated[
        bool | None,
        build_option("Whether tables have a header. Without one, columns are 0, 1 and so on."),
    ] = None

    def get_config_table(self, name: str) -> dict[str, Any]:
        """Return a table of the `--config` file, or an empty dict."""
        return self.context.meta.get(name, {})


@dataclass(frozen=True, kw_only=True)
class RetrainingOptions(InputOptions):
    """The options of the commands that retrain the model."""

    train: Annotated[str | None, build_option("The training set, to retrain on.", "FILE")] = None
    fit: Annotated[
        str | None, build_option("A function fit(X, y, seed) that retrains.", "MODULE:FUNCTION")
    ] = None
    train_label: Annotated[
        str | None, build_option("The label column of --train. Default: --label.", "COLUMN")
    ] = None
    sample_weight: Annotated[
        str | None, build_option("The column of --train with the rows' weights.", "COLUMN")
    ] = None


@dataclass(frozen=True, kw_only=True)
class AuditOptions(RetrainingOptions):
    """The arguments and options of `xaudit audit`."""

    label: LabelOption = None  # redeclared so that the help lists it first
    out: Annotated[
        Path | None, build_option("The output directory for the audit and report.", "DIRECTORY")
    ] = None
    methods: Annotated[
        list[str] | None, build_option("Method names, or module:function.", "NAMES")
    ] = None
    checks: Annotated[list[str] | None, build_option("Check names. Default: all.", "NAMES")] = None
    groups: Annotated[str | None, build_option("The column of subgroups.", "COLUMN")] = None
    sample: Annotated[int | None, build_option("The number of rows. Default: all.", "N")] = None
    require: RequireOption = None
    limit: Annotated[list[str] | None, build_option("A limit on a metric.", "METRIC=NUMBER")] = None
    attributions: Annotated[
        list[str] | None, build_option("Precomputed attributions to audit.", "FILE")
    ] = None
    meaning: Annotated[
        str,
        build_option(
            "The meaning of --attributions: contribution (default), sensitivity or importance.",
            "NAME",
        ),
    ] = "contribution"
    rows: Annotated[
        bool, build_option("Include rows in the report, and training rows in --out. Default: no.")
    ] = False
    title: TitleOption = DEFAULT_TITLE
    metrics: Annotated[list[str] | None, build_option("Additional metrics.", "NAMES")] = None
    perturbations: Annotated[int | None, build_option("Perturbed inputs per row.", "N")] = None
    permutations: Annotated[
        int | None, build_option("The number of models trained on permuted labels.", "N")
    ] = None
    scheme: Annotated[
        str | None, build_option("Remove features this way for every method.", "NAME")
    ] = None
    radius: Annotated[float | None, build_option("The perturbation radius.", "NUMBER")] = None
    rosenfeld: Annotated[bool | None, build_option("Measure all of D, R, F and S, or none.")] = None
    scorer: Annotated[str | None, build_option("The scikit-learn scorer for D.", "NAME")] = None
    tolerance: Annotated[
        float | None, build_option("The value of D that a black box must exceed.", "NUMBER")
    ] = None
    challengers: Annotated[
        list[str] | None, build_option("Interpretable models to compare with.", "NAMES")
    ] = None
    processes: Annotated[int | None, build_option("The number of worker processes.", "N")] = None
    scheduler: Annotated[str | None, build_option("A Dask scheduler.", "ADDRESS")] = None
    early_stopping: Annotated[
        bool, build_option("Stop each check once it is decided (the default), or use all rows.")
    ] = True
    time_budget: Annotated[
        float | None, build_option("The time that all checks share.", "SECONDS")
    ] = None
    time_limit: Annotated[float | None, build_option("The timeout per method.", "SECONDS")] = None


@dataclass(frozen=True, kw_only=True)
class ReasonsOptions(RetrainingOptions):
    """The arguments and options of `xaudit reasons`."""

    out: Annotated[
        Path | None, build_option("A CSV file, or a directory for reasons.csv.", "PATH")
    ] = None
    top_k: Annotated[int, build_option("The reasons per row, at most. Default: 4.", "N")] = 4
    predicted: Annotated[
        str | None, build_option("Keep only the rows predicted as this class.", "CLASS")
    ] = None
    method: MethodOption = "shap"
    deployed: Annotated[
        str | None,
        build_option(
            "The explainer to compare with: a method, module:function or a file of attributions.",
            "SOURCE",
        ),
    ] = None
    refits: Annotated[int, build_option("Models to train on --train. Default: 20.", "N")] = 20


@dataclass(frozen=True, kw_only=True)
class ExplainOptions(InputOptions):
    """The arguments and options of `xaudit explain`."""

    method: MethodOption = "shap"
    row: Annotated[
        list[str] | None, build_option("Indices of rows to explain, from 0. Default: all.", "N,N")
    ] = None
    out: Annotated[
        Path | None, build_option("The output directory for the explanation.", "DIRECTORY")
    ] = None
    plot: Annotated[
        Path | None, build_option("Plot the first rows as PNG, SVG or PDF.", "FILE")
    ] = None
    rows: Annotated[
        bool, build_option("Include background rows in --out and --plot. Default: no.")
    ] = False
