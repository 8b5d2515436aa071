"""Selection of the reader of a model's own explanation."""

from collections.abc import Callable
from functools import partial
from typing import Any

from xaudit.arrays import FloatArray, iter_slices
from xaudit.errors import InputError
from xaudit.explainers.baselines import is_torch_adapter
from xaudit.explainers.intrinsic.additive import read_ebm_terms, read_linear_terms
from xaudit.explainers.intrinsic.protocol import METHOD_NAME, read_explanation
from xaudit.explainers.registry import register_explainer
from xaudit.models.base import ModelAdapter
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask


@register_explainer(
    "intrinsic", kinds=("table",), is_external=True, calls_user_code=True, determines_scale=True
)
def explain_intrinsic(task: ExplanationTask) -> Explanation:
    """Read the model's own explanation. `docs/interpretable.md` describes the protocol.

    Args:
        task: The rows to explain, with a model that has `explain_predictions`, a linear model or
            an Explainable Boosting Machine; alone or as a pipeline's last step.

    Returns:
        The values for each row's target, on the scale on which the model explains itself.
    """
    read_batch = _select_reader(task.model)
    batch_size = task.model.get_batch_size(task.inputs[0].nbytes * task.output_spec.output_count)
    batches = map(task.select_rows, iter_slices(len(task.inputs), batch_size))
    explanations = list(map(read_batch, batches))
    return type(explanations[0]).concatenate(explanations)


def _select_reader(model: ModelAdapter) -> Callable[[ExplanationTask], Explanation]:
    """Return the function from a batch of the model's rows to their explanation."""
    if model.config.target_function is not None:
        raise InputError(
            "'intrinsic' reads a model's explanation of its own outputs, but target is a function. "
            "Pass a class or an output index as target=, or use 'shap'."
        )
    if hasattr(model.user_model, METHOD_NAME):
        return partial(read_explanation, partial(_call_explain_predictions, model), None)
    name = type(model.user_model).__name__
    if hasattr(model, "steps"):
        from xaudit.models.estimators.final_estimator import FinalEstimator
        from xaudit.models.estimators.libraries import is_ebm

        final = FinalEstimator.from_model(model, "'intrinsic'")
        estimator = final.estimator
        name = type(estimator).__name__
        if hasattr(estimator, METHOD_NAME):
            return partial(
                read_explanation,
                lambda inputs: estimator.explain_predictions(final.transform_inputs(inputs)),
                final,
            )
        if is_ebm(estimator):
            return partial(read_ebm_terms, final)
        if hasattr(estimator, "coef_"):
            return partial(read_linear_terms, final)
        if hasattr(estimator, "concept_coef_"):
            raise InputError(
                f"'intrinsic' needs values for the columns of X, but a {name} explains its "
                "predictions by concepts, and not how the columns give those. Read its "
                "predict_concepts(X) and concept_coef_, or use 'shap'."
            )
    raise InputError(
        f"'intrinsic' needs a linear estimator, an Explainable Boosting Machine or a model with "
        f"{METHOD_NAME}(X), but model is a {name}, which doesn't explain its predictions. Use "
        "'shap'."
    )


def _call_explain_predictions(model: ModelAdapter, inputs: FloatArray) -> Any:
    """Call the protocol's method with encoded rows in the form that the model predicts from."""
    if not is_torch_adapter(model):
        return model.user_model.explain_predictions(model.codec.decode_for_model(inputs))
    with model.enable_gradients():
        return getattr(model.module, METHOD_NAME)(model.format_input(model.to_tensor(inputs)))
