"""The fastest and the simplest way to read a set on a local disk, as `bench.epoch` runs them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.epoch import Batch, Job
from ocularshards import ShardSet
from ocularshards.shards.format import read_manifest


def front_to_back(job: Job) -> Iterator[Batch]:
    """Read each tar in pieces of 8 MiB into one buffer. Nothing is parsed, checked or shuffled."""
    folder, buffer = Path(job.source), bytearray(8 << 20)
    for shard in read_manifest(folder).shards:
        with (folder / shard.name).open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
        yield None, range(shard.crops)


def random_order(job: Job) -> Iterator[Batch]:
    """Read each crop by itself, in a full permutation."""
    shards = ShardSet(job.source)
    order = np.random.default_rng(0).permutation(len(shards))
    for start in range(0, len(order), job.batch_size):
        rows = order[start : start + job.batch_size]
        yield shards.jpegs(rows), shards.labels[rows]
