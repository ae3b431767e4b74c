"""A folder of fetched files, which a node's processes share and keep within a limit."""

import math
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ocularshards.base.files import StrPath, local_path, locked, node_cache
from ocularshards.base.records import checked
from ocularshards.options import Gigabytes

# Files whose names end so hold the crops of validation. They outlast the others, up to a share of the limit.
KEPT, _KEPT_SHARE = ".kept", 0.2
# A full cache is emptied down to this share, so that it is not listed for every file.
_EMPTIED_TO = 0.9
# The share of the limit that the files last used can count on.
DEPENDABLE_SHARE = _EMPTIED_TO - _KEPT_SHARE
# Without a limit, the cache takes this share of the room that the disk has for it.
_DISK_SHARE = 0.8
_MOST_RESERVED = 64 << 20
_PAGE = 4096


class Cache:
    """A folder in which the files that were used longest ago make room. Nothing is synced: readers check every byte.

    Args:
        folder: Default: on the node's own disk.
        limit: In GB.
    """

    def __init__(self, folder: StrPath | None = None, limit: float | None = None):
        self.folder = node_cache() / "sets" if folder is None else local_path(folder).expanduser().absolute()
        self._given_limit = checked("--cache-limit", limit, Gigabytes | None)
        self._files = self.folder / "ocularshards-blocks"
        self._limit: int | None = None
        # Bytes that this process has entered in the ledger, and not yet used.
        self._reserved = 0
        self._lock = threading.Lock()

    @property
    def limit(self) -> int:
        """Return the limit in bytes. A disk with less room lowers it."""
        if self._limit is None:
            self._make_folder()
            with self._lock, locked(self._files / ".lock"):
                self._tidy(0)
        assert self._limit is not None
        return self._limit

    def find(self, name: str) -> str | None:
        """Return the file's path, if it is here. That counts as a use."""
        path = f"{self._files}/{name}"
        try:
            os.utime(path)
        except FileNotFoundError:
            return None
        return path

    def remove(self, name: str) -> None:
        (self._files / name).unlink(missing_ok=True)

    @contextmanager
    def fetching(self, name: str) -> Iterator[None]:
        """Hold the lock under which one of the node's processes fetches a file, while the others wait.

        Where it fails, a file is only fetched twice. So it is a bare flock: `locked` would take as long as the fetch.
        """
        path = f"{self._files}/.{name}.lock"
        if self._limit is None:
            self._make_folder()
        with ExitStack() as held:
            with suppress(OSError, ImportError):
                import fcntl

                held.callback(os.close, descriptor := os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
                held.callback(self.remove, f".{name}.lock")
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not free it while a forked child lives.
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
            yield

    def add(self, name: str, data: bytes | memoryview) -> str:
        """Write a file, and return its path."""
        with self.adding(name, len(data)) as file:
            file.write(data)
        return f"{self._files}/{name}"

    @contextmanager
    def adding(self, name: str, size: int) -> Iterator[BinaryIO]:
        """Yield a file to write `size` bytes into. It gets its name once the block has ended without an error."""
        # It has its full size from the start, so that it counts. One that a kill leaves is evicted like any other.
        partial = self._files / f"{name}~{secrets.token_hex(4)}"
        try:
            with self._lock:
                if self._reserved < _on_disk(size):
                    with locked(self._files / ".lock"):
                        self._reserve(_on_disk(size))
                        file = _allocated(partial, size)
                else:
                    file = _allocated(partial, size)
                self._reserved -= _on_disk(size)
            with file:
                yield file
            partial.replace(self._files / name)
        except BaseException:
            partial.unlink(missing_ok=True)
            # The disk may have filled up.
            self._limit, self._reserved = None, 0
            raise

    def _make_folder(self) -> None:
        self._files.mkdir(parents=True, exist_ok=True, mode=0o700)

    def _reserve(self, size: int) -> None:
        """Enter `size` more bytes in the file .bytes, which spares us listing all the others each time."""
        descriptor = os.open(self._files / ".bytes", os.O_RDWR | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "r+b", buffering=0) as ledger:
            used = int.from_bytes(ledger.read(8) or b"\xff" * 8)
            if self._limit is None or used + size > self._limit:
                used = self._tidy(size)
            assert self._limit is not None
            # Far from the limit, room is taken for many files at once, which spares them the lock.
            self._reserved = max(size, min(_MOST_RESERVED, (self._limit // 2 - used) // 64))
            ledger.seek(0)
            ledger.write((used + self._reserved).to_bytes(8))

    def _tidy(self, wanted: int) -> int:
        """Set the limit, and evict until `wanted` more bytes fit. Return the bytes that are left in use."""
        files = []
        with os.scandir(self._files) as entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                # A partial file may get its name meanwhile.
                for name in (entry.name, entry.name.partition("~")[0]):
                    with suppress(FileNotFoundError):
                        status = (self._files / name).stat()
                        files.append((status.st_mtime_ns, _on_disk(status.st_size), name))
                        break
        used = sum(size for _, size, _ in files)
        room = used + shutil.disk_usage(self._files).free
        self._limit = int(_DISK_SHARE * room if self._given_limit is None else min(room, self._given_limit * 1e9))
        if not wanted or used + wanted <= self._limit:
            return used
        others, kept_bytes = [], 0
        for _, size, name in sorted(files, reverse=True):
            if name.endswith(KEPT) and kept_bytes + size <= _KEPT_SHARE * self._limit:
                kept_bytes += size
            else:
                others.append((size, name))
        while others and used + wanted > _EMPTIED_TO * self._limit:
            size, name = others.pop()
            self.remove(name)
            used -= size
        return used


def _allocated(path: Path, size: int) -> BinaryIO:
    file = path.open("wb")
    file.truncate(size)
    return file


def _on_disk(size: int) -> int:
    return math.ceil(size / _PAGE) * _PAGE
