"""What every source gives: a table of its faces, and a record for each."""

import io
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from ocularshards.cropping.geometry import BOX, LANDMARKS
from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.cropping.status import Rejected, Status
from ocularshards.machine import Workers
from ocularshards.options import BuildOptions
from ocularshards.sources.filters import PAPER_FILTERS, Filters, are_rough
from ocularshards.sources.readers import recordio
from ocularshards.sources.readers.columns import has, matrix

ATTRIBUTE = "attribute "


@dataclass(frozen=True, slots=True)
class Request:
    """What to read, and what a source that can only be read in order may use to spool its photos."""

    path: Path
    options: BuildOptions
    scratch: Path
    workers: Workers


@dataclass(frozen=True, slots=True)
class Catalog:
    """A source's faces, a row each, in an order that does not depend on the file system.

    `faces` has `source` (the photo's name), `identity` and `file` (relative to `root`; null where a list names a photo
    that is absent). It may also have:

    - `offset` and `size`, for a photo inside a larger file. A RecordIO record has no size.
    - The landmarks `p1x` to `p5y` with their `origin` and `score`, and a box `x`, `y`, `w`, `h`.
    - `status`, for faces that the source itself drops.
    - `spacing`, as a share of the usual eye spacing.
    - `side` and `face`, which the content "eyes" must have. `eyes.catalog_of` sees to those.
    - Attributes, as text, whose names begin with `ATTRIBUTE`. They go into the set's index.
    - `pose` and `position`, which go into the set's tables.
    """

    # The data set's name. Sets of one name share their identities.
    dataset: str
    root: Path
    faces: pa.Table
    # What each image shows: a face anywhere in it, a face that is cut out and aligned, or one eye.
    content: Literal["photos", "aligned faces", "eyes"] = "photos"
    # Those that suit this source, unless the user sets others.
    filters: Filters = PAPER_FILTERS
    # Which of its parts this is, for a source that has several.
    split: str | None = None
    # The file that the landmarks came from, or that was looked for in vain.
    landmark_file: Path | None = None
    # The source's own folds and pairs, by their file's name in the set.
    tables: dict[str, pa.Table] = field(default_factory=dict)
    # Whether the user's table or pattern says who is who, so that the names of the photos alone do not.
    is_labelled: bool = False
    # Its name in `sources.FORMATS`, which `sources.read` fills in.
    format: str = "folders"

    @property
    def has_template(self) -> bool:
        """Whether the landmarks are only those that all faces were aligned to."""
        return self.content == "aligned faces" and self.landmark_file is None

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
