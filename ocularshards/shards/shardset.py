"""Built sets as programs read them: in any order, several as one, or as a pipeline of the `webdataset` library."""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, is_url
from ocularshards.base.memory import Allocate, shared_arrays
from ocularshards.base.threads import Background
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import FACES, INDEX, decode_crop
from ocularshards.shards.read import Layout, PickingReader, Reader, map_index, random_reader
from ocularshards.shards.remote import open_store
from ocularshards.tables.names import name_key

# Networks take (pixel − MEAN) / STD.
MEAN, STD = 127.5, 128.0


class ShardSet:
    """The crops of a set, in the order of its index.parquet. It works as a PyTorch map-style data set.

    `shards[i]` is a pair: RGB pixels as a uint8 array of size × size × 3, and the identity's label.

    Args:
        folder: The set's folder, or its URL.
        cache: For a URL, the folder for what is fetched. Default: on the node's own disk.
        cache_limit: The most GB in that folder. Default: four fifths of the disk's room.
    """

    def __init__(self, folder: StrPath, cache: StrPath | None = None, cache_limit: float | None = None):
        self._arguments = folder, cache, cache_limit
        self.store = open_store(folder, cache, cache_limit)
        # The name is the folder, or the URL without its secrets.
        self.name, self.manifest = self.store.name, self.store.manifest
        self.store.check_sizes()
        self._open(INDEX)

    def __len__(self) -> int:
        return self.manifest.counts.crops

    def __getitem__(self, row: int) -> tuple[NDArray[np.uint8], int]:
        return decode_crop(self.jpegs([row])[0], self.manifest.options.size), int(self.labels[row])

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardSet, self._arguments

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        def read(allocate: Allocate) -> None:
            labels = allocate(len(self), np.int32)
            for rows, part in map_index(self.store, ["label"], lambda rows, table: (rows, table["label"])):
                labels[rows] = part

        return shared_arrays(lambda: f"labels of {self.manifest.checksum}", len(self), read)[0]

    @property
    def paths(self) -> list[Path]:
        """Return the tar files of a plain set in a folder. Each has DALI's index beside it, with the suffix .idx."""
        return [Path(self.store.where(shard)) for shard in self.manifest.shards]

    def index(self, *columns: str) -> pa.Table:
        """Return the named columns of index.parquet, or all of them."""
        return pq.ParquetFile(self._open(INDEX)).read(columns or None)

    @property
    def columns(self) -> list[str]:
        """Return the names of the index's columns."""
        return list(pq.read_schema(self._open(INDEX)).names)

    def column(self, name: str) -> NDArray[Any]:
        return np.asarray(self.index(name)[name])

    @property
    def has_poses(self) -> bool:
        """Tell whether the faces are those of a list that gives each a `pose` and a `position` within it."""
        schema = pq.read_schema(self._open(INDEX))
        # Attributes of those names are text.
        return "position" in schema.names and pa.types.is_integer(schema.field("position").type)

    def table(self, name: str, **selection: Any) -> pa.Table:
        """Read another Parquet table of the set, checked against the manifest."""
        return pq.read_table(self._open(name), partitioning=None, **selection)

    @cached_property
    def identities(self) -> dict[int, str]:
        """Return the name of each label that has crops."""
        all_labels = self.labels

        def names_in(rows: slice, table: pa.Table) -> dict[int, str]:
            # An identity's crops mostly follow one another, so there is little left to sort.
            labels, names = all_labels[rows], table["identity"].combine_chunks()
            changes = np.append(0, np.flatnonzero(labels[1:] != labels[:-1]) + 1)
            present, firsts = np.unique(labels[changes], return_index=True)
            return dict(zip(present.tolist(), names.take(changes[firsts]).to_pylist(), strict=True))

        parts = map_index(self.store, ["identity"], names_in)
        return dict(sorted({label: name for part in parts for label, name in part.items()}.items()))

    def photo_checksums(self) -> NDArray[np.uint64]:
        """Return for each crop the checksum of the photo that it was cut from."""
        kept = self.kept_photos()
        return np.repeat(kept, len(self) // len(kept))

    def kept_photos(self) -> NDArray[np.uint64]:
        """Return the checksum of each photo that gave crops. Each gave equally many, in the same order."""
        faces = pq.ParquetFile(self._open(FACES), read_dictionary=["status"], pre_buffer=False)
        checksums, filled = np.empty(faces.metadata.num_rows, np.uint64), 0
        for batch in faces.iter_batches(columns=["status", "photo_checksum"]):
            is_kept = np.array([each == "kept" for each in batch["status"].dictionary.to_pylist()])
            kept = batch["photo_checksum"].filter(is_kept[batch["status"].indices])
            checksums[filled : filled + len(kept)] = kept
            filled += len(kept)
        return checksums[:filled]

    def jpegs(self, rows: Iterable[int] | NDArray[np.integer]) -> list[bytes]:
        """Return the stored bytes of crops. Each is checked, so that no damaged JPEG reaches a decoder."""
        return self._random_reader.read(np.asarray(rows, np.int64))

    def scan(self, rows: NDArray[np.integer]) -> Iterator[tuple[NDArray[np.int32], list[bytes]]]:
        """Read many crops in the order in which they are stored. Yield some places in `rows`, and those JPEGs."""
        return PickingReader(self.layout).scan(rows)

    @cached_property
    def layout(self) -> Layout:
        return Layout([self.store])

    @cached_property
    def _random_reader(self) -> Reader[Any, bytes]:
        return random_reader(self.layout)

    def _open(self, table: str) -> pa.NativeFile:
        return self.store.open_table(self.manifest.table(table))


Data = ShardSet | StrPath | Sequence[ShardSet | StrPath]


class SetUnion:
    """The rows of one or more sets, one after another. Sets of one name share their identities, and no others do."""

    def __init__(self, sets: Sequence[ShardSet]):
        if not sets:
            raise OcularshardsError("Name at least one set.")
        self.sets = list(sets)
        self.name = " and ".join(each.name for each in sets)
        # A set of single eyes has no eye spacing of its own.
        self.geometry = min(sets, key=lambda each: each.manifest.has_single_eyes).manifest.options.geometry
        for at, each in enumerate(sets):
            self._check(each, sets[:at])

    @classmethod
    def of(cls, data: Data | SetUnion, cache: StrPath | None = None, cache_limit: float | None = None) -> SetUnion:
        if isinstance(data, SetUnion):
            return data
        parts = [data] if isinstance(data, ShardSet | str | os.PathLike) else data
        return cls([part if isinstance(part, ShardSet) else ShardSet(part, cache, cache_limit) for part in parts])

    def __len__(self) -> int:
        return sum(map(len, self.sets))

    @property
    def checksum(self) -> str:
        return "+".join(each.manifest.checksum for each in self.sets)

    @property
    def key(self) -> str:
        """Return a text that names the sets' content and whose people they hold."""
        return repr([(each.manifest.checksum, each.manifest.people) for each in self.sets])

    @property
    def first_rows(self) -> list[int]:
        return list(accumulate(map(len, self.sets[:-1]), initial=0))

    @cached_property
    def layout(self) -> Layout:
        return self.sets[0].layout if len(self.sets) == 1 else Layout([each.store for each in self.sets])

    @cached_property
    def _numbering(self) -> tuple[dict[int, tuple[str, str]], list[dict[int, int]]]:
        """Return the identity of each label, and for each set the label that each of its own becomes."""
        first, *others = self.sets
        identities = {label: (first.manifest.people, name) for label, name in first.identities.items()}
        renumbered, unused = [{label: label for label in identities}], count(first.manifest.counts.classes)
        for each in others:
            # An earlier set may spell a name otherwise. The same spelling comes first.
            earlier = {name: label for label, (people, name) in identities.items() if people == each.manifest.people}
            by_key = {name_key(name): label for name, label in earlier.items()}
            renumbered.append({})
            for own, name in each.identities.items():
                label = earlier.get(name, by_key.get(name_key(name)))
                renumbered[-1][own] = label = next(unused) if label is None else label
                identities.setdefault(label, (each.manifest.people, name))
        return identities, renumbered

    @property
    def identities(self) -> dict[int, tuple[str, str]]:
        """Return the data set and the name of each label that has crops."""
        return self._numbering[0]

    @cached_property
    def labels(self) -> NDArray[np.int32]:
        if len(self.sets) == 1:
            return self.sets[0].labels

        def renumber(allocate: Allocate) -> None:
            parts = np.split(allocate(len(self), np.int32), self.first_rows[1:])
            for each, labels, part in zip(self.sets, self._numbering[1], parts, strict=True):
                renumbered = np.zeros(each.manifest.counts.classes, np.int32)
                renumbered[list(labels)] = list(labels.values())
                part[:] = renumbered[each.labels]

        return shared_arrays(lambda: f"labels of {self.key}", len(self), renumber)[0]

    def _check(self, shards: ShardSet, earlier: Sequence[ShardSet]) -> None:
        for other in earlier:
            if other.manifest.checksum == shards.manifest.checksum:
                raise OcularshardsError(f"{other.name} and {shards.name} are the same set. Name it once.")
        for key in ("crop", "size") if shards.manifest.has_single_eyes else ("crop", "size", "eye_spacing"):
            own, common = getattr(shards.manifest.options, key), getattr(self.geometry, key)
            if own != common:
                raise OcularshardsError(
                    f"{self.name} must be cut alike to train together, but {shards.name} was built with "
                    f"--{key.replace('_', '-')} {own}, and another with {common}."
                )


def stream(folder: StrPath, *, shuffle: int = 0, seed: int = 0) -> Any:
    """Return one pass over a set, front to back, as a webdataset pipeline of (pixels, label).

    Ranks and DataLoader workers each get their own shards, and so unequal numbers of crops. `Loader` gives equal ones.

    Args:
        folder: The set's folder or URL.
        shuffle: The size of the shuffle buffer. 0 keeps the stored order, which is already mixed.
        seed: Seeds the shuffling.
    """
    import webdataset
    from webdataset.tariterators import group_by_keys, tar_file_expander

    store = open_store(folder)
    store.check_sizes()
    tars = webdataset.SimpleShardList([shard.name for shard in store.manifest.shards], seed=seed if shuffle else None)
    opened = partial(_opened, folder if is_url(folder) else Path(folder).absolute())
    stages = [webdataset.split_by_node, webdataset.split_by_worker, opened, tar_file_expander, group_by_keys]
    if shuffle:
        stages.append(webdataset.detshuffle(shuffle, initial=shuffle, seed=seed))
    samples = webdataset.FluidWrapper(webdataset.DataPipeline(tars, *stages))
    return samples.to_tuple("jpg", "cls").map_tuple(partial(decode_crop, size=store.manifest.options.size), int)


def _opened(data: StrPath, tars: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield each shard from memory, once it has been checked. The next is read meanwhile."""
    store = open_store(data)
    shards = {shard.name: shard for shard in store.manifest.shards}

    def read(tar: dict[str, Any]) -> dict[str, Any]:
        store.copy(shards[tar["url"]], content := io.BytesIO(), threads=min(4, store.threads))
        content.seek(0)
        return {"url": tar["url"], "stream": content}

    yield from Background(1).ahead(read, tars, 1)
