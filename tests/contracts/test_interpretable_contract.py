"""What every estimator in `xaudit.interpretable` must do."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone, is_classifier
from sklearn.utils.estimator_checks import estimator_checks_generator

from xaudit import interpretable

torch = pytest.importorskip("torch")
# The tables here have too few columns for a knockoff selection.
pytestmark = pytest.mark.filterwarnings("ignore:false_discovery_rate=", "ignore:No features were")

EXPORTS = [getattr(interpretable, name) for name in interpretable.__all__]
ESTIMATOR_CLASSES = [
    export for export in EXPORTS if isinstance(export, type) and issubclass(export, BaseEstimator)
]
# These checks require a minimum score. The others need only one training step.
SCORING_CHECKS = {"check_classifiers_train", "check_classifiers_classes", "check_regressors_train"}
SCORING_PARAMETERS = {"max_iter": 20, "learning_rate": 0.05}


def set_supported_parameters(estimator, **parameters):
    supported_names = parameters.keys() & estimator.get_params().keys()
    return estimator.set_params(**{name: parameters[name] for name in supported_names})


def make_data(estimator, output_count=1):
    X = np.random.default_rng(0).normal(5, 3, (80, 4))
    if is_classifier(estimator):
        return X, X[:, : output_count + 1].argmax(axis=1)
    return X, (100 + 7 * X[:, :output_count]).squeeze()


@pytest.fixture(params=ESTIMATOR_CLASSES, ids=lambda estimator_class: estimator_class.__name__)
def estimator(request):
    return set_supported_parameters(request.param(), max_iter=1, random_state=0)


def test_estimator_passes_scikit_learn_checks(estimator):
    for instance, check in estimator_checks_generator(estimator):
        name = check.func.__name__
        if name == "check_array_api_input":  # skips itself unless SCIPY_ARRAY_API is set
            continue
        if name in SCORING_CHECKS:
            instance = set_supported_parameters(clone(instance), **SCORING_PARAMETERS)
        check(instance)


@pytest.mark.parametrize("random_state", [None, 0])
def test_fit_leaves_global_random_state_unchanged(estimator, random_state):
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    set_supported_parameters(estimator, random_state=random_state).fit(*make_data(estimator))
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)
