"""Descriptors as arrays with a row for each, in their Parquet file, and in a spool on the disk."""

import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards.base.files import SIGNATURE, StrPath, local_path, publishing
from ocularshards.errors import OcularshardsError
from ocularshards.inference.provenance import Provenance
from ocularshards.shards.format import Geometry
from ocularshards.shards.shardset import ShardSet
from ocularshards.tables import names

Floats = NDArray[np.float32]
_LONGEST = 1e15


def lengths(descriptors: Floats) -> Floats:
    """Return each row's length, to divide by: that of a row of zeros is just above 0."""
    return np.asarray(np.maximum(np.sqrt(np.einsum("ij,ij->i", descriptors, descriptors)), np.float32(1e-30)))


def check_descriptors(descriptors: Floats, source: object) -> Floats:
    """Return descriptors whose products float32 can hold, and refuse any others."""
    with np.errstate(over="ignore", invalid="ignore"):
        norms = lengths(descriptors)
    if not np.isfinite(norms).all() and not np.isfinite(descriptors).all():
        raise OcularshardsError(f"{source} gives descriptors that are not finite.")
    if (norms > _LONGEST).any() or descriptors[norms < 1 / _LONGEST].any():
        raise OcularshardsError(f"{source} gives descriptors too large or small for float32. Scale them to length 1.")
    return descriptors


def unit_length(descriptors: Floats) -> Floats:
    return np.asarray(descriptors / lengths(descriptors)[:, None])


SIDES = ("left", "right", "face", "unknown")
PHOTO, IDENTITY = "photo_checksum", "identity"
_MODEL, _GEOMETRY, _MIRRORED = b"ocularshards.model", b"ocularshards.geometry", b"ocularshards.mirrored"


class OfOtherPhotos(OcularshardsError):
    """A file describes none of a set's photos."""


def write_descriptors(
    path: Path,
    parts: Iterable[tuple[pa.Table, Floats]],
    model: str | None = None,
    geometry: Geometry | None = None,
    *,
    mirrored: bool = False,
    check: Callable[[Path], None] = lambda written: None,
) -> int:
    """Write descriptors with what they were made from, and return the number of rows.

    Args:
        path: The file to write.
        parts: Tables of `source`, `side` and perhaps `photo_checksum` and `identity`, each with its descriptors.
        model: The fingerprint of the model that gave them.
        geometry: How its crops were cut.
        mirrored: Whether they were mirrored for it.
        check: Is given the whole new file before that replaces any other.
    """
    said = {_MODEL: model, _GEOMETRY: geometry and msgspec.json.encode(geometry), _MIRRORED: mirrored and "true"}
    rows = 0
    with publishing(path) as partial:
        if path.exists():
            # Whoever could not read the earlier file cannot read this one.
            partial.touch()
            shutil.copymode(path, partial)
        writer = None
        for keys, values in parts:
            table = keys.add_column(2, "descriptor", pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1]))
            # In the schema, so that it survives when a program reads the table, adds a photo and writes it again.
            table = table.replace_schema_metadata({key: value for key, value in said.items() if value})
            writer = writer or pq.ParquetWriter(
                partial, table.schema, use_dictionary=["side"], compression="none", write_batch_size=1 << 16
            )
            writer.write_table(table)
            rows += len(table)
        assert writer is not None
        writer.add_key_value_metadata({"comment": SIGNATURE})
        writer.close()
        check(partial)
    return rows


