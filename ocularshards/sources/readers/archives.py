"""Tars, compressed or not, read in order without unpacking them, and checked to be whole."""

import io
import os
import tarfile
from collections.abc import Callable, Container, Iterator
from contextlib import closing, contextmanager
from functools import partial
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
from ocularshards.sources.readers.photos import is_photo, named
from ocularshards.sources.readers.spool import Member, spool
from ocularshards.sources.readers.text_tables import MAX_BYTES as MAX_TABLE_BYTES

# A tar ends in two empty blocks, and then padding to a whole record, which is 10 KiB by default.
_END, _MOST_PADDING = bytes(1024), 1 << 20


class TarStream:
    """A tar's bytes, in order. A thread inflates a compressed one ahead of the reader."""

    def __init__(self, file: io.BufferedReader):
        self.file, self._tail = file, b""
        self._stream = gzip_ng_threaded.open(file) if file.peek(2).startswith(b"\x1f\x8b") else file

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
def unpacked(archive: Path) -> Iterator[TarStream]:
    """The tar inside `archive`, which is whole if the block ends without an error."""
    with _explaining(archive), archive.open("rb") as file, closing(TarStream(file)) as stream:
        yield stream
        stream.check_end()


@contextmanager
def _explaining(archive: Path) -> Iterator[None]:
    try:
        yield
    except (TarError, EOFError, OSError, zlib_ng.error) as error:
        # webdataset adds the stream's repr.
        cause = str(getattr(error, "strerror", None) or error.args[0]).partition(" @ ")[0]
        raise OcularshardsError(f"{archive} is cut off or damaged ({cause}). Download it again.") from None


SUFFIXES = (".tar.gz", ".tgz", ".tar")


def _files(archive: Path, name_of: Callable[[str], str | None], wanted: Callable[[str, int], bool]) -> Iterator[Member]:
    """The files whose paths `name_of` names, with the bytes of those that are `wanted` by that name and their size."""
    for member, read in tar_members(archive):
        if member.isfile() and (name := name_of(member.name)):
            yield name, read(member.size) if wanted(name, member.size) else None


def tar_members(archive: Path) -> Iterator[tuple[tarfile.TarInfo, Callable[[int], bytes]]]:
    """Each in turn, with a function that reads on in its content."""
    done = 0
    with (
        unpacked(archive) as stream,
        tarfile.open(fileobj=cast(BinaryIO, stream), mode="r|") as tar,
        Progress(f"Reading {archive.name}", archive.stat().st_size >> 20, "MiB") as progress,
    ):
        while (member := tar.next()) is not None:
            yield member, partial(_read_on, archive, tar)
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep all three million.
            if (position := os.lseek(stream.file.fileno(), 0, os.SEEK_CUR) >> 20) > done:
                progress.advance(position - done)
                done = position
        # What tarfile has read ahead, `unpacked` cannot check.
        if tar.fileobj.read(tarfile.RECORDSIZE).strip(b"\0"):
            raise tarfile.TarError("a header is damaged")


def _read_on(archive: Path, tar: tarfile.TarFile, size: int) -> bytes:
    with _explaining(archive):
        return tar.fileobj.read(size)


def extract_table(archive: Path, name: str, scratch: Path) -> Path | None:
    files = _files(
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
    """With its identity's folder."""
    *folders, name = path.split("/")
    return f"{folders[-1]}/{name}" if folders and is_photo(name) and "__MACOSX" not in folders else None


def spool_photos(archive: Path, scratch: Path, unwanted: list[str]) -> pa.Table:
    """The photos as `list_photos` gives them for the unpacked folder. The `unwanted` sources are listed, not copied."""

    def members(skipped: Container[str]) -> Iterator[Member]:
        return _files(
            archive, _photo_name, lambda name, size: name.rpartition(".")[0] not in skipped and size <= MAX_BYTES
        )

    selection = xxh3_64("\n".join(unwanted).encode()).hexdigest()
    spooled = spool(archive, scratch, selection, lambda: members(set(unwanted)))
    if not len(spooled):
        raise OcularshardsError(f"There are no photos in {archive}.")
    return named(spooled["name"], {name: spooled[name] for name in ("file", "offset", "size")}, archive)
