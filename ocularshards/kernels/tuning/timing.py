"""Timing work on the GPU."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


@cache
def _cache_filler() -> torch.Tensor:
    return torch.empty(256 << 20, dtype=torch.int8, device="cuda")


def microseconds(run: Callable[[], Any], repeats: int) -> float:
    """The median time of `repeats` calls of `run`, each with a cold cache.

    Clearing the cache also keeps the GPU busy while Python launches.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    _cache_filler().zero_()
    for start, end in events:
        _cache_filler().zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    milliseconds = sorted(start.elapsed_time(end) for start, end in events)
    return 1000 * float(milliseconds[repeats // 2])


def captured_microseconds(run: Callable[[], Any]) -> float:
    """The time of `run` as in a captured step, where the host's time does not count."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run()
        torch.cuda.synchronize()
        graph.capture_begin()
        run()
        graph.capture_end()
    return microseconds(graph.replay, 5)