class DescriptorFile:
    """A file that `embed` or another tool wrote. Its keys are read at once, and its descriptors on demand."""

    def __init__(self, location: StrPath):
        self.path = local_path(location)
        if not self.path.is_file():
            raise OcularshardsError(f"There is no file of descriptors at {self.path}. `ocularshards embed` writes one.")
        with self._reading() as file:
            said, schema = file.metadata.metadata or {}, file.schema_arrow
            self.geometry = msgspec.json.decode(said.get(_GEOMETRY, b"null"), type=Geometry | None)
            self.provenance = Provenance.of(self.path, self.geometry, said.get(_MODEL, b"").decode() or None)
            self.mirrored = _MIRRORED in said
            keys = file.read(["source", "side"])
            self.sources, sides = (keys[name].cast(pa.string()) for name in ("source", "side"))
            self.identities = file.read([IDENTITY])[0].cast(pa.string()) if IDENTITY in schema.names else None
            # For each row, its photo's checksum, or 0 where the file does not say.
            self.photos = np.zeros(len(keys), np.uint64)
            if PHOTO in schema.names and schema.field(PHOTO).type == pa.uint64():
                self.photos = np.asarray(file.read([PHOTO])[0].fill_null(0))
        # For each row, the place of its side in `SIDES`, or -1.
        self.sides = np.asarray(pc.index_in(pc.utf8_lower(sides), pa.array(SIDES)).fill_null(-1))

    def rows_in(self, shards: ShardSet) -> NDArray[np.int32]:
        """Return each row's crop in the set, or -1, as an array of 1 × rows.

        A row is found by its name, and must be of the same photo. Where the file has whole faces and the set has eyes,
        a face stands for both of its eyes, and the array is 2 × rows.
        """
        index, sides = shards.index("source", "side"), pa.array(SIDES)
        sources = pc.unique(index["source"])
        table = np.full((len(sources) + 1, len(sides) + 1), -1, np.int32)
        table[pc.index_in(index["source"], sources), pc.index_in(index["side"], sides)] = np.arange(len(index))
        source = np.asarray(names.find(self.sources, pa.chunked_array([sources])).fill_null(-1))
        are_faces_for_eyes = shards.manifest.options.crop == "eyes" and (self.sides == SIDES.index("face")).all()
        named: NDArray[np.int32] = table[source, :2].T if are_faces_for_eyes else table[source, self.sides][None]
        if not (named >= 0).any():
            first = index.slice(0, 1).to_pylist()[0]
            raise OfOtherPhotos(f"No row of {self.path} is a crop of {shards.name}, whose first is {first}.")
        rows = named
        if self.photos.any():
            rows = np.where((self.photos == 0) | (self.photos == shards.photo_checksums()[named]), named, np.int32(-1))
        counts = np.bincount(rows[rows >= 0], minlength=len(index))
        # A file of several sets may have a namesake beside a crop's own row.
        if len(wrong := named[(named >= 0) & (counts[named] == 0)]):
            raise (OcularshardsError if counts.any() else OfOtherPhotos)(
                f"{self.path} was made from other photos than {shards.name}, which only share their names, such as "
                f"{index['source'][wrong[0]].as_py()}. Run `ocularshards embed` on that set's photos."
            )
        if counts.max() > 1:
            raise OcularshardsError(f"{self.path} has two rows for {index.take([counts.argmax()]).to_pylist()[0]}.")
        return rows

    def read(self, shards: ShardSet) -> tuple[NDArray[np.int32], Floats]:
        """Return the crops of the set that the file describes, in ascending order, and their descriptors."""
        rows = self.rows_in(shards)
        known, values = np.sort(rows[rows >= 0]), None
        for part, descriptors in self.batches(rows):
            if values is None:
                values = np.empty((len(known), descriptors.shape[1]), np.float32)
            values[np.searchsorted(known, part)] = descriptors
        pa.default_memory_pool().release_unused()
        assert values is not None
        return known, values

    def batches(self, rows: NDArray[np.int32]) -> Iterator[tuple[NDArray[np.int32], Floats]]:
        """Yield some of the `rows` that `rows_in` gave with their descriptors, in the file's order."""
        start = 0
        for values in self.runs():
            for part in rows[:, start : start + len(values)]:
                yield part[part >= 0], values[part >= 0]
            start += len(values)

    def runs(self) -> Iterator[Floats]:
        """Yield all descriptors, a few rows at a time, and refuse those that no score can be computed from."""
        first, varies = None, False
        with self._reading() as file:
            for batch in file.iter_batches(512, columns=["descriptor"]):
                column = batch["descriptor"]
                length = len(column[0] if first is None else first)
                if column.null_count or pc.any(pc.not_equal(pc.list_value_length(column), length)).as_py():
                    raise OcularshardsError(f"The descriptors in {self.path} differ in length.")
                values = np.asarray(column.flatten(), np.float32).reshape(len(batch), -1)
                first = values[0] if first is None else first
                varies = varies or bool((values != first).any())
                yield check_descriptors(values, self.path)
        # Both eyes of one photo may be alike.
        if first is not None and not varies and (len(self.sides) > 2 or not first.any()):
            raise OcularshardsError(f"All descriptors in {self.path} are the same, so they tell nobody apart.")

    @contextmanager
    def _reading(self) -> Iterator[pq.ParquetFile]:
        try:
            yield pq.ParquetFile(self.path, pre_buffer=False, buffer_size=1 << 20)
        except (pa.ArrowException, OSError, KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise OcularshardsError(
                f"{self.path} is not a Parquet table of source, side and descriptor: {error}"
            ) from None


class DescriptorSpool:
    """A nameless file that takes descriptors in any order, and gives them back in the order of their places."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115 (closed by __exit__)
        self.length = 0

    def write(self, places: Iterable[int], descriptors: NDArray[np.float32]) -> None:
        if self.length not in (0, descriptors.shape[1]):
            raise OcularshardsError(
                f"Descriptors of {self.length} and {descriptors.shape[1]} values cannot be matched."
            )
        self.length = descriptors.shape[1]
        try:
            for place, descriptor in zip(places, np.ascontiguousarray(descriptors, np.float32), strict=True):
                self._file.seek(4 * self.length * place)
                if self._file.write(descriptor.data) < descriptor.nbytes:
                    raise OSError(0, "No space left on device")
        except OSError as error:
            raise OcularshardsError(f"Cannot write to {self._folder}: {error.strerror}.") from None

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        descriptors = np.empty((stop - start, self.length), np.float32)
        self._file.seek(4 * self.length * start)
        self._file.readinto(descriptors.data.cast("B"))
        return descriptors

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()
