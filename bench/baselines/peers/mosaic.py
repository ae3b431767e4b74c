"""Mosaic Streaming, on raw JPEG bytes in uncompressed shards, fetched by boto3, its only S3 client.

- Shards are its default 64 MiB. Smaller ones bring the first batch sooner, but lower the rate.
- The shuffle is its default, py1e, in blocks of 12,000 on one canonical node, so that few shards are needed at once.
- There is a worker for each core, with and without decoding, and each downloads 12,000 samples ahead.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import boto3.s3.transfer  # noqa: F401
import streaming
from torch.utils.data import DataLoader

from bench.baselines.peers.samples import SHUFFLE, collate, finished, samples_of
from bench.epoch import Batch, Job


def write(folder: str, *tars: str) -> None:
    with streaming.MDSWriter(out=folder, columns={"jpg": "bytes", "cls": "int"}) as writer:
        for tar in tars:
            for jpeg, label in samples_of(tar):
                writer.write({"jpg": jpeg, "cls": label})


def _collate(samples: Sequence[dict[str, Any]], size: int | None) -> Batch:
    return collate([(sample["jpg"], sample["cls"]) for sample in samples], size)


def read(job: Job) -> Iterator[Batch]:
    dataset = streaming.StreamingDataset(
        remote=job.source,
        local=job.cache,
        batch_size=job.batch_size,
        shuffle=True,
        shuffle_algo="py1e",
        shuffle_block_size=SHUFFLE,
        num_canonical_nodes=1,
        predownload=SHUFFLE,
    )
    # Forked workers would share the connection that fetched the index, and at times get each other's shards.
    for stream in dataset.streams:
        stream._downloader.clean_up()
    loader = DataLoader(dataset, job.batch_size, num_workers=job.cores, collate_fn=partial(_collate, size=job.size))
    yield from finished(loader, job.size)


if __name__ == "__main__":
    write(*sys.argv[1:])
