"""The alibi adapters against the real library. `make test-alibi` runs these tests."""

import numpy as np
import pandas as pd
import pytest
from helpers import load_real_data, make_encoding_pipeline, make_mixed_table
from sklearn.linear_model import LogisticRegression

import xaudit

explainers = pytest.importorskip("alibi.explainers")
tf = pytest.importorskip("tensorflow")

X = np.random.default_rng(0).normal(size=(200, 3))
MODEL = LogisticRegression().fit(X, X[:, 0] + X[:, 1] > 0)
FAST_SETTINGS = {
    "wachter": {"max_iter": 200, "max_lam_steps": 2, "early_stop": 10},
    "proto": {"max_iterations": 60, "c_steps": 1, "learning_rate_init": 0.05},
    "cem": {"max_iterations": 60, "c_steps": 1, "learning_rate_init": 0.05},
}
TRAINING_SETTINGS = {"latent_dim": 3, "train_steps": 20, "batch_size": 20}


def assert_matches_alibi(explainer, get_counterfactual):
    """Compare wrapped and precomputed results with alibi's, recorded as it is nondeterministic."""
    inputs = X[:2]
    results = []
    original_explain = explainer.explain

    def explain_and_record(*args, **kwargs):
        results.append(original_explain(*args, **kwargs))
        return results[-1]

    explainer.explain = explain_and_record
    for method in (xaudit.wrap(lambda model: explainer), results):
        explanation = xaudit.explain(MODEL, inputs, method, background=X)
        counterfactuals = np.concatenate(explanation.counterfactuals)
        expected = np.concatenate([get_counterfactual(result) for result in results])
        np.testing.assert_array_equal(counterfactuals, expected)
        is_flipped = MODEL.predict(counterfactuals) != MODEL.predict(inputs)
        assert explanation.summary.valid.tolist() == is_flipped.tolist()


@pytest.mark.parametrize("algorithm", FAST_SETTINGS)
def test_alibi_method_returns_valid_counterfactuals_and_preserves_eager_mode(algorithm):
    options = {"algorithm": algorithm, "settings": FAST_SETTINGS[algorithm], "immutable": [1]}
    explanation = xaudit.explain(MODEL, X[:2], "alibi", background=X, **options)
    counterfactuals = np.concatenate(explanation.counterfactuals)
    assert explanation.found.all()
    assert (MODEL.predict(counterfactuals) != MODEL.predict(X[:2])).all()
    assert (counterfactuals[:, 1] == X[:2, 1]).all()
    assert tf.executing_eagerly()


def test_wrapped_counterfactual_rl_matches_alibi():
    tf.keras.utils.set_random_seed(0)
    encoder = tf.keras.Sequential([tf.keras.layers.Dense(3, "tanh")])
    decoder = tf.keras.Sequential([tf.keras.layers.Dense(3)])
    explainer = explainers.CounterfactualRL(
        MODEL.predict_proba, encoder, decoder, 0.5, 0, **TRAINING_SETTINGS
    ).fit(X.astype("float32"))
    assert_matches_alibi(explainer, lambda result: result.cf["X"])


def test_wrapped_counterfactual_rl_tabular_reports_immutable_features():
    from alibi.explainers.backends.cfrl_tabular import get_he_preprocessor
    from alibi.models.tensorflow import ADULTDecoder, ADULTEncoder

    inputs = np.column_stack([X[:, :2], X[:, 2] > 0])
    feature_names = list("abc")
    categories = {2: ["no", "yes"]}

    def build_explainer(model):
        return explainers.CounterfactualRLTabular(
            model.predict_proba,
            ADULTEncoder(8, 3),
            ADULTDecoder(8, [2, 2]),
            *get_he_preprocessor(inputs, feature_names, categories),
            0.5,
            0.5,
            feature_names,
            categories,
            immutable_features=["c"],
            **TRAINING_SETTINGS,
        ).fit(inputs)

    explanation = xaudit.explain(MODEL, inputs[:4], xaudit.wrap(build_explainer), background=inputs)
    counterfactuals = np.concatenate(explanation.counterfactuals)
    assert explanation.constraints == {"immutable": ["x2"]}
    assert (counterfactuals[:, 2] == inputs[:4, 2]).all()
    is_valid = MODEL.predict(counterfactuals) == explanation.target
    assert explanation.summary.valid.tolist() == is_valid.tolist()


