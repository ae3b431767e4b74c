"""What every source gives: a table of its faces, and a record for each."""

import io
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.cropping.geometry import BOX, LANDMARKS
from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.cropping.status import Rejected, Status
from ocularshards.options import BuildOptions
from ocularshards.sources.readers import recordio

# The `origin` of landmarks that only showed a face to be far too small. No crop is cut by them.
ROUGH = "glance"


class Workers(Protocol):
    def map(self, function: Callable[[Any], Any], tasks: Iterable[Any]) -> Iterator[Any]:
        """Results in the order in which they finish."""


@dataclass(frozen=True, slots=True)
class Request:
    """What to read, and what a source that can only be read in order may use to spool its photos."""

    path: Path
    options: BuildOptions
    scratch: Path
    workers: Workers
    # Marks the rows of a landmark table whose photos the filters drop unseen.
    drops: Callable[[pa.Table], NDArray[np.bool_]]


@dataclass(frozen=True, slots=True)
class Catalog:
    """A source's faces, a row each, in an order that does not depend on the file system.

    `faces` has `source`, `identity` and `file` (relative to `root`; null where a list names a photo that is absent).
    It may have: `offset` and `size` for a photo inside a larger file (a RecordIO record has no size); landmarks with
    their `origin` and `score`; a box; `status` for what the source drops itself; `spacing` as a share of the usual eye
    spacing; `side` and `face` for eyes that are already cut out; and `pose` and `position`.
    """

    format: str
    dataset: str
    root: Path
    faces: pa.Table
    split: str | None = None
    # The file that the landmarks came from, or that was looked for in vain.
    landmark_file: Path | None = None
    # Whether each photo is a face crop already.
    aligned: bool = False
    # Tables of the source's own protocol, by their name in the set.
    tables: dict[str, pa.Table] = field(default_factory=dict)

    @property
    def has_template(self) -> bool:
        """Whether the landmarks are only those that all faces were aligned to."""
        return self.aligned and self.landmark_file is None

    @property
    def expected_table(self) -> Path:
        """Where a source that has no landmarks would keep them."""
        return self.landmark_file or self.root / "landmarks.csv"


class Face(NamedTuple):
    file: str
    offset: int | None = None
    size: int | None = None
    landmarks: list[float] | None = None
    box: list[float] | None = None
    spacing: float | None = None
    side: str | None = None
    rough: bool = False

    def open(self, root: Path) -> io.FileIO:
        return io.FileIO(f"{root}/{self.file}")

    def read(self, root: Path) -> bytes:
        try:
            with self.open(root) as file:
                if self.offset is not None and self.size is None:
                    return recordio.read_record(file, self.offset).payload
                size = os.fstat(file.fileno()).st_size if self.size is None else self.size
                if size > MAX_BYTES:
                    raise Rejected(Status.too_large)
                if self.offset:
                    file.seek(self.offset)
                data = file.read(size)
                # Network file systems may give less than was asked for.
                while len(data) < size and (more := file.read(size - len(data))):
                    data += more
                return data
        except OSError as error:
            raise Rejected(Status.unreadable) from error
        except recordio.BadRecord:
            raise Rejected(Status.corrupt) from None


def faces_of(table: pa.Table) -> list[Face]:
    def column(name: str) -> list[Any]:
        values: list[Any] = table[name].to_pylist() if name in table.column_names else [None] * len(table)
        return values

    def vectors(names: tuple[str, ...]) -> list[Any]:
        rows = zip(matrix(table, names).tolist(), has(table, names[0]), strict=True)
        return [values if present else None for values, present in rows]

    columns = [
        *map(column, ("file", "offset", "size")),
        vectors(LANDMARKS),
        vectors(BOX),
        *map(column, ("spacing", "side")),
        are_rough(table).tolist(),
    ]
    return [Face(*values) for values in zip(*columns, strict=True)]


def has(table: pa.Table, name: str) -> NDArray[np.bool_]:
    """Which rows have a value in a column that the table may lack."""
    return np.asarray(pc.is_valid(table[name])) if name in table.column_names else np.zeros(len(table), bool)


def are_rough(table: pa.Table) -> NDArray[np.bool_]:
    """Which rows have rough landmarks, and no box to be cut by instead."""
    if "origin" not in table.column_names:
        return np.zeros(len(table), bool)
    return np.asarray(pc.is_in(table["origin"], pa.array([ROUGH])), np.bool_) & ~has(table, BOX[0])


def matrix(table: pa.Table, names: tuple[str, ...]) -> NDArray[np.float32]:
    """Columns side by side, with NaN for what is absent."""
    values = np.full((len(table), len(names)), np.nan, np.float32)
    for number, name in enumerate(names):
        if name in table.column_names:
            values[:, number] = table[name]
    return values


def constant(value: str, rows: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(rows, np.int8), [value])
