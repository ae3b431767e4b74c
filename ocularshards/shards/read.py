"""Reading crops by blocks, from a folder or a URL. Threads fetch them ahead, check them, and fetch wrong ones again.

A shard is cut into blocks of about `BLOCK_CROPS` neighbouring crops. Faces were dealt to shards, and placed in them, at
random. So each block is a random sample of its set, and one read of a megabyte or two fetches it.
"""

import math
import os
import sys
import weakref
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.base.threads import Background
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import INDEX, Shard
from ocularshards.shards.store import Block, Crops, LocalCopy, Store, pause_before

# The order of a stored run depends on this.
BLOCK_CROPS = 256
PLACE = np.dtype([("block", "i4"), ("size", "i4"), ("offset", "i8"), ("checksum", "u8")])
_CHUNK = 1 << 22


@dataclass(frozen=True, slots=True)
class Groups:
    """Some crops, numbered from 0, grouped by their blocks."""

    # The crops of block b, in ascending order, are members[starts[b] : starts[b + 1]].
    members: NDArray[np.int32]
    starts: NDArray[np.int64]
    # The blocks of shard s are those from first_blocks[s] up to first_blocks[s + 1].
    first_blocks: NDArray[np.int64]

    @classmethod
    def of(cls, blocks: NDArray[np.int32], first_blocks: NDArray[np.int64]) -> Groups:
        """From each crop's block. It is a counting sort in chunks: `argsort` would need three times the memory."""
        count = int(first_blocks[-1])
        chunks = [(at, blocks[at : at + _CHUNK]) for at in range(0, len(blocks), _CHUNK)]
        starts = np.zeros(count + 1, np.int64)
        for _, chunk in chunks:
            starts[1:] += np.bincount(chunk, minlength=count)
        starts = starts.cumsum()
        members, next_free = np.empty(len(blocks), np.int32), starts[:-1].copy()
        for at, chunk in chunks:
            keys = chunk.astype(np.int64) << 32 | np.arange(at, at + len(chunk))
            keys.sort()
            sizes = np.bincount(chunk, minlength=count)
            shifts = next_free - (sizes.cumsum() - sizes)
            members[np.repeat(shifts, sizes) + np.arange(len(chunk))] = keys & 0xFFFFFFFF
            next_free += sizes
        return cls(members, starts, first_blocks)

    def __getitem__(self, block: int) -> NDArray[np.int32]:
        return self.members[self.starts[block] : self.starts[block + 1]]


class Layout:
    """Of the crops of one set, or of several, whose rows follow one another."""

    def __init__(self, stores: Sequence[Store]):
        self.stores = stores
        self._shards = [(store, shard) for store in stores for shard in store.manifest.shards]
        block_counts = np.array([math.ceil(shard.crops / BLOCK_CROPS) for _, shard in self._shards])
        shard_sizes = np.array([shard.size for _, shard in self._shards])
        self.first_blocks = np.append(0, block_counts.cumsum())
        self._shard_of_block = np.repeat(np.arange(len(self._shards)), block_counts)
        self._starts = shard_sizes[self._shard_of_block]
        self._ends = np.zeros_like(self._starts)
        # For each row.
        self.places = np.empty(sum(store.manifest.counts.crops for store in stores), PLACE)
        row = first_shard = 0
        for store in stores:
            numbers = {shard.name: number for number, shard in enumerate(store.manifest.shards, first_shard)}
            index = pq.ParquetFile(store.open_table(store.manifest.table(INDEX)), read_dictionary=["shard"])
            for batch in index.iter_batches(1 << 18, columns=["shard", "size", "offset", "checksum"]):
                names = batch["shard"]
                shards = np.array([numbers[name] for name in names.dictionary.to_pylist()])[names.indices]
                offsets, sizes = np.asarray(batch["offset"]), np.asarray(batch["size"])
                blocks = self.first_blocks[shards] + offsets * block_counts[shards] // shard_sizes[shards]
                np.minimum.at(self._starts, blocks, offsets)
                np.maximum.at(self._ends, blocks, offsets + sizes)
                part = self.places[row : row + len(batch)]
                part["block"], part["size"], part["offset"], part["checksum"] = (
                    blocks,
                    sizes,
                    offsets,
                    batch["checksum"],
                )
                row += len(batch)
            first_shard += len(numbers)

    @property
    def shard_count(self) -> int:
        return len(self._shards)

    @property
    def block_count(self) -> int:
        return len(self._starts)

    @property
    def size(self) -> int:
        """The bytes of all the sets' files."""
        return sum(store.manifest.size for store in self.stores)

    def block(self, number: int) -> tuple[Store, Block]:
        store, shard = self._shards[self._shard_of_block[number]]
        return store, Block(shard, int(self._starts[number]), int(self._ends[number]))

    def shards(self) -> Iterator[tuple[Store, Shard, range]]:
        """Each with the numbers of its blocks."""
        for (store, shard), (first, end) in zip(self._shards, pairwise(self.first_blocks.tolist()), strict=True):
            yield store, shard, range(first, end)

    def largest_fetch(self) -> int:
        """The most bytes that one block takes in a cache."""
        largest = np.maximum.reduceat(self._ends - self._starts, self.first_blocks[:-1]).tolist()
        extents = (
            store.extent(Block(shard, 0, size)) for (store, shard), size in zip(self._shards, largest, strict=True)
        )
        return max(extent.end for extent in extents)

    def group(self, rows: NDArray[np.integer]) -> Groups:
        """The members are places in `rows`."""
        return Groups.of(self.places["block"][rows], self.first_blocks)


