"""Audit the explanations that interpretable models give of themselves, beside SHAP and LIME.

The default is a short run on the two attention models. `--full` trains nine models fully.
"""

import argparse

import numpy as np
import pandas as pd

import xaudit
from xaudit import interpretable

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--full", action="store_true")
parser.add_argument("--seed", type=int, default=0, help="the seed of the data and of training")
arguments = parser.parse_args()
is_full = arguments.full

rng = np.random.default_rng(arguments.seed)
X = pd.DataFrame(rng.normal(size=(2200, 6)), columns=list("abcdef"))  # e and f are irrelevant
log_odds = 2 * X.a + 2 * np.sin(2 * X.b) + 1.5 * X.c * X.d
y = log_odds + rng.logistic(size=len(X)) > 0
X_train = X[200:]
y_train = y[200:]
X_test = X[: 200 if is_full else 40]

options = {"random_state": arguments.seed} | ({} if is_full else {"max_iter": 100})
models = {
    "attention": interpretable.AttentiveMixtureClassifier(**options),
    "attention, no auxiliary loss": interpretable.AttentiveMixtureClassifier(
        granger_weight=0, **options
    ),
}
if is_full:
    models |= {
        "neural additive": interpretable.NeuralAdditiveClassifier(**options),
        "sparse input": interpretable.SparseInputClassifier(**options),
        "varying coefficient": interpretable.VaryingCoefficientClassifier(**options),
        "contextual explanation": interpretable.ContextualExplanationClassifier(**options),
        "self-explaining": interpretable.SelfExplainingClassifier(**options),
        "attribution prior": interpretable.AttributionPriorClassifier(**options),
        "RIPPER": interpretable.RipperClassifier(**options),
    }

records = {}
for name, model in models.items():
    model.fit(X_train, y_train)
    result = xaudit.audit(
        model,
        X_test,
        background=X_train[: 100 if is_full else 20],
        methods=["intrinsic", "shap", "lime"],
        checks=["fidelity"],
        rosenfeld=False,
        progress=False,
    )
    verdicts = result.verdicts.set_index("method")
    print(f"{name}: {verdicts.reason['intrinsic']}\n", flush=True)
    intrinsic, shap = (result.explanations[key].to_frame().abs() for key in ("intrinsic", "shap"))
    records[name] = {
        "accuracy": model.score(X_test, y[X_test.index]),
        **verdicts.verdict,
        "rank correlation": intrinsic.corrwith(shap, axis=1, method="spearman").mean(),
        "share of e and f": intrinsic[["e", "f"]].sum(axis=None) / intrinsic.sum(axis=None),
    }
print(pd.DataFrame.from_dict(records, orient="index").round(2).to_string())
