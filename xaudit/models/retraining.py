"""Training a model again, by its adapter or by the user's `fit` function."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from xaudit.arrays import FloatArray, IntArray, is_tensor
from xaudit.errors import InputError, NotApplicableError
from xaudit.execution.threads import RemoteMap, map_in_threads
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import HeadTrainable, Randomizable, Trainable
from xaudit.models.mutation import detect_change, record_remote_change
from xaudit.models.pretrained import is_torch_module, unpack_model
from xaudit.models.resolution import adapt_replacement
from xaudit.models.target_function import get_original_model
from xaudit.random_state import create_rng, derive_seed, fork_global_rng
from xaudit.validation import accepts_keyword


class LabeledInputs(NamedTuple):
    """Encoded training rows with their labels and, if the user gave any, their weights."""

    inputs: FloatArray
    labels: np.ndarray
    sample_weight: FloatArray | None = None

    def select_labels(self, row_indices: IntArray) -> LabeledInputs:
        """Give each row the label and the weight of the row at its index in `row_indices`."""
        weights = None if self.sample_weight is None else self.sample_weight[row_indices]
        return LabeledInputs(self.inputs, self.labels[row_indices], weights)


@dataclass(frozen=True, eq=False)
class Retrainer:
    """Trains clones of a model on variations of its training set.

    Attributes:
        model: The audited model.
        inputs: Encoded training rows, of shape (row_count, *input_shape).
        labels: Their labels, of shape (row_count,) or (row_count, target_count).
        user_labels: The labels as the user passed them; `fit` receives the same container type.
        fit: The user's function `(X, y, seed) -> model`; None uses the adapter.
        is_head_only: Whether only the last layer is retrained.
        pretrained_models: Models that the user trained on permuted labels. With these there is no
            training set, and no further model can be trained.
        sample_weight: The training rows' weights, of shape (row_count,), if any.
    """

    model: ModelAdapter
    inputs: FloatArray
    labels: np.ndarray
    user_labels: Any
    fit: Callable[..., Any] | None = None
    is_head_only: bool = False
    pretrained_models: tuple[ModelAdapter, ...] = ()
    sample_weight: FloatArray | None = None

    @property
    def training_set(self) -> LabeledInputs:
        """The training rows with their true labels."""
        return LabeledInputs(self.inputs, self.labels, self.sample_weight)

    @property
    def uses_builtin_recipe(self) -> bool:
        """Whether the clones are trained by xaudit's procedure for modules, not the user's."""
        return self.fit is None and is_torch_module(unpack_model(self.model.user_model)[0])

    @property
    def description(self) -> str:
        """How the clones are trained, for an audit's notes."""
        if self.pretrained_models:
            return "the models given, which were trained on permuted labels beforehand"
        if self.is_head_only:
            head_name = self.model.require(Randomizable).get_layer_names()[0]
            return f"only the head, {head_name!r}, trained anew on the frozen rest"
        return "the fit function given" if self.fit else self.model.training_description

    def check_can_train(self) -> None:
        """Raise `NotApplicableError` if there is no training set, or no labels to learn."""
        self.model.output_spec.check_predicts_labels("Retraining the model")
        if self.pretrained_models:
            raise NotApplicableError(
                f"It has to train more models, but got a list of {len(self.pretrained_models)} "
                "trained ones. Pass train=, and a function or nothing for fit=."
            )

    def permute_labels(self, count: int, seed: int) -> list[LabeledInputs]:
        """Return `count` training sets with independently permuted labels.

        A weight moves with its label, since one that balances classes would reveal the true class.
        """
        rngs = (create_rng(seed, "labels", index) for index in range(count))
        return [self.training_set.select_labels(rng.permutation(len(self.labels))) for rng in rngs]

    def sample_bootstrap(self, rng: np.random.Generator) -> LabeledInputs:
        """Resample the training set within each class, so that no class is lost."""
        self.check_can_train()
        is_regression = self.model.output_spec.is_regression
        strata = np.zeros(len(self.inputs)) if is_regression else self.labels
        if strata.ndim == 2:  # each combination of labels is a class
            strata = np.unique(strata, axis=0, return_inverse=True)[1].ravel()
        row_indices = np.arange(len(strata))
        for stratum in np.unique(strata):
            members = np.flatnonzero(strata == stratum)
            row_indices[members] = rng.choice(members, len(members))
        return self.training_set.select_labels(row_indices)._replace(
            inputs=self.inputs[row_indices]
        )

    def fit_models(
        self,
        training_sets: Sequence[LabeledInputs],
        seed: int,
        remote_map: RemoteMap | None,
        first_index: int = 0,
    ) -> list[ModelAdapter]:
        """Train one clone per training set.

        Args:
            training_sets: The rows, labels and weights of each clone.
            seed: The seed from which each clone's seed is derived.
            remote_map: Runs the training in other processes, if given.
            first_index: The index of the first clone, which with `seed` keys its seed.

        Returns:
            The clones' adapters, in the order of `training_sets`.
        """
        self.check_can_train()
        model = self.model
        jobs = [
            (training_set, derive_seed(seed, "fit", index))
            for index, training_set in enumerate(training_sets, first_index)
        ]
        is_thread_safe = self.fit is None and model.trains_in_threads
        # Training a network amplifies the rounding differences of another thread count.
        if remote_map is not None and not is_torch_module(unpack_model(model.user_model)[0]):
            with record_remote_change(model):
                clones = remote_map(self._fit_clone, jobs, is_thread_safe and model.is_thread_safe)
        else:
            with _isolate_training(seed):  # the threads' own save and restore steps interleave
                thread_count = model.thread_count if is_thread_safe else 1
                clones = map_in_threads(lambda job: self._fit_clone(*job), jobs, thread_count)
        if self.fit is None:
            return [model.adapt_clone(clone) for clone in clones]
        return [adapt_replacement(model, clone) for clone in clones]

    def _fit_clone(self, training_set: LabeledInputs, seed: int) -> Any:
        inputs, labels, sample_weight = training_set
        options = {} if sample_weight is None else {"sample_weight": sample_weight.copy()}
        if self.fit is None:
            if self.is_head_only:
                fit_model = self.model.require(HeadTrainable).fit_head
            else:
                fit_model = self.model.require(Trainable).fit_clone
            if options and not accepts_keyword(fit_model, "sample_weight"):
                raise NotApplicableError(
                    f"sample_weight is given, but {fit_model.__qualname__} takes none. Omit it, or "
                    "pass fit=lambda X, y, seed, sample_weight: model."
                )
            with _isolate_training(seed):
                return fit_model(inputs, labels, seed, **options)
        X = self.model.codec.decode(inputs)
        remedy = "fit must build and return a new model."
        with detect_change(self.model, inputs, "The fit function", remedy), _isolate_training(seed):
            clone = self.fit(X, self._decode_labels(labels), seed, **options)
        if clone is None or is_same_model(clone, self.model.user_model):
            returned = "None" if clone is None else "the model being audited"
            raise InputError(f"fit must build and return a new model, but returned {returned}.")
        return clone

    def _decode_labels(self, labels: np.ndarray) -> Any:
        template = self.user_labels
        if labels.size != prod(np.shape(template)):  # the user's labels are one-hot
            labels = np.eye(np.shape(template)[1])[
                self.model.output_spec.get_output_indices(labels)
            ]
        if isinstance(template, pd.DataFrame) and template.shape[1] > 1:
            return pd.DataFrame(labels, columns=template.columns).astype(template.dtypes)
        if is_tensor(template):
            return template.new_tensor(labels).reshape(template.shape)
        if isinstance(template, pd.Series):
            return pd.Series(labels, name=template.name, dtype=template.dtype)
        return labels.reshape(np.shape(template)).copy()


def is_same_model(left: Any, right: Any) -> bool:
    """Return whether two user models are one object, ignoring attached preprocessing."""
    left, right = (get_original_model(unpack_model(model)[0]) for model in (left, right))
    return left is right


def compute_losses(model: ModelAdapter, inputs: FloatArray, labels: np.ndarray) -> FloatArray:
    """Return each row's 0-1 loss, or its squared error over the labels' variance: (row_count,).

    With several targets, it is the mean over them.
    """
    outputs = model.with_label_scale().predict(inputs)
    if model.output_spec.is_regression:
        values = labels.reshape(outputs.shape).astype(float)
        variances = values.var(axis=0)
        return ((outputs - values) ** 2 / np.where(variances, variances, 1)).mean(axis=1)
    if model.output_spec.task == "multilabel":
        return (model.predict_label_mask(inputs, outputs) != labels).mean(axis=1)
    expected_indices = model.output_spec.get_output_indices(labels)
    return (model.predict_native_class_indices(inputs, outputs) != expected_indices).astype(float)


@contextmanager
def _isolate_training(seed: int) -> Iterator[None]:
    from sklearn.exceptions import ConvergenceWarning  # expected on permuted labels

    with (
        fork_global_rng(seed),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        yield
