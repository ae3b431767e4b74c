"""Where each crop lies: in which block of which shard.

A shard is cut into blocks of about `BLOCK_CROPS` neighbouring crops. Faces were dealt to shards, and placed in them, at
random. So each block is a random sample of its set, and one read of a megabyte or two fetches it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards.shards.manifest import INDEX, Shard
from ocularshards.shards.store import Block, Store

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
