"""Archives as sources: tars that are read in order, and folders that are unpacked from a tar or a .zip."""

import io
import json
import os
import posixpath
import re
import shutil
import tarfile
import zipfile
import zlib
from array import array
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from tarfile import TarError
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.feather
from xxhash import xxh3_64, xxh3_64_hexdigest
from zlib_ng import gzip_ng_threaded, zlib_ng

from ocularshards.base.files import publish, publishing
from ocularshards.base.kinds import kind_among
from ocularshards.base.progress import Progress
from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.errors import OcularshardsError
from ocularshards.hardware.cpu import Workers
from ocularshards.sources.photos import kind_of, named, refuse_unreadable
from ocularshards.tables.names import is_photo
from ocularshards.tables.text import MAX_BYTES as MAX_TABLE_BYTES, constant

# A tar ends in two empty blocks, and then padding to a whole record, which is 10 KiB by default.
_END, _MOST_PADDING = bytes(1024), 1 << 20
_SUFFIX = re.compile(r"(?i)\.(tar|tar\.gz|tgz)$")


def tars_in(path: Path) -> list[Path]:
    """Return the tar that a path names, the tars of a folder, or those that fit a pattern such as shards/train-*."""
    if path.is_dir():
        files = [path / name for name in os.listdir(path) if _SUFFIX.search(name)]  # noqa: PTH208 (it is quicker)
    elif "*" in path.name and not path.exists():
        files = list(path.parent.glob(path.name))
    else:
        return [path] if kind_of(path) == "tar" else []
    # A file that only has a tar's name stays among them, so that no failed download is passed over.
    files = [file for file in files if not file.name.startswith(".") and not file.is_dir()]
    return sorted(file for file in files if _SUFFIX.search(file.name) or kind_of(file) == "tar")


def first_names(tars: list[Path]) -> list[str]:
    """Return the first members' names in the first tar that begins with any photo. Those tell how all are laid out."""
    names: list[str] = []
    for path in tars:
        names = []
        # Reading it will say what is wrong with it.
        with suppress(TarError, EOFError, OSError, zlib.error), tarfile.open(path) as tar:
            names.extend(member.name for member in islice(tar, 64))
        if any(map(is_photo_member, names)):
            break
    return names


def is_photo_member(path: str) -> bool:
    return is_photo(path.rpartition("/")[2]) and "__MACOSX/" not in path


class TarStream:
    """A tar's bytes, in order. A thread inflates a compressed one ahead of the reader."""

    def __init__(self, file: io.BufferedReader):
        self._tail = b""
        self._stream = gzip_ng_threaded.open(file) if kind_among(["gzip"], file.peek(2)) else file

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self._tail = (self._tail + data[-len(_END) :])[-len(_END) :]
        return data

    def check_end(self) -> None:
        """Refuse a damaged end. tarfile stops silently at zeros, a bad header or a cut, short of gzip's checksum."""
        rest = self.read(_MOST_PADDING + 1)
        # A download that was given its full length at the start, and never finished, ends in a long run of zeros.
        if len(rest) > _MOST_PADDING or rest.strip(b"\0") or self._tail != _END:
            raise TarError("it does not end as a tar does")

    def close(self) -> None:
        self._stream.close()


