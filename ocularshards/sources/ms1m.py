"""MS1M and sets like it, as RecordIO, tars or a folder for each identity: 112×112 faces, aligned to one template."""

from itertools import islice
from pathlib import Path

from ocularshards.cropping.geometry import TEMPLATE_SIDE
from ocularshards.errors import OcularshardsError
from ocularshards.sources import webdataset
from ocularshards.sources.aligned import image_sizes, sample_sizes, with_template
from ocularshards.sources.archives import tars_in
from ocularshards.sources.catalog import Catalog, Face, Request
from ocularshards.sources.folders import identity_folders, own_table
from ocularshards.sources.photos import kind_of, refuse_unreadable, subfolders, walk
from ocularshards.sources.recordio import list_records


def recognises(path: Path) -> bool:
    if _record_file(path):
        return True
    if not path.is_dir() or own_table(path):
        return False
    folders = list(islice(subfolders(path), 8))
    sample = [Face(f"{folder.name}/{name}") for folder in folders for name in islice(walk(folder), 2)]
    return image_sizes(sample, path) == {(TEMPLATE_SIDE, TEMPLATE_SIDE)}


def is_plain_folder(path: Path) -> bool:
    return _record_file(path) is None and not webdataset.recognises(path)


def read(request: Request) -> Catalog:
    if records := _record_file(request.path):
        refuse_unreadable(records)
        catalog, containers = Catalog("", records.parent, list_records(records, request.workers)), [records]
    elif webdataset.recognises(request.path):
        catalog, containers = webdataset.list_samples(request), tars_in(request.path)
    else:
        catalog, containers = Catalog("", request.path, identity_folders(request, "ms1m")), []
    sizes = sample_sizes(catalog)
    other_sizes = sizes - {(TEMPLATE_SIDE, TEMPLATE_SIDE)}
    if other_sizes and request.options.detect != "always":
        width, height = max(other_sizes)
        raise OcularshardsError(
            f"{request.path} is not MS1M: it has photos of {width}×{height}, and MS1M's template fits 112×112 only. "
            "If they are faces, pass --detect always."
        )
    return with_template(catalog, request, sizes, containers)


def _record_file(path: Path) -> Path | None:
    if path.is_file():
        return path.with_suffix(".rec") if path.suffix == ".idx" else path if kind_of(path) == "records" else None
    files = sorted(path.glob("*.rec"))
    return path / "train.rec" if path / "train.rec" in files else files[0] if len(files) == 1 else None
