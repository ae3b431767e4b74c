"""Running two pieces of work at once on the GPU."""

from collections.abc import Callable
from functools import cache

import torch


@cache
def _side_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def overlap[T](side: Callable[[], object], main: Callable[[], T]) -> T:
    """Run two functions on two streams, so that each fills the other's gaps and finds in the cache what that has read.

    On the default stream they run one after the other: such a step is not going to be captured, and its host has no
    time for changing streams.

    Args:
        side: Runs on a second stream. It must leave its results in tensors that exist already.
        main: Runs on the current stream. Its result is returned.
    """
    current = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    if current is None or current.cuda_stream == 0:
        side()
        return main()
    second = _side_stream(current.device_index)
    second.wait_stream(current)
    with torch.cuda.stream(second):
        side()
    result = main()
    current.wait_stream(second)
    return result
