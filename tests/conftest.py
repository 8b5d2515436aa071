"""Settings shared by all tests."""

import ctypes
import gc
import os
import platform
import runpy
from pathlib import Path

# huggingface_hub's HTTP client passes this timeout to epoll, which overflows at 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 2_000_000
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > MAX_TIMEOUT_SECONDS:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(MAX_TIMEOUT_SECONDS)

# LightGBM ignores OMP_NUM_THREADS, and its idle threads would spin on the other test worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# By default, glibc returns each large freed tensor to the kernel, and page faults then take half of
# a convolution's time. Subprocesses keep the default, because one of them tests a memory limit.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_ARENA_MAX = -8  # a thread's own arena can't hold a block of over 64 MiB
if platform.libc_ver()[0] == "glibc":
    for option, value in {M_TRIM_THRESHOLD: 2**30, M_MMAP_THRESHOLD: 2**30, M_ARENA_MAX: 1}.items():
        ctypes.CDLL(None).mallopt(option, value)

ROOT = Path(__file__).parents[1]
STARTUP_DIRECTORY = ROOT / "tests/startup"
runpy.run_path(str(STARTUP_DIRECTORY / "sitecustomize.py"))
# Subprocesses import this checkout's xaudit, and run sitecustomize.py at startup.
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [ROOT, STARTUP_DIRECTORY]))


def pytest_collection_finish():
    """Exclude the imported libraries and the test items from later garbage collections."""
    gc.freeze()
