"""D: the model's score minus that of the interpretable model that cross-validates best."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray
from xaudit.auditing.rosenfeld.difference import TestSet, build_test_set
from xaudit.auditing.rosenfeld_options import RosenfeldOptions
from xaudit.auditing.rosenfeld_scoring import AucScorer
from xaudit.auditing.statistics import Interval
from xaudit.auditing.verdicts import MIN_ROWS
from xaudit.data.table.codec import TableCodec
from xaudit.errors import NotApplicableError, format_error
from xaudit.formatting import format_list
from xaudit.interpretable.training_set import TrainingSet
from xaudit.models.base import ModelAdapter
from xaudit.models.retraining import Retrainer
from xaudit.random_state import create_rng, derive_seed
from xaudit.surrogates.base import MAX_ROWS, InterpretableModel
from xaudit.surrogates.families import Family
from xaudit.surrogates.performance import Predictions, Scorer, find_held_out_rows, normalize_labels
from xaudit.tasks.task import ExplanationTask

type _Fold = tuple[TrainingSet, TrainingSet]  # the rows to fit, and the rows to validate on

_FOLD_COUNT = 4
_MIN_ROWS_FOR_SINGLE_FOLD = 4000  # one fold of this many rows suffices for model selection
_MIN_TRAINING_ROWS = 20
_CHALLENGER_COLUMNS = ["challenger", "rules", "features", "validation", "score", "best", "note"]
_EMPTY_SUMMARY = {"scorer": "", "challenger": ""} | dict.fromkeys(
    ["score", "challenger_score", "D", "low", "high", "n", "tolerance"], np.nan
)
_INCONCLUSIVE = "inconclusive", "It would take more rows to tell whether the black box is justified"
_LINEAR_MODEL_NOTE = (
    "The model itself is linear in its preprocessed inputs, and challengers get the raw columns."
)


@dataclass(frozen=True, eq=False)
class ChallengerComparison:
    """The result of comparing the model with interpretable challengers.

    Attributes:
        reason: The evidence for the verdict, or why the comparison didn't run.
        verdict: "justified", "not_justified", "inconclusive" or "not_run".
        summary: The other columns of the `black_box` table; empty if the comparison didn't run.
        records: One row of the `challengers` table per family and model size.
        rule_table: The rules of the best challenger.
    """

    reason: str
    verdict: str = "not_run"
    summary: dict[str, Any] = field(default_factory=dict)
    records: list[dict[str, Any]] = field(default_factory=list)
    rule_table: pd.DataFrame = field(default_factory=lambda: pd.DataFrame(columns=["rule"]))

    def build_tables(self) -> dict[str, pd.DataFrame]:
        """Return the comparison's tables, keyed by their field names in `AuditResult`."""
        record = {"verdict": self.verdict, "reason": self.reason} | _EMPTY_SUMMARY | self.summary
        return {
            "black_box": pd.DataFrame([record]),
            "challengers": pd.DataFrame(self.records, columns=_CHALLENGER_COLUMNS),
            "challenger_rules": self.rule_table,
        }


def compare_challengers(
    task: ExplanationTask,
    labels: np.ndarray | None,
    retrainer: Retrainer | None,
    options: RosenfeldOptions,
) -> ChallengerComparison:
    """Fit the challengers, and compare the best one with the model on held-out rows.

    Args:
        task: The task of all rows of X.
        labels: The user's labels of X, of shape (row_count,), if any.
        retrainer: Holds the training rows and their labels, if any.
        options: The challengers, the scorer and the tolerance.

    Returns:
        The comparison. If it doesn't apply, its verdict is "not_run" and its reason says why.
    """
    try:
        training_set, test_set = _build_datasets(task, labels, retrainer, options)
    except NotApplicableError as error:
        return ChallengerComparison(str(error))
    with warnings.catch_warnings(action="ignore"):  # some scores are undefined on small folds
        comparison = _run_comparison(training_set, test_set, options)
    if comparison.verdict == "justified" and _is_linear_estimator(task.model):
        return replace(comparison, reason=f"{comparison.reason} {_LINEAR_MODEL_NOTE}")
    return comparison


def _is_linear_estimator(model: ModelAdapter) -> bool:
    """Return whether the model is an estimator whose final step has coefficients."""
    from xaudit.models.estimators.adapter import EstimatorAdapter

    return isinstance(model, EstimatorAdapter) and hasattr(model.steps[-1], "coef_")


