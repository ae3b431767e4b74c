"""The Parquet tables of a set, written in the source's order from the receipts of its shards."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ocularshards.base.files import publishing
from ocularshards.base.threads import map_ahead
from ocularshards.building.plan import CHUNK, Plan
from ocularshards.building.workspace import OUTCOME, Fingerprint, Workspace
from ocularshards.cropping.geometry import LANDMARKS, far_too_small
from ocularshards.cropping.status import Status
from ocularshards.shards.format import FACES, INDEX, Counts, File, Manifest
from ocularshards.shards.write import shard_name
from ocularshards.sources.catalog import ATTRIBUTE, ROUGH
from ocularshards.tables.text import has, matrix

_STATUS_NAMES = pa.array([status.name for status in Status])
_INDEXED = ("source", "identity", "face", "pose", "position")
_REPEATING = ["identity", "side", "shard", "status", "origin", "pose", "protocol", "part", "first", "second"]


@dataclass(frozen=True, slots=True)
class _Chunk:
    start: int
    faces: pa.Table
    outcomes: NDArray[np.void]
    shards: NDArray[np.int32]


def _chunk(plan: Plan, workspace: Workspace, start: int) -> _Chunk:
    faces = plan.catalog.faces.slice(start, CHUNK)
    outcomes, shards = np.zeros(len(faces), OUTCOME), np.zeros(len(faces), np.int32)
    outcomes["status"], outcomes["score"] = plan.statuses[start : start + CHUNK], np.nan
    for number, rows in enumerate(plan.shards):
        first, last = np.searchsorted(rows, (start, start + CHUNK))
        outcomes[rows[first:last] - start] = workspace.outcomes(number, first, last - first)
        shards[rows[first:last] - start] = number
    return _Chunk(start, faces, outcomes, shards)


def final_statuses(plan: Plan, workspace: Workspace) -> tuple[NDArray[np.uint8], bool]:
    """Return what became of each row of the catalog, and whether the faces are synthetic."""
    statuses, synthetic = plan.statuses.copy(), False
    for number, rows in enumerate(plan.shards):
        outcomes = workspace.outcomes(number)
        statuses[rows] = outcomes["status"]
        synthetic |= bool(outcomes["synthetic"].any())
    return statuses, synthetic


def count(plan: Plan, statuses: NDArray[np.uint8], crops: int) -> Counts:
    kept, faces = statuses == Status.kept, plan.catalog.faces
    totals = Counter(dict(zip(Status, np.bincount(statuses).tolist(), strict=False)))
    return Counts(
        inputs=len(statuses),
        faces=pc.count_distinct(faces["face"].filter(kept)).as_py()
        if "face" in faces.column_names
        else totals[Status.kept],
        crops=crops,
        identities=len(np.unique(plan.labels[kept])),
        classes=int(plan.labels.max()) + 1,
        rejected={status.name: total for status, total in totals.most_common() if status and total},
    )


def write_tables(plan: Plan, workspace: Workspace) -> list[File]:
    """Write the tables side by side, because the workers have nothing to do by now."""

    def rows_from(start: int) -> dict[str, pa.Table]:
        chunk = _chunk(plan, workspace, start)
        return {INDEX: _index_rows(plan, chunk), FACES: _face_rows(plan, chunk)}

    writers: dict[str, pq.ParquetWriter] = {}
    with ExitStack() as stack:
        for tables in chain(map_ahead(rows_from, range(0, len(plan.statuses), CHUNK)), [plan.catalog.tables]):
            for name, table in tables.items():
                if name not in writers:
                    partial = stack.enter_context(publishing(workspace.folder / name, workspace.scratch))
                    writer = pq.ParquetWriter(partial, table.schema, compression="zstd", use_dictionary=_REPEATING)
                    writers[name] = stack.enter_context(writer)
            list(map_ahead(lambda part: writers[part[0]].write_table(part[1]), tables.items()))
    return [File.of(workspace.folder / name) for name in writers]


def _index_rows(plan: Plan, chunk: _Chunk) -> pa.Table:
    at, place = np.nonzero(chunk.outcomes["size"])
    rows = at + chunk.start
    indexed = [name for name in chunk.faces.column_names if name in _INDEXED or name.startswith(ATTRIBUTE)]
    faces = chunk.faces.select(indexed).take(at)
    sides = pa.array(["left" if plan.options.crop == "eyes" else "face", "right"]).take(place)
    if plan.catalog.content == "eyes":
        sides = chunk.faces["side"].take(at).combine_chunks()
    numbers = pc.utf8_lpad(pa.array(rows).cast(pa.string()), 9, "0")
    columns = {
        "key": pc.binary_join_element_wise(numbers, pc.utf8_slice_codeunits(sides, 0, 1), ""),
        "source": faces["source"],
        "identity": faces["identity"],
        "label": plan.labels[rows],
        "face": rows.astype(np.int32),
        "side": sides,
        "shard": pa.array([shard_name(number) for number in range(len(plan.shards))]).take(chunk.shards[at]),
        **{name: chunk.outcomes[name][at, place] for name in ("offset", "size", "checksum")},
    }
    for name in indexed:
        # An attribute keeps its prefix only where the index has a column of its name.
        short = name.removeprefix(ATTRIBUTE)
        columns[f"attribute_{short}" if short != name and short in columns else short] = faces[name]
    return pa.table(columns).combine_chunks()


def _face_rows(plan: Plan, chunk: _Chunk) -> pa.Table:
    faces, outcomes = chunk.faces, chunk.outcomes
    detected = ~np.isnan(outcomes["score"])
    # Landmarks that the detector was to replace, and did not, were not used.
    given = has(faces, LANDMARKS[0]) & ~detected & (outcomes["status"] != Status.no_face)
    landmarks = np.where(detected[:, None], outcomes["landmarks"], matrix(faces, LANDMARKS))
    scores = np.where(detected, outcomes["score"], matrix(faces, ("score",))[:, 0])
    origins = faces["origin"].cast(pa.string()) if "origin" in faces.column_names else pa.nulls(len(faces), pa.string())
    rough = detected.copy()
    rough[detected] = far_too_small(landmarks[detected], plan.options.min_eye_distance)
    columns = {
        "source": faces["source"],
        "identity": faces["identity"],
        "status": _STATUS_NAMES.take(outcomes["status"]),
        **{name: pa.array(landmarks[:, at], mask=~(given | detected)) for at, name in enumerate(LANDMARKS)},
        "origin": pc.if_else(detected, pc.if_else(rough, ROUGH, "detector"), pc.if_else(given, origins, None)),
        "score": pa.array(scores, mask=np.isnan(scores)),
        "photo_checksum": pa.array(outcomes["photo_checksum"], mask=outcomes["photo_checksum"] == 0),
    }
    return pa.table(
        columns | {name: faces[name] for name in ("pose", "position") if name in faces.column_names}
    ).combine_chunks()


def reopen(plan: Plan, workspace: Workspace, manifest: Manifest, fingerprint: Fingerprint) -> None:
    """Make a finished set an unfinished build again, with the receipts that its tables were written from."""
    faces = pq.read_table(workspace.folder / FACES)
    index = pq.read_table(workspace.folder / INDEX, columns=["key", "side", "offset", "size", "checksum"])
    outcomes = np.zeros(len(faces), OUTCOME)
    outcomes["status"], outcomes["synthetic"] = pc.index_in(faces["status"], _STATUS_NAMES), manifest.synthetic
    outcomes["photo_checksum"] = faces["photo_checksum"].fill_null(0)
    outcomes["landmarks"], scores = matrix(faces, LANDMARKS), matrix(faces, ("score",))[:, 0]
    # A score may also have come with a table.
    outcomes["score"] = np.where(scores == matrix(plan.catalog.faces, ("score",))[:, 0], np.nan, scores)
    rows = np.asarray(pc.utf8_slice_codeunits(index["key"], 0, -1).cast(pa.int64()))
    places = np.asarray(pc.equal(index["side"], "right")).astype(int)
    for name in ("offset", "size", "checksum"):
        outcomes[name][rows, places] = index[name]
    shards = {shard.name: shard for shard in manifest.shards}
    for number, members in enumerate(plan.shards):
        workspace.acknowledge(number, shards.get(shard_name(number)), outcomes[members])
    workspace.unfinish(fingerprint)
