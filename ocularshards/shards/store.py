"""Where a set's bytes come from: the store of a folder, which is the base of `remote.RemoteStore`, and its retries."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from itertools import count, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

import pyarrow as pa

from ocularshards.base.threads import Background, run_here
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import MANIFEST, File, Manifest, Shard, problem_with

# How long a request is tried for, unless the user of the store decides otherwise.
PATIENCE_SECONDS = 300.0
# An attempt is given up after this long, plus the time of its bytes at the slowest rate. The next gets twice as long.
STALL_SECONDS, _SLOWEST_BYTES_PER_SECOND = 5.0, 1 << 20
# A client that notices stalls goes on for this many times as long while bytes trickle in.
TRICKLE_FACTOR = 8
NO_ANSWER = "no answer"
_LONGEST_PAUSE_SECONDS = 5.0
CHUNK_BYTES = 8 << 20
# Crops that are less than this share of their block are read one by one.
_FEW = 1 / 8
# The offset in its shard and the size of each of some crops.
Spans = list[tuple[int, int]]


class Unreachable(OcularshardsError):
    """A failure of the whole store, and not of one file."""


class WrongLength(Exception):
    CAUSE = "it is not as long as it was built, and may have been copied in part"


class Block(NamedTuple):
    """The bytes of some neighbouring crops: what is read, fetched and cached at a time."""

    shard: Shard
    start: int
    end: int

    def is_more_than_needed_for(self, spans: Spans) -> bool:
        return sum(size for _, size in spans) < _FEW * (self.end - self.start)

    def cut(self, data: memoryview, spans: Spans) -> list[bytes]:
        """Return some crops out of the block's bytes."""
        return [data[offset - self.start : offset - self.start + size].tobytes() for offset, size in spans]


