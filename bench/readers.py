"""Our readers, as `bench.epoch` runs them. Each imports only what it needs, before its clock starts."""

from collections.abc import Iterator
from importlib import import_module
from itertools import islice

from bench.epoch import Batch, Job


def _import_client(job: Job) -> None:
    if job.source.startswith("s3://"):
        for name in ("obstore.store", "botocore.session"):
            import_module(name)


def decoded(job: Job) -> Iterator[Batch]:
    from ocularshards import Loader

    def epoch() -> Iterator[Batch]:
        yield from Loader(job.source, job.batch_size, cache=job.cache, device="cpu")

    _import_client(job)
    return epoch()


def jpegs(job: Job) -> Iterator[Batch]:
    from ocularshards.loading.batches import JpegBatches

    def epoch() -> Iterator[Batch]:
        batches = JpegBatches(job.source, job.batch_size, cache=job.cache)
        yield from islice(batches, len(batches))

    _import_client(job)
    return epoch()