Rows = NDArray[np.integer]
Fetch = Future[LocalCopy]
# Where no more than this share of a set is read, the cache holds only the wanted crops.
_SPARSE_SHARE = 0.25


class _Announced(NamedTuple):
    crops: Crops
    # By block.
    fetches: dict[int, Fetch]


class Reader:
    """The base of the two below, which differ in what they fetch for a batch, and for how long they keep it."""

    def __init__(self, layout: Layout):
        self._layout = layout
        self._files = OpenFiles(layout.shard_count)
        self._threads = max(store.threads for store in layout.stores)

    def batches(self, batches: Iterable[Rows], ahead: int) -> Generator[list[bytes]]:
        """The stored JPEGs of each batch of rows. What the next `ahead` batches need is fetched meanwhile."""
        pool, waiting = Background(self._threads), deque[_Announced]()
        try:
            for rows in batches:
                crops = self._layout.places[rows]
                waiting.append(_Announced(crops, self._announce(crops, pool)))
                if len(waiting) > ahead:
                    yield self._collect(*waiting.popleft())
            while waiting:
                yield self._collect(*waiting.popleft())
        finally:
            for batch in waiting:
                for fetch in batch.fetches.values():
                    fetch.cancel()

    def _announce(self, crops: Crops, pool: Background) -> dict[int, Fetch]:
        raise NotImplementedError

    def _collect(self, crops: Crops, fetches: dict[int, Fetch]) -> list[bytes]:
        raise NotImplementedError

    def _fetch(self, block: int, crops: Crops) -> LocalCopy:
        """A copy of at least those of `crops` that are in the block."""
        raise NotImplementedError

    def _await(self, block: int, crops: Crops, fetch: Fetch) -> LocalCopy:
        # One that gave up before it was needed may have met an outage that is over.
        if fetch.done() and (fetch.cancelled() or fetch.exception()):
            return self._fetch(block, crops)
        return fetch.result()

    def _read(self, crops: Crops, copies: dict[int, LocalCopy]) -> list[bytes]:
        jpegs: list[bytes] = []
        for block, size, offset, checksum in crops.tolist():
            jpeg = self._take(copies[block], offset, size)
            if xxh3_64_intdigest(jpeg) != checksum:
                jpeg = self._read_again(crops, len(jpegs), copies)
            jpegs.append(jpeg)
        return jpegs

    def _take(self, copy: LocalCopy, offset: int, size: int) -> bytes:
        """Nothing, where the file cannot be read."""
        path, start, moved, data = copy
        place = offset - start if moved is None else moved[offset]
        if data is not None:
            return data[place : place + size]
        try:
            return self._files.read(path, place, size)
        except OSError:
            return b""

    def _read_again(self, crops: Crops, at: int, copies: dict[int, LocalCopy]) -> bytes:
        """After wrong bytes, a failed read, or an eviction."""
        number, size, offset, checksum = crops[at].tolist()
        store, block = self._layout.block(number)
        for attempt in range(store.reads_until_damaged):
            pause_before(attempt)
            self._files.close(copies[number].path)
            store.discard(block, copies[number])
            copies[number] = self._fetch(number, crops)
            # The store's own read is patient, and says what is wrong.
            jpeg = self._take(copies[number], offset, size) or store.read(block.shard, offset, offset + size)
            if xxh3_64_intdigest(jpeg) == checksum:
                return jpeg
        store.discard(block, copies[number])
        store.check_sizes()
        raise OcularshardsError(
            f"{store.where(block.shard)} is damaged: the crop at byte {offset} has changed since it was built."
        )


