"""WebDataset tars of a photo and a .cls for each face."""

import glob
import shlex
from collections.abc import Container, Iterator
from functools import cache
from itertools import batched, groupby, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.progress import Progress, log
from ocularshards.cropping.status import Status
from ocularshards.errors import OcularshardsError
from ocularshards.sources.aligned import SHARD_NUMBER, sample_sizes, series_of, with_template
from ocularshards.sources.archives import Member, first_names, is_photo_member, spool, tar_files, tars_in
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.folders import dataset_name
from ocularshards.sources.photos import walk
from ocularshards.tables.names import identity_of

# So many pictures beside the tars are no strays.
_MOST_STRAYS = 100
# The most files that are held in memory as those of one sample.
_MOST_NEIGHBOURS = 240
_CLASS_AND_SPLIT = r"(?is)^(\d*)/((?:[^/]*/)*?(train|training|val|valid|validation|test|testing)/)?.*"
_SAY_WHO = "Say who is who with --labels or --pattern"


def recognises(path: Path) -> bool:
    """Return whether the photos are in tars. A backup beside photos is no source, nor is a picture beside shards."""
    if not (tars := tars_in(path)) or not (loose := _loose_photos(path)):
        return bool(tars)
    if len(loose) == _MOST_STRAYS:
        return False
    names = first_names(tars)
    photos = [_stem(name) for name in names if is_photo_member(name)]
    has_samples = not {_stem(name) for name in names if not is_photo_member(name)}.isdisjoint(photos)
    return has_samples and len(loose) < len(photos) * len(tars)


def lacks_classes(path: Path) -> bool:
    """Return whether the tars are ordinary ones, and have no .cls files."""
    names = first_names(tars_in(path))
    return bool(names) and not any(map(_is_class, names))


def read(request: Request) -> Catalog:
    """Return the catalog of the tars. Where the faces are 112×112, they are taken to be aligned."""
    catalog = list_samples(request)
    return with_template(catalog, request, sample_sizes(catalog), tars_in(request.path))


def list_samples(request: Request) -> Catalog:
    """Spool the tars side by side. A face is named by its class and key, and by its tar where keys repeat."""
    path, tars, tables = request.path, tars_in(request.path), {}
    if not tars:
        raise OcularshardsError(f"There are no tar files in {path}.")
    no_classes = f"The photos in {tars[0]} have no .cls files. {_SAY_WHO}, or name an archive of people's folders."
    if request.options.format != "webdataset":
        if any(map(is_photo_member, first_names(tars))) and lacks_classes(path):
            raise OcularshardsError(no_classes)
        if len({name.partition("/")[0] for name in _loose_photos(path) if "/" in name}) > 1:
            raise OcularshardsError(
                f"{path} has both tars and folders of photos. Pass --format webdataset or --format folders."
            )
    if strays := _loose_photos(path):
        log.warning("Left out the photos beside the tars, such as %s.", path / min(strays))
    with Progress("Reading", len(tars), "tars") as progress:
        for tar, table in request.workers.map(_spool_tar, [(tar.resolve(), request.scratch.resolve()) for tar in tars]):
            tables[tar] = table.set_column(3, "file", table["file"].cast(pa.string()))
            progress.advance(1)
    parts = [tables[tar.resolve()] for tar in tars]
    faces = pa.concat_tables(parts)
    if not len(faces):
        raise OcularshardsError(f"There are no photos in the tars of {path}.")
    # A pattern says which tars belong together.
    if path.exists():
        _refuse_several_splits(tars, parts)
    sources = faces["name"]
    if pc.count_distinct(sources).as_py() < len(sources):
        named = [
            pc.binary_join_element_wise(part["name"], tar.name, "@") for tar, part in zip(tars, parts, strict=True)
        ]
        sources = pa.chunked_array([chunk for column in named for chunk in column.chunks])
    faces = faces.set_column(0, "source", sources).append_column("identity", identity_of(sources))
    unnamed = np.asarray(pc.equal(faces["identity"], ""))
    if unnamed.all():
        raise OcularshardsError(no_classes)
    if unnamed.any():
        faces = faces.append_column("status", pa.array(np.where(unnamed, Status.no_label, Status.kept), pa.uint8()))
    return Catalog(dataset_name(path if path.is_dir() else path.parent), request.scratch, faces)