def test_wrapped_anchors_preserve_unrounded_thresholds():
    inputs = X / 1000
    threshold = np.median(inputs[:, 0])

    def predict(batch):
        return np.eye(2)[(batch[:, 0] > threshold).astype(int)]

    method = xaudit.wrap(lambda model: explainers.AnchorTabular(model, list("abc")).fit(inputs))
    result = xaudit.audit(predict, inputs[:8], background=inputs, methods=method, checks="fidelity")
    ((name, low, high),) = result.explanations["AnchorTabular"].conditions[0]
    assert (name, low, high) == ("x0", pytest.approx(threshold), np.inf)
    assert result.verdicts.verdict[0] == "pass"


def test_precomputed_anchors_match_alibi_length_and_coverage():
    explainer = explainers.AnchorTabular(MODEL.predict, ["x0", "x1", "x2"], seed=0).fit(X)
    results = [explainer.explain(row) for row in X[:3]]
    explanation = xaudit.explain(MODEL, X[:3], results, background=X)
    assert explanation.values.sum(axis=1).tolist() == [len(result.anchor) for result in results]
    coverage = xaudit.measure("rule_coverage", explanation, MODEL, background=X)
    np.testing.assert_allclose(coverage, [result.coverage for result in results], atol=0.03)


def test_anchors_method_handles_string_columns_and_missing_values():
    table = make_mixed_table()[0]

    def predict(batch):
        return np.eye(2)[((batch.colour == "red") & batch.town.isna()).astype(int)]

    inputs = table[predict(table)[:, 1] == 1][:2]
    explanation = xaudit.explain(predict, inputs, "anchors", background=table)
    assert set(explanation.rules[0].split(" and ")) == {"colour = red", "town = missing"}
    assert (xaudit.measure("rule_precision", explanation, predict, background=table) == 1).all()


def test_audit_ranks_builtin_search_above_dice_and_alibi_on_german_credit():
    pytest.importorskip("dice_ml")
    table = load_real_data("german_credit.csv")
    labels = table.pop("credit_risk")
    model = make_encoding_pipeline(LogisticRegression(max_iter=500)).fit(table, labels)
    constraints = {"immutable": ["age", "personal_status_sex", "foreign_worker"]}
    methods = [xaudit.method(name, **constraints) for name in ("counterfactual", "dice")]
    methods.append(xaudit.method("alibi", settings=FAST_SETTINGS["proto"], **constraints))
    inputs = table[model.predict(table) == "bad"][:6]
    result = xaudit.audit(model, inputs, background=table, methods=methods, checks="fidelity")
    assert "not_run" not in set(result.verdicts.verdict)
    assert result.ranking.method[0] == "counterfactual"
    for explanation in result.explanations.values():
        assert explanation.found.any()
        assert " → " in repr(explanation)
        predictions = model.predict(pd.concat(explanation.counterfactuals))
        assert set(predictions[explanation.summary.valid]) == {"good"}


class TestGraphMode:
    """Tests that must run last, because disable_v2_behavior affects the whole process."""

    @pytest.fixture(autouse=True)
    def enable_graph_mode(self):
        tf.compat.v1.disable_v2_behavior()
        tf.keras.backend.clear_session()

    def test_wrapped_counterfactual_matches_alibi(self):
        options = {"target_proba": 0.7, "tol": 0.15, **FAST_SETTINGS["wachter"]}
        explainer = explainers.Counterfactual(MODEL.predict_proba, (1, 3), **options)
        assert_matches_alibi(explainer, lambda result: result.cf["X"])

    def test_wrapped_counterfactual_proto_matches_alibi(self):
        options = {"use_kdtree": True, "theta": 10.0, **FAST_SETTINGS["proto"]}
        explainer = explainers.CounterfactualProto(MODEL.predict_proba, (1, 3), **options).fit(X)
        assert_matches_alibi(explainer, lambda result: result.cf["X"])

    def test_wrapped_cem_matches_alibi_and_rejects_pertinent_positives(self):
        def build_cem(model, mode):
            options = {"no_info_val": 0.0, **FAST_SETTINGS["cem"]}
            return explainers.CEM(model.predict_proba, mode, (1, 3), **options)

        assert_matches_alibi(build_cem(MODEL, "PN"), lambda result: result.PN)
        with pytest.raises(xaudit.InputError, match="pertinent positive"):
            xaudit.explain(MODEL, X, xaudit.wrap(lambda model: build_cem(model, "PP")))
