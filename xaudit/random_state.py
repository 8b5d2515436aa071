"""Independent random streams from one seed, and isolation of the global random state."""

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray


def create_rng(seed: int, *purpose: object) -> np.random.Generator:
    """Create a generator that depends only on its arguments, never on the execution order.

    Args:
        seed: The user's seed.
        *purpose: Keys that name the stream. Their `str` is hashed, so changing one changes results.

    Returns:
        A new generator.
    """
    return np.random.default_rng([seed, *(zlib.crc32(str(key).encode()) for key in purpose)])


def derive_seed(seed: int, *purpose: object) -> int:
    """Derive an integer seed for code that does not accept a generator.

    Args:
        seed: The user's seed.
        *purpose: Keys that name the stream, as in `create_rng`.

    Returns:
        A seed in [0, 2**31 - 1).
    """
    return int(create_rng(seed, *purpose).integers(2**31 - 1))


def draw_seed(random_state: int | np.random.RandomState | None) -> int:
    """Draw a seed in [0, 2**31 - 1) from an estimator's `random_state`; None is fresh entropy."""
    from sklearn.utils import check_random_state

    rng = np.random.RandomState() if random_state is None else check_random_state(random_state)
    return int(rng.randint(2**31 - 1))


def sample_permutations(rng: np.random.Generator, count: int, length: int) -> NDArray[np.int64]:
    """Sample independent permutations of `range(length)`.

    Args:
        rng: Source of randomness.
        count: Number of permutations.
        length: Length of each permutation.

    Returns:
        Indices of shape (count, length).
    """
    return rng.permuted(np.tile(np.arange(length), (count, 1)), axis=1)


@contextmanager
def fork_global_rng(seed: int) -> Iterator[None]:
    """Seed the global generators for third-party code, and restore their state on exit.

    Args:
        seed: Seed for `random`, `numpy.random` and, if it is imported, torch.
    """
    with ExitStack() as exit_stack:
        exit_stack.callback(random.setstate, random.getstate())
        exit_stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        random.seed(int(seed))
        np.random.seed(seed % 2**32)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            # Forking a GPU's generator would initialize CUDA if it is not in use yet.
            devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            exit_stack.enter_context(torch.random.fork_rng(devices=devices))
            torch.default_generator.manual_seed(int(seed))
            for device in devices:
                torch.cuda.default_generators[device].manual_seed(int(seed))
        yield
