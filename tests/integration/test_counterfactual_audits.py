"""Counterfactual methods on real data and in a complete audit."""

import pytest
from counterfactual_helpers import (
    CAUSAL_DATA,
    CAUSAL_MODEL,
    make_recourse_problem,
    stack_counterfactuals,
)
from helpers import load_real_data, make_encoding_pipeline
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

import xaudit


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize("family", ["forest", "mlp"])
@pytest.mark.parametrize(
    ("file_name", "label_column", "immutable"),
    [
        ("german_credit.csv", "credit_risk", ["age", "personal_status_sex", "foreign_worker"]),
        ("adult.csv.gz", "income", ["age", "race", "sex", "native-country"]),
    ],
)
def test_search_finds_valid_counterfactuals_for_all_rows_of_real_data(
    file_name, label_column, immutable, family
):
    X = load_real_data(file_name, na_values="?")[:2000]
    y = X.pop(label_column)
    estimator = RandomForestClassifier(30) if family == "forest" else MLPClassifier(32, max_iter=60)
    model = make_encoding_pipeline(estimator.set_params(random_state=0)).fit(X[100:], y[100:])
    explanation = xaudit.explain(
        model, X[:100], "counterfactual", background=X[100:], immutable=immutable
    )
    counterfactuals, originals = stack_counterfactuals(explanation)
    assert explanation.found.all()
    assert (model.predict(counterfactuals) != model.predict(originals)).all()
    assert counterfactuals[immutable].equals(originals[immutable])


def test_audit_applies_causal_agreement_limit_and_saves_actions_and_proofs(tmp_path):
    model, inputs = make_recourse_problem([0.9, 0.5, 0.6])
    result = xaudit.audit(
        model,
        inputs,
        background=CAUSAL_DATA,
        methods=[
            xaudit.method("mace", immutable=["b", "c"], between=(0, None)),
            xaudit.method("recourse", **CAUSAL_MODEL, between=(0, None)),
        ],
        checks="fidelity",
        metrics={"causal_agreement": CAUSAL_MODEL},
        limits={"causal_agreement": 0.9},
        progress=False,
    )
    verdicts = result.verdicts.set_index("method").verdict
    assert verdicts["mace"] == "fail"
    assert verdicts["recourse"] != "fail"
    result.save(tmp_path / "audit")
    loaded = xaudit.load(tmp_path / "audit").explanations
    assert loaded["mace"].proofs == ("optimal",) * 6
    assert loaded["recourse"].actions == result.explanations["recourse"].actions
