"""Compare built-in methods with a wrapped shap explainer."""

import shap
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor

import xaudit

X, y = load_diabetes(return_X_y=True, as_frame=True)
model = GradientBoostingRegressor(random_state=0).fit(X[100:], y[100:])

result = xaudit.audit(
    model,
    X[:100],
    background=X[100:],
    methods={
        "exact shap": "shap",
        "path-dependent shap": xaudit.wrap(shap.TreeExplainer),
        "lime": "lime",
        "lime, 100 samples": xaudit.method("lime", samples=100),
    },
    checks=["fidelity", "stability"],
)
print(result.ranking, result.robustness, result.disagreement.round(2), result.costs, sep="\n\n")
print(result.scores.query("metric == 'deletion_share'").round(2))
