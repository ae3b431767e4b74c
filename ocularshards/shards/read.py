"""The readers of crops, which fetch blocks ahead from a folder or a URL, check each crop, and mend wrong ones.

A shard is cut into blocks of about `BLOCK_CROPS` neighbouring crops. Faces were dealt to shards, and placed in them, at
random. So each block is a random sample of its set, and one read of a megabyte or two fetches it.
"""

import math
import os
import sys
import weakref
from collections import defaultdict, deque
from collections.abc import Buffer, Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from ocularshards.base.memory import Allocate, shared_arrays
from ocularshards.base.threads import Background, map_ahead
from ocularshards.errors import OcularshardsError
from ocularshards.shards.cache import DEPENDABLE_SHARE
from ocularshards.shards.format import INDEX, Shard
from ocularshards.shards.store import Block, Spans, Store, pause_before, read_spans

# The order of a stored run depends on this.
BLOCK_CROPS = 256
_CHUNK = 1 << 21
# Every tar ends with this many zeros.
_TAR_END = 1024
Rows = NDArray[np.integer]


def map_index[T](store: Store, columns: list[str], function: Callable[[slice, pa.Table], T]) -> Iterator[T]:
    """Call `function` in threads with each group of the index's rows. Text comes dictionary-encoded."""
    file = store.open_table(store.manifest.table(INDEX))
    metadata = pq.read_metadata(file)
    starts = list(accumulate((metadata.row_group(at).num_rows for at in range(metadata.num_row_groups)), initial=0))

    def call(at: int) -> T:
        index = pq.ParquetFile(file, metadata=metadata, read_dictionary=columns, pre_buffer=False)
        return function(slice(starts[at], starts[at + 1]), index.read_row_group(at, columns, use_threads=False))

    filled = [at for at, (start, end) in enumerate(pairwise(starts)) if start < end]
    return map_ahead(call, filled, threads=1 if len(filled) < 4 else None)


def chunks(length: int) -> list[slice]:
    """Cut a long array into parts whose temporary copies take little memory."""
    return [slice(at, min(length, at + _CHUNK)) for at in range(0, length, _CHUNK)]


@dataclass(frozen=True, slots=True)
class Groups:
    """Some crops, numbered from 0, grouped by their blocks."""

    # The crops of block b, in ascending order, are members[starts[b] : starts[b + 1]].
    members: NDArray[np.int32]
    starts: NDArray[np.int64]
    # The blocks of shard s are those from first_blocks[s] up to first_blocks[s + 1].
    first_blocks: NDArray[np.int64]

    @classmethod
    def of(cls, blocks: NDArray[np.int32], first_blocks: NDArray[np.int64], allocate: Allocate = np.empty) -> Groups:
        """Group crops by their blocks, in a counting sort by chunks: `argsort` would take much more time and memory."""
        count, parts = int(first_blocks[-1]), chunks(len(blocks))
        members, starts = allocate(len(blocks), np.int32), allocate(count + 1, np.int64)
        starts[:] = 0
        sizes = list(map_ahead(lambda part: np.bincount(blocks[part], minlength=count).astype(np.int32), parts))
        np.cumsum(sum(sizes, starts[1:]), out=starts[1:])

        # The labels of a set mostly ascend already.
        if all((blocks[part.start + 1 : part.stop + 1] >= blocks[:-1][part]).all() for part in parts):
            for part in parts:
                members[part] = np.arange(part.start, part.stop, dtype=np.int32)
            return cls(members, starts, first_blocks)

        def place(job: tuple[slice, NDArray[np.int32], NDArray[np.int64]]) -> None:
            part, own_sizes, next_free = job
            numbers = np.arange(part.start, part.stop, dtype=np.int32)
            keys = blocks[part].astype(np.int64)
            keys <<= 32
            keys |= numbers
            keys.sort()
            places = np.repeat(next_free - (own_sizes.cumsum() - own_sizes) - part.start, own_sizes)
            places += numbers
            members[places] = keys.astype(np.int32)

        deque(map_ahead(place, zip(parts, sizes, accumulate(sizes, initial=starts[:-1]), strict=False)), 0)
        return cls(members, starts, first_blocks)

    def __getitem__(self, block: int) -> NDArray[np.int32]:
        return self.members[self.starts[block] : self.starts[block + 1]]


