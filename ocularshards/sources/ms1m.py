"""MS1M and sets like it, as RecordIO, tars or a folder for each identity: 112×112 faces, aligned to one template."""

import io
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ocularshards.cropping.geometry import LANDMARKS
from ocularshards.cropping.photo import Photo
from ocularshards.cropping.status import Rejected
from ocularshards.errors import OcularshardsError
from ocularshards.progress import Progress
from ocularshards.sources import webdataset
from ocularshards.sources.catalog import Catalog, Face, Request, Workers, constant, faces_of
from ocularshards.sources.folders import dataset_name, identity_folders, own_table, with_landmarks
from ocularshards.sources.readers import recordio
from ocularshards.sources.readers.photos import subfolders, walk
from ocularshards.sources.readers.text_tables import TextTable

SIDE = 112
# Those of the RetinaFace-cleaned MS1M.
IDENTITIES = 93_431
_RECORDS_PER_TASK = 1 << 15
TEMPLATE = (38.2946, 51.6963, 73.5318, 51.5014, 56.0252, 71.7366, 41.5493, 92.3655, 70.7299, 92.2041)


def recognises(path: Path) -> bool:
    if _record_file(path):
        return True
    if not path.is_dir() or own_table(path):
        return False
    folders = list(islice(subfolders(path), 8))
    sample = [Face(f"{folder.name}/{name}") for folder in folders for name in islice(walk(folder), 2)]
    return _sizes(sample, path) == {(SIDE, SIDE)}


def is_packed(path: Path) -> bool:
    return _record_file(path) is not None


def read(request: Request) -> Catalog:
    if records := _record_file(request.path):
        catalog = Catalog("ms1m", "", records.parent, _list_records(records, request.workers))
    elif webdataset.recognises(request.path):
        catalog = replace(webdataset.list_samples(request), format="ms1m")
    else:
        catalog = Catalog("ms1m", "", request.path, identity_folders(request, "ms1m"))
    if (sizes := _sample_sizes(catalog)) - {(SIDE, SIDE)} and request.options.detect != "always":
        width, height = max(sizes - {(SIDE, SIDE)})
        raise OcularshardsError(
            f"{request.path} is not MS1M: it has photos of {width}×{height}, and MS1M's template fits 112×112 only. "
            "If they are faces, pass --detect always."
        )
    return _located(catalog, request, sizes)


def read_webdataset(request: Request) -> Catalog:
    """Tars of any faces. Where those are 112×112, they are taken to be aligned as MS1M's are."""
    catalog = webdataset.list_samples(request)
    return _located(catalog, request, _sample_sizes(catalog))


def _located(catalog: Catalog, request: Request, sizes: set[tuple[int, int]]) -> Catalog:
    faces, table = with_landmarks(catalog.faces, None, request.options)
    if sizes != {(SIDE, SIDE)}:
        return replace(catalog, dataset=catalog.dataset or _name(catalog, request), faces=faces, landmark_file=table)
    if table is None:
        for name, value in zip(LANDMARKS, TEMPLATE, strict=True):
            faces = faces.append_column(name, pa.array(np.full(len(faces), value, np.float32)))
        faces = faces.append_column("origin", constant("template", len(faces)))
    return replace(catalog, dataset=_name(catalog, request), faces=faces, landmark_file=table, aligned=True)


def _name(catalog: Catalog, request: Request) -> str:
    """Such sets all number their identities from 0, so only the very set may share MS1M's name."""
    if pc.count_distinct(catalog.faces["identity"]).as_py() == IDENTITIES:
        return "ms1m"
    if request.path.is_dir():
        return dataset_name(request.path, aligned=True)
    # A file that is not train.rec may be one of several sets in its folder.
    stem = request.path.name.partition(".")[0].lower()
    return dataset_name(request.path.absolute().parent / ("" if stem.isdigit() else stem), aligned=True)


def _sample_sizes(catalog: Catalog) -> set[tuple[int, int]]:
    rows = np.unique(np.linspace(0, len(catalog.faces) - 1, 16).astype(int))
    return _sizes(faces_of(catalog.faces.take(rows)), catalog.root)


def _sizes(faces: list[Face], root: Path) -> set[tuple[int, int]]:
    sizes = set()
    for face in faces:
        try:
            photo = Photo(face.read(root))
        except Rejected:
            continue
        sizes.add((photo.width, photo.height))
    return sizes


