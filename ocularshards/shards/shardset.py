"""Random access to a built set."""

import os
import sys
import weakref
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from ocularshards.errors import OcularshardsError
from ocularshards.files import StrPath
from ocularshards.shards.manifest import FACES, INDEX, read_manifest
from ocularshards.shards.verification import check_file

# Networks take (pixel − MEAN) / STD.
MEAN, STD = 127.5, 128.0
_PLACE = np.dtype([("shard", "i4"), ("size", "i4"), ("offset", "i8"), ("checksum", "u8")])


def decode_crop(jpeg: bytes, size: int) -> NDArray[np.uint8]:
    """RGB pixels, `size` square. Face crops are stored larger, and give their middle."""
    pixels: NDArray[np.uint8] = simplejpeg.decode_jpeg(jpeg)
    top, left = ((length - size + 1) // 2 for length in pixels.shape[:2])
    return pixels[top : top + size, left : left + size]


class ShardSet:
    """The crops of a set, in the order of its index.parquet. It works as a PyTorch map-style data set.

    `shards[i]` is a pair: RGB pixels as a uint8 array of size × size × 3, and the identity's label.

    Args:
        folder: The set.
    """

    def __init__(self, folder: StrPath):
        self.folder = Path(folder)
        self.manifest = read_manifest(self.folder)
        for file in self.manifest.files:
            check_file(self.folder, file, content=file.name == INDEX)
        # The descriptors of the shards that are kept open.
        self._open: dict[int, int] = {}

    def __len__(self) -> int:
        return self.manifest.counts.crops

    def __getitem__(self, row: int) -> tuple[NDArray[np.uint8], int]:
        return decode_crop(self.jpegs([row])[0], self.manifest.options.size), int(self.labels[row])

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSet, (self.folder,)

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        return self.column("label")

    @property
    def paths(self) -> list[Path]:
        """The tar files. Each has DALI's index beside it, with the suffix .idx."""
        return [self.folder / shard.name for shard in self.manifest.shards]

    def index(self, *columns: str) -> pa.Table:
        """The named columns of index.parquet, or all of them."""
        return pq.ParquetFile(self.folder / INDEX).read(columns or None)

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self.index(name)[name])

    @property
    def has_poses(self) -> bool:
        """Whether the faces are those of a list that gives each a `pose` and a `position` within it."""
        return "pose" in pq.read_schema(self.folder / INDEX).names

    def table(self, name: str, **selection: Any) -> pa.Table:
        """Another Parquet table of the set, checked against the manifest."""
        check_file(self.folder, next(file for file in self.manifest.tables if file.name == name), content=True)
        return pq.read_table(self.folder / name, partitioning=None, **selection)

    @cached_property
    def identities(self) -> dict[int, str]:
        """The name of each label that has crops."""
        names: dict[int, str] = {}
        for batch in pq.ParquetFile(self.folder / INDEX).iter_batches(columns=["label", "identity"]):
            labels, firsts = np.unique(batch["label"], return_index=True)
            names.update(zip(labels.tolist(), batch["identity"].take(firsts).to_pylist(), strict=True))
        return dict(sorted(names.items()))

    def photo_checksums(self) -> NDArray[np.uint64]:
        """For each crop, that of the photo that it was cut from."""
        kept = self.table(FACES, columns=["photo_checksum"], filters=[("status", "=", "kept")])["photo_checksum"]
        # Both tables are in the source's order, and each kept photo has the same number of crops.
        return np.repeat(np.asarray(kept), len(self) // len(kept))

    def jpegs(self, rows: Iterable[int] | NDArray[np.integer]) -> list[bytes]:
        """The stored bytes of crops. Each is checked, so that no damaged JPEG reaches a decoder."""
        jpegs = []
        for shard, size, offset, checksum in self._places[np.asarray(rows, np.int64)].tolist():
            jpeg = self._read(shard, offset, size)
            if xxh3_64_intdigest(jpeg) != checksum:
                check_file(self.folder, self.manifest.shards[shard], content=False)
                raise OcularshardsError(
                    f"{self.paths[shard]} is damaged: the crop at byte {offset} has changed since it was built."
                )
            jpegs.append(jpeg)
        return jpegs

    def announce(self, rows: NDArray[np.integer]) -> None:
        """Have the system start reading crops that are needed soon, so that a cold disk serves many at once."""
        if sys.platform == "linux":
            for shard, size, offset, _ in self._places[rows].tolist():
                # Reading says what is wrong with a shard.
                with suppress(OSError):
                    if (descriptor := self._descriptor(shard)) is not None:
                        os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    @cached_property
    def _places(self) -> NDArray[np.void]:
        places, start = np.empty(len(self), _PLACE), 0
        numbers = {shard.name: number for number, shard in enumerate(self.manifest.shards)}
        index = pq.ParquetFile(self.folder / INDEX, read_dictionary=["shard"])
        for batch in index.iter_batches(columns=["shard", "size", "offset", "checksum"]):
            part, start = places[start : start + len(batch)], start + len(batch)
            names = batch["shard"]
            part["shard"] = np.array([numbers[name] for name in names.dictionary.to_pylist()])[names.indices]
            for name in ("size", "offset", "checksum"):
                part[name] = batch[name]
        return places

    def _read(self, shard: int, offset: int, size: int) -> bytes:
        """Not through a memory map, where a file that is cut short would end the process with a bus error."""
        try:
            if (descriptor := self._descriptor(shard)) is not None:
                return os.pread(descriptor, size, offset)
            with (self.folder / self.manifest.shards[shard].name).open("rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        except OSError as error:
            raise OcularshardsError(f"Cannot read {self.paths[shard]}: {error.strerror}.") from None

    def _descriptor(self, shard: int) -> int | None:
        """None once as many are open as the process may have."""
        if (descriptor := self._open.get(shard)) is None and len(self._open) < self._most_open:
            descriptor = self._open[shard] = os.open(self.folder / self.manifest.shards[shard].name, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
        return descriptor

    @cached_property
    def _most_open(self) -> int:
        """A third of the process's files. A set may have more shards than the usual limit, so that is raised."""
        if sys.platform == "win32":
            return 0
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 3 * len(self.manifest.shards) + 256
        if 0 <= soft < wanted:
            soft = wanted if hard < 0 else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        return len(self.manifest.shards) if soft < 0 else max(0, soft - 128) // 3
