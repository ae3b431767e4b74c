"""The tile sizes of the kernels: measured ones where there are any for this card, and rules for the rest.

A table maps a launch's key, such as "dense_forward 57x64>256 k1s1 lazy", to its sizes. That one is a kernel, the
input's side and channels, the output's channels, the kernel's size and stride, and words for the optional tensors.
A key that begins with "algorithm" maps to one of those in `dense`.

The sizes are the kernel's own constants, Triton's options such as `num_warps`, and WAVES, which only sets the grid.
"""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ocularshards.base.files import home_cache, publish
from ocularshards.errors import OcularshardsError

Tiles = Mapping[str, int]
Grid = Callable[[Tiles], tuple[int, ...]]
# Measured on an H100, but for those that spilled registers with Triton 3.9: they were cut down, and not measured again.
# They may not fit another chip's shared memory.
HOPPER_TABLE = Path(__file__).with_name("tiles.json")
# The words of tables that earlier versions wrote, and what they are now.
_RENAMED = {
    "dense_inputs": "dense_input_grad",
    "dense_weights": "dense_weight_grad",
    "gradient_forward": "materialize_dy",
    "project_forward": "projection_forward",
    "settle_forward": "materialize_forward",
    "settle_backward": "materialize_backward",
    "together": "fused",
    "apart": "split",
    "whole": "materialized",
    "totals": "channel_sums",
    "0000": "",
    "1000": "dx",
    "1001": "dx averaged",
}


class Tiling(NamedTuple):
    """A launch's name in the tables, its grid for any tile sizes, and the sizes to use where none are measured."""

    key: str
    grid: Grid
    default: Tiles


def own_table() -> Path:
    """Where `ocularshards tune` keeps its results for this kind of card."""
    card = re.sub(r"[^a-z0-9]+", "-", torch.cuda.get_device_name().lower())
    return home_cache() / "tiles" / f"{card}.json"


@cache
def measured() -> dict[str, Any]:
    """Tile sizes by kernel and shape, and the fastest algorithm by shape. The user's own come before the package's."""
    if not torch.cuda.is_available():
        return {}
    is_hopper = torch.cuda.get_device_capability()[0] == 9
    packaged = read_table(HOPPER_TABLE) if is_hopper else {}
    own = read_table(own_table()) if own_table().exists() else {}
    return packaged | own


def read_table(path: Path) -> dict[str, Any]:
    """The table in the JSON file at `path`, in today's names."""
    try:
        table = msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, int] | str])
    except msgspec.DecodeError as error:
        raise OcularshardsError(f"{path} is not a table of tile sizes ({error}). Move it away.") from None
    return dict(_with_current_names(key, entry) for key, entry in table.items())


def _with_current_names(key: str, entry: dict[str, int] | str) -> tuple[str, dict[str, int] | str]:
    key = " ".join(_RENAMED.get(word, word) for word in key.split()).rstrip()
    if isinstance(entry, str):
        return key, _RENAMED.get(entry, entry)
    switch = "PREFETCH_SKIP" if key.startswith("projection_forward") else "DEFER_SUM"
    return key, {switch if name == "WHOLE" else name: size for name, size in entry.items()}


def write_table(path: Path, table: Mapping[str, Any]) -> None:
    """Replace the file at `path` by `table`, one key a line."""
    lines = [f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
    publish(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


@cache
def _multiprocessors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def cdiv(length: int, step: int) -> int:
    """`length`/`step` rounded up. As Triton's, which takes thirty times as long outside a kernel."""
    return -(-length // step)


def next_power_of_2(length: int) -> int:
    """The least power of two that covers `length`."""
    return 1 << (length - 1).bit_length()


def block_size(length: int, most: int, least: int = 16) -> int:
    """The power of two that covers `length`, but between `least` and `most`."""
    return min(most, max(least, next_power_of_2(length)))


def strided_grid(rows: int, column_tiles: int, sizes: Tiles) -> tuple[int, int]:
    """A grid of about WAVES programs for each multiprocessor. Each keeps to one column of tiles and strides down it.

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
    return {name: size for name, size in sizes.items() if name != "WAVES"} | {"enable_fp_fusion": True}


def shrink(sizes: Tiles) -> Tiles | None:
    """The next sizes that take less shared memory than `sizes`, if there are any."""
    stages = "STAGES" if "STAGES" in sizes else "num_stages"
    if sizes.get(stages, 1) > 1:
        return {**sizes, stages: sizes[stages] - 1}
    if sizes.get("BM", 0) > 16:
        return {**sizes, "BM": sizes["BM"] // 2}
    return None
