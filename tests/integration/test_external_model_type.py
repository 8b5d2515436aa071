"""A model type that is defined outside the package, through `xaudit.extend` alone."""

import inspect

import numpy as np
import pytest

import xaudit
from xaudit.extend import ModelAdapter, OutputSpec, isolate_registrations, register_model_adapter

WEIGHTS = np.array([4.0, -3, 2, 1, 0.5, 0, 0, 0, 0, 0, 0, 0])
X = np.random.default_rng(0).normal(size=(200, len(WEIGHTS)))


def register_model_type():
    class LeastSquares:
        def __init__(self, weights):
            self.weights = weights

    @register_model_adapter("least_squares", accepts=lambda model: isinstance(model, LeastSquares))
    class LeastSquaresAdapter(ModelAdapter):
        def infer_output_spec(self, template):
            return OutputSpec.from_classes(None)

        def call_model(self, inputs):
            return inputs @ self.user_model.weights

        def fit_clone(self, inputs, labels, seed):
            return LeastSquares(np.linalg.lstsq(inputs, labels)[0])

        def get_layer_names(self):
            return ["weights"]

        def randomize_layers(self, layer_names, seed, antithetic):
            weights = np.random.default_rng(seed).normal(size=self.user_model.weights.shape)
            return LeastSquares(-weights if antithetic else weights)

    return LeastSquares


@pytest.fixture
def model():
    with isolate_registrations():
        yield register_model_type()(WEIGHTS)


def test_model_type_takes_under_30_lines():
    assert len(inspect.getsourcelines(register_model_type)[0]) < 30


def test_external_model_type_is_explained(model):
    explanation = xaudit.explain(model, X[:5], "shap", background=X[:20], exact=True)
    expected = (X[:5] - X[:20].mean(axis=0)) * WEIGHTS
    np.testing.assert_allclose(explanation.values, expected, atol=1e-9)


def test_audit_retrains_and_randomizes_external_model_type(model):
    result = xaudit.audit(
        model,
        X[:60],
        train=(X, X @ WEIGHTS),
        methods={"shap": "shap", "model_independent": lambda model, X, target: X * WEIGHTS},
        checks=["data_randomization", "model_randomization"],
        rosenfeld=False,
    )
    verdicts = result.verdicts.groupby("method").verdict.agg(list)
    assert verdicts["shap"] == ["pass", "pass"]
    assert verdicts["model_independent"] == ["fail", "fail"]
    np.testing.assert_array_equal(model.weights, WEIGHTS)


def test_model_type_is_unknown_after_its_registration_is_undone():
    with isolate_registrations():
        model = register_model_type()(WEIGHTS)
    with pytest.raises(xaudit.InputError, match="LeastSquares"):
        xaudit.explain(model, X)


class WeightVector(list):
    """A linear model whose adapter has the capabilities that `LeastSquares` lacks."""


class WeightVectorAdapter(ModelAdapter):
    def infer_output_spec(self, template):
        return OutputSpec.from_classes(None)

    def call_model(self, inputs):
        return inputs @ self.user_model

    def get_linear_weights(self):
        return np.array(self.user_model)[:, None]

    def get_activations(self, inputs, layer_name=None):
        return inputs * self.user_model

    def compute_gradients(self, inputs, target):
        return np.tile(self.user_model, (len(inputs), 1))

    def integrate_gradients(self, starts, ends, target, positions, weights):
        return self.compute_gradients(starts, target) * weights.sum()

    def estimate_rounding_error(self, *scores):
        return 1e-12 * sum(map(np.abs, scores))


@pytest.fixture
def weight_vector():
    with isolate_registrations():
        register_adapter = register_model_adapter(
            "weights", lambda model: type(model) is WeightVector
        )
        register_adapter(WeightVectorAdapter)
        yield WeightVector(WEIGHTS)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("shap", (X[:5] - X.mean(axis=0)) * WEIGHTS),
        ("integrated_gradients", (X[:5] - X.mean(axis=0)) * WEIGHTS),
        ("gradient", np.tile(WEIGHTS, (5, 1))),
        ("gradient_x_input", X[:5] * WEIGHTS),
        ("smoothgrad", np.tile(WEIGHTS, (5, 1))),
    ],
)
def test_capabilities_of_external_adapter_give_exact_values(weight_vector, method, expected):
    explanation = xaudit.explain(weight_vector, X[:5], method, background=X)
    np.testing.assert_allclose(explanation.values, expected, atol=1e-9)


def test_activations_of_external_adapter_reach_metric(weight_vector):
    explanation = xaudit.explain(weight_vector, X[:5], "gradient", background=X)
    metric_name = "relative_representation_stability"
    scores = xaudit.measure(metric_name, explanation, weight_vector, background=X)
    np.testing.assert_array_equal(scores, 0)


def test_torch_methods_are_excluded_for_external_differentiable_adapter(weight_vector):
    result = xaudit.audit(weight_vector, X[:8], checks="sparsity", rosenfeld=False)
    assert "integrated_gradients" in result.explanations
    assert "deeplift" not in set(result.verdicts.method)
    with pytest.raises(xaudit.InputError, match="needs a torch module"):
        xaudit.explain(weight_vector, X[:8], "deeplift")


def test_wrapped_captum_refuses_external_differentiable_adapter(weight_vector):
    captum_attr = pytest.importorskip("captum.attr")
    with pytest.raises(xaudit.InputError, match="captum explains torch modules"):
        xaudit.explain(weight_vector, X[:8], xaudit.wrap(captum_attr.Saliency))
