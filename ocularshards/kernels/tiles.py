"""The tile sizes of the kernels: measured ones where there are any for this card, and rules for the rest.

A table maps a launch's key, such as "dense_forward 57x64>256 k1s1 lazy", to its sizes. That one is a kernel, the
input's side and channels, the output's channels, the kernel's size and stride, and words for the optional tensors.
A key that begins with "algorithm" maps to one of those in `dense`.

The sizes are the kernel's own constants, Triton's options such as `num_warps`, and WAVES, which only sets the grid.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from ocularshards.base.files import home_cache, publish
from ocularshards.errors import OcularshardsError

# Programmatic dependent launch may hide the time between kernels. It is off until a card has shown a gain.
EARLY_LAUNCH = os.environ.get("OCULARSHARDS_EARLY_LAUNCH") == "1"
Tiles = Mapping[str, int]
Grid = Callable[[Tiles], tuple[int, ...]]
# Measured on an H100. They may not fit another chip's shared memory.
HOPPER_TABLE = Path(__file__).with_name("tiles.json")
_Algorithm = Literal["fused", "split", "materialized", "cublas"]
_Size = Literal[
    "BM",
    "BN",
    "BK",
    "BC",
    "ROWS",
    "STAGES",
    "DEFER_SUM",
    "PREFETCH_SKIP",
    "WAVES",
    "num_warps",
    "num_stages",
    "maxnreg",
]


class Tiling(NamedTuple):
    """A launch's name in the tables, its grid for any tile sizes, and the sizes to use where none are measured."""

    key: str
    grid: Grid
    default: Tiles


def own_table() -> Path:
    """Return where `ocularshards tune` keeps its results for this kind of card."""
    card = re.sub(r"[^a-z0-9]+", "-", torch.cuda.get_device_name().lower())
    return home_cache() / "tiles" / f"{card}.json"


@cache
def measured() -> dict[str, Any]:
    """Return the tile sizes and the fastest algorithms by their keys. The user's own come before the package's."""
    if not torch.cuda.is_available():
        return {}
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    packaged = read_table(HOPPER_TABLE) if is_hopper else {}
    own = read_table(own_table()) if own_table().exists() else {}
    return packaged | own


def read_table(path: Path) -> dict[str, Any]:
    """Return the table in the JSON file at `path`."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[_Size, int] | _Algorithm])
    except msgspec.DecodeError as error:
        raise OcularshardsError(f"{path} is not a table of tile sizes ({error}). Move it away.") from None


def write_table(path: Path, table: Mapping[str, Any]) -> None:
    """Replace the file at `path` by `table`, one key a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
    publish(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


@cache
def _multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def cdiv(length: int, step: int) -> int:
    """Return `length`/`step` rounded up. As Triton's, which takes thirty times as long outside a kernel."""
    return -(-length // step)


def next_power_of_2(length: int) -> int:
    """Return the least power of two that covers `length`."""
    return 1 << (length - 1).bit_length()


def block_size(length: int, most: int, least: int = 16) -> int:
    """Return the power of two that covers `length`, but between `least` and `most`."""
    return min(most, max(least, next_power_of_2(length)))


def strided_grid(rows: int, column_tiles: int, sizes: Tiles) -> tuple[int, int]:
    """Return a grid of about WAVES programs for each multiprocessor.

    Each keeps to one column of tiles and strides down it.

    Args:
        rows: The rows of the matrix.
        column_tiles: How many tiles it is wide.
        sizes: BM and WAVES.
    """
    row_tiles = cdiv(rows, sizes["BM"])
    programs_per_column = _multiprocessors() * sizes["WAVES"] // column_tiles
    return column_tiles, max(1, min(row_tiles, programs_per_column))


def kernel_options(sizes: Tiles) -> dict[str, int]:
    """Return what Triton needs to compile a kernel with these `sizes`."""
    # The sizes were measured with fused multiply-adds, which Triton 3.10 no longer makes unless it is asked to.
    switches = {"enable_fp_fusion": True, "launch_pdl": _launches_early()}
    return {name: size for name, size in sizes.items() if name != "WAVES"} | switches


@cache
def _launches_early() -> bool:
    """Return whether kernels use programmatic dependent launch, for which `wait_for_inputs` stands in each."""
    return EARLY_LAUNCH and torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)


def shrink(sizes: Tiles) -> Tiles | None:
    """Return the next sizes that take less shared memory than `sizes`, if there are any."""
    stages = "STAGES" if "STAGES" in sizes else "num_stages"
    if sizes.get(stages, 1) > 1:
        return {**sizes, stages: sizes[stages] - 1}
    if sizes.get("BM", 0) > 16:
        return {**sizes, "BM": sizes["BM"] // 2}
    return None