class Storage:
    """A folder or a URL, whose requests may fail or hang, and are tried again."""

    verb = "read"
    # How many reads of wrong bytes it takes to call a file damaged.
    reads_until_damaged = 2
    # The longest that requests have taken of late. On a slow link, those are no stalls.
    _usual_seconds = 0.0

    def __init__(self, name: str):
        # The folder, or the URL without its secrets.
        self.name = name
        # From the seconds that a request has taken so far to whether to stop trying.
        self.gives_up: Callable[[float], bool] = lambda seconds: seconds > PATIENCE_SECONDS

    def retrying[T](self, name: str, action: Callable[[float], T], size: int = 0) -> T:
        """Call `action` with the seconds that it may take, until it succeeds, fails for good, or the store gives up."""
        started, cause, wrong_lengths = time.monotonic(), NO_ANSWER, 0
        allowed = max(STALL_SECONDS + size / _SLOWEST_BYTES_PER_SECOND, 3 * self._usual_seconds)

        def ends_within(attempt: Future[T], seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not attempt.done() and wait([attempt], max(0, min(0.25, deadline - time.monotonic()))).not_done:
                if self.gives_up(time.monotonic() - started):
                    raise Unreachable(f"Cannot {self.verb} {self.name}/{name}: {cause}.")
                if time.monotonic() >= deadline:
                    return False
            return True

        for number in count():
            # A request that hangs cannot be interrupted. So it gets a thread, unless it is sure to end in good time.
            is_safe = not number and self._ends_by_itself() and not self.gives_up(2 * TRICKLE_FACTOR * allowed)
            begun, attempt = time.monotonic(), (run_here if is_safe else Background(1).submit)(partial(action, allowed))
            has_ended = ends_within(attempt, math.inf if self._ends_by_itself() else allowed)
            error = attempt.exception() if has_ended else TimeoutError()
            if error is None:
                self._usual_seconds = max(0.9 * self._usual_seconds, time.monotonic() - begun)
                return attempt.result()
            cause, lasting = self._explain(error)
            allowed *= 2 if cause == NO_ANSWER else 1
            wrong_lengths = wrong_lengths + 1 if cause == WrongLength.CAUSE else 0
            message = f"Cannot {self.verb} {self.name}/{name}: {cause}."
            if wrong_lengths >= self.reads_until_damaged or (lasting and isinstance(error, FileNotFoundError)):
                raise OcularshardsError(message)
            if lasting or self.gives_up(time.monotonic() - started):
                raise Unreachable(message)
            # A wait for nothing, so that the store can give up during the pause too.
            ends_within(Future(), _pause_seconds(number))
        raise AssertionError

    def _ends_by_itself(self) -> bool:
        """Tell whether an attempt that stalls fails without a deadline of ours."""
        return False

    def _explain(self, error: BaseException) -> tuple[str, bool]:
        """Return the cause of a failed attempt, and whether waiting cannot mend it."""
        raise NotImplementedError


class Store(Storage):
    """The files of a set in a folder."""

    is_remote = is_compressed = False
    # How many blocks are read at once.
    threads = 4

    def __init__(self, name: str, manifest: Manifest):
        super().__init__(name)
        self.manifest = manifest
        self._checked_tables: set[str] = set()

    def where(self, file: File) -> str:
        return os.path.join(self.name, self._stored(file).name)  # noqa: PTH118 (Path would spoil a URL)

    def check_sizes(self) -> None:
        """Refuse a set with a file that is missing or cut short."""
        for file in self.manifest.files:
            if problem := problem_with(Path(self.name), file, content=False):
                raise OcularshardsError(problem)

    def problem_with(self, file: File) -> str | None:
        """Say how the whole file differs from the manifest, if it does."""
        return problem_with(Path(self.name), file, content=True)

    def open_table(self, file: File) -> pa.NativeFile:
        """Open a table, which is checked against the manifest the first time."""
        if file.name not in self._checked_tables and (problem := self.problem_with(file)):
            raise OcularshardsError(problem)
        self._checked_tables.add(file.name)
        return pa.OSFile(self.where(file))

    def extent(self, block: Block) -> Block:
        """Return what has to be fetched to get a block."""
        return block

    def room(self) -> float:
        """Return how many bytes of the set this node can hold."""
        return math.inf

    def locate(self, block: Block) -> tuple[str, int]:
        """Return a file on this node that holds the block, and the offset in the shard of that file's first byte."""
        return self.where(block.shard), 0

    def load(self, block: Block) -> memoryview:
        """Return the block's bytes, unchecked."""
        return self.read(*block)

    def pick(self, block: Block, spans: Spans) -> list[bytes]:
        """Return some crops of a block, unchecked."""
        if block.is_more_than_needed_for(spans):
            return self.retrying(block.shard.name, lambda _: read_spans(self.where(block.shard), spans))
        return block.cut(self.load(block), spans)

    def keep(self, block: Block, spans: Spans, data: memoryview) -> None:
        """Note that these crops of a block, whose bytes are at hand, will be picked much later."""

    def discard(self, block: Block) -> None:
        """Forget any copy of a block that has given wrong bytes."""

    def read(self, file: File, start: int, end: int) -> memoryview:
        """Return those bytes, after as many attempts as that takes."""
        data = self._request(file, start, end, end - start)
        return data if len(data) == end - start else data[start:end]

    def copy(self, file: File, target: BinaryIO | None, *, threads: int = 1) -> None:
        """Read a whole file in order, check it, and write it to `target` if there is one."""
        for attempt in range(self.reads_until_damaged):
            pause_before(attempt)
            digest = hashlib.sha256()
            if target:
                target.seek(0)
            for chunk in self._chunks(file, threads):
                hashing = (run_here if threads == 1 else Background(1).submit)(partial(digest.update, chunk))
                if target:
                    target.write(chunk)
                hashing.result()
            if digest.hexdigest() == file.sha256:
                return
        raise OcularshardsError(f"{self.where(file)} is damaged: its checksum is not the manifest's.")

    def _stored[T: File](self, file: T) -> T:
        """Return the name and size of what is stored in a file's place."""
        return file

    def _request(self, file: File, start: int, end: int, most: int) -> memoryview:
        """Return those bytes, or the whole file if a server sends that. An attempt gets the time for `most` bytes."""

        def attempt(seconds: float) -> memoryview:
            data = self._read_once(file, start, end, seconds)
            if len(data) not in (end - start, file.size):
                raise WrongLength
            return data

        return self.retrying(file.name, attempt, most)

    def _chunk_starts(self, file: File) -> Iterable[int]:
        return range(0, file.size, CHUNK_BYTES)

    def _chunks(self, file: File, threads: int) -> Iterator[memoryview]:
        spans = pairwise([*self._chunk_starts(file), file.size])
        return Background(threads).ahead(lambda span: self.read(file, *span), spans, threads)

    def _read_once(self, file: File, start: int, end: int, seconds: float) -> memoryview:
        return read_part(self.where(file), start, end - start)

    def _explain(self, error: BaseException) -> tuple[str, bool]:
        if isinstance(error, WrongLength):
            self.check_sizes()
            return WrongLength.CAUSE, False
        if isinstance(error, TimeoutError):
            return NO_ANSWER, False
        if not isinstance(error, OSError):
            raise error
        # A mount that has dropped has no manifest either.
        is_mounted = os.path.exists(f"{self.name}/{MANIFEST}")  # noqa: PTH110
        return str(error.strerror), is_mounted and isinstance(error, FileNotFoundError | PermissionError)


def read_part(path: str, start: int, size: int) -> memoryview:
    """Return a large part of a file, in memory that Arrow uses again. New pages would cost more than the read."""
    data = memoryview(pa.allocate_buffer(size)).cast("B")
    with Path(path).open("rb") as file:
        file.seek(start)
        return data[: file.readinto(data)]


def read_spans(path: str, spans: Spans, start: int = 0) -> list[bytes]:
    """Return parts of a shard from a file that holds it from byte `start` on."""
    parts = []
    with Path(path).open("rb", buffering=0) as file:
        for offset, size in spans:
            file.seek(offset - start)
            parts.append(file.read(size))
    return parts


def _pause_seconds(attempt: int) -> float:
    return float(min(_LONGEST_PAUSE_SECONDS, 0.05 * 2 ** min(attempt, 10)))


def pause_before(attempt: int) -> None:
    if attempt > 0:
        time.sleep(_pause_seconds(attempt))
