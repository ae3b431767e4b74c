"""Finding the photos in a folder, and telling what kind of file may hold them instead."""

import os
import shlex
import tarfile
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from ocularshards.base.kinds import ARCHIVES, kind_among
from ocularshards.base.progress import log
from ocularshards.errors import OcularshardsError
from ocularshards.tables.names import PHOTO_SUFFIXES, identity_of, is_photo

_UNREAD = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_LITTER = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
# A local disk's cache answers in under a tenth of that time.
_FOLDERS_AT_ONCE, _SLOW_SECONDS = 64, 0.0003
# A tar comes first, because it begins with any name.
_KINDS = (*ARCHIVES, "records", "pickle", "photo", "rare photo", "video", "parquet", "web page", "pointer")
# What a file that begins as none of those is taken for, so that its reader says what is wrong with it.
_KINDS_BY_NAME = {".tar": "tar", ".tar.gz": "tar", ".tgz": "tar", ".zip": "zip", ".rec": "records", ".bin": "pickle"}
_UNREADABLE = {
    "packed": "is packed in a way that cannot be read as it is. Unpack it, and name what it holds.",
    "video": "is a video. Make a folder for its person, and save its frames there as photos, as with: "
    "ffmpeg -i {file} -vf fps=1 FOLDER/%06d.png",
    "parquet": "is a Parquet table. If it holds photos, save those as files, and name their folder.",
    "web page": "is a web page, which a site sends where it wants a login. Download the file in a browser.",
    "pointer": "is only a Git LFS pointer to the file. Fetch that with: git lfs pull",
}


def kind_of(path: Path) -> str | None:
    """Return the kind of a file by its first bytes, and only where those say nothing by its name."""
    if not path.is_file():
        return None
    by_name = next((kind for end, kind in _KINDS_BY_NAME.items() if path.name.lower().endswith(end)), None)
    if (kind := kind_among(_KINDS, path)) == "gzip":
        with suppress(EOFError, zlib.error):
            return "tar" if by_name == "tar" or tarfile.is_tarfile(path) else "packed"
        return by_name
    return "photo" if kind == "rare photo" else kind or by_name


def refuse_unreadable(path: Path) -> None:
    """Raise an error that says what a file is, if it is of a kind that no command reads."""
    if (kind := kind_of(path)) in _UNREADABLE:
        raise OcularshardsError(_what_it_is(path, kind))


def _what_it_is(path: Path, kind: str) -> str:
    return f"{path} {_UNREADABLE[kind].format(file=shlex.quote(str(path)))}"


