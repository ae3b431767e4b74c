"""Telling Linux which photos are needed soon, so that a cold disk works while others are cropped."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ocularshards.sources.catalog import Face

_AHEAD = 16
# How much to ask for where a photo's size is not known.
_FILE_BYTES, _RECORD_BYTES = 4 << 20, 8 << 10


def announced(faces: list[Face], root: Path) -> Iterator[Face]:
    """The faces in order."""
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
            with suppress(OSError), io.FileIO(f"{root}/{face.file}") as file:
                os.posix_fadvise(file.fileno(), face.offset or 0, size, os.POSIX_FADV_WILLNEED)
        before = blocks
        yield from faces[start : start + _AHEAD]
