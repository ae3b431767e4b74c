"""A set while it is being built: its lock, its plan, and the task that makes one shard and leaves a receipt."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import cv2
import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.base.files import guard_output, locked, publish, remove_partials, sync
from ocularshards.base.progress import log
from ocularshards.base.records import Record, changed_fields, decode, encode
from ocularshards.building.cropper import Cropper
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import (
    MANIFEST,
    UNFINISHED,
    File,
    SetOptions,
    Shard,
    problem_with,
    read_manifest,
)
from ocularshards.shards.write import Sample, publish_file, sample_key, shard_name, write_shard
from ocularshards.sources.catalog import faces_of, read_photos

# What became of each face. A crop of the right eye has the second place in the last three, any other the first.
OUTCOME = np.dtype(
    [
        ("status", "u1"),
        ("synthetic", "?"),
        ("photo_checksum", "u8"),
        ("score", "f4"),
        ("landmarks", "f4", 10),
        ("offset", "i8", 2),
        ("size", "i4", 2),
        ("checksum", "u8", 2),
    ]
)
# This rises whenever the same input and options can give other shards than before.
_PLAN_VERSION = 3


class _Receipt(Record, frozen=True):
    shard: Shard | None
    outcomes: File

    @property
    def files(self) -> list[File]:
        return [self.shard, self.shard.dali_index] if self.shard else []


class Fingerprint(Record, frozen=True):
    """Two builds with the same fingerprint, and the same bytes in their photos, make the same set."""

    dataset: str
    options: SetOptions
    input: dict[str, str]
    format_version: int = _PLAN_VERSION


@dataclass(frozen=True, slots=True)
class Workspace:
    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / UNFINISHED

    @property
    def finished(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def _path(self, number: int, suffix: str) -> Path:
        return self.scratch / f"{number:05d}.{suffix}"

    def acknowledge(self, number: int, shard: Shard | None, outcomes: NDArray[np.void]) -> None:
        """Store a shard's outcomes and its receipt, as the last step of its task."""
        stored = publish_file(self._path(number, "outcomes"), outcomes.tobytes(), self.scratch)
        publish(self._path(number, "receipt"), encode(_Receipt(shard, stored)), synced=False)

    def outcomes(self, number: int, first: int = 0, count: int = -1) -> NDArray[np.void]:
        return np.fromfile(self._path(number, "outcomes"), OUTCOME, count, offset=first * OUTCOME.itemsize)

    def _receipt(self, number: int) -> _Receipt:
        return msgspec.json.decode(self._path(number, "receipt").read_bytes(), type=_Receipt)

    def shard(self, number: int) -> Shard | None:
        """Return the shard that a finished task wrote, or None where it kept no face."""
        return self._receipt(number).shard

    def done(self, numbers: range) -> list[int]:
        """Return the shards that an earlier build finished, checked to the byte: workers do not wait for the disk."""
        # Listed, not probed: NFS would remember that a receipt was absent after another node has written it.
        present = set(self.scratch.glob("*.receipt"))
        begun = [number for number in numbers if self._path(number, "receipt") in present]
        with ThreadPoolExecutor() as threads:
            whole = list(compress(begun, threads.map(self._is_whole, begun)))
            list(threads.map(self.sync, whole))
        return whole

    def _is_whole(self, number: int) -> bool:
        try:
            receipt = self._receipt(number)
        except msgspec.DecodeError:
            return False
        files = [(self.scratch, receipt.outcomes), *((self.folder, file) for file in receipt.files)]
        return not any(problem_with(folder, file, content=True) for folder, file in files)

    def sync(self, number: int) -> None:
        for file in self._receipt(number).files:
            sync(self.folder / file.name)

    @property
    def _started(self) -> bool:
        return any(self.folder.glob("shard-*"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. A build that ends with no shard in it leaves nothing, so that any other may follow."""
        existed = self.folder.exists()
        guard_output(self.folder, ["*"], ours=self.finished or self.scratch.is_dir())
        if self.finished:
            read_manifest(self.folder)
        with locked(self.scratch / "lock", f"Another build is writing to {self.folder}."):
            remove_partials(self.scratch)
            interrupted = False
            try:
                yield
            except KeyboardInterrupt, SystemExit:
                interrupted = True
                raise
            finally:
                if self.finished or not (self._started or interrupted):
                    shutil.rmtree(self.scratch, ignore_errors=True)
                    if not existed:
                        with suppress(OSError):
                            self.folder.rmdir()

    def _earlier(self) -> Fingerprint | None:
        """Return the fingerprint of the build whose shards are in the folder, if it has any."""
        plan = self.scratch / "plan.json"
        if self.finished:
            manifest = read_manifest(self.folder)
            return Fingerprint(manifest.dataset, manifest.options, manifest.input)
        return decode(plan.read_bytes(), Fingerprint, _PLAN_VERSION, plan) if plan.exists() and self._started else None

    def name_for(self, dataset: str) -> str:
        """Return the name for the set. One that was begun without its split's name, as in glint-val, stays so."""
        before = self._earlier()
        return before.dataset if before and dataset.startswith(f"{before.dataset}-") else dataset

    def adopt(self, fingerprint: Fingerprint) -> None:
        """Record the plan, unless the folder has shards from another. Those of an older version are not kept."""
        if before := self._earlier():
            if changes := changed_fields(msgspec.structs.replace(before, format_version=_PLAN_VERSION), fingerprint):
                self.refuse("; ".join(changes))
            if before.format_version == _PLAN_VERSION:
                return
            log.warning("An older version began %s. Its shards are made again, so that all are cut alike.", self.folder)
        shards = self.folder.glob("shard-?????.*") if before else ()
        for path in [*self.scratch.glob("*.receipt"), *shards]:
            path.unlink()
        publish(self.scratch / "plan.json", encode(fingerprint))

    def unfinish(self, fingerprint: Fingerprint) -> None:
        publish(self.scratch / "plan.json", encode(fingerprint))
        (self.folder / MANIFEST).unlink()

    def refuse(self, change: str) -> None:
        raise OcularshardsError(
            f"{self.folder} holds shards of another build: {change}. Build into a new folder, or delete this one."
        )


# Synthetic faces say so in a JPEG comment, which survives any copying and packing.
SYNTHETIC_MARK = b"drawn by ocularshards"


@dataclass(frozen=True, slots=True)
class Task:
    number: int
    # The catalog's rows, with `row` and `label`.
    faces: pa.Table
    root: Path
    cropper: Cropper
    workspace: Workspace


def make_shard(task: Task) -> int:
    """Publish the shard, then its receipt. Returns its number."""
    if not task.root.is_dir() or not task.workspace.scratch.is_dir():
        raise OcularshardsError(f"A worker cannot see {task.root} or {task.workspace.folder}. They must be shared.")
    cv2.setNumThreads(0)
    outcomes = np.zeros(len(task.faces), OUTCOME)
    outcomes["score"] = np.nan
    facts, samples, places = [], [], []
    rows, labels = task.faces["row"].to_pylist(), task.faces["label"].to_pylist()
    for at, (read, outcome) in enumerate(task.cropper.crop_all(read_photos(faces_of(task.faces), task.root))):
        facts.append((int(outcome.status), SYNTHETIC_MARK in read.data[:64], read.checksum))
        if found := outcome.detection:
            outcomes["landmarks"][at], outcomes["score"][at] = found.landmarks, found.score
        for side, jpeg in outcome.jpegs.items():
            samples.append(Sample(sample_key(rows[at], side), jpeg, labels[at]))
            places.append((at, int(side == "right")))
    outcomes[["status", "synthetic", "photo_checksum"]] = facts

    shard = None
    if samples:
        # Photos are read in the source's order, which is kind to disks, and stored mixed.
        order = np.random.default_rng([task.cropper.options.seed, task.number]).permutation(len(samples))
        samples, where = [samples[at] for at in order], tuple(np.array(places)[order].T)
        path = task.workspace.folder / shard_name(task.number)
        shard, outcomes["offset"][where] = write_shard(path, samples, task.workspace.scratch)
        outcomes["size"][where] = [len(sample.jpeg) for sample in samples]
        outcomes["checksum"][where] = np.array([xxh3_64_intdigest(sample.jpeg) for sample in samples], np.uint64)
    task.workspace.acknowledge(task.number, shard, outcomes)
    return task.number


def photo_checksums(task: Task) -> tuple[int, NDArray[np.uint64]]:
    """Return the checksums that `make_shard` would record now."""
    return task.number, np.array([read.checksum for read in read_photos(faces_of(task.faces), task.root)], np.uint64)
