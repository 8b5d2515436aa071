"""Validation of an audit's arguments."""

import pytest
from audit_helpers import MODEL, TRAIN, WINE_LABELS, X, Y

import xaudit


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": ["fidelty"]}, "Did you mean 'fidelity'"),
        ({"metrics": {"gini": {"k": 1}}}, "option for gini"),
        ({"methods": ["shap", "shap"]}, "label"),
        ({"methods": []}, "empty"),
        ({"train": TRAIN[0]}, "pair"),
        ({"train": (TRAIN[0], WINE_LABELS)}, "y_train has shape"),
        ({"y": Y + 1}, "Unknown class 3"),
        ({"fit": print}, "train="),
        ({"groups": "sex"}, "groups"),
        ({"limits": {"gini": 0.5}, "checks": "fidelity"}, "would decide nothing"),
        ({"permutations": 0}, "permutations"),
    ],
)
def test_audit_rejects_invalid_argument(options, message):
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.audit(MODEL, X, **options)
