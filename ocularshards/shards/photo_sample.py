"""A sample of photos' checksums, by which a model knows the photos that it was trained on under any name.

It keeps the least of them. So it is whole up to its size, and beyond that it is a uniform sample in which any photo
below its greatest checksum can still be looked up exactly.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# 1 MiB. Of 5M photos it holds one in 38, and so notices 175 shared ones 99 times in 100.
SIZE = 1 << 17


class Overlap(NamedTuple):
    photos: int
    # Whether that is a count, rather than an estimate from the sample.
    exact: bool


def sample_of(checksums: NDArray[np.uint64], earlier: bytes = b"") -> bytes:
    """Of these photos together with those of an `earlier` sample."""
    if len(checksums) > 8 * SIZE:
        # Sorting them all would take seconds. Each photo is there at most twice, but for copies.
        least = checksums[checksums < np.uint64(2**64 * 8 * SIZE // len(checksums))]
        checksums = least if len(np.unique(least)) >= SIZE else checksums
    return np.union1d(checksums, np.frombuffer(earlier, "<u8"))[:SIZE].astype("<u8").tobytes()


def overlap(sample: bytes, checksums: NDArray[np.uint64]) -> Overlap:
    """How many of these distinct photos are among those that were sampled."""
    known = np.frombuffer(sample, "<u8")
    found = int(np.isin(checksums, known).sum())
    if len(known) < SIZE:
        return Overlap(found, exact=True)
    return Overlap(min(len(checksums), round(found * 2**64 / int(known[-1]))), exact=False)
