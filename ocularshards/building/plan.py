"""Deciding, before any photo is opened, which faces are wanted, their labels and their shards."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64

from ocularshards.cropping.geometry import BOX, LANDMARKS
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.options import ALIGNED_SIZE, SIZE, BuildOptions
from ocularshards.shards.format import SetOptions
from ocularshards.sources.catalog import ATTRIBUTE, Catalog, Filters, are_rough
from ocularshards.tables.names import one_spelling
from ocularshards.tables.text import has

CHUNK = 1 << 17
Detect = Literal["never", "missing", "always"]


@dataclass(frozen=True, slots=True)
class Plan:
    catalog: Catalog
    options: SetOptions
    # For each row of the catalog: why it is dropped, or `kept` while it is still wanted.
    statuses: NDArray[np.uint8]
    # `for_a_set` adds each row's label or -1, and each shard's rows in ascending order.
    labels: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    shards: list[NDArray[np.int64]] = field(default_factory=list)

    def faces(self, number: int) -> pa.Table:
        rows = self.shards[number]
        table = self.catalog.faces.take(rows)
        return table.append_column("row", pa.array(rows)).append_column("label", pa.array(self.labels[rows]))


def check_eye_options(options: BuildOptions) -> None:
    """Refuse the options that images of one eye have no use for."""
    if options.detect not in (None, "never") or options.landmarks or options.crop != "eyes":
        raise OcularshardsError("These eyes are cut out already: --detect, --landmarks and --crop do not apply.")


def when_to_detect(catalog: Catalog, options: BuildOptions) -> Detect:
    """Return --detect, or its default for this source."""
    columns = catalog.faces.column_names
    if catalog.content == "eyes":
        check_eye_options(options)
        return "never"
    located = LANDMARKS[0] in columns or BOX[0] in columns
    if options.detect == "never" and not located:
        table = catalog.expected_table
        raise OcularshardsError(f"There is no landmark table at {table}. Name one with --landmarks, or use --detect.")
    if catalog.has_template and options.crop == "eyes" and options.detect != "never":
        return "always"
    return options.detect or ("never" if located else "always")


def resolve(
    options: BuildOptions, detect: Detect = "never", detector: str | None = None, catalog: Catalog | None = None
) -> SetOptions:
    """Return the options that a set records, with the defaults filled in. Without a `catalog` there are no filters."""
    filters = catalog.filters.under(options) if catalog and catalog.content != "eyes" else Filters()
    size = options.size or (ALIGNED_SIZE if options.crop == "aligned" else SIZE)
    return SetOptions(
        crop=options.crop,
        size=size,
        eye_spacing=options.eye_spacing or size,
        format=catalog.format if catalog else "folders",
        split=catalog.split if catalog else None,
        min_eye_distance=filters.min_eye_distance,
        max_nose_offset=filters.max_nose_offset,
        detect=detect,
        detector=detector,
        left_letter=options.left_letter,
        shard_size=options.shard_size,
        seed=options.seed,
    )


def make_plan(catalog: Catalog, options: SetOptions) -> Plan:
    faces = catalog.faces
    statuses = np.zeros(len(faces), np.uint8)
    if options.detect != "always" and catalog.content != "eyes":
        given = has(faces, LANDMARKS[0])
        statuses[given] = Filters(options.min_eye_distance, options.max_nose_offset).statuses(faces)[given]
        if options.detect == "never":
            statuses[~given & ~has(faces, BOX[0])] = Status.no_landmarks
    if "status" in faces.column_names:
        own = np.asarray(faces["status"].fill_null(0))
        statuses = np.where(own, own, statuses)
    wanted = np.flatnonzero(statuses == Status.kept)
    rough = wanted[are_rough(faces)[wanted]]
    if options.detect == "never" and len(rough):
        raise OcularshardsError(
            f"{catalog.landmark_file} has only rough landmarks for {len(rough):,} face(s) that its own set found too "
            f"small, such as {faces['source'][rough[0]].as_py()}. Pass --detect missing to detect those again."
        )
    return Plan(catalog, options, statuses)


def for_a_set(plan: Plan) -> Plan:
    """Add the labels and the shards, and refuse names that leave in doubt who is who. Descriptors need neither."""
    catalog, faces, wanted = plan.catalog, plan.catalog.faces, np.flatnonzero(plan.statuses == Status.kept)
    shards = assign_to_shards(wanted, plan.options.shard_size, plan.options.seed)
    names = pc.unique(faces["identity"].take(wanted)).cast(pa.string())
    identities = one_spelling(faces["identity"], names, str(catalog.root))
    if not identities.equals(faces["identity"]):
        faces = faces.set_column(faces.column_names.index("identity"), "identity", identities)
        catalog, names = replace(catalog, faces=faces, is_labelled=True), pc.unique(identities.take(wanted))
    return replace(plan, catalog=catalog, labels=_labels(faces["identity"], names.to_pylist()), shards=shards)


def _labels(identities: pa.ChunkedArray, wanted: list[str]) -> NDArray[np.int32]:
    """Number the `wanted` identities in the order of their names, or numbers. Any other gets -1."""
    names = sorted(wanted)
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    return np.asarray(pc.index_in(identities, pa.array(names, pa.string())).fill_null(-1))


def shard_count(faces: int, shard_size: int) -> int:
    """Return the number of shards. A small set gets smaller ones, so that many cores have work."""
    return max(math.ceil(faces / shard_size), min(64, math.ceil(faces / 256)))


def assign_to_shards(rows: NDArray[np.int64], shard_size: int, seed: int) -> list[NDArray[np.int64]]:
    """Shuffle rows into shards of nearly equal size."""
    count = shard_count(len(rows), shard_size)
    if not count:
        return []
    shuffled = np.random.default_rng(seed).permutation(rows)
    return [np.sort(part) for part in np.array_split(shuffled, count)]


def digests(catalog: Catalog) -> dict[str, str]:
    """Return short checksums of the input, apart from where it lies, so that a refusal can say which part changed."""
    faces = catalog.faces
    groups = {"names": [faces.select([name for name in ("source", "status") if name in faces.column_names])]}
    groups["landmarks"] = [faces.select([name for name in LANDMARKS + BOX if name in faces.column_names])]
    groups["lists"] = list(catalog.tables.values())
    if catalog.is_labelled:
        labels = [
            name for name in faces.column_names if name in ("identity", "side", "face") or name.startswith(ATTRIBUTE)
        ]
        groups["labels"] = [faces.select(labels)]
    result = {"photos": str(len(faces) - faces["file"].null_count)}
    for group, tables in groups.items():
        digest = xxh3_64()
        for column in (column for table in tables for column in table.columns):
            for at in range(0, len(column), CHUNK):
                digest.update(_as_bytes(column.slice(at, CHUNK)))
        result[group] = digest.hexdigest()
    return result


def _as_bytes(column: pa.ChunkedArray) -> bytes:
    if pa.types.is_primitive(column.type):
        return np.nan_to_num(np.asarray(column).astype(np.float32), nan=-1e9).tobytes()
    texts = column.cast(pa.string()).fill_null("").combine_chunks()
    joined: bytes = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), "\n")[0].as_buffer().to_pybytes()
    return joined
