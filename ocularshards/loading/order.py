"""Which crops a run sees, and with which random draws, as pure functions of seed and position."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True)
class Order:
    """The sequence in which a run sees `size` crops, on any number of ranks.

    An epoch is a whole number of batches. The few crops left over are different ones each epoch.
    """

    size: int
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return self.size // self.batch_size

    def share(self, rank: int, world_size: int) -> range:
        """A rank's places in the global batch. Shares differ by one where the ranks do not divide it."""
        return range(self.batch_size * rank // world_size, self.batch_size * (rank + 1) // world_size)

    def crops(self, step: int, share: range) -> NDArray[np.int32]:
        epoch, first = self._place(step, share)
        return _permutation(self.size, self.seed, epoch)[first : first + len(share)]

    def draws(self, step: int, share: range, count: int) -> NDArray[np.float64]:
        """`count` uniform numbers for each crop, which depend on its place in the epoch and on nothing else."""
        epoch, first = self._place(step, share)
        bits = np.random.PCG64([self.seed, epoch, 1])
        bits.advance(first * count)
        return np.random.Generator(bits).random((len(share), count))

    def _place(self, step: int, share: range) -> tuple[int, int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        return epoch, batch * self.batch_size + share.start


@lru_cache(maxsize=2)
def _permutation(size: int, seed: int, epoch: int) -> NDArray[np.int32]:
    # Seeded by the pair, because with seed + epoch the runs of adjacent seeds would share their epochs.
    return np.random.default_rng([seed, epoch]).permutation(size).astype(np.int32)
