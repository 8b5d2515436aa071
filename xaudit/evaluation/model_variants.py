"""Retrained and randomized versions of the audited model. They depend on no audited row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xaudit.errors import NotApplicableError
from xaudit.evaluation.memoization import memoize
from xaudit.execution.executor import Executor
from xaudit.formatting import format_list
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Randomizable
from xaudit.models.reproduction import describe_refit_mismatch
from xaudit.models.retraining import LabeledInputs, Retrainer
from xaudit.random_state import derive_seed

FIRST_PERMUTATION_COUNT = 4  # these are trained first, and may already decide a check

_MAX_STAGES = 6


@dataclass(eq=False)
class ModelVariants:
    """Build each variant of a model on first use, once for all methods and row blocks.

    Attributes:
        model: The audited model.
        retrainer: The training data and procedure; None without `train=`.
        permutation_count: Number of models to train on permuted labels.
        seed: The task's seed.
        executor: Runs the fits.
        refit_mismatch: Why retraining gives another model, once that was found.
    """

    model: ModelAdapter
    retrainer: Retrainer | None
    permutation_count: int
    seed: int
    executor: Executor = field(repr=False)
    is_shared: bool = True  # by all methods, so that building a variant pauses the time limit
    refit_mismatch: str | None = field(default=None, init=False)
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def require_retrainer(self) -> Retrainer:
        """Return the retrainer, or raise `NotApplicableError` without training data."""
        if self.retrainer is None:
            raise NotApplicableError(
                "This retrains the model, but no training data was given. "
                "Pass train=(X_train, y_train)."
            )
        return self.retrainer

    def fit_models(self, training_sets: Sequence[LabeledInputs], seed: int) -> list[ModelAdapter]:
        """Fit one model to each training set, after checking that retraining is faithful."""
        self._check_reproduction()
        return self._fit_unchecked(training_sets, seed)

    @memoize
    def _check_reproduction(self) -> None:
        """Raise `NotApplicableError` unless a refit on the true labels is near the model."""
        retrainer = self.require_retrainer()
        retrainer.check_can_train()
        self.refit_mismatch = describe_refit_mismatch(retrainer, self._fit_unchecked, self.seed)
        if self.refit_mismatch is not None:
            raise NotApplicableError(self.refit_mismatch)

    def _fit_unchecked(
        self, training_sets: Sequence[LabeledInputs], seed: int
    ) -> list[ModelAdapter]:
        return self.require_retrainer().fit_models(training_sets, seed, self.executor.remote_map)

    def get_permuted_label_models(
        self, count: int | None = None
    ) -> list[tuple[ModelAdapter, np.ndarray | None]]:
        """Return the models trained on permuted labels.

        Args:
            count: `FIRST_PERMUTATION_COUNT` to train only that many; None for all.

        Returns:
            Pairs of a model and its training labels, which are None if the user trained it.
        """
        retrainer = self.require_retrainer()
        if retrainer.pretrained_models:
            return [(model, None) for model in retrainer.pretrained_models]
        count = count or self.permutation_count
        first_models = self._fit_permuted(0, min(count, FIRST_PERMUTATION_COUNT))
        if count <= FIRST_PERMUTATION_COUNT:
            return first_models
        return first_models + self._fit_permuted(FIRST_PERMUTATION_COUNT, count)

    @memoize
    def _fit_permuted(self, start: int, stop: int) -> list[tuple[ModelAdapter, np.ndarray | None]]:
        self._check_reproduction()
        retrainer = self.require_retrainer()
        training_sets = retrainer.permute_labels(stop, self.seed)[start:]
        models = retrainer.fit_models(training_sets, self.seed, self.executor.remote_map, start)
        probe_inputs = self.model.config.probe_inputs
        outputs = self.model.predict(probe_inputs)
        is_constant = not np.ptp(outputs, axis=0).any()
        if not is_constant and all(
            np.array_equal(model.predict(probe_inputs), outputs) for model in models
        ):
            raise NotApplicableError(
                "Training on permuted labels left the model as it was. Pass a fit= that trains it."
            )
        permuted_labels = [training_set.labels for training_set in training_sets]
        return list(zip(models, permuted_labels, strict=True))

    def redraw(self, index: int) -> ModelVariants:
        """Return the variants of an independent seed. They aren't retained, to bound memory."""
        return replace(self, seed=derive_seed(self.seed, "redraw", index))

    @memoize
    def get_randomized_models(self, cascade: bool) -> dict[str, list[ModelAdapter]]:
        """Return an antithetic pair of randomized models for each stage, from the output down.

        A single draw correlates with the trained model by chance; over the pair, that cancels.

        Args:
            cascade: Whether a stage also randomizes all layers above its own.

        Returns:
            The pair of each stage, keyed by the name of its lowest randomized layer.
        """
        randomizable = self.model.require(Randomizable)
        layer_names = randomizable.get_layer_names()
        depths = np.arange(1, len(layer_names) + 1)
        if cascade and len(layer_names) > _MAX_STAGES:
            depths = np.unique(np.geomspace(1, len(layer_names), _MAX_STAGES).round().astype(int))
        seed = derive_seed(self.seed, "randomize")
        stages = {}
        for depth in depths:
            layers = layer_names[0 if cascade else depth - 1 : depth]
            stages[layers[-1]] = [
                self.model.adapt_clone(randomizable.randomize_layers(layers, seed, antithetic))
                for antithetic in (False, True)
            ]
        probe_inputs = self.model.config.probe_inputs
        outputs = self.model.predict(probe_inputs)
        if np.ptp(outputs, axis=0).any() and all(
            np.allclose(model.predict(probe_inputs), outputs, rtol=1e-12, atol=0)
            for pair in stages.values()
            for model in pair
        ):
            raise NotApplicableError(
                f"Randomizing the parameters that xaudit can reach ({format_list(layer_names)}) "
                "left the model's outputs unchanged."
            )
        return stages
