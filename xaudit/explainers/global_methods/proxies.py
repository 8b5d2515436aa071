"""Interpretable models fitted to the model's outputs on the background."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.data.background_factory import build_background
from xaudit.data.table.codec import TableCodec
from xaudit.errors import InputError
from xaudit.explainers.registry import register_explainer
from xaudit.explainers.sampling import DEFAULT_TOLERANCE, average_over_background
from xaudit.explainers.shapley.model_sampling import build_permutation_sampler
from xaudit.interpretable.training_set import TrainingSet
from xaudit.models.base import DerivedAdapter, PreprocessingSplit
from xaudit.random_state import create_rng, derive_seed
from xaudit.results.global_explanations import Metamodel, Proxy
from xaudit.surrogates.base import MAX_ROWS, InterpretableModel
from xaudit.surrogates.families import FAMILIES, Family, resolve_family
from xaudit.surrogates.performance import compute_r2_per_row, find_held_out_rows
from xaudit.surrogates.terms import Product, TermSum
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer

_MIN_ROWS = 20
_TEST_FRACTION = 0.25
_MAX_SHAPLEY_SAMPLES = 128


@register_explainer("proxy", kinds=("table",), is_external=True)
def explain_proxy(task: ExplanationTask, estimator: Any = None) -> Proxy:
    """Fit `estimator`, a scikit-learn regressor, to the model's outputs."""
    from sklearn.base import is_classifier

    if not hasattr(estimator, "get_params") or is_classifier(estimator):
        raise InputError(
            f"estimator is a {type(estimator).__name__}, but a proxy learns the model's outputs, "
            "which are numbers. Pass estimator= a scikit-learn regressor, or use a built-in proxy "
            "such as 'tree_proxy'."
        )
    return _fit_proxy(task, resolve_family(estimator), 1)[0]


@register_explainer("metamodel", kinds=("table",))
def explain_metamodel(
    task: ExplanationTask, size: int = FAMILIES["formula"].default_size
) -> Metamodel:
    """Fit a formula of at most `size` terms and a constant to the model's outputs."""
    proxy, formula = _fit_proxy(task, FAMILIES["formula"], size)
    assert isinstance(formula, TermSum)
    codec = formula.codec
    factors = [
        tuple(
            (factor.function, factor.format_symbol(codec), float(factor.rate))
            for factor in term.factors
        )
        if isinstance(term, Product)
        else (("identity", f"[{term.format_basis(codec)[0]}]", 1.0),)
        for term in formula.terms
    ]
    return Metamodel(**vars(proxy), factors=((), *factors))


def _register_family_proxy(name: str, family: Family) -> None:
    @register_explainer(f"{name}_proxy", kinds=("table",), is_external=name == "ebm")
    def explain_family_proxy(task: ExplanationTask, size: int = family.default_size) -> Proxy:
        """Fit an interpretable model of complexity `size` to the model's outputs."""
        return _fit_proxy(task, family, size)[0]


for _name, _family in FAMILIES.items():
    if _family.has_proxy:
        _register_family_proxy(_name, _family)


def _fit_proxy(
    task: ExplanationTask, family: Family, complexity: int
) -> tuple[Proxy, InterpretableModel]:
    """Fit and test a surrogate on the background, and explain the rows by its Shapley values."""
    check_integer("size", complexity)
    model = task.model
    codec = task.codec
    assert isinstance(codec, TableCodec)
    if len(task.background) < _MIN_ROWS:
        raise InputError(
            f"background has {len(task.background)} rows, but a proxy is fitted to it and needs "
            f"{_MIN_ROWS} rows or more. Pass background=, usually the training rows."
        )
    # The split is the same under every seed, or it alone would make a proxy look unstable.
    row_indices = create_rng(0, "proxy").permutation(len(task.background))[:MAX_ROWS]
    inputs = task.background.inputs[row_indices]
    outputs = model.predict(inputs)
    test, train = np.split(np.arange(len(inputs)), [int(len(inputs) * _TEST_FRACTION)])
    class_labels = task.output_spec.class_labels
    seed = derive_seed(task.seed, "proxy")
    training_set = TrainingSet(codec, inputs[train], outputs[train], class_labels, False, seed)
    surrogate = family.fit(training_set, complexity)

    predictions = surrogate.predict(inputs[test])
    agreement = np.nan
    if task.output_spec.task == "multilabel":
        threshold = 0.5 if task.output_spec.is_probability else 0
        label_mask = model.predict_label_mask(inputs[test], outputs[test])
        agreement = ((predictions > threshold) == label_mask).all(axis=1).mean()
    elif not task.output_spec.is_regression:
        class_indices = model.predict_class_indices(inputs[test], outputs[test])
        agreement = (model.classify_outputs(predictions) == class_indices).mean()

    surrogate_task = replace(
        task,
        model=_SurrogateAdapter(surrogate, model),
        optional_background=build_background(codec, inputs),
    )
    shapley = average_over_background(
        surrogate_task, build_permutation_sampler, DEFAULT_TOLERANCE, _MAX_SHAPLEY_SAMPLES
    )
    used_features = task.feature_mask.feature_ids[list(surrogate.column_indices)]
    is_used = np.isin(np.arange(task.feature_count), used_features)
    assert shapley.error is not None
    proxy = Proxy(
        **vars(replace(shapley, values=shapley.values * is_used, error=shapley.error * is_used)),
        rules=surrogate.build_rule_table(class_labels),
        reading=surrogate.instructions,
        rule_count=surrogate.rule_count,
        feature_count=surrogate.count_features(codec),
        r2=float(compute_r2_per_row(predictions, outputs[test], outputs[test]).mean()),
        agreement=float(agreement),
        outputs=surrogate_task.outputs,
        is_held_out=find_held_out_rows(task.inputs, inputs[train]),
    )
    return proxy, surrogate


class _SurrogateAdapter(DerivedAdapter):
    """Predicts with a fitted `InterpretableModel`, which takes encoded inputs."""

    def call_model(self, inputs: FloatArray) -> FloatArray:
        return self.user_model.predict(inputs)

    @cached_property
    def preprocessing_split(self) -> PreprocessingSplit:
        """A split that makes unused columns constant, so that removal orders skip them."""
        first_row = self.config.probe_inputs[0]
        is_used = np.isin(np.arange(len(first_row)), list(self.user_model.column_indices))
        return PreprocessingSplit(
            lambda inputs: np.where(is_used, inputs, first_row), self.call_model
        )
