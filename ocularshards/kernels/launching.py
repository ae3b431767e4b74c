"""Launching kernels with little work for the host.

An uncaptured step makes hundreds of launches, the same ones every time. So what a launch's arguments decide (its tile
sizes, its grid and the compiled variant of its kernel) is worked out once, and later launches go straight to that.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.runtime import driver

from ocularshards.errors import OcularshardsError
from ocularshards.kernels import tiles
from ocularshards.kernels.tiles import Grid, Tiles, Tiling

type Algorithms[T] = Mapping[str, Callable[[], T]]


class Recorder(Protocol):
    """Takes the place of `launch` and `run_fastest`, to see what a pass would launch."""

    def launch(self, kernel: Any, tiling: Tiling, arguments: dict[str, Any]) -> None: ...

    def run_fastest[T](self, key: str, default: str, algorithms: Algorithms[T]) -> T: ...


class _Plan(NamedTuple):
    """A compiled kernel with all of its arguments but the stream and the pointers."""

    launcher: Callable[..., None]
    grid: tuple[int, ...]
    handles: tuple[Any, ...]
    # The numbers and the tile sizes, in the kernel's order.
    scalars: tuple[Any, ...]


class _KernelPlans(NamedTuple):
    """One kernel's plans, and getters for its arguments. Its parameters are pointers, then numbers, then tile sizes."""

    pointers: Callable[[dict[str, Any]], tuple[Tensor | None, ...]]
    numbers: Callable[[dict[str, Any]], tuple[Any, ...]]
    plans: dict[tuple[Any, ...], _Plan]


_plans: dict[Callable[..., None], _KernelPlans] = {}
_recorders: list[Recorder] = []


def launch(kernel: Any, tiling: Callable[[], Tiling] | tuple[int, ...], **arguments: Any) -> None:
    """Launch a kernel on the current stream.

    Args:
        kernel: A Triton kernel that takes its pointers first.
        tiling: The grid, or for a tuned kernel a function that gives its `Tiling`. That is called once for each plan,
            so it must depend only on the numbers among the arguments and on the pointers' types.
        **arguments: All of the kernel's arguments but the tuned sizes.
    """
    if _recorders:
        if callable(tiling):
            _recorders[-1].launch(kernel, tiling(), arguments)
        return
    known = _plans.get(kernel.fn) or _register(kernel, arguments)
    pointers = known.pointers(arguments)
    device = pointers[0].get_device()  # type: ignore[union-attr]
    # All that Triton specialises a kernel on.
    key = (
        device,
        None if callable(tiling) else tiling,
        known.numbers(arguments),
        *[None if each is None else (each.dtype, each.data_ptr() % 16) for each in pointers],
    )
    if plan := known.plans.get(key):
        plan.launcher(*plan.grid, driver.active.get_current_stream(device), *plan.handles, *pointers, *plan.scalars)
    elif plan := _first_launch(kernel, tiling, arguments, len(pointers)):
        known.plans[key] = plan


def _register(kernel: Any, arguments: dict[str, Any]) -> _KernelPlans:
    pointers = [name for name, value in arguments.items() if value is None or isinstance(value, Tensor)]
    leading = kernel.arg_names[: len(pointers)]
    assert {*pointers} == {*leading}, f"{kernel.__name__} must take its pointers first"
    numbers = arguments.keys() - leading
    _plans[kernel.fn] = _KernelPlans(itemgetter(*leading), itemgetter(*numbers), {})
    return _plans[kernel.fn]


def _first_launch(
    kernel: Any, tiling: Callable[[], Tiling] | tuple[int, ...], arguments: dict[str, Any], pointers: int
) -> _Plan | None:
    """Through Triton's own dispatch. Its interpreter compiles nothing, and so gives no plan."""
    key, grid, default = tiling() if callable(tiling) else Tiling("", lambda _: tiling, {})
    sizes = tiles.measured().get(f"{kernel.__name__} {key}", default)
    while True:
        try:
            compiled = dispatch(kernel, grid, sizes, arguments)
            break
        except triton.OutOfResources:
            # The shared memory that a kernel takes changes with the batch size and with Triton's version.
            if (smaller := tiles.shrink(sizes)) is None:
                raise
            sizes = smaller
    if not isinstance(compiled, CompiledKernel):
        return None
    # As Inductor calls the launcher: the last three are for a profiler's hooks.
    handles = (compiled.function, compiled.packed_metadata, None, None, None)
    values = {**arguments, **sizes}
    scalars = tuple(values[name] for name in kernel.arg_names[pointers:])
    grid_xyz = (*grid(sizes), 1, 1)[:3]
    return _Plan(compiled.run, grid_xyz, handles, scalars)


def dispatch(kernel: Any, grid: Grid, sizes: Tiles, arguments: Mapping[str, Any]) -> Any:
    """Launch `kernel` with its `arguments` through Triton, on the `grid` for these `sizes`. Returns it compiled."""
    return kernel[grid(sizes)](**arguments, **tiles.kernel_options(sizes))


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


def forget_plans() -> None:
    """Plan every launch afresh, as after a change to the measured tiles."""
    _plans.clear()


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    """Within this context no kernel runs, and `recorder` is given the tuned launches and the choices of algorithm."""
    _recorders.append(recorder)
    try:
        yield
    finally:
        _recorders.pop()
