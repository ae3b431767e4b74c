"""Finding the photos in a folder."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.errors import OcularshardsError
from ocularshards.progress import log

_EXTENSIONS = ("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "tif", "tiff", "webp", "gif", "ppm", "pgm")
_SUFFIXES = tuple(f".{extension}" for extension in _EXTENSIONS)
EXTENSION = rf"(?i)\.({'|'.join(_EXTENSIONS)})$"
_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")
PACKED = (".7z", ".rar")
_CONTAINERS = (".rec", ".zip", ".tar", ".tar.gz", ".tgz")
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_photo(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def subfolders(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        yield from (Path(entry) for entry in entries if not entry.name.startswith(_LITTER) and entry.is_dir())


def sole_subfolder(folder: Path) -> Path | None:
    """The one folder in a folder that has no photos of its own."""
    inner = list(islice(subfolders(folder), 2))
    return inner[0] if len(inner) == 1 and not any(is_photo(path.name) for path in folder.iterdir()) else None


def walk(
    folder: Path, unread: list[str] | None = None, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[str]:
    """The photos at any depth, as paths with forward slashes. Links are followed, but not in a circle.

    Photos in other formats are added to `unread`.
    """
    real = folder.resolve() if folder.is_symlink() or not above else above[-1] / folder.name
    if real in above:
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_photo(entry.name) and not entry.is_dir():
                yield prefix + entry.name
            elif not entry.name.startswith(_LITTER) and entry.is_dir():
                yield from walk(Path(entry), unread, f"{prefix}{entry.name}/", (*above, real))
            elif unread is not None and entry.name.lower().endswith(_UNREAD) and not entry.name.startswith("."):
                unread.append(prefix + entry.name)


def list_photos(folder: Path) -> pa.Table:
    """A row for each photo, whose identity is the top folder that it lies in."""
    unread: list[str] = []
    files, chunks = walk(folder, unread), []
    while names := list(islice(files, 1 << 16)):
        try:
            chunks.append(pa.array(names, pa.string()))
        except UnicodeEncodeError as error:
            raise OcularshardsError(f"The name of {error.object!r} in {folder} is not UTF-8. Rename it.") from None
    if unread:
        log.warning("Left out %d photo(s) such as %s. Convert those to JPEG or PNG.", len(unread), folder / min(unread))
    if not chunks:
        raise OcularshardsError(f"There are no photos in {folder}.{_where_else(folder)}")
    files_column = pa.chunked_array(chunks)
    return named(files_column, {"file": files_column}, folder)


def _where_else(folder: Path) -> str:
    """The files near the top of a folder that may hold its photos."""
    files = sorted(path for depth in range(3) for path in islice(folder.glob("*/" * depth + "[!.]*.*"), 10_000))
    for suffixes, advice in ((_CONTAINERS, "Name the one to read, or its folder"), (PACKED, "Unpack that first")):
        if found := [str(path) for path in files if path.name.lower().endswith(suffixes)]:
            return f" It has {', '.join(found[:3])}{' and more' if len(found) > 3 else ''}. {advice}."
    return ""


def named(paths: pa.ChunkedArray, places: dict[str, pa.Array], where: Path) -> pa.Table:
    """The table of photos with these paths and `places`, sorted by source."""
    table = pa.table({"source": pc.replace_substring_regex(paths, EXTENSION, ""), **places}).sort_by("source")
    sources = table["source"]
    twice = sources[1:].filter(pc.equal(sources[1:], sources[:-1]))
    if len(twice):
        raise OcularshardsError(f"Two photos in {where} are both named {twice[0].as_py()}. Remove or rename one.")
    return table.append_column("identity", identity_of(sources))


def identity_of(sources: pa.ChunkedArray) -> pa.ChunkedArray:
    """The first part of each name, or "" for a photo that lies in no folder."""
    parts = pc.split_pattern(sources, "/", max_splits=1)
    return pc.if_else(pc.equal(pc.list_value_length(parts), 2), pc.list_element(parts, 0), "")
