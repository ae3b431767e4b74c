"""Launching kernels with little work for the host.

An uncaptured step makes hundreds of launches, the same ones every time. So what a launch's arguments decide (its tile
sizes, its grid and the compiled variant of its kernel) is worked out once, and later launches go straight to that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from ocularshards.kernels import tiles
from ocularshards.kernels.tiles import Grid, Tiles, Tiling

T = TypeVar("T")
Algorithms = Mapping[str, Callable[[], T]]


class Recorder(Protocol):
    """Takes the place of the two functions below, to see what a pass would launch."""

    def launch(self, kernel: Any, tiling: Tiling, arguments: dict[str, Any]) -> None: ...

    def fastest(self, shape: str, default: str, algorithms: Algorithms[T]) -> T: ...


class _Plan(NamedTuple):
    """A compiled kernel with all of its arguments but the stream and the pointers."""

    launcher: Callable[..., None]
    grid: tuple[int, ...]
    handles: tuple[Any, ...]
    # The numbers and the tile sizes, in the kernel's order.
    rest: tuple[Any, ...]


class _Launches(NamedTuple):
    """One kernel's. Its parameters are pointers, then numbers, then tile sizes."""

    pointers: Callable[[dict[str, Any]], tuple[Tensor | None, ...]]
    numbers: Callable[[dict[str, Any]], tuple[Any, ...]]
    plans: dict[tuple[Any, ...], _Plan]


_launches: dict[Callable[..., None], _Launches] = {}
_recorders: list[Recorder] = []


def launch(kernel: Any, tiling: Callable[[], Tiling] | tuple[int, ...], **arguments: Any) -> None:
    """`tiling` is a grid, or gives the choice of tiles, which must follow from the numbers and the pointers' types."""
    if _recorders:
        if callable(tiling):
            _recorders[-1].launch(kernel, tiling(), arguments)
        return
    known = _launches.get(kernel.fn) or _register(kernel, arguments)
    pointers = known.pointers(arguments)
    device = pointers[0].get_device()  # type: ignore[union-attr]
    # All that Triton specialises a kernel on.
    key = (
        device,
        callable(tiling) or tiling,
        known.numbers(arguments),
        *[None if each is None else (each.dtype, each.data_ptr() % 16) for each in pointers],
    )
    if plan := known.plans.get(key):
        plan.launcher(*plan.grid, driver.active.get_current_stream(device), *plan.handles, *pointers, *plan.rest)
    elif plan := _first_launch(kernel, tiling, arguments, len(pointers)):
        known.plans[key] = plan


def _register(kernel: Any, arguments: dict[str, Any]) -> _Launches:
    pointers = [name for name, value in arguments.items() if value is None or isinstance(value, Tensor)]
    leading = kernel.arg_names[: len(pointers)]
    assert {*pointers} == {*leading}, f"{kernel.__name__} must take its pointers first"
    known = _launches[kernel.fn] = _Launches(itemgetter(*leading), itemgetter(*(arguments.keys() - leading)), {})
    return known


def _first_launch(
    kernel: Any, tiling: Callable[[], Tiling] | tuple[int, ...], arguments: dict[str, Any], pointers: int
) -> _Plan | None:
    """Through Triton's own dispatch. Its interpreter compiles nothing, and so gives no plan."""
    shape, grid, default = tiling() if callable(tiling) else Tiling("", lambda _: tiling, {})
    sizes = tiles.measured().get(f"{kernel.__name__} {shape}", default)
    while True:
        try:
            compiled = start(kernel, grid, sizes, arguments)
            break
        except triton.OutOfResources:
            # The shared memory that a kernel takes changes with the batch size and with Triton's version.
            if (smaller := tiles.smaller(sizes)) is None:
                raise
            sizes = smaller
    if not isinstance(compiled, CompiledKernel):
        return None
    # As Inductor calls the launcher: the last three are for a profiler's hooks.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    rest = tuple((arguments | dict(sizes))[name] for name in kernel.arg_names[pointers:])
    return _Plan(compiled.run, (*grid(sizes), 1, 1)[:3], handles, rest)


def start(kernel: Any, grid: Grid, sizes: Tiles, arguments: Mapping[str, Any]) -> Any:
    """Launch with these tile sizes. Returns the compiled kernel."""
    return kernel[grid(sizes)](**arguments, **{name: size for name, size in sizes.items() if name != "WAVES"})


def fastest(shape: str, default: str, algorithms: Algorithms[T]) -> T:
    """Run the fastest of several algorithms for the same result."""
    if _recorders:
        return _recorders[-1].fastest(shape, default, algorithms)
    return algorithms[tiles.measured().get(f"algorithm {shape}", default)]()


def forget_plans() -> None:
    """After a change to the measured tiles."""
    _launches.clear()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.pop()


@cache
def _second_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(aside: Callable[[], object], main: Callable[[], T]) -> T:
    """Run `aside` on a second stream, so that each fills the other's gaps and finds in the cache what that has read.

    It must leave its results in tensors that exist already. A step on the default stream is not going to be captured,
    and has no time for changing streams.
    """
    if not torch.cuda.is_initialized() or not (first := torch.cuda.current_stream()).cuda_stream:
        aside()
        return main()
    second = _second_stream(first.device_index)
    second.wait_stream(first)
    with torch.cuda.stream(second):
        aside()
    result = main()
    first.wait_stream(second)
    return result
