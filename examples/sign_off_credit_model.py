"""Sign off a credit model: its deployed explainer, reason codes, retraining, drift and a report.

Pass the path of german_credit.csv. `docs/sign-off.md` explains each step.
"""

import argparse
from pathlib import Path

import pandas as pd
import shap
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import xaudit

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data_path", type=Path, help="german_credit.csv")
parser.add_argument("--out", type=Path, default=Path("sign-off"), help="the output directory")
arguments = parser.parse_args()
data_path = arguments.data_path
output_directory = arguments.out

X = pd.read_csv(data_path)
y = (X.pop("credit_risk") == "bad").astype(int)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=200, random_state=0)
encoder = make_column_transformer(
    (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_exclude="number")),
    remainder="passthrough",
    sparse_threshold=0,
)
booster = GradientBoostingClassifier(n_estimators=40, random_state=0)
model = make_pipeline(encoder, booster).fit(X_train, y_train)

print("1. The deployed explainer")
deployed = xaudit.wrap(shap.TreeExplainer, final_estimator=True)
options = {"methods": {"deployed": deployed}, "decision_threshold": 0.15}
result = xaudit.audit(model, X_test, y_test, train=(X_train, y_train), **options)
print(result)

print("\n2. Reason codes of declined applicants")
codes = xaudit.compute_reason_codes(
    model,
    X_test,
    decision_threshold=0.15,
    predicted=1,
    deployed=deployed,
    train=(X_train, y_train),
    refits=10,
)
print(codes[["row", "rank", "feature", "value", "certified", "survival"]].head(4))
print(xaudit.summarize_reason_codes(codes).round(2))

print("\n3. Retraining and the drift gate")
X_recent, y_recent = X_train[100:], y_train[100:]
X_faulty = X_recent.assign(checking_status=X_recent.checking_status.to_numpy()[::-1])
candidates = {
    "retrained": clone(model).fit(X_recent, y_recent),
    "faulty_join": clone(model).fit(X_faulty, y_recent),
}
for name, candidate in candidates.items():
    new_result = xaudit.audit(candidate, X_test, background=X_train, checks=["sparsity"], **options)
    comparison = xaudit.compare_audits(result, new_result)
    comparison.to_html(output_directory / f"{name}.html", fail_on=["any"])
    print(name, comparison.decide_gate(), comparison.find_failures())

print("\n4. The report")
result.to_html(output_directory / "report.html", title="Credit model sign-off")
print(output_directory / "report.html")
