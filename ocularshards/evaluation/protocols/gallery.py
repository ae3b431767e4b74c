"""Which faces are enrolled for identification. All the others are probes."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.base.files import StrPath, local_path
from ocularshards.errors import OcularshardsError
from ocularshards.evaluation.protocols.pairs import dropped_photos, find_listed
from ocularshards.evaluation.trials import Faces
from ocularshards.shards.format import FACES
from ocularshards.shards.shardset import ShardSet
from ocularshards.tables import names
from ocularshards.tables.names import is_photo
from ocularshards.tables.text import FILE_HEADINGS, TextTable


@dataclass(frozen=True, slots=True)
class Search:
    """Probes against one gallery. Each array of crops is eyes × faces, and the faces of both are sorted by label."""

    gallery: NDArray[np.integer]
    gallery_labels: NDArray[np.integer]
    probes: NDArray[np.integer]
    probe_labels: NDArray[np.integer]


def searches(shards: ShardSet, gallery: StrPath | None, available: NDArray[np.bool_]) -> tuple[list[Search], list[str]]:
    """Return one search of the `available` crops, or one for each side of single eyes, and notes."""
    if shards.manifest.has_only_pairs:
        raise OcularshardsError(f"{shards.name} knows only its pairs, and not who is who. Identification needs that.")
    faces, notes = Faces.of(shards), list[str]()
    usable = np.asarray(np.append(available, False)[faces.crops[:, :-1]].all(axis=0))
    if lacking := np.count_nonzero(~usable):
        notes.append(f"{lacking:,} faces lack a crop or a descriptor, and are left out.")
    listed = None
    if gallery is not None:
        listed = np.asarray(_listed_crops(shards, gallery, notes)[faces.crops[:, :-1]].any(axis=0))
    checksums = shards.photo_checksums()[faces.crops[0, :-1]]
    found, copies = [], 0
    for members in faces.by_side():
        members = members[usable[members]]
        members = members[np.argsort(faces.labels[members], kind="stable")]
        is_enrolled = np.diff(faces.labels[members], prepend=-1) > 0 if listed is None else listed[members]
        enrolled, probes = members[is_enrolled], members[~is_enrolled]
        is_copy = np.isin(checksums[probes], checksums[enrolled])
        copies, probes = copies + int(is_copy.sum()), probes[~is_copy]
        if len(enrolled) and len(probes):
            found.append(
                Search(faces.crops[:, enrolled], faces.labels[enrolled], faces.crops[:, probes], faces.labels[probes])
            )
        elif len(probes):
            notes.append(f"{len(probes):,} probes are left out, because no eye of their side is enrolled.")
    if copies:
        notes.append(f"{copies:,} probes are left out as copies of an enrolled photo, byte for byte.")
    if not any(np.isin(each.probe_labels, each.gallery_labels).any() for each in found):
        raise OcularshardsError(" ".join([f"No probe of {shards.name} is of an enrolled identity.", *notes]))
    return found, notes


def _listed_crops(shards: ShardSet, gallery: StrPath, notes: list[str]) -> NDArray[np.bool_]:
    """Return which crops are enrolled, by a file that lists photos or a folder that the set's names begin with."""
    sources = shards.index("source")["source"]
    if not local_path(gallery).is_file():
        folder = str(gallery).replace("\\", "/").strip("/")
        for prefix in (folder, Path(folder).name):
            inside = np.asarray(pc.starts_with(sources, f"{prefix}/", ignore_case=True))
            if inside.any():
                return inside
        raise OcularshardsError(
            f"--gallery {gallery} is neither a file nor a folder of the set's source, whose names look like "
            f"{sources[0].as_py()!r}."
        )
    inputs = shards.table(FACES, columns=["source", "status"])
    written = _read_names(Path(gallery), inputs["source"])
    listed = inputs.take(np.unique(find_listed(written.dictionary_encode(), inputs["source"], Path(gallery), shards)))
    notes += filter(None, [dropped_photos(listed, Path(gallery).name)])
    return np.asarray(pc.is_in(sources, listed["source"]))


def _read_names(path: Path, sources: pa.ChunkedArray) -> pa.Array:
    """Return a list's names. It begins at the first line that has what looks like the name of a photo."""

    @cache
    def is_name(cell: str) -> bool:
        if not cell or any(separator in cell for separator in "\t;,|"):
            return False
        return is_photo(cell) or names.find(pa.chunked_array([[cell]]), sources).null_count == 0

    expected = f"lines like {sources[0].as_py()}.jpg"
    text = TextTable(path, lambda cells: any(map(is_name, cells)), expected, {"file": FILE_HEADINGS})
    if (column := text.column("file")) is None:
        # Where photos are named by numbers, a row's number or an identity looks like a name too.
        places = [at for at, cell in enumerate(text.first) if is_name(cell)]
        column, *others = [at for at in places if is_photo(text.first[at])] or places
        if others:
            raise OcularshardsError(f"{path} has several columns that may name the photos. Give one the header file.")
    return text.read({"file": column})["file"].combine_chunks()
