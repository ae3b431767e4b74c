"""What a model remembers of its training set: which way the crops face, and a sample of the photos' checksums.

The sample holds the least checksums. So it is whole up to its size, and beyond that it is a uniform sample in which any
photo below its greatest checksum can still be looked up exactly.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from ocularshards.shards.format import decode_crop
from ocularshards.shards.read import Rows
from ocularshards.shards.shardset import SetUnion, ShardSet

OPPOSITE = -0.3
# 1 MiB. Of 5M photos it holds one in 38, and so notices 175 shared ones 99 times in 100.
SIZE = 1 << 17


def sample_crops(shards: ShardSet, count: int) -> list[NDArray[np.uint8]]:
    """Return the crops that are stored first, which are a random sample, and take the least fetching."""
    blocks = shards.layout.blocks
    # No block has fewer than one crop.
    rows = np.flatnonzero(blocks < count)
    rows = rows[np.lexsort((shards.layout.offsets[rows], blocks[rows]))][:count]
    size = shards.manifest.options.size
    return [decode_crop(jpeg, size) for _, jpegs in shards.scan(rows) for jpeg in jpegs]


def mean_crop(shards: ShardSet) -> NDArray[np.float32]:
    """Return the mean of a fixed sample of up to 256 crops."""
    mean: NDArray[np.float32] = np.mean(sample_crops(shards, 256), 0, np.float32)
    return mean


def asymmetry(shards: ShardSet) -> list[float]:
    """Return the mean crop minus its mirror image, at 8×8."""
    grey = cv2.resize(mean_crop(shards).mean(axis=2), (8, 8), interpolation=cv2.INTER_AREA)
    return [round(value, 2) for value in (grey - grey[:, ::-1]).ravel().tolist()]


def facing_correlation(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the correlation of two sets' `asymmetry`. Below `OPPOSITE`, their crops face opposite ways."""
    return float(np.dot(first, second) / max(np.linalg.norm(first) * np.linalg.norm(second), 1e-9))


class Overlap(NamedTuple):
    photos: int
    # Whether that is a count, rather than an estimate from the sample.
    exact: bool


def photos_of(sets: SetUnion, *parts: Rows) -> NDArray[np.uint64]:
    """Return the checksum of each photo that has a crop among some rows."""
    is_used, photos = np.zeros(len(sets), bool), []
    for rows in parts:
        is_used[rows] = True
    for shards, own in zip(sets.sets, np.split(is_used, sets.first_rows[1:]), strict=True):
        kept = shards.kept_photos()
        # A photo gives one crop or two.
        crops = own.reshape(len(kept), -1)
        photos.append(kept[crops[:, 0] | crops[:, -1]])
    return photos[0] if len(photos) == 1 else np.concatenate(photos)


def sample_of(checksums: NDArray[np.uint64], earlier: bytes = b"") -> bytes:
    """Return the sample of these photos together with those of an `earlier` sample."""
    if len(checksums) > 2 * SIZE:
        # Sorting them all would take seconds. These are enough, unless many photos are copies.
        least = checksums[checksums < np.uint64(2**64 * 2 * SIZE // len(checksums))]
        checksums = least if len(np.unique(least)) >= SIZE else checksums
    return np.union1d(checksums, np.frombuffer(earlier, "<u8"))[:SIZE].astype("<u8").tobytes()


def overlap(sample: bytes, checksums: NDArray[np.uint64]) -> Overlap:
    """Count how many of these distinct photos are among those that were sampled."""
    known = np.frombuffer(sample, "<u8")
    found = int(np.isin(checksums, known).sum())
    if len(known) < SIZE:
        return Overlap(found, exact=True)
    return Overlap(min(len(checksums), round(found * 2**64 / int(known[-1]))), exact=False)
