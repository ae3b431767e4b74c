"""What this process may use of the machine."""

import ctypes
import os
import platform
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from ocularshards.base.threads import usable_cores

# Keeps NumPy, OpenCV and Arrow from starting threads when they are imported.
NO_IDLE_THREADS = {"OPENBLAS_NUM_THREADS": "1", "JE_ARROW_MALLOC_CONF": "background_thread:false"}
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


class Workers(Protocol):
    """Processes that run tasks, here or on a cluster."""

    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        """Yield the results in the order in which they finish."""

    def at_most(self, count: int) -> None:
        """Go on with no more than `count` processes, unless the user has chosen their number."""


def cores_of_rank() -> int:
    """Return an equal share of the cores for each of torchrun's ranks on this node."""
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def user_set_threads() -> bool:
    """Tell whether OMP_NUM_THREADS is the user's. For several ranks, torchrun sets it to 1 where the user has not."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads != "1" or os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
        return bool(threads)
    with suppress(OSError):
        # Linux keeps the environment that torchrun was started with, whatever that has set since.
        return b"OMP_NUM_THREADS=1" in Path(f"/proc/{os.getppid()}/environ").read_bytes().split(b"\0")
    return False


def keep_freed_memory() -> None:
    """Keep glibc from handing large blocks back. Faulting them in again takes a third of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
