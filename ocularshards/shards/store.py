"""Where a set's bytes come from. This is the store of a folder, and the base of `remote.RemoteStore`."""

import hashlib
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ocularshards.base.threads import Background
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import MANIFEST, File, Manifest, Shard, problem_with, read_manifest

# Records with an `offset` and a `size` in a shard.
Crops = NDArray[np.void]
# How long a read is tried for, unless the user of the store decides otherwise.
PATIENCE_SECONDS = 300.0
# An attempt is given up after this long, plus the time of its bytes at the slowest rate. The next gets twice as long.
_STALL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 5.0, 1 << 20
_LONGEST_PAUSE_SECONDS = 5.0
CHUNK_BYTES = 8 << 20


class Block(NamedTuple):
    """The bytes of some neighbouring crops: what is read, fetched and cached at a time."""

    shard: Shard
    start: int
    end: int


class LocalCopy(NamedTuple):
    """A block's crops, or the wanted ones, in a file on this node and perhaps in memory."""

    path: str
    # The offset in the shard of the copy's first byte.
    start: int = 0
    # For a copy of only some crops, where each offset in the shard has gone.
    moved: dict[int, int] | None = None
    data: bytes | None = None


class Store:
    is_remote = False
    # How many reads of wrong bytes it takes to call a file damaged.
    reads_until_damaged = 2
    # How many blocks are read at once.
    threads = 4
    # The longest that reads have taken of late. On a slow link, those are no stalls.
    _usual_seconds = 0.0

    def __init__(self, name: str, manifest: Manifest):
        # The folder, or the URL without its secrets.
        self.name, self.manifest = name, manifest
        # From the seconds that a read has taken so far to whether to stop trying.
        self.gives_up: Callable[[float], bool] = lambda seconds: seconds > PATIENCE_SECONDS
        self._checked_tables: set[str] = set()

    @classmethod
    def of_folder(cls, folder: Path) -> Store:
        return cls(str(folder), read_manifest(folder))

    def where(self, file: File) -> str:
        return os.path.join(self.name, file.name)  # noqa: PTH118 (Path would spoil a URL)

    def check_sizes(self) -> None:
        """What can be checked at once."""
        for file in self.manifest.files:
            if problem := problem_with(Path(self.name), file, content=False):
                raise OcularshardsError(problem)

    def problem_with(self, file: File) -> str | None:
        """How the whole file differs from the manifest, if it does."""
        return problem_with(Path(self.name), file, content=True)

    def open_table(self, file: File) -> pa.NativeFile:
        """Checked against the manifest."""
        if file.name not in self._checked_tables and (problem := self.problem_with(file)):
            raise OcularshardsError(problem)
        self._checked_tables.add(file.name)
        return pa.OSFile(self.where(file))

    def extent(self, block: Block) -> Block:
        """What has to be fetched to get a block."""
        return block

    def room(self) -> float:
        """How many bytes of the set this node can hold."""
        return math.inf

    def locate(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        """A file on this node that holds the block, or at least these `crops` of it."""
        return LocalCopy(self.where(block.shard))

    def load(self, block: Block, crops: Crops | None = None) -> LocalCopy:
        """The same in memory."""
        path = self.where(block.shard)
        if crops is None:
            return LocalCopy(path, block.start, data=self.read(*block))
        data = self.retrying(block.shard.name, lambda _: read_spans(path, spans_of(crops)))
        return LocalCopy(path, moved=packed_places(crops), data=data)

    def discard(self, block: Block, copy: LocalCopy) -> None:
        """Forget a copy that has given wrong bytes."""

    def read(self, file: File, start: int, end: int) -> bytes:
        """Return those bytes, after as many attempts as that takes."""
        data = self._request(file, start, end, end - start)
        return data if len(data) == end - start else data[start:end]

    def _request(self, file: File, start: int, end: int, most: int) -> bytes:
        """Return those bytes, or the whole file if a server sends that. An attempt gets the time for `most` bytes."""

        def attempt(seconds: float) -> bytes:
            data = self._read_once(file, start, end, seconds)
            if len(data) not in (end - start, file.size):
                raise WrongLength
            return data

        return self.retrying(file.name, attempt, most)

    def copy(self, file: File, target: BinaryIO | None, *, threads: int = 1) -> None:
        """Read a whole file in order, check it, and write it to `target` if there is one."""
        for attempt in range(self.reads_until_damaged):
            pause_before(attempt)
            digest = hashlib.sha256()
            if target:
                target.seek(0)
            for chunk in self._chunks(file, threads):
                digest.update(chunk)
                if target:
                    target.write(chunk)
            if digest.hexdigest() == file.sha256:
                return
        raise OcularshardsError(f"{self.where(file)} is damaged: its checksum is not the manifest's.")

    def retrying[T](self, name: str, action: Callable[[float], T], size: int = 0) -> T:
        """Call `action` with the seconds that it may take, until it succeeds, fails for good, or the store gives up."""
        started, cause = time.monotonic(), "no answer"
        allowed = max(_STALL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND, 3 * self._usual_seconds)

        def succeeds_or_fails(attempt: Future[T], seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while wait([attempt], max(0, min(0.25, deadline - time.monotonic()))).not_done:
                if self.gives_up(time.monotonic() - started):
                    raise Unreachable(f"Cannot read {self.name}/{name}: {cause}.")
                if time.monotonic() >= deadline:
                    return False
            return True

        wrong_lengths = 0
        for number in count():
            # On a thread of its own, because a read that hangs cannot be interrupted.
            begun, attempt = time.monotonic(), Background(1).submit(partial(action, allowed))
            error = attempt.exception() if succeeds_or_fails(attempt, allowed) else TimeoutError()
            if error is None:
                self._usual_seconds = max(0.9 * self._usual_seconds, time.monotonic() - begun)
                return attempt.result()
            if isinstance(error, TimeoutError):
                allowed *= 2
            wrong_lengths = wrong_lengths + 1 if isinstance(error, WrongLength) else 0
            cause, lasting = self._explain(name, error)
            if wrong_lengths >= self.reads_until_damaged or (lasting and isinstance(error, FileNotFoundError)):
                raise OcularshardsError(f"Cannot read {self.name}/{name}: {cause}.")
            if lasting or self.gives_up(time.monotonic() - started):
                raise Unreachable(f"Cannot read {self.name}/{name}: {cause}.")
            # A wait for nothing, so that the store can give up during the pause too.
            succeeds_or_fails(Future(), _pause_seconds(number))
        raise AssertionError

    def _chunks(self, file: File, threads: int) -> Iterator[bytes]:
        pool, reading = Background(threads), deque[Future[bytes]]()
        for start in range(0, file.size, CHUNK_BYTES):
            end = min(file.size, start + CHUNK_BYTES)
            reading.append(pool.submit(partial(self.read, file, start, end)))
            if len(reading) > threads:
                yield reading.popleft().result()
        yield from (chunk.result() for chunk in reading)

    def _read_once(self, file: File, start: int, end: int, seconds: float) -> bytes:
        with Path(self.where(file)).open("rb") as opened:
            opened.seek(start)
            return opened.read(end - start)

    def _explain(self, name: str, error: BaseException) -> tuple[str, bool]:
        """The cause of a failed attempt, and whether waiting cannot mend it."""
        if isinstance(error, WrongLength):
            self.check_sizes()
            return "it is not as long as it was built, and may have been copied in part", False
        if isinstance(error, TimeoutError):
            return "no answer", False
        if not isinstance(error, OSError):
            raise error
        # A mount that has dropped has no manifest either.
        is_mounted = os.path.exists(f"{self.name}/{MANIFEST}")  # noqa: PTH110
        return str(error.strerror), is_mounted and isinstance(error, FileNotFoundError | PermissionError)


def spans_of(crops: Crops, start: int = 0) -> list[tuple[int, int]]:
    """The offset from `start` and the size of each."""
    return [(offset - start, size) for offset, size in crops[["offset", "size"]].tolist()]


def packed_places(crops: Crops) -> dict[int, int]:
    """Where each offset goes when the crops are put one after another."""
    return dict(zip(crops["offset"].tolist(), (crops["size"].cumsum() - crops["size"]).tolist(), strict=True))


def read_spans(path: str, spans: Iterable[tuple[int, int]]) -> bytes:
    parts = []
    with Path(path).open("rb", buffering=0) as file:
        for offset, size in spans:
            file.seek(offset)
            parts.append(file.read(size))
    return b"".join(parts)


class Unreachable(OcularshardsError):
    """The trouble is the store's, and not one file's."""


class WrongLength(Exception):
    pass


def _pause_seconds(attempt: int) -> float:
    return float(min(_LONGEST_PAUSE_SECONDS, 0.05 * 2 ** min(attempt, 10)))


def pause_before(attempt: int) -> None:
    if attempt:
        time.sleep(_pause_seconds(attempt))
