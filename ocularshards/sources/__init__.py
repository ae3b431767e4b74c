"""One module for each layout of a data set. Each turns what lies on a disk into a `Catalog`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ocularshards.base.files import local_path
from ocularshards.errors import OcularshardsError
from ocularshards.options import BuildOptions, LandmarkOptions, flag
from ocularshards.shards.format import MANIFEST
from ocularshards.sources import folders, ms1m, pair_file, ufpr, vggface2, webdataset
from ocularshards.sources.archives import archive_of, tars_in, unpack
from ocularshards.sources.catalog import Catalog, Request
from ocularshards.sources.folders import is_labelled
from ocularshards.sources.photos import kind_of, refuse_unreadable, sole_subfolder, walk


@dataclass(frozen=True, slots=True)
class Source:
    """One layout of files, and how it is recognised and read."""

    # Whether a path is in this layout.
    recognises: Callable[[Path], bool]
    read: Callable[[Request], Catalog]
    # The fields of `BuildOptions` that are for this source, and are refused for the others.
    options: tuple[str, ...] = ()
    # Whether the photos at a path are ordinary files, which can be used without their identities.
    is_plain_folder: Callable[[Path], bool] = lambda path: False


_LABELS = ("labels", "pattern", "side")
# By the name that --format takes. They are asked in this order whether a path is theirs.
FORMATS = {
    "ufpr": Source(ufpr.recognises, ufpr.read),
    "vggface2": Source(vggface2.recognises, vggface2.read, options=("split", "pose_list")),
    "ms1m": Source(ms1m.recognises, ms1m.read, is_plain_folder=ms1m.is_plain_folder),
    "bin": Source(lambda path: kind_of(path) == "pickle", pair_file.read),
    "webdataset": Source(webdataset.recognises, webdataset.read),
    "folders": Source(Path.is_dir, folders.read, _LABELS, is_plain_folder=lambda path: True),
    "eyes": Source(lambda path: False, folders.read, _LABELS, is_plain_folder=lambda path: True),
}


def read(request: Request) -> Catalog:
    """Return the catalog of a source, in the format that is named or recognised."""
    with opened(request, needs_identities=True) as request:
        layout = recognise(request.path, request.options)
        for name, source in FORMATS.items():
            for option in source.options:
                given = getattr(request.options, option) != getattr(BuildOptions, option)
                if given and option not in FORMATS[layout].options:
                    raise OcularshardsError(
                        f"{flag(option)} is for the format {name}, and this source's format is {layout}."
                    )
        catalog = replace(FORMATS[layout].read(request), format=layout)
    if request.options.left_letter != "L" and catalog.content != "eyes":
        raise OcularshardsError(f"--left-letter is for images of one eye, and {request.path} has photos of faces.")
    return catalog


@contextmanager
def opened(request: Request, *, needs_identities: bool = False) -> Iterator[Request]:
    """Yield the request as it is, or for the unpacked folder of an archive or of tars. Errors name the archive."""
    archive, options = archive_of(request.path), request.options
    tables: dict[str, Any] = {name: getattr(options, name) for name in ("labels", "landmarks", "pose_list")}
    tables = {name: local_path(path) for name, path in tables.items() if path is not None}
    if archive is None or (archive == request.path and not _needs_unpacking(archive, options, needs_identities)):
        yield request
        return
    folder = unpack(archive, request.scratch, request.workers)

    def inside(path: Path) -> Path:
        return folder / path.relative_to(archive) if path.is_relative_to(archive) else path

    path = inside(request.path)
    if path == folder and not folders.own_table(folder):
        path = sole_subfolder(folder) or folder
    if archive.is_file():
        tables = {name: inside(table) for name, table in tables.items()}
    elif archive.is_dir() and (beside := folders.own_table(archive)):
        tables.setdefault("landmarks", beside)
    # The tars are a folder now.
    layout = None if options.format == "webdataset" and not tars_in(path) else options.format
    unpacked = replace(request, path=path, options=replace(options, format=layout, **tables))
    try:
        with opened(unpacked, needs_identities=needs_identities) as innermost:
            yield innermost
    except OcularshardsError as error:
        raise OcularshardsError(str(error).replace(str(folder), str(archive))) from None


def _needs_unpacking(path: Path, options: BuildOptions, needs_identities: bool) -> bool:
    """Return whether an archive, or a folder with tars, is to be read as the folder of the files inside."""
    as_folder = options.format in ("folders", "eyes") or _says_what_images_are(options)
    if path.is_file():
        is_read_packed = options.format in ("vggface2", "webdataset") or vggface2.recognises(path)
        return as_folder or kind_of(path) == "zip" or (not is_read_packed and webdataset.lacks_classes(path))
    if options.format == "folders" and path.is_dir() and any(walk(path)):
        return False
    if as_folder:
        return options.format == "webdataset" or webdataset.recognises(path)
    # The folders of several tars may each be numbered from 0, so they do not say who is who.
    return not needs_identities and recognise(path, options) == "webdataset" and webdataset.lacks_classes(path)


def _says_what_images_are(options: LandmarkOptions) -> bool:
    return is_labelled(options) or options.side is not None


def recognise(path: Path, options: LandmarkOptions) -> str:
    """Return the format of a source, unless the user has named it."""
    named = options.format or ("folders" if _says_what_images_are(options) else None)
    if not path.exists() and not tars_in(path):
        raise OcularshardsError(f"{path} does not exist.")
    if named is not None and named not in FORMATS:
        raise OcularshardsError(f"--format must be one of {', '.join(FORMATS)}, not {named!r}.")
    refuse_unreadable(path)
    if named is None and (path / MANIFEST).exists() and any(path.glob("shard-*.idx")):
        raise OcularshardsError(f"{path} is a built set already. Build from the photos.")
    found = named or next((name for name, source in FORMATS.items() if source.recognises(path)), None)
    if kind_of(path) == "photo":
        raise OcularshardsError(f"{path} is one photo. Name a folder of photos, whose names end in .jpg or .png.")
    if found is None or (found in ("folders", "eyes") and not path.is_dir()):
        raise OcularshardsError(f"{path} is not a source: name a folder, a .zip, a tar, a .rec or a .bin file.")
    return found
