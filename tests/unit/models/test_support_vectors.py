"""The vectorized SVM predictor against libsvm."""

import numpy as np
import pytest
from helpers import make_encoding_pipeline, make_mixed_table
from sklearn.svm import SVC, SVR, NuSVC, NuSVR

import xaudit
from xaudit.models.estimators import randomization
from xaudit.models.estimators.support_vectors import build_svm_predictor

TABLE, SCORE = make_mixed_table()
BINARY_LABELS = SCORE > 0
MULTICLASS_LABELS = np.digitize(SCORE, [-0.7, 0.2, 1])
X = np.random.default_rng(0).normal(size=(len(TABLE), 4)) + SCORE[:, None]
KERNEL_OPTIONS = [
    {},
    {"gamma": 3.0},
    {"kernel": "linear"},
    {"kernel": "poly", "degree": 3, "coef0": 1},
    {"kernel": "sigmoid", "coef0": -1},
]


def predict_with_libsvm(svm, inputs):
    """Return margins or regression outputs of shape (row_count, output_count)."""
    outputs = getattr(svm, "decision_function", svm.predict)(inputs).reshape(len(inputs), -1)
    return np.c_[-outputs, outputs] if len(getattr(svm, "classes_", ())) == 2 else outputs


@pytest.mark.parametrize("kernel_options", KERNEL_OPTIONS)
@pytest.mark.parametrize(
    ("svm_class", "labels"),
    [
        (SVC, BINARY_LABELS),
        (SVC, MULTICLASS_LABELS),
        (NuSVC, BINARY_LABELS),
        (SVR, SCORE),
        (NuSVR, SCORE),
    ],
)
def test_predictor_matches_libsvm_before_and_after_randomization(svm_class, labels, kernel_options):
    svm = svm_class(**kernel_options).fit(X, labels)
    inputs = X[::-1] * 1.1
    trained_outputs = predict_with_libsvm(svm, inputs)
    np.testing.assert_allclose(build_svm_predictor(svm)(inputs), trained_outputs, atol=1e-8)
    randomization.randomize_in_place(svm, randomization.get_layer_names(svm), 0, False)
    randomized_outputs = predict_with_libsvm(svm, inputs)
    assert np.abs(randomized_outputs - trained_outputs).mean() > 0.1
    np.testing.assert_allclose(build_svm_predictor(svm)(inputs), randomized_outputs, atol=1e-8)


def test_predictor_is_accurate_or_unavailable_with_large_inputs():
    shifted = X + 1e9
    svm = SVR().fit(shifted, SCORE)
    expected = predict_with_libsvm(svm, shifted)
    np.testing.assert_allclose(build_svm_predictor(svm)(shifted), expected, atol=1e-8)
    assert build_svm_predictor(SVR(gamma=1.0).fit(X * 1e7, SCORE)) is None


@pytest.mark.parametrize(
    ("svm", "sparse_threshold"), [(SVR(), 0), (SVR(), 1), (SVR(kernel=lambda a, b: a @ b.T), 0)]
)
def test_shap_of_svm_matches_shap_of_its_predict_function(svm, sparse_threshold):
    model = make_encoding_pipeline(svm, sparse_threshold=sparse_threshold).fit(TABLE, SCORE)
    actual = xaudit.explain(model, TABLE[:5], background=TABLE[:20])
    expected = xaudit.explain(lambda x: model.predict(x), TABLE[:5], background=TABLE[:20])
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)
