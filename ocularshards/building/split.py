"""Dividing a set by identity. The crops keep their bytes."""

from contextlib import ExitStack
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, local_path, publish, publishing, sync
from ocularshards.base.progress import Progress, log
from ocularshards.building.plan import shard_count
from ocularshards.building.workspace import Fingerprint, Workspace
from ocularshards.errors import OcularshardsError
from ocularshards.options import SplitOptions
from ocularshards.shards.format import FACES, FORMAT_VERSION, INDEX, MANIFEST, Counts, File, Manifest, Shard
from ocularshards.shards.inspect import verify
from ocularshards.shards.shardset import ShardSet
from ocularshards.shards.write import Sample, shard_name, write_shard
from ocularshards.tables.names import linked, name_key


def split(
    data: StrPath, train: StrPath, test: StrPath, options: SplitOptions | None = None
) -> tuple[Manifest, Manifest]:
    """Write two sets that share no identity. They keep the set's name, so that an evaluation knows who is who.

    Args:
        data: The set's folder or URL.
        train: A new folder for the identities to train on.
        test: A new folder for the others.
        options: Those of `ocularshards split`.
    """
    options, shards = options or SplitOptions(), ShardSet(data)
    manifest = shards.manifest
    if manifest.has_folds or manifest.has_pairs or manifest.has_only_pairs or shards.has_poses:
        raise OcularshardsError(f"{shards.name} came with a protocol of its own, which a split would break.")
    folders = [local_path(each).resolve() for each in (train, test)]
    if folders[0].is_relative_to(folders[1]) or folders[1].is_relative_to(folders[0]):
        raise OcularshardsError(f"{train} and {test} must be two separate folders.")
    is_test, moved = _test_crops(shards, options)
    faces = shards.table(FACES)
    tested = pc.is_in(faces["identity"], pc.unique(shards.index("identity")["identity"].filter(is_test)))
    parts = {"train": (~is_test, pc.invert(tested)), "test": (is_test, tested)}
    with ExitStack() as held:
        # Both are claimed first, so that a refusal of either comes before any work.
        claimed = []
        for part, folder in zip(parts, folders, strict=True):
            origin = {"split of": manifest.checksum, "part": part, "share": f"{options.test_identities:g}"}
            origin |= {"seed": str(options.seed)} | ({"moved": str(moved)} if moved else {})
            fingerprint = Fingerprint(manifest.dataset, manifest.options, origin)
            workspace = Workspace(folder)
            held.enter_context(workspace.claimed())
            workspace.adopt(fingerprint)
            claimed.append((workspace, fingerprint))
        written = []
        for (crops, inputs), (workspace, fingerprint) in zip(parts.values(), claimed, strict=True):
            written.append(_write_part(shards, np.flatnonzero(crops), faces.filter(inputs), workspace, fingerprint))
    return written[0], written[1]


def _test_crops(shards: ShardSet, options: SplitOptions) -> tuple[NDArray[np.bool_], int]:
    """Return which crops are for the test set, and how many identities were moved to join another of their person."""
    labels = np.array(list(shards.identities))
    count = round(options.test_identities * len(labels))
    drawn = np.isin(np.arange(labels[-1] + 1), np.random.default_rng(options.seed).choice(labels, count, replace=False))
    # Identities may be one person where they share a photo, or a name but for its spelling.
    _, firsts, photos = np.unique(shards.photo_checksums(), return_index=True, return_inverse=True)
    owners = shards.labels[firsts][photos]
    links = np.column_stack([owners, shards.labels])[owners != shards.labels].tolist()
    by_name: dict[str, int] = {}
    links += [(by_name.setdefault(name_key(name), label), label) for label, name in shards.identities.items()]
    is_test = drawn[linked(links, len(drawn))]
    count, moved = int(is_test.sum()), int((is_test != drawn).sum())
    if not 2 <= count <= len(labels) - 2:
        together = " Those that share a photo or a name stay together." if moved else ""
        raise OcularshardsError(
            f"--test-identities {options.test_identities:g} would put {count} of the {len(labels)} identities of "
            f"{shards.name} into the test set. Each set needs two or more.{together}"
        )
    if moved:
        log.info("%d identities change sides, to stay with others that have the same photo or name.", moved)
    return is_test[shards.labels], moved


def _write_part(
    shards: ShardSet, rows: NDArray[np.integer], faces: pa.Table, workspace: Workspace, fingerprint: Fingerprint
) -> Manifest:
    if workspace.finished:
        return verify(workspace.folder)
    index = shards.index().take(rows)
    _, labels = np.unique(index["label"], return_inverse=True)
    written, names, offsets = _write_shards(shards, rows, index["key"], labels, workspace)
    for name, column in {"label": labels.astype(np.int32), "shard": names, "offset": offsets}.items():
        index = index.set_column(index.column_names.index(name), name, pa.array(column))
    tables = []
    for name, table in ((INDEX, index), (FACES, faces)):
        with publishing(workspace.folder / name, workspace.scratch) as partial:
            pq.write_table(table, partial, compression="zstd")
        tables.append(File.of(workspace.folder / name))
    statuses = {each["values"]: each["counts"] for each in pc.value_counts(faces["status"]).to_pylist()}
    identities = int(labels.max()) + 1
    rejected = {status: count for status, count in statuses.items() if status != "kept"}
    counts = Counts(len(faces), pc.count_distinct(index["face"]).as_py(), len(index), identities, identities, rejected)
    dataset, synthetic, options = fingerprint.dataset, shards.manifest.synthetic, fingerprint.options
    manifest = Manifest(FORMAT_VERSION, dataset, synthetic, options, fingerprint.input, counts, written, tables)
    publish(workspace.folder / MANIFEST, manifest.as_json(), workspace.scratch)
    return manifest


def _write_shards(
    shards: ShardSet,
    rows: NDArray[np.integer],
    keys: pa.ChunkedArray,
    labels: NDArray[np.integer],
    workspace: Workspace,
) -> tuple[list[Shard], pa.Array, NDArray[np.int64]]:
    """Write the crops as they are read, block by block. Return the shards, and each crop's shard and offset."""
    crops_per_face = round(len(shards) / shards.manifest.counts.faces)
    count = shard_count(len(rows) // crops_per_face, shards.manifest.options.shard_size)
    sizes = [len(part) for part in np.array_split(rows, count)]
    stored = (crop for places, jpegs in shards.scan(rows) for crop in zip(places.tolist(), jpegs, strict=True))
    written, numbers, offsets = [], np.empty(len(rows), np.int32), np.empty(len(rows), np.int64)
    with Progress(f"Writing {workspace.folder.name}", len(rows), "crops") as progress:
        for number, size in enumerate(sizes):
            crops = list(islice(stored, size))
            # A block comes in the order of the index, and the new shard must be mixed as a built one is.
            np.random.default_rng(number).shuffle(crops)
            places, jpegs = [place for place, _ in crops], [jpeg for _, jpeg in crops]
            samples = list(map(Sample, keys.take(places).to_pylist(), jpegs, labels[places].tolist(), strict=True))
            shard, offsets[places] = write_shard(workspace.folder / shard_name(number), samples, workspace.scratch)
            sync(workspace.folder / shard.name)
            sync(workspace.folder / shard.dali_index.name)
            numbers[places] = number
            written.append(shard)
            progress.advance(size)
    return written, pa.array([shard.name for shard in written]).take(numbers), offsets
