"""Find counterfactuals for refused loan applicants, and audit them."""

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import xaudit

rng = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "duration_months": rng.integers(6, 61, 600),
        "amount": rng.integers(5, 150, 600) * 100,
        "age": rng.integers(19, 70, 600),
        "savings": rng.choice(["none", "some", "plenty"], 600),
    }
)
risk = X.duration_months / 30 + X.amount / 8000 - X.age / 50 - (X.savings == "plenty")
y = np.where(risk + rng.normal(0, 0.2, 600) > 0.9, "refused", "granted")
encoder = make_column_transformer((OneHotEncoder(), ["savings"]), remainder="passthrough")
model = make_pipeline(encoder, RandomForestClassifier(20, random_state=0)).fit(X[100:], y[100:])
refused = X[:100][model.predict(X[:100]) == "refused"]

methods = {
    "at the threshold": xaudit.method("counterfactual", immutable=["age"]),
    "with a margin": xaudit.method("counterfactual", immutable=["age"], probability=0.8),
}
print(xaudit.explain(model, refused[:2], methods["with a margin"], background=X[100:]), end="\n\n")

result = xaudit.audit(
    model,
    refused,
    train=(X[100:], y[100:]),
    methods=methods,
    checks=["fidelity", "sparsity"],
    metrics=["validity_with_errors", "validity_after_retraining"],
)
print(result, end="\n\n")
print(result.scores.pivot(index="metric", columns="method", values="mean").round(2))
