"""A function as `target=`: dense, tuple and dict outputs, in explanations, audits and files."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import xaudit

torch = pytest.importorskip("torch")
nn = torch.nn

WEIGHTS = np.array([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0]])
X = np.random.default_rng(0).normal(size=(40, 3))


class TwoHeads(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.head = nn.Linear(3, 2, bias=False)
        self.head.weight.data = torch.tensor(WEIGHTS).float()
        self.container = container

    def forward(self, inputs):
        outputs = {"logits": inputs, "extra": self.head(inputs)}
        return outputs if self.container is dict else tuple(outputs.values())


def build_segmenter(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        net = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))
        return net.eval(), torch.randn(32, 1, 6, 6)


def score_region(logits):
    return logits[:, 2, :2, :2].sum((1, 2))


@pytest.mark.parametrize("method", ["shap", "integrated_gradients", "deeplift", "gradient_x_input"])
@pytest.mark.parametrize(("container", "key"), [(dict, "extra"), (tuple, 1)])
def test_item_of_tuple_or_dict_output_has_closed_form_values(container, key, method):
    explanation = xaudit.explain(
        TwoHeads(container),
        X[:3],
        method,
        background=np.zeros((1, 3)),
        target=lambda outputs: outputs[key][:, 0] - outputs[key][:, 1],
    )
    np.testing.assert_allclose(explanation.values, X[:3] * (WEIGHTS[0] - WEIGHTS[1]), atol=1e-4)
    assert (explanation.task, explanation.target) == ("regression", None)


def test_function_model_passes_its_own_return_value_to_the_target():
    explanation = xaudit.explain(
        lambda rows: {"scores": rows @ WEIGHTS.T}, X, target=lambda y: y["scores"][:, 1]
    )
    np.testing.assert_allclose(explanation.values, (X - X.mean(axis=0)) * WEIGHTS[1], atol=1e-9)


def test_score_that_ends_in_a_sigmoid_is_not_read_as_a_classifier():
    explanation = xaudit.explain(TwoHeads(tuple), X, target=lambda y: y[1][:, 0].sigmoid())
    np.testing.assert_allclose(explanation.prediction, 1 / (1 + np.exp(-X @ WEIGHTS[0])), atol=1e-6)


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift", "shap"])
def test_region_of_segmentation_depends_on_its_receptive_field_only(method):
    net, images = build_segmenter()
    zeros = torch.zeros_like(images[:1])
    explanation = xaudit.explain(net, images[:2], method, background=zeros, target=score_region)
    change = (score_region(net(images[:2])) - score_region(net(zeros))).detach()
    np.testing.assert_allclose(explanation.flat.sum(axis=1), change, atol=0.01)
    np.testing.assert_allclose(explanation.values[:, 3:], 0, atol=1e-5)
    np.testing.assert_allclose(explanation.values[:, :, 3:], 0, atol=1e-5)


def test_gradcam_takes_the_layer_names_of_the_original_module():
    net, images = build_segmenter()
    explanation = xaudit.explain(net, images[:2], "gradcam", target=score_region, layer="1")
    activations = net[:2](images[:2])
    weights = net[2].weight[2].reshape(1, 4, 1, 1)
    expected = (activations * weights).sum(1).relu().detach()
    assert np.corrcoef(explanation.flat.ravel(), expected.ravel())[0, 1] > 0.999


def test_wrapped_captum_explains_the_score():
    attr = pytest.importorskip("captum.attr")
    net, images = build_segmenter()
    wrapped, builtin = (
        xaudit.explain(net, images[:2], method, target=score_region).values
        for method in (xaudit.wrap(attr.InputXGradient), "gradient_x_input")
    )
    np.testing.assert_allclose(wrapped, builtin, atol=1e-6)


def test_audit_separates_methods_and_survives_saving(tmp_path):
    net, images = build_segmenter()
    result = xaudit.audit(
        net,
        images,
        methods={"deeplift": "deeplift", "input": lambda _model, rows, _target: rows[:, 0]},
        target=score_region,
        fit=[build_segmenter(seed)[0] for seed in range(1, 11)],
        out=tmp_path,
    )
    verdicts = result.verdicts.set_index(["method", "check"]).verdict
    for check in ("fidelity", "model_randomization", "data_randomization"):
        assert (verdicts["deeplift", check], verdicts["input", check]) == ("pass", "fail")
    loaded = xaudit.load(tmp_path)
    assert loaded.settings["target_function"] == "score_region"
    loaded.to_html(tmp_path / "page.html")
    assert "target function" in (tmp_path / "page.html").read_text()


def test_audit_ignores_dense_labels_and_does_not_retrain():
    masks = np.zeros((len(X), 2, 2))
    result = xaudit.audit(
        TwoHeads(dict),
        X,
        masks,
        train=(X, masks),
        methods=["shap"],
        target=lambda y: y["extra"][:, 0],
    )
    verdicts = result.verdicts.set_index("check")
    assert verdicts.verdict["fidelity"] == "pass"
    assert verdicts.verdict["data_randomization"] == "not_run"
    assert "target is a function" in verdicts.reason["data_randomization"]


def test_resumed_audit_does_not_reuse_the_results_of_another_function(tmp_path):
    for column in (0, 1):
        result = xaudit.audit(
            TwoHeads(tuple),
            X,
            methods=["shap"],
            checks=["fidelity"],
            target=lambda outputs, column=column: outputs[1][:, column],
            out=tmp_path,
        )
        expected = (X - X.mean(axis=0)) * WEIGHTS[column]
        np.testing.assert_allclose(result.explanations["shap"].values, expected, atol=1e-4)


def test_metric_of_loaded_explanation_requires_the_same_function(tmp_path):
    net, images = build_segmenter()
    explanation = xaudit.explain(net, images[:2], "deeplift", target=score_region)
    expected = xaudit.measure("sensitivity_n", explanation, net, background=images)
    explanation.save(tmp_path)
    arguments = ("sensitivity_n", xaudit.load(tmp_path), net)
    actual = xaudit.measure(*arguments, background=images, target=score_region)
    np.testing.assert_array_equal(actual, expected)
    with pytest.raises(xaudit.InputError, match="'score_region', which isn't saved"):
        xaudit.measure(*arguments, background=images)
    with pytest.raises(xaudit.InputError, match="scores of target differ"):
        xaudit.measure(*arguments, background=images, target=lambda logits: logits[:, 0, 0, 0])


def test_precomputed_explanation_of_another_function_is_refused():
    explanation = xaudit.explain(TwoHeads(dict), X, target=lambda y: y["extra"][:, 0])
    for target in (None, lambda y: y["extra"][:, 1]):
        with pytest.raises(xaudit.InputError, match="scores of target differ"):
            xaudit.explain(TwoHeads(dict), X, explanation, target=target)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda y: y[:, 2], r"returned a Tensor of shape \(4, 6, 6\) for 4 rows"),
        (lambda y: y.sum(), r"returned a Tensor of shape \(\) for 4 rows"),
        (lambda y: y.sum().item(), "returned a float"),
        (lambda y: y[:, 7, 0, 0], r"raised IndexError.*shape \(4, 3, 6, 6\)"),
        (lambda y: y[:, 0, 0, 0] - y[:, 0, 0, 0].mean(), "must depend on that row alone"),
    ],
)
def test_invalid_function_gets_an_error_that_names_the_cause(target, message):
    net, images = build_segmenter()
    with pytest.raises(xaudit.InputError, match=message):
        xaudit.explain(net, images[:4, 0], "gradient", target=target)


def test_output_scale_is_refused_with_a_function():
    with pytest.raises(xaudit.InputError, match="output is 'probability', but target is a"):
        xaudit.explain(TwoHeads(tuple), X, target=lambda y: y[1][:, 0], output="probability")


def test_estimator_is_refused_but_its_method_is_explained():
    model = LogisticRegression().fit(X, X[:, 0] > 0)
    with pytest.raises(xaudit.InputError, match=r"such as model\.predict_proba"):
        xaudit.explain(model, X, target=lambda y: y[:, 1])
    explanation = xaudit.explain(model.predict_proba, X, target=lambda y: np.log(y[:, 1] / y[:, 0]))
    np.testing.assert_allclose(explanation.values, (X - X.mean(axis=0)) * model.coef_, atol=1e-6)


@pytest.mark.parametrize("is_image", [False, True])
def test_function_that_indexes_batch_by_row_labels_is_refused(is_image):
    model, inputs = build_segmenter() if is_image else (TwoHeads(tuple), X)
    labels = (torch.arange(len(inputs)) % 3 == 2).long()

    def score_label(outputs):
        scores = outputs.mean((2, 3)) if is_image else outputs[1]
        return scores[torch.arange(len(scores)), labels[: len(scores)]]

    with pytest.raises(xaudit.InputError, match=r"treat all rows alike|must not mix rows"):
        xaudit.explain(model, inputs, "gradient", target=score_label)


@pytest.mark.parametrize("row_index", range(4))
def test_function_that_selects_class_by_first_row_is_refused(row_index):
    def score_first_class(outputs):
        return outputs[1][:, outputs[1][0].argmax()]

    with pytest.raises(xaudit.InputError, match=r"treat all rows alike|must not mix rows"):
        xaudit.explain(TwoHeads(tuple), X[[row_index]], background=X, target=score_first_class)


def test_lrp_names_operation_of_function_that_has_no_rule():
    with pytest.raises(xaudit.InputError, match=r"^LRP has no rule for the operation 'logsumexp'"):
        xaudit.explain(TwoHeads(tuple), X, "lrp", target=lambda outputs: outputs[1].logsumexp(1))


@pytest.mark.parametrize("method", ["gradient", "lrp"])
def test_partly_detached_function_is_refused(method):
    model = nn.Sequential(TwoHeads(tuple).head)
    with pytest.raises(xaudit.InputError, match="under detach"):
        xaudit.explain(model, X, method, target=lambda y: y[:, 0] + y[:, 1].detach())
