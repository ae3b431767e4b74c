"""UFPR-Periocular: eyes that are already cut out, with the lists of its folds and its pairs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.progress import log
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.shards.format import FOLDS, PAIRS
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.folders import catalog_of
from ocularshards.sources.photos import list_photos, subfolders
from ocularshards.tables.pairs import read_pairs
from ocularshards.tables.text import TextTable, constant

_EYE = r"(?P<name>(?P<face>(?P<identity>C\d{4})S\dI\d\d)(?P<letter>[LR]))(?:\.\w+)?$"
_PHOTOS, _LISTS = "periocularcropped", "experimentalprotocol"


def recognises(path: Path) -> bool:
    return path.is_dir() and _photo_folder(path) is not None


def read(request: Request) -> Catalog:
    folder = _photo_folder(request.path) if request.path.is_dir() else None
    if folder is None:
        raise OcularshardsError(f"{request.path} has no periocularCropped folder with files like C0001S1I01L.jpg.")
    photos = list_photos(folder)
    parts = pc.extract_regex(pc.utf8_upper(photos["source"]), _EYE)
    files = dict(zip(pc.struct_field(parts, "name").to_pylist(), photos["file"].to_pylist(), strict=True))
    files.pop(None, None)
    tables = {}
    if lists := _child(folder.absolute().parent, _LISTS):
        found = {FOLDS: list(_folds(lists)), PAIRS: list(_pairs(lists))}
        tables = {name: pa.concat_tables(parts) for name, parts in found.items() if parts}
    if PAIRS not in tables:
        log.warning(
            "There are no pair files in an experimentalProtocol beside %s: the ufpr protocol needs them.", folder
        )

    columns = [
        table[name] for table in tables.values() for name in ("source", "first", "second") if name in table.schema.names
    ]
    listed = {name for column in columns for chunk in column.chunks for name in chunk.dictionary.to_pylist()}
    sources = sorted(files.keys() | listed)
    faces = {
        "source": sources,
        "identity": [source[:5] for source in sources],
        "file": pa.array([files.get(source) for source in sources], pa.string()),
        "side": [source[-1] for source in sources],
        "face": [source[:-1] for source in sources],
        "status": np.array([Status.kept if source in files else Status.missing_photo for source in sources], np.uint8),
    }
    return replace(catalog_of("ufpr", folder, pa.table(faces), request.options), tables=tables)


def _child(folder: Path, name: str) -> Path | None:
    return next((path for path in subfolders(folder) if path.name.lower() == name), None)


def _photo_folder(path: Path) -> Path | None:
    if any(re.fullmatch(_EYE, file.name.upper()) for file in islice(path.iterdir(), 50)):
        return path
    nested = (_child(folder, _PHOTOS) for folder in subfolders(path) if folder.name.lower().startswith("ufpr"))
    return _child(path, _PHOTOS) or next(filter(None, nested), None)


def _eye_names(cells: pa.ChunkedArray, path: Path) -> pa.DictionaryArray:
    """Return names like C0001S1I01L, whatever their case, folder and extension."""
    encoded = pc.dictionary_encode(cells).combine_chunks()
    parts = pc.extract_regex(pc.utf8_upper(encoded.dictionary), _EYE)
    if parts.null_count:
        raise OcularshardsError(f"{path}: {encoded.dictionary.filter(parts.is_null())[0].as_py()!r} is no UFPR name.")
    distinct = pc.dictionary_encode(parts.field("name"))
    return pa.DictionaryArray.from_arrays(distinct.indices.take(encoded.indices), distinct.dictionary)


def _labelled(columns: dict[str, pa.Array], protocol: Path, fold: str) -> pa.Table:
    rows = len(next(iter(columns.values())))
    return pa.table(
        {"protocol": constant(protocol.name.lower(), rows), "fold": np.full(rows, int(fold), np.int8), **columns}
    )


def _folds(lists: Path) -> Iterator[pa.Table]:
    def is_eye(cell: str) -> bool:
        return bool(re.fullmatch(r"(\S*[/\\])?" + _EYE, cell.upper()))

    for protocol in sorted(subfolders(lists)):
        for path in sorted(protocol.iterdir()):
            if match := re.fullmatch(r"(train|val|test)_fold(\d)\.(txt|csv)", path.name.lower()):
                text = TextTable(path, lambda cells: is_eye(cells[0]), "lines like C0001S1I01L.jpg 0 3")
                sources = _eye_names(text.read({"file": 0})["file"], path)
                yield _labelled({"part": constant(match[1], len(sources)), "source": sources}, protocol, match[2])


def _pairs(lists: Path) -> Iterator[pa.Table]:
    for protocol in sorted(subfolders(lists)):
        pairs = _child(protocol, "test_pairs")
        for folder in sorted(subfolders(pairs)) if pairs else []:
            if match := re.fullmatch(r"fold(\d)", folder.name.lower()):
                yield from (_labelled(columns, protocol, match[1]) for columns in _pairs_of_fold(folder))


def _pairs_of_fold(folder: Path) -> Iterator[dict[str, pa.Array]]:
    by_first_pair: dict[tuple[str, ...], Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix.lower() in (".txt", ".csv") and not path.name.startswith("."):
            table = read_pairs(path)
            if "genuine" not in table.column_names:
                raise OcularshardsError(f"{path} has no third column of 0 and 1.")
            sides = {name: _eye_names(table[name], path) for name in ("first", "second")}
            if (other := by_first_pair.setdefault(tuple(eye[0].as_py() for eye in sides.values()), path)) != path:
                raise OcularshardsError(
                    f"{path} begins as {other.name} does. Remove the copy, or its pairs count twice."
                )
            yield {**sides, "genuine": table["genuine"]}
