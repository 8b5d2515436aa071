"""The `xaudit demo` command: a small audit on real data that includes an unfaithful method."""

from pathlib import Path

import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from xaudit.auditing.audit import audit
from xaudit.cli.results import REPORT_NAME, print_and_check_result, write_audit
from xaudit.results.audit import AuditResult
from xaudit.serialization.archive import check_output_directory


def run_demo(output_directory: Path, *, as_json: bool) -> None:
    """Run the demo audit, save it, and print its verdicts."""
    check_output_directory(output_directory, "audit")
    result = _audit_breast_cancer_model()
    write_audit(
        result, output_directory, "Explanations of a breast cancer model", include_rows=True
    )
    print_and_check_result(result, output_directory / REPORT_NAME, [], as_json=as_json)


def _audit_breast_cancer_model() -> AuditResult:
    dataset = load_breast_cancer(as_frame=True)
    labels = dataset.target_names[dataset.target]
    X_train, X, y_train, y = train_test_split(dataset.data, labels, test_size=100, random_state=0)
    model = RandomForestClassifier(n_estimators=50, random_state=0).fit(X_train, y_train)

    def unusual_values(model: object, inputs: pd.DataFrame, target: object) -> pd.DataFrame:
        """Return absolute z-scores, which look plausible but don't depend on the model."""
        return ((inputs - X_train.mean()) / X_train.std()).abs()

    methods = ["shap", "lime", unusual_values]  # a function's name is its label in the report
    return audit(model, X, y, train=(X_train, y_train), methods=methods)