@contextmanager
def _explaining(archive: Path) -> Iterator[None]:
    try:
        yield
    except (TarError, EOFError, OSError, zlib_ng.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise OcularshardsError(f"{archive} is cut off or damaged ({cause}). Download it again.") from None


def tar_files(
    archive: Path, name_of: Callable[[str], str | None], wanted: Callable[[str, int], bool], *, quiet: bool = False
) -> Iterator[Member]:
    """Yield the files whose paths `name_of` names, with the bytes of those that are `wanted` by that name and size."""
    for member, read in tar_members(archive, quiet=quiet):
        if member.isfile() and (name := name_of(member.name)):
            yield name, read(member.size) if wanted(name, member.size) else None


def tar_members(archive: Path, *, quiet: bool = False) -> Iterator[tuple[tarfile.TarInfo, Callable[[int], bytes]]]:
    """Yield each member with a function that reads on in its content. At the end, check that the tar is whole."""
    refuse_unreadable(archive)
    done, size = 0, archive.stat().st_size >> 20
    with (
        _explaining(archive),
        archive.open("rb") as file,
        closing(TarStream(file)) as stream,
        tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|") as tar,
        nullcontext() if quiet else Progress(f"Reading {archive.name}", size, "MiB") as progress,
    ):
        while (member := tar.next()) is not None:
            yield member, partial(_read_on, archive, tar)
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep all three million.
            if progress and (position := os.lseek(file.fileno(), 0, os.SEEK_CUR) >> 20) > done:
                progress.advance(position - done)
                done = position
        # What tarfile has read ahead, the stream cannot check.
        if tar.fileobj.read(tarfile.RECORDSIZE).strip(b"\0"):
            raise tarfile.TarError("a header is damaged")
        stream.check_end()


def _read_on(archive: Path, tar: tarfile.TarFile, size: int) -> bytes:
    with _explaining(archive):
        return tar.fileobj.read(size)


def extract_table(archive: Path, name: str, scratch: Path) -> Path | None:
    files = tar_files(
        archive,
        lambda path: PurePosixPath(path).name.lower(),
        lambda file, size: file == name and size <= MAX_TABLE_BYTES,
    )
    # Read to the end, where the checksum is.
    if not (found := [content for _, content in files if content is not None]):
        return None
    publish(scratch / name, found[0])
    return scratch / name


def _photo_name(path: str) -> str | None:
    """Return a photo's name with its identity's folder."""
    return "/".join(path.split("/")[-2:]) if "/" in path and is_photo_member(path) else None


def spool_photos(archive: Path, scratch: Path, unwanted: list[str]) -> pa.Table:
    """Return what `list_photos` gives for the unpacked folder. The `unwanted` sources are listed, not copied."""

    def members(skipped: Container[str]) -> Iterator[Member]:
        return tar_files(
            archive, _photo_name, lambda name, size: name.rpartition(".")[0] not in skipped and size <= MAX_BYTES
        )

    selection = xxh3_64("\n".join(unwanted).encode()).hexdigest()
    spooled = spool(archive, scratch, selection, lambda: members(set(unwanted)))
    if not len(spooled):
        raise OcularshardsError(f"There are no photos in {archive}.")
    return named(spooled["name"], {name: spooled[name] for name in ("file", "offset", "size")}, archive)


_CHUNK_BYTES = 16 << 20


def archive_of(path: Path) -> Path | None:
    """Return the .zip or tar that a path names or leads into, as data.zip/train does, or the path if it has tars."""
    if file := next((each for each in (path, *path.parents) if each.is_file()), None):
        return file if kind_of(file) in ("zip", "tar") else None
    return path if tars_in(path) else None


def unpack(archive: Path, scratch: Path, workers: Workers) -> Path:
    """Return a folder in `scratch` with the archive's name. One that is whole from an earlier run is used again."""
    files = [archive] if archive.is_file() else tars_in(archive)
    stamps = " ".join(f"{file.resolve()} {file.stat().st_size} {file.stat().st_mtime_ns}" for file in files)
    whole = scratch / f"unpacked-{xxh3_64_hexdigest(stamps.encode(errors='replace'))}"
    # A data set is named after its folders, so these are those that it would have if it were unpacked where it lies.
    place = archive if archive.exists() else archive.parent
    own_name = (archive.name.partition(".")[0] or "archive") if archive.is_file() else place.resolve().name
    name = Path(*place.resolve().parts[1:-1][-3:], own_name)
    if not whole.exists():
        partial = scratch / "unpacking"
        shutil.rmtree(partial, ignore_errors=True)
        (partial / name).mkdir(parents=True)
        try:
            if archive.is_file():
                (_unzip if kind_of(archive) == "zip" else _untar)(archive, partial / name)
            else:
                with Progress("Reading", len(files), "tars") as progress:
                    for _ in workers.map(_add_photos, [(tar.absolute(), (partial / name).absolute()) for tar in files]):
                        progress.advance(1)
        except OSError as error:
            raise OcularshardsError(f"Cannot unpack {archive} into {scratch}: {error.strerror}.") from None
        partial.rename(whole)
    return whole / name


def _target(archive: Path, folder: Path, name: str) -> Path:
    """Return where a member goes, and make its folder."""
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    target = folder.joinpath(*parts)
    # On Windows, a part such as C: leads to another drive.
    if not parts or ".." in parts or target.anchor != folder.anchor:
        raise OcularshardsError(f"{archive} has or links to a file that lies outside it: {name!r}.")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _add_photos(task: tuple[Path, Path]) -> None:
    """Unpack the photos of one tar into a folder that it shares with others."""
    tar, folder = task
    for name, photo in tar_files(tar, str, lambda name, _: is_photo_member(name), quiet=True):
        if photo is None:
            continue
        target = _target(tar, folder, name)
        try:
            with target.open("xb") as file:
                file.write(photo)
        except FileExistsError:
            if target.read_bytes() != photo:
                raise OcularshardsError(
                    f"{name} is the name of two photos in the tars, one of them in {tar}. Name one tar at a time."
                ) from None


def _untar(archive: Path, folder: Path) -> None:
    """Unpack a tar. A link to a file becomes that file, so nothing in the folder leads out of it."""
    links: dict[str, str] = {}
    for member, read in tar_members(archive):
        if member.isfile():
            with _target(archive, folder, member.name).open("wb") as file:
                for start in range(0, member.size, _CHUNK_BYTES):
                    file.write(read(min(_CHUNK_BYTES, member.size - start)))
        elif member.islnk() or member.issym():
            base = posixpath.dirname(member.name) if member.issym() else ""
            links.setdefault(posixpath.normpath(member.name), posixpath.normpath(posixpath.join(base, member.linkname)))
    for name, original in links.items():
        source, target = (_target(archive, folder, each) for each in (links.get(original, original), name))
        if not source.is_file():
            raise OcularshardsError(f"{name} in {archive} is a link to no file of it. Unpack the archive yourself.")
        # tar stores a file that it is given again as a link to itself.
        if not target.exists():
            os.link(source, target)


def _unzip(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as packed:
            files = [entry for entry in packed.infolist() if not entry.is_dir()]
            size = sum(entry.file_size for entry in files)
            if size > shutil.disk_usage(folder).free:
                raise OcularshardsError(f"{archive} unpacks to {size / 1e9:.1f} GB, and the disk has no room for that.")
            with Progress(f"Reading {archive.name}", len(files), "files") as progress:
                for entry in files:
                    with packed.open(entry) as content, _target(archive, folder, _true_name(entry)).open("wb") as file:
                        shutil.copyfileobj(content, file)
                    progress.advance(1)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise OcularshardsError(f"{archive} is cut off or damaged ({error}). Download it again.") from None
    except RuntimeError, NotImplementedError:
        raise OcularshardsError(f"{archive} has a password, or a rare kind of compression. Unpack it first.") from None


def _true_name(entry: zipfile.ZipInfo) -> str:
    """Return a member's name as it was meant: macOS and Info-ZIP write UTF-8 without saying so."""
    with suppress(UnicodeError):
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    return entry.filename


# A photo's name, and its bytes unless it is not wanted.
Member = tuple[str, bytes | None]


def spool(archive: Path, scratch: Path, selection: str, members: Callable[[], Iterable[Member]]) -> pa.Table:
    """Return each member's `name`, `file`, `offset` and `size`. A spool of this archive and `selection` is reused."""
    status = archive.stat()
    stamp = json.dumps([str(archive.resolve()), status.st_size, status.st_mtime_ns, selection])
    data = scratch / f"{xxh3_64_hexdigest(stamp.encode())}.spool"
    index = data.with_suffix(".arrow")
    if not index.exists():
        names, sizes, entries = [], array("q"), iter(members())
        with publishing(data) as partial, partial.open("wb") as file:
            while chunk := [(name, file.write(photo or b"")) for name, photo in islice(entries, 1 << 14)]:
                names.append(pa.array([name for name, _ in chunk], pa.string()))
                sizes.extend(size for _, size in chunk)
        lengths = np.array(sizes, np.int64)
        table = {"name": pa.chunked_array(names, pa.string()), "offset": lengths.cumsum() - lengths, "size": lengths}
        with publishing(index) as partial:
            pyarrow.feather.write_feather(pa.table(table), partial)
    spooled = pyarrow.feather.read_table(index, memory_map=False)
    return spooled.append_column("file", constant(data.name, len(spooled)))
