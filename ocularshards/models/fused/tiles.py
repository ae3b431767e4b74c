"""Launching kernels with their tile sizes. `python -m bench.tune` measures those in tiles.json."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import triton

T = TypeVar("T")
Tiles = Mapping[str, int]
Grid = Callable[[Tiles], tuple[int, ...]]
TABLE = Path(__file__).with_name("tiles.json")


@cache
def measured() -> dict[str, Any]:
    """Choices by kernel and shape. They were measured on Hopper, and may not fit another chip's shared memory."""
    hopper = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9
    return dict(json.loads(TABLE.read_text())) if hopper else {}


@cache
def _processors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def block(length: int, most: int, least: int = 16) -> int:
    """The power of two that covers `length`, within limits."""
    return int(min(most, max(least, triton.next_power_of_2(length))))


def spread(rows: int, columns: int, tiles: Tiles) -> tuple[int, int]:
    """A grid of about WAVES programs for each multiprocessor. Each keeps to one column of tiles and strides down it."""
    return columns, max(1, min(triton.cdiv(rows, tiles["BM"]), _processors() * tiles["WAVES"] // columns))


def start(kernel: Any, grid: Grid, tiles: Tiles, arguments: Mapping[str, Any]) -> None:
    kernel[grid(tiles)](**arguments, **{name: size for name, size in tiles.items() if name != "WAVES"})


def launch(kernel: Any, shape: str, grid: Grid, default: Tiles, **arguments: Any) -> None:
    sizes = measured().get(f"{kernel.__name__} {shape}", default)
    while True:
        try:
            return start(kernel, grid, sizes, arguments)
        except triton.OutOfResources:
            # The shared memory that a kernel takes changes with the batch size and with Triton's version.
            stages = "STAGES" if "STAGES" in sizes else "num_stages"
            if sizes.get(stages, 1) > 1:
                sizes = {**sizes, stages: sizes[stages] - 1}
            elif sizes["BM"] > 16:
                sizes = {**sizes, "BM": sizes["BM"] // 2}
            else:
                raise


@cache
def _second_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(aside: Callable[[], object], main: Callable[[], T]) -> T:
    """Run `aside` on a second stream, so that each fills the other's gaps and finds in the cache what that has read.

    It must leave its results in tensors that exist already.
    """
    if not torch.cuda.is_available():
        aside()
        return main()
    first, second = torch.cuda.current_stream(), _second_stream(torch.cuda.current_device())
    second.wait_stream(first)
    with torch.cuda.stream(second):
        aside()
    result = main()
    first.wait_stream(second)
    return result


def route(shape: str, default: str, routes: Mapping[str, Callable[[], T]]) -> T:
    """Take the fastest of several ways to the same result."""
    return routes[measured().get(f"route {shape}", default)]()
