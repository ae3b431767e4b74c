"""WebDataset tars of a photo and a .cls for each face."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.progress import Progress
from ocularshards.sources.aligned import sample_sizes, with_template
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.folders import dataset_name
from ocularshards.sources.readers.archives import SUFFIXES, unpacked
from ocularshards.sources.readers.photos import is_photo, walk
from ocularshards.sources.readers.spool import Member, spool


def _tars(path: Path) -> list[Path]:
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    return [file for file in files if file.name.endswith(SUFFIXES) and not file.name.startswith(".")]


def recognises(path: Path) -> bool:
    """A backup beside folders of photos does not make those a set of tars."""
    return bool(_tars(path)) and not (path.is_dir() and any(walk(path)))


def read(request: Request) -> Catalog:
    """Where the faces are 112×112, they are taken to be aligned."""
    catalog = list_samples(request)
    return with_template(catalog, request, sample_sizes(catalog))


def list_samples(request: Request) -> Catalog:
    """Spools the tars side by side. A face is named by its class and key, and by its tar where keys repeat."""
    tars, tables = _tars(request.path), {}
    if not tars:
        raise OcularshardsError(f"There are no tar files in {request.path}.")
    with Progress("Reading", len(tars), "tars") as progress:
        for tar, table in request.workers.map(_spool_tar, [(tar.resolve(), request.scratch.resolve()) for tar in tars]):
            tables[tar] = table.set_column(3, "file", table["file"].cast(pa.string()))
            progress.advance(1)
    parts = [tables[tar.resolve()] for tar in tars]
    faces = pa.concat_tables(parts)
    if not len(faces):
        raise OcularshardsError(f"There are no photos in the tars of {request.path}.")
    sources = faces["name"]
    if pc.count_distinct(sources).as_py() < len(sources):
        named = [
            pc.binary_join_element_wise(part["name"], tar.name, "@") for tar, part in zip(tars, parts, strict=True)
        ]
        sources = pa.chunked_array([chunk for column in named for chunk in column.chunks])
    faces = faces.set_column(0, "source", sources)
    faces = faces.append_column("identity", pc.list_element(pc.split_pattern(sources, "/", max_splits=1), 0))
    folder = request.path if request.path.is_dir() else request.path.parent
    return Catalog(dataset_name(folder), request.scratch, faces)


def _spool_tar(task: tuple[Path, Path]) -> tuple[Path, pa.Table]:
    tar, scratch = task
    return tar, spool(tar, scratch, "", lambda: _samples(tar))


def _samples(tar: Path) -> Iterator[Member]:
    iterators = _tar_iterators()
    with unpacked(tar) as stream:
        files = iterators.tar_file_expander([{"url": str(tar), "stream": stream}])
        try:
            for sample in iterators.group_by_keys(files):
                photo = next((value for key, value in sample.items() if is_photo(f"_.{key}")), None)
                if photo is None:
                    continue
                label = sample.get("cls", b"").strip()
                if not label.isdigit():
                    raise OcularshardsError(
                        f"{tar}: {sample['__key__']} has no .cls file with its identity's number. "
                        "If this is VGGFace2, pass --format vggface2."
                    )
                yield f"{int(label)}/{sample['__key__']}", photo
        except ValueError as error:
            raise OcularshardsError(f"{tar} is not a WebDataset tar: {error.args[0]}") from None


def _tar_iterators() -> Any:
    """webdataset imports torch where it finds it, which would cost each worker seconds and half a gigabyte."""
    hidden = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
    try:
        from webdataset import tariterators
    finally:
        if hidden:
            del sys.modules["torch"]
    return tariterators
