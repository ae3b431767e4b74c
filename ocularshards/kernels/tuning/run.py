"""The rounds of a tuning: compile candidates, time them, and save the best."""

import importlib
import time
from concurrent.futures import BrokenExecutor, as_completed
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import loky
import torch
import triton

from ocularshards.kernels import tiles
from ocularshards.kernels.tuning import timing
from ocularshards.kernels.tuning.search import Launch, Recording, proposals
from ocularshards.machine import usable_cores
from ocularshards.progress import log

Trial = tuple[Launch, dict[str, int]]
# How often the table is saved, and how long one batch of candidates may take to compile.
_ROUND_SECONDS, _BATCH_SECONDS = 45, 16


def tune_network(net: str, recording: Recording, seconds: float, kept: dict[str, Any], out: Path) -> None:
    """Search for faster tile sizes and algorithms for one network, in rounds.

    Args:
        net: The network's name, for the log.
        recording: One of its passes, forwards and backwards.
        seconds: How long to search.
        kept: The table so far, to which the results are added.
        out: Where to write that table after each round.
    """
    launches = recording.launches.values()
    end = time.monotonic() + seconds
    try:
        _try_all([(launch, launch.best) for launch in launches], 600)
        for launch in launches:
            if launch.microseconds == float("inf"):
                launch.shrink_to_fit()
                launch.attempt(launch.best)
        while True:
            kept |= _choose_algorithms(recording)
            tiles.write_table(out, kept)
            tries = sum(len(launch.tried) for launch in launches)
            log.info("%s: %.2f ms in the tuned kernels, after %d tries.", net, recording.microseconds() / 1000, tries)
            round_end = min(end, time.monotonic() + _ROUND_SECONDS)
            if round_end - time.monotonic() < 2:
                return
            shares = recording.shares()
            while (left := round_end - time.monotonic()) > 1:
                trials = list(islice(proposals(recording.launches, shares), 16 * _workers()))
                _try_all(trials, min(left, _BATCH_SECONDS))
    finally:
        # A compiler that is stuck on a setting would keep its worker for minutes.
        _compilers().shutdown(kill_workers=True)


def _choose_algorithms(recording: Recording) -> dict[str, Any]:
    """Time each algorithm from end to end, with the best sizes so far. Returns the table, now in use."""
    table: dict[str, Any] = {key: launch.best for key, launch in recording.launches.items()}
    tiles.measured().update(table)
    for key, each in recording.alternatives.items():
        each.microseconds = {name: timing.captured_microseconds(run) for name, run in each.algorithms.items()}
        table[key] = min(each.microseconds, key=each.microseconds.__getitem__)
    tiles.measured().update(table)
    torch.cuda.empty_cache()
    return table


def _workers() -> int:
    """How many processes compile. Each opens the GPU, which takes some hundreds of megabytes there."""
    gigabytes = torch.cuda.get_device_properties().total_memory >> 30 if torch.cuda.is_available() else 0
    return max(1, min(usable_cores() - 1, gigabytes // 4))


def _compilers() -> Any:
    """The same pool each time, or a new one where a compiler has crashed."""
    return loky.get_reusable_executor(_workers(), timeout=600)


def _try_all(trials: list[Trial], seconds: float) -> None:
    """Compile on other cores, and time each candidate here as it arrives."""
    futures = {}
    with suppress(TimeoutError, BrokenExecutor):
        pool = _compilers()
        for launch, sizes in trials:
            # The compiler needs only a tensor's type.
            arguments = {
                key: torch.empty(0, dtype=value.dtype, device="meta") if isinstance(value, torch.Tensor) else value
                for key, value in launch.arguments.items()
            }
            future = pool.submit(_compile, launch.kernel.fn.__module__, launch.kernel.__name__, arguments, sizes)
            futures[future] = launch, sizes
        for future in as_completed(futures, seconds):
            launch, sizes = futures[future]
            with suppress(triton.OutOfResources):
                if future.result():
                    launch.attempt(sizes)
    for future in futures:
        future.cancel()


def _compile(module: str, name: str, arguments: dict[str, Any], sizes: dict[str, int]) -> bool:
    """In a worker, compile a kernel into Triton's cache on the disk. Returns whether that worked."""
    try:
        kernel = getattr(importlib.import_module(module), name)
        kernel.warmup(grid=(1,), **arguments, **tiles.kernel_options(sizes))
    except Exception:  # Some settings are beyond the compiler.
        return False
    return True
