"""Large arrays that one of a node's processes works out, and that the others map instead of holding a copy.

They lie in deleted files on the node's disk, so the system frees them with their last user, also after a kill. The
others find them among the maker's open files. Where they cannot, they work the arrays out themselves.
"""

import json
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from xxhash import xxh3_128_hexdigest

from ocularshards.base.files import locked, node_cache
from ocularshards.errors import OcularshardsError

# Returns the next array, given its length and type.
Allocate = Callable[[int, DTypeLike], NDArray[Any]]
# The arrays for fewer rows are not worth sharing.
_LEAST_ROWS = 1 << 22


class _Files:
    """The files of some arrays, which stay open, and noted for other processes, while any of the arrays lives."""

    def __init__(self, note: Path):
        self._note, self._descriptors, self._addresses = note, list[int](), list[tuple[str, int, str]]()
        weakref.finalize(self, _close, self._descriptors, note, os.getpid())

    def allocate(self, length: int, kind: DTypeLike) -> NDArray[Any]:
        path = self._note.with_suffix(f".{len(self._descriptors)}")
        self._descriptors.append(descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
        self._addresses.append((f"/proc/{os.getpid()}/fd/{descriptor}", length, np.dtype(kind).str))
        path.unlink()
        try:
            # A full disk would otherwise end the process with a bus error.
            os.posix_fallocate(descriptor, 0, max(1, length * np.dtype(kind).itemsize))
        except OSError as error:
            raise OcularshardsError(f"Cannot write to {path.parent}: {error.strerror}. Set TMPDIR.") from None
        memory = _Mapping(descriptor, 0)
        memory.files = self
        # Large pages fill three times as fast, where the system has them.
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, kind, length)

    def publish(self) -> None:
        self._note.write_text(json.dumps(self._addresses))


class _Mapping(mmap.mmap):
    files: _Files


def shared_arrays(key: Callable[[], str], rows: int, fill: Callable[[Allocate], object]) -> list[NDArray[Any]]:
    """Return the arrays that `fill` allocates and fills, in that order. Nobody may change them afterwards.

    Args:
        key: Returns a text that names all that the arrays depend on.
        rows: About how long they are.
        fill: Is not called if a living process of this node has the arrays.
    """
    if sys.platform != "linux" or rows < _LEAST_ROWS:
        return _filled(fill, np.empty)
    note = node_cache() / f"arrays-{xxh3_128_hexdigest(key().encode())}.json"
    with locked(note.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            addresses = enumerate(json.loads(note.read_bytes()))
            return [_mapped(f"{note.stem}.{at}", *address) for at, address in addresses]
        files = _Files(note)
        arrays = _filled(fill, files.allocate)
        files.publish()
    return arrays


def _filled(fill: Callable[[Allocate], object], allocate: Allocate) -> list[NDArray[Any]]:
    arrays = []

    def noting(length: int, kind: DTypeLike) -> NDArray[Any]:
        arrays.append(allocate(length, kind))
        return arrays[-1]

    fill(noting)
    return arrays


def _mapped(name: str, path: str, length: int, kind: str) -> NDArray[Any]:
    """Map another process's array. Its number and that of its file may have been given to others since."""
    if name not in str(Path(path).readlink()):
        raise FileNotFoundError(path)
    with Path(path).open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), kind, length)


def _close(descriptors: list[int], note: Path, maker: int) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
    if os.getpid() == maker:
        note.unlink(missing_ok=True)
