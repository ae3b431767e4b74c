"""Reading crops from a folder or a URL. They are fetched ahead by threads, checked, and if wrong fetched again."""

from collections import Counter, deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.background import Background
from ocularshards.errors import OcularshardsError
from ocularshards.shards.layout import Layout
from ocularshards.shards.open_files import OpenFiles
from ocularshards.shards.store import Crops, LocalCopy, pause_before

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