class StreamReader(Reader):
    """For an order that keeps to a few blocks at a time. A block is read once, and held until its last crop.

    Args:
        layout: Of the sets.
        rows: All that will be read.
        held_out: A reader of a few other rows. While a block is at hand, that reader's crops are copied out of it, so
            that they need no fetch of their own.
    """

    def __init__(self, layout: Layout, rows: Rows, held_out: StreamReader | None = None):
        super().__init__(layout)
        self._rows, self._held_out = rows, held_out
        self._sparse_groups = layout.group(rows) if len(rows) <= _SPARSE_SHARE * len(layout.places) else None
        self._fetches: dict[int, Fetch] = {}
        self._copies: dict[int, LocalCopy] = {}
        # For each block, how many announced batches have still to read from it.
        self._users: Counter[int] = Counter()

    def _announce(self, crops: Crops, pool: Background) -> dict[int, Fetch]:
        blocks = dict.fromkeys(crops["block"].tolist())
        self._users.update(blocks.keys())
        new = {block: pool.submit(partial(self._fetch, block, crops)) for block in blocks if block not in self._fetches}
        self._fetches |= new
        return new

    def _collect(self, crops: Crops, fetches: dict[int, Fetch]) -> list[bytes]:
        for block, fetch in fetches.items():
            self._copies[block] = self._await(block, crops, fetch)
        jpegs = self._read(crops, self._copies)
        for block in set(crops["block"].tolist()):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block], self._fetches[block], self._copies[block]
        return jpegs

    def _fetch(self, block: int, crops: Crops) -> LocalCopy:
        store, extent = self._layout.block(block)
        copy = store.load(extent, self._few_crops(block))
        held = self._held_out._few_crops(block) if self._held_out and store.is_remote else None
        if held is not None:
            # That reader will say what is wrong, when it gets there.
            with suppress(OcularshardsError):
                store.locate(extent, held)
        return copy

    def _few_crops(self, block: int) -> Crops | None:
        """This reader's crops in a block, if there are some, and they are a small part of it."""
        if self._sparse_groups is None:
            return None
        crops = self._layout.places[self._rows[self._sparse_groups[block]]]
        _, (_, start, end) = self._layout.block(block)
        return crops if 0 < 3 * crops["size"].sum() < end - start else None


class RandomReader(Reader):
    """For any order. From a URL it fetches whole blocks if the cache can hold them all, and otherwise single crops."""

    def __init__(self, layout: Layout):
        super().__init__(layout)
        self._keeps_blocks = all(store.room() > layout.size for store in layout.stores)
        self._fetches: dict[int, Fetch] = {}
        self._copies: dict[int, LocalCopy] = {}
        for store, shard, blocks in layout.shards():
            if not store.is_remote:
                self._copies |= dict.fromkeys(blocks, LocalCopy(store.where(shard)))
        self._has_all = len(self._copies) == layout.block_count

    def read(self, rows: Rows) -> list[bytes]:
        """One batch, at once."""
        if self._has_all:
            return self._read(self._layout.places[rows], self._copies)
        (jpegs,) = self.batches([rows], 0)
        return jpegs

    def _announce(self, crops: Crops, pool: Background) -> dict[int, Fetch]:
        fetches = {}
        for block, size, offset, _ in crops.tolist():
            if copy := self._copies.get(block):
                self._files.will_need(copy.path, offset - copy.start, size)
            elif block not in fetches:
                fetches[block] = self._fetches.get(block) or pool.submit(partial(self._fetch, block, crops))
        if self._keeps_blocks:
            self._fetches |= fetches
        return fetches

    def _collect(self, crops: Crops, fetches: dict[int, Fetch]) -> list[bytes]:
        fetched = {block: self._await(block, crops, fetch) for block, fetch in fetches.items()}
        if self._keeps_blocks:
            self._copies |= fetched
            return self._read(crops, self._copies)
        jpegs = self._read(crops, self._copies | fetched)
        for copy in fetched.values():
            self._files.close(copy.path)
        return jpegs

    def _fetch(self, block: int, crops: Crops) -> LocalCopy:
        store, extent = self._layout.block(block)
        return store.locate(extent, None if self._keeps_blocks else crops[crops["block"] == block])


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