def _build_datasets(
    task: ExplanationTask,
    labels: np.ndarray | None,
    retrainer: Retrainer | None,
    options: RosenfeldOptions,
) -> tuple[TrainingSet, TestSet]:
    """Subsample the training rows and the held-out rows of X, or raise `NotApplicableError`."""
    codec = task.codec
    if not isinstance(codec, TableCodec):
        raise NotApplicableError(f"Challengers are for tables, but this is {codec.kind} data.")
    task.output_spec.check_single_target("Comparing with challengers")
    task.output_spec.check_predicts_labels("Comparing with challengers")
    if not options.challengers:
        raise NotApplicableError("challengers is empty. Pass at least one name or estimator.")
    if retrainer is None or len(retrainer.inputs) < _MIN_TRAINING_ROWS:
        actual = "none" if retrainer is None else len(retrainer.inputs)
        arguments = "train=(X_train, y_train)" + (" and y" if labels is None else "")
        raise NotApplicableError(
            f"Challengers need at least {_MIN_TRAINING_ROWS} training rows, but got {actual}. "
            f"Pass {arguments}."
        )
    if labels is None:
        raise NotApplicableError(
            "Scoring the model and its challengers needs labels. Pass the labels y."
        )
    rng = create_rng(task.seed, "contest")
    held_out_indices = np.flatnonzero(find_held_out_rows(task.inputs, retrainer.inputs))
    test_indices = np.sort(rng.permutation(held_out_indices)[:MAX_ROWS])
    if len(test_indices) < MIN_ROWS:
        raise NotApplicableError(
            f"The comparison needs at least {MIN_ROWS} rows that aren't training rows, but got "
            f"{len(test_indices)}. Pass more held-out rows as X."
        )
    training_indices = rng.permutation(len(retrainer.inputs))[:MAX_ROWS]
    classes = task.output_spec.class_labels
    targets = normalize_labels(task.model, retrainer.labels[training_indices])[:, None]
    training_set = TrainingSet(
        codec,
        retrainer.inputs[training_indices],
        targets if classes is None else (targets == classes).astype(float),
        classes,
        is_classification=classes is not None,
        seed=derive_seed(task.seed, "challengers"),
    )
    test_set = build_test_set(task.select_rows(test_indices), labels[test_indices], options.scorer)
    return training_set, test_set


def _run_comparison(
    training_set: TrainingSet, test_set: TestSet, options: RosenfeldOptions
) -> ChallengerComparison:
    """Select the best challenger, and test its gap to the model against the tolerance."""
    scorer_name = test_set.scorer.name
    model_score = test_set.compute_score(test_set.model_predictions)
    if not np.isfinite(model_score):
        return ChallengerComparison(
            f"The model's {scorer_name} is undefined on the {len(test_set.inputs)} held-out rows. "
            "Pass more rows as X."
        )
    records, models = _fit_challengers(training_set, test_set, options.challengers)
    if not models:
        reason = f"No challenger could be fitted. {records[0]['note']}"
        return ChallengerComparison(reason, records=records)
    # Test scores play no part in the selection. Ties go to the model with fewer rules.
    best_index = max(
        models, key=lambda index: (round(records[index]["validation"], 9), -records[index]["rules"])
    )
    best_model = models[best_index]
    best = records[best_index]
    best["best"] = True
    outputs = best_model.predict(test_set.inputs)
    gap = test_set.compute_gap_interval(_build_predictions(outputs, training_set.classes))
    verdict, conclusion = _decide_verdict(gap, options.tolerance)
    # Cross-validation is noisy, and "justified" claims that no challenger comes close.
    closest_index = max(models, key=lambda index: records[index]["score"])
    closest_note = ""
    if verdict == "justified" and closest_index != best_index:
        outputs = models[closest_index].predict(test_set.inputs)
        closest_gap = test_set.compute_gap_interval(
            _build_predictions(outputs, training_set.classes)
        )
        if closest_gap.low <= options.tolerance:
            verdict, conclusion = _INCONCLUSIVE
            closest = records[closest_index]
            closest_note = (
                f" Another challenger, {closest['challenger']}, scores {closest['score']:.3g}, "
                "which isn't significantly beyond the tolerance."
            )
    size_text = "" if np.isnan(best["rules"]) else f" of size {best['rules']:g}"
    reason = (
        f"{conclusion}: its {scorer_name} is {model_score:.3g} against {best['score']:.3g} for the "
        f"best challenger, {best['challenger']}{size_text}. The difference is {gap.mean:.3g} "
        f"(interval {gap.low:.3g} to {gap.high:.3g} on {gap.n} held-out rows; tolerance "
        f"{options.tolerance:g}).{closest_note}"
    )
    if isinstance(test_set.scorer, AucScorer):
        reason += " Accuracy isn't used, because a constant prediction would be competitive on it."
    if failed_names := [record["challenger"] for record in records if record["note"]]:
        reason += f" {format_list(failed_names)} couldn't be fitted. See result.challengers."
    summary = {
        "scorer": scorer_name,
        "challenger": best["challenger"],
        "score": model_score,
        "challenger_score": best["score"],
        "D": gap.mean,
        "low": gap.low,
        "high": gap.high,
        "n": gap.n,
        "tolerance": options.tolerance,
    }
    rule_table = best_model.build_rule_table(training_set.classes)
    return ChallengerComparison(reason, verdict, summary, records, rule_table)


