"""Reading a set from a cold disk, without decoding."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial

from bench import epoch, inputs
from bench.epoch import Epoch, Job
from bench.timing import OURS, Measure, Race, Settings, measured
from ocularshards.base.threads import usable_cores

_CASE = "cold disk, JPEGs"
_READERS = {
    OURS: "bench.readers:jpegs",
    "the tars front to back": "bench.baselines.disk:front_to_back",
    "ShardSet in a random order": "bench.baselines.disk:random_order",
}
_MEASURES: list[Measure[Epoch]] = [
    Measure("disk", "crops/s", lambda run: run.crops / run.seconds),
    Measure("disk-cpu", "CPU seconds", lambda run: run.cpu_seconds, cost=True),
]


def races(settings: Settings) -> Iterator[Race]:
    """Yield the races from a cold disk. Opening the set is timed too."""
    if not settings.wants(_CASE):
        return
    if sys.platform != "linux":
        yield Race("disk", _CASE, "crops/s", not_run=dict.fromkeys(_READERS, "the page cache is only emptied on Linux"))
        return
    shards, from_disk = inputs.large_set(settings), []
    folder = shards.paths[0].parent.absolute()

    def cold(reader: str) -> Epoch:
        inputs.drop_from_page_cache(folder)
        job = Job(reader, str(folder), len(shards), inputs.batch_size(shards), usable_cores())
        result = epoch.run(job, sys.executable, settings.scratch)
        from_disk.append(result.disk_bytes)
        return result

    contenders = {name: partial(cold, reader) for name, reader in _READERS.items()}
    rate, cpu = measured(_CASE, _MEASURES, contenders, settings.repeats)
    # Far less from the disk than there is in the tars shows a set that was not cold, such as one on a tmpfs.
    rate.facts |= inputs.described(shards) | {"MB from the disk": round(statistics.median(from_disk) / 1e6)}
    yield from (rate, cpu)
