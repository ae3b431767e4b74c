"""Reading parts of many files, which are kept open as far as the process's limit allows."""

import os
import sys
import weakref
from pathlib import Path


class OpenFiles:
    """It reads no memory map, where a file that is cut short would end the process with a bus error."""

    def __init__(self, expected: int):
        self._most = _most_open(expected)
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)

    def read(self, path: str, offset: int, size: int) -> bytes:
        descriptor = self._descriptors.get(path)
        if descriptor is None:
            if len(self._descriptors) >= self._most:
                with Path(path).open("rb", buffering=0) as file:
                    file.seek(offset)
                    return file.read(size)
            descriptor = self._descriptors[path] = os.open(path, os.O_RDONLY)
        return os.pread(descriptor, size, offset)

    def will_need(self, path: str, offset: int, size: int) -> None:
        """Have the system start on a read from an open file, so that a cold disk serves many at once."""
        if sys.platform == "linux" and path in self._descriptors:
            os.posix_fadvise(self._descriptors[path], offset, size, os.POSIX_FADV_WILLNEED)

    def close(self, path: str) -> None:
        if path in self._descriptors:
            os.close(self._descriptors.pop(path))


def _close_all(descriptors: dict[str, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)


def _most_open(expected: int) -> int:
    """A quarter of the process's files. A set may have more shards than the usual limit, so that is raised."""
    if sys.platform == "win32":
        return 0
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * expected + 256
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return expected if soft < 0 else max(0, soft - 128) // 4
