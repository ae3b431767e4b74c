"""Reading photos ahead of their use, so that a cold disk works while others are cropped."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ocularshards.cropping.status import Rejected, Status
from ocularshards.sources.catalog import Face

_AHEAD = 16
# How much to ask for where a photo's size is not known.
_FILE_BYTES, _RECORD_BYTES = 4 << 20, 8 << 10


class Read(NamedTuple):
    face: Face
    # Where this is not `kept`, there are no bytes and the checksum is 0.
    status: Status
    data: bytes
    checksum: int


def read_photos(faces: list[Face], root: Path) -> Iterator[Read]:
    """In order. Several are read in a row, which keeps the kernel's code and libjpeg's from evicting each other."""
    run, held = [], 0
    for face in _announced(faces, root):
        try:
            data = face.read(root)
        except Rejected as rejection:
            run.append(Read(face, rejection.status, b"", 0))
        else:
            run.append(Read(face, Status.kept, data, xxh3_64_intdigest(data)))
            held += len(data)
        if len(run) == _AHEAD or held > _FILE_BYTES:
            yield from run
            run, held = [], 0
    yield from run


def _announced(faces: list[Face], root: Path) -> Iterator[Face]:
    """The faces in order, while Linux is told which are next."""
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
