"""webdataset, on our own tars.

- It has no S3 client, and reads from a pipe. curl on presigned URLs starts at once and streams. The URLs are signed
  before the clock starts, and nothing is written to a cache.
- There is a worker for each core, with and without decoding. More gain nothing.
- It shuffles the shards, and the workers' buffers hold 12,000 samples in all. As by default, a buffer starts to give
  when it holds 100, so the first batches are hardly mixed.
"""

from collections.abc import Iterator
from functools import partial

import webdataset
from torch.utils.data import DataLoader

from bench.baselines.peers.samples import SHUFFLE, collate, finished
from bench.epoch import Batch, Job


def read(job: Job) -> Iterator[Batch]:
    workers = min(job.cores, len(job.shards))
    urls = [f"pipe:curl --silent --show-error --fail '{url}'" for url in job.shards]
    samples = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(SHUFFLE // workers)
    batches = samples.map(lambda sample: (sample["jpg"], int(sample["cls"]))).batched(
        job.batch_size, partial(collate, size=job.size)
    )
    yield from finished(DataLoader(batches, None, num_workers=workers, collate_fn=lambda batch: batch), job.size)
