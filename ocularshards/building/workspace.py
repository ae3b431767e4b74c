"""A set's folder while it is being built: its lock, its plan, and a receipt for each finished shard."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ocularshards.errors import OcularshardsError
from ocularshards.files import locked, publish, remove_partials
from ocularshards.records import Record, decode, differences, encode
from ocularshards.shards.checks import problem_with
from ocularshards.shards.manifest import FORMAT_VERSION, MANIFEST, UNFINISHED, SetOptions, Shard, read_manifest


class Fingerprint(Record, frozen=True):
    """Two builds with the same fingerprint, and the same bytes in their photos, make the same set."""

    dataset: str
    options: SetOptions
    input: dict[str, str]
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True, slots=True)
class Workspace:
    folder: Path

    @property
    def scratch(self) -> Path:
        return self.folder / UNFINISHED

    @property
    def finished(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def outcomes_path(self, number: int) -> Path:
        return self.scratch / f"{number:05d}.npy"

    def receipt_path(self, number: int) -> Path:
        return self.scratch / f"{number:05d}.receipt"

    def outcomes(self, number: int) -> NDArray[np.void]:
        outcomes: NDArray[np.void] = np.load(self.outcomes_path(number), mmap_mode="r", allow_pickle=False)
        return outcomes

    def shard(self, number: int) -> Shard | None:
        """What a finished task wrote: nothing, where it kept no face."""
        shard: Shard | None = msgspec.json.decode(self.receipt_path(number).read_bytes(), type=Shard | None)
        return shard

    def is_done(self, number: int) -> bool:
        if not self.receipt_path(number).exists():
            return False
        shard = self.shard(number)
        return shard is None or not any(
            problem_with(self.folder, file, content=False) for file in (shard, shard.dali_index)
        )

    @property
    def _started(self) -> bool:
        return any(self.folder.glob("shard-*"))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. A build that ends with no shard in it leaves nothing, so that any other may follow."""
        existed = self.folder.exists()
        if existed and not self.finished and not self.scratch.is_dir():
            if not self.folder.is_dir():
                raise OcularshardsError(f"{self.folder} is a file. Name a new or empty folder for the set.")
            if other := next((path for path in self.folder.iterdir() if not _is_litter(path)), None):
                raise OcularshardsError(f"{self.folder} already holds {other.name}. Name a new or empty folder.")
        if self.finished:
            read_manifest(self.folder)
        with locked(self.scratch / "lock", f"Another build is writing to {self.folder}."):
            remove_partials(self.scratch)
            interrupted = False
            try:
                yield
            except KeyboardInterrupt:
                interrupted = True
                raise
            finally:
                if self.finished or not (self._started or interrupted):
                    shutil.rmtree(self.scratch, ignore_errors=True)
                    if not existed:
                        with suppress(OSError):
                            self.folder.rmdir()

    def adopt(self, fingerprint: Fingerprint) -> None:
        """Record the plan, unless the folder has shards from another."""
        plan = self.scratch / "plan.json"
        if self.finished:
            manifest = read_manifest(self.folder)
            before = Fingerprint(manifest.dataset, manifest.options, manifest.input)
        elif plan.exists() and self._started:
            before = decode(plan.read_bytes(), Fingerprint, FORMAT_VERSION, plan)
        else:
            for receipt in self.scratch.glob("*.receipt"):
                receipt.unlink()
            publish(plan, encode(before := fingerprint))
        if changes := differences(before, fingerprint):
            self.refuse("; ".join(changes))

    def refuse(self, change: str) -> None:
        raise OcularshardsError(
            f"{self.folder} holds shards of another build: {change}. Build into a new folder, or delete this one."
        )


def _is_litter(path: Path) -> bool:
    return path.name in (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")
