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


def shared_arrays(key: Callable[[], str], rows: int, fill: Callable[[Allocate], object]) -> list[NDArray[Any]]:
    """Return the arrays that `fill` allocates and fills, in that order. Nobody may change them afterwards.

    Args:
        key: Returns a text that names all that the arrays depend on.
        rows: About how long they are.
        fill: Is not called if a living process of this node has the arrays.
    """
    arrays: list[NDArray[Any]] = []

    def private(length: int, kind: DTypeLike) -> NDArray[Any]:
        arrays.append(np.empty(length, kind))
        return arrays[-1]

    if sys.platform != "linux" or rows < _LEAST_ROWS:
        fill(private)
        return arrays
    name, addresses = xxh3_128_hexdigest(key().encode()), []
    note = node_cache() / f"arrays-{name}.json"

    def shared(length: int, kind: DTypeLike) -> NDArray[Any]:
        size, path = max(1, length * np.dtype(kind).itemsize), note.with_name(f"{name}-{len(arrays)}")
        with path.open("w+b") as file:
            path.unlink()
            try:
                # A full disk would otherwise end the process with a bus error.
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                raise OcularshardsError(f"Cannot write to {path.parent}: {error.strerror}. Set TMPDIR.") from None
            memory, descriptor = mmap.mmap(file.fileno(), 0), os.dup(file.fileno())
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        weakref.finalize(memory, _close, descriptor, note, os.getpid())
        addresses.append((f"/proc/{os.getpid()}/fd/{descriptor}", length, np.dtype(kind).str))
        arrays.append(np.frombuffer(memory, kind, length))
        return arrays[-1]

    with locked(note.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            return [_mapped(f"{name}-{at}", *address) for at, address in enumerate(json.loads(note.read_bytes()))]
        fill(shared)
        note.write_text(json.dumps(addresses))
    return arrays


def _mapped(name: str, path: str, length: int, kind: str) -> NDArray[Any]:
    """Map another process's array. Its number and that of its file may have been given to others since."""
    if name not in str(Path(path).readlink()):
        raise FileNotFoundError(path)
    with Path(path).open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), kind, length)


def _close(descriptor: int, note: Path, maker: int) -> None:
    os.close(descriptor)
    if os.getpid() == maker:
        note.unlink(missing_ok=True)
