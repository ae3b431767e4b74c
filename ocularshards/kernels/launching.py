"""Launching kernels, with the tile sizes and the algorithms that the tables give."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import torch
import triton

from ocularshards.errors import OcularshardsError
from ocularshards.kernels import tiles
from ocularshards.kernels.tiles import Grid, Tiles, Tiling

type Algorithms[T] = Mapping[str, Callable[[], T]]


class Recorder(Protocol):
    """A stand-in for `launch` and `run_fastest`, which notes what a pass would launch."""

    def launch(self, kernel: Any, tiling: Tiling, arguments: dict[str, Any]) -> None: ...

    def run_fastest[T](self, key: str, default: str, algorithms: Algorithms[T]) -> T: ...


_recorders: list[Recorder] = []
_compilers: list[Executor] = []


def launch(kernel: Any, tiling: Tiling | tuple[int, ...], **arguments: Any) -> None:
    """Launch a kernel on the current stream.

    Args:
        kernel: A Triton kernel.
        tiling: The grid, or for a tuned kernel its `Tiling`.
        **arguments: All of the kernel's arguments but the tuned sizes.
    """
    if not isinstance(tiling, Tiling):
        if not _recorders:
            dispatch(kernel, tiling, {}, arguments)
    elif _recorders:
        _recorders[-1].launch(kernel, tiling, arguments)
    else:
        key, table = f"{kernel.__name__} {tiling.key}", tiles.measured()
        sizes = table.get(key, tiling.default)
        if (fitting := dispatch_fitting(kernel, tiling.grid, sizes, arguments)) is not sizes:
            table[key] = fitting


def dispatch_fitting(kernel: Any, grid: Grid, sizes: Tiles, arguments: Mapping[str, Any]) -> Tiles:
    """Launch `kernel` with these `sizes`, or with smaller ones if the card has no room. Return those that ran."""
    while True:
        try:
            dispatch(kernel, grid(sizes), sizes, arguments)
            return sizes
        except triton.OutOfResources:
            # The shared memory that a kernel takes changes with the batch size and with Triton's version.
            if (smaller := tiles.shrink(sizes)) is None:
                raise
            sizes = smaller


def dispatch(kernel: Any, grid: tuple[int, ...], sizes: Tiles, arguments: Mapping[str, Any]) -> None:
    """Launch `kernel` on the `grid`, with its `arguments` and exactly these `sizes`."""
    run = partial(kernel.warmup, grid=grid) if _compilers else kernel[grid]
    run(**arguments, **tiles.kernel_options(sizes))


def run_fastest[T](key: str, default: str, algorithms: Algorithms[T]) -> T:
    """Run the fastest of several algorithms for the same result.

    Args:
        key: The layer's name in the tables.
        default: The algorithm to run where none is measured.
        algorithms: Functions by name.
    """
    if _recorders:
        return _recorders[-1].run_fastest(key, default, algorithms)
    name = tiles.measured().get(f"algorithm {key}", default)
    if name not in algorithms:
        raise OcularshardsError(
            f"The table of tile sizes names {name!r} for {key}, not one of {', '.join(algorithms)}."
        )
    return algorithms[name]()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Within this context no kernel runs, and `recorder` is given the tuned launches and the choices of algorithm."""
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.pop()


@contextmanager
def compiling(threads: int) -> Iterator[None]:
    """Within this context no kernel runs. Each that is launched is compiled, on so many threads, by its end."""
    _compilers.append(ThreadPoolExecutor(threads))
    try:
        with _compilers[-1] as pool, triton.AsyncCompileMode(pool):
            yield
    finally:
        _compilers.pop()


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
