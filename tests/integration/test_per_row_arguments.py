"""Arguments with one entry per row: captum's baselines, and the weights of meta-estimators."""

import numpy as np
import pytest
import sklearn
import torch
from captum.attr import DeepLiftShap, IntegratedGradients
from sklearn.linear_model import LogisticRegression
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xaudit
from xaudit.errors import NotApplicableError
from xaudit.models.estimators.refitting import fit_clone

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3))
Y = np.digitize(X[:, 0] + RNG.normal(size=60), [-0.5, 0.5])
WEIGHTS = RNG.uniform(0.1, 5, size=60)


@pytest.mark.filterwarnings("ignore:Setting forward")
@pytest.mark.parametrize("attribution_class", [IntegratedGradients, DeepLiftShap])
def test_sampled_audit_selects_per_row_baselines_but_keeps_distribution(attribution_class):
    coefficients = np.array([1, -2, 3])
    module = torch.nn.utils.skip_init(torch.nn.Linear, 3, 1, bias=False)
    module.weight.data = torch.tensor(coefficients[None], dtype=torch.float32)
    baselines = X[::-1].astype(np.float32)
    method = xaudit.wrap(attribution_class, baselines=torch.tensor(baselines))
    result = xaudit.audit(
        module,
        X,
        task="regression",
        methods={"captum": method},
        checks=["fidelity", "stability"],
        sample=12,
        perturbations=2,
        rosenfeld=False,
        progress=False,
    )
    references = baselines.mean(axis=0) if attribution_class is DeepLiftShap else baselines
    expected = ((X - references) * coefficients)[result.rows.row]
    np.testing.assert_allclose(result.explanations["captum"].values, expected, atol=1e-4)
    assert not (result.verdicts.verdict == "not_run").any()


@pytest.mark.parametrize("wrapper_class", [OneVsRestClassifier, OneVsOneClassifier])
def test_refit_routes_weights_to_members_of_meta_estimator(wrapper_class):
    model = make_pipeline(StandardScaler(), wrapper_class(LogisticRegression())).fit(X, Y)
    with sklearn.config_context(enable_metadata_routing=True):
        expected = wrapper_class(LogisticRegression().set_fit_request(sample_weight=True))
        expected.fit(model[0].transform(X), Y, sample_weight=WEIGHTS)
    actual = fit_clone(model, X, Y, 0, WEIGHTS).decision_function(X)
    np.testing.assert_allclose(actual, expected.decision_function(model[0].transform(X)))
    assert not np.allclose(actual, model.decision_function(X))
    assert model[-1].estimator.get_metadata_routing().consumes("fit", ["sample_weight"]) == set()


def test_refit_refuses_weights_that_no_member_takes():
    model = OneVsRestClassifier(KNeighborsClassifier()).fit(X, Y)
    with pytest.raises(NotApplicableError, match="no estimator in the OneVsRestClassifier"):
        fit_clone(model, X, Y, 0, WEIGHTS)