class Crops(NamedTuple):
    """Where some crops are stored, and their checksums."""

    blocks: list[int]
    offsets: list[int]
    sizes: list[int]
    checksums: list[int]


class Layout:
    """The places of the crops of one set, or of several whose rows follow one another."""

    def __init__(self, stores: Sequence[Store]):
        self.stores = stores
        self._shards = [(store, shard) for store in stores for shard in store.manifest.shards]
        self._block_counts = np.array([math.ceil(shard.crops / BLOCK_CROPS) for _, shard in self._shards])
        self._shard_sizes = np.array([shard.size for _, shard in self._shards])
        self.first_blocks = np.append(0, self._block_counts.cumsum())
        self._shard_of_block = np.repeat(np.arange(len(self._shards)), self._block_counts)
        self._crops = sum(store.manifest.counts.crops for store in stores)
        # Each of the columns has a value for each row.
        self._starts, *self._columns = shared_arrays(lambda: f"layout of {self._key}", self._crops, self._read_index)
        self.blocks, self.offsets = self._columns[:2]
        self._ends = np.roll(self._starts, -1)
        self._ends[self.first_blocks[1:] - 1] = self._shard_sizes - _TAR_END

    @property
    def shard_count(self) -> int:
        return len(self._shards)

    @property
    def block_count(self) -> int:
        return len(self._starts)

    @cached_property
    def size(self) -> int:
        """Return the bytes of all the sets' files."""
        return sum(store.manifest.size for store in self.stores)

    def room(self) -> float:
        """Return how many bytes of the sets this node can hold."""
        return min(store.room() for store in self.stores)

    def fits(self) -> bool:
        """Tell whether this node can hold all of the sets."""
        return self.room() > self.size

    def crops(self, rows: Rows) -> Crops:
        return Crops(*(column.take(rows).tolist() for column in self._columns))

    def spans(self, rows: Rows) -> Spans:
        crops = self.crops(rows)
        return list(zip(crops.offsets, crops.sizes, strict=True))

    def block(self, number: int) -> tuple[Store, Block]:
        store, shard = self._shards[self._shard_of_block[number]]
        return store, Block(shard, int(self._starts[number]), int(self._ends[number]))

    def shards(self) -> Iterator[tuple[Store, Shard, range]]:
        """Yield each shard with its store and the numbers of its blocks."""
        for (store, shard), (first, end) in zip(self._shards, pairwise(self.first_blocks.tolist()), strict=True):
            yield store, shard, range(first, end)

    def largest_fetch(self) -> int:
        """Return the most bytes that one block takes in a cache."""
        largest = np.maximum.reduceat(self._ends - self._starts, self.first_blocks[:-1]).tolist()
        extents = (
            store.extent(Block(shard, 0, size)) for (store, shard), size in zip(self._shards, largest, strict=True)
        )
        return max(extent.end for extent in extents)

    def group(self, rows: Rows) -> Groups:
        """Group rows by their blocks. The members are places in `rows`."""
        members, starts = shared_arrays(
            lambda: f"groups of {self._key}, {rows.dtype} {xxh3_128_hexdigest(np.ascontiguousarray(rows).data)}",
            len(rows),
            lambda allocate: Groups.of(self._blocks_of(rows), self.first_blocks, allocate),
        )
        return Groups(members, starts, self.first_blocks)

    def _blocks_of(self, rows: Rows) -> NDArray[np.int32]:
        blocks = np.empty(len(rows), np.int32)
        deque(map_ahead(lambda part: np.copyto(blocks[part], self.blocks.take(rows[part])), chunks(len(rows))), 0)
        return blocks

    @property
    def _key(self) -> str:
        return " ".join(store.manifest.checksum for store in self.stores)

    def _read_index(self, allocate: Allocate) -> None:
        """Allocate and fill the first offset of each block, and then the columns of `Crops`."""
        # `prefetch` does not need this, and starts 50 ms sooner without it.
        import pyarrow.compute as pc

        starts = allocate(len(self._shard_of_block), np.int64)
        starts[:] = self._shard_sizes[self._shard_of_block] - _TAR_END
        offset_type = np.int32 if self._shard_sizes.max() < 2**31 else np.int64
        columns = [allocate(self._crops, kind) for kind in (np.int32, offset_type, np.int32, np.uint64)]

        def read(first: int, first_shard: int, all_names: pa.Array, rows: slice, table: pa.Table) -> tuple[Rows, Rows]:
            names, offsets = table["shard"].combine_chunks(), np.asarray(table["offset"])
            shards = first_shard + np.asarray(pc.index_in(names.dictionary, all_names))
            codes = np.asarray(names.indices).astype(np.intp)
            # Floats give the whole part of this quotient exactly, and divide several times as fast.
            places = offsets * self._block_counts[shards].take(codes) / self._shard_sizes[shards].take(codes)
            blocks = places.astype(np.intp) + self.first_blocks[shards].take(codes)
            for column, values in zip(columns, (blocks, offsets, table["size"], table["checksum"]), strict=True):
                column[first:][rows] = values
            # Few are left for the one thread that lowers the starts.
            lower = np.flatnonzero(offsets < starts.take(blocks))
            return blocks[lower], offsets[lower]

        first_row = first_shard = 0
        for store in self.stores:
            all_names = pa.array([shard.name for shard in store.manifest.shards])
            reading = partial(read, first_row, first_shard, all_names)
            for blocks, offsets in map_index(store, ["shard", "offset", "size", "checksum"], reading):
                np.minimum.at(starts, blocks, offsets)
            first_row, first_shard = first_row + store.manifest.counts.crops, first_shard + len(all_names)


