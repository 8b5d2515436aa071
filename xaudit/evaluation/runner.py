"""Running an explainer on an executor, in blocks of rows."""

import math
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from itertools import islice
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from xaudit.arrays import FloatArray, iter_slices
from xaudit.evaluation.fingerprint import get_model_fingerprint, round_outputs
from xaudit.execution.executor import Executor
from xaudit.execution.external_access import collect_file_hashes
from xaudit.execution.shared import SharedResource
from xaudit.models.capabilities import Differentiable
from xaudit.models.mutation import record_remote_change
from xaudit.results.explanation import Explanation
from xaudit.tasks.task import ExplanationTask

_TARGET_UNIT_COUNT = 8
_MAX_BLOCK_ROWS = 4096
_WARMUP_ROW_COUNT = 10
_PROBE_ROW_COUNT = 8
_PROBE_TOLERANCE = 1e-9
_NETWORK_PROBE_TOLERANCE = 1e-5  # single precision, and an accelerator's order of summation


class RunnableExplainer(Protocol):
    """The interface of an explainer that `run_explainer` needs."""

    def __call__(self, task: ExplanationTask) -> Explanation: ...

    @property
    def is_external(self) -> bool:
        """Whether it runs third-party code, which must stay on one thread."""

    def get_min_block_rows(self, task: ExplanationTask) -> int | None:
        """Return the smallest efficient row count of a block, or None if rows can't be split."""


class ExplainerRun(NamedTuple):
    """The result of `run_explainer`.

    Attributes:
        explanations: One explanation per task.
        seconds: The total compute time. A cached block counts with its original time.
    """

    explanations: list[Explanation]
    seconds: float


class _TimedExplainer(SharedResource):
    """Times an explainer. It is hashed before the first call, which may change its state."""

    def __init__(self, explainer: RunnableExplainer, needs_warmup: bool) -> None:
        self._explainer = explainer
        self._needs_warmup = needs_warmup
        self._probe_key: object = None

    def __call__(self, task: ExplanationTask) -> tuple[Explanation, float]:
        if self._needs_warmup:  # loading and compiling code is excluded from the method's cost
            self._explainer(task.select_rows(slice(_WARMUP_ROW_COUNT)))
            self._needs_warmup = False
        start_time = time.perf_counter()
        return self._explainer(task), time.perf_counter() - start_time

    def get_hashed_state(self) -> object:
        return self._explainer

    def get_probe_key(self, executor: Executor, task: ExplanationTask) -> object:
        """Explain a few rows on first use, and return their values and the read files' hashes.

        The hashes cover a method that now opens another file, which the cache's manifest lacks.
        """
        if self._probe_key is None:
            is_network = task.model.supports(Differentiable)
            tolerance = _NETWORK_PROBE_TOLERANCE if is_network else _PROBE_TOLERANCE
            with collect_file_hashes() as file_hashes:
                values = executor.reconcile_probe(
                    lambda: self._explain_probe_rows(task), tolerance, self, task
                )
            self._probe_key = values, list(dict.fromkeys(file_hashes.values()))
        return self._probe_key

    def _explain_probe_rows(self, task: ExplanationTask) -> FloatArray:
        step = math.ceil(len(task.inputs) / _PROBE_ROW_COUNT)
        with suppress(Exception):  # a method may need all rows
            return self._explainer(task.select_rows(slice(None, None, step))).flat
        return self._explainer(task).flat


# One wrapper per executor and explainer, so that it is hashed, sent and warmed up once.
_timed_explainers: WeakKeyDictionary[Executor, dict[RunnableExplainer, _TimedExplainer]] = (
    WeakKeyDictionary()
)


def run_explainer(
    executor: Executor,
    explainer: RunnableExplainer,
    tasks: Sequence[ExplanationTask],
    *,
    is_shared: bool = False,
) -> ExplainerRun:
    """Explain each task. The blocks don't depend on the executor, so neither do the values.

    Args:
        executor: Runs and caches the blocks.
        explainer: The explainer to run.
        tasks: At least one task. The model of the first determines the threading.
        is_shared: Whether the explainer is a control that all methods share. Any other explainer
            counts toward the time limit, even if shared work calls it.

    Returns:
        The explanations in the order of `tasks`, and their compute time.
    """
    model = tasks[0].model
    min_block_rows = explainer.get_min_block_rows(tasks[0])
    task_blocks = [_split_task(task, min_block_rows, len(tasks)) for task in tasks]
    timed_explainer = _timed_explainers.setdefault(executor, {}).setdefault(
        explainer, _TimedExplainer(explainer, needs_warmup=min_block_rows is not None)
    )
    with nullcontext() if is_shared else executor.deadline.run_clock(), record_remote_change(model):
        unit_keys = None
        if executor.has_cache:
            probe_key = timed_explainer.get_probe_key(executor, tasks[0])
            unit_keys = [
                (probe_key, get_model_fingerprint(task), round_outputs(block.outputs))
                for task, blocks in zip(tasks, task_blocks, strict=True)
                for block in blocks
            ]
        results = executor.run_units(
            timed_explainer,
            [(block,) for blocks in task_blocks for block in blocks],
            is_thread_safe=model.is_thread_safe and not explainer.is_external,
            thread_count=1 if explainer.is_external else model.thread_count,
            unit_keys=unit_keys,
        )
    block_explanations = (explanation for explanation, _ in results)
    return ExplainerRun(
        [_join_blocks(list(islice(block_explanations, len(blocks)))) for blocks in task_blocks],
        sum(seconds for _, seconds in results),
    )


def _split_task(
    task: ExplanationTask, min_block_rows: int | None, task_count: int
) -> list[ExplanationTask]:
    """Split the rows into blocks of bounded length, so that all tasks yield enough work units."""
    if min_block_rows is None:
        return [task]
    row_count = len(task.inputs)
    block_count = min(math.ceil(_TARGET_UNIT_COUNT / task_count), row_count // min_block_rows)
    block_count = max(block_count, math.ceil(row_count / _MAX_BLOCK_ROWS))
    if block_count == 1:
        return [task]
    block_rows = math.ceil(row_count / block_count)
    return [task.select_rows(row_slice) for row_slice in iter_slices(row_count, block_rows)]


def _join_blocks(blocks: list[Explanation]) -> Explanation:
    return blocks[0] if len(blocks) == 1 else type(blocks[0]).concatenate(blocks)
