"""The DiCE adapter against the real library."""

import numpy as np
import pandas as pd
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.linear_model import LinearRegression, LogisticRegression

import xaudit

dice_ml = pytest.importorskip("dice_ml")

X, SCORE = make_mixed_table()
COMPLETE_X = X.dropna().round(1).astype({"colour": object, "town": object})
MODEL = make_encoding_pipeline(LogisticRegression()).fit(X, np.where(SCORE > 0, "yes", "no"))


def build_dice(model):
    data = dice_ml.Data(
        dataframe=COMPLETE_X.assign(y=0),
        continuous_features=["income", "children", "debt"],
        outcome_name="y",
    )
    return dice_ml.Dice(data, dice_ml.Model(model, backend="sklearn"))


def test_wrapped_and_precomputed_results_match_dice():
    inputs = COMPLETE_X[:3]
    options = {"total_CFs": 2, "features_to_vary": ["income", "debt", "town"], "random_seed": 1}
    reference = build_dice(MODEL).generate_counterfactuals(inputs, **options)
    precomputed = xaudit.explain(MODEL, inputs, reference, background=X)
    wrapped = xaudit.explain(MODEL, inputs, xaudit.wrap(build_dice, **options), background=X)
    assert wrapped.constraints["immutable"] == ["colour", "children"]
    for explanation in (precomputed, wrapped):
        assert (explanation.target != MODEL.predict(inputs)).all()
        pairs = zip(explanation.counterfactuals, reference.cf_examples_list, strict=True)
        for actual, examples in pairs:
            expected = examples.final_cfs_df_sparse[X.columns]
            pd.testing.assert_frame_equal(actual, expected, check_dtype=False)
    with pytest.raises(xaudit.InputError, match="other rows"):
        xaudit.explain(MODEL, COMPLETE_X[1:4], reference, background=X)


@pytest.mark.parametrize("algorithm", ["random", "genetic", "kdtree"])
def test_dice_validity_flags_match_model_predictions(algorithm):
    inputs = pd.concat([COMPLETE_X[:2], X[X.income.isna()][:1]])
    explanation = xaudit.explain(
        MODEL, inputs, "dice", background=COMPLETE_X, algorithm=algorithm, count=2
    )
    assert explanation.found.tolist() == [True, True, False]
    for index in range(2):
        is_valid = MODEL.predict(explanation.counterfactuals[index]) == explanation.target[index]
        assert explanation.valid[index].tolist() == is_valid.tolist()


def test_constraints_and_goals_are_forwarded_to_dice():
    constraints = {"immutable": "town", "only_fall": "debt", "categories": {"colour": ["red"]}}
    inputs = COMPLETE_X[(COMPLETE_X.colour == "red") & (MODEL.predict(COMPLETE_X) == "no")][:2]
    explanation = xaudit.explain(
        MODEL, inputs, "dice", background=COMPLETE_X, probability=0.8, **constraints
    )
    assert explanation.found.all()
    assert explanation.summary.valid.mean() > 0.7
    regressor = make_encoding_pipeline(LinearRegression()).fit(X, SCORE)
    explanation = xaudit.explain(
        regressor, COMPLETE_X[:2], "dice", background=COMPLETE_X, between=(1.5, None)
    )
    assert explanation.found.all()


def test_invalid_dice_counterfactual_is_flagged_and_fails_audit():
    # DiCE rounds a counterfactual to the precision of the data (one decimal) after validating it.
    inputs = pd.DataFrame({"a": np.arange(6) / 20, "b": 0.234})
    background = pd.DataFrame(np.random.default_rng(0).random((50, 2)).round(1), columns=["a", "b"])
    method = xaudit.method("dice", algorithm="genetic", immutable=["b"], count=2)

    def predict(X):
        return np.eye(2)[(X.a > 0.51).astype(int)]

    result = xaudit.audit(predict, inputs, background=background, methods=method, checks="fidelity")
    explanation = result.explanations["dice"]
    counterfactuals = pd.concat(explanation.counterfactuals)
    is_valid = (counterfactuals.a > 0.51) & (counterfactuals.b == 0.234)
    assert explanation.summary.valid.tolist() == is_valid.tolist()
    assert not explanation.summary.valid.all()
    assert result.verdicts.verdict[0] == "fail"
