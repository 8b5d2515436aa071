"""The random samples and model outputs that all methods and metrics share, computed lazily."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from xaudit.arrays import BoolArray, FloatArray, IntArray, iter_slices
from xaudit.data.background import Background, Baselines
from xaudit.data.composite.background import CompositeBackground
from xaudit.data.reference import FIXED_SCHEME, Reference
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.model_variants import ModelVariants
from xaudit.evaluation.row_blocks import RowBlock, split_rows
from xaudit.execution.executor import Executor
from xaudit.games.input import InputGame
from xaudit.models.base import ModelAdapter
from xaudit.models.capabilities import Differentiable
from xaudit.models.retraining import Retrainer
from xaudit.random_state import create_rng, derive_seed
from xaudit.results.explanation import Meaning
from xaudit.tasks.task import ExplanationTask
from xaudit.validation import check_integer, check_positive

DEFAULT_RADIUS = 0.05  # distance to a neighbor, in standard deviations
PERTURBATION_SCHEME = "small moves"
SLOPE_REFERENCE = Reference("small perturbations", PERTURBATION_SCHEME)

_PERTURBATION_RADIUS = 0.1
_POOL_COUNT = 10
_NEIGHBOR_BATCH_SIZE = 8192


@dataclass(eq=False)
class EvaluationContext:
    """The inputs that all explanations of one task are evaluated against.

    Attributes:
        task: The model, rows, targets and background.
        perturbation_count: Number of neighbors of each row.
        permutation_count: Number of models to train on permuted labels.
        radius: Distance to a neighbor, in standard deviations.
        retrainer: The training data and procedure; None without `train=`.
        labels: True labels of shape (row_count,), if known.
        executor: Runs and caches work units, and holds the deadline.
        parent: For a subset of the rows, the context of all rows.
        block_index: For a row block, its index.
        is_row_block: Whether this is one of several row blocks.
        pool_count: Number of pools of rows with independent samples.
        groups: Each row's subgroup, of shape (row_count,), if the user gave any.
        reference: What replaces removed features; None for the background's first scheme.
        is_shared: Whether all methods use it, so that its memoized work pauses the time limit.
    """

    task: ExplanationTask
    perturbation_count: int = 10
    permutation_count: int = 10
    radius: float = DEFAULT_RADIUS
    retrainer: Retrainer | None = None
    labels: np.ndarray | None = None
    executor: Executor = field(default_factory=Executor, repr=False)
    parent: EvaluationContext | None = field(default=None, repr=False)
    block_index: int = 0
    is_row_block: bool = False
    pool_count: int = _POOL_COUNT
    groups: np.ndarray | None = None
    reference: Reference | None = None
    is_shared: bool = True
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        check_integer("perturbations", self.perturbation_count)
        check_integer("permutations", self.permutation_count)
        check_positive("radius", self.radius)

    @property
    def shape(self) -> tuple[int, int]:
        """(row_count, feature_count)."""
        return len(self.task.inputs), self.task.feature_count

    @property
    def data_kind(self) -> str:
        return self.task.codec.kind

    @property
    def predictions(self) -> FloatArray:
        """Each row's target score, shape (row_count,)."""
        return self.task.prediction

    @property
    def cache_key(self) -> object:
        """The values that determine what `cache_on_disk` stores for this context."""
        return self.task, self.reference

    @property
    def root(self) -> EvaluationContext:
        """The context of all rows. Row-independent work is memoized on it."""
        return self.parent or self

    @property
    def row_blocks(self) -> list[RowBlock]:
        return split_rows(len(self.task.inputs))

    @property
    def model_variants(self) -> ModelVariants:
        return self.root._get_model_variants()

    @memoize
    def select_rows(self, row_block: RowBlock) -> EvaluationContext:
        """Return the context of one row block, which is this context if the block has all rows.

        It shares the executor, the model variants and the resampled backgrounds with this one.
        """
        if len(row_block) == len(self.task.inputs):
            return self
        return self.select_subset(
            row_block.row_slice, block_index=row_block.index, is_row_block=True
        )

    def get_permuted_label_models(self) -> list[tuple[ModelAdapter, np.ndarray | None]]:
        """Return `permutation_count` models of permuted labels, each with its labels if known."""
        return self.model_variants.get_permuted_label_models(self.permutation_count)

    def select_subset(self, row_indices: IntArray | slice, **changes: Any) -> EvaluationContext:
        """Return the context of these rows, with `changes` to its other fields.

        It shares the executor, the model variants and the resampled backgrounds with this one.
        """
        return replace(
            self,
            task=self.task.select_rows(row_indices),
            labels=None if self.labels is None else self.labels[row_indices],
            groups=None if self.groups is None else self.groups[row_indices],
            reference=self.reference and self.reference.select_rows(row_indices),
            parent=self.root,
            **changes,
        )

    @memoize
    def with_reference(self, reference: Reference) -> EvaluationContext:
        """Return the context that removes features by `reference`. Its methods share it."""
        if reference == self.get_reference():
            return self
        return replace(self, reference=reference, retrainer=None, parent=None)

    def get_reference(self) -> Reference:
        """Return what replaces removed features by default."""
        background = self.task.background
        return self.reference or Reference.from_scheme(background, background.schemes[0])

    def get_second_scheme(self) -> str:
        """Return the removal scheme under which the ranking's robustness is tested."""
        default = self.get_reference().scheme
        return next(scheme for scheme in self.task.background.schemes if scheme != default)

    def with_task(self, task: ExplanationTask) -> EvaluationContext:
        """Return a context for the same rows under other features or another model.

        It keeps the executor, with its disk cache and deadline, and the block's random streams.
        """
        return replace(self, task=task, retrainer=None, parent=None)

    def create_rng(self, *purpose: object) -> np.random.Generator:
        """Create the random stream for `purpose`. Each row block has an independent one."""
        block_key = ("row block", self.block_index) if self.block_index else ()
        return create_rng(self.task.seed, *purpose, *block_key)

    def derive_seed(self, *purpose: object) -> int:
        """Derive a seed for an explainer or a fit. It is the same in every row block."""
        return derive_seed(self.task.seed, *purpose)

    def resolve_scheme(self, meaning: Meaning, scheme: str | None = None) -> str:
        """Return the removal scheme that tests `meaning`; `scheme` overrides the default."""
        if meaning == "sensitivity":
            return PERTURBATION_SCHEME
        return scheme or self.get_reference().scheme

    def measures_slopes(self, meaning: Meaning) -> bool:
        """Return whether values of `meaning` are tested on small perturbations, not by removal."""
        return self.resolve_scheme(meaning) == PERTURBATION_SCHEME

    @memoize
    def get_lengths(self) -> IntArray:
        """Return each row's number of features, shape (row_count,). The rest is padding."""
        lengths = self.task.lengths
        return np.full(self.shape[0], self.shape[1]) if lengths is None else lengths

    @memoize
    def get_padding_mask(self) -> BoolArray:
        """Return whether each feature is padding, shape (row_count, feature_count)."""
        return np.arange(self.shape[1]) >= self.get_lengths()[:, None]

    @memoize
    def get_pool_ids(self) -> IntArray:
        """Assign rows at random to pools that get independent samples; shape (row_count,).

        A pool spans all row blocks, and each block assigns its rows independently.
        """
        if len(self.row_blocks) > 1:
            contexts = map(self.select_rows, self.row_blocks)
            return np.concatenate([context.get_pool_ids() for context in contexts])
        return self.create_rng("pools").permutation(len(self.task.inputs)) % self.pool_count

    @memoize
    def get_partner_indices(self) -> IntArray:
        """Pair each row with another by a random cyclic permutation; shape (row_count,)."""
        cycle = self.create_rng("partners").permutation(len(self.task.inputs))
        return np.roll(cycle, 1)[np.argsort(cycle)]

    @memoize
    def get_game(self, scheme: str, draw_count: int, purpose: str = "scoring") -> InputGame:
        """Return the game in which features are replaced by baselines.

        Args:
            scheme: The reference's scheme, one of the background's, or `PERTURBATION_SCHEME`.
            draw_count: Baselines for each row, before the background scales their number.
            purpose: Keys the random stream, so that a search and its scoring are independent.
        """
        task = self.task
        rng = self.create_rng("removal", scheme, purpose)
        draw_count = task.background.scale_draw_count(draw_count)
        if scheme == PERTURBATION_SCHEME:
            baselines = sample_perturbations(task, draw_count, _PERTURBATION_RADIUS, rng)
        elif scheme == FIXED_SCHEME:
            baselines = self.get_reference().get_baselines(len(task.inputs))
        else:
            baselines = task.background.sample_baselines(scheme, task.inputs, draw_count, rng)
        return task.build_game(baselines, self.executor.remote_map)

    @memoize
    def get_displacements(self, game: InputGame) -> FloatArray:
        """Return inputs minus baselines, shape (row_count, draw_count, feature_count)."""
        baselines = game.baselines.values[game.baselines.indices]
        displacements = self.task.background.compute_displacement(game.inputs[:, None], baselines)
        return game.feature_mask.average_base(displacements)

    @memoize
    def get_neighbors(self) -> tuple[FloatArray, FloatArray, BoolArray]:
        """Return random neighbors of each row.

        Returns:
            The neighbors, their outputs, and whether each has its row's predicted class. All three
            have the leading shape (row_count, perturbation_count).
        """
        task = self.task
        count = self.perturbation_count
        rng = self.create_rng("neighbours")
        neighbors = np.concatenate(
            [
                task.background.sample_neighbors(task.inputs[batch], count, self.radius, rng)
                for batch in iter_slices(len(task.inputs), _NEIGHBOR_BATCH_SIZE)
            ]
        )
        flat_neighbors = neighbors.reshape(-1, *neighbors.shape[2:])
        outputs = task.model.predict(flat_neighbors)
        neighbor_decisions = task.model.predict_decisions(flat_neighbors, outputs)
        row_decisions = task.model.predict_decisions(task.inputs, task.outputs)[:, None]
        has_same_class = (
            neighbor_decisions.reshape(len(neighbors), count, -1) == row_decisions
        ).all(2)
        return neighbors, outputs.reshape(len(neighbors), count, -1), has_same_class

    @memoize
    def get_resampled_background(self, bootstrap_index: int) -> Background:
        """Return a bootstrap sample of the background. It is the same in every row block."""
        if self.parent is not None:
            return self.parent.get_resampled_background(bootstrap_index)
        row_count = len(self.task.background)
        rng = self.create_rng("resample", bootstrap_index)
        return self.task.background.select_rows(rng.integers(row_count, size=row_count))

    @memoize
    def _get_model_variants(self) -> ModelVariants:
        task = self.task
        return ModelVariants(
            task.model, self.retrainer, self.permutation_count, task.seed, self.executor
        )


def sample_perturbations(
    task: ExplanationTask, draw_count: int, radius: float, rng: np.random.Generator
) -> Baselines:
    """Draw `draw_count` random displacements of each row, of `radius` standard deviations."""
    background = task.background
    is_continuous = task.model.supports(Differentiable)
    perturbed = background.sample_neighbors(task.inputs, draw_count, radius, rng, is_continuous)
    if task.feature_mask.has_regions and isinstance(background, CompositeBackground):
        perturbed = background.share_displacements(task.inputs, perturbed)
    elif task.feature_mask.has_regions and task.codec.kind != "text":
        # All pixels of a region share one displacement.
        noise = background.compute_displacement(perturbed, task.inputs[:, None]) / background.scale
        noise = task.feature_mask.expand_to_base(noise[..., : task.feature_count])
        displacements = (noise * background.scale).astype(perturbed.dtype)
        perturbed = task.inputs[:, None] + displacements[..., task.feature_mask.base.feature_ids]
    indices = np.arange(len(perturbed) * draw_count).reshape(-1, draw_count)
    return Baselines(perturbed.reshape(-1, *perturbed.shape[2:]), indices)