def _loose_photos(path: Path) -> list[str]:
    return list(islice(walk(path), _MOST_STRAYS)) if path.is_dir() else []


def _refuse_several_splits(tars: list[Path], parts: list[pa.Table]) -> None:
    """Refuse splits that share a class: each may have numbered its own people.

    A split is a series of tars, such as val-0000.tar and val-0001.tar, or a folder in their keys, such as val/.
    """
    has_folders = any(name.count("/") > 1 for part in parts for name in part["name"][:64].to_pylist())
    if not has_folders and len({*map(series_of, tars)}) == 1:
        return
    owners: dict[str, tuple[str, str, Path]] = {}
    for tar, part in zip(tars, parts, strict=True):
        series, names = series_of(tar), part["name"]
        for start in pc.unique(pc.replace_substring_regex(names, _CLASS_AND_SPLIT, r"\1/\3")).to_pylist():
            number, _, folder = start.partition("/")
            other_series, other_folder, other = owners.setdefault(number, (series, folder, tar))
            if not number or (other_series, other_folder) == (series, folder):
                continue
            if other_series == series:
                splits, advice = f"The folders {other_folder!r} and {folder!r} in {tar}", "Pack each split by itself"
            else:
                one = other.with_name(SHARD_NUMBER.sub("[0-9]*", glob.escape(other.name), count=1))
                splits, advice = f"{other} and {tar.name}", f"Build each by itself, as from {shlex.quote(str(one))}"
            every = tar.parent / ("*" if len(tars) > 1 else f"{glob.escape(tar.name)}*")
            raise OcularshardsError(
                f"{splits} both have a class {number}, which is two people if each split has its own numbers. "
                f"{advice}. If a number is the same person throughout, build from {shlex.quote(str(every))}."
            )


def _spool_tar(task: tuple[Path, Path]) -> tuple[Path, pa.Table]:
    tar, scratch = task
    return tar, spool(tar, scratch, "", lambda: _samples(tar))


def _samples(tar: Path) -> Iterator[Member]:
    """Yield the first photo of each sample as CLASS/KEY. One that has no .cls is named /PATH."""

    @cache
    def all_classes() -> dict[str, bytes]:
        """Read the tar once more, for a photo whose .cls is not next to it."""
        files = tar_files(tar, str, lambda name, _: _is_class(name), quiet=True)
        return {name[:-4]: content for name, content in files if content is not None}

    files = tar_files(tar, str, lambda name, _: _is_class(name) or is_photo_member(name), quiet=True)
    for _, neighbours in groupby(files, lambda file: _stem(file[0])):
        last_key = None
        for batch in batched(neighbours, _MOST_NEIGHBOURS, strict=False):
            near = {name[:-4]: content for name, content in batch if content is not None and _is_class(name)}
            for name, photo in batch:
                if photo is None or _is_class(name):
                    continue
                # For J.Doe.jpg, a J.cls next to it counts only where there is no J.Doe.cls anywhere.
                classes = near if name.rpartition(".")[0] in near else all_classes()
                if (key := _key(name, classes)) is None:
                    yield f"/{name}", photo
                elif key != last_key:
                    if not (label := classes[key].strip()).isdigit():
                        found = label[:40].decode(errors="replace")
                        raise OcularshardsError(f"{key}.cls in {tar} holds {found!r}, and no number. {_SAY_WHO}.")
                    yield f"{int(label)}/{key}", photo
                last_key = key


def _is_class(name: str) -> bool:
    return name.lower().endswith(".cls")


def _stem(name: str) -> str:
    """Return a path up to the first dot in the file's name, which is what the files of one sample share."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]


def _key(name: str, keys: Container[str]) -> str | None:
    """Return the longest of `keys` that a name begins with, up to a dot. Both 1.face.jpg and J.Doe.jpg have one."""
    while name := name.rpartition(".")[0]:
        if name in keys:
            return name
    return None