class Reader[T, Jpeg: Buffer]:
    """The base of the three below, which differ in what they fetch of a block, and for how long they keep it."""

    def __init__(self, layout: Layout):
        self._layout = layout
        self._threads = max(store.threads for store in layout.stores)

    def batches(self, batches: Iterable[Rows], ahead: int) -> Generator[list[Jpeg | bytes]]:
        """Yield the stored JPEGs of each batch of rows. What the next `ahead` batches need is fetched meanwhile."""
        pool, waiting = Background(self._threads), deque[tuple[Crops, dict[int, tuple[Callable[[], T], Future[T]]]]]()

        def next_batch() -> list[Jpeg | bytes]:
            crops, fetches = waiting.popleft()
            return self._checked(crops, self._collect(crops, {at: _result(*each) for at, each in fetches.items()}))

        try:
            for number, rows in enumerate(batches):
                jobs = self._announce(crops := self._layout.crops(rows))
                waiting.append((crops, {block: (job, pool.submit(job)) for block, job in jobs.items()}))
                # The first batch has the line to itself.
                if len(waiting) > ahead or not number:
                    yield next_batch()
            while waiting:
                yield next_batch()
        finally:
            for _, fetches in waiting:
                for _, future in fetches.values():
                    future.cancel()

    def read(self, rows: Rows) -> list[Jpeg | bytes]:
        """Return the stored JPEGs of one batch."""
        (jpegs,) = self.batches([rows], 0)
        return jpegs

    def _announce(self, crops: Crops) -> dict[int, Callable[[], T]]:
        """Return by block the fetches that a coming batch needs."""
        raise NotImplementedError

    def _collect(self, crops: Crops, fetched: dict[int, T]) -> list[Jpeg]:
        """Return the batch's JPEGs unchecked, given the results of its fetches."""
        raise NotImplementedError

    def _forget(self, block: int) -> None:
        """Drop what is known of a block that has given wrong bytes."""

    def _checked(self, crops: Crops, jpegs: list[Jpeg]) -> list[Jpeg | bytes]:
        if list(map(xxh3_64_intdigest, jpegs)) == crops.checksums:
            return [*jpegs]
        return [self._mended(*crop) for crop in zip(jpegs, *crops, strict=True)]

    def _mended(self, jpeg: Jpeg, number: int, offset: int, size: int, checksum: int) -> Jpeg | bytes:
        """Return a crop, read again after wrong bytes, a failed read, or an eviction."""
        if xxh3_64_intdigest(jpeg) == checksum:
            return jpeg
        self._forget(number)
        store, block = self._layout.block(number)
        # The first look is into the cache as it is: the block may have been fetched again for another crop.
        for attempt in range(store.reads_until_damaged + 1):
            pause_before(attempt - 1)
            store.locate(block)
            if xxh3_64_intdigest(again := store.pick(block, [(offset, size)])[0]) == checksum:
                return again
            store.discard(block)
        store.check_sizes()
        raise OcularshardsError(
            f"{store.where(block.shard)} is damaged: the crop at byte {offset} has changed since it was built."
        )


