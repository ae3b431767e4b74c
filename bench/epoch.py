"""One epoch of one reader, timed in a process of its own.

The peers' environment runs this too, so it imports only the standard library.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

# JPEGs or normalised images, and their labels.
Batch = tuple[Any, Any]
_ROOT = Path(__file__).parents[1]
# Nothing else is passed on: no credentials, no proxies, and none of the variables that lead LitData to Lightning.
_INHERITED = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL")
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    # Mosaic Streaming imports transformers.
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@dataclass(frozen=True, slots=True)
class Job:
    # As module:function. Given the job, it imports all that it needs and returns a generator that has not started.
    reader: str
    source: str
    crops: int
    batch_size: int
    cores: int
    # The side of a decoded crop. None asks for the JPEGs as they are.
    size: int | None = None
    # The URL of each tar, for a reader that does not find them itself.
    shards: list[str] = field(default_factory=list)
    # What the labels of a whole epoch must add up to.
    label_sum: int | None = None
    cache: str = ""


@dataclass(frozen=True, slots=True)
class Epoch:
    """Times are in seconds from opening the set. Those of the CPU include the reader's workers."""

    first_seconds: float
    first_crops: int
    seconds: float
    crops: int
    cpu_seconds: float
    disk_bytes: int


def isolated(python: Path | str, *arguments: object, scratch: Path, variables: Mapping[str, str] | None = None) -> str:
    """Return the last line that `python` prints. It has an empty home folder, and calls no one of its own accord."""
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        done = subprocess.run(
            [str(Path(python).absolute()), *map(str, arguments)],
            cwd=_ROOT,
            env={**inherited, **_OFFLINE, "HOME": home, "TMPDIR": home, **(variables or {})},
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise RuntimeError(done.stderr or f"{python} ended with status {done.returncode}.")
    return done.stdout.rstrip().rpartition("\n")[2]


def run(job: Job, python: Path | str, scratch: Path, variables: Mapping[str, str] | None = None) -> Epoch:
    """Read an epoch into an empty cache, with nothing of an earlier run left to write."""
    os.sync()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        path = Path(folder, "job.json")
        path.write_text(json.dumps(asdict(job) | {"cache": str(Path(folder, "cache"))}))
        return Epoch(**json.loads(isolated(python, "-m", "bench.epoch", path, scratch=scratch, variables=variables)))


def _used() -> tuple[float, int]:
    """CPU seconds and bytes from disks, of this process and of those that it has waited for."""
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages), sum(512 * usage.ru_inblock for usage in usages)


def _measure(job: Job) -> Epoch:
    module, _, function = job.reader.partition(":")
    batches: Iterator[Batch] = getattr(import_module(module), function)(job)
    (cpu_before, disk_before), started = _used(), time.perf_counter()
    images, labels = next(batches)
    first = last = time.perf_counter()
    first_crops = crops = len(labels)
    if job.size and (str(images.dtype), images.shape) != ("torch.float32", (crops, 3, job.size, job.size)):
        raise RuntimeError(f"{job.reader} gave {images.dtype} of {images.shape}.")
    del images
    label_sum = 0 if job.label_sum is None else int(labels.sum())
    for _, labels in batches:
        crops += len(labels)
        label_sum += 0 if job.label_sum is None else int(labels.sum())
        # Stopping the workers after the last batch is not timed.
        last = time.perf_counter()
    cpu, disk = _used()
    # A reader may drop or fill its last batch.
    if abs(crops - job.crops) >= job.batch_size:
        raise RuntimeError(f"{job.reader} gave {crops:,} of the {job.crops:,} crops.")
    if crops == job.crops and label_sum != (job.label_sum or 0):
        raise RuntimeError(f"{job.reader} gave other labels than the set's.")
    return Epoch(first - started, first_crops, last - started, crops, cpu - cpu_before, disk - disk_before)


if __name__ == "__main__":
    print(json.dumps(asdict(_measure(Job(**json.loads(Path(sys.argv[1]).read_text()))))))
