"""Which crops a run sees, and with which random draws, as pure functions of seed and position.

An epoch is one long sequence of all crops. The shards are shuffled. Each is taken block after block, from a random one
round to the one before that, and each block's crops are shuffled. That sequence is cut into `window` equal stretches,
the *lanes*. Every batch takes its next few crops from each lane, so the reader needs one block a lane at a time.

A lane always fills the same places in the batch, and a rank takes neighbouring places. So a node reads one stretch of
the sequence, which is its own shards, on any number of nodes.

With one block that holds all crops, and one lane, an epoch is a plain shuffle of the whole set.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ocularshards.shards.read import Groups

# The batches that are worked out together.
_TABLE_STEPS = 32


@dataclass(frozen=True, slots=True)
class _Epoch:
    number: int
    # The blocks in their order, and where each begins in the sequence.
    blocks: NDArray[np.int64]
    starts: NDArray[np.int64]


class Order:
    """The sequence in which a run sees `size` crops, on any number of ranks.

    An epoch is a whole number of batches. The few crops left over are different ones each epoch.

    Args:
        size: The crops are numbered below this.
        batch_size: Over all ranks.
        seed: Seeds the order and the draws.
        groups: The crops by block. Default: all in one.
        window: The number of lanes, up to `batch_size`.
    """

    def __init__(self, size: int, batch_size: int, seed: int, groups: Groups | None = None, window: int = 1):
        self.size, self.batch_size, self.seed = size, batch_size, seed
        self._groups = groups or Groups(np.arange(size, dtype=np.int32), np.array([0, size]), np.array([0, 1]))
        # Lane l fills the places from edges[l] up to edges[l + 1].
        self._edges = np.arange(window + 1) * batch_size // window
        # These three only save work.
        self._last_epoch: _Epoch | None = None
        self._last_table: tuple[object, NDArray[np.int32]] | None = None
        self._last_block_of_lane: dict[int, tuple[object, NDArray[np.int32]]] = {}

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size

    def share(self, rank: int, world_size: int) -> range:
        """Return a rank's places in the global batch. Shares differ by one where the ranks do not divide it."""
        return range(self.batch_size * rank // world_size, self.batch_size * (rank + 1) // world_size)

    def crops(self, step: int, share: range) -> NDArray[np.int32]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        first = batch - batch % _TABLE_STEPS
        if self._last_table is None or self._last_table[0] != (epoch, first, share):
            self._last_table = (epoch, first, share), self._table(self._epoch(epoch), first, share)
        crops: NDArray[np.int32] = self._last_table[1][batch - first]
        return crops

    def draws(self, step: int, share: range, count: int) -> NDArray[np.float64]:
        """Return `count` uniform numbers for each crop, which depend only on its place in the epoch."""
        epoch, batch = divmod(step, self.steps_per_epoch)
        bits = np.random.PCG64([self.seed, epoch, 1])
        bits.advance((batch * self.batch_size + share.start) * count)
        return np.random.Generator(bits).random((len(share), count))

    def share_read(self, share: range) -> float:
        """Return how much of an epoch is in the lanes that fill these places."""
        return sum(len(places) for _, places in self._lanes(share)) / self.batch_size

    def blocks_of(self, share: range, epoch: int) -> NDArray[np.int64]:
        """Return blocks that `share` reads in an epoch, so that each block is that of one share alone."""
        order = self._epoch(epoch)
        places = np.minimum(order.starts[:-1] // self.steps_per_epoch, self.batch_size - 1)
        return order.blocks[(share.start <= places) & (places < share.stop)]

    def _lanes(self, share: range) -> Iterator[tuple[int, range]]:
        """Yield the lanes that fill some of `share`, each with all its places."""
        for lane, (start, stop) in enumerate(pairwise(self._edges.tolist())):
            if start < share.stop and stop > share.start:
                yield lane, range(start, stop)

    def _epoch(self, number: int) -> _Epoch:
        if self._last_epoch is None or self._last_epoch.number != number:
            rng = np.random.default_rng([self.seed, number, 4])
            shards = rng.permutation(len(self._groups.first_blocks) - 1)
            firsts, counts = self._groups.first_blocks[shards], np.diff(self._groups.first_blocks)[shards]
            place_in_shard = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
            turned = (place_in_shard + np.repeat(rng.integers(counts), counts)) % np.repeat(counts, counts)
            blocks = np.repeat(firsts, counts) + turned
            self._last_epoch = _Epoch(number, blocks, np.append(0, np.diff(self._groups.starts)[blocks].cumsum()))
        return self._last_epoch

    def _table(self, epoch: _Epoch, first: int, share: range) -> NDArray[np.int32]:
        """Return the crops of some batches from the epoch's `first` on: batches × places of `share`."""
        steps, columns = min(_TABLE_STEPS, self.steps_per_epoch - first), []
        for lane, places in self._lanes(share):
            start = places.start * self.steps_per_epoch + first * len(places)
            crops = self._stretch(epoch, lane, start, start + steps * len(places)).reshape(steps, len(places))
            columns.append(crops[:, max(0, share.start - places.start) : share.stop - places.start])
        return np.concatenate(columns, axis=1)

    def _stretch(self, epoch: _Epoch, lane: int, start: int, stop: int) -> NDArray[np.int32]:
        """Return a part of the epoch's sequence."""
        first, last = np.searchsorted(epoch.starts, (start, stop - 1), "right") - 1
        parts = []
        for at in range(first, last + 1):
            begins = epoch.starts[at]
            parts.append(
                self._shuffled(epoch.number, int(epoch.blocks[at]), lane)[max(0, start - begins) : stop - begins]
            )
        return np.concatenate(parts)

    def _shuffled(self, epoch: int, block: int, lane: int) -> NDArray[np.int32]:
        key, crops = self._last_block_of_lane.get(lane, (None, None))
        if crops is None or key != (epoch, block):
            # Seeded by a list, because with seed + epoch the runs of adjacent seeds would share their epochs.
            crops = np.random.default_rng([self.seed, epoch, 0, block]).permutation(self._groups[block])
            self._last_block_of_lane[lane] = (epoch, block), crops
        return crops
