"""The tile sizes of the kernels: measured ones where there are any for this card, and rules for the rest."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch

from ocularshards.caches import home_cache
from ocularshards.errors import OcularshardsError
from ocularshards.files import publish

Tiles = Mapping[str, int]
Grid = Callable[[Tiles], tuple[int, ...]]
# Measured on an H100. They may not fit another chip's shared memory.
HOPPER_TABLE = Path(__file__).with_name("tiles.json")


class Tiling(NamedTuple):
    """A launch's name in the tables, its grid for any tile sizes, and the sizes to use where none are measured."""

    shape: str
    grid: Grid
    default: Tiles


def own_table() -> Path:
    """Where `ocularshards tune` keeps its results for this kind of card."""
    return home_cache() / "tiles" / f"{re.sub(r'[^a-z0-9]+', '-', torch.cuda.get_device_name().lower())}.json"


@cache
def measured() -> dict[str, Any]:
    """Tile sizes by kernel and shape, and the fastest algorithm by shape. The user's own come before the package's."""
    if not torch.cuda.is_available():
        return {}
    packaged = read_table(HOPPER_TABLE) if torch.cuda.get_device_capability()[0] == 9 else {}
    return packaged | (read_table(own_table()) if own_table().exists() else {})


def read_table(path: Path) -> dict[str, Any]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, dict[str, int] | str])
    except msgspec.DecodeError as error:
        raise OcularshardsError(f"{path} is not a table of tile sizes ({error}). Move it away.") from None


def write_table(path: Path, table: Mapping[str, Any]) -> None:
    lines = [f"{json.dumps(key)}: {json.dumps(table[key])}" for key in sorted(table)]
    publish(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


@cache
def _processors() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def cdiv(length: int, step: int) -> int:
    """As Triton's, which takes thirty times as long outside a kernel."""
    return -(-length // step)


def power_of_two(length: int) -> int:
    """The least that covers `length`."""
    return 1 << (length - 1).bit_length()


def block(length: int, most: int, least: int = 16) -> int:
    """The power of two that covers `length`, within limits."""
    return min(most, max(least, power_of_two(length)))


def spread(rows: int, columns: int, tiles: Tiles) -> tuple[int, int]:
    """A grid of about WAVES programs for each multiprocessor. Each keeps to one column of tiles and strides down it."""
    return columns, max(1, min(cdiv(rows, tiles["BM"]), _processors() * tiles["WAVES"] // columns))


def smaller(sizes: Tiles) -> Tiles | None:
    """The next sizes that take less shared memory, if there are any."""
    stages = "STAGES" if "STAGES" in sizes else "num_stages"
    if sizes.get(stages, 1) > 1:
        return {**sizes, stages: sizes[stages] - 1}
    return {**sizes, "BM": sizes["BM"] // 2} if sizes.get("BM", 0) > 16 else None
