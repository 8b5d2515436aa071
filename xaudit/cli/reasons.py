"""The `xaudit reasons` command."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd

import xaudit
from xaudit.auditing.reasons.table import MIN_STABLE_SURVIVAL
from xaudit.cli.inputs import (
    LoadedInputs,
    build_explainer,
    build_training_sources,
    load_inputs,
    parse_class,
)
from xaudit.cli.options import ReasonsOptions
from xaudit.cli.results import write_csv
from xaudit.cli.terminal import print_json, print_text
from xaudit.errors import InputError
from xaudit.explainers.registry import EXPLAINERS, Explainer
from xaudit.loaders.attributions import read_attributions
from xaudit.loaders.datasets import DataSource
from xaudit.loaders.models import is_attribute_reference, load_attribute

_FILE_NAME = "reasons.csv"
_MAX_PRINTED_RECORDS = 40
_STATISTIC_DESCRIPTIONS = {
    "certified": "reasons have a certified rank",
    "stable": f"reasons survive at least {MIN_STABLE_SURVIVAL:.0%} of the refits",
    "deployed_mismatch": "rows get other reasons from the deployed explainer",
}


def run_reasons(options: ReasonsOptions) -> None:
    """Load the inputs, compute the reason codes, and write and print them."""
    output_path = _resolve_output_path(options)
    with redirect_stdout(sys.stderr):  # output from the model must not corrupt the JSON
        codes = _compute_codes(options)
    summary = xaudit.summarize_reason_codes(codes)
    if output_path is not None:
        write_csv(codes, output_path)
    if options.json:
        print_json({"summary": summary.reset_index(), "reasons": codes})
        return
    if output_path is None and len(codes):
        records = codes[:_MAX_PRINTED_RECORDS]
        print_text(records.to_string(index=False, float_format="{:.4g}".format) + "\n")
    for statistic, record in summary.iterrows():
        print_text(_format_statistic(str(statistic), record))
    if output_path is not None:
        print_text(f"Reason codes: {output_path}")
    elif len(codes) > _MAX_PRINTED_RECORDS:
        print_text(f"Add --out FILE.csv for all {len(codes):,} records.")


def _resolve_output_path(options: ReasonsOptions) -> Path | None:
    """Return the CSV file that `--out` names, directly or as a directory."""
    path = options.out
    if path is None:
        return None
    if path.is_dir() or not (path.suffix or path.exists()):
        path /= _FILE_NAME
    if path.suffix.lower() != ".csv":
        raise InputError(f"--out is {path}, but must be a .csv file or a directory.")
    input_paths = filter(None, [options.data, options.train, options.background, options.deployed])
    if path.resolve() in {Path(name).resolve() for name in input_paths}:
        raise InputError(f"--out would overwrite the input file {path}. Choose another path.")
    return path


def _compute_codes(options: ReasonsOptions) -> pd.DataFrame:
    sources = {"data": DataSource(options.data, options.label), **build_training_sources(options)}
    inputs = load_inputs(options, sources)
    training_set = inputs.datasets.get("train")
    return xaudit.compute_reason_codes(
        inputs.model,
        inputs.datasets["data"].X,
        build_explainer(options.method, options),
        top_k=options.top_k,
        predicted=parse_class(options.predicted, options, inputs),
        deployed=_load_deployed(options, inputs),
        train=(training_set.X, training_set.y) if training_set else None,
        sample_weight=training_set and training_set.sample_weight,
        fit=load_attribute(options.fit) if options.fit else None,
        refits=options.refits,
        **inputs.shared_arguments,
    )


def _load_deployed(options: ReasonsOptions, inputs: LoadedInputs) -> Explainer | None:
    """Resolve `--deployed` as a method, or else as a file of attributions."""
    source = options.deployed
    if source is None:
        return None
    is_path = Path(source).suffix and source not in EXPLAINERS
    if is_attribute_reference(source) or not is_path:
        return build_explainer(source, options)
    values, notes = read_attributions(source, inputs.datasets["data"], inputs.dialect)
    for note in notes:
        print_text(note, stderr=True)
    return xaudit.wrap(values)


def _format_statistic(statistic: str, record: pd.Series) -> str:
    text = f"{record['count']:,.0f} of {record['total']:,.0f} {_STATISTIC_DESCRIPTIONS[statistic]}"
    if record["total"]:
        text += f": {record['share']:.1%}"
    if pd.notna(record["low"]):
        text += f" (95% interval {record['low']:.1%} to {record['high']:.1%})"
    return f"{text}."
