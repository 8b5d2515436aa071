"""A linear model of the wine data, with sound and faulty explanation methods for it."""

import numpy as np
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import xaudit

_inputs, _labels = load_wine(return_X_y=True)
_order = np.random.default_rng(0).permutation(len(_labels))
WINE = scale(_inputs)[_order]
WINE_LABELS = _labels[_order]
X = WINE[:60]
Y = WINE_LABELS[:60]
TRAIN = (WINE[60:], WINE_LABELS[60:])
MODEL = LogisticRegression().fit(*TRAIN)
RANDOMIZATION_CHECKS = ["data_randomization", "model_randomization"]
THRESHOLD_CHECKS = ["fidelity", "stability", *RANDOMIZATION_CHECKS]


def explain_exactly(model, inputs, target):
    return (inputs - TRAIN[0].mean(axis=0)) * model.coef_[target]


def raise_error(model, inputs, target):
    raise RuntimeError("planted failure")


def pivot_verdicts(result):
    return result.verdicts.pivot(index="method", columns="check", values="verdict")


def assert_lime_passes_all_but_mean_error(result):
    """Assert the verdicts of binned LIME. Its bins put the mean error near the limit."""
    verdicts = result.verdicts.query("method == 'lime'").set_index("check").loc[THRESHOLD_CHECKS]
    assert verdicts.verdict.tolist() == ["inconclusive", "pass", "pass", "pass"]
    assert verdicts.reason["fidelity"].startswith("Its values miss the effects measured against")


METHODS = {
    "shap": "shap",
    "exact": explain_exactly,
    "lime": "lime",
    "gradients": xaudit.method(lambda m, x, t: m.coef_[t], meaning="sensitivity"),
    "magnitudes": xaudit.method(
        lambda m, x, t: np.abs(explain_exactly(m, x, t)), meaning="importance"
    ),
    "noise": lambda m, x, t: np.random.normal(size=x.shape),
    "constant": lambda m, x, t: np.ones(x.shape),
    "input": lambda m, x, t: np.abs(x),
    "flipped": lambda m, x, t: -explain_exactly(m, x, t),
    "wrong class": lambda m, x, t: explain_exactly(m, x, (t + 1) % 3),
    "other rows": lambda m, x, t: np.roll(explain_exactly(m, x, t), 1, axis=0),
    "frozen": lambda m, x, t: explain_exactly(MODEL, x, t),
    "precomputed": explain_exactly(MODEL, X, MODEL.predict(X)),
    "crashes": raise_error,
}
SOUND_METHODS = ["shap", "exact", "gradients"]
UNFAITHFUL_METHODS = ["noise", "constant", "input", "flipped", "wrong class", "other rows"]
EXPECTED_VERDICTS = [
    *((name, "fidelity", "fail") for name in UNFAITHFUL_METHODS),
    ("noise", "stability", "fail"),
    ("noise", "data_randomization", "inconclusive"),
    ("noise", "model_randomization", "inconclusive"),
    ("constant", "stability", "inconclusive"),
    ("frozen", "fidelity", "pass"),
    ("frozen", "data_randomization", "fail"),
    ("frozen", "model_randomization", "fail"),
    ("precomputed", "fidelity", "pass"),
    ("precomputed", "stability", "not_run"),
    ("precomputed", "data_randomization", "not_run"),
    ("crashes", "fidelity", "not_run"),
]