def _result[T](job: Callable[[], T], future: Future[T]) -> T:
    """Wait for a fetch. One that gave up before it was needed may have met an outage that is over."""
    return job() if future.done() and future.exception() else future.result()


class StreamReader(Reader[tuple[int, memoryview], memoryview]):
    """A reader for an order that keeps to a few blocks at a time. A block is read once, and held until its last crop.

    The JPEGs are views of their blocks.

    Args:
        layout: The places of the crops.
        held_out: Rows that `PickingReader.scan` will read much later. Where the blocks will have left the cache by
            then, or are compressed in it, their crops are kept as the blocks pass by.
    """

    def __init__(self, layout: Layout, held_out: Rows | None = None):
        super().__init__(layout)
        is_at_hand = layout.fits() and not any(store.is_compressed for store in layout.stores)
        self._held_out = None if held_out is None or is_at_hand else (held_out, layout.group(held_out))
        # The first offset and the bytes of each block in use, and the last announced batch that needs it.
        self._blocks: dict[int, tuple[int, memoryview]] = {}
        self._last_uses: dict[int, int] = {}
        self._announced = self._collected = 0

    def _announce(self, crops: Crops) -> dict[int, Callable[[], tuple[int, memoryview]]]:
        self._announced += 1
        uses = dict.fromkeys(crops.blocks, self._announced)
        new = [block for block in uses if block not in self._last_uses]
        self._last_uses |= uses
        return {block: partial(self._load, block) for block in new}

    def _collect(self, crops: Crops, fetched: dict[int, tuple[int, memoryview]]) -> list[memoryview]:
        self._blocks |= fetched
        places = zip(map(self._blocks.__getitem__, crops.blocks), crops.offsets, crops.sizes, strict=True)
        jpegs = [data[offset - start : offset - start + size] for (start, data), offset, size in places]
        self._collected += 1
        for block in [block for block in self._blocks if self._last_uses[block] == self._collected]:
            del self._blocks[block], self._last_uses[block]
        return jpegs

    def _load(self, number: int) -> tuple[int, memoryview]:
        store, block = self._layout.block(number)
        data = store.load(block)
        if self._held_out:
            rows, groups = self._held_out
            if spans := self._layout.spans(rows[groups[number]]):
                store.keep(block, spans, data)
        return block.start, data


