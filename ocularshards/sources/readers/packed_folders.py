"""A folder inside a .zip or a tar, unpacked so that it is read as any other folder is."""

import os
import posixpath
import shutil
import tarfile
import zipfile
import zlib
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath

from xxhash import xxh3_64_hexdigest

from ocularshards.errors import OcularshardsError
from ocularshards.progress import Progress
from ocularshards.sources.readers.archives import SUFFIXES, tar_members

_CHUNK_BYTES = 16 << 20


def archive_of(path: Path) -> Path | None:
    """The .zip or tar that a path names, or leads into, as data.zip/train does."""
    found = next((each for each in (path, *path.parents) if each.is_file()), None)
    return found if found and found.name.lower().endswith((".zip", *SUFFIXES)) else None


def has_class_files(archive: Path) -> bool:
    """Whether it begins as a WebDataset tar does. One that cannot be opened is left to that format to explain."""
    names: list[str] = []
    with suppress(tarfile.TarError, EOFError, OSError, zlib.error), tarfile.open(archive, "r|*") as tar:
        names.extend(member.name for member in islice(tar, 64))
    return not names or any(name.endswith(".cls") for name in names)


def unpack(archive: Path, scratch: Path) -> Path:
    """A folder in `scratch` with the archive's name. One that is whole from an earlier run is used again."""
    status = archive.stat()
    stamp = xxh3_64_hexdigest(f"{archive.resolve()} {status.st_size} {status.st_mtime_ns}".encode(errors="replace"))
    whole, partial = scratch / f"unpacked-{stamp}", scratch / "unpacking"
    # A data set is named after its folders, so these are those that it would have if it were unpacked where it lies.
    name = Path(*archive.resolve().parts[1:-1][-3:], archive.name.partition(".")[0] or "archive")
    if not whole.exists():
        shutil.rmtree(partial, ignore_errors=True)
        (partial / name).mkdir(parents=True)
        (_unzip if archive.suffix.lower() == ".zip" else _untar)(archive, partial / name)
        partial.rename(whole)
    return whole / name


def _target(archive: Path, folder: Path, name: str) -> Path:
    """Where a member goes. Its folder is made."""
    parts = PurePosixPath(name.replace("\\", "/").lstrip("/")).parts
    if not parts or ".." in parts or ":" in parts[0]:
        raise OcularshardsError(f"{archive} has or links to a file that lies outside it: {name!r}.")
    folder.joinpath(*parts[:-1]).mkdir(parents=True, exist_ok=True)
    return folder.joinpath(*parts)


def _untar(archive: Path, folder: Path) -> None:
    """A link to a file becomes that file, so nothing in the folder leads out of it."""
    links = {}
    for member, read in tar_members(archive):
        if member.isfile():
            with _target(archive, folder, member.name).open("wb") as file:
                for start in range(0, member.size, _CHUNK_BYTES):
                    file.write(read(min(_CHUNK_BYTES, member.size - start)))
        elif member.islnk() or member.issym():
            base = posixpath.dirname(member.name) if member.issym() else ""
            links[member.name] = posixpath.normpath(posixpath.join(base, member.linkname))
    for name, original in links.items():
        source = _target(archive, folder, links.get(original, original))
        if not source.is_file():
            raise OcularshardsError(f"{name} in {archive} is a link to no file of it. Unpack the archive yourself.")
        os.link(source, _target(archive, folder, name))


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
    """macOS and Info-ZIP write UTF-8 without saying so."""
    with suppress(UnicodeError):
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    return entry.filename