def _fit_challengers(
    training_set: TrainingSet, test_set: TestSet, families: dict[str, Family]
) -> tuple[list[dict[str, Any]], dict[int, InterpretableModel]]:
    """Return a record per family and model size, and the fitted models by record index."""
    folds = _split_folds(training_set)
    records = []
    models = {}
    for name, family in families.items():
        for model_size in family.model_sizes:
            record: dict[str, Any] = {"challenger": name, "best": False, "note": ""}
            records.append(record)
            try:
                record["validation"] = _cross_validate(folds, family, model_size, test_set.scorer)
                model = family.fit(training_set, model_size)
                feature_count = model.count_features(training_set.codec)
                record |= {"rules": model.rule_count, "features": feature_count}
                outputs = model.predict(test_set.inputs)
                predictions = _build_predictions(outputs, training_set.classes)
                record["score"] = test_set.compute_score(predictions)
            except Exception as error:  # one challenger's failure doesn't stop the others
                record["note"] = format_error(error)
                break
            models[len(records) - 1] = model
    return records, models


def _split_folds(training_set: TrainingSet) -> list[_Fold]:
    """Split the rows into folds that are stratified by label."""
    labels = _decode_labels(training_set)
    fold_ids = np.argsort(np.argsort(labels, kind="stable")) % _FOLD_COUNT
    fold_count = 1 if len(labels) >= _MIN_ROWS_FOR_SINGLE_FOLD else _FOLD_COUNT
    masks = [fold_ids == fold_id for fold_id in range(fold_count)]
    return [(training_set.select_rows(~mask), training_set.select_rows(mask)) for mask in masks]


def _cross_validate(folds: list[_Fold], family: Family, model_size: int, scorer: Scorer) -> float:
    """Return the mean validation score over the folds on which it is defined."""
    scores = []
    for training_set, validation_set in folds:
        outputs = family.fit(training_set, model_size).predict(validation_set.inputs)
        predictions = _build_predictions(outputs, validation_set.classes)
        scores.append(scorer(predictions, validation_set.inputs, _decode_labels(validation_set)))
    if np.isnan(scores).all():
        raise NotApplicableError(
            f"The challenger's {scorer.name} is undefined on every fold of the training rows."
        )
    return float(np.nanmean(scores))


def _build_predictions(outputs: FloatArray, classes: np.ndarray | None) -> Predictions:
    """Wrap a challenger's outputs, of shape (row_count, output_count)."""
    return Predictions(outputs, outputs.argmax(axis=1), classes, are_probabilities=True)


def _decode_labels(training_set: TrainingSet) -> np.ndarray:
    """Return each row's class label or regression target, of shape (row_count,)."""
    return _build_predictions(training_set.targets, training_set.classes).labels


def _decide_verdict(gap: Interval, tolerance: float) -> tuple[str, str]:
    """Return the verdict, and the clause that states it."""
    if gap.low > tolerance:
        return "justified", "The black box is justified"
    if gap.high <= tolerance:
        return "not_justified", "The black box isn't justified"
    return _INCONCLUSIVE
