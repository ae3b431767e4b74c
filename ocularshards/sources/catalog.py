"""What every source gives: a table of its faces, the filters on that table, and each face's photo."""

import errno
import io
import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.cropping.geometry import BOX, LANDMARKS, far_too_small, screen
from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.cropping.status import Rejected, Status
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.options import BuildOptions
from ocularshards.sources import recordio
from ocularshards.tables.text import has, matrix

# The stored `origin` of landmarks that only showed a face to be far too small. No crop is cut by them.
ROUGH = "glance"
_CHUNK = 1 << 17


@dataclass(frozen=True, slots=True)
class Filters:
    """The limits on a face's size and pose. The defaults keep every face."""

    min_eye_distance: float = 0.0
    max_nose_offset: float | None = None

    def under(self, options: BuildOptions) -> Filters:
        """Return the filters with the limits that the user has set. Face crops, and --keep-all, have no others."""
        defaults = Filters() if options.keep_all or options.crop != "eyes" else self
        distance, offset = options.min_eye_distance, options.max_nose_offset
        if distance is None:
            distance = defaults.min_eye_distance
        if offset is None:
            offset = defaults.max_nose_offset
        return Filters(distance, None if offset == math.inf else offset)

    def statuses(self, faces: pa.Table) -> NDArray[np.uint8]:
        """Return each face's status. One with rough landmarks is kept for the detector, unless it is far too small."""
        statuses = np.zeros(len(faces), np.uint8)
        for at in range(0, len(faces), _CHUNK):
            part = faces.slice(at, _CHUNK)
            landmarks = matrix(part, LANDMARKS[:6])
            statuses[at : at + _CHUNK] = screen(landmarks, self.min_eye_distance, self.max_nose_offset)
            rough = np.flatnonzero(are_rough(part))
            too_small = far_too_small(landmarks[rough], self.min_eye_distance)
            statuses[at + rough] = np.where(too_small, Status.too_small, Status.kept)
        return statuses


PAPER_FILTERS = Filters(50.0, 0.4)


def are_rough(table: pa.Table) -> NDArray[np.bool_]:
    """Return which rows have rough landmarks, and no box to be cut by instead."""
    if "origin" not in table.column_names:
        return np.zeros(len(table), bool)
    return np.asarray(pc.is_in(table["origin"], pa.array([ROUGH])), np.bool_) & ~has(table, BOX[0])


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
    - `side` and `face`, which the content "eyes" must have. `folders.catalog_of` sees to those.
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
        """Return whether the landmarks are only those that all faces were aligned to."""
        return self.content == "aligned faces" and self.landmark_file is None

    @property
    def expected_table(self) -> Path:
        """Return where a source that has no landmarks would keep them."""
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

    @property
    def is_unlocated(self) -> bool:
        """Return whether there are neither landmarks nor a box to cut the photo by."""
        return self.rough or (self.landmarks is None and self.box is None)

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


_AHEAD = 16
# How much to ask for where a photo's size is not known.
_FILE_BYTES, _RECORD_BYTES = 4 << 20, 8 << 10
# The seconds that one run of photos waits for storage that fails, about a minute in all.
_PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 15, 15)
# Waiting does not mend these, while the folder itself is there.
_LASTING = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


class Read(NamedTuple):
    face: Face
    # Where this is not `kept`, there are no bytes and the checksum is 0.
    status: Status
    data: bytes
    checksum: int


def read_photos(faces: list[Face], root: Path) -> Iterator[Read]:
    """Yield the photos in order. Several are read in a row, so the kernel's code and libjpeg's stay in the caches."""
    run, held, pauses = [], 0, iter(_PAUSES)
    for face in _announced(faces, root):
        try:
            data = _read_patiently(face, root, pauses)
        except Rejected as rejection:
            run.append(Read(face, rejection.status, b"", 0))
        else:
            run.append(Read(face, Status.kept, data, xxh3_64_intdigest(data)))
            held += len(data)
        if len(run) == _AHEAD or held > _FILE_BYTES:
            yield from run
            run, held = [], 0
    yield from run


def _read_patiently(face: Face, root: Path, pauses: Iterator[float]) -> bytes:
    """Read a photo. A read that fails is tried again at once, and after pauses while the fault may pass."""
    with suppress(Rejected):
        return face.read(root)
    while True:
        try:
            return face.read(root)
        except Rejected as rejection:
            error = rejection.__cause__
            if not isinstance(error, OSError):
                raise
            gone = not _has_files(root)
            if gone or error.errno not in _LASTING:
                if (pause := next(pauses, None)) is not None:
                    time.sleep(pause)
                    continue
                if gone:
                    raise OcularshardsError(
                        f"{root} has gone away ({error.strerror}). Once it is back, run the same command again."
                    ) from None
            raise


def _has_files(folder: Path) -> bool:
    """Return whether a folder holds anything. A dropped mount leaves an empty folder, or none."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


def _announced(faces: list[Face], root: Path) -> Iterator[Face]:
    """Yield the faces in order, while Linux is told which are next."""
    if sys.platform != "linux":
        yield from faces
        return
    import resource

    before = None
    for start in range(0, len(faces), _AHEAD):
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        # While photos come from the page cache, it would only cost time.
        for face in faces[start + _AHEAD : start + 2 * _AHEAD] if blocks != before else ():
            size = face.size or (_FILE_BYTES if face.offset is None else _RECORD_BYTES)
            with suppress(OSError), face.open(root) as file:
                os.posix_fadvise(file.fileno(), face.offset or 0, size, os.POSIX_FADV_WILLNEED)
        before = blocks
        yield from faces[start : start + _AHEAD]
