"""Capturing work in a CUDA graph, so that a failed capture leaves the GPU usable."""

from collections.abc import Callable
from contextlib import suppress

import torch


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """On the current stream, which must not be the default one. Other threads, such as NCCL's, may use the GPU."""
    graph, pool, stream = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            work()
    except Exception:
        # Where a capture cannot end, torch's allocator and its random generator both take it to be going on.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device=stream.device)
        raise
    return graph
