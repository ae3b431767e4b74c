"""Files that appear whole or not at all, and their checksums."""

import hashlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ocularshards.errors import OcularshardsError
from ocularshards.errors import without_secrets as without_secrets

StrPath = str | os.PathLike[str]
# In the metadata of a file whose name the user chooses, near its start or end.
SIGNATURE = "written by ocularshards"
OVERWRITE = "Choose another name, or pass --overwrite."
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "lost+found")


def is_url(data: StrPath) -> bool:
    return isinstance(data, str) and "://" in data


def local_path(location: StrPath) -> Path:
    """Return the path of a file or folder that the user has named, and refuse a URL."""
    if is_url(location):
        raise OcularshardsError(
            f"{without_secrets(location)} is a URL. Only a set can be read from one, and nothing is written to one. "
            "Name a local path."
        )
    # It is not quoted, because it may hold a password.
    if re.match(r"[\w+:]{2,}:/", Path(location).as_posix()):
        raise OcularshardsError("A URL must be given as text: Path drops one of its slashes.")
    return Path(location)


@contextmanager
def publishing(path: Path, scratch: Path | None = None, *, synced: bool = True) -> Iterator[Path]:
    """Yield a temporary path (in `scratch`, or beside `path`) that replaces `path` once it is whole.

    A file that is not `synced` outlives its process, but until `sync` not a loss of power.
    """
    partial = (scratch or path.parent) / f".{path.name}.{secrets.token_hex(4)}.partial"
    try:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            if synced:
                _sync(partial)
            partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


def publish(path: Path, content: bytes, scratch: Path | None = None, *, synced: bool = True) -> None:
    with publishing(path, scratch, synced=synced) as partial:
        partial.write_bytes(content)


def sync(path: Path) -> None:
    with _writing(path):
        _sync(path)


def _sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OcularshardsError(f"Cannot write {path}: {error.strerror or error}") from error


def guard_output(out: Path, names: Iterable[str] | None = None, *, ours: bool) -> None:
    """The one guard on outputs: a command may replace what it wrote earlier, and nothing else.

    Args:
        out: The file or folder that the user has named.
        names: For a folder, glob patterns for the files that the command writes there.
        ours: Whether `out` bears the command's mark, such as a set's manifest.
    """
    if names is None:
        taken = [out] if out.is_dir() or (out.exists() and out.stat().st_size) else []
    elif out.is_file():
        raise OcularshardsError(f"{out} is a file. Name a folder.")
    else:
        taken = [] if ours else [path for name in names for path in sorted(out.glob(name)) if path.name not in _LITTER]
    if taken and not ours:
        other = "name" if names is None else "folder"
        raise OcularshardsError(f"{taken[0]} exists, and is no output of this command. Choose another {other}.")


def guard_file(path: Path, *suffixes: str, mark: str = SIGNATURE) -> None:
    """For an output file, which is ours if it has the `mark` near its start or end."""
    if path.suffix.lower() not in suffixes:
        raise OcularshardsError(f"{path} must end in {' or '.join(suffixes)}.")
    ends = b""
    if path.is_file():
        with path.open("rb") as file:
            ends = file.read(4096)
            file.seek(max(0, path.stat().st_size - 4096))
            ends += file.read()
    guard_output(path, ours=mark.encode() in ends)


def remove_partials(folder: Path) -> None:
    """Remove what `publishing` left when its process was killed. The caller holds the folder's lock."""
    for path in folder.glob(".*.????????.partial"):
        path.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