class PickingReader(Reader[list[bytes], bytes]):
    """A reader that fetches for each batch only that batch's crops, or their block where they are much of it."""

    def scan(self, rows: Rows) -> Iterator[tuple[NDArray[np.int32], list[bytes]]]:
        """Yield block after block some places in `rows`, in ascending order, and those JPEGs."""
        groups = self._layout.group(rows)
        parts = [groups[block] for block in np.flatnonzero(np.diff(groups.starts)).tolist()]
        fitting = DEPENDABLE_SHARE * self._layout.room() / self._layout.largest_fetch()
        ahead = int(max(0, min(2 * self._threads, fitting - 2)))
        yield from zip(parts, self.batches((rows[part] for part in parts), ahead), strict=True)

    def _announce(self, crops: Crops) -> dict[int, Callable[[], list[bytes]]]:
        spans: defaultdict[int, Spans] = defaultdict(list)
        for block, offset, size in zip(*crops[:3], strict=True):
            spans[block].append((offset, size))
        return {block: partial(self._pick, block, own) for block, own in spans.items()}

    def _collect(self, crops: Crops, fetched: dict[int, list[bytes]]) -> list[bytes]:
        jpegs = {block: iter(own) for block, own in fetched.items()}
        return [next(jpegs[block]) for block in crops.blocks]

    def _pick(self, number: int, spans: Spans) -> list[bytes]:
        store, block = self._layout.block(number)
        return store.pick(block, spans)


class FileReader(Reader[tuple[str, int], bytes]):
    """A reader for any order that keeps files open: the shards in a folder, or blocks in a cache that holds all."""

    def __init__(self, layout: Layout):
        super().__init__(layout)
        self._files = OpenFiles(layout.shard_count)
        # For each block, what `Store.locate` gives.
        self._located: dict[int, tuple[str, int]] = {}
        for store, shard, blocks in layout.shards():
            if not store.is_remote:
                self._located |= dict.fromkeys(blocks, (store.where(shard), 0))

    def read(self, rows: Rows) -> list[bytes]:
        """Return one batch at once, without threads where its blocks are at hand."""
        crops = self._layout.crops(rows)
        if all(block in self._located for block in crops.blocks):
            return self._checked(crops, self._collect(crops, {}))
        return super().read(rows)

    def _announce(self, crops: Crops) -> dict[int, Callable[[], tuple[str, int]]]:
        for block, offset, size in zip(*crops[:3], strict=True):
            if found := self._located.get(block):
                self._files.will_need(found[0], offset - found[1], size)
        return {block: partial(self._locate, block) for block in crops.blocks if block not in self._located}

    def _collect(self, crops: Crops, fetched: dict[int, tuple[str, int]]) -> list[bytes]:
        self._located |= fetched
        places = zip(map(self._located.__getitem__, crops.blocks), crops.offsets, crops.sizes, strict=True)
        return [self._files.read(path, offset - start, size) for (path, start), offset, size in places]

    def _forget(self, block: int) -> None:
        self._files.close(self._located[block][0])

    def _locate(self, number: int) -> tuple[str, int]:
        store, block = self._layout.block(number)
        return store.locate(block)


def random_reader(layout: Layout) -> Reader[Any, bytes]:
    """Return the reader for any order. From a URL it fetches whole blocks if the cache can hold them all."""
    return FileReader(layout) if layout.fits() else PickingReader(layout)


class OpenFiles:
    """Files that stay open for reading. A memory map would end the process if its file were cut short."""

    def __init__(self, expected: int):
        self._most = _most_open(expected)
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close_all, self._descriptors)

    def read(self, path: str, offset: int, size: int) -> bytes:
        """Return those bytes, or none if the file cannot be read."""
        descriptor = self._descriptors.get(path)
        try:
            if descriptor is None:
                if len(self._descriptors) >= self._most:
                    return read_spans(path, [(offset, size)])[0]
                descriptor = self._descriptors[path] = os.open(path, os.O_RDONLY)
            return os.pread(descriptor, size, offset)
        except OSError:
            return b""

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
    """Return a quarter of the process's limit on files, which is raised for a set of more shards than usual."""
    if sys.platform == "win32":
        return 0
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 4 * expected + 256
    if 0 <= soft < wanted:
        soft = wanted if hard < 0 else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return expected if soft < 0 else max(0, soft - 128) // 4