def subfolders(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:
        yield from (Path(entry) for entry in entries if not entry.name.startswith(_LITTER) and entry.is_dir())


def sole_subfolder(folder: Path) -> Path | None:
    """Return the one folder in a folder that has no photos of its own."""
    inner = list(islice(subfolders(folder), 2))
    return inner[0] if len(inner) == 1 and not any(is_photo(path.name) for path in folder.iterdir()) else None


class _Folder(NamedTuple):
    path: str
    # Its path from the top, with a last slash.
    prefix: str
    # Where it and the folders above it really lie.
    real: tuple[str, ...]


def walk(top: Path, unread: list[str] | None = None) -> Iterator[str]:
    """Yield the photos at any depth, in any order, with forward slashes. Links are followed, but not in a circle.

    Photos in other formats are added to `unread`.
    """
    waiting = [_Folder(str(top), "", (os.path.realpath(top),))]
    for (_, prefix, above), entries in _opened(waiting):
        for entry in entries:
            name = entry.name
            if name[0] == ".":
                continue
            if not entry.is_dir():
                if name.lower().endswith(PHOTO_SUFFIXES):
                    yield prefix + name
                elif unread is not None and name.lower().endswith(_UNREAD):
                    unread.append(prefix + name)
            elif not name.startswith(_LITTER):
                real = os.path.realpath(entry) if entry.is_symlink() else above[-1] + os.sep + name
                if real not in above:
                    waiting.append(_Folder(entry.path, f"{prefix}{name}/", (*above, real)))


def _opened(waiting: list[_Folder]) -> Iterator[tuple[_Folder, Iterator[os.DirEntry[str]]]]:
    """Yield the entries of each folder, until the caller adds no more.

    Where one folder is slow to open, threads open the next ones together. Each takes only a folder's first entry, for
    which the system fetches some hundreds. Threads that took all would fight for the interpreter at each one.
    """

    def begin(folder: _Folder) -> tuple[_Folder, Iterator[os.DirEntry[str]]]:
        entries = still_open.enter_context(os.scandir(folder.path))
        return folder, chain(list(islice(entries, 1)), entries)

    with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as threads:
        while waiting:
            with ExitStack() as still_open:
                started = time.perf_counter()
                opened = [begin(waiting.pop())]
                if time.perf_counter() - started > _SLOW_SECONDS:
                    opened += threads.map(begin, [waiting.pop() for _ in waiting[-_FOLDERS_AT_ONCE:]])
                yield from opened


def list_photos(folder: Path) -> pa.Table:
    """Return a row for each photo, whose identity is the top folder that it lies in."""
    unread: list[str] = []
    files, chunks = walk(folder, unread), []
    while names := list(islice(files, 1 << 16)):
        chunks.append(name_column(names, folder))
    paths = pa.chunked_array(chunks, pa.string())
    if unread:
        _report_unread(folder, name_column(unread, folder), paths)
    if not chunks:
        _refuse_without_photos(folder)
    return named(paths, {"file": paths}, folder)


def _report_unread(folder: Path, unread: pa.Array, photos: pa.ChunkedArray) -> None:
    """Name the photos in other formats that have no readable copy beside them, and refuse to lose most in that way."""
    lost = unread.filter(pc.invert(pc.is_in(_stems(unread), _stems(photos).combine_chunks())))
    if len(lost):
        which = f"{len(lost):,} photo(s) such as {folder / pc.min(lost).as_py()}. Convert those to JPEG or PNG."
        if not len(photos) or len(lost) > max(10, len(photos)):
            raise OcularshardsError(f"Most photos are in a format that cannot be read: {which}")
        log.warning("Left out %s", which)


def name_column(names: list[str], folder: Path) -> pa.Array:
    try:
        return pa.array(names, pa.string())
    except UnicodeEncodeError as error:
        raise OcularshardsError(f"The name of {error.object!r} in {folder} is not UTF-8. Rename it.") from None


def _refuse_without_photos(folder: Path) -> None:
    """Raise an error that names the files near the top of the folder that may hold its photos."""
    files = sorted(path for depth in range(3) for path in islice(folder.glob("*/" * depth + "[!.]*"), 1000))
    kinds = {str(path): kind_of(path) for path in files if os.access(path, os.R_OK)}
    cause = f"There are no photos in {folder}."
    for wanted, advice in (
        (("tar", "zip", "records"), "Name the one to read, or its folder"),
        (("pickle",), "Name one, if it is a .bin file of pairs"),
        (("photo",), "End their names in .jpg or .png"),
    ):
        if found := [path for path, kind in kinds.items() if kind in wanted]:
            raise OcularshardsError(f"{cause} It has {', '.join(found[:3])}{' and more' * (len(found) > 3)}. {advice}.")
    others = (_what_it_is(Path(path), kind) for path, kind in kinds.items() if kind in _UNREADABLE)
    raise OcularshardsError(f"{cause} {next(others, '')}".strip())


def _stems(paths: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.list_element(pc.split_pattern(paths, ".", max_splits=1, reverse=True), 0)


def named(paths: pa.ChunkedArray, places: dict[str, pa.Array], where: Path) -> pa.Table:
    """Return the table of photos with these paths and `places`, sorted by source."""
    table = pa.table({"source": _stems(paths), **places}).sort_by("source")
    sources = table["source"]
    again = pc.equal(sources[1:], sources[:-1])
    if pc.any(again).as_py():
        # A tar may list one file twice.
        clashes = pc.and_(again, pc.not_equal(table["size"][1:], table["size"][:-1])) if "size" in places else again
        if len(twice := sources[1:].filter(clashes)):
            raise OcularshardsError(f"Two photos in {where} are both named {twice[0].as_py()}. Remove or rename one.")
        table = pa.concat_tables([table[:-1].filter(pc.invert(again)), table[-1:]])
    return table.append_column("identity", identity_of(table["source"]))
