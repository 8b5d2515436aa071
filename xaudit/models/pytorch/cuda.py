"""The arithmetic settings and the memory of CUDA devices."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch

FREE_MEMORY_SHARE = 0.25  # for a forward pass's allocations; the backward pass needs more
RESIDENT_MEMORY_SHARE = 0.1  # for the rows that one game or method keeps on the device


class _ExactArithmetic:
    """A reentrant context manager that turns off TF32 and cuDNN's nondeterministic algorithms.

    The settings are process-wide, so the last thread to exit restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0
        self._restore_stack = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._depth:
                _apply_exact_settings(self._restore_stack)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if not self._depth:
                self._restore_stack.close()


def _apply_exact_settings(restore_stack: ExitStack) -> None:
    """Change torch's settings, and push the callbacks that restore them."""
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operators = (backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn)
    settings = [(operator, "fp32_precision", "ieee") for operator in operators]
    flags = [(cudnn, "deterministic", True), (cudnn, "benchmark", False)]
    for owner, name, _ in (*settings, *flags):
        restore_stack.callback(setattr, owner, name, getattr(owner, name))
    # torch's older settings raise an error when they are read while they contradict the newer ones.
    # A module may read them, so they change too, unless the user's already contradict each other.
    with suppress(RuntimeError):
        restore_stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        matmul_precision = torch.get_float32_matmul_precision()
        restore_stack.callback(torch.set_float32_matmul_precision, matmul_precision)
        torch.set_float32_matmul_precision("highest")
    for setting in (*settings, *flags):
        setattr(*setting)


_EXACT_ARITHMETIC = _ExactArithmetic()


def use_exact_arithmetic(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which float32 on `device` is as precise and repeatable as on a CPU."""
    return _EXACT_ARITHMETIC if device.type == "cuda" else nullcontext()


def get_free_bytes(device: torch.device) -> int:
    """Return the device's free memory, including the unused part of torch's cache."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved_bytes = statistics["reserved_bytes"]["all"]["current"]
    allocated_bytes = statistics["allocated_bytes"]["all"]["current"]
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    process_limit = total_bytes * torch.cuda.get_per_process_memory_fraction(device)
    return int(min(free_bytes + reserved_bytes, process_limit) - allocated_bytes)


def measure_max_batch_size(
    device: torch.device, run_forward: Callable[[], object], row_count: int
) -> int:
    """Find how many rows can be differentiated at once in the device's free memory.

    Args:
        device: A CUDA device.
        run_forward: Calls the model. All its allocations count, since autograd may retain them.
        row_count: The number of rows in that call.

    Returns:
        A power of two if it is measurable, so that the free memory rarely changes the rounding.
    """

    def get_cumulative_bytes() -> int:
        statistics = torch.cuda.memory_stats_as_nested_dict(device)
        return int(statistics["allocated_bytes"]["all"]["allocated"])

    initial_bytes = get_cumulative_bytes()
    run_forward()
    row_bytes = (get_cumulative_bytes() - initial_bytes) / row_count
    if not row_bytes:  # the cudaMallocAsync backend doesn't count allocations
        return row_count
    batch_size = max(1, int(FREE_MEMORY_SHARE * get_free_bytes(device) / row_bytes))
    return 1 << (batch_size.bit_length() - 1)
