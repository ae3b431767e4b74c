"""Reading photos ahead of their use, so that a cold disk works while others are cropped."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from ocularshards.cropping.status import Rejected, Status
from ocularshards.errors import OcularshardsError
from ocularshards.sources.catalog import Face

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
    """In order. Several are read in a row, which keeps the kernel's code and libjpeg's from evicting each other."""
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
    """A read that fails is tried again at once, and after pauses for as long as the fault may pass."""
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
    """A dropped mount leaves an empty folder, or none."""
    with suppress(OSError), os.scandir(folder) as entries:
        return any(entries)
    return False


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
