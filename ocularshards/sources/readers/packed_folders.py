"""A folder inside a .zip, a tar or several tars, unpacked so that it is read as any other folder is."""

import os
import posixpath
import shutil
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path, PurePosixPath

from xxhash import xxh3_64_hexdigest

from ocularshards.errors import OcularshardsError
from ocularshards.machine import Workers
from ocularshards.progress import Progress
from ocularshards.sources.readers.archives import is_photo_member, tar_files, tar_members, tars_in
from ocularshards.sources.readers.photos import kind_of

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
    """macOS and Info-ZIP write UTF-8 without saying so."""
    with suppress(UnicodeError):
        return entry.filename if entry.flag_bits & 0x800 else entry.filename.encode("cp437").decode()
    return entry.filename
