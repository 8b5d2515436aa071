"""The concept bottleneck learns concepts, and correcting them improves its predictions."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from xaudit import audit, interpretable
from xaudit.errors import InputError

pytest.importorskip("torch")

PARAMETERS = {"max_iter": 200, "learning_rate": 0.03, "random_state": 0}


def make_concept_data(seed):
    """Return noisy measurements of three binary concepts, their majority, and the concepts."""
    rng = np.random.default_rng(seed)
    concepts = pd.DataFrame(rng.integers(2, size=(1000, 3)), columns=["wing", "beak", "tail"])
    X = np.hstack([concepts.to_numpy(), np.zeros((1000, 2))]) + rng.normal(0, 0.5, (1000, 5))
    return X, (concepts.sum(axis=1) >= 2).to_numpy(), concepts


@pytest.fixture(scope="module")
def classifier():
    return interpretable.ConceptBottleneckClassifier(**PARAMETERS).fit(*make_concept_data(0))


def test_predicted_concepts_match_bayes_posterior(classifier):
    X, _, _ = make_concept_data(1)
    posterior = 1 / (1 + np.exp(2 - 4 * X[:, :3]))
    assert np.abs(classifier.predict_concepts(X) - posterior).mean() < 0.05


def test_accuracy_rises_with_each_corrected_concept(classifier):
    X, y, concepts = make_concept_data(1)
    corrections = [np.where(np.arange(3) < count, concepts, np.nan) for count in range(4)]
    accuracies = [(classifier.predict(X, values) == y).mean() for values in corrections]
    assert accuracies[0] == classifier.score(X, y)
    assert (np.diff(accuracies) > 0.02).all()
    assert accuracies[-1] == 1


def test_logits_are_linear_in_predicted_concepts(classifier):
    X, _, _ = make_concept_data(1)
    logits = classifier.predict_concepts(X) @ classifier.concept_coef_
    assert classifier.decision_function(X) == approx(logits[:, 0] + classifier.concept_intercept_)


def test_regressor_recovers_weights_of_partly_labeled_concepts():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 4))
    concepts = np.column_stack([50 + 10 * np.abs(X[:, 0]), X[:, 1] > 0.5])
    y = concepts @ [0.5, -4]
    labels = np.where(rng.random(concepts.shape) < 0.5, concepts, np.nan)
    model = interpretable.ConceptBottleneckRegressor(**PARAMETERS).fit(X, y, labels)
    assert model.concept_coef_[:, 0] == approx([0.5, -4], rel=0.05)
    assert model.predict(X, concepts) == approx(y, abs=0.3)


@pytest.mark.parametrize(
    ("modify_concepts", "message"),
    [
        (lambda concepts: concepts[:5], "has 5 rows"),
        (lambda concepts: concepts[["tail", "beak", "wing"]], "in this order"),
        (lambda concepts: concepts.to_numpy()[:, :2], "must have the columns"),
        (lambda concepts: 2 * concepts, "value 2 for a binary concept"),
    ],
)
def test_predict_refuses_invalid_interventions(classifier, modify_concepts, message):
    X, _, concepts = make_concept_data(1)
    with pytest.raises(InputError, match=message):
        classifier.predict(X, modify_concepts(concepts))


@pytest.mark.parametrize("label", [1, np.nan])
def test_fit_refuses_concept_without_distinct_labels(label):
    X, y, concepts = make_concept_data(0)
    with pytest.raises(InputError, match="beak"):
        interpretable.ConceptBottleneckClassifier().fit(X, y, concepts.assign(beak=label))


def test_predict_concepts_refuses_model_fitted_without_concepts():
    X, y, _ = make_concept_data(0)
    with pytest.raises(InputError, match="without concepts"):
        interpretable.ConceptBottleneckClassifier(max_iter=1).fit(X, y).predict_concepts(X)


def test_audit_does_not_retrain_bottleneck_without_its_concepts(classifier):
    X, y, _ = make_concept_data(0)
    options = {"methods": ["shap"], "checks": ["data_randomization"], "rosenfeld": False}
    result = audit(classifier, X[:10], train=(X, y), progress=False, **options)
    [check] = result.verdicts.itertuples()
    assert check.verdict == "not_run"
    assert "fitted with concepts" in check.reason
