"""One explanation under test, and the same method's explanations under changed conditions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Protocol

import numpy as np

from xaudit.arrays import FloatArray, IntArray
from xaudit.data.reference import Reference
from xaudit.errors import InputError, NotApplicableError
from xaudit.evaluation.context import EvaluationContext
from xaudit.evaluation.map_similarity import MAP_SIMILARITIES, compute_map_similarity
from xaudit.evaluation.memoization import memoize
from xaudit.evaluation.row_blocks import RowBlock
from xaudit.evaluation.runner import RunnableExplainer, run_explainer
from xaudit.evaluation.similarity import compute_similarity
from xaudit.models.base import ModelAdapter
from xaudit.results.explanation import Explanation, Meaning
from xaudit.spooling import is_spooled, iter_block_slices
from xaudit.tasks.task import ExplanationTask

_MAX_BATCH_BYTES = 2**25
# A model variant's values are only correlated with the original's. An error of 15% lowers that
# correlation by about 1%.
_VARIANT_RELATIVE_TOLERANCE = 0.15


class RepeatableExplainer(RunnableExplainer, Protocol):
    """The interface that a metric needs to re-explain. `xaudit.method` returns one."""

    @property
    def uses_background(self) -> bool: ...

    @property
    def runs_user_code(self) -> bool: ...

    def shares_samples(self, task: ExplanationTask) -> bool: ...

    def get_reference(self, task: ExplanationTask) -> Reference | None: ...


class EvaluationCase:
    """One explanation under test.

    Args:
        explanation: The values to evaluate.
        context: The model and shared samples; None allows only metrics of the values alone.
        explainer: The method that made the explanation; None for a precomputed result.
        is_shared: True for a control, whose memoized work counts toward no method's time limit.

    Attributes:
        pool_ids: Each row's pool, shape (row_count,), if the explainer shares random samples
            between rows. Each pool is re-explained with independent samples.
        resolve_reference: Returns the reference that the method declares for a task, if any.
    """

    def __init__(
        self,
        explanation: Explanation,
        context: EvaluationContext | None,
        explainer: RepeatableExplainer | None = None,
        is_shared: bool = False,
    ) -> None:
        self.explanation = explanation
        self.is_shared = is_shared
        self.cache: dict[Any, Any] = {}
        self.pool_ids: IntArray | None = None
        self.resolve_reference = None if explainer is None else explainer.get_reference
        self._parent: EvaluationCase | None = None
        self._context = context
        self._explainer = explainer
        self._is_explained_per_pool = False
        self._max_input_bytes = _MAX_BATCH_BYTES
        if explanation.interaction_values is not None:  # each input then gives a row of a matrix
            self._max_input_bytes //= len(explanation.feature_names)
        if context is not None and explainer is not None and explainer.shares_samples(context.task):
            self.pool_ids = context.get_pool_ids()

    @property
    def root(self) -> EvaluationCase:
        """The case of all rows."""
        return self._parent or self

    @property
    def meaning(self) -> Meaning:
        return self.explanation.meaning

    @property
    def values(self) -> FloatArray:
        """The values, shape (row_count, feature_count)."""
        return self.explanation.flat

    @property
    def has_input_features(self) -> bool:
        """Whether the features are those of the input, not concepts or neurons."""
        return (
            self.explanation.has_input_features
            and self.explanation.feature_names == self.context.task.feature_names
        )

    @property
    def data_kind(self) -> str:
        if self._context is None:
            return self.explanation.data_kind
        return self._context.task.codec.kind

    @property
    def lengths(self) -> IntArray:
        """Each row's number of features, shape (row_count,). Values past it are padding."""
        lengths = self.explanation.lengths
        is_padded = lengths is not None and (self._context is None or self.has_input_features)
        return np.asarray(lengths) if is_padded else np.full(len(self.values), self.values.shape[1])

    @property
    def context(self) -> EvaluationContext:
        if self._context is None:
            raise InputError(
                "This metric needs the model, but model is None. Pass it after the explanation."
            )
        return self._context

    @property
    def explainer(self) -> RepeatableExplainer:
        return self.require_explainer()

    def require_explainer(self) -> RepeatableExplainer:
        """Return the explainer, or raise `NotApplicableError` for a precomputed result."""
        if self._explainer is None:
            raise NotApplicableError(
                "This has to explain again, but the method is a precomputed result or is unknown. "
                "Pass the method itself: in methods= to an audit, or as explain= to a metric."
            )
        return self._explainer

    def get_row_blocks(self, *, is_row_separable: bool, reexplains: bool) -> list[RowBlock]:
        """Return the row blocks in which to run a computation on this case.

        Args:
            is_row_separable: Whether a row's result can be computed from its block alone.
            reexplains: Whether the computation calls the explainer. An explainer that declares no
                way to split its rows may have a fixed cost per call, or expect a fixed row count.

        Returns:
            The context's row blocks, or one block of all rows if the computation can't be split.
        """
        if reexplains and self._explainer is not None and self.pool_ids is None:
            is_row_separable &= self._explainer.get_min_block_rows(self.context.task) is not None
        return self.context.row_blocks if is_row_separable else [RowBlock(0, 0, len(self.values))]

    @memoize
    def select_rows(self, row_block: RowBlock) -> EvaluationCase:
        """Return the case of one row block, which is this case if the block has all rows."""
        if len(row_block) == len(self.values):
            return self
        explanation = self.explanation[row_block.row_slice]
        case = EvaluationCase(explanation, self.context.select_rows(row_block), self._explainer)
        case.is_shared = self.is_shared
        case.pool_ids = None if self.pool_ids is None else self.pool_ids[row_block.row_slice]
        case.resolve_reference = self.resolve_reference
        case._is_explained_per_pool = self._is_explained_per_pool
        case._parent = self.root
        return case

    def select_subset(
        self, row_indices: IntArray | slice, context: EvaluationContext
    ) -> EvaluationCase:
        """Return the case of these rows, given their context."""
        case = EvaluationCase(self.explanation[row_indices], context, self._explainer)
        case.resolve_reference = self.resolve_reference
        return case

    def with_method(
        self, explanation: Explanation, explainer: RepeatableExplainer
    ) -> EvaluationCase:
        """Return the case of values that are derived from this one's, with its pools and seeds."""
        case = copy(self)
        case.explanation = explanation
        case.cache = {}
        case._explainer = explainer
        case._parent = None
        return case

    def iter_spooled_blocks(self) -> Iterator[EvaluationCase]:
        """Yield the case of each row block if the inputs are spooled, and otherwise this case."""
        inputs = self.context.task.inputs
        if not is_spooled(inputs):
            yield self
            return
        for row_slice in iter_block_slices(inputs):
            yield self.select_subset(row_slice, self.context.select_subset(row_slice))

    def apply_unpadded(self, score: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Apply `score` to arrays of shape (..., row_count, feature_count) without their padding.

        Returns:
            Scores of shape (..., row_count).
        """
        lengths = self.lengths
        if lengths.min() == self.values.shape[1]:
            return score(*arrays)
        arrays = tuple(np.broadcast_arrays(*arrays))
        groups = {length: np.flatnonzero(lengths == length) for length in np.unique(lengths)}
        scores = [
            score(*(array[..., row_indices, :length] for array in arrays))
            for length, row_indices in groups.items()
        ]
        return np.concatenate(scores, axis=-1)[..., np.argsort(np.concatenate([*groups.values()]))]

    def compute_similarity(
        self, left: FloatArray, right: FloatArray, similarity: str = "rank"
    ) -> FloatArray:
        """Compare arrays of shape (..., row_count, feature_count); return (..., row_count)."""
        if similarity not in MAP_SIMILARITIES:
            compare = partial(compute_similarity, similarity=similarity)
            return self.apply_unpadded(compare, left, right)
        shape = self.explanation.values.shape[1:] if self.data_kind == "image" else ()
        return compute_map_similarity(left, right, shape, similarity)

    def normalize_units(self, values: FloatArray) -> FloatArray:
        """Scale sensitivities per standard deviation, so that no column's unit dominates."""
        background = None if self._context is None else self._context.task.optional_background
        if self.meaning != "sensitivity" or background is None or not self.has_input_features:
            return values
        return values * background.scale

    @memoize
    def explain_per_pool(self) -> EvaluationCase:
        """Return the case that an audit scores, with independent samples for each pool.

        The error of one sample shared by all rows would not appear in the variance between rows.
        """
        if self.pool_ids is None:
            return self
        explanation = self._explain_pools(partial(self._build_seeded_task, "pool"), self.pool_ids)
        case = EvaluationCase(explanation, self.context, self.explainer)
        case.resolve_reference = self.resolve_reference
        case._is_explained_per_pool = True
        return case

    @memoize
    def explain_with_new_seed(self) -> FloatArray:
        """Re-explain under another seed; shape (row_count, feature_count)."""
        return self._explain_pools(partial(self._build_seeded_task, "again"), self.pool_ids).flat

    @memoize
    def explain_neighbors(self) -> FloatArray:
        """Explain each row's neighbors with that row's seed.

        Returns:
            Values of shape (row_count, perturbation_count, feature_count).
        """
        neighbors, outputs, _ = self.context.get_neighbors()
        row_count, neighbor_count = neighbors.shape[:2]
        is_large = neighbors.nbytes > self._max_input_bytes
        batches: list[Sequence[int]] = [range(neighbor_count)]
        if self.explainer.is_external or is_large:  # no more rows per call than in the first call
            batches = [[index] for index in range(neighbor_count)]
        selections = [
            (pool_id, (np.repeat(row_indices, len(batch)), np.tile(batch, len(row_indices))))
            for pool_id, row_indices in enumerate(_group_rows(self.pool_ids, row_count))
            for batch in batches
        ]
        tasks = (
            self._build_original_task(pool_id, index[0]).with_inputs(
                neighbors[index], outputs[index]
            )
            for pool_id, index in selections
        )
        # These stay in memory for every method, and single precision suffices to measure a change.
        dtype = np.float32 if is_large or self.context.is_row_block else neighbors.dtype
        values = np.empty((row_count, neighbor_count, self.values.shape[1]), dtype)
        for (_, index), task_values in zip(selections, self._iter_values(tasks), strict=True):
            values[index] = task_values
        return values

    @memoize
    def explain_with_resampled_background(self, round_index: int) -> FloatArray:
        """Re-explain each pool against a different bootstrap sample of the background.

        Args:
            round_index: Selects an independent set of bootstrap samples.

        Returns:
            Values of shape (row_count, feature_count).
        """
        if not self.explainer.uses_background:
            raise NotApplicableError("The method takes no background from xaudit to resample.")
        pool_ids = self.context.get_pool_ids()
        first_index = round_index * (pool_ids.max() + 1)

        def build_task(pool_id: int, row_indices: IntArray) -> ExplanationTask:
            background = self.context.get_resampled_background(first_index + pool_id)
            task = self._build_original_task(pool_id, row_indices)
            return task.select_rows(slice(None), optional_background=background)

        return self._explain_pools(build_task, pool_ids).flat

    def explain_with_models(
        self, models: Sequence[ModelAdapter], purpose: str, is_paired: bool = False
    ) -> FloatArray:
        """Explain other models on the same rows and targets.

        Args:
            models: Variants of the audited model.
            purpose: Keys the explainer's seeds.
            is_paired: Whether consecutive models are antithetic pairs. A pair shares its seeds, so
                that most sampling error cancels; each pool has its own, to measure the rest.

        Returns:
            Values of shape (len(models), row_count, feature_count).
        """
        pools = _group_rows(self.pool_ids if is_paired else None, len(self.values))
        task = self.context.task
        pool_tasks = [task] if len(pools) == 1 else list(map(task.select_rows, pools))
        selections = list(product(range(len(models)), range(len(pools))))
        tasks = (
            replace(
                pool_tasks[pool_id],
                model=models[index],
                seed=self.context.derive_seed(
                    purpose, index // 2 * len(pools) + pool_id if is_paired else index
                ),
                relative_tolerance=_VARIANT_RELATIVE_TOLERANCE,
            )
            for index, pool_id in selections
        )
        values = np.empty((len(models), *self.values.shape))
        for (index, pool_id), pool_values in zip(selections, self._iter_values(tasks), strict=True):
            values[index, pools[pool_id]] = pool_values
        return values

    def explain_tasks(self, tasks: Sequence[ExplanationTask]) -> list[Explanation]:
        """Run the explainer on each task, through the context's executor."""
        executor = self.context.executor
        return run_explainer(executor, self.explainer, tasks, is_shared=self.is_shared).explanations

    def _iter_values(self, tasks: Iterable[ExplanationTask]) -> Iterator[FloatArray]:
        """Yield each task's values, with a bounded number of tasks and explanations in memory."""
        batch: list[ExplanationTask] = []
        for task in tasks:
            batch.append(task)
            if sum(pending.inputs.nbytes for pending in batch) > self._max_input_bytes:
                yield from (explanation.flat for explanation in self.explain_tasks(batch))
                batch = []
        if batch:
            yield from (explanation.flat for explanation in self.explain_tasks(batch))

    def _build_seeded_task(
        self, purpose: str, pool_id: int, row_indices: IntArray
    ) -> ExplanationTask:
        seed = self.context.derive_seed(purpose, pool_id)
        return self.context.task.select_rows(row_indices, seed=seed)

    def _build_original_task(self, pool_id: int, row_indices: IntArray) -> ExplanationTask:
        """Select rows with the seed that produced their values."""
        if self._is_explained_per_pool:
            return self._build_seeded_task("pool", pool_id, row_indices)
        return self.context.task.select_rows(row_indices)

    def _explain_pools(
        self, build_task: Callable[[int, IntArray], ExplanationTask], pool_ids: IntArray | None
    ) -> Explanation:
        """Explain one task for each pool, and restore the row order."""
        pools = _group_rows(pool_ids, len(self.values))
        tasks = [build_task(pool_id, row_indices) for pool_id, row_indices in enumerate(pools)]
        explanations = self.explain_tasks(tasks)
        return type(explanations[0]).concatenate(explanations)[np.argsort(np.concatenate(pools))]


def _group_rows(pool_ids: IntArray | None, row_count: int) -> list[IntArray]:
    """Return the row indices of each pool; without pools, one group of all rows."""
    if pool_ids is None:
        return [np.arange(row_count)]
    return [np.flatnonzero(pool_ids == pool_id) for pool_id in range(pool_ids.max() + 1)]