def _record_file(path: Path) -> Path | None:
    if path.is_file():
        return path.with_suffix(".rec") if path.suffix in (".rec", ".idx") else None
    files = sorted(path.glob("*.rec"))
    return path / "train.rec" if path / "train.rec" in files else files[0] if len(files) == 1 else None


def _list_records(path: Path, workers: Workers) -> pa.Table:
    keys, offsets = _read_index(path.with_suffix(".idx"))
    if offsets.max() >= path.stat().st_size:
        raise OcularshardsError(f"{path} is cut off: its index goes on to byte {offsets.max():,}. Copy it again.")
    with path.open("rb", buffering=0) as file:
        labels = _labels_from_books(file, keys, offsets)
    if labels is None:
        labels = _labels_from_records(path, offsets, workers)
    images = labels >= 0
    if not images.any():
        raise OcularshardsError(f"There are no photos in {path}.")
    identities = pa.array(labels[images]).cast(pa.string())
    sources = pc.binary_join_element_wise(identities, pa.array(keys[images]).cast(pa.string()), "/")
    files = constant(path.name, len(sources))
    return pa.table({"source": sources, "identity": identities, "file": files, "offset": offsets[images]})


def _read_index(path: Path) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    text = TextTable(
        path, lambda cells: len(cells) == 2 and all(map(str.isdigit, cells)), "lines of a key and an offset"
    )
    rows = [
        [text.numbers(column, pa.int64(), "a line").fill_null(-1) for column in cells] for cells in text.batches([0, 1])
    ]
    keys, offsets = np.concatenate(rows, axis=1)
    order = np.argsort(keys, kind="stable")
    keys, offsets = keys[order], offsets[order]
    if min(keys[0], offsets.min()) < 0 or (keys[1:] == keys[:-1]).any():
        raise OcularshardsError(f"{path} is damaged: each line must have a key of its own and an offset.")
    return keys, offsets


def _labels_from_records(path: Path, offsets: NDArray[np.int64], workers: Workers) -> NDArray[np.int64]:
    """Every record is read. Past 2²⁴ keys the books are no use, because their ranges are rounded to float32."""
    labels, starts = np.empty(len(offsets), np.int64), range(0, len(offsets), _RECORDS_PER_TASK)
    tasks = ((path.absolute(), start, offsets[start : start + _RECORDS_PER_TASK]) for start in starts)
    with Progress(f"Reading the labels of {path.name}", len(offsets), "records") as progress:
        for start, found in workers.map(_read_labels, tasks):
            labels[start : start + len(found)] = found
            progress.advance(len(found))
    return labels


def _read_labels(task: tuple[Path, int, NDArray[np.int64]]) -> tuple[int, NDArray[np.int64]]:
    path, start, offsets = task
    with path.open("rb", buffering=0) as file:
        return start, np.array([_label(file, offset, path) for offset in offsets.tolist()], np.int64)


def _label(file: io.RawIOBase, offset: int, path: Path) -> int:
    """A record's identity, or -1 where it holds no image."""
    try:
        record = recordio.read_record(file, offset)
    except recordio.BadRecord:
        raise OcularshardsError(f"{path} is damaged at byte {offset:,}, or its index is another file's.") from None
    if record.payload and not (0 <= record.labels[0] < 2**31 and record.labels[0].is_integer()):
        raise OcularshardsError(f"{path}: the label {record.labels[0]} at byte {offset:,} is not an identity's number.")
    return int(record.labels[0]) if record.payload else -1


def _labels_from_books(
    file: io.RawIOBase, keys: NDArray[np.int64], offsets: NDArray[np.int64]
) -> NDArray[np.int64] | None:
    """Every record's label without reading all 28 GB, or None where the books are absent or do not add up.

    Record 0 gives the keys of further records, each of which gives the keys of one identity's images.
    """

    def record(key: int) -> recordio.Record:
        return recordio.read_record(file, int(offsets[key]))

    if keys[-1] != len(keys) - 1:
        return None
    labels, end = np.full(len(keys), -1), 1
    try:
        if (contents := record(0)).payload:
            return None
        first, last = map(int, contents.labels)
        for key in range(first, last):
            start, stop = map(int, record(key).labels)
            if start != end or stop < start:
                return None
            if stop > start:
                label = record(start).labels[0]
                if label != record(stop - 1).labels[0] or label < 0:
                    return None
                labels[start:stop], end = label, stop
    except (recordio.BadRecord, ValueError, IndexError, OverflowError):
        return None
    return labels if (end, last) == (first, len(keys)) else None
