"""A model's outputs as part of cache keys, which covers state that its content doesn't show."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from xaudit.arrays import FloatArray
from xaudit.execution.hashing import ContentHasher
from xaudit.models.base import ModelAdapter
from xaudit.random_state import create_rng
from xaudit.tasks.task import ExplanationTask

_MIN_PROBE_ROWS = 8
_MAX_TABLE_PROBE_ROWS = 2048
_MAX_OTHER_PROBE_ROWS = 64
_BACKGROUND_ROWS_PER_PROBE_ROW = 4
_MAX_PROBE_ELEMENTS = 2**21
_NEIGHBOR_RADII = (0.05, 1.0)  # in standard deviations

_fingerprints: WeakKeyDictionary[ModelAdapter, str] = WeakKeyDictionary()


def get_model_fingerprint(task: ExplanationTask) -> str:
    """Return a hash of the outputs of `task.model`, computed on the first task that has it.

    It covers the task's rows, and the kinds of other input that methods and checks use: background
    rows, rows with features removed, and neighbors.
    """
    if task.model not in _fingerprints:
        _fingerprints[task.model] = ContentHasher().compute_hash(_probe_model(task))
    return _fingerprints[task.model]


def round_outputs(outputs: FloatArray) -> FloatArray:
    """Round to single precision, since a threaded model's last digits depend on the sum order."""
    return outputs.astype(np.float32)


def _probe_model(task: ExplanationTask) -> list[FloatArray | str]:
    rng = create_rng(task.seed, "fingerprint")
    max_count = _MAX_TABLE_PROBE_ROWS if task.codec.kind == "table" else _MAX_OTHER_PROBE_ROWS
    probe_count = max(min(_MAX_PROBE_ELEMENTS // task.inputs[0].size, max_count), _MIN_PROBE_ROWS)
    sample = task.select_rows(rng.permutation(len(task.inputs))[:probe_count])
    draw_count = probe_count // len(sample.inputs)
    background = task.background

    def predict_background() -> FloatArray:
        row_count = probe_count * _BACKGROUND_ROWS_PER_PROBE_ROW
        return task.model.predict(background.inputs[rng.permutation(len(background))[:row_count]])

    def predict_removals(scheme: str) -> FloatArray:
        game = sample.build_game(background.sample_baselines(scheme, sample.inputs, 1, rng))
        shape = (*game.shape[:2], draw_count, task.feature_count)
        return game.evaluate_coalitions(rng.random(shape) < rng.random((*shape[:-1], 1)))

    def predict_neighbors(radius: float) -> FloatArray:
        neighbors = background.sample_neighbors(sample.inputs, draw_count, radius, rng)
        return task.model.predict(neighbors.reshape(-1, *neighbors.shape[2:]))

    probes: list[Callable[[], FloatArray]] = [
        lambda: task.outputs,
        predict_background,
        *(partial(predict_removals, scheme) for scheme in background.schemes),
        *(partial(predict_neighbors, radius) for radius in _NEIGHBOR_RADII),
    ]
    return list(map(_run_probe, probes))


def _run_probe(probe: Callable[[], FloatArray]) -> FloatArray | str:
    try:
        return round_outputs(probe())
    except Exception as error:  # a model may reject inputs that the audit itself never passes
        return type(error).__name__
