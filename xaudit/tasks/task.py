"""One resolved explanation request."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.background import Background, Baselines
from xaudit.data.codec import InputCodec
from xaudit.data.composite.codec import CompositeCodec
from xaudit.data.feature_mask import FeatureMask
from xaudit.data.grid.codec import GridCodec
from xaudit.data.text.prompt_codec import PromptCodec
from xaudit.errors import InputError
from xaudit.execution.threads import RemoteMap
from xaudit.games.input import InputGame
from xaudit.games.selection import select_game_class
from xaudit.models.base import ModelAdapter
from xaudit.models.decision_threshold import DECISION_THRESHOLD_SETTING
from xaudit.models.output_spec import OutputSpec
from xaudit.models.probe_calls import estimate_rounding
from xaudit.models.target import OutputIndexTarget, Target
from xaudit.models.target_function import TARGET_FUNCTION_SETTING, get_name
from xaudit.results.explanation import Explanation, Meaning

_SCORE_TOLERANCE = 1e-3  # of the largest score; devices round differently


@dataclass(frozen=True, eq=False)
class ExplanationTask:
    """A model, the rows and targets to explain, their features, and a background.

    Attributes:
        model: The model's adapter.
        inputs: Encoded rows, of shape (row_count, *input_shape).
        target: The score to explain in each row.
        feature_mask: The features to attribute to.
        optional_background: The reference rows, if there are any; see `background`.
        seed: The seed of all random draws.
        has_explicit_target: Whether the user chose the target.
        runner_up_indices: Each row's highest output other than its target, under the original
            model and inputs; shape (row_count,).
        origin: Each row's index in X, and the row count of X. None for rows that aren't from X.
        relative_tolerance: A relative error that suffices here, if above the method's tolerance.
        is_black_box: Whether games call the model even if its trees can be evaluated without it.
    """

    model: ModelAdapter
    inputs: FloatArray
    target: Target
    feature_mask: FeatureMask
    optional_background: Background | None
    seed: int
    has_explicit_target: bool = False
    runner_up_indices: IntArray | None = None
    origin: tuple[IntArray, int] | None = None
    relative_tolerance: float = 0
    is_black_box: bool = False

    @property
    def codec(self) -> InputCodec:
        """The converter between `inputs` and the user's form."""
        return self.model.codec

    @property
    def output_spec(self) -> OutputSpec:
        """The meaning of the model's outputs."""
        return self.model.output_spec

    @property
    def target_settings(self) -> dict[str, Any]:
        """The entries that record a decision threshold or a target function in a result."""
        config = self.model.config
        if config.target_function is not None:
            return {TARGET_FUNCTION_SETTING: get_name(config.target_function)}
        threshold = config.decision_threshold
        return {} if threshold is None else {DECISION_THRESHOLD_SETTING: threshold}

    @property
    def feature_names(self) -> tuple[Any, ...]:
        """The feature names, in the model's order."""
        return self.feature_mask.names

    @property
    def feature_count(self) -> int:
        """The number of features; where rows differ, the largest."""
        return self.feature_mask.feature_count

    @property
    def lengths(self) -> IntArray | None:
        """Each row's feature count, where rows differ."""
        return self.feature_mask.lengths

    @property
    def ungrouped_grid(self) -> GridCodec | None:
        """The codec, if the features are single pixels or time steps."""
        codec = self.codec
        if isinstance(codec, GridCodec) and self.feature_count == codec.position_ids.size:
            return None if self.feature_mask.is_per_row else codec
        return None

    @property
    def tiled_inputs(self) -> FeatureMask | None:
        """For several inputs with single pixels among their features, the mask that tiles those."""
        codec = self.codec
        if not isinstance(codec, CompositeCodec) or self.feature_mask.is_per_row:
            return None
        if codec.region_mask.is_identity:
            return None
        row_mask = self.feature_mask.group_per_row(codec.region_mask.feature_ids[None])
        return row_mask.select_rows(np.zeros(len(self.inputs), dtype=int))

    @property
    def background(self) -> Background:
        """The reference rows. Raises an `InputError` if there are none."""
        if self.optional_background is None:
            raise InputError(
                "This needs rows to compare with, but background is None. Pass background=, "
                "usually the training rows."
            )
        return self.optional_background

    @property
    def output_indices(self) -> IntArray:
        """Each row's output column, of shape (row_count,)."""
        return self.target.output_indices

    @property
    def target_labels(self) -> np.ndarray | None:
        """Each row's class label, output index or continuation; None for one output."""
        if isinstance(self.codec, PromptCodec):
            continuations = self.codec.get_continuations(self.inputs)
            return np.array([continuation.text for continuation in continuations], dtype=object)
        if not len(self.output_spec.model_classes):
            return None
        return self.output_spec.get_labels(self.output_indices)

    @cached_property
    def outputs(self) -> FloatArray:
        """The model's outputs, of shape (row_count, output_count)."""
        return self.model.predict(self.inputs)

    @property
    def prediction(self) -> FloatArray:
        """Each row's target score, of shape (row_count,)."""
        return self.target.compute_scores(self.outputs)

    @property
    def mean_background_score(self) -> FloatArray:
        """The background's mean output for each row's target and fixed inputs: (row_count,)."""
        if self.codec.is_fixed is not None:
            empty = np.zeros((1, self.feature_count), dtype=bool)
            return self.build_game(self.background.inputs).average_over_baselines(empty)[:, 0]
        return self.model.predict_background(self.background).mean(axis=0)[self.output_indices]

    def predict_scores(self, inputs: FloatArray) -> FloatArray:
        """Return the (row_count,) target scores at one other input, or at one for each row."""
        outputs = np.broadcast_to(self.model.predict(inputs), self.outputs.shape)
        return self.target.compute_scores(outputs)

    def build_game(
        self, baselines: Baselines | FloatArray, remote_map: RemoteMap | None = None
    ) -> InputGame:
        """Build the game over this task's features.

        Args:
            baselines: Replacement values with each row's draws, or an array of shape
                (baseline_count, *input_shape) that every row meets in full.
            remote_map: Evaluates the game in other processes, if given.

        Returns:
            The game, on the model's device where possible.
        """
        if not isinstance(baselines, Baselines):
            shape = (len(self.inputs), len(baselines))
            baselines = Baselines(baselines, np.broadcast_to(np.arange(len(baselines)), shape))
        game_class = select_game_class(self.model, self.inputs, baselines, self.is_black_box)
        return game_class(
            self.model, self.inputs, self.target, baselines, self.feature_mask, remote_map
        )

    def build_background_game(self, background_indices: IntArray, scheme: str) -> InputGame:
        """Build the game in which every row's draws are these (draw_count,) background rows."""
        baselines = self.background.select_baselines(background_indices[None], scheme)
        shape = (len(self.inputs), len(background_indices))
        return self.build_game(
            replace(baselines, indices=np.broadcast_to(baselines.indices, shape))
        )

    def select_rows(self, row_indices: IntArray | slice, **changes: Any) -> ExplanationTask:
        """Return the task of these rows, with `changes` to its other fields.

        Outputs that are already computed carry over, unless the model changes.
        """
        fields: dict[str, Any] = {
            "inputs": self.inputs[row_indices],
            "target": self.target.select_rows(row_indices),
            "feature_mask": self.feature_mask.select_rows(row_indices),
        }
        if self.runner_up_indices is not None:
            fields["runner_up_indices"] = self.runner_up_indices[row_indices]
        if self.origin is not None:
            fields["origin"] = (self.origin[0][row_indices], self.origin[1])
        task = replace(self, **fields | changes)
        if "outputs" in self.__dict__ and task.model is self.model:
            return task.with_inputs(task.inputs, self.outputs[row_indices])
        return task

    def with_inputs(self, inputs: FloatArray, outputs: FloatArray) -> ExplanationTask:
        """Return the task with the same targets and features at inputs of known outputs."""
        task = replace(self, inputs=inputs)
        task.__dict__["outputs"] = outputs  # initializes the cached property
        return task

    def with_new_inputs(
        self, inputs: FloatArray, output_indices: IntArray | int | None = None
    ) -> ExplanationTask:
        """Return the task for rows that aren't from X; see `with_target` for `output_indices`."""
        feature_mask = self.codec.build_feature_mask(inputs)
        task = replace(self, inputs=inputs, feature_mask=feature_mask, origin=None)
        return task.with_target(output_indices)

    def with_target(self, output_indices: IntArray | int | None) -> ExplanationTask:
        """Return the task for one output column, one per row, or for None the predicted classes."""
        outputs = self.outputs
        if output_indices is None:
            indices = self.model.predict_default_targets(self.inputs, outputs)
        else:
            indices = np.full(len(outputs), output_indices)
            assert indices.dtype.kind == "i", "expected output indices, not class labels"
        is_target = np.arange(outputs.shape[1]) == indices[:, None]
        task = replace(
            self,
            target=OutputIndexTarget(indices),
            has_explicit_target=output_indices is not None,
            runner_up_indices=np.where(is_target, -np.inf, outputs).argmax(axis=1),
        )
        return task.with_inputs(self.inputs, outputs)

    def build_explanation(
        self,
        values: FloatArray,
        meaning: Meaning = "contribution",
        *,
        base_values: FloatArray | None = None,
        error: FloatArray | float | None = None,
        reference: object = None,
        settings: Mapping[str, Any] | None = None,
    ) -> Explanation:
        """Build the explanation of this task.

        Args:
            values: Shape (row_count, feature_count). Values per base feature are summed to regions.
            meaning: "contribution", "sensitivity" or "importance".
            base_values: The score at the reference, of shape (row_count,).
            error: Standard errors that broadcast to `values`; 0 if exact, None if unknown.
            reference: What the rows were compared with; stored as text.
            settings: Options that the method resolved.

        Returns:
            The explanation, without its `data` and `prediction`.
        """
        feature_mask = self.feature_mask
        row_count = len(self.inputs)
        shape = (row_count, *feature_mask.shape)
        if feature_mask.has_regions:
            values = feature_mask.aggregate_base(values.reshape(row_count, -1))
            if isinstance(error, np.ndarray) and error.shape[-1] > 1:
                error = np.sqrt(feature_mask.aggregate_base(error**2))
        if self.lengths is not None:
            values = np.where(np.arange(self.feature_count) < self.lengths[:, None], values, 0)
        return Explanation(
            values=values.reshape(shape),
            feature_names=self.feature_names,
            meaning=meaning,
            target=self.target_labels,
            output=self.output_spec.scale,
            base_values=base_values,
            error=None if error is None else np.broadcast_to(error, values.shape).reshape(shape),
            reference=None if reference is None else str(reference),
            seed=self.seed,
            settings=settings or {},
            data_kind=self.codec.kind,
            lengths=self.lengths,
            layout=self.codec.layout,
        )

    def check_same_scores(self, explanation: Explanation) -> None:
        """Raise an `InputError` if the explanation records other scores than this task's."""
        expected = explanation.prediction
        if expected is None:
            return
        rounding_error = estimate_rounding(self.model, expected)
        difference = np.abs(self.prediction - expected).max()
        if difference > _SCORE_TOLERANCE * np.abs(expected).max() + rounding_error:
            raise InputError(
                f"The scores of target differ by up to {difference:.3g} from "
                "explanation.prediction, but must equal it. Pass the model that was explained, "
                "with the same function as target=."
            )

    def check_same_rows(self, explanation: Explanation) -> None:
        """Raise an `InputError` unless the explanation has this task's row count and data."""
        if len(explanation) != len(self.inputs):
            raise InputError(
                f"explanation has {len(explanation)} rows, but X has {len(self.inputs)}. "
                "Pass one row per row of X."
            )
        if isinstance(self.codec, PromptCodec) and explanation.target is not None:
            is_other = explanation.target != self.target_labels
            if is_other.any():
                raise InputError(
                    f"The explanation is of another continuation in row {is_other.argmax()}, so "
                    "it can't be compared. Pass target=explanation."
                )
        if explanation.data is None:
            return
        actual = self.codec.encode(explanation.data, "The explanation's data")
        expected = self.codec.encode(self.codec.decode(self.inputs))  # rounded as a method got them
        if actual.shape != expected.shape:
            difference = f"encodes to shape {actual.shape}, but X to {expected.shape}"
        elif not (is_close := np.isclose(actual, expected, atol=0, equal_nan=True)).all():
            difference = f"first differs from X in row {np.argwhere(~is_close)[0, 0]}"
        else:
            return
        raise InputError(f"The explanation is of other rows than X: its data {difference}.")
