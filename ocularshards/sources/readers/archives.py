"""Tars, compressed or not, read in order without unpacking them, and checked to be whole."""

import io
import os
import re
import tarfile
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from tarfile import TarError
from typing import BinaryIO, cast

import pyarrow as pa
from xxhash import xxh3_64
from zlib_ng import gzip_ng_threaded, zlib_ng

from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.errors import OcularshardsError
from ocularshards.files import publish
from ocularshards.progress import Progress
from ocularshards.sources.readers.photos import GZIP, is_photo, kind_of, named, refuse_unreadable
from ocularshards.sources.readers.spool import Member, spool
from ocularshards.sources.readers.text_tables import MAX_BYTES as MAX_TABLE_BYTES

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
        self._stream = gzip_ng_threaded.open(file) if file.peek(2).startswith(GZIP) else file

    def read(self, size: int) -> bytes:
        data: bytes = self._stream.read(size)
        self._tail = (self._tail + data[-len(_END) :])[-len(_END) :]
        return data

    def check_end(self) -> None:
        """tarfile stops without a word at zeros, a damaged header or a cut, and never reaches gzip's checksum."""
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
    """The photos as `list_photos` gives them for the unpacked folder. The `unwanted` sources are listed, not copied."""

    def members(skipped: Container[str]) -> Iterator[Member]:
        return tar_files(
            archive, _photo_name, lambda name, size: name.rpartition(".")[0] not in skipped and size <= MAX_BYTES
        )

    selection = xxh3_64("\n".join(unwanted).encode()).hexdigest()
    spooled = spool(archive, scratch, selection, lambda: members(set(unwanted)))
    if not len(spooled):
        raise OcularshardsError(f"There are no photos in {archive}.")
    return named(spooled["name"], {name: spooled[name] for name in ("file", "offset", "size")}, archive)
