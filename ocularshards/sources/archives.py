"""VGGFace2's downloads, read without unpacking them."""

import os
import tarfile
from collections.abc import Container, Iterator
from pathlib import Path, PurePosixPath

import pyarrow as pa
from xxhash import xxh3_64

from ocularshards.cropping.photo import MAX_BYTES
from ocularshards.errors import OcularshardsError
from ocularshards.files import publish
from ocularshards.progress import Progress
from ocularshards.sources.photos import is_photo, named
from ocularshards.sources.spooling import Member, reading, spool, unpacked
from ocularshards.tables import MAX_BYTES as MAX_TABLE_BYTES

SUFFIXES = (".tar.gz", ".tgz", ".tar")


def _files(archive: Path) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    done = 0
    with (
        unpacked(archive) as (stream, raw),
        tarfile.open(fileobj=stream, mode="r:" if stream is raw else "r|") as tar,
        Progress(f"Reading {archive.name}", archive.stat().st_size >> 20, "MiB") as progress,
    ):
        while (member := tar.next()) is not None:
            if member.isfile():
                yield tar, member
            tar.members.clear()  # type: ignore[attr-defined]  # It would keep all three million.
            if (position := os.lseek(raw.fileno(), 0, os.SEEK_CUR) >> 20) > done:
                progress.advance(position - done)
                done = position


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    tar.fileobj.seek(member.offset_data)
    return tar.fileobj.read(member.size)


def extract_table(archive: Path, name: str, scratch: Path) -> Path | None:
    with reading(archive):
        for tar, member in _files(archive):
            if PurePosixPath(member.name).name.lower() == name and member.size <= MAX_TABLE_BYTES:
                publish(scratch / name, _content(tar, member))
                return scratch / name
    return None


def spool_photos(archive: Path, scratch: Path, unwanted: list[str]) -> pa.Table:
    """The photos as `list_photos` gives them for the unpacked folder. The `unwanted` sources are listed, not copied."""

    def members(skipped: Container[str]) -> Iterator[Member]:
        with reading(archive):
            for tar, member in _files(archive):
                *folders, name = member.name.split("/")
                if folders and is_photo(name) and "__MACOSX" not in folders:
                    path = f"{folders[-1]}/{name}"
                    wanted = path.rpartition(".")[0] not in skipped and member.size <= MAX_BYTES
                    yield path, _content(tar, member) if wanted else None

    selection = xxh3_64("\n".join(unwanted).encode()).hexdigest()
    spooled = spool(archive, scratch, selection, lambda: members(set(unwanted)))
    if not len(spooled):
        raise OcularshardsError(f"There are no photos in {archive}.")
    return named(spooled["name"], {name: spooled[name] for name in ("file", "offset", "size")}, archive)
