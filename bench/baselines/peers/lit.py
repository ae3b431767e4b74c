"""LitData, on raw JPEG bytes in uncompressed chunks, fetched by obstore.

- Chunks are 16 MB. The usual 64 MB put off the first batch, and 4 MB lower the rate.
- Each worker has two downloads at a time. The default of 16 starves the first chunk on a capped line, and gains nothing
  on a free one. `max_pre_download` is left alone, as LitData raises it to 32 chunks itself.
- It has no shuffle buffer: it shuffles the chunks, and here the whole of each. That needs `batch_decode=0`, or it reads
  256 samples for each one that it gives.
- There is a forked worker for each core when decoding. Without decoding there is none, which is faster.
"""

import os
import sys
from collections.abc import Iterator
from functools import partial

import boto3.s3.transfer  # noqa: F401
import litdata
import obstore.store  # noqa: F401
from litdata.streaming import downloader

from bench.baselines.peers.samples import collate, finished, samples_of
from bench.epoch import Batch, Job


def write(folder: str, *tars: str) -> None:
    litdata.optimize(samples_of, list(tars), folder, chunk_bytes="16MB", num_workers=1, start_method="fork")


def read(job: Job) -> Iterator[Batch]:
    os.environ["LITDATA_ASYNC_DOWNLOAD_CONCURRENCY"] = "2"
    # LitData has no setting that lets obstore use an endpoint without TLS.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    dataset = litdata.StreamingDataset(job.source, job.cache, shuffle=True, item_shuffle_window="full", batch_decode=0)
    loader = litdata.StreamingDataLoader(
        dataset,
        batch_size=job.batch_size,
        num_workers=job.cores if job.size else 0,
        collate_fn=partial(collate, size=job.size),
        multiprocessing_context="fork" if job.size else None,
    )
    yield from finished(loader, job.size)


if __name__ == "__main__":
    write(*sys.argv[1:])
